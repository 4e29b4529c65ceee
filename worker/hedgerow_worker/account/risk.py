"""Risk measures of a sample of losses, where positive is bad, and their gradients with respect to the losses.

The CPU training loop and reports call the compiled code; the tensor methods run on any device without synchronising.
Both use `differentiate_score` and `_compute_tail_weight`. They differ in how they select the tail and in their
reductions, which for entropic risk (a log-mean-exp) are the whole measure.
"""

import math
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from hedgerow_worker.compiled import compilable, compiled
from hedgerow_worker.spec import Fraction, Positive, Spec

Floats = NDArray[np.float64]

_SQUARED, _SEMI_SQUARED, _MEAN, _CVAR, _ENTROPIC = range(5)


class _Measure(Spec, frozen=True):
    code: ClassVar[int]
    degree: ClassVar[int]
    """Scaling a book by c scales its risk by about c ** degree. Measures of degree one shift with cash."""

    @property
    def parameter(self) -> float:
        """The measure's one parameter: `target_profit`, `alpha` or `risk_aversion`."""
        return 0.0

    def compute_risk_and_gradient(self, losses: Floats) -> tuple[float, Floats]:
        """Return the risk of `losses` [paths] and its gradient [paths]. The risk is NaN if a loss is not finite."""
        losses, gradient = np.require(losses, np.float64, ["C", "W"]), np.empty(len(losses))
        return compute_risk_and_gradient(self.code, self.parameter, losses, gradient), gradient

    def compute_influence(self, losses: Floats) -> tuple[float, Floats]:
        """Return the risk and its influence function [paths], whose variance over the path count is the estimate's."""
        risk, gradient = self.compute_risk_and_gradient(losses)
        contributions = self._compute_contributions(losses, gradient)
        contributions *= len(losses)
        return risk, contributions

    def compute_tensor_gradient(self, losses: Tensor, scale: float) -> tuple[Tensor | None, Tensor]:
        """Return the indices of the losses that have a gradient, or None for all, and `scale` times that gradient."""
        return None, differentiate_score(self.code, self.parameter, losses) * (scale / len(losses))

    def compute_tensor_risks(self, samples: Tensor) -> Tensor:
        """Return the risk [rows] of each row of `samples` [rows, paths], or NaN if one of its losses is not finite."""
        return torch.where(samples.isfinite().all(1), self._compute_row_risks(samples), math.nan)

    def _compute_row_risks(self, samples: Tensor) -> Tensor:
        derivatives = differentiate_score(self.code, self.parameter, samples)
        return torch.mean(derivatives * (samples + self.parameter), 1) / self.degree

    def _compute_contributions(self, losses: Floats, gradient: Floats) -> Floats:
        return gradient * (losses + self.parameter) / 2


class _QuadraticMeasure(_Measure, frozen=True):
    target_profit: float | None = None

    @property
    def parameter(self) -> float:
        return self.target_profit or 0.0


class SquaredLoss(_QuadraticMeasure, frozen=True):
    """The mean of (loss + `target_profit`) squared."""

    kind: Literal["squared_loss"] = "squared_loss"
    code, degree = _SQUARED, 2


class SemiSquaredLoss(_QuadraticMeasure, frozen=True):
    """The mean of max(loss + `target_profit`, 0) squared."""

    kind: Literal["semi_squared_loss"] = "semi_squared_loss"
    code, degree = _SEMI_SQUARED, 2


class Cvar(_Measure, frozen=True):
    """The mean of the worst 1 - alpha of the losses. Losses 1 to 100 at alpha = 0.95 give 98.

    The loss at the boundary gets a fractional weight, ties go to the lower path, and a tail of less than one path
    is the worst loss.
    """

    kind: Literal["cvar"] = "cvar"
    alpha: Fraction
    code, degree = _CVAR, 1

    @property
    def parameter(self) -> float:
        return self.alpha

    def compute_tensor_gradient(self, losses: Tensor, scale: float) -> tuple[Tensor | None, Tensor]:
        weights = self._build_tail_weights(losses, scale)
        return losses.argsort(descending=True, stable=True)[: len(weights)], weights

    def _compute_row_risks(self, samples: Tensor) -> Tensor:
        weights = self._build_tail_weights(samples, 1.0)
        return (samples.topk(len(weights)).values * weights).sum(1)

    def _build_tail_weights(self, losses: Tensor, scale: float) -> Tensor:
        """Return `scale` times the weights of the tail's losses, from the largest loss down."""
        mass = (1 - self.alpha) * losses.shape[-1]
        weights = losses.new_full((math.ceil(mass),), scale * _compute_tail_weight(mass, 0) / mass)
        weights[-1:].fill_(scale * _compute_tail_weight(mass, len(weights) - 1) / mass)
        return weights

    def _compute_contributions(self, losses: Floats, gradient: Floats) -> Floats:
        contributions: Floats = losses - losses.min(where=gradient > 0, initial=math.inf)
        contributions *= gradient
        return contributions


