"""The finite-difference pricer against published values, quadrature and QuantLib."""

import functools
import itertools
import math

import numpy as np
import pytest
import QuantLib as ql  # noqa: N813
import scipy
import torch

from hedgerow.reproduce.early_exercise import PUBLISHED_PUT_VALUES
from hedgerow_worker.hedging.scenario import Scenario
from hedgerow_worker.pricing import finite_differences, valuation
from hedgerow_worker.progress import Monitor
from support import GBM

PUT = {"kind": "bermudan", "right": "put", "strike": 100, "quantity": 1}


def build_scenario(stock, position, **market):
    scenario = Scenario.parse({"market": {**market, "underlyings": [stock]}, "book": [position]})
    scenario.check_fields()
    return scenario


def price_on_grid(stock, position, **market):
    """Return the solver's value with exercise on trading dates only."""
    scenario = build_scenario(stock, position, **market)
    return finite_differences.compute_greeks(scenario.market, scenario.book[0], False, False)["value"]


def value_position(stock, position, **market):
    """Return the position's valuation with all Greeks, and continuous exercise if it is American."""
    scenario = build_scenario(stock, position, **market)
    return valuation.value_book(scenario, valuation.DEFAULT_PATHS, 1, True, Monitor())[1]


@pytest.mark.parametrize(("stride", "expected"), [(1, 6.0428), (3, 5.9566)])
def test_bermudan_puts_match_published_values(stride, expected):
    put = PUT | {"exercise_dates": list(range(stride, 13, stride))}
    assert price_on_grid(GBM, put, dates=12, dates_per_year=12, rate=0.05) == pytest.approx(expected, abs=2e-4)


@functools.cache
def solve_put_by_quadrature(volatility, years):
    """Return log spots and the values there of the table's put, by convolution with each interval's normal density."""
    spacing, deviation = 4e-4, volatility / math.sqrt(50)
    log_spots, log_returns = math.log(40) + spacing * np.arange(-10_000, 10_001), spacing * np.arange(-1200, 1201)
    weights = (
        math.exp(-0.06 / 50) * spacing * scipy.stats.norm.pdf(-log_returns, 0.06 / 50 - deviation**2 / 2, deviation)
    )
    values = payoffs = np.maximum(40 - np.exp(log_spots), 0)
    for _ in range(50 * years):
        values = scipy.signal.fftconvolve(np.maximum(values, payoffs), weights, "same")
    return log_spots, values


def price_put_by_quadrature(spot, volatility, years):
    return np.interp(math.log(spot), *solve_put_by_quadrature(volatility, years))


def test_puts_match_quadrature_and_the_table_of_longstaff_and_schwartz():
    for spot, row in PUBLISHED_PUT_VALUES.items():
        for (volatility, years), published in zip(itertools.product((0.2, 0.4), (1, 2)), row.split(), strict=True):
            stock, put = GBM | {"spot": spot, "volatility": volatility}, PUT | {"kind": "american", "strike": 40}
            actual = price_on_grid(stock, put, dates=50 * years, dates_per_year=50, rate=0.06)
            assert actual == pytest.approx(price_put_by_quadrature(spot, volatility, years), abs=1e-4)
            # The published values for 40% over two years are 0.001 to 0.006 above the quadrature's.
            if (volatility, years) != (0.4, 2):
                assert actual == pytest.approx(float(published), abs=5e-4)


