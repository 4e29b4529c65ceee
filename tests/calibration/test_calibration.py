"""Heston calibration against option prices from QuantLib."""

import math

import numpy as np
import pytest
import QuantLib as ql  # noqa: N813

from hedgerow_worker.calibration.option_quotes import Quotes, calibrate_heston
from hedgerow_worker.errors import RequestError
from hedgerow_worker.market.dynamics.affine import Heston

MARKET = {"spot": 100.0, "rate": 0.03, "dividend_yield": 0.01}
TODAY = ql.Date(2, 1, 2024)
EQUITY_PARAMETERS = (0.04, 0.06, 1.5, 0.7, -0.7)
EXPIRY_DAYS = (30, 91, 182, 365, 730)


def price_surface(parameters, days, scores=(-2, -1, 0, 0.7, 1.4)):
    """Return option terms, prices and volatilities. Calls and puts alternate, so half are in the money."""
    ql.Settings.instance().evaluationDate = TODAY
    curves = (ql.YieldTermStructureHandle(ql.FlatForward(TODAY, rate, ql.Actual365Fixed())) for rate in (0.03, 0.01))
    variance, long_run, reversion, *rest = parameters
    process = ql.HestonProcess(*curves, ql.QuoteHandle(ql.SimpleQuote(100)), variance, reversion, long_run, *rest)
    engine, rows = ql.AnalyticHestonEngine(ql.HestonModel(process), 1e-12, 100_000), []
    for day in days:
        for score in scores:
            years, (right, kind) = day / 365, [("call", ql.Option.Call), ("put", ql.Option.Put)][len(rows) % 2]
            strike, forward = 100 * math.exp(score * math.sqrt(variance * years)), 100 * math.exp(0.02 * years)
            option = ql.VanillaOption(ql.PlainVanillaPayoff(kind, strike), ql.EuropeanExercise(TODAY + day))
            option.setPricingEngine(engine)
            undiscounted = option.NPV() * math.exp(0.03 * years)
            deviation = ql.blackFormulaImpliedStdDev(kind, strike, forward, undiscounted, 1, 0, 0.1, 1e-12)
            rows.append((years, strike, right, option.NPV(), deviation / math.sqrt(years)))
    *terms, prices, volatilities = zip(*rows, strict=True)
    return terms, np.array(prices), np.array(volatilities)


@pytest.mark.parametrize(
    ("parameters", "days"),
    [
        (EQUITY_PARAMETERS, EXPIRY_DAYS),
        ((0.04, 0.04, 1.0, 2.0, -0.7), (7, 30, 91, 365)),  # Far from Feller's condition.
        ((0.09, 0.03, 8.0, 1.2, -0.5), (2, 7, 14, 30)),
        ((0.01, 0.015, 2.0, 0.2, 0.3), (30, 182, 730)),
        ((0.6, 0.4, 3.0, 2.5, 0.1), (7, 91, 365)),
    ],
)
def test_known_parameters_are_recovered_from_prices(parameters, days):
    terms, prices, volatilities = price_surface(parameters, days)
    fit = calibrate_heston(Quotes(*terms, prices=prices, **MARKET))
    assert list(fit.fields.values()) == pytest.approx(parameters, rel=1e-4)
    assert Heston.parse(fit.fields).kind == "heston"
    assert fit.market_volatilities == pytest.approx(volatilities, abs=1e-8)
    assert fit.model_volatilities == pytest.approx(volatilities, abs=1e-6)
    assert fit.model_prices == pytest.approx(prices, abs=1e-5)
    assert fit.on_bound == ()


def test_noisy_volatilities_are_fitted_with_an_error_below_the_noise():
    terms, _, volatilities = price_surface(EQUITY_PARAMETERS, EXPIRY_DAYS, np.linspace(-2, 1.4, 10))
    noisy = volatilities + np.random.default_rng(0).normal(0, 0.001, 50)
    fit = calibrate_heston(Quotes(*terms, volatilities=noisy, **MARKET))
    assert np.sqrt(np.mean((fit.model_volatilities - volatilities) ** 2)) < 0.0005
    assert fit.error == pytest.approx(np.sqrt(np.mean((fit.model_volatilities - noisy) ** 2)), rel=1e-3)
    assert fit.warnings == ()


def test_one_expiry_cannot_identify_the_mean_reversion():
    terms, prices, _ = price_surface(EQUITY_PARAMETERS, [91], np.linspace(-2, 1.4, 9))
    fit = calibrate_heston(Quotes(*terms, prices=prices, **MARKET))
    assert {"mean_reversion", "long_run_variance"} <= set(fit.unidentified)
    assert "correlation" not in fit.unidentified
    assert fit.error < 1e-4


def test_a_flat_surface_and_a_quote_without_time_value_are_flagged():
    years, strikes = [0.25] * 3 + [1] * 3 + [0.01], [90, 100, 110] * 2 + [200]
    fit = calibrate_heston(Quotes(years, strikes, ["call"] * 7, volatilities=[0.2] * 7, **MARKET))
    assert fit.model_volatilities[:6] == pytest.approx(0.2, abs=1e-4)
    assert "correlation" in fit.unidentified
    assert "from quotes[6], have too little time value" in " ".join(fit.warnings)


def test_a_parameter_on_its_bound_is_flagged():
    terms, prices, _ = price_surface((0.04, 0.06, 0.001, 0.5, -0.5), (91, 365, 730))
    fit = calibrate_heston(Quotes(*terms, prices=prices, **MARKET))
    assert {"mean_reversion", "long_run_variance"} & set(fit.on_bound)
    assert "ended on its bound" in fit.warnings[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"prices": [5, 19]}, r"quotes\[1\].price: must lie between the no-arbitrage bounds 20 and 120, not at 19"),
        ({"prices": [100, 21]}, r"quotes\[0\].price: must lie between"),
        ({"prices": [5, math.nan]}, r"quotes\[1\].price: give either"),
        ({"prices": None, "volatilities": [0.2, 25]}, r"quotes\[1\].volatility: must be above 0 and at most 10"),
        ({"years": [1, 0]}, r"quotes\[1\].years"),
        ({"strikes": [math.nan, 1]}, r"quotes\[0\].strike"),
        ({"strikes": [100]}, "must each have one strike"),
        ({"rights": ["call", "straddle"]}, r"quotes\[1\].right"),
        ({"spot": 0}, "spot: must be positive"),
        ({"rate": 3}, "rate: must be from -1 to 1"),
        ({}, "at least 5 different strikes or expiries with time value, not 2"),
        ({"prices": [1e-12, 21]}, "with time value, not 1"),
        ({"years": [], "strikes": [], "rights": [], "prices": []}, "not 0"),
    ],
)
def test_invalid_quotes_are_rejected_by_index(overrides, message):
    arguments = {"years": [1, 1], "strikes": [100, 120], "rights": ["call", "put"], "prices": [5, 21], "spot": 100}
    with pytest.raises(RequestError, match=message):
        calibrate_heston(Quotes(**arguments | overrides))
