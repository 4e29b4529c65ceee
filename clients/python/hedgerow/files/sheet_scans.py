"""Stream the cells of a workbook to find what `fastexcel` does not report.

It allocates the bounding rectangle of a sheet's cells, reads an error cell as empty, and reads a formula's cached
result even if that was never calculated. A scan decodes no values, and its memory use is at most linear in the cell
count.
"""

import functools
import io
import posixpath
import re
import string
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO
from xml.etree import ElementTree

from hedgerow.files.parsing import UNCALCULATED, is_error_text

# The area from A1 to a sheet's last row and column is limited by the larger of these two bounds.
_MAX_SPARSE_AREA, _MAX_AREA_PER_CELL = 2_000_000, 20

_COMPOUND_FILE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_ERROR_TEXTS = {0: "#NULL!", 7: "#DIV/0!", 15: "#VALUE!", 23: "#REF!", 29: "#NAME?", 36: "#NUM!", 42: "#N/A"}
_OTHER_ERROR = "#ERROR!"

# Record types of [MS-XLSB]: BrtRowHdr, BrtCellRk to BrtFmlaError, BrtCellError and BrtFmlaError, BrtBundleSh.
_XLSB_ROW, _XLSB_CELLS, _XLSB_ERRORS, _XLSB_SHEET = 0, range(2, 12), (3, 11), 156

_ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ODS_VALUE_TYPE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"


@dataclass
class SheetScan:
    """The extent and the error cells of one sheet. A cell is a zero-based (row, column) pair."""

    cell_count: int = 0
    bottom_cell: tuple[int, int] = (0, 0)
    rightmost_cell: tuple[int, int] = (0, 0)
    row_count: int = 0
    errors: dict[tuple[int, int], str] = field(default_factory=dict)

    @property
    def is_sparse(self) -> bool:
        """Whether the bounding rectangle is too large to allocate, relative to `cell_count`."""
        area = (self.bottom_cell[0] + 1) * (self.rightmost_cell[1] + 1)
        return area > max(_MAX_SPARSE_AREA, _MAX_AREA_PER_CELL * self.cell_count)

    def add_row(self, row: int, last_column: int, cell_count: int) -> None:
        """Record a row with `cell_count` non-empty cells. An empty row is ignored."""
        if not cell_count:
            return
        self.cell_count += cell_count
        self.row_count += 1
        if row >= self.bottom_cell[0]:
            self.bottom_cell = (row, last_column)
        if last_column > self.rightmost_cell[1]:
            self.rightmost_cell = (row, last_column)


def scan_sheets(content: bytes, sheet_name: str | None) -> dict[str, SheetScan]:
    """Scan each sheet that `fastexcel` allocates to read `sheet_name`, or all sheets if that is None.

    It allocates every sheet of an .xls or .ods file on opening it. Both detect the format from `content`.
    """
    if content.startswith(_COMPOUND_FILE_SIGNATURE):
        return dict(_scan_xls(content))
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if "content.xml" in archive.namelist():
            return dict(_scan_ods(archive.open("content.xml")))
        scan_archive = _scan_xlsb if "xl/workbook.bin" in archive.namelist() else _scan_xlsx
        return dict(scan_archive(archive, sheet_name))


