"""GJR-GARCH dynamics with resampled historical residuals, and their call pricer."""

import functools
import math
import threading
from typing import Annotated, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from scipy import special
from torch import Tensor

from hedgerow_worker.errors import RequestError
from hedgerow_worker.market.dynamics import base
from hedgerow_worker.market.dynamics.base import Grid, Shocks, Tensors, Underlying, VarianceDriven, to_tensor
from hedgerow_worker.numerics import black
from hedgerow_worker.spec import Positive

_MIN_RESIDUALS = 50
_MAX_DEVIATION, _CUMULANT_POINTS = 0.25, 513


class Garch(VarianceDriven, frozen=True):
    """Filtered historical simulation (Barone-Adesi, Giannopoulos and Vosper, 1999) with a GJR-GARCH(1,1) variance.

    A step's log return is a resampled standardized residual times the current standard deviation, less the cumulant
    that makes the spot a martingale. That removes the historical drift and keeps the tails and the skew. Variances are
    annual. The model is discrete, so it has no discretization bias, but a step's standard deviation is capped at 25%,
    and no shock exceeds the most extreme residual.
    """

    kind: Literal["garch"] = "garch"
    variance: Annotated[float, Field(gt=0, le=16)]
    base_variance: Annotated[float, Field(gt=0, le=16)]
    shock_weight: Annotated[float, Field(ge=0, le=2)]
    downside_weight: Annotated[float, Field(ge=-2, le=2)] = 0.0
    memory: Annotated[float, Field(ge=0, lt=1)]
    residuals: Annotated[tuple[float, ...], Field(min_length=_MIN_RESIDUALS, max_length=100_000)]
    steps_per_year: Positive = 252.0

    is_exact, is_filterable = False, True

    def check_parameters(self, grid: Grid) -> None:
        if abs(grid.step * self.steps_per_year - 1) > 0.05:
            cause = f"garch needs its fitted step length: dates_per_year times substeps must be {self.steps_per_year:g}"
            raise RequestError("kind", cause)
        if self.shock_weight + self.downside_weight < -1e-9:
            raise RequestError("downside_weight", "must be at least minus shock_weight, or variance can be negative")
        if min(self.residuals) == max(self.residuals):
            raise RequestError("residuals", "must not all be equal")

    @property
    def shocks(self) -> Tensor:
        """The residuals, sorted and standardized to mean 0 and variance 1."""
        return _standardize(self.residuals)

    def build_tables(self, grid: Grid) -> dict[str, Tensor]:
        return {"shocks": self.shocks, "cumulants": _build_cumulants(self.residuals)}

    def compute_coefficients(self, grid: Grid) -> dict[str, Tensor]:
        values = {name: getattr(self, name) for name in ("base_variance", "shock_weight", "downside_weight", "memory")}
        values |= {"step": grid.step, "count": len(self.residuals)}
        return {name: to_tensor(value) for name, value in values.items()}

    def advance_state(self, c: Tensors, shocks: Shocks, state: Tensors) -> dict[str, Tensor]:
        # The residuals are sorted, so correlated normals give correlated draws.
        probability = 0.5 + 0.5 * torch.erf(shocks.normals[0] * 0.5**0.5)
        shock = c["shocks"].take((probability * c["count"]).clamp(0, len(c["shocks"]) - 1).floor().long())
        deviation = _compute_deviation(state["variance"], c["step"])
        increment = deviation * shock - _compute_cumulant(c["cumulants"], deviation)
        variance = _update_variance(c, deviation**2 / c["step"], shock)
        log_return, accrued = state["log_return"] + increment, state["accrued"] + increment * increment
        return {"log_return": log_return, "accrued": accrued, "variance": variance}

    def filter_variances(self, grid: Grid, spots: Tensor, initial_variance: float) -> Tensor:
        """Return the annual variance at each of the observed `spots` [steps + 1], using no later return."""
        c, variances = self.compute_coefficients(grid) | self.build_tables(grid), [to_tensor(initial_variance)]
        growth = (grid.rate if self.drift is None else self.drift) - self.dividend_yield
        for increment in spots.log().diff() - growth * grid.step:
            deviation = _compute_deviation(variances[-1], c["step"])
            shock = (increment + _compute_cumulant(c["cumulants"], deviation)) / deviation
            variances.append(_update_variance(c, deviation**2 / c["step"], shock))
        return torch.stack(variances)

    def filter_volatility(self, grid: Grid, spots: Tensor) -> float:
        return float(self.filter_variances(grid, spots, self.variance)[-1].sqrt())

    def scale_volatility(self, factor: float) -> Underlying:
        return self.model_copy(update={name: getattr(self, name) * factor**2 for name in ("variance", "base_variance")})

    def forecast_variance(self, grid: Grid, path: Tensors, strike: float | None, expiry: int, dates: int) -> Tensor:
        steps = (expiry - torch.arange(dates)[:, None]) * grid.substeps
        return self.forecast_mean_variance(path["variance"][:dates], steps)

    def forecast_mean_variance(self, variance: Tensor, steps: Tensor) -> Tensor:
        """Return the expected mean annual variance over the next `steps` steps, from the current `variance`."""
        downside = float(self.shocks.clamp_max(0).square().mean())
        persistence = min(self.memory + self.shock_weight + self.downside_weight * downside, 1.0)
        sums = (persistence ** torch.arange(int(steps.max()), dtype=torch.float64)).cumsum(0)
        return (variance * sums[steps - 1] + self.base_variance * (sums.cumsum(0) - sums)[steps - 1]) / steps

    def price_calls(self, grid: Grid, path: Tensors, strike: float, expiry: int, dates: int) -> Tensor:
        forward = self.compute_forward(grid, path["spot"][:dates], grid.count_years(expiry, dates))
        pricer = _get_call_pricer(self.model_copy(update={"variance": 1.0, "spot": 1.0}), grid.step)
        steps = [(expiry - date) * grid.substeps for date in range(dates)]
        values = [*map(pricer.price_calls, (forward / strike).log(), path["variance"][:dates], steps, strict=True)]
        return torch.maximum(strike * torch.stack(values), black.positive_part(forward - strike))


