"""No column of a positions file or a price history changes a value without being read or rejected."""

import datetime
import warnings

import numpy as np
import pytest

from hedgerow import InvalidInputError
from hedgerow.desk import calendars, study_resolution
from hedgerow.files import read_positions, read_prices

MODEL = {"kind": "gbm", "spot": 50, "volatility": 0.3}
BROKER_HEADER = "Currency,Type,Symbol,Underlying,Multiplier,Strike,Expiry,Quantity\n"
BROKER_ROWS = "USD,STK,KLM,,1,,,250\nEUR,STK,NOP,,1,,,700\nUSD,euro call,KLM   240719C00050000,KLM,100,50,20,-5\n"


@pytest.fixture
def write_csv(tmp_path):
    def write(text, name="table.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def resolve_study(files, models=(MODEL,), **fields):
    market = {"underlyings": [dict(model) for model in models]} | fields.pop("market", {})
    return study_resolution.resolve_study({"files": files, "market": market} | fields, fit_last_prices).study


def fit_last_prices(request):
    models = [{"kind": "garch", "name": item["name"], "spot": item["prices"][-1]} for item in request["histories"]]
    return {"underlyings": models, "correlation": []}


@pytest.mark.parametrize(
    ("kind", "header", "value"),
    [
        ("asian call", "Averaging Start", "2024-07-01"),
        ("asian call", "Effective Date", "2024-05-01"),
        ("asian call", "Average", "48.2"),
        ("asian call", "Start", "5"),
        ("lookback call", "Running Max", "57"),
        ("variance swap", "Realized Vol", "22%"),
        ("variance swap", "Vega Notional", "100000"),
        ("variance swap", "Cap", "2.5"),
        ("euro call", "Knocked In", "Yes"),
        ("euro call", "KO Level", "60"),
        ("euro call", "Status", "Knocked out"),
        ("euro call", "Rebate", "1.5"),
        ("euro call", "Notional", "1000000"),
        ("euro call", "Upper Strike", "55"),
        ("euro call", "Participation", "80%"),
        ("euro call", "Quanto", "TRUE"),
        ("euro call", "Settlement", "AM"),
        ("euro call", "Shares per Contract", "100"),
        ("euro call", "Size", "100"),
        ("digital call", "Payout", "10"),
        ("american put", "First Exercise", "2024-07-01"),
    ],
)
def test_an_unsupported_term_is_rejected_with_its_column_name(write_csv, kind, header, value):
    with pytest.raises(InvalidInputError, match=f"row 2, column '{header}'"):
        read_positions(write_csv(f"type,qty,strike,{header}\n{kind},1,0.5,{value}"))


def test_informational_columns_and_default_terms_only_warn(write_csv):
    columns = {"Trade Date": "2024-05-01", "Account": "U1", "Market Price": 2.5, "Delta": 0.4, "Delta Notional": 900}
    columns |= {"Avg Price": 2, "Market Cap": 9, "Settle Date": "2024-05-02", "Currency": "USD", "Status": "Open"}
    columns |= {"Rebate": 0, "Knocked": "No", "Payout": 1, "Settlement": "Cash", "Cap": "", "Implied Vol": "20%"}
    text = f"type,qty,strike,{','.join(columns)}\nasian call,1,50,{','.join(map(str, columns.values()))}"
    with pytest.warns(match="not read: 'Trade Date'.*'Implied Vol'"):
        positions = read_positions(write_csv(text))
    assert positions == [{"row": 2, "kind": "asian", "right": "call", "quantity": 1, "strike": 50}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("type,qty,strike,ccy\neuro put,1,50,USD\neuro put,1,50,EUR", "row 3, column 'ccy'.*second currency"),
        ("type,qty,strike,ccy,pay ccy\neuro put,1,50,USD,JPY", "row 2, column 'pay ccy'.*second currency"),
        ("type,qty,Strike %\neuro put,1,95", "is a percentage"),
        ("type,qty,security\nstock,1,KLM\nstock,2,NOP", "row 3, column 'security'.*add a ticker column"),
        ("type,contracts,strike\nstock,9,\neuro put,1,50", "row 3, column 'contracts'.*add a multiplier column"),
        ("ticker,type,qty,k\nKLM,euro put,1,50\nKLM US,stock,9,", "row 3: holds 'KLM US', which may be .* 'KLM'"),
        ("ticker,type,qty,k\nBRK.B,euro put,1,50\nBRK-B,stock,9,", "row 3: holds 'BRK-B', which may be"),
        ("type,lots,strike\neuro put,1,50", "row 2, column 'lots'.*add a multiplier column"),
    ],
)
def test_an_ambiguous_position_is_rejected(write_csv, text, message):
    with pytest.raises(InvalidInputError, match=message):
        read_positions(write_csv(text))


@pytest.mark.parametrize("kind", ["asian call", "lookback put", "variance swap"])
def test_a_path_dependent_position_must_start_on_date_zero(write_csv, kind):
    def resolve_book(start):
        path = write_csv(f"type,qty,strike,start date,expiry\n{kind},1,0.5,{start},2024-06-28")
        return resolve_study({"positions": path}, as_of="2024-06-03")["book"]

    for start in ("2024-05-20", "2024-06-17"):
        with pytest.raises(InvalidInputError, match=f"table.csv, row 2, start: is {start}"):
            resolve_book(start)
    assert resolve_book("2024-06-03") == resolve_book("")


