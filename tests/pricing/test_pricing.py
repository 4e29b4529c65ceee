"""Prices and Greeks against QuantLib. A year is 365 dates, so that a date is a calendar day in both."""

import itertools
import math

import pytest
import QuantLib as ql  # noqa: N813

from hedgerow.studies import load_study
from hedgerow_worker.errors import RequestError
from hedgerow_worker.hedging.scenario import Scenario
from hedgerow_worker.pricing import valuation
from hedgerow_worker.progress import Monitor
from support import GBM, HESTON, JUMPS, ROUGH_BERGOMI, make_scenario

TODAY, DAY_COUNT, RATE, DIVIDEND = ql.Date(4, 1, 2027), ql.Actual365Fixed(), 0.04, 0.015
RIGHTS = {"call": ql.Option.Call, "put": ql.Option.Put}
GARCH = {"kind": "garch", "variance": 0.04, "base_variance": 0.004, "shock_weight": 0.1, "memory": 0.8}
GARCH["residuals"] = [-1.5, -0.5, 0.5, 1.5] * 100
ql.Settings.instance().evaluationDate = TODAY


def make_curve(rate):
    return ql.YieldTermStructureHandle(ql.FlatForward(TODAY, rate, DAY_COUNT))


def make_process(spot=100.0, volatility=0.2, rate=RATE):
    surface = ql.BlackVolTermStructureHandle(ql.BlackConstantVol(TODAY, ql.NullCalendar(), volatility, DAY_COUNT))
    return ql.BlackScholesMertonProcess(
        ql.QuoteHandle(ql.SimpleQuote(spot)), make_curve(DIVIDEND), make_curve(rate), surface
    )


def make_heston_engine(model, spot=100.0, volatility=None, rate=RATE):
    names = ("mean_reversion", "long_run_variance", "volatility_of_variance", "correlation")
    variance = model["variance"] if volatility is None else volatility**2
    arguments = [
        make_curve(rate),
        make_curve(DIVIDEND),
        ql.QuoteHandle(ql.SimpleQuote(spot)),
        variance,
        *(model[name] for name in names),
    ]
    if "jump_mean" in model:
        return ql.BatesEngine(ql.BatesModel(ql.BatesProcess(*arguments, *JUMPS.values())), 1e-12, 100_000)
    return ql.AnalyticHestonEngine(ql.HestonModel(ql.HestonProcess(*arguments)), 1e-12, 1_000_000)


def make_option(right, strike, days, engine, digital=False):
    payoff = (
        ql.CashOrNothingPayoff(RIGHTS[right], strike, 1) if digital else ql.PlainVanillaPayoff(RIGHTS[right], strike)
    )
    option = ql.VanillaOption(payoff, ql.EuropeanExercise(TODAY + days))
    option.setPricingEngine(engine)
    return option


def value_scenario(fields, path_count=valuation.DEFAULT_PATHS):
    """Return the valuations of the positions and of the book in the scenario `fields`, with seed 1."""
    parsed = Scenario.parse({"market": fields["market"], "book": fields["book"]})
    parsed.check_fields(earliest_expiry=0)
    return valuation.value_book(parsed, path_count, 1, True, Monitor())


def price_units(underlyings, positions, dates, path_count=100_000, **market):
    """Return the numbers and standard errors of one unit of each position, with Greeks in the first underlying."""
    underlyings = [model | {"dividend_yield": DIVIDEND} for model in underlyings]
    book = [position | {"quantity": 1} for position in positions]
    fields = make_scenario(*underlyings, book=book, dates=dates, dates_per_year=365, rate=RATE, **market)
    return [
        {
            part: {name: values.item(0) for name, values in getattr(unit, part).items()}
            for part in ("numbers", "standard_errors")
        }
        for unit in value_scenario(fields, path_count)[0]
    ]


def estimate_greeks(price, volatility=0.2, step=0.01):
    """Return the value and Greeks of `price(spot, volatility, rate)` by central differences."""
    centre, up, down = (price(100 + shift, volatility, RATE) for shift in (0, step, -step))
    return {
        "value": centre,
        "delta": (up - down) / (2 * step),
        "gamma": (up - 2 * centre + down) / step**2,
        "vega": (price(100.0, volatility + step / 100, RATE) - price(100.0, volatility - step / 100, RATE)) * 50 / step,
        "rho": (price(100.0, volatility, RATE + step / 100) - price(100.0, volatility, RATE - step / 100)) * 50 / step,
    }


