"""Prices, Greeks and exercise bounds, against QuantLib."""

import functools
import tempfile
from collections.abc import Callable

import numpy as np
import QuantLib as ql  # noqa: N813

from benchmarks.features.bench import Bench, Call, chain_calls, write_study_file

TODAY, DAY_COUNT, RATE = ql.Date(4, 1, 2027), ql.Actual365Fixed(), 0.03
GBM = {"kind": "gbm", "volatility": 0.23}
HESTON = {
    "kind": "heston",
    "variance": 0.05,
    "long_run_variance": 0.04,
    "mean_reversion": 1.5,
    "volatility_of_variance": 0.6,
    "correlation": -0.7,
}


def _make_scenario(underlying: dict, book: list[dict], dates: int, days_per_date: int = 1) -> dict:
    market = {"dates": dates, "dates_per_year": 365 / days_per_date, "rate": RATE, "underlyings": [underlying]}
    return {"market": market, "book": [{"right": "put", "quantity": -1} | position for position in book]}


def _make_flat_curve(rate: float) -> ql.YieldTermStructureHandle:
    return ql.YieldTermStructureHandle(ql.FlatForward(TODAY, rate, DAY_COUNT))


def _make_black_scholes_process(
    spot: float = 100, volatility: float = GBM["volatility"], rate: float = RATE
) -> ql.StochasticProcess:
    surface = ql.BlackVolTermStructureHandle(ql.BlackConstantVol(TODAY, ql.NullCalendar(), volatility, DAY_COUNT))
    return ql.BlackScholesProcess(ql.makeQuoteHandle(spot), _make_flat_curve(rate), surface)


def _make_heston_engine(
    spot: float = 100, volatility: float = HESTON["variance"] ** 0.5, rate: float = RATE
) -> ql.PricingEngine:
    parameters = (
        HESTON[name] for name in ("mean_reversion", "long_run_variance", "volatility_of_variance", "correlation")
    )
    process = ql.HestonProcess(
        _make_flat_curve(rate), _make_flat_curve(0), ql.makeQuoteHandle(spot), volatility**2, *parameters
    )
    return ql.AnalyticHestonEngine(ql.HestonModel(process))


def _make_put_payoff(strike: float) -> ql.Payoff:
    return ql.PlainVanillaPayoff(ql.Option.Put, strike)


def _make_revaluation(options: list[ql.Instrument], engine: Callable[..., ql.PricingEngine], bumps: list[dict]) -> Call:
    """Return a call that prices `options` unbumped and once per bump, for the Greeks that `engine` lacks."""

    def call() -> None:
        for bumped_engine in (engine(**bump) for bump in [{}, *bumps]):
            for option in options:
                option.setPricingEngine(bumped_engine)
                option.NPV()

    return call


def benchmark_price(bench: Bench) -> None:
    """Values with delta, gamma, vega and rho. QuantLib's grid has as many points and steps as Hedgerow's."""
    ql.Settings.instance().evaluationDate = TODAY
    vega_and_rho = [{"volatility": 0.24}, {"rate": RATE + 1e-4}]
    all_bumps, cases = [{"spot": 99}, {"spot": 101}, *vega_and_rho], {}
    for count in (1, 997):
        terms = list(
            zip(np.linspace(101, 70, count).tolist(), (91 - 7 * (np.arange(count) % 12)).tolist(), strict=True)
        )
        book = [{"kind": "european", "strike": strike, "expiry": days} for strike, days in terms]
        options = [
            ql.VanillaOption(_make_put_payoff(strike), ql.EuropeanExercise(TODAY + days)) for strike, days in terms
        ]
        cases[f"Heston puts: {count}"] = (
            _make_scenario(HESTON, book, 91),
            _make_revaluation(options, _make_heston_engine, all_bumps),
        )

    american = ql.VanillaOption(_make_put_payoff(103), ql.AmericanExercise(TODAY, TODAY + 91))
    cases["American put"] = (
        _make_scenario(GBM, [{"kind": "american", "strike": 103}], 91),
        _make_revaluation(
            [american],
            lambda **bump: ql.FdBlackScholesVanillaEngine(_make_black_scholes_process(**bump), 800, 3000),
            vega_and_rho,
        ),
    )
    fixings, paths = [TODAY + day for day in range(1, 24)], 100_003
    asian = ql.DiscreteAveragingAsianOption(
        ql.Average.Arithmetic, 0.0, 0, fixings, _make_put_payoff(103), ql.EuropeanExercise(fixings[-1])
    )
    cases[f"Asian put, {paths:,} x 23"] = (
        _make_scenario(GBM, [{"kind": "asian", "strike": 103}], 23),
        _make_revaluation(
            [asian],
            lambda **bump: ql.MCDiscreteArithmeticAPEngine(
                _make_black_scholes_process(**bump), "pr", requiredSamples=paths, seed=1
            ),
            all_bumps,
        ),
    )
    for size, (scenario, peer_call) in cases.items():
        client_call = functools.partial(bench.service.client.price, scenario, paths=paths)
        calls = bench.make_calls("Price", {"scenario": scenario, "paths": paths}, client_call)
        with tempfile.TemporaryDirectory() as directory:
            calls["CLI"] = bench.make_command_call("price", write_study_file(scenario, directory), "--paths", paths)
            bench.compare(size, calls if "Heston" in size else {"Python": client_call}, {"QuantLib": peer_call})


def benchmark_bounds(bench: Bench) -> None:
    """Longstaff-Schwartz with equal training and test path counts. Hedgerow adds upper bounds and finite differences.

    Each call uses a new seed, since the worker would otherwise reuse its cached exercise rule.
    """
    ql.Settings.instance().evaluationDate = TODAY
    client, seeds = bench.service.client, iter(range(1 << 30))
    for paths, dates in ((10_007, 9), (200_003, 26)):
        scenario = _make_scenario(GBM, [{"kind": "american", "strike": 103}], dates, days_per_date=14)
        scenario["holder"] = {"method": "longstaff_schwartz", "training_paths": paths, "lower_paths": paths}
        scenario["holder"] |= {"outer_paths": 64, "inner_paths": 64}

        def make_fields(scenario: dict = scenario) -> dict:
            return {"scenario": scenario, "seed": next(seeds), "model_id": "m"}

        calls = {
            "Python": lambda scenario=scenario: client.value_exercise(scenario, seed=next(seeds), model_id="m"),
            "gRPC": lambda make_fields=make_fields: bench.make_grpc_call("ValueExercise", make_fields())(),
            "HTTP": lambda make_fields=make_fields: bench.make_http_call("ValueExercise", make_fields())(),
        }
        option = ql.VanillaOption(_make_put_payoff(103), ql.AmericanExercise(TODAY, TODAY + 14 * dates))
        engine = functools.partial(
            ql.MCAmericanEngine,
            _make_black_scholes_process(),
            "pr",
            timeSteps=dates,
            polynomOrder=3,
            requiredSamples=paths,
            nCalibrationSamples=paths,
            seed=1,
        )
        calls = chain_calls(calls, bench.make_grpc_call("DeleteModel", {"model_id": "m"}))
        with tempfile.TemporaryDirectory() as directory:
            calls["CLI"] = lambda scenario=scenario, directory=directory: bench.make_command_call(
                "exercise", write_study_file(scenario | {"seed": next(seeds)}, directory), "--out", directory
            )()
            bench.compare(f"{paths:,} x {dates}", calls, {"QuantLib": _make_revaluation([option], engine, [])})
