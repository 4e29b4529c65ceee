"""Locate and load the table in a CSV, Excel or Parquet file."""

import contextlib
import csv
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import fastexcel
import polars as pl

from hedgerow.errors import InvalidInputError
from hedgerow.files import parsing
from hedgerow.files.table import Aliases, ReadOptions, Table, describe_error_cell
from hedgerow.files.workbooks import Workbook

PathLike = str | os.PathLike[str]
PARQUET_SUFFIXES = (".parquet", ".pq")

_EXCEL_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_HEAD_ROWS = 100
_VALUE_CELL = re.compile(r"\s*($|[-+(]?[$€£¥]?[.,]?\d[^a-zA-Z]*([eE][-+]?\d+)?$)")


def load_table(path: PathLike, expected: Sequence[Aliases], options: ReadOptions, large: bool = False) -> Table:
    """Load the table at `path`. Its header is the row that matches the most `expected` columns.

    With `large`, CSV columns of unformatted numbers are parsed directly to a numeric type.
    """
    path = Path(path)
    for name, choices in (("decimal", (".", ",")), ("date_order", ("dmy", "mdy"))):
        if options.get(name) not in (None, *choices):
            raise InvalidInputError(name, f"must be {choices[0]!r} or {choices[1]!r}, not {options.get(name)!r}")
    with wrap_file_errors(path):
        if path.suffix.lower() in PARQUET_SUFFIXES:
            table = _load_parquet(path, options)
        elif path.suffix.lower() in _EXCEL_SUFFIXES:
            table = _load_excel(path, expected, options)
        else:
            table = _load_csv(path, expected, options, large)
    if all(cells.has_nulls() for cells in table.frame) and table.frame.width:
        table = table.filter_rows(table.frame.select(pl.any_horizontal(pl.all().is_not_null())).to_series())
    if not len(table):
        table.raise_error("has no rows below a header")
    for number, header in enumerate(table.headers, 1):
        if parsing.is_error_text(header):
            table.raise_error(f"the header of column {number} {describe_error_cell(header)}")
    for column in itertools.takewhile(lambda column: not table.headers[column], range(len(table.headers))[::-1]):
        is_filled = table.get_cells(column).is_not_null()
        table.reject_cells(is_filled, column, "has no column name above it; check for an extra separator")
    return table


@contextlib.contextmanager
def wrap_file_errors(path: Path) -> Iterator[None]:
    """Convert errors from reading or writing `path` into InvalidInputError."""
    try:
        yield
    except UnicodeDecodeError:
        raise InvalidInputError(path.name, 'is not UTF-8 text; save it as "CSV UTF-8", or as .xlsx') from None
    except OSError as error:
        raise InvalidInputError(str(path), error.strerror or str(error)) from None
    except (pl.exceptions.PolarsError, fastexcel.FastExcelError, csv.Error) as error:
        detail = str(error).partition("\n")[0][:200]
        hint = "" if path.suffix.lower() in (*PARQUET_SUFFIXES, *_EXCEL_SUFFIXES) else "; is a quotation mark unpaired?"
        raise InvalidInputError(path.name, f"cannot be read ({detail}){hint}") from None


def wrap_frame(path: Path, frame: pl.DataFrame, options: ReadOptions) -> Table:
    """Return `frame` as a Table, for formats that store column names instead of a header row."""
    return Table(path, [*map(str.strip, frame.columns)], _cast_columns(frame), range(1, frame.height + 1), options)


def _load_parquet(path: Path, options: ReadOptions) -> Table:
    with path.open("rb") as file:  # Given a name, polars would expand wildcards and fetch URLs.
        return wrap_frame(path, pl.read_parquet(file), options)


def _cast_columns(frame: pl.DataFrame) -> pl.DataFrame:
    """Name columns by index, and cast each to a number, a date or trimmed text that is null if empty."""

    def cast_column(name: str, dtype: pl.DataType) -> pl.Expr:
        cells = pl.nth(frame.get_column_index(name))
        if dtype.is_integer() or dtype.is_float():
            return cells
        if dtype in (pl.Date, pl.Datetime):
            return cells.dt.date()
        if dtype == pl.Boolean:
            return cells.cast(pl.Int8)
        if dtype.is_decimal():
            return cells.cast(pl.String).cast(pl.Float64)
        if isinstance(dtype, pl.List):
            cells = cells.cast(pl.List(pl.String)).list.join(";")
        return cells.cast(pl.String).str.strip_chars().replace("", None)

    return frame.select(cast_column(*item).alias(str(column)) for column, item in enumerate(frame.schema.items()))


