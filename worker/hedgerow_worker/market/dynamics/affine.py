"""Dynamics with a known moment generating function: GBM and Heston, and each with jumps (Merton, Bates)."""

import functools
import math
from abc import abstractmethod
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from scipy import special
from torch import Tensor

from hedgerow_worker.errors import RequestError
from hedgerow_worker.market.dynamics import base
from hedgerow_worker.market.dynamics.base import Grid, Shocks, Tensors, Underlying, VarianceDriven, to_tensor
from hedgerow_worker.numerics import black, fourier
from hedgerow_worker.numerics.fourier import Channel, Payoff, Table
from hedgerow_worker.spec import NonNegative, Spec

_MAX_NORMAL, _GAMMA_POINTS = 8.6, 8192
_MAX_JUMPS_PER_STEP = 4.0
_TABLE_INVARIANT_FIELDS = ("name", "spot", "drift", "dividend_yield", "variance")


class Affine(Underlying, frozen=True):
    """Dynamics with E[exp(s X)] = exp(A(s) + B(s) v), priced by Fourier inversion.

    v is the current variance, and X is the log return plus `jump_compensator` times the years elapsed.
    """

    @abstractmethod
    def compute_exponents(self, s: Tensor, years: Tensor) -> tuple[Tensor, Tensor]:
        """Return A and B at the complex nodes `s`, over `years` in continuous time."""

    def compute_grid_exponents(self, s: Tensor, grid: Grid, steps: int) -> tuple[Tensor, Tensor]:
        """Return A and B over `steps` steps of the simulation scheme, so that marks are martingales on `grid`."""
        return self.compute_exponents(s, to_tensor(steps * grid.step))

    @property
    def jump_compensator(self) -> float:
        """The annual drift that offsets the mean jump. X excludes this offset, so that its density peaks at zero."""
        return 0.0

    def price_european(self, payoff: Payoff, forward: Tensor, strike: Tensor | float, years: Tensor) -> Tensor:
        moneyness = (forward / strike).log() - self.jump_compensator * years
        _, first_indices, rows = np.unique(years.detach().numpy(), return_index=True, return_inverse=True)
        exponents = functools.partial(self.compute_exponents, years=years[first_indices, None])
        variances = self._get_initial_variance().expand(len(first_indices))
        value = fourier.invert_transform(exponents, payoff, moneyness, variances, rows=torch.from_numpy(rows))[0, 0]
        return value if payoff == "digital" else strike * self._correct_residue(value, moneyness, years)

    def _get_initial_variance(self) -> Tensor:
        return to_tensor(0)

    def price_calls(self, grid: Grid, path: Tensors, strike: float, expiry: int, dates: int) -> Tensor:
        forward = self.compute_forward(grid, path["spot"][:dates], grid.count_years(expiry, dates))
        [value] = self.interpolate_channels(grid, path, "call", ["value"], strike, expiry, dates)
        return torch.maximum(strike * value, black.positive_part(forward - strike))

    def interpolate_channels(
        self, grid: Grid, path: Tensors, payoff: Payoff, channels: list[Channel], strike: float, expiry: int, dates: int
    ) -> list[Tensor]:
        """Return `channels` of `fourier.invert_transform` along `path`, each [dates, paths], from cached tables.

        `["value"]` is computed for the simulation scheme, and sensitivities for the continuous-time model.
        """
        years = grid.count_years(expiry, dates)
        forward = self.compute_forward(grid, path["spot"][:dates], years)
        moneyness = (forward / strike).log() - self.jump_compensator * years
        model = self.model_copy(update={name: 1.0 for name in _TABLE_INVARIANT_FIELDS if hasattr(self, name)})
        tables = [_build_table(model, grid, payoff, tuple(channels), expiry - date) for date in range(dates)]
        variances = path["variance"][:dates] if self.has_affine_variance else torch.zeros_like(moneyness)
        *results, residue = fourier.interpolate_tables(tables, moneyness, variances)
        # Deep in the money a call is nearly exp(moneyness), which the table's sparse nodes interpolate poorly.
        correction = torch.where(moneyness > 0, moneyness.exp() - residue, 0)
        for index, channel in enumerate(channels):
            if payoff == "call" and channel != "by_variance":
                results[index] = self._correct_residue(results[index] + correction, moneyness, years)
        return results

    def _correct_residue(self, value: Tensor, moneyness: Tensor, years: Tensor) -> Tensor:
        """Correct the call `value`: `fourier` assumes E[exp(X)] = 1, which is false if `jump_compensator` is not 0."""
        return value + moneyness.exp() * (self.jump_compensator * years).expm1() if self.jump_compensator else value