def _open_part(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """Open a part of an Office package, whose names are case-insensitive."""
    names = {member.replace("\\", "/").lower(): member for member in archive.namelist()}
    return archive.open(names[name.lower()])


def _read_part_names(archive: zipfile.ZipFile, workbook_name: str) -> dict[str, str]:
    """Map each of the workbook's relationship ids to the name of a part."""
    relationships = ElementTree.parse(_open_part(archive, f"xl/_rels/{workbook_name}.rels")).getroot()
    targets = {item.attrib["Id"]: item.attrib["Target"] for item in relationships}
    return {key: posixpath.join("xl", target.removeprefix("xl/")).lstrip("/") for key, target in targets.items()}


def _scan_xlsx(archive: zipfile.ZipFile, sheet_name: str | None) -> Iterator[tuple[str, SheetScan]]:
    workbook = ElementTree.parse(_open_part(archive, "xl/workbook.xml")).getroot()
    namespace, part_names = workbook.tag.removesuffix("workbook"), _read_part_names(archive, "workbook.xml")
    # A library that cannot calculate stores 0 as each formula's result, and sets one of these attributes.
    has_placeholders = any(
        settings.get("fullCalcOnLoad") in ("1", "true") or settings.get("calcOnSave") in ("0", "false")
        for settings in workbook.iter(f"{namespace}calcPr")
    )
    for sheet in workbook.iter(f"{namespace}sheet"):
        if sheet_name in (None, name := sheet.attrib["name"]):
            part_id = next(value for key, value in sheet.items() if key.endswith("}id"))
            xml = _open_part(archive, part_names[part_id]).read()
            yield name, _scan_dense_sheet(xml) or _scan_xlsx_sheet(io.BytesIO(xml), namespace, has_placeholders)


def _scan_dense_sheet(xml: bytes) -> SheetScan | None:
    """Bound the extent of a dense sheet of constants without parsing it, which would take as long as reading it.

    Return None if it may have a formula, an error or a stray cell, or is not written as Excel writes it.
    """
    if any(marker in xml for marker in (b"<f>", b"<f ", b"<f/", b't="e"', b"t='e'", b"<c>")):
        return None
    columns, rows = re.findall(rb'<c r="([A-Z]+)', xml), re.findall(rb'<row r="(\d+)"', xml)
    if not (rows and columns) or len(columns) != xml.count(b"<c "):
        return None
    corner = max(map(int, rows)) - 1, max(_parse_column(letters.decode()) for letters in set(columns))
    scan = SheetScan(xml.count(b"</c>"), corner, corner, len(rows))
    return None if scan.is_sparse else scan


def _scan_xlsx_sheet(part: IO[bytes], namespace: str, has_placeholders: bool) -> SheetScan:
    scan, row = SheetScan(), -1
    row_tag, formula_tag, value_tag = (namespace + name for name in ("row", "f", "v"))
    for _, element in ElementTree.iterparse(part):
        if element.tag != row_tag:
            continue
        row, column, last_column, cell_count = int(element.get("r", row + 2)) - 1, -1, 0, 0
        for cell in element:
            reference = cell.get("r")
            column = _parse_column(reference.rstrip(string.digits)) if reference else column + 1
            if not len(cell):  # It has only a style.
                continue
            last_column, cell_count = column, cell_count + 1
            if cell.get("t") == "e":
                text = cell.findtext(value_tag, "")
                scan.errors[row, column] = text if is_error_text(text) else _OTHER_ERROR
            elif cell[0].tag == formula_tag:
                result = cell.findtext(value_tag)
                is_missing = not result and cell.get("t") not in ("str", "inlineStr")
                if is_missing or (has_placeholders and result in (None, "0", "0.0") and cell.get("t") != "b"):
                    scan.errors[row, column] = UNCALCULATED
        scan.add_row(row, last_column, cell_count)
        element.clear()
    return scan


@functools.cache
def _parse_column(letters: str) -> int:
    return functools.reduce(lambda number, letter: 26 * number + ord(letter) - ord("A") + 1, letters.upper(), 0) - 1


def _scan_xlsb(archive: zipfile.ZipFile, sheet_name: str | None) -> Iterator[tuple[str, SheetScan]]:
    part_names = _read_part_names(archive, "workbook.bin")
    for record_type, body in _read_xlsb_records(_open_part(archive, "xl/workbook.bin")):
        if record_type == _XLSB_SHEET:
            # Two integers, then the relationship id and the name, each as a length and UTF-16 text.
            id_end = 12 + 2 * struct.unpack_from("<I", body, 8)[0]
            part_id, name = body[12:id_end].decode("utf-16-le"), body[id_end + 4 :].decode("utf-16-le")
            if part_id in part_names and sheet_name in (None, name):
                yield name, _scan_xlsb_sheet(_open_part(archive, part_names[part_id]))


def _scan_xlsb_sheet(part: IO[bytes]) -> SheetScan:
    scan, row, column, cell_count = SheetScan(), 0, 0, 0
    for record_type, body in _read_xlsb_records(part):
        if record_type == _XLSB_ROW:
            scan.add_row(row, column, cell_count)
            row, cell_count = int.from_bytes(body[:4], "little"), 0
        elif record_type in _XLSB_CELLS:
            column, cell_count = int.from_bytes(body[:4], "little"), cell_count + 1
            if record_type in _XLSB_ERRORS:
                scan.errors[row, column] = _ERROR_TEXTS.get(body[8], _OTHER_ERROR)
    scan.add_row(row, column, cell_count)
    return scan


def _read_xlsb_records(part: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield each record's type and body. Its type and its size are variable-length integers, 7 bits to a byte."""
    stream = io.BufferedReader(part)  # type: ignore[type-var]

    def read_integer() -> int:
        byte = stream.read(1)[0]
        return byte if byte < 128 else byte - 128 + (read_integer() << 7)

    while stream.peek(1):
        yield read_integer(), stream.read(read_integer())


def _scan_xls(content: bytes) -> Iterator[tuple[str, SheetScan]]:
    import xlrd

    try:
        workbook = xlrd.open_workbook(file_contents=content, ragged_rows=True, logfile=io.StringIO())
    except (xlrd.XLRDError, xlrd.compdoc.CompDocError) as error:
        raise ValueError(error) from None
    for sheet in workbook.sheets():
        scan = SheetScan()
        for row in range(sheet.nrows):
            types = sheet.row_types(row)
            scan.add_row(row, len(types) - 1, len(types) - types.count(xlrd.XL_CELL_EMPTY))
            for column in (column for column, cell_type in enumerate(types) if cell_type == xlrd.XL_CELL_ERROR):
                scan.errors[row, column] = _ERROR_TEXTS.get(sheet.cell_value(row, column), _OTHER_ERROR)
        yield sheet.name, scan


def _scan_ods(part: IO[bytes]) -> Iterator[tuple[str, SheetScan]]:
    """A run of identical cells or rows is stored once, and counts once towards `cell_count`."""
    scan, row = SheetScan(), 0
    row_tag, table_tag, formula = (_ODS_TABLE + name for name in ("table-row", "table", "formula"))
    row_repeats, column_repeats = (f"{_ODS_TABLE}number-{axis}-repeated" for axis in ("rows", "columns"))
    for _, element in ElementTree.iterparse(part):
        if element.tag == row_tag:
            next_row, column, last_column, cell_count = row + int(element.get(row_repeats, 1)), 0, 0, 0
            for cell in element:
                next_column, has_value = column + int(cell.get(column_repeats, 1)), cell.get(_ODS_VALUE_TYPE)
                if has_value or cell.get(formula):
                    last_column, cell_count = next_column - 1, cell_count + 1
                    # An error's value is an empty string or 0; only its displayed text differs.
                    if is_error_text(text := cell.findtext("{*}p", "")):
                        scan.errors[row, column] = text
                    elif not (has_value or len(cell)):
                        scan.errors[row, column] = UNCALCULATED
                column = next_column
            scan.add_row(next_row - 1, last_column, cell_count)
            row = next_row
            element.clear()
        elif element.tag == table_tag:
            yield element.get(f"{_ODS_TABLE}name", ""), scan
            scan, row = SheetScan(), 0
