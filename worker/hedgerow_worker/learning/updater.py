"""The base class of the update loops, and minibatch sampling."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hedgerow_worker.account.batch import Batch
from hedgerow_worker.compiled import compiled
from hedgerow_worker.errors import Reason, RequestError
from hedgerow_worker.kernels import noise
from hedgerow_worker.learning import optimizer
from hedgerow_worker.learning.eigenbasis import Bases
from hedgerow_worker.learning.optimizer import Doubles, TrainState
from hedgerow_worker.learning.rollout import ParameterizedPolicy


class UpdateInputs(NamedTuple):
    """What an updater works on. It modifies `state` and `bases` in place, and samples `batch_paths` from `batch`."""

    policy: ParameterizedPolicy
    state: TrainState
    bases: Bases
    batch: Batch
    batch_paths: int


@dataclass(frozen=True)
class UpdateMetrics:
    """For each update: the objective before it, the gradient norm and the fraction of paths that breach tracking."""

    losses: Doubles
    gradient_norms: Doubles
    breaches: Doubles


class NonFiniteUpdateError(RequestError):
    """An update's objective or gradient is not finite. `completed` has the metrics of the updates before it."""

    def __init__(self, field: str, version: int, completed: UpdateMetrics) -> None:
        super().__init__(field, f"is not finite in the update from version {version}", Reason.NOT_FINITE)
        self.completed = completed


@compiled
def sample_rows(key: int, version: int, pool_paths: int, rows: NDArray[np.int64]) -> None:
    """Fill `rows` with one path from each of len(rows) equal strata of the pool, so an epoch uses each path once."""
    count = len(rows)
    epoch = noise.draw_bits(np.uint64(key), np.uint64(version // ((pool_paths + count - 1) // count)))
    for index in range(count):
        first, last = index * pool_paths // count, (index + 1) * pool_paths // count
        offset = np.int64(noise.draw_bits(epoch, np.uint64(index)) >> np.uint64(33))
        rows[index] = first + (offset + version) % (last - first)


def sample_tensor_rows(key: int, versions: Tensor, pool_paths: int, count: int) -> Tensor:
    """Return the rows [versions, count] of `sample_rows` for each of `versions`, on their device."""
    edges = torch.arange(count + 1, device=versions.device) * pool_paths // count
    epochs = noise.draw_tensor_bits(key, versions[:, None] // ((pool_paths + count - 1) // count))
    offsets = noise.shift_right(noise.draw_tensor_bits(epochs, torch.arange(count, device=versions.device)), 33)
    return edges[:-1] + (offsets + versions[:, None]) % edges.diff()


class Updater(ABC):
    """Updates `state` in place. An update's random draws depend only on the seed and the version."""

    max_segment_size = 1 << 62

    def __init__(self, inputs: UpdateInputs) -> None:
        policy, self.state, self.bases, batch, batch_paths = inputs
        self.policy, self.config = policy.rollout.policy, policy.rollout.config
        self._segments = optimizer.list_segments(self.policy, self.state.steps, self.max_segment_size)
        self.operands = replace(policy.build_operands(batch), weights=self.state.weights)
        self.rows = np.arange(min(batch_paths, batch.paths), dtype=np.int64)
        self.is_sampled = batch_paths < batch.paths
        self.key = int(noise.make_stream_keys(self.config.seed, "minibatch", 1)) if self.is_sampled else 0
        self.gradient_scale = self.policy.get_loss_unit(self.state.weights) ** -self.config.objective.degree
        self.tiny = 16 * float(torch.finfo(self.config.dtype).tiny)
        self.max_float = float(torch.finfo(self.config.dtype).max)

    def run_updates(self, version: int, prior_updates: int, rates: Doubles) -> UpdateMetrics:
        """Run one update per rate from `version`. `prior_updates` have run since `state.steps` was counted."""
        segments = self._segments + np.array([0, 0, prior_updates, 0])
        metrics = np.zeros((3, len(rates)))
        count = self._run(version, segments, rates, metrics)
        completed = UpdateMetrics(metrics[0, :count], metrics[1, :count] / self.gradient_scale, metrics[2, :count])
        if count < len(rates):
            field = "gradient" if math.isfinite(metrics[0, count]) else "objective"
            raise NonFiniteUpdateError(field, version + count, completed)
        return completed

    @abstractmethod
    def _run(self, version: int, segments: Doubles, rates: Doubles, metrics: Doubles) -> int:
        """Fill in `metrics` [3, updates], and return the number of updates before the first non-finite one."""
