"""Training survives rare features, non-finite minibatches and exploding gradients."""

import numpy as np
import pytest
import torch

from cases import prepare_problem
from hedgerow_worker.errors import RequestError
from hedgerow_worker.learning import evaluation, optimizer, training
from hedgerow_worker.learning.updater import Updater
from hedgerow_worker.progress import Monitor
from support import make_random_problem


def make_problem(engine="auto", paths=2000, dates=4):
    fields, arrays = make_random_problem(0, paths=paths, dates=dates, hidden_width=8)
    return fields | {"policy_engine": engine, "precision": "f32"}, arrays


def train_policy(snapshot, batch, updates, validation=None):
    arguments = snapshot.policy, snapshot.train_state, 0, lambda _: (batch, np.inf), (updates, 50)
    return training.train_policy(*arguments, validation, Monitor())


def compute_risk(policy, batch):
    return evaluation.compute_risk(policy.rollout.config, evaluation.evaluate_policy(policy, batch))


@pytest.mark.parametrize(
    ("usual", "rare", "rare_count"), [(0, 1, 1), (0, 1, 3), (1, 0, 2), (5, 1e4, 4), (0, 1e-42, 900)]
)
def test_a_feature_that_rarely_changes_gets_a_finite_scale(usual, rare, rare_count):
    fields, arrays = make_problem()
    arrays["features"][:, :, 1] = usual
    arrays["features"][:rare_count, -1, 1] = rare
    snapshot, batch = prepare_problem(fields, arrays)
    policy, run = train_policy(snapshot, batch, 40, batch)
    scale = float(policy.rollout.policy.get_parameter(policy.weights, "scaling.feature_scales")[1])
    expected = min(1 / arrays["features"][:, :, 1].std(), torch.finfo(torch.float32).max)
    assert scale == pytest.approx(expected, rel=1e-3)
    assert run.validation_loss < run.curve[0].validation_loss


@pytest.mark.parametrize("engine", ["auto", "volt_time_mlp"])
def test_a_non_finite_minibatch_is_skipped(engine):
    snapshot, clean = prepare_problem(*make_problem(engine))
    _, faulty = prepare_problem(*make_problem(engine))
    faulty.arrays["marks"][7, -1] = 3e38
    snapshot = snapshot.apply_update(clean)[0]
    expected = train_policy(snapshot, clean, 200, clean)[1]
    actual = train_policy(snapshot, faulty, 200, clean)[1]
    assert (actual.updates, actual.skipped_updates, actual.rollbacks) == (200, 5, 0)  # Once in each pass.
    assert actual.validation_loss == pytest.approx(expected.validation_loss, rel=0.05)
    assert actual.validation_loss < 0.95 * actual.curve[0].validation_loss


def test_a_run_without_a_finite_update_fails():
    snapshot, batch = prepare_problem(*make_problem("volt_time_mlp"))
    batch.arrays["payoffs"].fill_(1e30)
    with pytest.raises(RequestError, match="is not finite in the update from version 0"):
        train_policy(snapshot, batch, 1_000_000)


@pytest.mark.parametrize("weight_factor", [30.0, np.nan])
@pytest.mark.parametrize("has_validation", [True, False])
def test_a_diverged_run_is_rolled_back_and_continues(weight_factor, has_validation, monkeypatch):
    snapshot, batch = prepare_problem(*make_problem())
    validation = batch if has_validation else None
    expected = compute_risk(train_policy(snapshot, batch, 600, validation)[0], batch)
    run_updates = Updater.run_updates

    def corrupt_weights(updater, version, *arguments):
        for layer in updater.policy.rotated_layers if version == 200 else ():
            updater.policy.get_parameter(updater.state.weights, f"{layer}.weight").mul_(weight_factor)
        return run_updates(updater, version, *arguments)

    monkeypatch.setattr(Updater, "run_updates", corrupt_weights)
    policy, run = train_policy(snapshot, batch, 600, validation)
    assert (run.updates, run.rollbacks) == (600, 1)
    assert run.best_update > 300
    assert compute_risk(policy, batch) == pytest.approx(expected, rel=0.1)


def test_a_long_run_adds_no_more_noise_to_the_weights_than_a_default_one():
    default, long = (np.square(optimizer.anneal_rates(0.015, count)).sum() for count in (3000, 20_000))
    assert long == pytest.approx(default, rel=0.01)
    assert optimizer.anneal_rates(0.015, 3000).max() == pytest.approx(0.015, rel=0.01)
