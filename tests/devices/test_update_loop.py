"""The loop that devices run, against the compiled loop of the CPU."""

import numpy as np
import pytest
import torch

from cases import make_random_case, prepare_problem, train_snapshot
from hedgerow_worker.account import risk
from hedgerow_worker.errors import RequestError
from hedgerow_worker.kernels import cuda_graphs, selection
from hedgerow_worker.kernels.plain import PlainKernel
from hedgerow_worker.kernels.tracing import OperationObserver, list_tensors
from hedgerow_worker.learning import eigenbasis, optimizer, tensor_updater, training
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.policies.base import Action
from hedgerow_worker.learning.policies.volt import TimeMlp
from hedgerow_worker.learning.updater import UpdateInputs, sample_rows, sample_tensor_rows
from hedgerow_worker.learning.updater_factory import create_updater
from support import compute_relative_error, make_random_problem

STATE_FIELDS = ("weights", "first_moments", "second_moments")
MEASURES = [risk.SquaredLoss(), risk.SemiSquaredLoss(), risk.Mean()]
MEASURES += [risk.Cvar(alpha=alpha) for alpha in (0, 0.5, 0.95, 0.973, 0.9999)]
MEASURES += [risk.Entropic(risk_aversion=aversion) for aversion in (1e-9, 0.8, 500)]


def disable_fusion(monkeypatch):
    monkeypatch.setattr(
        selection, "select_kernel", lambda recurrence, *_, **__: PlainKernel(recurrence, "forced by the test")
    )


def make_updater(snapshot, batch, paths):
    bases = eigenbasis.create_bases(snapshot.policy.rollout.policy, rotated=True)
    return create_updater(UpdateInputs(snapshot.policy, snapshot.train_state, bases, batch, paths))


