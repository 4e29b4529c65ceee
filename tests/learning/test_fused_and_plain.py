"""Whole updates on the fused kernel against the plain path, on seeded random shapes."""

import numpy as np
import pytest
import torch

from cases import make_random_case, prepare_problem, train_snapshot
from hedgerow_worker import parallel
from hedgerow_worker.kernels import selection
from hedgerow_worker.kernels.plain import PlainKernel
from hedgerow_worker.learning import evaluation, training
from hedgerow_worker.learning.updater import sample_rows
from support import OBJECTIVES, compute_relative_error, make_random_problem

TOLERANCE = {"f64": 1e-11, "f32": 1e-4}


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("seed", range(8))
def test_profit_and_gradient(seed, precision, monkeypatch):
    def compute_outputs():
        snapshot, batch = prepare_problem(*make_random_case(seed, precision))
        snapshot.train_state.weights.add_(
            0.05 * torch.rand(len(snapshot.train_state.weights), generator=torch.Generator().manual_seed(0))
        )
        policy, state, metrics = training.apply_update(snapshot.policy, snapshot.train_state, 3, batch)
        ledger = evaluation.evaluate_policy(snapshot.policy, batch, record=True)
        return policy.rollout.get_fallback_reason(), [
            metrics.losses,
            metrics.gradient_norms,
            state.first_moments.numpy(),
            *ledger.values(),
        ]

    reason, fused = compute_outputs()
    assert reason is None
    monkeypatch.setattr(
        selection, "select_kernel", lambda recurrence, *_, **__: PlainKernel(recurrence, "forced by the test")
    )
    reason, plain = compute_outputs()
    assert reason == "forced by the test"
    for actual, expected in zip(fused, plain, strict=True):
        assert compute_relative_error(actual, expected) < TOLERANCE[precision]


@pytest.mark.parametrize("objective", [OBJECTIVES[0], OBJECTIVES[2]])
def test_training_is_bit_identical_for_any_thread_count(objective, monkeypatch):
    fields, arrays = make_random_problem(0, paths=3000, dates=12)
    runs = []
    for threads in (1, 2, 2):
        monkeypatch.setattr(parallel, "THREAD_COUNT", threads)
        snapshot, batch = prepare_problem(
            fields | {"policy_engine": "auto", "precision": "f32", "objective": objective}, arrays
        )
        runs.append(train_snapshot(snapshot, batch, 60, 1500)[1].train_state.weights)
    assert all(torch.equal(run, runs[0]) for run in runs)


def test_minibatches_use_each_path_once_per_epoch():
    rows, minibatches = np.empty(8, np.int64), []
    for version in range(10, 20):
        sample_rows(123, version, 40, rows)
        minibatches.append(rows.tolist())
    assert sorted(np.ravel(minibatches[:5])) == sorted(np.ravel(minibatches[5:])) == list(range(40))
    assert minibatches[:5] != minibatches[5:]


def test_adam_matches_pytorch():
    snapshot, batch = prepare_problem(*make_random_problem(1, adam={"epsilon": 0.01}))
    policy, state = snapshot.policy, snapshot.train_state
    weights = state.weights.clone().requires_grad_()
    adam = torch.optim.Adam([weights], eps=0.01)
    for version in range(4):
        previous_moments = state.first_moments
        policy, state, _ = training.apply_update(policy, state, version, batch)
        weights.grad = (state.first_moments - 0.9 * previous_moments) / 0.1
        adam.step()
    assert compute_relative_error(state.weights.numpy(), weights.detach().numpy()) < 1e-14


def test_the_tensorflow_convention_adds_epsilon_before_bias_correction():
    snapshot, batch = prepare_problem(
        *make_random_problem(1, adam={"epsilon": 0.01, "epsilon_convention": "tensorflow_uncorrected"})
    )
    _, state, _ = training.apply_update(snapshot.policy, snapshot.train_state, 0, batch)
    expected = -0.001 * 0.001**0.5 / 0.1 * state.first_moments / (state.second_moments**0.5 + 0.01)
    assert compute_relative_error((state.weights - snapshot.policy.weights).numpy(), expected.numpy()) < 1e-12