@functools.lru_cache(maxsize=64)
def _standardize(residuals: tuple[float, ...]) -> Tensor:
    values = to_tensor(sorted(residuals))
    return (values - values.mean()) / values.std(correction=0)


@functools.lru_cache(maxsize=64)
def _build_cumulants(residuals: tuple[float, ...]) -> Tensor:
    """Return log E[exp(d z)] / d^2, which is nearly constant, at evenly spaced standard deviations d."""
    deviations, shocks = np.linspace(0, _MAX_DEVIATION, _CUMULANT_POINTS)[1:], _standardize(residuals).numpy()
    return to_tensor([0.5, *(math.log1p(np.expm1(point * shocks).mean()) / point**2 for point in deviations)])


def _compute_deviation(variance: Tensor, step: Tensor | float) -> Tensor:
    return (variance * step).sqrt().clamp_max(_MAX_DEVIATION)


def _compute_cumulant(cumulants: Tensor, deviation: Tensor) -> Tensor:
    return deviation * deviation * base.interpolate(cumulants, deviation * ((_CUMULANT_POINTS - 1) / _MAX_DEVIATION))


def _update_variance(c: Tensors, variance: Tensor, shock: Tensor) -> Tensor:
    weight = c["shock_weight"] + torch.where(shock < 0, c["downside_weight"], 0)
    return c["base_variance"] + variance * (c["memory"] + weight.clamp_min(0) * shock * shock)


