"""The scenario batch: everything that a market and a book give the account and the policy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hedgerow_worker.errors import RequestError
from hedgerow_worker.memory import require_memory

_BLOCK_SIZE = 1 << 20


@dataclass(frozen=True)
class Dimensions:
    """The counts of trading dates, features and instruments."""

    dates: int
    features: int
    instruments: int

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each array of a batch, for one path."""
        dates, instruments = self.dates, self.instruments
        return {
            "marks": (dates + 1, instruments),
            "features": (dates, self.features),
            "payoffs": (),
            "force_trade_signal": (dates, instruments),
            "close_step": (),
            "cash_income": (dates, instruments),
            "initial_wealth": (),
            "initial_holdings": (instruments,),
            "cash_flows": (dates,),
            "tradable": (dates, instruments),
        }


@dataclass(frozen=True)
class Batch:
    """Contiguous arrays named as in `Dimensions.shapes`, paths first. The first three are always present."""

    arrays: Mapping[str, Tensor]

    @property
    def paths(self) -> int:
        """The number of paths."""
        return len(self.arrays["payoffs"])

    @cached_property
    def rows(self) -> dict[str, Tensor]:
        """Each array with one flat row for each path."""
        return {name: array.view(len(array), -1) for name, array in self.arrays.items()}

    @property
    def size_bytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def sum_payments(self) -> Tensor:
        """Return each path's payoff plus cash flows [paths], without interest. Positive amounts are paid out."""
        return self.arrays["payoffs"] + (self.arrays["cash_flows"].sum(1) if "cash_flows" in self.arrays else 0)

    def with_constant(self, name: str, value: float) -> Batch:
        """Return a batch that also has an array `name` [paths] filled with `value`."""
        return Batch({**self.arrays, name: torch.full_like(self.arrays["payoffs"], value)})

    def to(self, device: torch.device) -> Batch:
        """Return the batch on `device`."""
        return Batch({name: array.to(device) for name, array in self.arrays.items()})

    def slice_paths(self, start: int, stop: int) -> Batch:
        """Return paths `start` to `stop` as views."""
        return Batch({name: array[start:stop] for name, array in self.arrays.items()})


def validate_array(
    field: str, values: NDArray[Any], shape: tuple[int, ...], dtype: torch.dtype, non_negative: bool = False
) -> NDArray[Any]:
    """Convert `values`, flat or of `shape`, to `dtype`. Raise `RequestError` for a wrong shape or an invalid value."""
    if values.shape != shape:
        if values.ndim != 1 or values.size != math.prod(shape):
            raise RequestError(field, f"must have shape {list(shape)}, not {list(values.shape)}")
        values = values.reshape(shape)
    converted, scalar_type = values, np.float32 if dtype is torch.float32 else np.float64
    if values.dtype != scalar_type:
        require_memory(field, values.size * dtype.itemsize)
        with np.errstate(over="ignore"):
            converted = values.astype(scalar_type)
    # Read as unsigned integers, the numbers that are finite and not negative are those below infinity.
    if non_negative and converted.view(bits := f"u{converted.itemsize}").max() < scalar_type(np.inf).view(bits):
        return converted
    if not is_all_finite(converted):
        reject_first(field, values, ~np.isfinite(converted), f"must be finite in {np.dtype(scalar_type)}")
    if non_negative:
        reject_first(field, values, converted < 0, "must not be negative")
    return converted


def is_all_finite(values: NDArray[Any]) -> bool:
    """Return whether all `values` are finite, avoiding a large temporary and NumPy's overhead on tiny arrays."""
    if values.size <= 32:
        return all(map(math.isfinite, values.ravel().tolist()))
    flat = values.reshape(-1)
    return all(np.isfinite(flat[start : start + _BLOCK_SIZE]).all() for start in range(0, len(flat), _BLOCK_SIZE))


def reject_first(field: str, values: NDArray[Any], is_invalid: NDArray[np.bool_], rule: str) -> None:
    """Raise `RequestError` for the first element where `is_invalid` is true, with its index, `rule` and its value."""
    if is_invalid.any():
        index = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
        raise RequestError(f"{field}[{', '.join(map(str, index))}]", f"{rule}, but is {values[index]}")
