"""The JSON forms of a configuration and a checkpoint in the `/v2/native/models` API.

That API lists the tensors of `volt_time_mlp` date by date, where a Checkpoint message stacks them.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from hedgerow_protos.arrays import to_numeric_array
from hedgerow_protos.errors import SchemaError, suggest_name
from hedgerow_protos.forms import Fields, to_dict, to_message
from hedgerow_protos.v1.config_pb2 import Config, PolicyConfig

SCHEMA, POLICY_SCHEMA = "volt.native_learner.v2", "volt.compute.hedge_policy.v1"

_PER_DATE_ENGINE, _TENSORS_PER_DATE = "volt_time_mlp", 10
_PARTS = ("values", "first_moment", "second_moment")
_POLICY_KEYS = ["schema", "config", "precision", "updates", "parameters", "batch_norm"]


def export_config(config: Fields) -> Fields:
    """Return `config` in the API's form: three unset scales are null, and three newer keys are omitted at their
    defaults.
    """
    return config | {"policy": _export_policy(config["policy"])}


def _export_policy(policy: Fields) -> Fields:
    def omit_default(fields: Fields, name: str, default: object) -> Fields:
        return {key: value for key, value in fields.items() if (key, value) != (name, default)}

    policy = omit_default(policy, "include_wealth", False)
    for part, name, default in (
        ("adam", "epsilon_convention", "bias_corrected"),
        ("shared_lstm_reset", "recurrent_activation", "sigmoid"),
    ):
        if part in policy:
            policy[part] = omit_default(policy[part], name, default)
    return policy | {name: policy.get(name) for name in ("feature_affine", "action_scales", "previous_holding_scales")}


def export_checkpoint(checkpoint: Fields) -> Fields:
    """Convert a Checkpoint message's dict to the JSON form. Lists of numbers are NumPy arrays."""
    config = export_config(checkpoint["config"])
    policy, is_per_date = config["policy"], config["policy_engine"] == _PER_DATE_ENGINE
    blocks, width = policy["time_steps"] if is_per_date else 1, policy["hidden_width"]
    parameters = [
        ({} if config["policy_engine"].startswith("volt_") else {"name": parameter["name"]})
        | {"shape": list(parameter["values"].shape[is_per_date:]), "adam_step": int(parameter["adam_steps"][block])}
        | {part: parameter[part].reshape(blocks, -1)[block].astype(np.float64) for part in _PARTS}
        for block in range(blocks)
        for parameter in checkpoint["parameters"]
    ]
    unused_norm = {"running_mean": [0.0] * width, "running_variance": [1.0] * width, "batches_tracked": 0}
    datasets = checkpoint["datasets"]
    scenarios = {
        item["dataset_id"]: {key: item[key] for key in ("scenario", "seed", "feature_schema") if key in item}
        for item in datasets
        if "scenario" in item
    }
    return {
        "schema": SCHEMA,
        "config": config,
        "policy": {
            "schema": POLICY_SCHEMA,
            "config": policy,
            "precision": config["precision"],
            "updates": checkpoint["version"],
            "parameters": parameters,
            "batch_norm": [unused_norm] * (2 * blocks * is_per_date),
        },
        "datasets": {item["dataset_id"]: item["partitions"] for item in datasets},
    } | ({"scenarios": scenarios} if scenarios else {})


