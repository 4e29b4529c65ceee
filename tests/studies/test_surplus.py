"""Under a squared loss, a premium above the book's value adds no trades, and a shortfall only bounded ones."""

import numpy as np
import pytest

from hedgerow_worker.account import risk
from study_support import make_small_study
from support import GBM, make_scenario

COSTLY_CALL = make_scenario(GBM, hedges=[{"kind": "stock", "trading_cost": 0.002}], rate=0.05)
GROWTH = np.exp(0.05 * 10 / 252)


@pytest.mark.parametrize("measure", [risk.SquaredLoss, risk.SemiSquaredLoss])
def test_a_target_profit_shifts_the_losses(measure):
    losses = np.random.default_rng(0).normal(-0.5, 1, 50)
    for method in ("compute_risk_and_gradient", "compute_influence"):
        actual, expected = getattr(measure(target_profit=0.7), method)(losses), getattr(measure(), method)(losses + 0.7)
        np.testing.assert_allclose(np.hstack(actual), np.hstack(expected), rtol=1e-12)


@pytest.mark.parametrize("kind", ["squared_loss", "semi_squared_loss"])
def test_a_study_keeps_its_surplus(client, kind):
    study = make_small_study(COSTLY_CALL | {"objective": {"kind": kind}}, paths=10_000)
    fair, overpaid = (client.run(study | {"premium": premium}).comparison for premium in (None, 3))
    surplus = (3 - fair.fields["premium"]) * GROWTH
    assert overpaid.fields["objective"]["target_profit"] == pytest.approx(surplus)
    for name in ("policy", "tuned band"):
        for statistic in ("fees", "risk"):
            assert overpaid[name][statistic]["value"] == pytest.approx(fair[name][statistic]["value"], rel=0.01)
        assert overpaid[name]["path_pnl"].mean() == pytest.approx(fair[name]["path_pnl"].mean() + surplus, abs=0.005)


def test_an_explicit_target_profit_of_zero_is_preserved(client):
    study = COSTLY_CALL | {"premium": 3, "objective": {"kind": "squared_loss", "target_profit": 0}}
    policy = client.run(make_small_study(study, paths=1000, updates=1)).comparison["policy"]
    assert policy["risk"]["value"] == pytest.approx(np.square(policy["path_pnl"]).mean())


def test_fit_keeps_a_surplus_where_the_paths_do_not_drift(client):
    sample = client.sample(COSTLY_CALL | {"observe": ["spot"]}, 20_000, precision="f32")
    value = float(sample.arrays["payoffs"].mean()) / GROWTH
    fees = []
    for premium in (value, 3):
        model = client.fit(**sample.arrays, config=sample.config | {"premium": premium}, updates=300, batch_paths=512)
        fees.append(model.evaluate("train").costs.mean())
    assert fees[1] == pytest.approx(fees[0], rel=0.03)
    assert model.train("train", updates=1)["training"]["surplus"] == pytest.approx((3 - value) * GROWTH, abs=0.02)


def test_fit_bounds_the_wealth_input_around_a_learned_value(client):
    sample = client.sample(make_scenario(GBM | {"drift": 0.5}, observe=["spot"]), 20_000, precision="f32")
    config = sample.config | {"premium": 1.6, "policy": sample.config["policy"] | {"include_wealth": True}}
    model = client.fit(**sample.arrays, config=config, updates=300, batch_paths=512)
    value = 1.12  # Of the call at the money, five days before its expiry.
    wealth = value - np.array([0, 0.5, 20, 200])
    [at_par], [small_deficit], [large_deficit], [extreme_deficit] = model.infer(
        5, np.zeros((4, 1)), np.zeros((4, 1)), wealth=wealth
    )
    assert at_par < small_deficit < extreme_deficit < at_par + 1
    assert large_deficit == pytest.approx(extreme_deficit, abs=0.1)


def test_only_a_new_model_bounds_its_wealth_by_default(client):
    config = {"policy_engine": "auto", "policy": {"include_wealth": True}}
    assert client.create_model(config).config["policy"]["bounded_wealth"] is True
    checkpoint = client.create_model(config | {"policy": config["policy"] | {"bounded_wealth": False}}).checkpoint()
    del checkpoint["config"]["policy"]["bounded_wealth"]  # As an earlier release wrote it.
    assert "bounded_wealth" not in client.restore(checkpoint).config["policy"]
