"""Positions, prices and quotes parse identically in every file format, or are rejected with the cause."""

import csv
import io
from datetime import date

import numpy as np
import openpyxl
import polars as pl
import pytest
import xlsxwriter

from hedgerow import InvalidInputError
from hedgerow.files import read_positions, read_prices, read_quotes, read_scenarios, write_table

JUNE, JULY = date(2024, 6, 21), date(2024, 7, 5)
POSITIONS = [
    ["Ticker", "Type", "Style", "Side", "Qty", "Strike", "Maturity", "Contract Size"],
    ["ABC", "C", "European", "Sell", 1200, 1234.5, JUNE, 100],
    ["abc", "Put", "American", "Buy", 5, 99.125, JULY, 100],
    ["ABC", "Stock", None, "Buy", 25000, None, None, None],
]
PRICES = [["Date", "ABC", "XYZ"], [date(2024, 1, 5), 1234.5, 1.234], [date(2024, 1, 16), 1240.123456789012, 2.5]]
QUOTES = [
    ["Quote Date", "Expiration", "Strike", "C/P", "Bid", "Ask", "Underlying Price"],
    [date(2024, 6, 3), JUNE, 1200, "C", 40.5, 41.5, 1234.5],
    [date(2024, 6, 3), JULY, 1250.5, "put", 0, 0.25, 1234.5],
]
SCENARIOS = [
    ["Path", "Date", "mark_a", "feature_x", "Payoff"],
    *(
        [path, day, 1000.5 + path + day.month, -0.25 * path, path * (day == JULY)]
        for path in (1, 2)
        for day in (JUNE, JULY)
    ),
]
OPTION = {"underlying": "ABC", "multiplier": 100}
KINDS = {
    "positions": (
        POSITIONS,
        lambda path: [{key: value for key, value in entry.items() if key != "row"} for entry in read_positions(path)],
        [
            OPTION | {"kind": "european", "right": "call", "quantity": -1200, "strike": 1234.5, "expiry": JUNE},
            OPTION | {"kind": "american", "right": "put", "quantity": 5, "strike": 99.125, "expiry": JULY},
            {"underlying": "ABC", "kind": "stock", "quantity": 25000},
        ],
    ),
    "prices": (
        PRICES,
        lambda path: list_prices(read_prices(path)),
        [list(column) for column in zip(*PRICES[1:], strict=True)],
    ),
    "quotes": (
        QUOTES,
        lambda path: [np.asarray(part).tolist() for part in read_quotes(path)[:-1]],
        [[18 / 365, 32 / 365], [1200, 1250.5], ["call", "put"], [41, 0.125], None, 1234.5, date(2024, 6, 3)],
    ),
    "scenarios": (
        SCENARIOS,
        lambda path: {name: array.ravel().tolist() for name, array in read_scenarios(path).arrays.items()},
        {"marks": [1007.5, 1008.5, 1008.5, 1009.5], "features": [-0.25, -0.5], "payoffs": [1, 2]},
    ),
}


def list_prices(prices):
    return [prices.dates.tolist(), *(prices.series[name].tolist() for name in ("ABC", "XYZ"))]


def format_csv(rows, separator=",", number=str, date_format="%Y-%m-%d", **dialect):
    def format_cell(cell):
        if isinstance(cell, date):
            return cell.strftime(date_format)
        return number(cell) if isinstance(cell, int | float) else cell

    csv.writer(text := io.StringIO(), delimiter=separator, **dialect).writerows([map(format_cell, row) for row in rows])
    return text.getvalue()


def make_comma_formatter(group):
    return lambda number: f"{number:,}".translate({ord(","): group, ord("."): ","})


def pad_rows(rows):
    return [["Desk report, June"], [], rows[0], rows[1], [], *rows[2:], [None] * len(rows[0])]


CSV_VARIANTS = {
    "default": format_csv,
    "byte-order mark": lambda rows: "\ufeff" + format_csv(rows),
    "old Mac line ends": lambda rows: format_csv(rows, lineterminator="\r"),
    "tabs": lambda rows: format_csv(rows, "\t"),
    "quoted": lambda rows: format_csv(rows, quoting=csv.QUOTE_ALL),
    "spaces": lambda rows: format_csv(rows).replace(",", " , "),
    "trailing separator": lambda rows: format_csv([[*row, None] for row in rows]),
    "decimal commas": lambda rows: "sep=;\n" + format_csv(rows, ";", make_comma_formatter(""), "%d.%m.%Y"),
    "thousands points": lambda rows: format_csv(rows, ";", make_comma_formatter(".")),
    "thousands spaces": lambda rows: format_csv(rows, ";", make_comma_formatter("\xa0")),
    "accounting": lambda rows: format_csv(rows, number=lambda n: f"(${-n:,})" if n < 0 else f"${n:,}"),
    "day first": lambda rows: format_csv(rows, date_format="%d/%m/%Y"),
    "month first": lambda rows: format_csv(rows, date_format="%m/%d/%y"),
    "month names": lambda rows: format_csv(rows, date_format="%d-%b-%y"),
    "long dates": lambda rows: format_csv(rows, date_format="%B %d, %Y"),
    "compact dates": lambda rows: format_csv(rows, date_format="%Y%m%d"),
    "timestamps": lambda rows: format_csv(rows, date_format="%Y-%m-%d 23:00:00-05:00"),
    "capitals": lambda rows: format_csv(rows).upper(),
    "columns reversed": lambda rows: format_csv([row[::-1] for row in rows]),
    "title and empty rows": lambda rows: format_csv(pad_rows(rows)),
}