def test_a_vanilla_option_may_have_started_but_cannot_start_later(write_csv):
    files = {"positions": write_csv("type,qty,strike,start,expiry\namerican put,1,50,2024-06-10,2024-06-28")}
    with pytest.warns(match="not read: 'start'"):
        assert resolve_study(files, as_of="2024-06-11")["book"][0]["expiry"] == 13
    with pytest.raises(InvalidInputError, match="row 2, column 'start': '2024-06-10' is after 2024-06-03"):
        resolve_study(files, as_of="2024-06-03")


@pytest.mark.filterwarnings("ignore:.*not read")
@pytest.mark.parametrize("model", [MODEL, MODEL | {"name": "klm"}])
def test_shares_of_another_stock_are_excluded(write_csv, model):
    with pytest.warns(match="row 3: 700 shares of NOP are left out"):
        study = resolve_study({"positions": write_csv(BROKER_HEADER + BROKER_ROWS)}, [model])
    assert [hedge["holding"] for hedge in study["hedges"]] == [250]


def test_shares_are_rejected_if_the_underlying_is_ambiguous(write_csv):
    files = {"positions": write_csv("ticker,type,qty\nKLM,stock,250\nNOP,stock,700")}
    book = [{"kind": "european", "right": "call", "strike": 50, "quantity": -1, "expiry": 20}]
    with pytest.raises(InvalidInputError, match="holds KLM, NOP, but the study does not name its underlying"):
        resolve_study(files, book=list(book))
    with pytest.warns(match="250 shares of KLM are left out"):
        assert resolve_study(files, [MODEL | {"name": "NOP"}], book=list(book))["hedges"][0]["holding"] == 700
    with pytest.raises(InvalidInputError, match="row 2: holds 'KLM', which may be the study's 'NYSE:KLM'"):
        resolve_study(files, [MODEL | {"name": "NYSE:KLM"}], book=list(book))
    files = {"positions": write_csv("ticker,type,qty\nKLM,stock,250\n,stock,700")}
    with pytest.raises(InvalidInputError, match="row 3: names no ticker"):
        resolve_study(files, [MODEL | {"name": "NOP"}], book=list(book))


@pytest.mark.parametrize("correlation", [-0.6, 0.9])
def test_configured_models_estimate_correlation_from_the_histories(write_csv, correlation):
    returns = np.random.default_rng(5).multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], 1000)
    days = np.busday_offset("2020-01-01", np.arange(len(returns)))
    rows = [f"{day},{a},{b}" for day, (a, b) in zip(days, 50 * np.exp(0.01 * returns.cumsum(0)), strict=True)]
    models = [MODEL | {"name": name} for name in "AB"]

    def resolve_correlation(row_count, **market):
        files = {"prices": write_csv("\n".join(["date,A,B", *rows[:row_count]]))}
        book = [{"kind": "basket", "right": "call", "strike": 50, "quantity": -1, "expiry": 20}]
        return resolve_study(files, models, book=book, market=market)["market"]["correlation"]

    assert resolve_correlation(1000) == pytest.approx([1, correlation, correlation, 1], abs=0.04)
    assert resolve_correlation(1000, correlation=[0]) == [0]
    with pytest.raises(InvalidInputError, match=r"market\.correlation: is required"):
        resolve_correlation(5)


@pytest.mark.parametrize("model", [{"kind": "gbm", "volatility": 0.3}, {}])
def test_the_spot_is_the_traded_close(write_csv, model):
    path = write_csv("Date,Close,Adj Close\n2024-06-03,50,48\n2024-06-04,51,49\n2024-06-05,49,49", "KLM.csv")
    assert resolve_study({"prices": path}, [model], as_of="2024-06-04")["market"]["underlyings"][0]["spot"] == 51


@pytest.mark.parametrize("ticker_column", ["", "ticker,"])
@pytest.mark.parametrize("closes", [(60, 66, 54, 55), (48, 52.8, 54, 55)])
def test_a_declared_split_is_applied_once(write_csv, closes, ticker_column):
    rows = [f"2024-06-0{3 + day},{closes[day]},{1.25 * (day == 2)}" for day in range(4)]
    lines = [f"{ticker_column}Date,Close,Stock Splits", *(("KLM," if ticker_column else "") + row for row in rows)]
    path = write_csv("\n".join(lines), "KLM.csv")
    assert read_prices(path).series["KLM"] == pytest.approx([48, 52.8, 54, 55])
    assert read_prices(path, traded=True).series["KLM"] == pytest.approx(closes)


def test_local_midnights_in_utc_are_rejected(write_csv):
    days = np.busday_offset("2024-06-03", np.arange(12))

    def write_prices(dates, time):
        return write_csv("\n".join(["Date,Close", *(f"{day} {time}+00:00,50" for day in dates)]))

    assert read_prices(write_prices(days, "20:00:00")).dates.tolist() == days.tolist()
    with pytest.raises(InvalidInputError, match=r"row 2, column 'Date'.*is a Sunday in UTC"):
        read_prices(write_prices(days - np.timedelta64(1, "D"), "22:00:00"))


def test_sessions_raise_no_deprecation_warning():
    with warnings.catch_warnings(action="error"):
        days = calendars.list_trading_days("weekdays", datetime.date(2024, 6, 7), datetime.date(2024, 6, 10))
    assert [day.day for day in days] == [7, 10]