def parse_checkpoint(document: object) -> Fields:
    """Convert the JSON form to a Checkpoint message's dict. The worker validates the numbers."""
    root = _require_keys("checkpoint", document, ["schema", "config", "policy", "datasets"], ["ok", "scenarios"])
    state = _require_keys("checkpoint.policy", root["policy"], _POLICY_KEYS)
    config = to_dict(to_message(Config, root["config"], name="checkpoint.config"))
    policy = to_dict(to_message(PolicyConfig, state["config"], name="checkpoint.policy.config"))
    for field, actual, expected in (
        ("schema", root["schema"], SCHEMA),
        ("policy.schema", state["schema"], POLICY_SCHEMA),
        ("policy.precision", state["precision"], config.get("precision", "f64")),
    ):
        if actual != expected:
            raise SchemaError(f"checkpoint.{field}", f"must be {expected!r}, not {actual!r:.60}")
    if _export_policy(policy) != _export_policy(config.get("policy", {})):
        raise SchemaError("checkpoint.policy.config", "must equal checkpoint.config.policy")

    is_per_date = config.get("policy_engine", _PER_DATE_ENGINE) == _PER_DATE_ENGINE
    dates = policy.get("time_steps", 2)
    norms = _require_list("checkpoint.policy.batch_norm", state["batch_norm"], 2 * dates * is_per_date)
    for index, norm in enumerate(norms):
        name = f"checkpoint.policy.batch_norm[{index}]"
        _require_keys(name, norm, ["running_mean", "running_variance", "batches_tracked"])
        for part in ("running_mean", "running_variance"):
            values = _require_list(f"{name}.{part}", norm[part], policy.get("hidden_width", 8))
            to_numeric_array(f"{name}.{part}", values)
    tensor_count = _TENSORS_PER_DATE * dates if is_per_date else None
    tensors = _require_list("checkpoint.policy.parameters", state["parameters"], tensor_count)
    parameters = [_parse_tensor(f"checkpoint.policy.parameters[{index}]", item) for index, item in enumerate(tensors)]
    partitions = _require_keys("checkpoint.datasets", root["datasets"])
    datasets = {name: {"dataset_id": name, "partitions": ranges} for name, ranges in partitions.items()}
    scenarios = _require_keys("checkpoint.scenarios", root.get("scenarios") or {}, [], list(datasets))
    if is_per_date and parameters:
        parameters = [_stack_dates(parameters, first) for first in range(_TENSORS_PER_DATE)]
    for name, source in scenarios.items():
        datasets[name] |= _require_keys(
            f"checkpoint.scenarios.{name}", source, ["scenario", "seed"], ["feature_schema"]
        )
    return {"config": config, "version": state["updates"], "parameters": parameters, "datasets": [*datasets.values()]}


def to_json_path(field: str, checkpoint: Fields) -> str:
    """Return the path in the JSON form of `field`, a path in the `checkpoint` that `parse_checkpoint` returned."""
    match = re.fullmatch(r"checkpoint\.parameters\[(\d+)\]\.(\w+)(?:\[(\d+)?.*)?", field)
    if not match:
        field = field.replace("checkpoint.version", "checkpoint.policy.updates")
        return re.sub(r"^checkpoint\.(?=parameters)", "checkpoint.policy.", field)
    is_per_date = checkpoint["config"].get("policy_engine", _PER_DATE_ENGINE) == _PER_DATE_ENGINE
    index = int(match[1]) + _TENSORS_PER_DATE * int(match[3] or 0) * is_per_date
    return f"checkpoint.policy.parameters[{index}].{match[2].replace('adam_steps', 'adam_step')}"


def _parse_tensor(name: str, document: object) -> Fields:
    fields = _require_keys(name, document, ["shape", *_PARTS, "adam_step"], ["name"])
    parameter = {"name": fields.get("name"), "adam_steps": [fields["adam_step"]]}
    shape = _require_list(f"{name}.shape", fields["shape"])
    is_valid_shape = len(shape) <= 7 and all(type(size) is int and size > 0 for size in shape)
    for part in _PARTS:
        values = to_numeric_array(f"{name}.{part}", fields[part])
        if not is_valid_shape or np.prod(shape, dtype=object) != values.size:
            raise SchemaError(f"{name}.{part}", f"has {values.size} values, which do not fill the shape {shape!r:.60}")
        parameter[part] = values.reshape(shape)
    return parameter


def _stack_dates(parameters: list[Fields], first: int) -> Fields:
    by_date = parameters[first::_TENSORS_PER_DATE]
    for date, parameter in enumerate(by_date):
        if parameter["values"].shape != by_date[0]["values"].shape:
            field = f"checkpoint.policy.parameters[{first + date * _TENSORS_PER_DATE}].shape"
            raise SchemaError(field, f"must be the same at every date, {list(by_date[0]['values'].shape)}")
    stacks = {part: np.stack([parameter[part] for parameter in by_date]) for part in _PARTS}
    return stacks | {"adam_steps": [parameter["adam_steps"][0] for parameter in by_date]}


def _require_keys(
    name: str, document: object, required: list[str] | None = None, optional: list[str] | None = None
) -> Fields:
    """Return `document` as a dict with the `required` and `optional` keys, or any keys if `required` is None."""
    if not isinstance(document, Mapping):
        raise SchemaError(name, "invalid type: expected an object")
    if required is not None:
        known = [*required, *(optional or [])]
        for key in document.keys() - known:
            raise SchemaError(f"{name}.{key:.100}", f"unknown field; {suggest_name(key, known)}")
        for key in required:
            if document.get(key) is None:
                raise SchemaError(f"{name}.{key}", "missing field")
    return dict(document)


def _require_list(name: str, document: object, count: int | None = None) -> list[Any]:
    if not isinstance(document, list):
        raise SchemaError(name, "invalid type: expected a list")
    if count not in (None, len(document)):
        raise SchemaError(name, f"must have {count} entries for this policy, not {len(document)}")
    return document
