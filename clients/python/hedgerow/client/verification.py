"""Check a run's files, and recompute from its manifest every number that its report shows."""

import contextlib
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from hedgerow.client import scenario_file_study
from hedgerow.client.differences import is_same_text, list_differences
from hedgerow.client.study_calls import StudyCalls
from hedgerow.connection import OnProgress
from hedgerow.desk import manifests
from hedgerow.desk.input_files import hash_file
from hedgerow.desk.study_resolution import resolve_study
from hedgerow.errors import HedgerowError
from hedgerow.outputs import LEDGER, PATHS, POLICY, REPORT, RESULT, START, lock_for_reading
from hedgerow.results import strip_arrays
from hedgerow.study_results import StudyResult
from hedgerow_protos import checkpoint_file
from hedgerow_protos.forms import Fields

# Relative tolerance for optimizer results without a standard error: fitted parameters, holders, learning curves.
_FIT_TOLERANCE = 0.01
# Relative to the standard deviation. Another build's rounding may move a few paths across a lot or a band's edge.
_MEAN_ERROR_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Check:
    """The outcome of one verification step."""

    name: str
    passed: bool
    detail: str


def verify_run(client: StudyCalls, directory: Path, retrain: bool, progress: OnProgress | None) -> list[Check]:
    """Check the digests in `directory` and, if they match, rerun the study and compare its results.

    The stored policy is only scored, unless `retrain` is true or the study has several training seeds.
    """
    import polars as pl

    with lock_for_reading(directory) if directory.is_dir() else contextlib.nullcontext():
        manifest = manifests.read_manifest(directory)
        digests = dict.fromkeys((POLICY, RESULT, PATHS, LEDGER, REPORT), "") | manifest["output_sha256"]
        checks = [_check_digest(directory / Path(name).name, digest) for name, digest in digests.items()]
        if scenarios := manifest["files"].get("scenarios"):
            checks.append(_check_digest(Path(scenarios), manifest["input_sha256"]["scenarios"]))
        if not all(check.passed for check in checks):
            return checks
        # Only the first seed's policy is stored.
        retrain = retrain or manifest["study"].get("training", {}).get("seeds", 1) > 1
        with (
            _rerun_study(client, directory, manifest, retrain, progress) as rerun,
            tempfile.TemporaryDirectory() as name,
        ):
            rerun.write_numeric_files(temp_path := Path(name))
            try:
                recorded, actual = (orjson.loads((path / RESULT).read_bytes()) for path in (directory, temp_path))
                checks.append(_check_figures(directory, manifest, recorded, actual, retrain))
                checks += [_check_calibration(client, manifest, recorded)] if "calibration" in recorded else []
                if retrain:  # The figures then come from the new policy, so the stored one must equal it.
                    checkpoints = checkpoint_file.load(directory / POLICY), rerun.model.checkpoint()
                    checks.append(_check_arrays("the policy's weights", *map(_join_weights, checkpoints)))
                checks.append(_check_report(directory / REPORT, recorded))
                with np.load(directory / PATHS) as old, np.load(temp_path / PATHS) as new:
                    checks.append(_check_arrays("each path's profit", old, new))
                ledgers = [pl.read_parquet(path / LEDGER).to_dict() for path in (directory, temp_path)]
                checks.append(_check_arrays("the ledger's wealth", *ledgers))
            except Exception as error:  # An edited file can have any structure.
                checks.append(Check("format", False, f"a file is not as `hedgerow run` writes it: {error!r:.200}"))
    return checks


@contextlib.contextmanager
def _rerun_study(
    client: StudyCalls, directory: Path, manifest: Fields, retrain: bool, progress: OnProgress | None
) -> Iterator[StudyResult]:
    study, has_scenarios = manifest["study"], "scenarios" in manifest["files"]
    if has_scenarios:
        study = study | {"files": manifest["files"]}
    elif not retrain:
        study = study | {"training": study.get("training", {}) | {"keep": "start"}}
    name = START if retrain else POLICY
    with contextlib.ExitStack() as cleanup:
        start = client.restore(directory / name, target="available") if name in manifest["output_sha256"] else None
        if start:
            cleanup.callback(start.delete)
        if start and has_scenarios:
            yield scenario_file_study.run_study(client, study, None, start, progress)
        else:
            result = client.run(study, start_from=start, progress=progress)
            cleanup.callback(result.model.delete)
            yield result


