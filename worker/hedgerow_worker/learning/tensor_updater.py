"""The training loop in tensor operations: for CUDA, for Metal, and for the unfused kernel on the CPU.

The host uploads a run's schedule before it and downloads its metrics after it, and never synchronises in between. An
update indexes its inputs by a counter on the device, so all updates make the same launches and a CUDA graph can replay
them.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hedgerow_worker.kernels import cuda_graphs, noise
from hedgerow_worker.kernels.gpu.kernel import GpuKernel
from hedgerow_worker.kernels.plain import PlainKernel
from hedgerow_worker.kernels.recurrence import LOSS, Operands
from hedgerow_worker.learning import devices, optimizer
from hedgerow_worker.learning.eigenbasis import TensorBases
from hedgerow_worker.learning.optimizer import Doubles
from hedgerow_worker.learning.updater import UpdateInputs, Updater, sample_tensor_rows

# Minibatches are chosen, and risks reported, for a chunk of updates at once.
_CHUNK_UPDATES, _CHUNK_PATHS = 128, 1 << 21
_log = logging.getLogger(__name__)


class TensorUpdater(Updater):
    """The update loop for a GPU kernel or an unfused kernel."""

    def __init__(self, kernel: PlainKernel | GpuKernel, inputs: UpdateInputs) -> None:
        super().__init__(inputs)
        self.kernel, weights, paths = kernel, self.state.weights, len(self.rows)
        self.device, self._bases = weights.device, TensorBases(self.bases, weights.device)
        self._sum_dtype = torch.float64 if devices.has_float64(self.device) else torch.float32
        lengths = torch.from_numpy(self._segments[:, 1] - self._segments[:, 0]).long()
        self._segment_of = torch.repeat_interleave(lengths).to(self.device) if len(lengths) > 1 else None

        chunk = min(_CHUNK_UPDATES, max(1, _CHUNK_PATHS // paths))
        self._index = weights.new_zeros(1, dtype=torch.int64)
        self._versions = weights.new_empty(chunk, dtype=torch.int64)
        self._rows = torch.arange(paths, device=self.device).repeat(chunk if self.is_sampled else 1, 1)
        self._schedule, self._losses = weights.new_empty(chunk, 4, len(lengths)), weights.new_empty(chunk, paths)
        self._norms, self._breaches = weights.new_zeros(2, chunk, dtype=self._sum_dtype)
        self._is_finite = weights.new_empty((), dtype=torch.bool)
        self._eager_updates = 0
        self._replay: Callable[[], None] | None = None

    def _run(self, version: int, segments: Doubles, rates: Doubles, metrics: Doubles) -> int:
        schedule = torch.from_numpy(self._build_schedule(segments, rates)).to(self.config.dtype).to(self.device)
        self._bases.upload()
        chunks = self._enqueue(version, schedule)
        self._bases.download()
        losses, norms, breaches = (torch.cat(parts).cpu().double() for parts in zip(*chunks, strict=True))
        risks = losses if losses.dim() == 1 else self.config.training_measure.compute_tensor_risks(losses)
        metrics[:] = torch.stack([risks, norms, breaches / len(self.rows)]).numpy()
        is_finite = np.isfinite(metrics[0]) & (metrics[1] < math.sqrt(self.max_float))
        return len(rates) if is_finite.all() else int(is_finite.argmin())

    def _build_schedule(self, segments: Doubles, rates: Doubles) -> Doubles:
        """Return [updates, 4, segments]: Adam's rate and epsilon, the minimum weight and the clipping limit."""
        adam = self.config.policy.adam
        uncorrected = adam.epsilon_convention == "tensorflow_uncorrected"

        def build_row(rate: float, steps: float, minimum: float) -> list[float]:
            scales = optimizer.correct_bias(rate, adam.epsilon, adam.beta1, adam.beta2, steps + 1, uncorrected)
            return [*scales, minimum, optimizer.compute_clip_limit(adam.beta2, steps)]

        parts, indexed_rates = segments[:, 2:].tolist(), enumerate(rates.tolist())
        table = [[build_row(rate, steps + index, minimum) for steps, minimum in parts] for index, rate in indexed_rates]
        return np.array(table).transpose(0, 2, 1).copy()

    def _enqueue(self, version: int, schedule: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return each chunk's risks, gradient norms and breach counts. Without float64, losses replace the risks."""
        chunks, measure = [], self.config.training_measure
        self._is_finite.fill_(True)
        for part in schedule.split(len(self._schedule)):
            count = len(part)
            versions = torch.arange(count, device=self.device) + noise.to_i64(version)
            self._schedule[:count], self._versions[:count] = part, versions
            if self.is_sampled:
                self._rows[:count] = sample_tensor_rows(self.key, versions, self.operands.paths, len(self.rows))
            self._index.zero_()
            for index in range(count):
                self._launch_update(version + index)
            version, losses = version + count, self._losses[:count].to(self._sum_dtype, copy=True)
            risks = measure.compute_tensor_risks(losses) if self._sum_dtype is torch.float64 else losses
            chunks.append((risks, self._norms[:count].clone(), self._breaches[:count].clone()))
        return chunks

    def _launch_update(self, version: int) -> None:
        """Launch one update. The first is eager: it initialises the libraries, and a single update needs no capture."""
        if self._replay is None and self._eager_updates == 1 and cuda_graphs.is_supported(self.device):
            with self.policy.enter_update(version), cuda_graphs.block_captures(self.device):
                self._replay = self._capture_update()
        if self._replay:
            self._replay()
            return
        with self.policy.enter_update(version), cuda_graphs.block_captures(self.device):
            self._run_update()
        self._eager_updates += 1

    def _capture_update(self) -> Callable[[], None] | None:
        scratch = replace(self.operands, weights=self.state.weights.clone())
        is_plain = isinstance(self.kernel, PlainKernel)
        reason = cuda_graphs.find_capture_blocker(lambda: self._compute_gradient(scratch)) if is_plain else None
        if not reason:
            try:
                return cuda_graphs.capture_graph(self._run_update, self.device)
            except Exception as error:  # The same update has just run, so only the capture can have failed.
                _log.warning("Updates will be launched one by one, since a CUDA graph failed: %s", error)
                reason = "its capture failed"
        if isinstance(self.kernel, PlainKernel) and reason not in self.kernel.reason:
            self.kernel.reason += f"; it runs without a CUDA graph, because {reason}"
        return None

    def _select_current(self, table: Tensor) -> Tensor:
        return table.index_select(0, self._index)[0]

    def _compute_gradient(self, operands: Operands) -> tuple[dict[str, Tensor], Tensor]:
        if self.kernel.recurrence.noise:
            salt = self._select_current(self._versions) * noise.to_i64(noise.GAMMA)
            operands = replace(operands, keys=operands.keys ^ salt)
        rows = self._select_current(self._rows) if self.is_sampled else self._rows[0]
        compute_seeds = partial(self.config.training_measure.compute_tensor_gradient, scale=self.gradient_scale)
        return self.kernel.compute_sparse_gradient(operands, rows, compute_seeds)

    def _run_update(self) -> None:
        results, gradient = self._compute_gradient(self.operands)
        losses = results[LOSS][:, 0]
        # Adding zero times their sum makes the norm NaN if a loss is not finite.
        norm = torch.linalg.vector_norm(gradient, dtype=self._sum_dtype) + 0 * losses.sum(dtype=self._sum_dtype)
        self._is_finite &= norm < math.sqrt(self.max_float)
        self._losses.index_copy_(0, self._index, losses[None])
        self._norms.index_copy_(0, self._index, norm[None])
        if "breached" in results:
            self._breaches.index_copy_(0, self._index, results["breached"].sum(0, dtype=self._sum_dtype))
        self._apply_adam(gradient, norm, self._select_current(self._schedule))
        self._index += 1

    def _apply_adam(self, gradient: Tensor, norm: Tensor, schedule: Tensor) -> None:
        """From the first non-finite update on, weights and moments are unchanged and the bases stay finite."""
        adam, state = self.config.policy.adam, self.state
        tensors = state.weights, state.first_moments, state.second_moments
        if self.policy.is_annealed:
            factor = schedule[3, 0] * state.second_moments.sum(dtype=self._sum_dtype).sqrt() / norm
            gradient = torch.where(self._is_finite, gradient * torch.where(factor > 0, factor.clamp_max(1), 1), 0)
        self._bases.rotate_gradient(gradient)
        per_weight = schedule[:3] if self._segment_of is None else schedule[:3].index_select(1, self._segment_of)
        rate, epsilon, minima = per_weight
        settings = rate, epsilon, 1 - adam.beta1, 1 - adam.beta2, self.tiny, 0.5
        changes, *moments = optimizer.apply_adam(gradient, state.first_moments, state.second_moments, settings)
        self._bases.rotate_back(changes)
        for old, new in zip(tensors, [torch.maximum(state.weights + changes, minima), *moments], strict=True):
            torch.where(self._is_finite, new, old, out=old)