@functools.lru_cache(maxsize=2048)
def _build_table(model: Affine, grid: Grid, payoff: Payoff, channels: tuple[Channel, ...], date_count: int) -> Table:
    """Return the cached table of `channels` for an option that expires in `date_count` dates."""

    def compute_exponents(s: Tensor) -> tuple[Tensor, Tensor]:
        if channels == ("value",):
            return model.compute_grid_exponents(s, grid, date_count * grid.substeps)
        return model.compute_exponents(s, to_tensor(date_count * grid.interval))

    return fourier.build_table(compute_exponents, payoff, channels, has_variance=model.has_affine_variance)


@functools.lru_cache(maxsize=64)
def _build_log_gamma_quantiles(shape: float) -> Tensor:
    """Return the log quantiles of Gamma(`shape`) at evenly spaced normal scores within `_MAX_NORMAL` of zero."""
    scores = np.linspace(0, _MAX_NORMAL, _GAMMA_POINTS)[1::2]
    tails = special.ndtr(-scores)
    return to_tensor(np.r_[special.gammaincinv(shape, tails[::-1]), special.gammainccinv(shape, tails)]).log()


class _Gbm(Affine, frozen=True):
    volatility: base.Volatility

    def compute_coefficients(self, grid: Grid) -> dict[str, Tensor]:
        return {"deviation": to_tensor(self.volatility) * math.sqrt(grid.step)}

    def advance_state(self, c: Tensors, shocks: Shocks, state: Tensors) -> dict[str, Tensor]:
        variance = c["deviation"] ** 2
        increment = c["deviation"] * shocks.normals[0] - variance / 2
        return {"log_return": state["log_return"] + increment, "accrued": state["accrued"] + variance}

    @property
    def initial_volatility(self) -> float:
        return self.volatility

    def with_volatility(self, volatility: Tensor) -> Underlying:
        return self.model_copy(update={"volatility": volatility})

    def forecast_variance(self, grid: Grid, path: Tensors, strike: float | None, expiry: int, dates: int) -> Tensor:
        return to_tensor(self.volatility**2).expand(dates, 1)

    def compute_exponents(self, s: Tensor, years: Tensor) -> tuple[Tensor, Tensor]:
        return (s * s - s) * (self.volatility**2 * years / 2), torch.zeros_like(s)

    def compute_grid_variation(self, grid: Grid, path: Tensors) -> Tensor:
        return self.volatility**2 * grid.count_years(grid.dates, grid.dates + 1)


class Dividend(Spec, frozen=True):
    """A cash `amount` per share, with the ex-dividend `date`."""

    date: Annotated[int, Field(ge=1)]
    amount: NonNegative


class Gbm(_Gbm, frozen=True):
    """Geometric Brownian motion (Black and Scholes, 1973). Steps are exactly lognormal: no discretization bias."""

    kind: Literal["gbm"] = "gbm"
    dividends: Annotated[tuple[Dividend, ...], Field(max_length=5000)] | None = None
    is_lognormal = True

    @property
    def dividends_by_date(self) -> dict[int, float]:
        amounts: dict[int, float] = {}
        for dividend in self.dividends or ():
            amounts[dividend.date] = amounts.get(dividend.date, 0) + dividend.amount
        return amounts

    def check_parameters(self, grid: Grid) -> None:
        if self.dividends and self.dividend_yield:
            raise RequestError("dividends", "cannot be given together with a dividend_yield")
        if sum(amount for date, amount in self.dividends_by_date.items() if date <= grid.dates) >= self.spot:
            cause = f"must sum to less than the spot, {self.spot:g}; each amount is cash per share"
            raise RequestError("dividends", cause)

    def price_european(self, payoff: Payoff, forward: Tensor, strike: Tensor | float, years: Tensor) -> Tensor:
        variance = self.volatility**2 * years
        if payoff == "call":
            return black.price_vanilla("call", forward, strike, variance)
        return black.price_digital(forward, strike, variance)

    def price_calls(self, grid: Grid, path: Tensors, strike: float, expiry: int, dates: int) -> Tensor:
        years = grid.count_years(expiry, dates)
        return self.price_european("call", self.compute_forward(grid, path["spot"][:dates], years), strike, years)

    def compute_grid_variation(self, grid: Grid, path: Tensors) -> Tensor:
        raise RequestError("", "variance is certain in the gbm model, so a variance swap would hedge nothing")


