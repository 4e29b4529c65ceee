"""Resolution of a study's input files, without a worker."""

import datetime
import tomllib

import numpy as np
import pytest

import hedgerow
from hedgerow.desk import market_data, study_resolution, study_template
from support import GBM, ROOT, SHORT_CALL, make_scenario

DAYS = np.busday_offset("2024-06-03", np.arange(-4, 1))
POSITIONS = "ticker,type,style,quantity,strike,expiry\n" + "".join(
    f"{name},call,european,-1,100,2024-07-19\n" for name in ("ZED", "ACME")
)


def fit_last_prices(request):
    models = [{"kind": "gbm", "name": item["name"], "spot": item["prices"][-1]} for item in request["histories"]]
    return {"underlyings": models, "correlation": []}


@pytest.fixture
def two_stocks(tmp_path):
    (tmp_path / "positions.csv").write_text(POSITIONS)
    rows = [f"{day},{name},{price}" for day in DAYS for name, price in (("ACME", 101), ("MORE", 9), ("ZED", 507))]
    (tmp_path / "prices.csv").write_text("\n".join(["date,ticker,close", *rows]))
    return {"files": {role: tmp_path / f"{role}.csv" for role in ("positions", "prices")}}


@pytest.mark.parametrize("configured", [[], [{"name": "acme", "dividend_yield": 0.02}]])
def test_prices_and_settings_are_matched_to_each_stock(two_stocks, configured):
    study = study_resolution.resolve_study(
        two_stocks | {"market": {"underlyings": list(configured)}}, fit_last_prices
    ).study
    actual = {m["name"].upper(): (m["spot"], m.get("dividend_yield")) for m in study["market"]["underlyings"]}
    assert actual == {"ZED": (507, None), "ACME": (101, 0.02 if configured else None)}


def test_a_setting_for_one_of_several_stocks_needs_its_name(two_stocks):
    with pytest.raises(hedgerow.InvalidInputError, match="must each have a name"):
        study_resolution.resolve_study(
            two_stocks | {"market": {"underlyings": [{"dividend_yield": 0.02}]}}, fit_last_prices
        )


def test_ohlc_files_give_the_close_and_a_ticker_mismatch_warns(tmp_path):
    (path := tmp_path / "LOW.csv").write_text("Date,Open,High,Low,Close\n2024-06-03,100,102,99.4,101.4\n")
    assert market_data.read_price_series({"prices": path}, ["LOW"], None).series["LOW"] == [101.4]
    with pytest.warns(match="LOW.csv is taken as the prices of ACME"):
        market_data.read_price_series({"prices": path}, ["ACME"], None)


def test_init_infers_the_calendar_despite_a_missing_day_and_defaults_as_of_to_today(tmp_path):
    lines = (ROOT / "examples/desk/prices.csv").read_text().splitlines(keepends=True)
    (tmp_path / "prices.csv").write_text("".join(line for line in lines if "2024-05-15" not in line))
    with pytest.warns(match="differs on 2024-05-15"):
        assert (
            tomllib.loads(study_template.render_study({"prices": tmp_path / "prices.csv"}, tmp_path))["calendar"]
            == "XNYS"
        )
    study = tomllib.loads(study_template.render_study({"positions": ROOT / "examples/desk/positions.csv"}, tmp_path))
    assert 0 <= (datetime.date.today() - study["as_of"]).days <= 2


@pytest.mark.parametrize("calendar", ["weekdays", "24/7", "XNYS"])
def test_a_year_of_the_calendar_is_a_year_of_the_market(calendar):
    study = make_scenario(GBM, book=[SHORT_CALL | {"expiry": datetime.date(2025, 6, 3)}])
    del study["market"]["dates"]
    market = study_resolution.resolve_study(
        hedgerow.load_study(study) | {"as_of": "2024-06-03", "calendar": calendar}, fit_last_prices
    ).study["market"]
    assert market["dates"] / market["dates_per_year"] == pytest.approx(1, abs=0.01)
    study["market"]["dates_per_year"] = 252 if calendar == "24/7" else 365
    with pytest.raises(hedgerow.InvalidInputError, match="days a year"):
        study_resolution.resolve_study(study | {"as_of": "2024-06-03", "calendar": calendar}, fit_last_prices)
