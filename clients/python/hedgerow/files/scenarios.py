"""Read scenario paths as the arrays that `Client.fit` takes."""

import re
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hedgerow.errors import InvalidInputError
from hedgerow.files.grid import Grid
from hedgerow.files.loading import PathLike, load_table, wrap_file_errors, wrap_frame
from hedgerow.files.parsing import make_key
from hedgerow.files.table import ReadOptions, Table

_PATH = "path scenario pathid scenarioid | simulation sim trial"
_DATE = "date | step timestep day | time t"
_PREFIXES = {
    "marks": "marks?|price",
    "features": "features?",
    "cash_income": "(?:cash[ _]?)?income",
    "tradable": "tradable",
    "force_trade_signal": "force[ _]?trade[ _]?signal",
    "initial_holdings": "initial[ _]?holdings?",
}
_SCALARS = {
    "payoffs": "payoff payoffs",
    "cash_flows": "cashflow cashflows",
    "initial_wealth": "initialwealth",
    "settlement_step": "settlementstep",
    "settlement_amounts": "settlementamount settlementamounts",
}
_EXERCISE = ("settlement_step", "settlement_amounts")
_PER_PATH = ("payoffs", "initial_wealth", "initial_holdings", *_EXERCISE)
_AT_INTERVAL_ENDS = ("cash_income", "cash_flows")


class Scenarios(NamedTuple):
    """The keyword arguments of `Client.fit`, with the names along the last axis of the marks and the features.

    Paths are sorted by label.
    """

    arrays: dict[str, Any]
    instrument_names: list[str]
    feature_names: list[str]


def read_scenarios(
    path: PathLike, *, instruments: Sequence[str] = (), features: Sequence[str] = (), **options: Unpack[ReadOptions]
) -> Scenarios:
    """Read scenario paths from a long-format table or a NumPy file.

    `instruments` and `features` name the columns of marks and features, if these have no prefix.
    """
    path = Path(path)
    if path.suffix.lower() not in (".npz", ".npy"):
        return _read_long_format(load_table(path, [_PATH, _DATE], options, large=True), instruments, features)
    arrays = _load_numpy(path)
    if (records := arrays.get("marks")) is not None and records.dtype.names and records.ndim == 1:
        return _read_long_format(wrap_frame(path, pl.from_numpy(records), options), instruments, features)
    return _read_arrays(path, arrays)


def _build_scenarios(arrays: dict[str, Any], instruments: list[str], features: list[str]) -> Scenarios:
    """Default the features to the marks, and group the exercise arrays."""
    if "features" not in arrays:
        arrays["features"], features = arrays["marks"][:, :-1], instruments
    if exercise := {name: arrays.pop(name) for name in _EXERCISE if name in arrays}:
        arrays["exercise"] = exercise
    return Scenarios(arrays, instruments, features)