class StochasticVariance(VarianceDriven, Affine, frozen=True):
    """A square-root variance process that is correlated with the spot.

    The variance is drawn from its noncentral chi-square transition distribution, exact up to the interpolation of gamma
    quantiles, so it is never negative, whether or not Feller's condition holds. A step's integrated variance is
    approximated by `scheme`, which biases option prices by an amount that vanishes with the step length. The drift is
    corrected so that the spot is an exact martingale (Andersen, 2008).
    """

    variance: Annotated[float, Field(ge=0, le=9)]
    long_run_variance: Annotated[float, Field(ge=1e-6, le=9)]
    mean_reversion: Annotated[float, Field(ge=1e-4, le=1000)]
    volatility_of_variance: Annotated[float, Field(ge=1e-3, le=20)]
    correlation: base.Correlation
    scheme: Literal["left_point", "trapezoid"] = "trapezoid"

    normal_count, uniform_count, is_exact, has_affine_variance = 4, 2, False, True

    @property
    def _shape(self) -> float:
        """Half the degrees of freedom of the variance's noncentral chi-square distribution."""
        return 2 * self.mean_reversion * self.long_run_variance / self.volatility_of_variance**2

    def _compute_constants(self, grid: Grid) -> dict[str, float]:
        kappa, xi, rho = self.mean_reversion, self.volatility_of_variance, self.correlation
        decay, end_weight = math.exp(-kappa * grid.step), grid.step * (self.scheme == "trapezoid") / 2
        scale = xi**2 * -math.expm1(-kappa * grid.step) / (4 * kappa)
        loading = rho / xi + end_weight * (kappa * rho / xi - rho**2 / 2)
        if 2 * scale * loading >= 0.5:
            raise RequestError("volatility_of_variance", "is too high for this step length; increase market.substeps")
        return {
            "decay": decay,
            "scale": scale,
            "loading": loading,
            "start_weight": grid.step - end_weight,
            "end_weight": end_weight,
            "residual_share": 1 - rho**2,
            "inverse_shape": 1 / self._shape,
            # log E[exp(loading * V') | V] = fixed_correction + variance_correction * V.
            "fixed_correction": -self._shape * math.log1p(-2 * scale * loading),
            "variance_correction": decay * loading / (1 - 2 * scale * loading),
        }

    def check_parameters(self, grid: Grid) -> None:
        self._compute_constants(grid)

    def build_tables(self, grid: Grid) -> dict[str, Tensor]:
        return {"log_gamma": _build_log_gamma_quantiles(self._shape + 1)}

    def compute_coefficients(self, grid: Grid) -> dict[str, Tensor]:
        return {name: to_tensor(value) for name, value in self._compute_constants(grid).items()}

    def _get_initial_variance(self) -> Tensor:
        return to_tensor(self.variance)

    def advance_state(self, c: Tensors, shocks: Shocks, state: Tensors) -> dict[str, Tensor]:
        variance = state["variance"]
        next_variance = c["scale"] * self._draw_chi_square(c, shocks, variance * (c["decay"] / c["scale"]))
        integrated = c["start_weight"] * variance + c["end_weight"] * next_variance
        correlated = c["loading"] * next_variance - c["fixed_correction"] - c["variance_correction"] * variance
        residual_variance = c["residual_share"] * integrated
        independent = black.safe_sqrt(residual_variance) * shocks.normals[0] - residual_variance / 2
        log_return = state["log_return"] + correlated + independent
        return {"log_return": log_return, "variance": next_variance, "accrued": state["accrued"] + integrated}

    def _draw_chi_square(self, c: Tensors, shocks: Shocks, noncentrality: Tensor) -> Tensor:
        """Draw a noncentral chi-square variable, a Poisson mixture, without a loop.

        Given the first Poisson arrival, the noncentral part is a shifted normal squared plus a normal squared.
        """
        position = (shocks.normals[1] / _MAX_NORMAL + 1) * ((_GAMMA_POINTS - 1) / 2)
        log_gamma = base.interpolate(c["log_gamma"], position) + (1 - shocks.uniforms[0]).log() * c["inverse_shape"]
        remainder = noncentrality.detach() + 2 * (1 - shocks.uniforms[1]).log()
        noncentral = (shocks.normals[2] + black.safe_sqrt(remainder)) ** 2 + shocks.normals[3] ** 2
        draw = 2 * log_gamma.exp() + torch.where(remainder > 0, noncentral, 0)
        if not noncentrality.requires_grad:
            return draw
        # The draw is discontinuous at the first arrival, so vega uses the derivative of the quantile function.
        draw = draw.detach()
        argument = (noncentrality.detach() * draw).clamp_min(1e-30).sqrt().numpy()
        with np.errstate(all="ignore"):
            ratio = special.ive(self._shape, argument) / special.ive(self._shape - 1, argument) / argument
        ratio = np.where(np.isfinite(ratio), ratio, 1 / (self._shape + np.hypot(self._shape, argument)))
        return draw + draw * to_tensor(ratio) * (noncentrality - noncentrality.detach())

    @property
    def independent_loading(self) -> float:
        return math.sqrt(1 - self.correlation**2)

    def scale_volatility(self, factor: float) -> Underlying:
        powers = {"variance": 2, "long_run_variance": 2, "volatility_of_variance": 1}
        return self.model_copy(update={name: getattr(self, name) * factor**power for name, power in powers.items()})

    def compute_variance_exposure(self, years: Tensor) -> Tensor:
        """Return the derivative of the expected integrated variance over `years` with respect to today's variance."""
        return -(-self.mean_reversion * years).expm1() / self.mean_reversion

    def forecast_variance(self, grid: Grid, path: Tensors, strike: float | None, expiry: int, dates: int) -> Tensor:
        years = grid.count_years(expiry, dates)
        excess = path["variance"][:dates] - self.long_run_variance
        return self.long_run_variance + excess * (self.compute_variance_exposure(years) / years)

    def compute_grid_variation(self, grid: Grid, path: Tensors) -> Tensor:
        c, years = self._compute_constants(grid), grid.count_years(grid.dates, grid.dates + 1)
        decayed_sum = (-self.mean_reversion * years).expm1() / math.expm1(-self.mean_reversion * grid.step)
        excess = path["variance"] - self.long_run_variance
        step_weight = c["start_weight"] + c["end_weight"] * c["decay"]
        return self.long_run_variance * years + excess * (step_weight * decayed_sum)

    def compute_exponents(self, s: Tensor, years: Tensor) -> tuple[Tensor, Tensor]:
        """Return A and B in the form of Albrecher and others (2007), which never crosses the logarithm's branch cut."""
        xi, quadratic = self.volatility_of_variance, s * s - s
        beta = self.mean_reversion - self.correlation * xi * s
        root = (beta * beta - xi**2 * quadratic).sqrt()
        limit, saturation = quadratic / (beta + root), -(-root * years).expm1()
        log_argument = xi**2 * limit * saturation / (2 * root)
        constant = self._shape * (xi**2 * limit * years / 2 - log_argument.log1p())
        return constant, quadratic * saturation / (2 * root * (1 + log_argument))

    def compute_grid_exponents(self, s: Tensor, grid: Grid, steps: int) -> tuple[Tensor, Tensor]:
        c, z = self._compute_constants(grid), s.numpy()
        constant, loading, quadratic = np.zeros_like(z), np.zeros_like(z), c["residual_share"] * (z * z - z) / 2
        for _ in range(steps):
            weight = loading + z * c["loading"] + quadratic * c["end_weight"]
            constant -= z * c["fixed_correction"] + self._shape * special.log1p(-2 * c["scale"] * weight)
            end_term = c["decay"] * weight / (1 - 2 * c["scale"] * weight)
            loading = end_term + quadratic * c["start_weight"] - z * c["variance_correction"]
        return torch.from_numpy(constant), torch.from_numpy(loading)