@pytest.mark.parametrize("volatility", [0.001, 0.2, 2.0])
def test_black_scholes_values_and_greeks_match_quantlib(volatility):
    cases = list(itertools.product(("european", "digital"), RIGHTS, (40, 100, 103, 250), (1, 30, 1800)))
    positions = [dict(zip(("kind", "right", "strike", "expiry"), case, strict=True)) for case in cases]
    for (kind, *terms), actual in zip(
        cases, price_units([GBM | {"volatility": volatility}], positions, 1800), strict=True
    ):
        option = make_option(*terms, ql.AnalyticEuropeanEngine(make_process(volatility=volatility)), kind == "digital")
        expected = {"value": option.NPV()} | {
            name: getattr(option, name)() for name in ("delta", "gamma", "vega", "rho", "theta")
        }
        assert actual["numbers"] == pytest.approx(expected, rel=1e-7, abs=1e-9), (kind, terms)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"variance": 1e-4, "long_run_variance": 1e-3, "volatility_of_variance": 0.3},
        {"volatility_of_variance": 0.01, "correlation": 0.9, "mean_reversion": 8.0},
        {"variance": 0.5, "correlation": -0.95, "volatility_of_variance": 1.0},
        {"kind": "bates", "volatility_of_variance": 0.5} | JUMPS,
    ],
)
def test_heston_and_bates_match_quantlib_at_extreme_maturities_and_strikes(changes):
    model, cases = HESTON | changes, list(itertools.product(RIGHTS, (50, 90, 100, 104, 180), (1, 30, 3650)))
    positions = [
        {"kind": "european", "right": right, "strike": strike, "expiry": days} for right, strike, days in cases
    ]
    for terms, actual in zip(cases, price_units([model], positions, 3650), strict=True):
        assert actual["numbers"]["value"] >= 0
        assert actual["numbers"]["value"] == pytest.approx(
            make_option(*terms, make_heston_engine(model)).NPV(), abs=2e-7
        ), terms
        if terms[1:] in ((104, 30), (90, 30)):
            expected = estimate_greeks(
                lambda *state, terms=terms: make_option(*terms, make_heston_engine(model, *state)).NPV(),
                model["variance"] ** 0.5,
            )
            assert {name: actual["numbers"][name] for name in expected} == pytest.approx(
                expected, rel=1e-3, abs=1e-5
            ), terms


def test_merton_is_a_poisson_mixture_of_black_scholes():
    [actual] = price_units([GBM | JUMPS | {"kind": "merton"}], [{"kind": "european", "right": "put", "strike": 93}], 73)
    intensity, mean, deviation = JUMPS.values()
    growth, expected = math.exp(mean + deviation**2 / 2), 0
    for count in range(30):
        forward = 100 * math.exp((RATE - DIVIDEND - intensity * (growth - 1)) * 0.2) * growth**count
        value = ql.blackFormula(
            ql.Option.Put, 93, forward, math.sqrt(0.008 + count * deviation**2), math.exp(-RATE * 0.2)
        )
        expected += value * math.exp(-1) / math.factorial(count)
    assert actual["numbers"]["value"] == pytest.approx(expected, abs=1e-9)


def test_the_heston_call_matches_its_published_price():
    assert value_scenario(load_study("heston-call"))[1].numbers["value"] == pytest.approx(-1.691834, abs=1e-6)


@pytest.mark.parametrize("model", [GBM, HESTON, ROUGH_BERGOMI])
def test_an_option_that_expires_today_has_its_intrinsic_value_and_delta(model):
    positions = [{"kind": "european", "right": "call", "strike": strike, "expiry": 0} for strike in (90, 100, 110)]
    actual = [
        [item["numbers"][name] for name in ("value", "delta", "gamma", "vega")]
        for item in price_units([model], positions, 1)
    ]
    assert actual == [[10, 1, 0, 0], [0, 0.5, 0, 0], [0, 0, 0, 0]]


def test_without_volatility_an_option_is_worth_its_discounted_forward_payoff():
    positions = [{"kind": kind, "right": "call", "strike": 100} for kind in ("european", "digital", "lookback")]
    european, digital, lookback = (
        item["numbers"] for item in price_units([GBM | {"volatility": 0}], positions, 365, path_count=100)
    )
    value = 100 * (math.exp(-DIVIDEND) - math.exp(-RATE))
    assert (european["value"], european["delta"], european["gamma"]) == pytest.approx((value, math.exp(-DIVIDEND), 0))
    assert (digital["value"], digital["delta"]) == pytest.approx((math.exp(-RATE), 0))
    assert (lookback["value"], lookback["delta"]) == pytest.approx((value, math.exp(-DIVIDEND)))


def price_asian(*state):
    option = ql.DiscreteAveragingAsianOption(
        ql.Average.Arithmetic,
        0.0,
        0,
        [TODAY + day for day in range(1, 21)],
        ql.PlainVanillaPayoff(ql.Option.Call, 100),
        ql.EuropeanExercise(TODAY + 20),
    )
    option.setPricingEngine(ql.TurnbullWakemanAsianEngine(make_process(*state)))
    return option.NPV()