def _check_digest(path: Path, digest: str) -> Check:
    if not path.is_file():
        return Check(path.name, False, "is missing")
    is_same = hash_file(path) == digest
    return Check(path.name, is_same, "has the recorded SHA-256" if is_same else "was changed after the run")


def _check_figures(directory: Path, manifest: Fields, recorded: Fields, actual: Fields, retrained: bool) -> Check:
    differences = [
        *_compare_scores(recorded, actual),
        *_compare_settings(checkpoint_file.load(directory / POLICY), manifest, recorded, actual),
        *(_compare_training(directory, manifest, recorded, actual, retrained) if "study" in actual else ()),
    ]
    source = "after training again" if retrained else "from the saved policy"
    if differences:
        return Check("figures", False, f"{len(differences)} differ {source}: {differences[0]}")
    is_exact = recorded["comparison"]["strategies"] == actual["comparison"]["strategies"]
    precision = "exactly" if is_exact else "within a tenth of their standard errors"
    remainder = "" if retrained else "; the learning curve and training paths need --retrain"
    return Check("figures", True, f"all recomputed {precision}, {source}{remainder}")


def _compare_scores(recorded: Fields, actual: Fields) -> Iterator[str]:
    for key in ("risk_neutral_price", "variations", "instruments", "feature_names"):
        yield from list_differences(recorded.get(key), actual.get(key), key)
    for key in ("exercise", "empty_book_risk"):
        yield from list_differences(recorded.get(key), actual.get(key), key, _FIT_TOLERANCE)
    old, new = recorded["comparison"], actual["comparison"]
    texts = {"notes": None, "warnings": None}
    yield from list_differences(old | texts, new | texts, "comparison")
    for key in texts:  # Training can add warnings, which scoring alone does not repeat.
        for text in new[key]:
            if not any(is_same_text(candidate, text) for candidate in old[key]):
                yield f"comparison/{key} lacks {text!r}"
    if len(old["notes"]) > len(new["notes"]):
        yield "comparison/notes has an entry that was not recomputed"


def _compare_settings(checkpoint: Fields, manifest: Fields, recorded: Fields, actual: Fields) -> Iterator[str]:
    """Yield differences of the reported study and configuration from those that were scored and stored."""
    if "study" in actual:
        study = actual["study"] | {"training": actual["study"]["training"].copy()}
        study["training"]["keep"] = manifest["study"].get("training", {}).get("keep")
        yield from list_differences(recorded["study"], study, "study", is_strict=False)
        for key in ("market", "book", "hedges"):
            yield from list_differences(study[key], recorded["study"][key], f"study/{key}", is_strict=False)
    config = recorded["status"]["config"]
    yield from list_differences(config, checkpoint["config"], "status/config")
    scored_config = actual["status"]["config"] | {"target": config["target"]}
    # A simulated premium, and a target or a floor that follows from it, has sampling error.
    yield from list_differences(config, scored_config, "status/config", _FIT_TOLERANCE, is_strict=False)
    yield from list_differences(recorded["status"]["version"], checkpoint["version"], "status/version")
    yield from list_differences(recorded["status"]["memory_width"], actual["status"]["memory_width"], "status/memory")


def _compare_training(
    directory: Path, manifest: Fields, recorded: Fields, actual: Fields, retrained: bool
) -> Iterator[str]:
    if retrained:
        for key in ("trainings", "paths", "redrawn_paths"):
            yield from list_differences(recorded[key], actual[key], key, _FIT_TOLERANCE, is_strict=False)
        return
    yield from list_differences(recorded["paths"][1:], actual["paths"][1:], "paths")  # The first is for training.
    [training] = recorded["trainings"]
    policy = _read_counters(directory / POLICY)
    start = _read_counters(directory / START) if START in manifest["output_sha256"] else dict.fromkeys(policy, 0)
    # A run that discarded its starting policy counts from zero.
    candidates = [policy, {key: count - start[key] for key, count in policy.items()}]
    if (counters := {key: training[key] for key in policy}) not in candidates:
        yield f"trainings has {counters}, but the policy has {candidates[-1]}"
    for key in training.keys() & {"batch_paths", "validation_loss"}:
        yield from list_differences(training[key], actual["trainings"][0].get(key), f"trainings/{key}", _FIT_TOLERANCE)


