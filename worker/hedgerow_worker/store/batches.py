"""Validation of a caller's arrays, and the batches that a model stores."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from hedgerow_worker.account.batch import Batch, reject_first, validate_array
from hedgerow_worker.errors import RequestError
from hedgerow_worker.learning.config import Config
from hedgerow_worker.spec import Count, Spec
from hedgerow_worker.store.datasets import Name, Partition, Split

_REQUIRED = ("marks", "features", "payoffs")
_NON_NEGATIVE = ("marks", "force_trade_signal")


class Placement(Spec, frozen=True):
    """A batch's id, and the range of a dataset's path numbers that it covers."""

    batch_id: Name
    split: Split
    dataset_id: Name
    first_path: int
    paths: Count

    @property
    def partition(self) -> Partition:
        return Partition(split=self.split, first_path=self.first_path, paths=self.paths)


@dataclass(frozen=True)
class StoredBatch:
    """An uploaded or simulated batch.

    `identity` distinguishes a repeated upload from different content. `exercise` is as it was sent. `file` is the
    batch's file in the model's store.
    """

    placement: Placement
    batch: Batch
    sha256: str
    identity: list[str]
    exercise: Mapping[str, Any] | None = None
    redrawn_paths: int | None = None
    file: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the content of the batch's file, with the arrays on the host."""
        arrays = {name: array.cpu().numpy() for name, array in self.batch.arrays.items()}
        metadata = {name: getattr(self, name) for name in ("sha256", "identity", "exercise", "redrawn_paths")}
        return metadata | {"placement": self.placement.to_dict(), "batch": arrays}

    @classmethod
    def from_dict(cls, fields: dict[str, Any], device: torch.device, file: str) -> Self:
        """Rebuild a batch on `device` from the `to_dict` form that was read from `file`."""
        placement, batch = Placement.parse(fields.pop("placement")), _wrap_arrays(fields.pop("batch")).to(device)
        return cls(placement, batch, **fields, file=file)


def validate_input(config: Config, name: str, values: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    """Return `values` as an array of `shape` in the model's dtype, validated by the rules for the input `name`."""
    if values is None:
        raise RequestError(name, "is required")
    if name == "force_trade_signal" and config.policy.small_trade_gate is None:
        raise RequestError(name, "needs a policy with a small_trade_gate")
    array = validate_array(name, values, shape, config.dtype, non_negative=name in _NON_NEGATIVE)
    if name == "tradable":
        reject_first(name, array, ~np.isin(array, (0, 1)), "must be 0 or 1")
    return array


def build_batch(config: Config, paths: int, inputs: Mapping[str, Any]) -> tuple[Batch, dict[str, Any] | None]:
    """Return the validated batch, on the host, and its `exercise` in the form that an evaluation returns."""
    arrays = {
        name: validate_input(config, name, inputs.get(name), (paths, *shape))
        for name, shape in config.dimensions.shapes.items()
        if name in _REQUIRED or name in inputs
    }
    if "cash_income" in arrays and not config.is_volt:
        has_dividend = np.reshape(config.income_growth, config.dimensions.shapes["cash_income"]) != 1
        income = arrays["cash_income"]
        cause = "must be zero where income_growth already pays a dividend"
        reject_first("cash_income", income, (income != 0) & has_dividend, cause)
    if (exercise := inputs.get("exercise")) is None:
        return _wrap_arrays(arrays), None
    steps, amounts = (
        validate_input(config, f"exercise.{name}", exercise.get(name), (paths,))
        for name in ("settlement_step", "settlement_amounts")
    )
    dates, raw_steps = config.policy.time_steps, exercise["settlement_step"]
    is_invalid = (raw_steps < 0) | (raw_steps > dates) | (raw_steps % 1 != 0)
    reject_first("exercise.settlement_step", raw_steps, is_invalid, f"must be a whole number from 0 to {dates}")
    if (has_payoff := arrays["payoffs"] != 0).any():
        raise RequestError("exercise", f"needs payoffs of zero, but payoffs[{has_payoff.argmax()}] is not")
    echo = {"settlement_step": steps.astype(np.int64), "settlement_amounts": exercise["settlement_amounts"]}
    return _wrap_arrays(arrays | {"close_step": steps, "payoffs": amounts}), echo


def _wrap_arrays(arrays: Mapping[str, NDArray[Any]]) -> Batch:
    return Batch({name: torch.from_numpy(array) for name, array in arrays.items()})