def price_barrier(spot, volatility, rate):
    level = 94 * math.exp(-0.5826 * volatility / 365**0.5)  # QuantLib monitors continuously.
    option = ql.BarrierOption(
        ql.Barrier.DownOut, level, 0, ql.PlainVanillaPayoff(ql.Option.Call, 97), ql.EuropeanExercise(TODAY + 20)
    )
    option.setPricingEngine(ql.AnalyticBarrierEngine(make_process(spot, volatility, rate)))
    return option.NPV()


def price_forward_start(*state):
    option = ql.ForwardVanillaOption(
        1.02, TODAY + 6, ql.PlainVanillaPayoff(ql.Option.Put, 1), ql.EuropeanExercise(TODAY + 20)
    )
    option.setPricingEngine(ql.ForwardEuropeanEngine(make_process(*state)))
    return option.NPV()


def price_maximum(spot, volatility, rate):
    option = ql.BasketOption(
        ql.MaxBasketPayoff(ql.PlainVanillaPayoff(ql.Option.Call, 101)), ql.EuropeanExercise(TODAY + 20)
    )
    option.setPricingEngine(ql.StulzEngine(make_process(spot, volatility, rate), make_process(100.0, 0.3, rate), 0.4))
    return option.NPV()


def assert_within_errors(actual, expected):
    for name, value in expected.items():
        assert (
            abs(actual["numbers"][name] - value) <= 4.5 * actual["standard_errors"][name] + 0.004 * abs(value) + 1e-6
        ), name
    assert actual["standard_errors"]["value"] < 0.01 * expected["value"]


@pytest.mark.parametrize(
    ("position", "price"),
    [
        ({"kind": "asian", "right": "call", "strike": 100, "underlying": "stock1"}, price_asian),
        (
            {
                "kind": "barrier",
                "right": "call",
                "strike": 97,
                "barrier": 94,
                "knock": "down_and_out",
                "underlying": "stock1",
            },
            price_barrier,
        ),
        (
            {"kind": "forward_start", "right": "put", "start": 6, "moneyness": 1.02, "underlying": "stock1"},
            price_forward_start,
        ),
        ({"kind": "max", "right": "call", "strike": 101}, price_maximum),
    ],
)
def test_simulated_values_and_greeks_match_quantlib(position, price):
    [actual] = price_units([GBM, GBM | {"volatility": 0.3}], [position], 20, correlation=[0.4])
    assert_within_errors(actual, estimate_greeks(price))


@pytest.mark.parametrize("model", [HESTON, HESTON | JUMPS | {"kind": "bates", "volatility_of_variance": 0.4}])
def test_greeks_through_the_heston_simulation_match_the_formula(model):
    positions = [{"kind": kind, "right": "call", "strike": 99} for kind in ("european", "basket")]
    formula, simulated = price_units([model], positions, 20)
    assert_within_errors(simulated, {name: formula["numbers"][name] for name in ("value", "delta", "vega", "rho")})


def test_a_market_without_a_pricing_measure_prices_only_what_its_surface_does():
    with pytest.raises(RequestError, match=r"book\[0\].kind: has no price"):
        value_scenario(
            make_scenario({"kind": "jivr"}, book=[{"kind": "asian", "right": "call", "strike": 100, "quantity": 1}])
        )


def test_todays_fixing_is_not_bumped_with_the_spot():
    terms = {"right": "call", "strike": 100}
    knocked = [terms | {"kind": "barrier", "barrier": 100.1, "knock": f"down_and_{knock}"} for knock in ("in", "out")]
    positions = [terms | {"kind": "european"}, {"kind": "forward_start", "right": "call", "start": 0}, *knocked]
    european, forward_start, knocked_in, knocked_out = price_units([GBM], positions, 10)
    for actual in (forward_start, knocked_in):
        assert_within_errors(actual, {name: european["numbers"][name] for name in ("value", "delta", "gamma", "vega")})
    assert not any(knocked_out["numbers"].values())


def test_long_intervals_are_simulated_in_short_steps():
    book = [{"kind": kind, "right": "call", "strike": 100, "quantity": 1} for kind in ("european", "basket")]
    (formula, simulated), _ = value_scenario(make_scenario(HESTON, book=book, dates=1, dates_per_year=2), 20_000)
    assert abs(simulated.numbers["value"] - formula.numbers["value"]) < 4 * simulated.standard_errors["value"]


@pytest.mark.parametrize("model", [GARCH, ROUGH_BERGOMI])
def test_a_simulated_put_struck_near_zero_has_zero_value_and_greeks(model):
    book = [{"kind": "european", "right": "put", "strike": 1e-9, "quantity": 1}]
    [actual], _ = value_scenario(make_scenario(model, book=book), 1024)
    assert actual.method == "simulation"
    assert not any(values.any() for values in actual.numbers.values())
