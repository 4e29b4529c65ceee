"""Parse a table's cells as text, numbers or dates, with errors that name the file, the row and the column."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn, TypedDict

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hedgerow.errors import InvalidInputError
from hedgerow.files import parsing
from hedgerow.files.parsing import DateOrder, DecimalMark

_SAMPLE_ROWS = 200

Aliases = str
"""The accepted header keys of one column, separated by spaces. Keys after a `|` apply only if none before it match."""


class ReadOptions(TypedDict, total=False):
    """Overrides for an ambiguous file: the decimal mark, the order of day and month, and the sheet name."""

    decimal: DecimalMark | None
    date_order: DateOrder | None
    sheet: str | None


@dataclass(frozen=True)
class Table:
    """A file's cells, addressed by column index. Text is trimmed, and null if empty.

    `row_numbers` are those that a spreadsheet displays. `first_column` is the zero-based sheet index of column 0 in a
    workbook. Reading an error cell raises InvalidInputError.
    """

    path: Path
    headers: list[str]
    frame: pl.DataFrame
    row_numbers: range | NDArray[np.int64]
    options: ReadOptions
    is_comma_separated: bool = False
    first_column: int | None = None

    def __len__(self) -> int:
        return len(self.row_numbers)

    def raise_error(self, message: str, index: int | None = None, column: int | None = None) -> NoReturn:
        """Raise InvalidInputError that names the file, and the row at `index` and `column` if they are given."""
        location = [self.path.name]
        if index is not None:
            location.append(f"row {self.row_numbers[index]}")
        if column is not None:
            location.append(f"column {self.headers[column]!r}" if self.headers[column] else f"column {column + 1}")
        raise InvalidInputError(", ".join(location), message)

    def reject_cells(self, is_invalid: pl.Series, column: int, message: str) -> None:
        """Raise InvalidInputError for the first cell where `is_invalid` is true; `message` follows its value."""
        if is_invalid.any():
            index = int(is_invalid.arg_true()[0])
            value = self.frame[index, column]
            excerpt = repr(str(value).removesuffix("e0")[:60])
            self.raise_error("is empty" if value is None else f"{excerpt} {message}", index, column)

    def find_columns(self, aliases: Aliases) -> list[int]:
        """Return the indices of all columns whose header matches `aliases`."""
        return [index for index, name in enumerate(self.headers) if parsing.make_key(name) in aliases.split()]

    def find_column(self, aliases: Aliases) -> int | None:
        """Return the index of the column that matches `aliases`, or None. Tied matches are an error."""
        for tier in aliases.split("|"):
            if len(matches := self.find_columns(tier)) > 1:
                first, second = (self.headers[column] for column in matches[:2])
                self.raise_error(f"the columns {first!r} and {second!r} may mean the same; remove or rename one")
            if matches:
                return matches[0]
        return None

    def require_column(self, aliases: Aliases) -> int:
        """Return the index of the column that matches `aliases`, which must exist."""
        if (column := self.find_column(aliases)) is None:
            examples = " or ".join(aliases.replace("|", "").split()[:3])
            self.raise_error(f"has no column named {examples}; {self.describe_columns()}")
        return column

    def describe_columns(self) -> str:
        """Return the first 30 headers, for an error message."""
        return f"its columns are {', '.join(repr(header[:40]) for header in self.headers[:30])}"

    def find_unused(self, used: Iterable[int | None]) -> list[int]:
        """Return the indices of the named columns that are not in `used`."""
        return sorted({column for column, header in enumerate(self.headers) if header} - set(used))

    def warn_unread(self, columns: Sequence[int]) -> None:
        """Warn that `columns` were not read, unless there are none."""
        if columns:
            names = ", ".join(repr(self.headers[column]) for column in columns)
            warnings.warn(f"{self.path.name}: these columns were not read: {names}", stacklevel=3)

    def filter_rows(self, mask: pl.Series) -> Table:
        """Return the rows where `mask` is true."""
        return replace(self, frame=self.frame.filter(mask), row_numbers=np.asarray(self.row_numbers)[mask.to_numpy()])

    def explode_lists(self, column: int, separators: str) -> Table:
        """Return a table with one row for each item of the lists in `column`, split at any of `separators`."""
        name = self.frame.columns[column]
        items = self.get_texts(column).str.extract_all(f"[^{separators}]+")
        frame = self.frame.with_columns(items.alias(name)).with_row_index().explode(name)
        rows = np.asarray(self.row_numbers)[frame["index"].to_numpy()]
        return replace(self, frame=frame.drop("index").with_columns(pl.col(name).str.strip_chars()), row_numbers=rows)

    def get_cells(self, column: int) -> pl.Series:
        """Return `column` as loaded. An error cell raises InvalidInputError."""
        cells = self.frame.to_series(column)
        if cells.dtype == pl.String and (is_error := cells.str.contains(parsing.ERROR_TEXT)).any():
            index = int(is_error.arg_true()[0])
            message = describe_error_cell(cells[index])
            if self.first_column is not None:
                reference = parsing.format_cell_reference(int(self.row_numbers[index]) - 1, self.first_column + column)
                message = f"cell {reference} {message}"
            self.raise_error(message, index, column)
        return cells

    def clear_errors(self, column: int, is_unused: pl.Series | bool = True) -> Table:
        """Return the table with the error cells of `column` empty, in the rows where `is_unused` is true."""
        if (cells := self.frame.to_series(column)).dtype != pl.String:
            return self
        is_cleared = cells.str.contains(parsing.ERROR_TEXT).fill_null(False) & is_unused
        return replace(self, frame=self.frame.with_columns(cells.set(is_cleared, None)))

    def get_texts(self, column: int) -> pl.Series:
        """Return `column` as NFC-normalized text."""
        cells = self.get_cells(column)
        if cells.dtype.is_float():  # pandas casts an integer column with nulls to float.
            return cells.cast(pl.String).str.strip_suffix(".0")
        return cells.cast(pl.String).str.normalize("NFC")

    def has_value(self, column: int) -> pl.Series:
        """Return whether each cell is neither empty nor a placeholder such as "n/a"."""
        return ~self.get_texts(column).str.to_lowercase().is_in(parsing.NOT_APPLICABLE).fill_null(True)

    def get_names(self, column: int) -> pl.Series:
        """Return `column` as text, with one spelling for values that differ only in case, independent of row order."""
        distinct = (texts := self.get_texts(column)).drop_nulls().unique().sort(descending=True)
        spellings = {text.casefold(): text for text in distinct}
        return texts.replace({text: spellings[text.casefold()] for text in distinct})

    def require_filled(self, column: int) -> Table:
        """Return this table, or raise InvalidInputError if `column` has an empty cell."""
        self.reject_cells(self.get_cells(column).is_null(), column, "")
        return self

    def parse_numbers(self, column: int, percent: bool = False) -> pl.Series:
        """Return finite numbers, with null for an empty cell. A numeric column keeps its type.

        With `percent`, "5%" is 0.05; otherwise it is an error.
        """
        cells = self.get_cells(column)
        if cells.dtype.is_integer():
            return cells
        values = cells if cells.dtype.is_float() else self._parse_texts(column, percent)
        if not math.isfinite(values.sum()):  # Faster than an elementwise test.
            self.reject_cells(~values.is_finite(), column, "is not a finite number")
        return values

    def parse_floats(self, column: int, percent: bool = False) -> pl.Series:
        """Return `column` as Float64. An empty cell is an error."""
        return self.require_filled(column).parse_numbers(column, percent).cast(pl.Float64)

    def parse_positive(self, column: int, percent: bool = False) -> pl.Series:
        """Return `column` as Float64. A cell that is empty or not positive is an error."""
        self.reject_cells((values := self.parse_floats(column, percent)) <= 0, column, "must be above zero")
        return values

    def is_date(self, column: int) -> pl.Series:
        """Return whether each cell is a date in some order of day and month."""
        return self._map_texts(column, lambda text: bool(parsing.parse_date(text)), pl.Boolean()).fill_null(False)

    def parse_dates(self, column: int) -> pl.Series:
        """Return `column` as dates. An empty cell is an error.

        The order of day and month comes from `options`, else from `column`, else from the whole table.
        """
        if self.require_filled(column).get_cells(column).dtype == pl.Date:
            return self.get_cells(column)
        texts = self.get_texts(column)
        parsed = {text: parsing.parse_date(text) for text in texts.unique()}
        invalid = [text for text, dates in parsed.items() if not dates]
        self.reject_cells(texts.is_in(invalid), column, "is not a date; write it as 2024-01-31, or use a date cell")
        order = self.options.get("date_order")
        if order is None:
            orders = _detect_orders(parsed)
            if not orders and (ambiguous := [text for text, dates in parsed.items() if len({*dates.values()}) > 1]):
                orders = _detect_orders(self._search_cells(r"^\d\d?[-/]\d\d?[-/]\d").unique())
                message = "may have its day or its month first; write 2024-01-31, or set date_order to dmy or mdy"
                self.reject_cells(texts.is_in(ambiguous) & (len(orders) != 1), column, message)
            order = orders[0] if orders else "dmy"
        conflicts = [text for text, dates in parsed.items() if order not in dates]
        first = "day" if order == "dmy" else "month"
        self.reject_cells(texts.is_in(conflicts), column, f"is not a date with the {first} first, as the others are")
        return self._map_texts(column, lambda text: parsed[text][order], pl.Date())

    def _map_texts(self, column: int, function: Callable[[str], object], dtype: pl.DataType) -> pl.Series:
        texts = self.get_texts(column)
        distinct = texts.drop_nulls().unique()
        mapped = texts.replace_strict(distinct, pl.Series([*map(function, distinct)], dtype=dtype), return_dtype=dtype)
        return mapped.cast(dtype)  # An empty mapping leaves the type unchanged.

    def _search_cells(self, pattern: str) -> pl.Series:
        texts = [cells.filter(cells.str.contains(pattern)) for cells in self.frame if cells.dtype == pl.String]
        return pl.concat([pl.Series(dtype=pl.String), *texts])

    def _parse_texts(self, column: int, percent: bool) -> pl.Series:
        cells = self.get_cells(column).cast(pl.String)
        if (unformatted := self._parse_unformatted(cells)) is not None:
            return unformatted
        stripped = parsing.strip_currency(cells)
        mark = self.options.get("decimal") or self._infer_decimal(column, stripped)
        values = parsing.parse_numbers(stripped, mark)
        if values.null_count() > cells.null_count():
            is_numeric = stripped.str.ends_with("e0") & values.is_null()
            values = parsing.parse_numbers(stripped, ".").zip_with(is_numeric.fill_null(False), values)
            message = f"is not a number{' with a decimal comma' * (mark == ',')}"
            self.reject_cells(values.is_null() & cells.is_not_null(), column, message)
        is_percent = stripped.str.ends_with("%").fill_null(False)
        self.reject_cells(is_percent & (not percent), column, "must be a number, not a percentage")
        return (values / 100).zip_with(is_percent, values)

    def _parse_unformatted(self, cells: pl.Series) -> pl.Series | None:
        """Parse a long column without regular expressions if its only mark is the decimal mark of its first rows."""
        if len(cells) <= _SAMPLE_ROWS:
            return None
        marks = {self.options.get("decimal")} - {None} or parsing.detect_decimals(cells.head(_SAMPLE_ROWS))
        if any(cells.str.contains(mark, literal=True).any() for mark in ".," if marks != {mark}):
            return None
        values = cells.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
        return values if values.null_count() == cells.null_count() else None

    def _infer_decimal(self, column: int, stripped: pl.Series) -> DecimalMark:
        """Infer the decimal mark from `column`, or else from the whole table."""
        marks = parsing.detect_decimals(stripped)
        if not marks and (ambiguous := stripped.str.contains(parsing.AMBIGUOUS_NUMBER)).any():
            marks = parsing.detect_decimals(parsing.strip_currency(self._search_cells("[0-9][.,][0-9]")))
            if not marks and self.is_comma_separated:
                ambiguous &= stripped.str.contains(",")
            message = "may have a decimal mark or a thousands separator; remove it, or set decimal to . or ,"
            self.reject_cells(ambiguous & (len(marks) != 1), column, message)
        return "," if marks == {","} else "."


def describe_error_cell(text: str) -> str:
    """Return the error message for a cell that contains the error value `text`."""
    if text == parsing.UNCALCULATED:
        return "holds a formula that was never calculated; recalculate and save it in a spreadsheet, or write its value"
    return f"holds the spreadsheet error {text[:60]!r}; correct it"


def _detect_orders(texts: Iterable[str]) -> list[DateOrder]:
    return sorted({next(iter(dates)) for text in texts if len(dates := parsing.parse_date(text)) == 1})
