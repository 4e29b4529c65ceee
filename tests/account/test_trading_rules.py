from dataclasses import replace

import numpy as np
import pytest
import torch

import scalar_reference as reference
from cases import prepare_problem, split_parameters, train_snapshot
from hedgerow_worker.desk.ledger import build_ledger
from hedgerow_worker.errors import RequestError
from hedgerow_worker.learning import evaluation, training
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.evaluation import Rule, RuleRunner
from hedgerow_worker.learning.inference import InferenceRunner
from hedgerow_worker.store.snapshot import Snapshot
from study_support import make_small_study
from support import GBM, compute_relative_error, make_random_problem, make_scenario

COSTS = {"bid_ask": 0.03, "quadratic_cost": 0.01}
LIMITS = {"min_holding": -0.3, "max_holding": 0.7, "max_trade": 0.4}
RULES = [COSTS | LIMITS | {"fixed_cost": 0.02, "lot_size": 0.1}, LIMITS | {"max_trade": 0.15}]
EXTRAS = ("exercise", "cash_income", "initial_wealth", "initial_holdings", "cash_flows", "tradable")


def make_problem(seed, rules=RULES, **options):
    config, arrays = make_random_problem(seed, extras=EXTRAS, **options)
    return config | {"trading_rules": rules, "borrowing_growth": [g + 0.01 for g in config["cash_growth"]]}, arrays


@pytest.mark.parametrize("seed", range(3))
def test_random_targets_are_constrained_as_in_the_scalar_reference(seed):
    fields, arrays = make_problem(seed, paths=200)
    targets = np.random.default_rng(seed).normal(0, 0.6, (200, 4, 2))
    snapshot, batch = prepare_problem(fields, arrays)
    config = snapshot.policy.rollout.config
    actual = RuleRunner(config, config.get_device()).evaluate_rule(Rule(torch.from_numpy(targets)), batch)
    pnl, fees, _ = reference.run_account(config.to_dict(), arrays, lambda path, date, *_: targets[path, date])
    np.testing.assert_allclose(-actual["loss"], pnl, atol=1e-12)
    np.testing.assert_allclose(actual["fees"], fees, atol=1e-12)


def test_gradients_through_limits_costs_and_borrowing_agree_with_finite_differences():
    fields, arrays = make_problem(5, [COSTS | LIMITS, COSTS], include_wealth=True)
    snapshot, batch = prepare_problem(fields, arrays)
    policy, config = snapshot.policy, snapshot.policy.rollout.config.to_dict()
    policy.weights.add_(torch.from_numpy(np.random.default_rng(0).uniform(0, 0.1, len(policy.weights))))
    gradient = 10 * training.apply_update(policy, snapshot.train_state, 0, batch)[1].first_moments

    def compute_loss(step):
        network = reference.make_time_mlp(
            config["policy"], split_parameters(policy, policy.weights + step * gradient), arrays
        )
        return (reference.run_account(config, arrays, network)[0] ** 2).mean()

    derivative = (compute_loss(1e-7) - compute_loss(-1e-7)) / 2e-7
    assert compute_relative_error(derivative, float(gradient @ gradient)) < 1e-5


