"""Pivot the rows of a long-format table, in any order, into a [paths, dates] grid."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hedgerow.files.table import Table

_BLOCK_SIZE = 1 << 18  # Values per block, so that a block is reordered within the CPU cache.


def _find_dense_range(values: pl.Series) -> range:
    """Return the range of `values` if they are integers or dates and it is at most their count; else an empty range."""
    if not (codes := values.to_physical()).dtype.is_integer():
        return range(0)
    low, high = int(codes.min()), int(codes.max())  # type: ignore[arg-type]
    return range(low, high + 1) if high - low < len(codes) and high < 2**63 else range(0)


class Axis:
    """The sorted distinct values of a column (`labels`), and an integer code for each row (`codes`)."""

    def __init__(self, values: pl.Series, span: range, is_gapless: bool) -> None:
        self.codes, self._first, self._ranks = values.to_physical(), span.start, None
        if span:
            is_present = np.full(len(span), is_gapless)
            for start in () if is_gapless else range(0, len(values), _BLOCK_SIZE):
                is_present[self.get_indices(self.codes.slice(start, _BLOCK_SIZE).to_numpy())] = True
            self.labels = pl.Series(np.flatnonzero(is_present) + span.start).cast(values.dtype)
            self._ranks = None if is_present.all() else is_present.cumsum() - 1
        else:
            self.labels = values.unique().sort()
            self.codes = values.replace_strict(self.labels, pl.Series(np.arange(len(self.labels))))

    def __len__(self) -> int:
        return len(self.labels)

    def get_indices(self, codes: NDArray[Any]) -> NDArray[np.int64]:
        """Return the index in `labels` of each of `codes`."""
        offsets = codes.astype(np.int64, copy=False) - self._first
        return offsets if self._ranks is None else self._ranks[offsets]


class Grid:
    """Maps each row of `table` to a (path, date) pair. `path_noun` names the first axis in error messages."""

    def __init__(self, table: Table, paths: pl.Series, dates: pl.Series, path_noun: str) -> None:
        self.table, self._path_noun = table, path_noun
        with ThreadPoolExecutor(2) as pool:
            spans = list(pool.map(_find_dense_range, (paths, dates)))
            # If the row count equals the grid size, a gap implies a duplicate, which `build_array` detects.
            is_gapless = len(spans[0]) * len(spans[1]) == len(table)
            self.paths, self.dates = pool.map(Axis, (paths, dates), spans, [is_gapless] * 2)

    def build_array(self, columns: Sequence[pl.Series], dtype: type[np.floating]) -> NDArray[Any]:
        """Return `columns` as [paths, dates, columns], with NaN for an empty cell.

        Raise InvalidInputError for a missing or duplicate (path, date) pair.
        """
        row_count, width = len(self.table), len(columns)
        if row_count != len(self.paths) * len(self.dates):
            self._raise_pair_error()
        frame = pl.DataFrame({str(n): data for n, data in enumerate([self.paths.codes, self.dates.codes, *columns])})
        values, is_filled = np.empty((row_count, width), dtype), np.zeros(row_count, bool)
        records, block_rows = values.view(f"V{values.strides[0]}")[:, 0], max(_BLOCK_SIZE // width, 1024)

        def copy_block(start: int) -> None:
            path, date, *parts = (series.to_numpy() for series in frame.slice(start, block_rows))
            slots, span = self._compute_slots(path, date), slice(start, start + len(path))
            is_sorted = slots[0] == start and (np.diff(slots) == 1).all()
            block = values[span] if is_sorted else np.empty((len(slots), width), dtype)
            np.stack(parts, 1, out=block, casting="unsafe")
            if not is_sorted:
                records.put(slots, block.view(records.dtype))
            is_filled[span if is_sorted else slots] = True

        with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
            list(pool.map(copy_block, range(0, row_count, block_rows)))
        if not is_filled.all():
            self._raise_pair_error()
        return values.reshape(len(self.paths), len(self.dates), width)

    def find_row(self, path: int, date: int) -> int:
        """Return the index of the table row at the grid indices `path` and `date`."""
        return int((self._all_slots == path * len(self.dates) + date).argmax())

    @functools.cached_property
    def _all_slots(self) -> NDArray[np.int64]:
        return self._compute_slots(self.paths.codes.to_numpy(), self.dates.codes.to_numpy())

    def _compute_slots(self, path: NDArray[Any], date: NDArray[Any]) -> NDArray[np.int64]:
        return self.paths.get_indices(path) * len(self.dates) + self.dates.get_indices(date)

    def _raise_pair_error(self) -> None:
        def describe_slot(slot: int) -> str:
            path, date = divmod(slot, len(self.dates))
            return f"{self._path_noun} {self.paths.labels[path]!r} at date {self.dates.labels[date]}"

        slots = self._all_slots
        if (is_duplicate := ~pl.Series(slots).is_first_distinct()).any():
            slot = int(slots[index := int(is_duplicate.arg_true()[0])])
            first_row = self.table.row_numbers[int((slots == slot).argmax())]
            self.table.raise_error(f"repeats {describe_slot(slot)}, from row {first_row}", index)
        first_gap = int(np.count_nonzero(np.sort(slots) == np.arange(len(slots))))
        self.table.raise_error(f"has no row for {describe_slot(first_gap)}")