@pytest.fixture
def write_file(tmp_path):
    def save(text, name="file.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index + 1, 1, row)
    return path


@pytest.mark.parametrize("variant", CSV_VARIANTS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_csv_variant_parses_identically(write_file, kind, variant):
    rows, read, expected = KINDS[kind]
    assert read(write_file(CSV_VARIANTS[variant](rows))) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_excel_and_parquet_parse_identically(tmp_path, kind):
    rows, read, expected = KINDS[kind]
    assert read(write_workbook(tmp_path / "a.XLSX", notes=[["Read me"]], empty=[], data=pad_rows(rows))) == expected
    typed_as_text = list(csv.reader(io.StringIO(format_csv(rows, number=make_comma_formatter(".")))))
    assert read(write_workbook(tmp_path / "b.xlsx", data=typed_as_text)) == expected
    pl.DataFrame(rows[1:], rows[0], orient="row").write_parquet(tmp_path / "[c].parquet")
    assert read(tmp_path / "[c].parquet") == expected


def test_rows_are_numbered_as_a_spreadsheet_shows_them(write_file, tmp_path):
    assert [entry["row"] for entry in read_positions(write_file(format_csv(pad_rows(POSITIONS))))] == [4, 6, 7]
    path = write_workbook(tmp_path / "a.xlsx", s=pad_rows(POSITIONS))
    assert [entry["row"] for entry in read_positions(path)] == [5, 7, 8]


def test_excel_errors_name_the_sheet_or_cell(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", old=POSITIONS[:2], new=POSITIONS)
    with pytest.raises(InvalidInputError, match="'old' and 'new' both match"):
        read_positions(path)
    assert len(read_positions(path, sheet="new")) == 3
    book = openpyxl.load_workbook(path)
    book["new"]["I4"] = "#N/A"
    book.save(path)
    with pytest.raises(InvalidInputError, match="row 4, column 'Contract Size': cell I4 holds the spreadsheet error"):
        read_positions(path, sheet="new")


def test_every_position_kind_is_parsed(write_file):
    text = """kind,right,quantity,strike,barrier,knock,start,moneyness,underlying,weights,exercise_dates,Trader
        Asian call,,-1,100,,,,,0700,,,Ann
        barrier,P,2,100,80,down_and_out,,,,,,
        lookback,put,1,,,,,,,,,
        Forward Start,straddle,1,,,,5,105%,,,,
        variance swap,,1,0.04,,,,,,,,
        basket,call,1,100,,,,,A; B,0.25;0.75,,
        bermudan,put,(3),90,,,,,,,10; 2024-06-21,
        """
    with pytest.warns(UserWarning, match="not read: 'Trader'"):
        actual = read_positions(write_file(text))
    assert [entry.pop("row") for entry in actual] == [2, 3, 4, 5, 6, 7, 8]
    assert [entry.pop("quantity") for entry in actual] == [-1, 2, 1, 1, 1, 1, -3]
    assert actual == [
        {"kind": "asian", "right": "call", "strike": 100, "underlying": "0700"},
        {"kind": "barrier", "right": "put", "strike": 100, "barrier": 80, "knock": "down_and_out"},
        {"kind": "lookback", "right": "put"},
        {"kind": "forward_start", "right": "straddle", "start": 5, "moneyness": 1.05},
        {"kind": "variance_swap", "strike": 0.04},
        {"kind": "basket", "right": "call", "strike": 100, "underlyings": ["A", "B"], "weights": [0.25, 0.75]},
        {"kind": "bermudan", "right": "put", "strike": 90, "exercise_dates": [10, JUNE]},
    ]


def test_options_resolve_an_ambiguous_file(write_file):
    path = write_file("type;qty;strike;expiry\ncall;1,234;100;03/04/2024")
    for decimal, order, expected in ((".", "mdy", (1234, date(2024, 3, 4))), (",", "dmy", (1.234, date(2024, 4, 3)))):
        [actual] = read_positions(path, style="american", decimal=decimal, date_order=order)
        assert (actual["kind"], actual["quantity"], actual["expiry"]) == ("american", *expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("type,qty,strike\ncall,1,100", r"row 2: has no style \(european or american\)"),
        ("qty,strike\n1,100", "row 2: has no kind"),
        ("type,qty\nfuture,1", "row 2, column 'type': 'future' is not call"),
        ("type,cp,qty\neuro call,P,1", "specifies both call and put"),
        ("type,style,qty,strike\nasian call,american,1,1", "specifies both asian and american"),
        ("type,qty\neuro call,1", "row 2: a position of the kind european needs its strike"),
        ("type,qty,strike\nstock,1,100", "column 'strike': '100' does not apply"),
        ("type,qty,lot size\nstock,1,1\nstock,1,100", "row 3, column 'lot size': '100' does not apply"),
        ("type,side,qty\nstock,buy,-1", "row 2, column 'qty': '-1' disagrees with its side"),
        ("type,side,qty\nstock,sell,-1\nstock,sell,1", "row 3, column 'qty': '1' disagrees"),
        ("type,side,qty\nstock,,1", "column 'side': is empty"),
        ("type,way,qty\nstock,sell,1", "column 'way': appears to contain sides"),
        ("type,flavour,qty,k\neuro call,asian,1,1", "column 'flavour': appears to contain position kinds"),
        ("type,qty,position\nstock,1,2", "'qty' and 'position' may mean the same"),
        ("type,holding\nstock,1", "has no column named quantity.*its columns are 'type', 'holding'"),
        ('type,qty\nstock,"1,234"', "'1,234' may have a decimal mark or a thousands separator"),
        ("type;qty\nstock;1.000", "'1.000' may have a decimal mark"),
        ("type;qty\nstock;1.5\nstock;2,5", "row 3, column 'qty': '2,5' is not a number"),
        ("type,qty\nstock,1,234", "row 2, column 3: '234' has no column name above it"),
        ("type,qty\nstock,5k", "'5k' is not a number"),
        ("type,qty\nstock,NaN", "'NaN' is not a number"),
        ("type,qty\nstock,1e999", "is not a finite number"),
        ("type,qty\nstock,5\nTotal,5", "row 3, column 'type': 'Total'"),
        ("type,qty,k,expiry\neuro put,1,1,03/04/2024", "'03/04/2024' may have its day or its month first"),
        ("type,qty,k,expiry\neuro put,1,1,45464", "'45464' is not a date"),
        ("type,qty,k,expiry\neuro put,1,1,0.25", "'0.25' is not a date"),
        ("type,qty,k,expiry\neuro put,1,1,2024-02-30", "'2024-02-30' is not a date"),
        ('type,qty\nstock,"1\nstock,2', "is a quotation mark unpaired"),
        ("type,qty\n", "has no rows"),
        ("", "is empty"),
        ("type,qty,ticker\nstock,1,Nestlé".encode("cp1252"), 'save it as "CSV UTF-8"'),
        ("type,qty\nstock,1".encode("utf-16"), 'save it as "CSV UTF-8"'),
    ],
)
def test_invalid_or_ambiguous_positions_are_rejected(write_file, text, message):
    with pytest.raises(InvalidInputError, match=message):
        read_positions(write_file(text))


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.npz", "a.npy"])
def test_a_missing_or_corrupt_file_is_named(write_file, tmp_path, name):
    with pytest.raises(InvalidInputError, match=f"{name}: No such file"):
        read_scenarios(tmp_path / name)
    with pytest.raises(InvalidInputError, match=f"{name}: (cannot be read|is corrupt)"):
        read_scenarios(write_file("path,date", name))


@pytest.mark.parametrize(
    ("text", "column", "expected"),
    [
        ("Date,Open,Close,Adj Close,Volume\n2024-01-03,1,2,3,0\n2024-01-02,4,5,6,0", None, {"SPY": [6, 3]}),
        ("Date,Open,Close,Adj Close,Volume\n2024-01-03,1,2,3,0\n2024-01-02,4,5,6,0", "close", {"SPY": [5, 2]}),
        ("Price,Close,Open\nTicker,SPY,SPY\nDate,,\n2024-01-02,1,2\n2024-01-03,3,4", None, {"SPY": [1, 3]}),
        (",A,7203\n2024-01-02,1,2\n2024-01-03,3,4", None, {"A": [1, 3], "7203": [2, 4]}),
        ("date,A,B\n2024-01-02,1,\n2024-01-03,3,4", "a", {"A": [1, 3]}),
        (
            "symbol,date,close\nB,2024-01-03,1\nA,2024-01-03,2\na,2024-01-02,3\nB,2024-01-02,4",
            None,
            {"A": [3, 2], "B": [4, 1]},
        ),
        ("symbol,date,close,open\nB,2024-01-03,1,5\nA,2024-01-03,2,6\nA,2024-01-02,3,7", ["A", "open"], {"A": [7, 6]}),
    ],
)
def test_each_price_layout_is_parsed(write_file, text, column, expected):
    dates, series = read_prices(write_file(text, "SPY.csv"), column)
    assert dates.tolist() == [date(2024, 1, 2), date(2024, 1, 3)]
    assert {name: values.tolist() for name, values in series.items()} == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("date,A\n2024-01-02,1\n2024-01-03,", "row 3, column 'A': is empty"),
        ("date,A\n2024-01-02,1\n2024-01-03,null", "row 3, column 'A': 'null' is not a number"),
        ("date,A\n2024-01-02,0", "must be above zero"),
        ("date,A\n2024-01-02,1\n2 Jan 2024,1", "row 3, column 'date': '2 Jan 2024' repeats the date of row 2"),
        ("date,A\n13/01/2024,1\n01/14/2024,1", "row 3.*is not a date with the day first"),
        ("date,A,A\n2024-01-02,1,2", "appears twice"),
        ("date,name,price\n2024-01-02,A,1\n2024-01-03,B,1", "has no row for name 'A' at date 2024-01-03"),
    ],
)
def test_invalid_prices_are_rejected(write_file, text, message):
    with pytest.raises(InvalidInputError, match=message):
        read_prices(write_file(text))


