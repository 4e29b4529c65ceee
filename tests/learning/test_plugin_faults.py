"""Typical plug-in modules either work or are rejected when the model is created."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from hedgerow_worker.errors import RequestError
from hedgerow_worker.learning import evaluation, training
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.policies import plugin
from hedgerow_worker.store import batches
from hedgerow_worker.store.registry import Registry
from hedgerow_worker.store.snapshot import Snapshot
from support import make_random_problem


class Custom(nn.Module):
    def __init__(self, sizes, middle, buffer):
        super().__init__()
        self.entry, self.inner, self.exit = nn.Linear(sizes.inputs, 6), nn.Linear(6, 6), nn.Linear(6, sizes.instruments)
        self.middle = middle
        self.register_buffer("kept", buffer)

    def forward(self, row):
        return self.exit(self.middle(self, self.entry(row)))


@pytest.fixture
def create_model(monkeypatch):
    def create_with(middle, buffer):
        entry = SimpleNamespace(load=lambda: lambda sizes: Custom(sizes, middle, buffer))
        monkeypatch.setattr(plugin, "find_entry_points", lambda: {"custom": entry})
        fields, arrays = make_random_problem(0)
        config = Config.from_fields(fields | {"policy_engine": "custom"})
        return Registry(None).create(None, lambda: Snapshot.from_config(config)).snapshot, batches.build_batch(
            config, 37, arrays
        )[0]

    return create_with


@pytest.mark.parametrize(
    ("middle", "buffer"),
    [
        (lambda m, h: h.masked_fill(m.kept, 0), torch.arange(6) > 3),
        (lambda m, h: h[:, m.kept], torch.arange(6).flip(0)),
        (lambda m, h: h**m.kept, torch.tensor(2.0)),
        (lambda m, h: h - m.kept.mul_(0.9).add_(0.1 * h.detach().mean(0)), torch.zeros(6)),
        (lambda m, h: h + m.kept.add_(0.01), torch.zeros(6)),
    ],
)
def test_it_trains_and_evaluation_changes_nothing(create_model, middle, buffer):
    snapshot, batch = create_model(middle, buffer)
    policy, state, metrics = training.apply_update(snapshot.policy, snapshot.train_state, 0, batch)
    before = state.weights.clone()
    np.testing.assert_array_equal(*(evaluation.evaluate_policy(policy, batch)["loss"] for _ in range(2)))
    assert torch.equal(before, state.weights)
    assert metrics.gradient_norms[0] > 0


def reassign_buffer(module, hidden):
    module.kept = 0.9 * module.kept + hidden.detach().mean(0)
    return hidden


@pytest.mark.parametrize(
    ("middle", "buffer", "cause"),
    [
        (reassign_buffer, torch.zeros(6), "assigns to its buffer kept"),
        (lambda m, h: h, torch.tensor(torch.inf), "kept must be finite"),
        (lambda m, h: h.cumsum(1) @ torch.eye(6), torch.zeros(1), "dtype"),
        (lambda m, h: (h := h.tanh()).add_(m.inner(h)), torch.zeros(1), "inplace operation"),
        (lambda m, h: h[:, :3], torch.zeros(1), "shapes cannot be multiplied"),
    ],
)
def test_it_is_rejected_with_the_cause(create_model, middle, buffer, cause):
    with pytest.raises(RequestError, match=f"policy_engine: 'custom' failed: .*{cause}"):
        create_model(middle, buffer)