def _score_header(cells: Iterable[str | None], expected: Sequence[Aliases]) -> tuple[int, int]:
    """Score a row as a header: the count of `expected` columns that it matches, then its count of non-numeric cells."""
    names = [cell for cell in cells if cell and not _VALUE_CELL.match(cell)]
    keys = set(map(parsing.make_key, names))
    return sum(not keys.isdisjoint(aliases.split()) for aliases in expected), len(names)


def _load_excel(path: Path, expected: Sequence[Aliases], options: ReadOptions) -> Table:
    workbook = Workbook(path, options.get("sheet"))
    heads = {}
    for name in workbook.sheet_names:
        last_read = workbook.read_sheet(name)
        heads[name] = last_read.texts.head(_HEAD_ROWS).rows()
    scores = {name: [_score_header(row, expected) for row in head] for name, head in heads.items() if head}
    if not scores:
        raise InvalidInputError(path.name, "is empty")
    max_matches = max(max(row_scores)[0] for row_scores in scores.values())
    sheet, *ties = (name for name, row_scores in scores.items() if max(row_scores)[0] == max_matches)
    if ties and max_matches:
        raise InvalidInputError(path.name, f"the sheets {sheet!r} and {ties[0]!r} both match; set the sheet option")
    header = scores[sheet].index(max(scores[sheet]))
    selected = last_read if last_read.name == sheet else workbook.read_sheet(sheet)
    frame = _cast_columns(workbook.restore_precision(selected)[header + 1 :])
    headers = [(cell or "").strip() for cell in heads[sheet][header]]
    rows = range(header + 2, header + 2 + frame.height)
    return Table(path, headers, frame, rows, options, first_column=selected.first_column)


def _load_csv(path: Path, expected: Sequence[Aliases], options: ReadOptions, large: bool) -> Table:
    with path.open(encoding="utf-8-sig") as file:
        lines = list(itertools.islice(file, _HEAD_ROWS))
    heads = {separator: [next(csv.reader([line], delimiter=separator)) for line in lines] for separator in ",;\t|"}
    if not any(map(str.strip, lines)):
        raise InvalidInputError(path.name, "is empty")
    candidates = itertools.product(range(len(lines)), heads)
    header, separator = max(candidates, key=lambda pair: _score_header(heads[pair[1]][pair[0]], expected))
    # An extra unnamed column detects rows with more cells than the header.
    headers = [*(cell.strip() for cell in heads[separator][header]), ""]
    if header == 2 and not any(headers[1:]) and heads[separator][1][:1] == ["Ticker"]:  # The yfinance header.
        headers = [headers[0], *heads[separator][0][1:], ""]

    def read_rows(source: Any, dtypes: Iterable[Any]) -> pl.DataFrame:
        return pl.read_csv(
            source,
            has_header=False,
            separator=separator,
            skip_lines=header + 1,
            schema={str(column): dtype for column, dtype in enumerate(dtypes)},
            missing_columns="insert",
            extra_columns="ignore",
            truncate_ragged_lines=True,
        )

    frame, sample = None, heads[separator][header + 1 :]
    if large and _has_decimal_points(sample, separator, options):
        columns = [[row[n] for row in sample if n < len(row) and row[n]] for n in range(len(headers))]
        is_label = [_score_header([name], expected)[0] > 0 for name in headers]
        dtypes = [*map(_infer_dtype, columns, is_label, strict=True)]
        # On failure the file is read as text below, where the cell is either parsed or reported.
        with contextlib.suppress(pl.exceptions.PolarsError), path.open("rb") as raw:
            frame = read_rows(raw, dtypes)
    if frame is None or not frame.height:
        frame = read_rows(path.read_text("utf-8-sig").encode(), [pl.String] * len(headers))
    rows = range(header + 2, header + 2 + frame.height)
    return Table(path, headers, _cast_columns(frame), rows, options, separator == ",")


def _has_decimal_points(rows: list[list[str]], separator: str, options: ReadOptions) -> bool:
    """Return whether `rows` show that a point can only be a decimal mark."""
    marks = parsing.detect_decimals(pl.Series([cell for row in rows for cell in row], dtype=pl.String))
    return options.get("decimal") != "," and "," not in marks and (bool(marks) or separator == ",")


def _infer_dtype(cells: list[str], is_label: bool) -> Any:
    """Infer a type from sample `cells`. Only labels can be integers, as amounts often have fractions in later rows."""
    candidates = (pl.Int64, pl.Float64) if is_label else (pl.Float64,)
    sample = pl.Series(cells, dtype=pl.String)
    return next((dtype for dtype in candidates if not sample.cast(dtype, strict=False).has_nulls()), pl.String)