@pytest.mark.parametrize("precision", ["f32", "f64"])
@pytest.mark.parametrize("engine", ["auto", "volt_time_mlp"])
def test_limits_hold_exactly_in_evaluation_and_inference_after_a_restore(engine, precision):
    fields, arrays = make_random_problem(1, paths=300, action_scales=[5, 5])
    fields |= {"trading_rules": RULES, "precision": precision, "policy_engine": engine, "learning_rate": 0.05}
    snapshot, batch = prepare_problem(fields, arrays)
    policy, run = train_snapshot(snapshot, batch, 20, batch.paths)
    policy = Snapshot.from_checkpoint(
        replace(snapshot, version=20, policy=policy, train_state=run.train_state).to_checkpoint()
    ).policy
    holdings = evaluation.evaluate_policy(policy, batch, record=True)["holdings"].astype(float)
    trades = np.diff(holdings, axis=1, prepend=0)
    assert -0.3 <= holdings.min() < holdings.max() <= 0.7
    assert 0.149 < np.abs(trades[:, :, 1]).max() <= 0.15
    assert np.abs(trades[:, :, 0] - trades[:, :, 0].round(1).clip(-0.4, 0.4)).max() < 1e-6

    def infer_holdings(date, previous):
        sources = {"features": arrays["features"][: len(previous), date], "holdings": previous}
        sources = {name: np.ascontiguousarray(values, policy.weights.numpy().dtype) for name, values in sources.items()}
        return InferenceRunner(policy.rollout).infer_holdings(policy, date, sources, False)["holdings"]

    for date in range(1, 4):
        np.testing.assert_allclose(infer_holdings(date, holdings[:, date - 1]), holdings[:, date], atol=1e-6)
    assert infer_holdings(0, [[2, -2]])[0] == pytest.approx([1.6, -1.85])


def test_with_lots_and_fixed_fees_the_policy_beats_the_tuned_band_under_the_same_rules(client):
    result = client.run(
        make_small_study("lots-and-fees", 400_000, updates=1500, batch_paths=1024, validation_paths=60_000)
    )
    assert result.comparison["tuned band"]["risk"]["high"] < 0
    assert result.fields["status"]["fused"]
    for name in ("policy", "delta", "tuned band"):
        assert set(result.comparison[name]["sample_holdings"].ravel()) <= set(range(-1000, 1901, 100))


def test_a_tracking_limit_reduces_breaches_and_raises_fees(client):
    study = make_scenario(GBM, hedges=[{"kind": "stock", "trading_cost": 0.002}]) | {
        "objective": {"kind": "entropic", "risk_aversion": 0.05}
    }
    unlimited, limited = (
        client.run(make_small_study(study | {"tracking_limit": {"limit": 1, "weight": weight}})).comparison
        for weight in (1e-6, 10)
    )
    assert limited["policy"]["past_tracking_limit"]["value"] < 0.5 * unlimited["policy"]["past_tracking_limit"]["value"]
    assert limited["policy"]["fees"]["value"] > unlimited["policy"]["fees"]["value"]
    assert unlimited["no hedge"]["past_tracking_limit"]["value"] > 0.3


def test_the_ledger_adds_up_to_each_paths_profit():
    fields, arrays = make_problem(7)
    snapshot, batch = prepare_problem(fields, arrays)
    book = build_ledger(snapshot.policy, batch)
    gains = (book.holdings[:, :-1] * np.diff(book.marks, axis=1)).sum(2)
    flows = np.pad(gains, ((0, 0), (1, 0))) + book.interest + book.income - book.fees - book.settlement
    np.testing.assert_allclose(arrays["initial_wealth"][:, None] + flows.cumsum(1), book.wealth, atol=1e-12)
    np.testing.assert_allclose(
        book.wealth[:, -1], -evaluation.evaluate_policy(snapshot.policy, batch)["loss"], atol=1e-12
    )
    np.testing.assert_allclose(arrays["initial_holdings"] + book.trades.sum(1), 0, atol=1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trading_rules": [{}]}, "trading_rules: must have 2 values"),
        ({"trading_rules": [{}, {"min_holding": 1, "max_holding": 0}]}, r"trading_rules\[1\].max_holding"),
        ({"trading_rules": [{"lot_size": 5, "max_trade": 2}, {}]}, "below lot_size"),
        ({"borrowing_growth": [1, 0.99]}, r"borrowing_growth\[1\]: must be at least"),
        ({"tracking_limit": {"limit": 1}}, "value_feature"),
    ],
)
def test_contradictory_rules_are_rejected(change, message):
    with pytest.raises(RequestError, match=message):
        Config.from_fields(change)
