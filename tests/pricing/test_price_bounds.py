"""Extreme inputs give a price within its no-arbitrage bounds, or an error that names the position."""

import math

import numpy as np
import pytest

from hedgerow_worker.contracts.price_bounds import PriceBounds
from hedgerow_worker.errors import RequestError
from hedgerow_worker.hedging.scenario import Scenario
from hedgerow_worker.pricing import valuation
from hedgerow_worker.pricing.exercise import exercise_valuation
from hedgerow_worker.progress import Monitor
from support import GBM, HESTON, JUMPS, ROUGH_BERGOMI

CALL = {"right": "call", "strike": 100, "quantity": 1}
EUROPEAN_CALL = CALL | {"kind": "european"}


def build_scenario(model, book, **market):
    scenario = Scenario.parse({"market": {"dates": 4, **market, "underlyings": [model]}, "book": book})
    scenario.check_fields()
    return scenario


def price_book(model, book, path_count=1 << 16, **market):
    return valuation.value_book(build_scenario(model, book, **market), path_count, 1, True, Monitor())[0]


def test_an_american_call_without_dividends_equals_the_european_at_high_variance():
    book = [EUROPEAN_CALL, CALL | {"kind": "american"}]
    european, american = price_book(GBM | {"volatility": 1.7}, book, dates_per_year=0.5, rate=0.02)
    for name, expected in european.numbers.items():
        assert american.numbers[name] == pytest.approx(expected, rel=1e-5 if name in ("value", "delta") else 2e-3), name


@pytest.mark.parametrize(("right", "rate", "dividend_yield"), [("put", 0.06, 0.01), ("call", 0.01, 0.06)])
def test_an_american_option_at_low_volatility_has_the_perpetual_value(right, rate, dividend_yield):
    stock, option = GBM | {"volatility": 0.002, "dividend_yield": dividend_yield}, {"kind": "american", "right": right}
    [actual] = price_book(stock, [CALL | option], dates_per_year=4, rate=rate)
    expected = 100 * 0.002**2 / (2 * 0.05 * math.e)  # The limit of Merton's formula as the volatility tends to 0.
    assert actual.numbers["value"] == pytest.approx(expected, rel=2e-4)
    assert abs(actual.numbers["delta"]) == pytest.approx(1 / math.e, rel=2e-4)
    assert actual.numbers["vega"] == pytest.approx(2 * expected / 0.002, rel=2e-4)
    assert actual.numbers["theta"] == 0


@pytest.mark.parametrize("right", ["call", "straddle"])
def test_a_simulated_call_is_accurate_when_paths_undersample_the_upper_tail(right):
    book = [CALL | {"kind": kind, "right": right} for kind in ("european", "basket")]
    book.append({"kind": "forward_start", "right": right, "start": 0, "quantity": 1})
    exact, *simulated = price_book(GBM | {"volatility": 2.5}, book, dates_per_year=1, rate=0.03)
    for estimate in simulated:
        assert estimate.standard_errors["value"] < 0.1
        for name in ("value", "delta", "vega", "rho"):
            assert abs(estimate.numbers[name] - exact.numbers[name]) < 4 * estimate.standard_errors[name], name


@pytest.mark.parametrize(
    ("volatility", "position", "message"),
    [
        (2.5, CALL | {"kind": "lookback"}, r"book\[1\]: cannot be priced by simulation.*65,536 paths"),
        (2.5, CALL | {"kind": "max", "exercise_dates": [2]}, r"book\[1\]: cannot be priced by simulation"),
        (0.2, EUROPEAN_CALL | {"quantity": 1e200, "multiplier": 1e200}, r"book\[1\].quantity: is too large"),
        (0.2, EUROPEAN_CALL | {"right": "put", "strike": 1e-9}, r"book\[1\].strike: of a put"),
    ],
)
def test_a_position_without_a_reliable_price_is_rejected(volatility, position, message):
    with pytest.raises(RequestError, match=message):
        price_book(GBM | {"volatility": volatility}, [EUROPEAN_CALL, position], dates_per_year=1)


def test_a_total_that_overflows_is_rejected():
    with pytest.raises(RequestError, match=r"^book: is too large"):
        price_book(GBM, [EUROPEAN_CALL | {"strike": 1, "quantity": 1e306}] * 2)


