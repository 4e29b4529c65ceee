"""Today's volatility is fitted to the chain at the book's expiries and strikes."""

import datetime
import math

import numpy as np
import pytest
from scipy import special

import hedgerow
from hedgerow_worker.calibration.live_volatility import OptionQuote, build_quotes, fit_chain
from hedgerow_worker.calibration.option_quotes import calibrate_heston
from hedgerow_worker.contracts.payoffs.option import Option
from hedgerow_worker.errors import RequestError
from hedgerow_worker.market.dynamics.affine import Heston
from hedgerow_worker.market.dynamics.base import to_tensor
from hedgerow_worker.market.market import Market
from study_support import make_small_study
from support import HESTON, MODELS_ROUTE

PARAMETERS = HESTON | {"mean_reversion": 2.0, "volatility_of_variance": 0.5}
DAYS = [day.item() for day in np.busday_offset("2025-03-03", np.arange(45))]
FRONT, MIDDLE, BACK = 9, 24, 44
STRIKES = (85, 90, 95, 100, 105, 110)


def build_market(parameters=PARAMETERS, has_calendar=True):
    days = [day.isoformat() for day in DAYS] if has_calendar else None
    return Market.parse({"dates": BACK, "trading_days": days, "underlyings": [parameters]})


def build_book(*positions):
    return [
        Option(right="put", expiry=expiry, strike=strike, quantity=quantity) for expiry, strike, quantity in positions
    ]


def count_years(date, expiry):
    return (DAYS[expiry] - DAYS[date]).days / 365


def build_skewed_chain(date, levels):
    """Return puts with a linear skew. `levels` maps each expiry to its at-the-money volatility."""
    return [
        OptionQuote(right="put", strike=k, years=count_years(date, expiry), volatility=level - 0.003 * (k - 100))
        for expiry, level in levels.items()
        for k in STRIKES
    ]


def price_chain(volatility, expiry_years, spot=100.0):
    """Return calls and puts priced by direct Fourier inversion, independently of the tables that the fit reads."""
    model, chain = Heston.parse(PARAMETERS | {"variance": volatility**2}), []
    for years in expiry_years:
        calls = model.price_european("call", to_tensor([spot] * 6), to_tensor(STRIKES), to_tensor([years] * 6)).tolist()
        for strike, call in zip(STRIKES, calls, strict=True):
            prices = {"call": call, "put": call - spot + strike}
            chain += [OptionQuote(right=r, strike=strike, years=years, price=max(p, 0)) for r, p in prices.items()]
    return chain


BALANCED_BOOK = build_book((FRONT, 95, -1000), (FRONT, 105, 400), (BACK, 100, -1000))


@pytest.mark.parametrize("volatility", [0.1, 0.2, 0.45])
def test_prices_from_the_model_give_its_volatility(volatility):
    chain = price_chain(volatility, [(FRONT - 1) / 252, (BACK - 1) / 252])
    fit = fit_chain(build_market(has_calendar=False), 0, 1, 100, chain, BALANCED_BOOK)
    assert (fit.volatility, fit.warnings) == (pytest.approx(volatility, abs=1e-3), [])


def test_only_the_quotes_nearest_the_book_affect_the_fit_in_any_order():
    market, chain = build_market(), build_skewed_chain(1, {FRONT: 0.22, BACK: 0.21})
    unrelated = [
        *build_skewed_chain(1, {MIDDLE: 0.9}),
        OptionQuote(right="call", strike=70, years=count_years(1, FRONT), price=29),  # Below its intrinsic value.
        OptionQuote(right="call", strike=120, years=count_years(1, BACK), volatility=2),
    ]
    expected = fit_chain(market, 0, 1, 100, chain, BALANCED_BOOK)
    assert fit_chain(market, 0, 1, 100, [*chain, *unrelated][::-1], BALANCED_BOOK) == expected


def test_level_moves_and_rounded_quotes_are_accepted_on_every_weekday():
    rng, market = np.random.default_rng(7), build_market()
    book = [*BALANCED_BOOK, *build_book((FRONT, 85, -3000))]
    for date in range(FRONT):
        volatility, spot = rng.uniform(0.14, 0.3), rng.uniform(97, 103)
        chain = [
            quote.model_copy(update={"price": max(0.025, round(quote.price * 20 + rng.uniform(-0.5, 0.5)) / 20)})
            for quote in price_chain(volatility, [count_years(date, FRONT), count_years(date, BACK)], spot)
        ]
        assert fit_chain(market, 0, date, spot, chain, book).volatility == pytest.approx(volatility, rel=0.15)


