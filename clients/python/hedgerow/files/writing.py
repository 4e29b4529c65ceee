"""Write a table as CSV or Parquet."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from hedgerow.errors import InvalidInputError
from hedgerow.files.loading import PARQUET_SUFFIXES, PathLike, wrap_file_errors
from hedgerow_protos.atomic_write import open_atomic

# A spreadsheet set to another separator also starts a cell after a semicolon, a tab or a line break.
_FORMULA = r"""(^|[;\t\r\n])([\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])"""


def write_table(path: PathLike, columns: Mapping[str, Any]) -> None:
    """Write `columns` as Parquet or CSV, according to the suffix of `path`.

    In CSV, text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe.
    """
    path = Path(path)
    if path.suffix.lower() not in (*PARQUET_SUFFIXES, ".csv"):
        raise InvalidInputError(path.name, "must end in .parquet or .csv")
    series = [pl.Series(name, values) for name, values in columns.items()]
    for column in series:
        if column.dtype.is_nested() or len(column) != len(series[0]):
            raise InvalidInputError(column.name, f"must be one column of {len(series[0])} values")
    with wrap_file_errors(path), open_atomic(path) as file:
        if path.suffix.lower() in PARQUET_SUFFIXES:
            pl.DataFrame(series).write_parquet(file)
        else:  # Without a byte-order mark, Excel assumes an encoding other than UTF-8.
            pl.DataFrame([*map(_sanitize_column, series)]).write_csv(file, include_bom=True, quote_style="non_numeric")


def _sanitize_column(column: pl.Series) -> pl.Series:
    if column.dtype.is_float():  # The shortest decimal form of a float32 parses to a different float64.
        column = column.cast(pl.Float64)
    elif column.dtype in (pl.String, pl.Categorical, pl.Enum):
        column = _escape_formulas(column.cast(pl.String))
    return column.alias(_escape_formulas(pl.Series([column.name]))[0])


def _escape_formulas(texts: pl.Series) -> pl.Series:
    return texts.str.replace_all(_FORMULA, "${1}'${2}")
