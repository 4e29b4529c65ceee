"""Conversion between a `TrainState` and the `parameters` of a Checkpoint message."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hedgerow_worker.account.batch import reject_first, validate_array
from hedgerow_worker.errors import RequestError, prefix_error_field
from hedgerow_worker.learning.optimizer import TrainState
from hedgerow_worker.learning.policies.base import Policy

_PARTS = ("values", "first_moment", "second_moment")
_MAX_VERSION = 2**53


def export_parameters(policy: Policy, train_state: TrainState) -> list[dict[str, Any]]:
    """Return each parameter's values, Adam moments and step counts, as a Parameter message's dict."""
    tensors = train_state.weights, train_state.first_moments, train_state.second_moments
    flat = {part: vector.numpy(force=True) for part, vector in zip(_PARTS, tensors, strict=True)}
    return [
        {"name": name, "adam_steps": train_state.steps[:, index].tolist()}
        | {part: policy.get_parameter(vector, name) for part, vector in flat.items()}
        for index, name in enumerate(policy.parameters)
    ]


def restore_train_state(
    policy: Policy, parameters: Sequence[Mapping[str, Any]], version: int, device: torch.device
) -> TrainState:
    """Validate `parameters` against `policy` and the model's `version`, and return them as a state on `device`."""
    if version > _MAX_VERSION:
        raise RequestError("version", "must be at most 2^53")
    if len(parameters) != (tensor_count := len(policy.parameters)):
        raise RequestError("parameters", f"must have {tensor_count} tensors for this policy, not {len(parameters)}")
    dtype = policy.config.dtype
    flat = {part: np.empty(policy.size, f"f{dtype.itemsize}") for part in _PARTS}
    steps = np.zeros((policy.blocks, len(parameters)), np.int64)
    for index, (name, parameter) in enumerate(zip(policy.parameters, parameters, strict=True)):
        with prefix_error_field(f"parameters[{index}]"):
            if parameter.get("name", name) != name:
                raise RequestError("name", f"must be {name!r}, not {parameter['name']!r}")
            for part, vector in flat.items():
                if part not in parameter:
                    raise RequestError(part, "is required")
                view = policy.get_parameter(vector, name)
                view[...] = validate_array(part, parameter[part], view.shape, dtype, part == "second_moment")
            steps[:, index] = _validate_steps(policy, name, parameter["adam_steps"], version)
            _validate_values(policy, name, flat, steps[:, index])
    return TrainState(*(torch.from_numpy(vector).to(device) for vector in flat.values()), steps)  # type: ignore[call-arg, arg-type]


def _validate_steps(policy: Policy, name: str, steps: Sequence[int], version: int) -> Sequence[int]:
    if len(steps) not in (1, policy.blocks):
        raise RequestError("adam_steps", f"must have {policy.blocks} counts, not {len(steps)}")
    if max(steps) > version:
        raise RequestError(f"adam_steps[{steps.index(max(steps))}]", f"must not exceed the version, {version}")
    if any(steps) and not policy.parameters[name].is_trained:
        raise RequestError("adam_steps", f"must be 0, as {name} is never trained")
    return steps


def _validate_values(policy: Policy, name: str, flat: Mapping[str, np.ndarray], steps: np.ndarray) -> None:
    values, *moments = (policy.get_parameter(vector, name).reshape(policy.blocks, -1) for vector in flat.values())
    if (minimum := policy.parameters[name].minimum) > -np.inf:
        reject_first("values", values, values < minimum, f"must be at least {minimum:g}")
    for part, moment in () if steps.all() else zip(_PARTS[1:], moments, strict=True):
        reject_first(part, moment, (moment != 0) & (steps[:, None] == 0), "must be zero before the first Adam step")
