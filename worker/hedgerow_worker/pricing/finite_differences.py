"""Calls and puts on one GBM stock, with early exercise and cash dividends, by finite differences.

The grid of log spots moves with the drift, which reduces the PDE to the heat equation and is stable at any volatility.
Each time step is implicit Euler with Richardson extrapolation from a full step and two half steps (Lawson and Morris,
1978), which is of second order and damps the kinks from exercise. The differences are exponentially fitted to be exact
for a value that is linear in the spot, so a call stays below the spot at any variance.
"""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np
import scipy
import torch
from torch import Tensor

from hedgerow_worker import parallel
from hedgerow_worker.compiled import compilable, compiled
from hedgerow_worker.contracts.base import Position
from hedgerow_worker.contracts.payoffs.option import Option
from hedgerow_worker.errors import RequestError
from hedgerow_worker.market.dynamics.affine import Gbm
from hedgerow_worker.market.dynamics.base import to_tensor
from hedgerow_worker.market.market import Market
from hedgerow_worker.memory import require_memory
from hedgerow_worker.numerics.estimation import Floats
from hedgerow_worker.pricing import perpetual

Payoff = tuple[float, float, float]  # A strike, and the numbers of puts and calls at it.
Stepper = tuple[Floats, float, Floats]  # The factors of a full and a half step, a step's discount, and scratch rows.

_POINT_COUNT, _MIN_EXTENT, _MIN_STEPS = 3000, 1e-3, 400
# In standard deviations: the grid's extent past the spot and the strike, and the depth of its boundary error.
_EXTENT_DEVIATIONS, _MARGIN_DEVIATIONS = 8.5, 4.0
_BUMP = 1e-3
# In log spot. Above this standard deviation at expiry, the spots at the ends of the grid approach overflow.
_MAX_SPACING, _MAX_DEVIATION = 0.01, 12.0