def test_an_estimate_from_too_few_paths_is_rejected():
    with pytest.raises(RequestError, match=r"book\[0\]: .* too imprecise; use more paths"):
        price_book(GBM | {"volatility": 0.5}, [CALL | {"kind": "asian"}], path_count=12, dates_per_year=2)


@pytest.mark.parametrize(("method", "volatility"), [("numerical", 5), ("regression", 1)])
def test_valuing_exercise_rejects_an_extreme_variance(method, volatility):
    scenario = build_scenario(GBM | {"volatility": volatility}, [CALL | {"kind": "american"}], dates_per_year=0.1)
    with pytest.raises(
        RequestError, match=r"book\[0\]: cannot be priced by finite differences|book\[0\]: .*simulation"
    ):
        exercise_valuation.value_position(scenario, 0, method, 1, Monitor())


@pytest.mark.parametrize("strike", [25, 0.25, 625])
def test_a_variance_strike_in_another_unit_is_rejected(strike):
    scenario = build_scenario(HESTON, [{"kind": "variance_swap", "strike": strike, "quantity": 1}])
    message = r"book\[0\].strike: is a variance.*for 25% volatility, write 0.0625"
    with pytest.raises(RequestError, match=message):
        valuation.value_book(scenario, 1024, 1, True, Monitor())
    with pytest.raises(RequestError, match=message):
        valuation.price_liability(scenario, 1, Monitor())


@pytest.mark.parametrize(("volatility", "strike"), [(0.2, 0.09), (0.1, 0.04), (0.45, 0.2), (0.9, 0.8), (1.2, 1.5)])
def test_a_plausible_variance_strike_is_priced(volatility, strike):
    [swap] = price_book(GBM | {"volatility": volatility}, [{"kind": "variance_swap", "strike": strike, "quantity": 1}])
    assert swap.numbers["value"] == pytest.approx(volatility**2 - strike, abs=0.02 * volatility**2)


def draw_extreme_case(rng):
    def choose(*options):
        return options[rng.integers(len(options))]

    volatility, spot = choose(0, 1e-4, 0.3, 1.5, 2.9), choose(1e-6, 100, 1e9)
    model = choose(
        GBM | {"volatility": volatility},
        GBM | JUMPS | {"kind": "merton", "volatility": volatility, "jump_intensity": 0.2, "jump_mean": choose(-2, 2)},
        HESTON | {"variance": volatility**2},
        ROUGH_BERGOMI | {"variance": volatility**2 + 1e-9},
    ) | {"spot": spot, "dividend_yield": choose(0, 0.3, -0.3)}
    kind = choose("european", "basket", "max", "digital", "barrier", *["bermudan"] * (model["kind"] == "gbm"))
    option = {"kind": kind, "right": choose("call", "put"), "strike": spot * choose(1e-4, 1, 1e4), "quantity": 1}
    option |= {
        "barrier": {"barrier": spot * 0.7, "knock": choose("down_and_in", "down_and_out")},
        "bermudan": {"exercise_dates": [2]},
    }.get(kind, {})
    return model, option, choose(1e-4, 1, 9), choose(0, 0.5, -0.5)


def test_extreme_inputs_are_priced_within_bounds_or_rejected_by_position():
    rng, rejected_fields, case_count = np.random.default_rng(8), [], 50
    for _ in range(case_count):
        model, option, years, rate = case = draw_extreme_case(rng)
        try:
            [actual] = price_book(model, [option], 1024, dates=2, substeps=2, dates_per_year=2 / years, rate=rate)
        except RequestError as error:
            rejected_fields.append(error.field)
            continue
        stock, discount = model["spot"] * math.exp(-model["dividend_yield"] * years), math.exp(-rate * years)
        received, paid = (stock, option["strike"] * discount)[:: 1 if option["right"] == "call" else -1]
        has_floor = option["kind"] not in ("digital", "barrier")
        lower, upper = max(received - paid, 0) * has_floor, discount if option["kind"] == "digital" else received
        assert all(np.isfinite(values).all() for values in [*actual.numbers.values(), *actual.standard_errors.values()])
        assert lower * (1 - 1e-12) <= actual.numbers["value"] <= upper * (1 + 1e-12), case
    assert set(rejected_fields) == {"book[0]"}
    assert len(rejected_fields) < case_count / 5


def test_a_variance_swap_at_its_fair_strike_is_not_rejected_as_imprecise():
    assert PriceBounds(lower=-0.04, upper=np.inf, stock_part=0, notional=0.04).correct_price(1e-5, 5e-4) == 1e-5
