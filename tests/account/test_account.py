import numpy as np
import pytest
import torch

import scalar_reference as reference
from cases import prepare_problem, split_parameters, train_snapshot
from hedgerow_worker.account.risk import SquaredLoss
from hedgerow_worker.learning import evaluation, training
from hedgerow_worker.learning.evaluation import Rule, RuleRunner
from support import OBJECTIVES, attach_batch, compute_relative_error, make_random_problem

ALL_EXTRAS = ("exercise", "cash_income", "initial_wealth", "initial_holdings", "cash_flows", "tradable")
SCALES = {
    "feature_affine": {"offsets": [0.1, -0.2, 0.3], "scales": [0.5, 2, 1]},
    "action_scales": [2, 0.5],
    "previous_holding_scales": [3, 0.7],
}
LSTM = {
    "hidden_width": 3,
    "include_wealth": True,
    "shared_lstm_reset": {
        "dropout_probability": 0.3,
        "dropout_seed": 2**63 + 5,
        "recurrent_activation": "hard_sigmoid",
    },
    "small_trade_gate": {"sharpness": 6, "initial_trade_threshold": 0.2},
}
CASES = [
    (OBJECTIVES[0], (), {}),
    (OBJECTIVES[1], ("cash_income", "initial_wealth"), {"include_wealth": True, **SCALES}),
    (OBJECTIVES[2], ALL_EXTRAS, {"include_wealth": True}),
    (OBJECTIVES[3], ("exercise",), {"include_previous_holdings": False, "instruments": 5, "dates": 1}),
    (OBJECTIVES[2], ("force_trade_signal", "exercise"), LSTM | SCALES),
    (OBJECTIVES[0], (), {"hidden_width": 5, "shared_lstm_reset": {}}),
]


@pytest.mark.parametrize("scale", [1, 100])
def test_the_worked_example(scale):
    costs = [0.0005, 0.01]
    fields = {"premium": 6 * scale, "trading_costs": costs, "liquidation_costs": costs, "cash_growth": [1.001]}
    arrays = {"marks": [[[100, 4], [102, 4.8]]], "features": [[[0, 0]]], "payoffs": [7 * scale]}
    snapshot, batch = prepare_problem(
        fields | {"policy": {"time_steps": 1}}, {key: np.array(a) for key, a in arrays.items()}
    )
    rollout, holdings = snapshot.policy.rollout, torch.tensor([[[0.4, 0.5]]], dtype=torch.float64)
    ledger = RuleRunner(rollout.config, rollout.device).evaluate_rule(Rule(scale * holdings), batch)
    assert -ledger["loss"] == pytest.approx([0.07956 * scale], rel=1e-12)
    assert ledger["fees"] == pytest.approx([0.0844 * scale], rel=1e-12)
    assert ledger["turnover"] == pytest.approx([85.2 * scale], rel=1e-12)
    assert ledger["trading_gain"] == pytest.approx([(1.2 - 0.042) * scale], rel=1e-12)
    assert SquaredLoss().compute_risk_and_gradient(ledger["loss"])[0] == pytest.approx(0.07956**2 * scale**2, rel=1e-11)


@pytest.mark.parametrize(("objective", "extras", "settings"), CASES)
def test_profit_and_gradient_agree_with_the_scalar_reference_and_finite_differences(objective, extras, settings):
    fields, arrays = make_random_problem(len(extras), extras=extras, **settings)
    is_lstm = "shared_lstm_reset" in settings
    engine = "volt_shared_lstm_reset" if is_lstm else "volt_time_mlp"
    snapshot, batch = prepare_problem(fields | {"objective": objective, "policy_engine": engine}, arrays)
    policy, config, random = snapshot.policy, snapshot.policy.rollout.config.to_dict(), np.random.default_rng(1)
    # Zero biases would put dead units exactly on their kinks.
    weights = policy.weights.add_(torch.from_numpy(random.uniform(0, 0.1, len(policy.weights))))

    def run_reference(weights, training_version=None):
        arguments = config["policy"], split_parameters(policy, weights), arrays
        network = reference.make_lstm(*arguments, training_version) if is_lstm else reference.make_time_mlp(*arguments)
        return reference.run_account(config, arrays, network)

    ledger, (profits, fees, _) = evaluation.evaluate_policy(policy, batch), run_reference(weights)
    assert compute_relative_error(-ledger["loss"], profits) < 1e-12
    assert compute_relative_error(ledger["fees"], fees) < 1e-12
    expected_risk = reference.compute_risk(objective, -profits)
    assert evaluation.compute_risk(policy.rollout.config, ledger) == pytest.approx(expected_risk, rel=1e-12)

    version = 7  # It seeds the dropout masks.

    def compute_training_risk(shift):
        return reference.compute_risk(objective, -run_reference(weights + shift, version)[0])

    _, state, metrics = training.apply_update(policy, snapshot.train_state, version, batch)
    gradient = state.first_moments / 0.1
    assert metrics.gradient_norms[0] == pytest.approx(float(gradient.norm()), rel=1e-12)
    for direction in torch.from_numpy(random.standard_normal((3, len(weights)))):
        derivative = (compute_training_risk(1e-7 * direction) - compute_training_risk(-1e-7 * direction)) / 2e-7
        assert float(gradient @ direction) == pytest.approx(derivative, rel=1e-5, abs=1e-7)
    assert metrics.losses[0] == pytest.approx(compute_training_risk(0), rel=1e-12)


