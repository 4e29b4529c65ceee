"""Adam, written once: compiled code applies it to single numbers, and the tensor loop to whole tensors."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hedgerow_worker.compiled import compilable
from hedgerow_worker.learning.policies.base import Policy

Doubles = NDArray[np.float64]

# A gradient is clipped to this multiple of its recent root-mean-square norm, which Adam already tracks.
CLIP_MULTIPLE = 2.0
_FULL_RATE_UPDATES = 3000


@dataclass(frozen=True)
class TrainState:
    """Flat weights and moments, and each tensor's count of Adam steps, shaped [blocks, parameters]."""

    weights: Tensor
    first_moments: Tensor
    second_moments: Tensor
    steps: NDArray[np.int64]

    @classmethod
    def from_policy(cls, policy: Policy, device: torch.device) -> TrainState:
        """Return the policy's initial weights on `device`, with zero moments and step counts."""
        weights = torch.from_numpy(policy.initialize_weights()).to(policy.config.dtype).to(device)
        steps = np.zeros((policy.blocks, len(policy.parameters)), np.int64)
        return cls(weights, torch.zeros_like(weights), torch.zeros_like(weights), steps)

    def copy(self) -> TrainState:
        """Clone the tensors. `steps` is shared, since it is never modified in place."""
        return TrainState(self.weights.clone(), self.first_moments.clone(), self.second_moments.clone(), self.steps)

    def add_steps(self, policy: Policy, updates: int) -> TrainState:
        """Return the state with `updates` added to the step counts of the trained parameters."""
        return replace(self, steps=self.steps + updates * get_trained_mask(policy))


def get_trained_mask(policy: Policy) -> NDArray[np.bool_]:
    """Return whether each parameter is trained."""
    return np.array([parameter.is_trained for parameter in policy.parameters.values()])


def list_segments(policy: Policy, steps: NDArray[np.int64], max_length: int) -> Doubles:
    """Return rows of (start, stop, step count, minimum): ranges of weights with equal Adam settings, usually one.

    Untrained parameters have no gradient and no moments, so they can join any range.
    """
    shapes = tuple((parameter.shape, parameter.minimum) for parameter in policy.parameters.values())
    lags = (steps - (max_steps := steps.max())) * get_trained_mask(policy)
    return _build_segments(shapes, lags.tobytes(), max_length) + np.array([0, 0, max_steps, 0])  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=256)
def _build_segments(shapes: tuple[tuple[tuple[int, ...], float], ...], steps: bytes, max_length: int) -> Doubles:
    counts = np.frombuffer(steps, np.int64)
    blocks = len(counts) // len(shapes)
    minima = np.tile([minimum for _, minimum in shapes], blocks)
    edges = np.cumsum([0, *[math.prod(shape) for shape, _ in shapes] * blocks])
    starts = np.flatnonzero(np.r_[True, (counts[1:] != counts[:-1]) | (minima[1:] != minima[:-1])])
    rows = [
        (start, min(start + max_length, edges[last]), counts[first], minima[first])
        for first, last in zip(starts, [*starts[1:], len(counts)], strict=True)
        for start in range(edges[first], edges[last], max_length)
    ]
    return np.array(rows, np.float64)


@compilable
def correct_bias(rate: float, epsilon: float, beta1: float, beta2: float, step: float, uncorrected: bool) -> Any:
    """Return the rate and epsilon that include the bias corrections of `step`, which counts from one."""
    root = math.sqrt(1 - beta2**step)
    return rate * root / (1 - beta1**step), epsilon if uncorrected else epsilon * root


@compilable
def compute_clip_limit(beta2: float, steps_before: float) -> float:
    """Return the maximum gradient norm, as a multiple of the root of the summed second moments; zero for no limit."""
    return CLIP_MULTIPLE / math.sqrt(1 - beta2**steps_before) if steps_before else 0.0


@compilable
def compute_clip_factor(squared_norm: float, moment_total: float, beta2: float, steps_before: float) -> float:
    """Return the factor in (0, 1] that scales a gradient down to the maximum norm."""
    limit, norm = compute_clip_limit(beta2, steps_before) * math.sqrt(moment_total), math.sqrt(squared_norm)
    return limit / norm if 0 < limit < norm else 1.0


@compilable
def apply_adam(gradient: Any, first: Any, second: Any, settings: Any) -> Any:
    """Return a weight's change and new moments. The moment rates are 1 - beta; `half` is 0.5 in their precision."""
    rate, epsilon, first_rate, second_rate, tiny, half = settings
    first = first + first_rate * (gradient - first)
    second = second + second_rate * (gradient * gradient - second)
    # The moments of a dead unit would otherwise decay into subnormal numbers, which are slow, and stay there.
    first, second = first * (abs(first) > tiny), second * (second > tiny)
    return -rate * first / (second**half + epsilon), first, second


def anneal_rates(peak: float, updates: int) -> Doubles:
    """Return the rates [updates]: a linear warm-up over the first twentieth, times a cosine that ends near zero.

    Gradient noise makes the weights a random walk whose variance is the sum of squared rates. Past
    `_FULL_RATE_UPDATES`, `peak` is lowered to hold that sum constant, since growing weights make training diverge.
    """
    index, peak = np.arange(updates), peak * min(1, math.sqrt(_FULL_RATE_UPDATES / updates))
    warm_up = np.minimum(1, (index + 1) / max(10, updates / 20))
    return np.asarray(peak * warm_up * (1 + np.cos(np.pi * index / updates)) / 2)