def _read_counters(path: Path) -> dict[str, int]:
    checkpoint = checkpoint_file.load(path)
    steps = max(int(parameter["adam_steps"].max()) for parameter in checkpoint["parameters"])
    return {"updates": checkpoint["version"], "best_update": steps}


def _check_calibration(client: StudyCalls, manifest: Fields, recorded: Fields) -> Check:
    """Recalibrate to the run's files. A price history may have new rows, but its earlier rows must be unchanged."""
    files = {key: value for key, value in manifest["files"].items() if key != "positions"}
    market, role = manifest["study"]["market"], "quotes" if "quotes" in files else "prices"
    fixed_keys = ("name", "spot", "dividend_yield") if role == "quotes" else ("name",)
    underlyings = [{key: model[key] for key in fixed_keys if key in model} for model in market["underlyings"]]
    study = {"files": files, "as_of": next(iter(market.get("trading_days", ())), None), "calendar": "24/7"}
    study["market"] = {"rate": market.get("rate"), "underlyings": underlyings}
    try:
        with warnings.catch_warnings(action="ignore"):
            actual: Any = resolve_study(study, lambda request: client.connection.call("Calibrate", request)).calibration
        actual = orjson.loads(orjson.dumps(strip_arrays(actual)))
        # Residuals and errors near zero are compared on the scale of the others.
        old, new = _summarize_fit(recorded["calibration"]), _summarize_fit(actual)
        differences = list(list_differences(old, new, "calibration", _FIT_TOLERANCE))
    except HedgerowError as error:
        differences = [str(error)]
    if not differences:
        return Check("calibration", True, f"fitted again to {Path(files[role]).name}")
    if Path(files[role]).is_file() and hash_file(Path(files[role])) == manifest["input_sha256"][role]:
        return Check("calibration", False, differences[0])
    return Check("calibration", True, f"NOT CHECKED, as {Path(files[role]).name} is missing or has been replaced")


def _summarize_fit(calibration: Fields) -> Fields:
    """Return the values of `calibration` that the report shows."""
    models = [
        {key: value for key, value in model.items() if not isinstance(value, list)}
        for model in calibration["underlyings"]
    ]
    volatilities = [[fit["market_volatility"], fit["model_volatility"]] for fit in calibration["fits"]]
    error = round(calibration.get("volatility_error", 0.0), 5)
    drifts = calibration["removed_drifts"]
    return {"underlyings": models, "fits": volatilities, "volatility_error": error, "removed_drifts": drifts}


def _check_report(path: Path, recorded: Fields) -> Check:
    """Compare the HTML at `path` with that of `recorded`. Plots are ignored, as their bytes depend on Matplotlib."""
    from hedgerow.report import render_report

    expected = render_report(recorded["comparison"], recorded if "study" in recorded else None, with_plots=False)
    old, new = (re.sub(r'src="[^"]*"', "", html).splitlines() for html in (path.read_text("utf-8"), expected))
    if old == new:
        return Check("the report's text", True, f"shows the figures of {RESULT}")
    line = next((index for index, pair in enumerate(zip(old, new, strict=False)) if len(set(pair)) > 1), len(new))
    return Check("the report's text", False, f"differs from {RESULT} at line {line + 1}")


def _join_weights(checkpoint: Fields) -> dict[str, Any]:
    return {item["name"]: item["values"].ravel() for item in checkpoint["parameters"]}


def _check_arrays(name: str, recorded: Mapping[str, Any], actual: Mapping[str, Any]) -> Check:
    if set(recorded) != set(actual):
        return Check(name, False, f"lacks or adds the arrays {sorted(set(recorded) ^ set(actual))}")
    max_error = 0.0
    for key in actual:
        old, new = (np.asarray(arrays[key]).astype(np.float64) for arrays in (recorded, actual))
        if old.shape != new.shape:
            return Check(name, False, f"{key} has {len(old):,} values, not {len(new):,}")
        errors = np.abs(old - new)
        if not errors.mean() <= _MEAN_ERROR_TOLERANCE * max(new.std(), _MEAN_ERROR_TOLERANCE * np.abs(new).max()):
            return Check(name, False, f"{key} differs by up to {errors.max():.3g}")
        max_error = max(max_error, errors.max())
    return Check(name, True, f"{len(actual)} arrays differ by at most {max_error:.3g}")
