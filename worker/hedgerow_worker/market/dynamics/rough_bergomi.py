"""Rough Bergomi dynamics, with a Markovian approximation of the fractional kernel."""

import functools
import math
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from hedgerow_worker.market.dynamics.base import Correlation, Grid, Shocks, Tensors, VarianceDriven, to_tensor

_FACTOR_COUNT = 12
_QUADRATURE_POINTS = 4


@dataclass(frozen=True)
class _FractionalKernel:
    """The fractional kernel on a grid, per unit normal. `variances[k]` is the process's variance after k steps.

    The latest step has `first_weight` on its driver and `residual` on an independent normal. Earlier steps have a sum
    of exponentials with per-step `decays` and `weights`.
    """

    first_weight: float
    residual: float
    decays: Tensor
    weights: Tensor
    variances: Tensor


@functools.lru_cache(maxsize=64)
def _fit_kernel(hurst: float, step: float, steps: int) -> _FractionalKernel:
    lags, power = np.arange(1, max(steps, 2 * _FACTOR_COUNT) + 3), hurst + 0.5
    averages = math.sqrt(2 * hurst) * step**hurst * (lags**power - (lags - 1) ** power) / power
    decays = np.exp(-np.geomspace(0.05 / len(lags), 3, _FACTOR_COUNT))
    basis = decays ** (lags[1:, None] - 2)
    weights = np.linalg.lstsq(basis / averages[1:, None], np.ones(len(basis)), rcond=1e-8)[0]
    step_variance = step ** (2 * hurst)
    variances = np.cumsum([0, step_variance, *(basis @ weights) ** 2])
    residual = math.sqrt(max(step_variance - averages[0] ** 2, 0))
    return _FractionalKernel(averages[0], residual, to_tensor(decays), to_tensor(weights), to_tensor(variances))


class RoughBergomi(VarianceDriven, frozen=True):
    """The rough Bergomi model (Bayer, Friz and Gatheral, 2016).

    V = variance * exp(eta Y - eta^2 Var(Y) / 2), where Y is the Riemann-Liouville process with index `hurst`, and eta
    is `volatility_of_variance`. The scheme is the hybrid scheme of Bennedsen, Lunde and Pakkanen (2017): the latest
    step's part of Y is exact, and earlier steps enter through a sum of exponentials fitted to the kernel, so the cost
    of a step is independent of the path's length. The kernel approximation and the left-point integrated variance bias
    option prices; the mean of V is exact, and so is the spot's martingale property.
    """

    kind: Literal["rough_bergomi"] = "rough_bergomi"
    variance: Annotated[float, Field(gt=0, le=9)]
    hurst: Annotated[float, Field(ge=0.01, le=0.5)]
    volatility_of_variance: Annotated[float, Field(ge=0, le=6)]
    correlation: Correlation

    normal_count, is_exact, has_hidden_factors = 3, False, True

    def compute_coefficients(self, grid: Grid) -> dict[str, Tensor]:
        kernel, eta = _fit_kernel(self.hurst, grid.step, grid.steps), self.volatility_of_variance
        return {
            "step": to_tensor(grid.step),
            "correlation": to_tensor(self.correlation),
            "independent_loading": to_tensor(self.independent_loading),
            "first_weight": to_tensor(eta * kernel.first_weight),
            "residual": to_tensor(eta * kernel.residual),
            "decays": kernel.decays,
            "weights": eta * kernel.weights,
            "level": self.variance * (-(eta**2) / 2 * kernel.variances[1 : grid.steps + 2, None]).exp(),
        }

    def build_initial_state(self, grid: Grid) -> dict[str, Tensor]:
        return super().build_initial_state(grid) | {"past": to_tensor([0] * _FACTOR_COUNT)}

    def advance_state(self, c: Tensors, shocks: Shocks, state: Tensors) -> dict[str, Tensor]:
        independent, driver, residual = shocks.normals
        integrated = state["variance"] * c["step"]
        spot_normal = c["correlation"] * driver + c["independent_loading"] * independent
        history = (state["past"] * c["weights"]).sum(1, keepdim=True)
        return {
            "log_return": state["log_return"] + (integrated.sqrt() * spot_normal - integrated / 2),
            "accrued": state["accrued"] + integrated,
            "variance": c["level"] * (history + c["first_weight"] * driver + c["residual"] * residual).exp(),
            "past": state["past"] * c["decays"] + driver,
        }

    @property
    def independent_loading(self) -> float:
        return math.sqrt(1 - self.correlation**2)

    def forecast_variance(self, grid: Grid, path: Tensors, strike: float | None, expiry: int, dates: int) -> Tensor:
        return torch.stack([self._forecast_mean(grid, path, date, expiry, _QUADRATURE_POINTS) for date in range(dates)])

    def compute_grid_variation(self, grid: Grid, path: Tensors) -> Tensor:
        means = [self._forecast_mean(grid, path, date, grid.dates, grid.steps) for date in range(grid.dates)]
        return torch.stack([*means, means[-1]]) * grid.count_years(grid.dates, grid.dates + 1)

    def _forecast_mean(self, grid: Grid, path: Tensors, date: int, expiry: int, max_lags: int) -> Tensor:
        """Return the expected mean variance from `date` to `expiry`, exact if at most `max_lags` later steps remain."""
        kernel, eta = _fit_kernel(self.hurst, grid.step, grid.steps), self.volatility_of_variance
        later_steps = (expiry - date) * grid.substeps - 1
        if later_steps == 0:
            return path["variance"][date]
        count = min(later_steps, max_lags)
        lags = ((torch.arange(count) + 0.5) * (later_steps / count)).long() + 1
        loadings = eta * kernel.weights * kernel.decays ** (lags[:, None] - 1)
        past_variance = (kernel.variances[date * grid.substeps + lags] - kernel.variances[lags])[:, None]
        expected = self.variance * (loadings @ path["past"][date] - eta**2 / 2 * past_variance).exp().mean(0)
        return (path["variance"][date] + later_steps * expected) / (later_steps + 1)