class Entropic(_Measure, frozen=True):
    """ln(mean exp(risk_aversion * loss)) / risk_aversion, which tends to the mean as the aversion falls."""

    kind: Literal["entropic"] = "entropic"
    risk_aversion: Positive
    code, degree = _ENTROPIC, 1

    @property
    def parameter(self) -> float:
        return self.risk_aversion

    def compute_tensor_gradient(self, losses: Tensor, scale: float) -> tuple[Tensor | None, Tensor]:
        return None, ((losses - losses.max()) * self.risk_aversion).softmax(0) * scale

    def _compute_row_risks(self, samples: Tensor) -> Tensor:
        max_loss, aversion = samples.amax(1), self.risk_aversion
        return max_loss + ((samples - max_loss[:, None]) * aversion).expm1().mean(1).log1p() / aversion

    def _compute_contributions(self, losses: Floats, gradient: Floats) -> Floats:
        return (gradient - 1 / len(losses)) / self.risk_aversion


class Mean(_Measure, frozen=True):
    """The mean, for training on a per-path score. A caller cannot configure it as an objective."""

    code, degree = _MEAN, 1


Objective = Annotated[SquaredLoss | SemiSquaredLoss | Cvar | Entropic, Field(discriminator="kind")]


@compilable
def is_separable(code: int) -> bool:
    """Return whether each path's gradient depends only on that path's loss."""
    return code <= _MEAN


@compilable
def differentiate_score(code: int, parameter: float, loss: Any) -> Any:
    """Return the derivative of a separable measure's per-path score at `loss`, which is a float or a tensor.

    The score is homogeneous in `loss + parameter`, so it equals that sum times this derivative, over `degree`.
    """
    if code == _MEAN:
        return loss**0
    error = loss + parameter
    return error + (error if code == _SQUARED else abs(error))


@compilable
def _compute_tail_weight(mass: float, rank: int) -> float:
    """Return the CVaR weight in [0, 1] of the loss at `rank`, counted from the largest, in a tail of `mass` paths."""
    return min(max(mass - rank, 0.0), 1.0)


@compiled
def compute_risk_and_gradient(code: int, parameter: float, losses: Floats, gradient: Floats) -> float:
    """Return the risk under the measure `code`, or NaN if a loss is not finite, and fill in `gradient`."""
    for loss in losses:
        if not math.isfinite(loss):
            return math.nan
    if code == _CVAR:
        return _compute_cvar(parameter, losses, gradient)
    if code == _ENTROPIC:
        return _compute_entropic_risk(parameter, losses, gradient)
    risk = 0.0
    for path in range(len(losses)):
        gradient[path] = differentiate_score(code, parameter, losses[path]) / len(losses)
        risk += gradient[path] * (losses[path] + parameter)
    return risk if code == _MEAN else risk / 2


@compilable
def _compute_cvar(alpha: float, losses: Floats, gradient: Floats) -> float:
    paths = len(losses)
    mass = (1 - alpha) * paths
    for path in range(paths):
        gradient[path] = losses[path]
    boundary = _select_by_rank(gradient, paths - 1 - min(int(mass), paths - 1))
    rank, risk = 0, 0.0
    for loss in losses:
        rank += loss > boundary
    for path in range(paths):
        weight = 1.0 if losses[path] > boundary else 0.0
        if losses[path] == boundary:
            weight, rank = _compute_tail_weight(mass, rank), rank + 1
        gradient[path] = weight / mass
        risk += weight * losses[path]
    return risk / mass


@compilable
def _select_by_rank(values: Floats, rank: int) -> float:
    """Return the value at `rank` in ascending order, by Hoare's quickselect in place. NumPy's would allocate."""
    low, high = 0, len(values) - 1
    while low < high:
        pivot, left, right = values[rank], low, high
        while left <= right:
            while values[left] < pivot:
                left += 1
            while values[right] > pivot:
                right -= 1
            if left <= right:
                values[left], values[right] = values[right], values[left]
                left, right = left + 1, right - 1
        if right < rank:
            low = left
        if rank < left:
            high = right
    return float(values[rank])


@compilable
def _compute_entropic_risk(aversion: float, losses: Floats, gradient: Floats) -> float:
    paths, min_loss, max_loss, mean = len(losses), math.inf, -math.inf, 0.0
    for loss in losses:
        min_loss, max_loss, mean = min(min_loss, loss), max(max_loss, loss), mean + loss / paths
    # Shifting by the worst loss prevents overflow; a narrow spread would lose its digits in exp and log instead.
    is_narrow = aversion * (max_loss - min_loss) <= 0.125
    shift, total = mean if is_narrow else max_loss, 0.0
    for path in range(paths):
        exponent = aversion * (losses[path] - shift)
        gradient[path] = math.expm1(exponent) if is_narrow else math.exp(exponent)
        total += gradient[path]
    for path in range(paths):
        gradient[path] = (gradient[path] + is_narrow) / (total + is_narrow * paths)
    return shift + (math.log1p(total / paths) if is_narrow else math.log(total / paths)) / aversion