class Heston(StochasticVariance, frozen=True):
    """The model of Heston (1993), with exact variance steps and the martingale correction of Andersen (2008).

    The discretization bias comes from the trapezoid or left-point integrated variance; see `StochasticVariance`.
    """

    kind: Literal["heston"] = "heston"
    is_calibrated_to_quotes = True

    def compute_continuous_variation(self, path: Tensors, years: Tensor) -> Tensor:
        excess = path["variance"] - self.long_run_variance
        return self.long_run_variance * years + excess * self.compute_variance_exposure(years)


class _Jumps(Affine, frozen=True):
    """Adds compound Poisson jumps with normal log sizes to a diffusion, using the last normal and uniform draws."""

    jump_intensity: Annotated[float, Field(ge=0, le=1000)]
    jump_mean: Annotated[float, Field(ge=-2, le=2)]
    jump_volatility: Annotated[float, Field(ge=0, le=2)]

    @property
    def jump_compensator(self) -> float:
        return self.jump_intensity * math.expm1(self.jump_mean + self.jump_volatility**2 / 2)

    @property
    def _jump_variance(self) -> float:
        return self.jump_intensity * (self.jump_mean**2 + self.jump_volatility**2)

    def check_parameters(self, grid: Grid) -> None:
        super().check_parameters(grid)
        if self.jump_intensity * grid.step > _MAX_JUMPS_PER_STEP:
            cause = f"gives over {_MAX_JUMPS_PER_STEP:g} jumps per step; increase market.substeps"
            raise RequestError("jump_intensity", cause)

    def compute_coefficients(self, grid: Grid) -> dict[str, Tensor]:
        count_cdf = special.pdtr(np.arange(40), self.jump_intensity * grid.step)
        diffusion = super().compute_coefficients(grid)  # type: ignore[safe-super]
        return diffusion | {
            "count_cdf": to_tensor(count_cdf[: max(1, np.count_nonzero(count_cdf < 1 - 1e-15))]),
            "jump_mean": to_tensor(self.jump_mean),
            "jump_volatility": to_tensor(self.jump_volatility),
            "compensator": to_tensor(self.jump_compensator * grid.step),
        }

    def advance_state(self, c: Tensors, shocks: Shocks, state: Tensors) -> dict[str, Tensor]:
        next_state = super().advance_state(c, shocks, state)  # type: ignore[safe-super]
        count = (shocks.uniforms[-1] >= c["count_cdf"]).double().sum(1, keepdim=True)
        jump = count * c["jump_mean"] + count.sqrt() * c["jump_volatility"] * shocks.normals[-1]
        log_return = next_state["log_return"] + (jump - c["compensator"])
        return next_state | {"log_return": log_return, "accrued": next_state["accrued"] + jump * jump}

    def forecast_variance(self, grid: Grid, path: Tensors, strike: float | None, expiry: int, dates: int) -> Tensor:
        return super().forecast_variance(grid, path, strike, expiry, dates) + self._jump_variance  # type: ignore[safe-super]

    def compute_grid_variation(self, grid: Grid, path: Tensors) -> Tensor:
        rate = self._jump_variance + (self.jump_intensity * self.jump_mean) ** 2 * grid.step
        return super().compute_grid_variation(grid, path) + rate * grid.count_years(grid.dates, grid.dates + 1)

    def compute_exponents(self, s: Tensor, years: Tensor) -> tuple[Tensor, Tensor]:
        constant, loading = super().compute_exponents(s, years)  # type: ignore[safe-super]
        return constant + self._compute_jump_exponent(s) * years, loading

    def _compute_jump_exponent(self, s: Tensor) -> Tensor:
        log_mgf = s * self.jump_mean + s * s * (self.jump_volatility**2 / 2)
        return self.jump_intensity * (torch.complex(log_mgf.real.clamp(-200, 200), log_mgf.imag).exp() - 1)


class Merton(_Jumps, _Gbm, frozen=True):
    """The jump diffusion of Merton (1976). Each step draws its jump count and total jump: no discretization bias.

    `accrued` gains the square of a step's total jump, rather than the sum of its squared jumps.
    """

    kind: Literal["merton"] = "merton"
    normal_count, uniform_count = 2, 1


class Bates(_Jumps, StochasticVariance, frozen=True):
    """The model of Bates (1996): the scheme of `Heston`, with its bias, plus the exact jumps of `Merton`."""

    kind: Literal["bates"] = "bates"
    normal_count, uniform_count = 5, 3

    def compute_grid_exponents(self, s: Tensor, grid: Grid, steps: int) -> tuple[Tensor, Tensor]:
        constant, loading = StochasticVariance.compute_grid_exponents(self, s, grid, steps)
        return constant + self._compute_jump_exponent(s) * (steps * grid.step), loading
