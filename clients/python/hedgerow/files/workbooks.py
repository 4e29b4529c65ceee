"""Read the sheets of a workbook as text, with error cells kept as their error text."""

import collections
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import fastexcel
import polars as pl

from hedgerow.errors import InvalidInputError
from hedgerow.files.parsing import format_cell_reference
from hedgerow.files.sheet_scans import SheetScan, scan_sheets


class Sheet(NamedTuple):
    """A sheet's cells as text, from row 1 and from the zero-based `first_column`."""

    name: str
    texts: pl.DataFrame
    first_column: int


class Workbook:
    """An Excel or OpenDocument file, limited to the sheet `sheet_name` if that is given."""

    def __init__(self, path: Path, sheet_name: str | None) -> None:
        content = path.read_bytes()
        try:
            self._scans = scan_sheets(content, sheet_name)
        except (zipfile.BadZipFile, zlib.error, ElementTree.ParseError, struct.error, LookupError, ValueError) as error:
            raise InvalidInputError(path.name, f"cannot be read ({error!s:.200})") from None
        for name, scan in self._scans.items():
            _reject_stray_cell(path, name, scan)
        self._reader = fastexcel.read_excel(content)
        if sheet_name not in (None, *self._reader.sheet_names):
            available = ", ".join(map(repr, self._reader.sheet_names))
            raise InvalidInputError(path.name, f"has no sheet {sheet_name!r}, only {available}")
        self.sheet_names = [sheet_name] if sheet_name else self._reader.sheet_names

    def read_sheet(self, name: str) -> Sheet:
        """Read a sheet, with its numbers rounded to nine decimals."""
        loaded, errors = self._load_sheet(name, "string"), self._scans[name].errors
        texts = loaded.to_polars()
        loaded_columns = dict(zip((column.absolute_index for column in loaded.selected_columns), texts, strict=True))
        error_rows = collections.defaultdict(list)
        for row, column in errors:
            error_rows[column].append(row)
        if not (indices := [*loaded_columns, *error_rows]):
            return Sheet(name, texts, 0)
        # A formula without a result is empty to the reader, so it can lie outside the loaded rectangle.
        height = max([texts.height, *(row + 1 for row, _ in errors)])
        columns = {}
        for index in range(min(indices), max(indices) + 1):
            cells, rows = loaded_columns.get(index, pl.Series(dtype=pl.String)), error_rows[index]
            cells = cells.extend_constant(None, height - len(cells))
            columns[str(index)] = cells.scatter(rows, [errors[row, index] for row in rows]) if rows else cells
        return Sheet(name, pl.DataFrame(columns), min(indices))

    def restore_precision(self, sheet: Sheet) -> pl.DataFrame:
        """Return the sheet's texts with every digit of each number.

        The reader converts only numeric cells to booleans. The suffix "e0" marks the point in 1.234 as decimal.
        """
        loaded = self._load_sheet(sheet.name, "float")
        indices, all_numbers = [column.absolute_index for column in loaded.selected_columns], loaded.to_polars()
        del loaded  # Free the sheet's cells before the next load.
        all_booleans, columns = self._load_sheet(sheet.name, "boolean").to_polars(), []
        for index, numbers, booleans in zip(indices, all_numbers, all_booleans, strict=True):
            texts = sheet.texts[str(index)]
            is_fraction = (booleans.is_not_null() & (numbers != numbers.round())).fill_null(False)
            exact = numbers.filter(is_fraction).cast(pl.String).str.replace(r"^([^e]*)$", "${1}e0")
            columns.append(texts.scatter(is_fraction.arg_true(), exact))
        return sheet.texts.with_columns(columns)

    def _load_sheet(self, name: str, dtype: Any) -> fastexcel.ExcelSheet:
        return self._reader.load_sheet(name, header_row=None, skip_rows=0, dtypes=dtype)


def _reject_stray_cell(path: Path, sheet_name: str, scan: SheetScan) -> None:
    if scan.is_sparse:
        height, width = scan.bottom_cell[0] + 1, scan.rightmost_cell[1] + 1
        # The rectangle is too large in the direction in which the smaller share of it is used.
        is_too_tall = scan.row_count / height < scan.cell_count / scan.row_count / width
        reference = format_cell_reference(*(scan.bottom_cell if is_too_tall else scan.rightmost_cell))
        message = f"is far from the table ({scan.cell_count:,} cells span {height:,} rows and {width:,} columns)"
        raise InvalidInputError(f"{path.name}, sheet {sheet_name!r}, cell {reference}", f"{message}; delete it")