@pytest.mark.parametrize(
    "text",
    [
        "years,strike,type,iv\n0.2,100,call,0.25",
        "DTE,strike,type,IV (%)\n73,100,call,25",
        "maturity,strike,type,Implied Vol,last\n0.2,100,call,25%,3",
        "expiry,strike,type,iv\n2024-03-14,100,call,0.25",
    ],
)
def test_volatility_quotes_are_parsed(write_file, text):
    actual = read_quotes(write_file(text), as_of=date(2024, 1, 1))
    assert (actual.years.tolist(), actual.volatilities.tolist()) == ([0.2], [0.25])
    assert (actual.prices, actual.rows) == (None, [2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("expiry,strike,cp,price\n30,100,C,1", "may be in years or in days"),
        ("expiry,strike,cp,price\n2024-06-21,100,C,1", "the quote date is unknown"),
        ("date,expiry,strike,cp,price\n2024-06-21,2024-06-21,100,C,1", "row 2, column 'expiry'.*is not after"),
        ("years,strike,cp,bid,ask\n1,100,C,2,1", "row 2, column 'bid'"),
        ("years,strike,cp,iv\n1,100,C,0.2\n1,110,C,21", "row 3.*may be a percentage or a fraction"),
        ("years,strike,cp,price,spot\n1,100,C,1,99\n1,110,C,1,98", "row 3, column 'spot'.*differs from row 2"),
        ("years,strike,cp,last,vol\n1,100,C,3,40", "may be the volume or the volatility"),
        ("years,strike,cp,price\n1,100,X,1", "'X' is not call or put"),
        ("years,strike,cp\n1,100,C", "has no column named price"),
    ],
)
def test_invalid_quotes_are_rejected(write_file, text, message):
    with pytest.raises(InvalidInputError, match=message):
        read_quotes(write_file(text))


