"""Tests that need a real CUDA or Metal device."""

import numpy as np
import pytest
import torch

import hedgerow
from cases import make_random_case, prepare_problem, train_snapshot
from hedgerow_worker.kernels import cuda_graphs
from hedgerow_worker.learning.tensor_updater import TensorUpdater
from support import attach_batch, compute_relative_error, flatten_parameters, make_random_problem

CUDA = {"cuda": {"index": 0}}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
needs_metal = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no Metal device")
on_each_device = pytest.mark.parametrize(
    "target", [pytest.param(CUDA, marks=needs_cuda, id="cuda"), pytest.param("metal", marks=needs_metal)]
)
FUSED_AND_PLAIN_WIDTHS = [17, 160]


@on_each_device
@pytest.mark.parametrize("seed", range(12))
def test_each_engine_and_objective_agrees_with_the_cpu(client, target, seed):
    fields, arrays = make_random_case(seed, "f32")
    configs = fields | {"target": "cpu"}, fields | {"target": target}
    on_cpu, on_device = (attach_batch(client.create_model(config), arrays) for config in configs)
    for model in (on_cpu, on_device):
        model.train("train", updates=4, batch_paths=50)
    assert on_device.status()["fused"] == (target == CUDA), on_device.status()["plain_reason"]
    assert compute_relative_error(on_device.evaluate("train").pnl, on_cpu.evaluate("train").pnl) < 1e-3


@on_each_device
def test_a_checkpoint_moves_to_the_cpu_and_back(client, target):
    fields, arrays = make_random_case(1, "f32")
    model = attach_batch(client.create_model(fields | {"target": target}), arrays)
    model.train("train", updates=30)
    expected, state = model.evaluate("train").pnl, model.checkpoint()
    for device in ("cpu", target):
        restored = client.restore(state | {"config": state["config"] | {"target": device}})
        state = restored.checkpoint()
        assert np.array_equal(flatten_parameters(state), flatten_parameters(model.checkpoint()))
        assert compute_relative_error(restored.assess(**arrays).pnl, expected) < 1e-4


@on_each_device
@pytest.mark.parametrize("width", FUSED_AND_PLAIN_WIDTHS)
def test_training_equals_single_updates_bit_for_bit(client, target, width):
    fields, arrays = make_random_problem(0, paths=9000, hidden_width=width)
    fields |= {"precision": "f32", "target": target}
    batched, stepwise = (attach_batch(client.create_model(fields), arrays) for _ in range(2))
    batched.train("train", updates=6)
    for _ in range(6):
        stepwise.update("train")
    assert np.array_equal(flatten_parameters(batched.checkpoint()), flatten_parameters(stepwise.checkpoint()))


@on_each_device
def test_a_plug_in_with_batch_norm_and_dropout_trains_deterministically(client, target):
    fields, arrays = make_random_problem(0, paths=200)
    fields |= {"precision": "f32", "target": target, "policy_engine": "normalised"}
    models = [attach_batch(client.create_model(fields), arrays) for _ in range(2)]
    for model in models:
        model.train("train", updates=5)
    assert np.array_equal(*(flatten_parameters(model.checkpoint()) for model in models))
    assert target != CUDA or "generator" in models[0].status()["plain_reason"]


@needs_cuda
def test_cuda_replays_updates_without_synchronizing(monkeypatch):
    capture, enqueue, captured = cuda_graphs.capture_graph, TensorUpdater._enqueue, []

    def record_capture(*arguments):
        captured.append(capture(*arguments))
        return captured[-1]

    def enqueue_without_sync(updater, *arguments):
        torch.cuda.set_sync_debug_mode("error" if updater._replay else "default")
        try:
            return enqueue(updater, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(cuda_graphs, "capture_graph", record_capture)
    monkeypatch.setattr(TensorUpdater, "_enqueue", enqueue_without_sync)
    for width in FUSED_AND_PLAIN_WIDTHS:
        fields, arrays = make_random_problem(0, paths=500, hidden_width=width)
        fields |= {"policy_engine": "auto", "objective": {"kind": "cvar", "alpha": 0.8}}
        configs = fields | {"target": "cpu"}, fields | {"target": CUDA}
        on_cpu, on_device = (train_snapshot(*prepare_problem(config, arrays), 20, 100)[1] for config in configs)
        assert compute_relative_error(on_device.train_state.weights.cpu(), on_cpu.train_state.weights.numpy()) < 1e-7
    assert len(captured) == len(FUSED_AND_PLAIN_WIDTHS)


def test_an_unavailable_device_is_rejected(client):
    with pytest.raises(hedgerow.HedgerowError, match=r"config\.target: CUDA device 99 is absent"):
        client.create_model({"target": {"cuda": {"index": 99}}})
    with pytest.raises(hedgerow.HedgerowError, match=r"config\.precision: must be f32 on Metal"):
        client.create_model({"target": "metal"})
