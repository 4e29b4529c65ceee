"""Record what the built-in studies compute through the public client, so that a refactoring can be compared with it.

python tests/pinning.py record DIRECTORY [STUDY ...]
python tests/pinning.py compare DIRECTORY [STUDY ...]
"""

import json
import sys
from pathlib import Path

import numpy as np

import hedgerow
from hedgerow.studies import list_built_in_studies

TRAINING = {"updates": 30, "batch_paths": 256, "validation_paths": 1024}
ASSESSMENT = {"paths": 1000, "stress": {"paths": 200}}
UNREPEATABLE_KEYS = {"seconds", "training_seconds", "model_id"}
SMALL_HOLDER = {"training_paths": 4096, "lower_paths": 4096, "updates": 20, "outer_paths": 64, "inner_paths": 64}


def summarise(value):
    """Replace each array by its shape and a weighted sum that any changed or moved element affects."""
    if isinstance(value, np.ndarray):
        weights = 1 + np.cos(np.arange(value.size)) / 2
        return {"shape": list(value.shape), "checksum": float(weights @ value.ravel())}
    if isinstance(value, dict):
        return {key: summarise(item) for key, item in value.items() if key not in UNREPEATABLE_KEYS}
    return [summarise(item) for item in value] if isinstance(value, list | tuple) else value


def list_changes(expected, actual, tolerance, path=""):
    """Keys that only `actual` has are allowed."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, item in expected.items():
            yield from list_changes(item, actual.get(key), tolerance, f"{path}/{key}")
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, (old, new) in enumerate(zip(expected, actual, strict=True)):
            yield from list_changes(old, new, tolerance, f"{path}/{index}")
    elif isinstance(expected, float) and isinstance(actual, float):
        if not abs(actual - expected) <= tolerance * max(abs(expected), 1):
            yield f"{path}: {expected} became {actual}"
    elif expected != actual:
        yield f"{path}: {expected!r:.200} became {actual!r:.200}"


def load_small_study(name):
    study = hedgerow.load_study(name)
    return study | {"holder": study.get("holder", {}) | SMALL_HOLDER} if "bermudan" in name else study


def compute_model_outputs(client, name):
    """Sampled arrays, feature names and values, classical holdings, prices and Greeks."""
    study = load_small_study(name)
    sample = client.sample(study, 16, classical_hedges=True)
    return summarise({"sample": vars(sample), "price": client.price(study, paths=4096)})


def compute_policy_outputs(client, name, policy_path):
    """A short training's results, and the orders of the policy that was stored at `policy_path` when recording."""
    study = load_small_study(name)
    result = client.run(study | {"training": study.get("training", {}) | TRAINING, "assessment": ASSESSMENT})
    if not policy_path.exists():
        result.model.save(policy_path)
    model, underlyings = client.restore(policy_path), result.fields["study"]["market"]["underlyings"]
    names = [
        item.get("name", f"stock{index}" if underlyings[1:] else None) for index, item in enumerate(underlyings, 1)
    ]
    spots = {name: item["spot"] for name, item in zip(names, underlyings, strict=True)}
    orders = {"opening": model.hedge(date=0, spot=spots).fields}
    state = {"date": 1, "spot": {key: 1.01 * spot for key, spot in spots.items()}}
    state |= {"fixings": {key: [spot] for key, spot in spots.items()}}
    state |= {"holdings": {order["instrument"]: order["target"] for order in orders["opening"]["orders"]}}
    state |= {"wealth": model.config["premium"]} if model.config["policy"]["include_wealth"] else {}
    state |= {"volatility": 0.22} if underlyings[0]["kind"] in ("heston", "bates") else {}
    try:
        orders["next"] = model.hedge(**state, memory=orders["opening"]["memory"] or None).fields
    except hedgerow.InvalidInputError as error:
        orders["next"] = error.field
    return summarise({"run": result.fields, "hedge": orders})


def main(action, directory, *names):
    (directory := Path(directory)).mkdir(exist_ok=True)
    change_count = 0
    with hedgerow.local() as client:
        for name in names or list_built_in_studies():
            outputs = compute_model_outputs(client, name)
            outputs |= compute_policy_outputs(client, name, directory / f"{name}.safetensors")
            if action == "record":
                (directory / f"{name}.json").write_text(json.dumps(outputs))
                continue
            changes = list(list_changes(json.loads((directory / f"{name}.json").read_text()), outputs, tolerance=1e-12))
            change_count += len(changes)
            print(f"{name}: {len(changes)} changes", *changes[:10], sep="\n  ", flush=True)
    sys.exit(change_count > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