def _load_numpy(path: Path) -> dict[str, NDArray[Any]]:
    with wrap_file_errors(path), path.open("rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            return {"marks": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except ValueError, EOFError, zipfile.BadZipFile:
            message = "is corrupt or contains Python objects; save arrays of numbers or text with numpy.savez"
            raise InvalidInputError(path.name, message) from None


def _read_arrays(path: Path, arrays: dict[str, NDArray[Any]]) -> Scenarios:
    """Read named arrays. The worker validates the values and the remaining shapes, and reports errors by index."""
    known = [*_PREFIXES, *_SCALARS, "instrument_names", "feature_names"]
    if unknown := sorted(arrays.keys() - set(known)):
        raise InvalidInputError(path.name, f"has the array {unknown[0]!r}, which is not one of {', '.join(known)}")
    if "marks" not in arrays:
        raise InvalidInputError(path.name, "has no array named marks")
    names = []
    for name, noun in (("marks", "instrument"), ("features", "feature")):
        width = 0
        if name in arrays:
            if arrays[name].ndim not in (2, 3):
                message = f"{name} must have shape [paths, dates, {noun}s], not {list(arrays[name].shape)}"
                raise InvalidInputError(path.name, message)
            arrays[name] = np.atleast_3d(arrays[name])
            width = arrays[name].shape[2]
        names.append([*map(str, np.ravel(arrays.pop(f"{noun}_names", [f"{noun}{n + 1}" for n in range(width)])))])
        if len(names[-1]) != width:
            raise InvalidInputError(path.name, f"{noun}_names must have {width} names, not {len(names[-1])}")
    return _build_scenarios(arrays, *names)


def _read_long_format(table: Table, instruments: Sequence[str], features: Sequence[str]) -> Scenarios:
    path, date = table.require_column(_PATH), table.require_column(_DATE)
    groups = _group_columns(table, {"marks": instruments, "features": features})
    used = [column for group in groups.values() for column in group.values()]
    table.warn_unread(table.find_unused([path, date, *used]))
    grid = Grid(table, _read_paths(table, path), _read_dates(table, date), "path")
    if len(grid.dates) < 2:
        table.raise_error("must have at least two dates", column=date)

    def parse_column(column: int) -> pl.Series:
        numbers = table.parse_numbers(column)
        if column in groups["marks"].values():
            table.require_filled(column).reject_cells(numbers < 0, column, "must not be negative")
        return numbers

    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        columns = list(pool.map(parse_column, used))
    is_float32 = all(table.get_cells(column).dtype == pl.Float32 for column in groups["marks"].values())
    values = grid.build_array(columns, np.float32 if is_float32 else np.float64)
    arrays, start = {}, 0
    for name, group in groups.items():
        block, start = values[:, :, start : start + len(group)], start + len(group)
        array = _extract_array(grid, name, block, list(group.values()))
        arrays[name] = array[..., 0] if name in _SCALARS else array
    return _build_scenarios(arrays, list(groups["marks"]), list(groups.get("features", ())))


def _group_columns(table: Table, specified: dict[str, Sequence[str]]) -> dict[str, dict[str, int]]:
    """Return, for each array, its column indices by instrument or feature name."""
    groups: dict[str, dict[str, int]] = {}
    for array, prefix in _PREFIXES.items():
        group = {name: table.require_column(make_key(name)) for name in specified.get(array, ())}
        for column, header in enumerate(() if group else table.headers):
            match = re.fullmatch(rf"(?:{prefix})(?:[ _:.-]+(.+)|(\d*))", header, re.IGNORECASE)
            default = "feature" if array == "features" else "stock"
            if match and group.setdefault(match[1] or match[2] or default, column) != column:
                table.raise_error("appears twice", column=column)
        if array == "marks" and not group:
            if (single := table.find_column("spot stock")) is None:
                table.raise_error(f"has no marks; name their columns mark_NAME; {table.describe_columns()}")
            group = {"stock": single}
        if group:
            groups[array] = group if array in specified else _order_columns(table, array, group, list(groups["marks"]))
    scalars = {name: table.find_column(aliases) for name, aliases in _SCALARS.items()}
    return groups | {name: {name: column} for name, column in scalars.items() if column is not None}


def _order_columns(table: Table, array: str, group: dict[str, int], instruments: list[str]) -> dict[str, int]:
    folded = {name.casefold(): column for name, column in group.items()}
    if sorted(folded) != sorted(name.casefold() for name in instruments):
        table.raise_error(f"has {array} for {', '.join(group)}, but needs one for each of {', '.join(instruments)}")
    return {name: folded[name.casefold()] for name in instruments}


def _try_cast_integers(values: pl.Series) -> pl.Series:
    if values.dtype.is_float() and not (integers := values.cast(pl.Int64, strict=False)).has_nulls():
        return integers if (integers == values).all() else values
    return values


def _read_paths(table: Table, column: int) -> pl.Series:
    if (cells := table.require_filled(column).get_cells(column)).dtype != pl.String:
        return _try_cast_integers(table.parse_numbers(column))
    numbers = cells.str.replace(r"\.0$", "").cast(pl.Int64, strict=False)
    return table.get_texts(column) if numbers.has_nulls() else numbers


def _read_dates(table: Table, column: int) -> pl.Series:
    dtype = table.require_filled(column).get_cells(column).dtype
    if dtype == pl.Date or (dtype == pl.String and table.is_date(column).any()):
        return table.parse_dates(column)
    return _try_cast_integers(table.parse_numbers(column))


def _extract_array(grid: Grid, name: str, block: NDArray[Any], columns: list[int]) -> NDArray[Any]:
    """Validate `block` [paths, dates + 1, width] and reduce it to the shape of the batch array `name`."""

    def reject_cells(is_invalid: NDArray[np.bool_], message: str, first_date: int = 0) -> None:
        if is_invalid.any():
            path, date, column = map(int, np.unravel_index(is_invalid.argmax(), is_invalid.shape))
            grid.table.raise_error(message, grid.find_row(path, first_date + date), columns[column])

    has_nulls = any(grid.table.get_cells(column).has_nulls() for column in columns)
    if name in _PER_PATH:
        value_date = block.shape[1] - 1 if name == "payoffs" else 0
        values = np.fmax.reduce(block, 1) if has_nulls and name != "payoffs" else block[:, value_date].copy()
        reject_cells(np.isnan(values)[:, None], "is empty", value_date)
        cells = grid.table.get_cells(columns[0])
        if name == "payoffs" and cells.dtype.is_numeric() and (cells != 0).sum() == np.count_nonzero(values):
            return values  # All the other rows are zero or empty.
        # NaN, for an empty cell, fails every comparison.
        differs = (block < values[:, None]) | (block > values[:, None])
        if name == "payoffs":
            reject_cells(differs & (block != 0), "differs from the final payoff; name earlier payments cash_flow")
        else:
            reject_cells(differs, "differs from another row of its path")
        return values
    first = int(name in _AT_INTERVAL_ENDS)
    if first:
        reject_cells(np.nan_to_num(block[:, :1]) != 0, "must be zero or empty at the first date, which has no payments")
    array = block if name == "marks" else block[:, 1:] if first else block[:, :-1]
    if has_nulls:
        reject_cells(np.isnan(array), "is empty", first)
    return array