@pytest.mark.parametrize("engine", ["volt_time_mlp", "auto"])
def test_data_after_settlement_has_no_effect(engine):
    fields, arrays = make_random_problem(3, extras=("exercise",))
    steps, dates = arrays["exercise"]["settlement_step"][:, None, None], np.arange(5)[:, None]
    changes = {
        "marks": np.where(dates > steps, 1e6, arrays["marks"]),
        "features": np.where(dates[:-1] >= np.maximum(steps, 1), 1e300, arrays["features"]),
    }

    def train_and_evaluate(arrays):
        snapshot, batch = prepare_problem(fields | {"policy_engine": engine}, arrays)
        policy, _ = train_snapshot(snapshot, batch, 3, batch.paths)
        return policy.weights, evaluation.evaluate_policy(policy, batch, record=True)

    (weights, ledger), (changed_weights, changed_ledger) = map(train_and_evaluate, (arrays, arrays | changes))
    np.testing.assert_array_equal(ledger["loss"], changed_ledger["loss"])
    np.testing.assert_array_equal(weights, changed_weights)
    assert not (ledger["holdings"] * (dates[:-1] >= steps)).any()


def test_settling_on_the_last_date_is_an_ordinary_payoff():
    fields, arrays = make_random_problem(4)
    exercise = {"settlement_step": np.full(37, 4), "settlement_amounts": arrays["payoffs"]}
    snapshot, batch = prepare_problem(fields, arrays)
    _, exercised_batch = prepare_problem(fields, arrays | {"payoffs": np.zeros(37), "exercise": exercise})
    actual, expected = (
        evaluation.evaluate_policy(snapshot.policy, paths)["loss"] for paths in (exercised_batch, batch)
    )
    assert compute_relative_error(actual, expected) < 1e-15


def test_the_service_reports_the_tracking_penalty_without_training_on_it(client):
    config, arrays = make_random_problem(5, paths=70, extras=("exercise",))
    tracking = {"liability_feature": 1, "threshold_multiple": 0.5, "coefficient": 3}
    untracked, tracked = (
        attach_batch(client.create_model(config | extra), arrays) for extra in ({}, {"tracking_penalty": tracking})
    )
    weights = [parameter["values"] for parameter in untracked.checkpoint()["parameters"]]
    wealth = reference.run_account(
        untracked.config, arrays, reference.make_time_mlp(untracked.config["policy"], weights, arrays)
    )[2]
    liability, is_monitored = (
        arrays["features"][:, :, 1],
        np.arange(1, 4) <= arrays["exercise"]["settlement_step"][:, None],
    )
    fraction = ((liability[:, 1:] - wealth[:, 1:4] > 0.5 * liability[:, :1]) & is_monitored).any(1).mean()

    reply, update = tracked.evaluate("train").fields, tracked.update("train")
    assert 0 < fraction == reply["tracking_violation_fraction"] == update["tracking_violation_fraction"]
    assert reply["source_loss"] == reply["loss"] + 3 * fraction
    assert update["source_loss_before_update"] == update["loss_before_update"] + 3 * fraction
    assert update["gradient_l2_norm"] == pytest.approx(untracked.update("train")["gradient_l2_norm"], rel=1e-13)