@pytest.fixture
def graphs(monkeypatch):
    """Like a CUDA graph, repeat the recorded operations on the same memory with the same host numbers."""
    replays = []

    def capture(function, _):
        calls = []
        with OperationObserver(lambda *call: calls.append(call)):
            function()
        is_ahead = [True]  # Unlike a real capture, that has already made an update.

        @torch.no_grad()
        def replay():
            replays.append(len(calls))
            for operation, arguments, options, result in [] if is_ahead and is_ahead.pop() else calls:
                for old, new in zip(list_tensors(result), list_tensors(operation(*arguments, **options)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)

        return replay

    monkeypatch.setattr(cuda_graphs, "is_supported", lambda _: True)
    monkeypatch.setattr(cuda_graphs, "capture_graph", capture)
    return replays


@pytest.mark.parametrize("measure", MEASURES, ids=repr)
def test_tensor_risks_and_gradients_match_the_compiled_ones(measure):
    losses = np.random.default_rng(0).integers(-9, 9, 100) / 3  # With many ties.
    expected_risk, expected_gradient = measure.compute_risk_and_gradient(losses)
    indices, values = measure.compute_tensor_gradient(torch.tensor(losses), 3.0)
    gradient = np.zeros(100)
    gradient[slice(None) if indices is None else indices.numpy()] = values.numpy()
    np.testing.assert_allclose(gradient, 3 * expected_gradient, rtol=1e-11, atol=1e-15)
    samples = torch.tensor(np.stack([losses, np.r_[losses[1:], -np.inf], np.r_[np.nan, losses[1:]]]))
    np.testing.assert_allclose(measure.compute_tensor_risks(samples), [expected_risk, np.nan, np.nan], rtol=1e-12)


@pytest.mark.parametrize(("pool", "count"), [(40, 8), (1003, 64), (600_000, 1024), (7, 6)])
def test_tensor_minibatches_match_the_compiled_ones(pool, count):
    versions, rows = [0, 1, 17, 10**6, 2**53], np.empty(count, np.int64)
    for version, actual in zip(versions, sample_tensor_rows(-123, torch.tensor(versions), pool, count), strict=True):
        sample_rows(-123, version, pool, rows)
        assert actual.tolist() == rows.tolist()


@pytest.mark.parametrize(("seed", "updates"), [(0, 30), (1, 20), (2, 10), (7, 10), (4, 10)])
def test_a_run_of_minibatch_updates(seed, updates, monkeypatch):
    if seed == 4:
        monkeypatch.setattr(Config, "training_measure", risk.Mean())
    fused = train_snapshot(*prepare_problem(*make_random_case(seed, "f64")), updates, 50)[1]
    disable_fusion(monkeypatch)
    plain = train_snapshot(*prepare_problem(*make_random_case(seed, "f64")), updates, 50)[1]
    for part in STATE_FIELDS:
        assert (
            compute_relative_error(getattr(fused.train_state, part).numpy(), getattr(plain.train_state, part).numpy())
            < 1e-9
        )
    curves = [[point.training_loss for point in run.curve[1:]] for run in (fused, plain)]
    assert compute_relative_error(*curves) < 1e-9


def test_clipped_updates_in_a_rotated_basis(monkeypatch):
    fields, arrays = make_random_problem(0, paths=200, dates=2, hidden_width=5)

    def compute_outputs():
        snapshot, batch = prepare_problem(fields | {"policy_engine": "auto"}, arrays)
        loop = make_updater(snapshot, batch, 8)
        for index, sides in enumerate(loop.bases.sides):
            for side, size in zip(sides, loop.bases.layers[index, 1:], strict=True):
                rotation = np.linalg.qr(np.random.default_rng(index).standard_normal((size, size)))[0]
                side[1:, : size * size] = rotation.ravel(), rotation.T.ravel()
        loop.run_updates(0, 0, np.full(4, 0.01))
        batch.arrays["payoffs"].mul_(20)  # So that the next gradients are far larger than the earlier ones.
        metrics = loop.run_updates(4, 4, np.full(6, 0.01))
        return metrics.gradient_norms, loop.bases.sides[:, :, 0], *(getattr(loop.state, part) for part in STATE_FIELDS)

    fused = compute_outputs()
    disable_fusion(monkeypatch)
    for actual, expected in zip(compute_outputs(), fused, strict=True):
        assert compute_relative_error(actual, np.asarray(expected)) < 1e-9
    monkeypatch.setattr(optimizer, "CLIP_MULTIPLE", 1e9)
    assert compute_relative_error(compute_outputs()[-1], fused[-1].numpy()) > 0.01, "nothing was clipped"


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_replayed_updates_equal_eager_updates(seed, graphs, monkeypatch):
    disable_fusion(monkeypatch)
    monkeypatch.setattr(tensor_updater, "_CHUNK_UPDATES", 2)
    loops = [make_updater(*prepare_problem(*make_random_case(seed, "f32")), 20) for _ in range(2)]
    rates = np.linspace(0.01, 0.02, 6)
    replayed = np.r_[loops[0].run_updates(4, 0, rates[:1]).losses, loops[0].run_updates(5, 1, rates[1:]).losses]
    monkeypatch.setattr(cuda_graphs, "is_supported", lambda _: False)
    assert replayed.tolist() == loops[1].run_updates(4, 0, rates).losses.tolist()
    assert len(graphs) == 5
    for part in STATE_FIELDS:
        assert torch.equal(*(getattr(loop.state, part) for loop in loops))


@pytest.mark.parametrize("seed", [0, 2])
def test_training_equals_single_updates_bit_for_bit(seed, graphs, monkeypatch):
    disable_fusion(monkeypatch)
    snapshot, batch = prepare_problem(*make_random_case(seed, "f32"))
    policy, state = snapshot.policy, snapshot.train_state
    for version in range(5, 9):
        policy, state, _ = training.apply_update(policy, state, version, batch)
    assert not graphs
    run = train_snapshot(snapshot, batch, 4, batch.paths)[1]
    assert len(graphs) == 3
    assert all(torch.equal(getattr(run.train_state, part), getattr(state, part)) for part in STATE_FIELDS)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: x * torch.rand_like(x), "generator"),
        (lambda x: x if x.sum() > 0 else -x, "waits"),
        (lambda x: x + x[x > 0].sum(), "waits"),
        (lambda x: x * torch.tensor([1.0, 2.0]), "between the host and the device"),
    ],
)
def test_a_step_that_cannot_be_replayed_runs_eagerly_and_reports_the_reason(change, reason, graphs, monkeypatch):
    disable_fusion(monkeypatch)
    decide = TimeMlp.compute_action
    monkeypatch.setattr(TimeMlp, "compute_action", lambda *arguments: Action(change(decide(*arguments).target)))
    policy, run = train_snapshot(*prepare_problem(*make_random_problem(0, dates=2)), 3, 10)
    assert run.updates == 3
    assert not graphs
    assert reason in policy.rollout.get_fallback_reason().partition("without a CUDA graph")[2]


def test_a_failed_capture_changes_no_result(graphs, monkeypatch):
    disable_fusion(monkeypatch)
    expected = train_snapshot(*prepare_problem(*make_random_problem(0, dates=2)), 3, 10)[1]

    def capture(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(cuda_graphs, "capture_graph", capture)
    policy, run = train_snapshot(*prepare_problem(*make_random_problem(0, dates=2)), 3, 10)
    assert torch.equal(run.train_state.weights, expected.train_state.weights)
    assert "capture failed" in policy.rollout.get_fallback_reason()


@pytest.mark.parametrize(("payoff", "field"), [(np.inf, "objective"), (-np.inf, "objective"), (1e30, "gradient")])
def test_the_first_non_finite_update_is_reported_and_freezes_the_state(payoff, field, monkeypatch):
    disable_fusion(monkeypatch)
    fields, arrays = make_random_problem(0, paths=40, dates=2)
    fields |= {"precision": "f32", "objective": {"kind": "semi_squared_loss"}}
    failing, healthy = (make_updater(*prepare_problem(fields, arrays), 8) for _ in range(2))
    failing.operands.sources["payoffs"][sample_tensor_rows(failing.key, torch.tensor([2]), 40, 8)[0, 0]] = payoff
    with pytest.raises(RequestError, match=f"{field}: is not finite in the update from version 2"):
        failing.run_updates(0, 0, np.full(5, 0.01))
    healthy.run_updates(0, 0, np.full(2, 0.01))
    assert all(torch.equal(getattr(failing.state, part), getattr(healthy.state, part)) for part in STATE_FIELDS)