@pytest.mark.parametrize(
    ("kind", "right", "strike", "volatility", "dividends"),
    [
        ("american", "put", 100, 0.2, []),
        ("american", "put", 140, 0.2, []),
        ("american", "call", 95, 0.3, [(90, 2), (270, 3.5)]),
        ("american", "put", 105, 0.25, [(90, 2), (270, 3.5)]),
        ("bermudan", "call", 95, 0.3, [(100, 2), (280, 3.5)]),
        ("european", "put", 100, 0.3, [(90, 2)]),
        ("american", "put", 102, 0.005, []),
        ("american", "call", 99, 0.005, [(180, 4)]),
        ("bermudan", "put", 103, 0.002, [(100, 3)]),
        ("european", "put", 103, 0.03, [(90, 2)]),
    ],
)
def test_prices_and_greeks_agree_with_quantlib(kind, right, strike, volatility, dividends):
    today = ql.Settings.instance().evaluationDate = ql.Date(2, 1, 2023)
    day_count, exercise_days = ql.Actual365Fixed(), [73, 146, 219, 292, 365]
    exercise = {
        "american": ql.AmericanExercise(today, today + 365),
        "bermudan": ql.BermudanExercise([today + day for day in exercise_days]),
        "european": ql.EuropeanExercise(today + 365),
    }[kind]
    option = ql.VanillaOption(
        ql.PlainVanillaPayoff(ql.Option.Call if right == "call" else ql.Option.Put, strike), exercise
    )
    process = ql.BlackScholesProcess(
        ql.QuoteHandle(ql.SimpleQuote(100)),
        ql.YieldTermStructureHandle(ql.FlatForward(today, 0.05, day_count)),
        ql.BlackVolTermStructureHandle(ql.BlackConstantVol(today, ql.NullCalendar(), volatility, day_count)),
    )
    schedule = ql.DividendVector([today + day for day, _ in dividends], [amount for _, amount in dividends])
    option.setPricingEngine(ql.FdBlackScholesVanillaEngine(process, schedule, 2920, 1500))

    stock = {"kind": "gbm", "volatility": volatility, "dividends": [{"date": d, "amount": a} for d, a in dividends]}
    position = (
        PUT
        | {"kind": kind, "right": right, "strike": strike}
        | ({"exercise_dates": exercise_days} if kind == "bermudan" else {})
    )
    actual = value_position(stock, position, dates=365, dates_per_year=365, rate=0.05)
    assert actual.method == "finite differences"
    assert actual.numbers["value"] == pytest.approx(option.NPV(), abs=2.5e-3)
    assert actual.numbers["delta"] == pytest.approx([option.delta()], abs=1e-3)
    assert actual.numbers["gamma"] == pytest.approx([option.gamma()], abs=1e-4)


def test_zero_volatility_gives_the_payoff_of_the_optimal_exercise_date():
    stock = {"kind": "gbm", "volatility": 0, "dividends": [{"date": 6, "amount": 10}]}
    actual = price_on_grid(stock, PUT | {"exercise_dates": [3, 6, 9]}, dates=12, dates_per_year=12, rate=0.05)
    assert actual == pytest.approx(110 * 2.718281828459045**-0.025 - 100, abs=1e-6)


@pytest.mark.parametrize("strike", [100, 80])
def test_extrapolation_beyond_the_grid_gives_the_intrinsic_value_and_delta(strike):
    put = {"kind": "american", "right": "put", "strike": strike, "quantity": 1}
    parsed = build_scenario(GBM, put, dates=5, rate=0.05)
    spots = torch.tensor([[20.0, 50, 65, 150, 900]], dtype=torch.float64)
    value, delta, _ = finite_differences.solve_grid(parsed.market, parsed.book[0]).interpolate(spots)
    assert delta[0].tolist() == pytest.approx([-1, -1, -1, 0, 0], abs=1e-3)
    assert value[0].tolist() == pytest.approx((strike - spots[0]).relu().tolist(), abs=0.05)


def test_an_in_the_money_put_has_positive_theta_before_a_dividend():
    def compute_numbers(days):
        stock, put = GBM | {"dividends": [{"date": days - 15, "amount": 3}]}, PUT | {"kind": "american", "strike": 120}
        return value_position(stock, put, dates=days, rate=0.05).numbers

    today, tomorrow = compute_numbers(40), compute_numbers(39)
    assert 5 < today["theta"] == pytest.approx(252 * (tomorrow["value"] - today["value"]), rel=0.02)
