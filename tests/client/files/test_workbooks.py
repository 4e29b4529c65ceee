"""Error cells, uncalculated formulas and stray cells, in each workbook format."""

import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import xlsxwriter

from hedgerow import InvalidInputError
from hedgerow.files import read_positions, read_prices, read_quotes, read_scenarios

# Cells by zero-based (row, column). The .xls files in data/ hold the same table, written with xlwt.
LOOKBACK = {(1, 1): "Type", (1, 2): "Qty", (1, 3): "Strike", (2, 1): "lookback call", (2, 2): -3, (2, 3): 90.5}


def write_xlsx(path, cells):
    workbook = openpyxl.Workbook()
    workbook.active.title = "Book"
    for (row, column), value in cells.items():
        workbook.active.cell(row + 1, column + 1, value)
    workbook.save(path)
    return path


def write_ods(path, cells):
    def format_cell(value):
        if value == "#N/A":  # As LibreOffice stores it.
            attributes = 'table:formula="of:=NA()" office:value-type="string" office:string-value=""'
        elif isinstance(value, str):
            attributes = 'office:value-type="string"'
        else:
            attributes = f'office:value-type="float" office:value="{value}"'
        return f"<table:table-cell {attributes}><text:p>{value}</text:p></table:table-cell>"

    body, next_row = "", 0
    for row in sorted({row for row, _ in cells}):
        if row > next_row:
            body += (
                f'<table:table-row table:number-rows-repeated="{row - next_row}"><table:table-cell/></table:table-row>'
            )
        body, next_row, next_column = body + "<table:table-row>", row + 1, 0
        for column in sorted(column for cell_row, column in cells if cell_row == row):
            if column > next_column:
                body += f'<table:table-cell table:number-columns-repeated="{column - next_column}"/>'
            body, next_column = body + format_cell(cells[row, column]), column + 1
        body += "</table:table-row>"
    prefixes = ("office", "table", "text")
    namespaces = " ".join(f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in prefixes)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {namespaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="Book">{body}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    return path


def write_xlsb(path, cells):
    def pack_record(record_type, body=b""):
        prefix = [record_type] if record_type < 128 else [record_type % 128 + 128, record_type // 128]
        return bytes([*prefix, len(body)]) + body

    def pack_text(text):
        return struct.pack("<I", len(text)) + text.encode("utf-16-le")

    sheet = pack_record(129) + pack_record(148, struct.pack("<4I", 0, 2, 0, 3)) + pack_record(145)
    for row in sorted({row for row, _ in cells}):
        sheet += pack_record(0, struct.pack("<I", row) + bytes(13))
        for column in sorted(column for cell_row, column in cells if cell_row == row):
            value, cell = cells[row, column], struct.pack("<2I", column, 0)
            if value == "#N/A":
                sheet += pack_record(3, cell + b"\x2a")
            elif isinstance(value, str):
                sheet += pack_record(6, cell + pack_text(value))
            else:
                sheet += pack_record(5, cell + struct.pack("<d", value))
    listing = pack_record(156, struct.pack("<2I", 0, 1) + pack_text("rId1") + pack_text("Book"))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("xl/workbook.bin", listing + pack_record(144) + pack_record(157) + pack_record(132))
        archive.writestr("xl/worksheets/sheet1.bin", sheet + pack_record(146) + pack_record(130))
        for name, kind, target in (
            ("_rels/.rels", "officeDocument", "xl/workbook.bin"),
            ("xl/_rels/workbook.bin.rels", "worksheet", "worksheets/sheet1.bin"),
        ):
            uri = f"http://schemas.openxmlformats.org/officeDocument/2006/relationships/{kind}"
            relationship = f'<Relationship Id="rId1" Type="{uri}" Target="{target}"/>'
            archive.writestr(name, f"<Relationships>{relationship}</Relationships>")
    return path


WRITERS = {"xlsx": write_xlsx, "ods": write_ods, "xlsb": write_xlsb}


def write_workbook(directory, suffix, cells, xls_name=None):
    path = directory / f"book.{suffix}"
    if suffix == "xls":
        return shutil.copy(Path(__file__).parent / "data" / xls_name, path)
    return WRITERS[suffix](path, cells)


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_table_away_from_the_first_cell_is_read(tmp_path, suffix):
    expected = {"row": 3, "kind": "lookback", "right": "call", "quantity": -3, "strike": 90.5}
    assert read_positions(write_workbook(tmp_path, suffix, LOOKBACK)) == [expected]


@pytest.mark.parametrize("suffix", [*WRITERS, "xls"])
def test_an_error_cell_is_rejected_by_its_reference(tmp_path, suffix):
    path = write_workbook(tmp_path, suffix, LOOKBACK | {(2, 3): "#N/A"}, "error_cell.xls")
    with pytest.raises(InvalidInputError, match="column 'Strike': cell D3 holds the spreadsheet error '#N/A'"):
        read_positions(path)


@pytest.mark.parametrize("suffix", [*WRITERS, "xls"])
def test_a_stray_cell_is_rejected_by_its_reference(tmp_path, suffix):
    path = write_workbook(tmp_path, suffix, LOOKBACK | {(65535, 255): "x"}, "stray_cell.xls")
    with pytest.raises(InvalidInputError, match="sheet 'Book', cell IV65536: is far from the table"):
        read_positions(path)


def test_a_stray_cell_beside_a_long_table_is_named_and_another_sheet_can_be_chosen(tmp_path):
    cells = LOOKBACK | {(row, 2): 1 for row in range(3, 200)} | {(6, 16383): "x"}
    workbook = openpyxl.load_workbook(path := write_xlsx(tmp_path / "book.xlsx", cells))
    for row in (["type", "qty"], ["stock", 7]):
        (workbook["Clean"] if "Clean" in workbook else workbook.create_sheet("Clean")).append(row)
    workbook.save(path)
    with pytest.raises(InvalidInputError, match="cell XFD7"):
        read_positions(path)
    assert read_positions(path, sheet="Clean") == [{"row": 2, "kind": "stock", "quantity": 7}]


def test_an_error_is_rejected_only_where_its_cell_is_read(tmp_path):
    cells = LOOKBACK | {(1, 4): "Delta", (2, 4): "#DIV/0!", (3, 1): "stock", (3, 2): 5, (3, 3): "#N/A"}
    with pytest.warns(match="not read: 'Delta'"):
        assert [row["quantity"] for row in read_positions(write_xlsx(tmp_path / "a.xlsx", cells))] == [-3, 5]
    for errors, message in (
        ({(3, column): "#REF!" for column in (1, 2, 3)}, "cell B4 holds"),
        ({(1, 3): "#REF!"}, "the header of column 3 holds"),
    ):
        with pytest.raises(InvalidInputError, match=message):
            read_positions(write_xlsx(tmp_path / "b.xlsx", LOOKBACK | errors))


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize(
    ("read", "text"),
    [
        (read_positions, "ticker,type,qty\n#N/A,stock,5"),
        (read_prices, "date,ticker,close\n2024-01-02,#REF!,5"),
        (read_quotes, "years,strike,type,price,spot\n1,90,call,3,#VALUE!"),
        (read_scenarios, "path,date,mark,initial_wealth\n1,0,90,2\n1,1,91,#NUM!"),
    ],
)
def test_every_reader_rejects_an_error(tmp_path, read, text, suffix):
    (path := tmp_path / f"table.{suffix}").write_text(text)
    if suffix == "xlsx":
        rows = [line.split(",") for line in text.splitlines()]
        write_xlsx(path, {index: str(value) for index, value in np.ndenumerate(np.array(rows))})
    with pytest.raises(InvalidInputError, match="holds the spreadsheet error"):
        read(path)


@pytest.mark.parametrize("calculation_mode", ["auto", "manual"])
def test_a_placeholder_result_is_rejected_and_a_stored_result_is_read(tmp_path, calculation_mode):
    def write_formula(**result):
        with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as workbook:
            workbook.set_calc_mode(calculation_mode)
            sheet = workbook.add_worksheet()
            for (row, column), value in LOOKBACK.items():
                sheet.write(row, column, value)
            sheet.write_formula("C3", "=-2*4", **result)
        return path

    with pytest.raises(InvalidInputError, match="cell C3 holds a formula that was never calculated"):
        read_positions(write_formula())
    assert read_positions(write_formula(value=-8))[0]["quantity"] == -8


def test_a_formula_without_a_result_is_rejected_and_a_calculated_zero_is_read(tmp_path):
    path = write_xlsx(tmp_path / "script.xlsx", LOOKBACK | {(2, 3): "=45*2"})
    with pytest.raises(InvalidInputError, match="cell D3 holds a formula that was never calculated"):
        read_positions(path)
    with xlsxwriter.Workbook(path) as workbook:
        workbook.calc_on_load = False  # As Excel saves it.
        sheet = workbook.add_worksheet()
        sheet.write_column("A1", ["type", "stock"])
        sheet.write_column("B1", ["qty", "=4-4"])
    assert read_positions(path)[0]["quantity"] == 0
