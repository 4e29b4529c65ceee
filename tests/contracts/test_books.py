"""Payoffs, path statistics and classical hedges of each contract type along sampled paths."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hedgerow_worker.hedging import hedges
from hedgerow_worker.hedging.sampling import Sampler
from hedgerow_worker.hedging.scenario import Scenario
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.evaluation import Rule, RuleRunner
from hedgerow_worker.progress import Monitor
from support import GBM, HESTON, SHORT_CALL, make_scenario

TWO_STOCKS = [GBM | {"name": "a"}, GBM | {"name": "b", "volatility": 0.3, "spot": 98, "dividend_yield": 0.04}]
ON_A = {"underlying": "a"}


def sample_paths(fields, path_count):
    """Return the arrays and classical holdings of the scenario `fields` in float64, with seed 1."""
    parsed = Scenario.parse({name: value for name, value in fields.items() if value is not None})
    sampler, hedge_names = Sampler(parsed, 1), hedges.list_hedges(parsed)

    def compute_holdings(classical: hedges.ClassicalHedges):
        return {name: classical.get_holdings(name) for name in hedge_names}

    sample = sampler.sample_paths(0, path_count, torch.float64, Monitor(), compute_holdings)
    return SimpleNamespace(
        arrays={name: array.numpy() for name, array in sample.batch.arrays.items()},
        holdings={name: array.numpy() for name, array in sample.extras.items()},
        batch=sample.batch,
        config=sampler.build_config_fields(),
        feature_names=sampler.feature_names,
    )


def compute_call(level, strike):
    return np.maximum(level - strike, 0)


PAYOFFS = [
    ({"kind": "european", "right": "put", "strike": 101} | ON_A, lambda a, b: compute_call(101, a[:, -1])),
    ({"kind": "digital", "right": "put", "strike": 101} | ON_A, lambda a, b: 1.0 * (a[:, -1] < 101)),
    (
        {"kind": "asian", "right": "call", "strike": 99, "underlying": "b"},
        lambda a, b: compute_call(b[:, 1:].mean(1), 99),
    ),
    (
        {"kind": "barrier", "right": "call", "strike": 98, "barrier": 106, "knock": "up_and_out"} | ON_A,
        lambda a, b: compute_call(a[:, -1], 98) * (a.max(1) < 106),
    ),
    (
        {"kind": "barrier", "right": "put", "strike": 99, "barrier": 93, "knock": "down_and_in", "underlying": "b"},
        lambda a, b: compute_call(99, b[:, -1]) * (b.min(1) <= 93),
    ),
    ({"kind": "lookback", "right": "call", "strike": 102} | ON_A, lambda a, b: compute_call(a.max(1), 102)),
    ({"kind": "lookback", "right": "call"} | ON_A, lambda a, b: a[:, -1] - a.min(1)),
    (
        {"kind": "forward_start", "right": "call", "start": 3, "moneyness": 1.01} | ON_A,
        lambda a, b: compute_call(a[:, -1], 1.01 * a[:, 3]),
    ),
    ({"kind": "variance_swap", "strike": 0.02} | ON_A, lambda a, b: 252 * (np.diff(np.log(a)) ** 2).mean(1) - 0.02),
    (
        {"kind": "basket", "right": "call", "strike": 1, "weights": [1, -1]},
        lambda a, b: compute_call(a[:, -1] - b[:, -1], 1),
    ),
    ({"kind": "max", "right": "call", "strike": 100}, lambda a, b: compute_call(np.maximum(a[:, -1], b[:, -1]), 100)),
]


@pytest.mark.parametrize(("position", "payoff"), PAYOFFS)
def test_each_position_pays_at_its_expiry_and_its_delta_hedges_it(position, payoff):
    book = [position | {"quantity": -3, "multiplier": 10, "expiry": 16}]
    sample = sample_paths(make_scenario(*TWO_STOCKS, book=book, dates=20, correlation=[0.4], rate=0.05), 20_000)
    marks, flows = sample.arrays["marks"], sample.arrays["cash_flows"]
    owed = 30 * payoff(marks[:, :17, 0], marks[:, :17, 1])
    np.testing.assert_allclose(flows[:, 15], owed, atol=1e-10)
    assert not np.delete(flows, 15, 1).any()
    assert not sample.arrays["payoffs"].any()
    assert not sample.holdings["delta"][:, 16:].any()

    value = sample.arrays["features"][0, 0, sample.feature_names.index("book value")]
    assert value == pytest.approx(owed.mean(), rel=0.05)
    if position["kind"] != "variance_swap":
        runner = RuleRunner(Config.from_fields(sample.config), torch.device("cpu"))
        losses = runner.evaluate_rule(Rule(torch.from_numpy(sample.holdings["delta"])), sample.batch)["loss"]
        assert losses.std() < 0.7 * owed.std()


def test_equivalent_books_give_equal_cash_flows():
    barrier = {"kind": "barrier", "right": "call", "strike": 100, "barrier": 104, "quantity": -1}
    for books in (
        ([SHORT_CALL | {"right": "straddle"}], [SHORT_CALL, SHORT_CALL | {"right": "put"}]),
        ([SHORT_CALL], [barrier | {"knock": "up_and_in"}, barrier | {"knock": "up_and_out"}]),
        ([SHORT_CALL | {"multiplier": 100}], [SHORT_CALL | {"quantity": -130}, SHORT_CALL | {"quantity": 30}]),
    ):
        first, second = (sample_paths(make_scenario(HESTON, book=book), 2000) for book in books)
        np.testing.assert_allclose(first.arrays["payoffs"], second.arrays["payoffs"], atol=1e-11)
        np.testing.assert_allclose(first.holdings["delta"], second.holdings["delta"], atol=1e-9)


def test_path_statistics_become_features_without_look_ahead():
    book = [position | {"quantity": -1} for position, _ in PAYOFFS]
    sample = sample_paths(make_scenario(*TWO_STOCKS, book=book, observe=["statistics"]), 500)
    a, b = np.moveaxis(sample.arrays["marks"][:, :-1], 2, 0)
    dates = np.arange(10)
    expected = {
        "b mean_to_10": (b.cumsum(1) - b[:, :1] + (10 - dates) * b) / 10,
        "a touched_106.0_above": np.maximum.accumulate(a, 1) >= 106,
        "b touched_93.0_below": np.minimum.accumulate(b, 1) <= 93,
        "a highest": np.maximum.accumulate(a, 1),
        "a lowest": np.minimum.accumulate(a, 1),
        "a fixing_3": a[:, np.minimum(dates, 3)],
        "a squared_returns": (np.diff(np.log(a), prepend=np.log(100)) ** 2).cumsum(1),
        "a b basket_1.0_-1.0": a - b,
        "a b best": np.maximum(a, b),
    }
    assert sample.feature_names == list(expected)
    np.testing.assert_allclose(sample.arrays["features"], np.stack(list(expected.values()), 2), atol=1e-11)


def test_an_unobserved_variance_does_not_affect_the_greek_features():
    sample = sample_paths(make_scenario(HESTON, observe=["spot", "greeks"]), 2000)
    spot, value, delta = sample.arrays["features"][:, 5].T
    assert list(sample.holdings) == ["delta"]
    assert (np.diff(np.stack([value, delta])[:, spot.argsort()]) >= -1e-12).all()


@pytest.mark.parametrize("strike", [50, 108, 200])
def test_classical_hedges_stay_bounded_when_the_hedge_option_is_far_from_the_money(strike):
    instruments = [{"kind": "stock"}, {"kind": "option", "right": "call", "strike": strike, "expiry": 5}]
    model = HESTON | {"volatility_of_variance": 0.5}
    holdings = sample_paths(make_scenario(model, hedges=instruments), 2000).holdings
    for name in ("delta-gamma", "model hedge"):
        assert np.abs(holdings[name]).max() < (60 if strike == 108 else 1.1)
        assert not holdings[name][:, 5:, 1].any()


def test_the_model_hedge_of_a_call_struck_near_zero_is_one_share():
    sample = sample_paths(make_scenario(HESTON, book=[SHORT_CALL | {"strike": 0.1}]), 200)
    np.testing.assert_allclose(sample.holdings["model hedge"], 1, atol=1e-5)