def test_written_numbers_are_exact_and_names_are_never_formulas(tmp_path):
    names = ["=1+1", "+x", "-x", " @x", "a;=1", 'Nestlé "A", B']
    numbers = np.array([-0.1, 1 / 3, 5e-324, 1e300, 2.0**53 + 2, 0])
    columns = {"=name": np.array(names), "x": numbers, "single": np.full(6, 0.1, np.float32), "n": np.arange(6) - 2**62}
    columns["day"] = np.arange("2024-01-01", "2024-01-07", dtype="datetime64[D]")
    for name in ("a.csv", "a.parquet"):
        write_table(tmp_path / name, columns)
    assert pl.read_parquet(tmp_path / "a.parquet").equals(pl.DataFrame(columns))
    header, *rows = csv.reader(io.StringIO((tmp_path / "a.csv").read_text("utf-8-sig")))
    texts, doubles, singles, integers, days = zip(*rows, strict=True)
    assert [header[0], *texts] == ["'=name", "'=1+1", "'+x", "'-x", "' @x", "a;'=1", names[-1]]
    assert [*map(float, doubles + singles)] == [*numbers, *columns["single"].tolist()]
    assert [*map(int, integers)] == [*columns["n"]]
    assert date.fromisoformat(days[1]) == date(2024, 1, 2)
    for name, invalid in (("a.txt", columns), ("a.csv", {"a": [1], "b": [1, 2]}), ("absent/a.csv", columns)):
        with pytest.raises(InvalidInputError):
            write_table(tmp_path / name, invalid)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "a.parquet"]