def test_a_parallel_shift_is_accepted_where_fast_mean_reversion_cannot_follow_it():
    market = build_market(PARAMETERS | {"mean_reversion": 60})
    fit = fit_chain(market, 0, 1, 100, build_skewed_chain(1, {BACK: 0.155}), build_book((BACK, 100, -100)))
    assert "quoted at a volatility of 15.5%" in fit.warnings[0]


@pytest.mark.parametrize("levels", [{FRONT: 0.4, BACK: 0.2}, {FRONT: 0.2, BACK: 0.35}])
def test_a_term_structure_that_the_model_cannot_fit_is_rejected(levels):
    with pytest.raises(RequestError, match=r"quotes: the study's model no longer fits .* strike \d+ at \d+ days"):
        fit_chain(build_market(), 0, 1, 100, build_skewed_chain(1, levels), BALANCED_BOOK)


def test_a_reversed_skew_is_rejected():
    chain = [
        quote.model_copy(update={"volatility": 0.2 + 0.01 * (quote.strike - 100)})
        for quote in build_skewed_chain(1, {FRONT: 0.2, BACK: 0.2})
    ]
    with pytest.raises(RequestError, match="no longer fits"):
        fit_chain(build_market(), 0, 1, 100, chain, build_book((BACK, 95, -100), (BACK, 105, 100)))


def test_the_calibration_chain_is_accepted_on_date_zero_despite_a_large_fit_error():
    chain = build_skewed_chain(0, {FRONT: 0.2, MIDDLE: 0.4, BACK: 0.25})
    market = build_market({"kind": "heston"} | calibrate_heston(build_quotes(chain, spot=100)).fields)
    book = build_book((FRONT, 100, -100), (MIDDLE, 100, -100), (BACK, 100, -100))
    [warning] = fit_chain(market, 0, 0, 100, chain, book).warnings
    assert "does not fit every quote" in warning


def test_a_missing_expiry_gives_a_warning_and_a_chain_without_time_value_is_rejected():
    [warning] = fit_chain(build_market(), 0, 1, 100, build_skewed_chain(1, {BACK: 0.2}), BALANCED_BOOK).warnings
    assert "positions in 10 days" in warning
    with pytest.raises(RequestError, match="has no quote with time value"):
        fit_chain(build_market(), 0, 1, 100, [OptionQuote(right="put", strike=150, years=0.1, price=3)], BALANCED_BOOK)


def test_the_order_follows_the_front_volatility_from_a_file_and_over_http(http, client, tmp_path):
    def write_chain(date, front_level):
        chain = build_skewed_chain(date, {FRONT: front_level, BACK: 0.2})
        rows = [
            f"{DAYS[date]},{DAYS[date] + datetime.timedelta(round(q.years * 365))},{q.strike},put,{q.volatility},100"
            for q in chain
        ]
        (tmp_path / "quotes.csv").write_text("\n".join(["date,expiry,strike,right,iv,spot", *rows]))
        return chain

    book = [position.to_dict() for position in build_book((FRONT, 95, -5000), (BACK, 100, -20))]
    market = build_market().to_dict()
    study = {"market": market, "book": book, "objective": {"kind": "cvar", "alpha": 0.9}}
    model = client.run(make_small_study(study, 100, updates=1, validation_paths=256), model_id="m").model
    arguments = {"files": {"quotes": tmp_path / "quotes.csv"}, "holdings": {"stock": 0}}
    for front_level in (0.2, 0.4):
        chain = write_chain(1, front_level)
        deviation = (front_level + 0.015) * math.sqrt(count_years(1, FRONT))
        expected_delta = -5000 * special.ndtr(math.log(0.95) / deviation - deviation / 2)
        orders = model.hedge(**arguments)
        assert orders.quantities["stock"] == pytest.approx(expected_delta, rel=0.25)

    underlying = {"spot": 100, "quotes": [quote.to_dict() for quote in chain]}
    reply = http.request_ok(
        "POST", f"{MODELS_ROUTE}/m/hedge", {"date": 1, "underlyings": [underlying], "holdings": {"stock": 0}}
    )
    assert reply["orders"] == orders.fields["orders"]
    assert model.hedge(**arguments, volatility=0.3).fields["features"]["stock volatility"] == pytest.approx(0.3)
    with pytest.raises(hedgerow.InvalidInputError, match="quote: must be left out if quotes is given"):
        model.hedge(date=0, **underlying, quote=underlying["quotes"][0])