@dataclass(frozen=True)
class ContinuationValueGrid:
    """One unit's continuation `values` [dates, points], on log spots `spacing` apart from `min_log_spots` [dates].

    The `margin` points at each end are affected by the boundary and are not used.
    """

    values: Tensor
    min_log_spots: Tensor
    spacing: float
    margin: int

    def interpolate(self, spots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the value, delta and gamma at `spots` [dates, paths], by quadratic interpolation in the log spot.

        Beyond the grid, the value is extrapolated linearly in the spot.
        """
        index = (spots.log() - self.min_log_spots[: len(spots), None]) / self.spacing
        clamped = index.clamp(self.margin, self.values.shape[1] - 1 - self.margin)
        nearest, grid_spots = clamped.round(), spots * ((clamped - index) * self.spacing).exp()
        below, middle, above = (self.values[: len(spots)].gather(1, nearest.long() + side) for side in (-1, 0, 1))
        offset, first_diff, second_diff = clamped - nearest, (above - below) / 2, above - 2 * middle + below
        delta = (first_diff + offset * second_diff) / math.sinh(self.spacing) / grid_spots
        gamma = (second_diff / _fit_squared_spacing(self.spacing) / grid_spots - delta) / grid_spots
        value = middle + offset * (first_diff + offset * second_diff / 2) + delta * (spots - grid_spots)
        return value, delta, torch.where(clamped == index, gamma, 0)

    def should_exercise(self, spots: Tensor, dates: Tensor, payoffs: Tensor) -> Tensor:
        """Return whether `payoffs` at `dates` exceed the continuation value by more than the discretization error."""
        continuations = self.interpolate(spots[: len(self.values)])[0][dates]
        return payoffs > continuations + (self.spacing**2 / 4 + 1e-12) * spots[dates]


def solve_grid(
    market: Market, position: Position, refinement: int = 1, at_every_step: bool = False, only_today: bool = False
) -> ContinuationValueGrid:
    """Return the continuation values at every date before the expiry or, with `only_today`, at date 0.

    `refinement` multiplies the number of time steps. `at_every_step` allows exercise between dates.
    """
    model, strike = cast(Gbm, position.get_dynamics(market)), cast(Option, position).strike
    expiry, interval = position.get_expiry(market), market.grid.interval
    dividends = {date: amount for date, amount in model.dividends_by_date.items() if date <= expiry}
    drift = market.rate - model.dividend_yield - model.volatility**2 / 2
    offsets, spacing = _build_grid(market, model, strike, expiry * interval, sum(dividends.values()))
    steps = refinement * math.ceil(_MIN_STEPS / expiry)
    weight = _fit_exponent(model.volatility**2 * interval / steps / 2) / _fit_squared_spacing(spacing)
    factors = np.stack([_factorize_step(fraction * weight, len(offsets)) for fraction in (1, 0.5)])
    exercise_dates, discount = set(position.list_exercise_dates(market)), math.exp(-market.rate * interval / steps)
    spots, stepper = model.spot * np.exp(offsets), (factors, discount, np.empty((2, len(offsets))))
    puts, calls = (position.compute_intrinsic(strike * to_tensor([[0], [2]]))[:, 0] / strike).tolist()

    def apply_exercise(values: Floats, date: float, scale: float = 1.0) -> Floats:
        _apply_exercise(values, spots, scale * math.exp(drift * date * interval), (strike, puts, calls))
        return values

    # Averaging over each cell keeps the error smooth wherever the strike falls.
    scales = np.exp((np.arange(8) - 3.5) / 8 * spacing)
    values = np.mean([apply_exercise(np.zeros_like(offsets), expiry, scale) for scale in scales / scales.mean()], 0)
    date_count = 1 if only_today else expiry
    require_memory("", values.nbytes * date_count)
    continuations = np.empty((date_count, len(offsets)))
    for date in range(expiry, 0, -1):
        if amount := dividends.get(date):
            growth = math.exp(drift * date * interval)
            ex_dividend = np.log(np.maximum(spots - amount / growth, spots[0]) / model.spot)
            values = scipy.interpolate.PchipInterpolator(offsets, values)(ex_dividend)
        if at_every_step and amount:
            apply_exercise(values, date)
        growths = np.exp(drift * interval * (date - np.arange(1, steps if at_every_step else 1) / steps))
        _step_backward(values, steps, stepper, spots, growths, (strike, puts, calls))
        if date <= date_count:
            continuations[date - 1] = values
        if date - 1 in exercise_dates:
            apply_exercise(values, date - 1)
    min_log_spots = math.log(spots[0]) + drift * interval * torch.arange(date_count, dtype=torch.float64)
    margin = 1 + int(_MARGIN_DEVIATIONS * model.volatility * math.sqrt(expiry * interval) / spacing)
    return ContinuationValueGrid(torch.from_numpy(continuations), min_log_spots, spacing, margin)


def estimate_grid_bytes(market: Market, position: Position) -> int:
    """Return the typical size in bytes of the grid that `solve_grid` returns."""
    return 8 * _POINT_COUNT * position.get_expiry(market)


def compute_greeks(market: Market, position: Position, is_continuous: bool, with_bumps: bool) -> dict[str, float]:
    """Return one unit's value, delta and gamma and, if `with_bumps`, its vega, rho and theta.

    Vega and rho are central differences, and theta follows from the PDE. `is_continuous` allows exercise at any time.
    """
    leg = position.get_legs(market)[0]
    model = cast(Gbm, market.underlyings[leg])
    volatility, rate = model.initial_volatility, market.rate
    years = position.get_expiry(market) * market.grid.interval
    if is_continuous and (exact := perpetual.compute_greeks(model, cast(Option, position), rate, years)):
        return exact if with_bumps else {name: exact[name] for name in ("value", "delta", "gamma")}
    low = max(volatility - _BUMP, 0)

    def revalue(point: tuple[float, float]) -> tuple[float, float, float]:
        models = list(market.underlyings)
        models[leg] = model.model_copy(update={"volatility": point[0]})
        bumped_market = market.model_copy(update={"underlyings": tuple(models), "rate": point[1]})
        return _value_today(bumped_market, position, is_continuous)

    bumps = [(volatility + _BUMP, rate), (low, rate), (volatility, rate + _BUMP / 10), (volatility, rate - _BUMP / 10)]
    (value, delta, gamma), *bumped = parallel.map_parallel(revalue, [(volatility, rate), *bumps * with_bumps])
    results = {"value": value, "delta": delta, "gamma": gamma}
    if not with_bumps:
        return results
    volatility_up, volatility_down, rate_up, rate_down = (numbers[0] for numbers in bumped)
    vega, rho = (volatility_up - volatility_down) / (volatility + _BUMP - low), (rate_up - rate_down) / (_BUMP / 5)
    carry = rate - model.dividend_yield
    theta = rate * value - carry * model.spot * delta - (volatility * model.spot) ** 2 * gamma / 2
    if is_continuous and not model.dividends:  # A later expiry cannot lower an American option's value.
        theta = min(theta, 0.0)
    payoff = float(position.compute_intrinsic(to_tensor([model.spot])))
    is_exercised = is_continuous and 0 < payoff >= value - 1e-6 * model.spot
    return results | {"vega": vega, "rho": rho, "theta": 0.0 if is_exercised else theta}


def _value_today(market: Market, position: Position, is_continuous: bool) -> tuple[float, float, float]:
    spot = to_tensor([[position.get_dynamics(market).spot]])
    results = torch.cat(solve_grid(market, position, 1, is_continuous, only_today=True).interpolate(spot))
    if is_continuous:  # Exercise at each time step has an error of first order in the step, so extrapolate.
        results = 2 * torch.cat(solve_grid(market, position, 2, True, only_today=True).interpolate(spot)) - results
        payoff = position.compute_intrinsic(spot.requires_grad_())
        if payoff > results[0]:
            return float(payoff.detach()), float(torch.autograd.grad(payoff, spot)[0]), 0.0
    value, delta, gamma = results[:, 0].tolist()
    return max(value, 0.0), delta, gamma


def _build_grid(market: Market, model: Gbm, strike: float, years: float, dividends: float) -> tuple[Floats, float]:
    """Return the grid's offsets from the drifting log spot, which include 0, and their spacing."""
    deviation = model.volatility * math.sqrt(years)
    if deviation > _MAX_DEVIATION:
        cause = f"volatility times the square root of the years to expiry is {deviation:.3g}, above {_MAX_DEVIATION:g}"
        raise RequestError("", f"cannot be priced by finite differences, as {cause}")
    drift = (market.rate - model.dividend_yield) * years - deviation**2 / 2
    extent = max(_EXTENT_DEVIATIONS * deviation + deviation**2, _MIN_EXTENT)
    log_strikes = [min(max(math.log(level / model.spot), -5), 5) for level in (strike, strike + dividends)]
    kinks = [log_strike - shift for log_strike in log_strikes for shift in (0, drift)]
    min_ratio, upper_extent = math.exp(min(0, *kinks) - extent), max(0, *kinks) + extent
    lower_extent = -math.log(max(min_ratio - dividends / (model.spot * math.exp(min(0, drift))), 0.02 * min_ratio))
    spacing = min((lower_extent + upper_extent) / _POINT_COUNT, _MAX_SPACING)
    return spacing * np.arange(-math.ceil(lower_extent / spacing), math.ceil(upper_extent / spacing) + 1.0), spacing


def _fit_squared_spacing(spacing: float) -> float:
    """Return the divisor that makes the second difference of exp(x) equal its second derivative."""
    return (2 * math.sinh(spacing / 2)) ** 2


def _fit_exponent(exponent: float) -> float:
    """Return z for which one step's growth factor, 2 / (1 - z / 2)^2 - 1 / (1 - z), equals exp(`exponent`)."""

    def compute_residual(z: float) -> float:
        return z * (1 - 1.5 * z + z * z / 4) / ((1 - z / 2) ** 2 * (1 - z)) - math.expm1(exponent)

    return float(scipy.optimize.newton(compute_residual, exponent, tol=1e-14)) if exponent > 1e-8 else exponent


def _factorize_step(weight: float, points: int) -> Floats:
    """Return the inverse pivots and the multipliers of an implicit step. `weight` multiplies the second difference."""
    diagonal = np.full(points, 1 + 2 * weight)
    diagonal[[0, -1]] -= weight  # Reflecting boundaries.
    pivots, multipliers = scipy.linalg.lapack.dpttrf(diagonal, np.full(points - 1, -weight))[:2]
    return np.stack([1 / pivots, np.r_[-multipliers, 0]])


@compiled
def _apply_exercise(values: Floats, spots: Floats, growth: float, payoff: Payoff) -> None:
    strike, puts, calls = payoff
    for point in range(len(values)):
        excess = spots[point] * growth - strike
        values[point] = max(values[point], max(calls * excess, -puts * excess))


@compiled
def _step_backward(values: Floats, steps: int, stepper: Stepper, spots: Floats, growth: Floats, payoff: Payoff) -> None:
    """Roll `values` back one date in place, and apply exercise after each of the first `len(growth)` steps."""
    factors, discount, scratch = stepper
    for step in range(steps):
        _step_diffusion(values, factors[0], factors[1], discount, scratch)
        if step < len(growth):
            _apply_exercise(values, spots, growth[step], payoff)


@compilable
def _step_diffusion(values: Floats, full: Floats, half: Floats, discount: float, scratch: Floats) -> None:
    """Take one time step in place. A sweep is latency-bound, so the three tridiagonal solves share three sweeps.

    The matrix is persymmetric, so the second half step can start from the opposite end.
    """
    last, full_values, half_values = len(values) - 1, scratch[0], scratch[1]
    full_carry = half_carry = second_carry = 0.0
    for point in range(last + 1):
        full_carry, half_carry = full_carry + values[point], half_carry + values[point]
        full_values[point], half_values[point] = full_carry, half_carry
        full_carry, half_carry = full_carry * full[1, point], half_carry * half[1, point]
    for mirror in range(last + 1):
        point = last - mirror
        full_carry = full_values[point] * full[0, point] + full_carry * full[1, point]
        half_carry = half_values[point] * half[0, point] + half_carry * half[1, point]
        full_values[point], half_values[point] = full_carry, second_carry + half_carry
        second_carry = (second_carry + half_carry) * half[1, mirror]
    for point in range(last + 1):
        mirror = last - point
        second_carry = half_values[point] * half[0, mirror] + second_carry * half[1, mirror]
        values[point] = discount * (2 * second_carry - full_values[point])