class _CallPricer:
    """Undiscounted prices of a call with strike 1: Black-Scholes at the expected variance, plus a correction.

    Black-Scholes alone omits the skew, which a policy would exploit. The correction is computed by backward induction,
    so that each price is the expectation of the next step's, on a grid of standardized moneyness and log variance.
    """

    _SCORE_POINTS, _VARIANCE_POINTS, _BIN_COUNT, _MAX_SCORE = 161, 41, 96, 10.0

    def __init__(self, model: Garch, step: float) -> None:
        self.model, self.step, self.lock = model, step, threading.Lock()
        self.high = math.log(_MAX_DEVIATION**2 / step)
        self.low = min(math.log(model.base_variance / (1 - model.memory)) - 0.5, self.high - 1)
        self.corrections = [torch.zeros(self._VARIANCE_POINTS, self._SCORE_POINTS, dtype=torch.float64)]
        self.nodes, self.weights = map(to_tensor, _build_quadrature(model.shocks.numpy(), self._BIN_COUNT))

    def price_calls(self, moneyness: Tensor, variance: Tensor, steps: int) -> Tensor:
        """Return the prices at log(forward / strike) `moneyness` and annual `variance`, `steps` steps before expiry."""
        with self.lock:
            while len(self.corrections) <= steps:
                self.corrections.append(self._compute_correction(len(self.corrections)))
        return self._interpolate_prices(moneyness, variance, steps)

    def _interpolate_prices(self, moneyness: Tensor, variance: Tensor, steps: int) -> Tensor:
        if steps == 0:
            return moneyness.expm1().relu()
        total = self._forecast_total_variance(variance, steps)
        row = 2 * (variance.log() - self.low) / (self.high - self.low) - 1
        grid = torch.stack(torch.broadcast_tensors(moneyness / total.sqrt() / self._MAX_SCORE, row), -1)
        correction = torch.nn.functional.grid_sample(
            self.corrections[steps][None, None], grid.reshape(1, 1, -1, 2), "bicubic", "border", align_corners=True
        ).view(grid.shape[:-1])
        return black.price_vanilla("call", moneyness.exp(), 1.0, total) + correction * total.sqrt()

    def _forecast_total_variance(self, variance: Tensor, steps: int) -> Tensor:
        return self.model.forecast_mean_variance(variance, torch.tensor(steps)) * (steps * self.step)

    def _compute_correction(self, steps: int) -> Tensor:
        variance = torch.linspace(self.low, self.high, self._VARIANCE_POINTS, dtype=torch.float64).exp()[:, None, None]
        total, deviation = self._forecast_total_variance(variance, steps), _compute_deviation(variance, self.step)
        scores = torch.linspace(-self._MAX_SCORE, self._MAX_SCORE, self._SCORE_POINTS, dtype=torch.float64)
        moneyness = scores[:, None] * total.sqrt()
        increments = deviation * self.nodes
        increments = increments - (increments.exp() @ self.weights).log()[:, :, None]
        coefficients = self.model.compute_coefficients(Grid(1, self.step, 1, 0))
        next_variance = _update_variance(coefficients, variance, self.nodes)
        mean = self._interpolate_prices(moneyness + increments, next_variance, steps - 1) @ self.weights
        difference = mean - black.price_vanilla("call", moneyness.exp(), 1.0, total)[:, :, 0]
        # Above a log moneyness of 10 the difference is only rounding error.
        return torch.where(moneyness[:, :, 0] < 10, difference, 0) / total.sqrt()[:, :, 0]


_get_call_pricer = functools.lru_cache(maxsize=32)(_CallPricer)


def _build_quadrature(shocks: NDArray[np.float64], bin_count: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return nodes and weights: the means of bins of the sorted `shocks`, finest in the tails, scaled to variance 1."""
    edges = np.unique(np.rint(len(shocks) * special.ndtr(np.linspace(-4.5, 4.5, bin_count + 1))).astype(int))
    counts = np.diff(edges)
    nodes, weights = np.add.reduceat(shocks, edges[:-1]) / counts, counts / len(shocks)
    return nodes / math.sqrt(weights @ nodes**2), weights
