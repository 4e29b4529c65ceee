"""Validate a user's arrays of paths, and split them for training and validation."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.errors import HedgerowError, InvalidInputError
from hedgerow_protos.arrays import to_numeric_array
from hedgerow_protos.forms import Fields

_MIN_PATHS, _MAX_VALIDATION_PATHS = 1000, 1 << 16

RowIndices = NDArray[np.int64]


class PathArrays:
    """Arrays by name, with `count` paths on axis 0: `marks` [paths, dates + 1, instruments], `features` [paths, dates,
    n] and any others of a Batch message.
    """

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        self.arrays: Fields = _convert_arrays(inputs, "")
        for name, expected_shape in (("marks", "paths, dates + 1, instruments"), ("features", "paths, dates, n")):
            if name not in self.arrays or self.arrays[name].ndim != 3 or self.arrays[name].size == 0:
                cause = f"must have shape [{expected_shape}], not {list(np.shape(self.arrays.get(name, 0)))}"
                raise InvalidInputError(name, cause)
        self.count, dates, self.instruments = self.arrays["marks"].shape
        if (feature_dates := self.arrays["features"].shape[1]) != dates - 1:
            cause = f"must have {dates - 1} dates, one fewer than marks, not {feature_dates}"
            raise InvalidInputError("features", cause)
        if "exercise" in self.arrays:
            self.arrays.setdefault("payoffs", np.zeros(self.count))
        self._require_count(self.arrays, "")

    def build_config(self, overrides: Mapping[str, Any]) -> Fields:
        """Return a model configuration with the arrays' dimensions and precision, updated with `overrides`."""
        _, dates, features = self.arrays["features"].shape
        if not isinstance(overrides, Mapping) or not isinstance(policy := overrides.get("policy") or {}, Mapping):
            return overrides  # type: ignore[return-value]  # Schema validation reports the error.
        precision = "f32" if self.arrays["marks"].dtype == np.float32 else "f64"
        sizes = {"time_steps": dates, "feature_count": features, "hedge_count": self.instruments}
        return {"policy_engine": "auto", "precision": precision, **overrides, "policy": {**sizes, **policy}}

    def split(self, validation_share: float) -> dict[str, RowIndices]:
        """Return the row indices of each non-empty split.

        The validation rows are random with a fixed seed, since files are often sorted or grouped by regime.
        """
        if not 0 <= validation_share < 1:
            raise InvalidInputError("validation_share", f"must be at least 0 and below 1, not {validation_share}")
        if self.count < _MIN_PATHS:
            text = f"{self.count} paths are too few to learn from: the hedge may well be worse than none on other paths"
            warnings.warn(text, stacklevel=3)
        validation_count = min(int(self.count * validation_share), _MAX_VALIDATION_PATHS)
        permutation = np.random.default_rng(0).permutation(self.count)
        splits = {"train": permutation[validation_count:], "validation": permutation[:validation_count]}
        return {split: np.sort(rows) for split, rows in splits.items() if len(rows)}

    def relocate_error(self, error: HedgerowError, rows: RowIndices) -> HedgerowError:
        """Return `error`, raised for the subset `rows`, with its path index and count mapped to the full arrays."""

        def map_index(text: str) -> str:
            return re.sub(r"(?<=\w\[)\d+", lambda match: str(rows[int(match[0])]), text, count=1)

        cause = re.sub(rf"(?<= \[){len(rows)}\b", str(self.count), map_index(error.cause))
        return type(error)(map_index(error.field.removeprefix("batch.")), cause, error.reason)

    def _require_count(self, arrays: Fields, prefix: str) -> None:
        for name, array in arrays.items():
            if isinstance(array, dict):
                self._require_count(array, f"{name}.")
            elif array.shape[:1] != (self.count,):
                cause = f"must have {self.count} paths, as marks has, but has shape {list(array.shape)}"
                raise InvalidInputError(prefix + name, cause)


def _convert_arrays(inputs: Mapping[str, Any], prefix: str) -> Fields:
    return {
        name: _convert_arrays(values, f"{name}.")
        if isinstance(values, Mapping)
        else to_numeric_array(prefix + name, values)
        for name, values in inputs.items()
        if values is not None
    }


def select_rows(arrays: Fields, rows: RowIndices) -> Fields:
    """Index axis 0 of each array in the nested dict `arrays` with `rows`."""
    return {
        name: select_rows(array, rows) if isinstance(array, dict) else array[rows] for name, array in arrays.items()
    }
