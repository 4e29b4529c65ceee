"""JIVR: daily real-world dynamics of an index and five factors of its implied-volatility surface.

The model and its coefficients are the work of the authors credited in `jivr_coefficients.json`.
"""

import functools
import json
import math
from importlib import resources
from typing import Any, Literal

import numpy as np
import torch
from scipy import special
from torch import Tensor

from hedgerow_worker.errors import RequestError
from hedgerow_worker.market.dynamics import base
from hedgerow_worker.market.dynamics.base import Grid, Shocks, Tensors, Underlying, interpolate, to_tensor
from hedgerow_worker.numerics import black, fourier

_DATA: dict[str, Any] = json.loads(resources.files(__package__).joinpath("jivr_coefficients.json").read_text())
_CHANNELS: list[str] = _DATA["channel_order"]
_FACTORS = _CHANNELS[:-1]
_DAYS_PER_YEAR, _INITIAL_STATE = _DATA["market"]["days_per_year"], _DATA["initial_state"]
_MAX_SPOT_RATIO = 2.0


def evaluate_surface(factors: list[Tensor], log_forward_moneyness: Tensor, years: Tensor) -> Tensor:
    """Return the annual implied volatility of the five `factors` at log(forward / strike) and `years` to expiry."""
    parameters = _DATA["surface"]
    level, term_slope, moneyness_slope, smile, smirk = factors
    moneyness, log_maturity = log_forward_moneyness / years.sqrt(), (years / parameters["max_maturity_years"]).log()
    term = term_slope * (-(years / parameters["convexity_maturity_years"]).sqrt()).exp()
    skew = moneyness_slope * torch.where(moneyness >= 0, moneyness, moneyness.tanh())
    curvature = smile * (1 - (-(moneyness**2)).exp()) + smirk * (1 - (27 * moneyness.clamp(max=0) ** 3).exp())
    volatility: Tensor = level + term + skew + curvature * log_maturity
    return volatility.clamp_min(parameters["vol_floor"])


@functools.cache
def build_shock_quantiles() -> list[Tensor]:
    """Return each channel's standardized normal inverse Gaussian quantiles, at evenly spaced probabilities."""
    shocks, x = _DATA["shocks"], np.linspace(-30, 30, 120_001)
    low, high = shocks["probability_clip"]
    probabilities, tables = np.linspace(low, high, shocks["quantile_grid_points"]), []
    for skew, shape in zip(shocks["nig_skew"], shocks["nig_shape"], strict=True):
        alpha = math.hypot(shape, skew)
        distance = np.hypot(shape**3 / alpha**2, x + skew * shape**2 / alpha**2)
        density = special.k1(alpha * distance) / distance * np.exp(skew * x)
        tables.append(to_tensor(np.interp(probabilities, (density.cumsum() - density / 2) / density.sum(), x)))
    return tables


def _compute_cumulant(x: Tensor) -> Tensor:
    """Return log E[exp(x e)] for the return's shock e. It is NaN outside its domain, and that path is redrawn."""
    skew, shape = float(_DATA["shocks"]["nig_skew"][-1]), float(_DATA["shocks"]["nig_shape"][-1])
    alpha_squared = shape**2 + skew**2
    return shape**2 / alpha_squared * (shape**2 - skew * x - shape * (alpha_squared - (skew + x) ** 2).sqrt())


class Jivr(Underlying, frozen=True):
    """The JIVR model of Francois, Galarneau-Vincent, Gauthier and Godin, as used in arXiv:2504.06208.

    The scheme is the model's daily recursion, with normal inverse Gaussian shocks joined by a Gaussian copula, so it
    has no discretization bias. The tails are truncated: shock probabilities are clipped, and a path is redrawn if it
    has a NaN or a negative variance, or if it exceeds twice the initial spot.

    Options are marked by Black-Scholes on the simulated surface. Each variance in the state is the next day's. The
    authors' code and published results divide four long-run variances by 252 (`divided`); `annualised` omits that
    division, as the authors' variance history suggests.
    """

    kind: Literal["jivr"] = "jivr"
    dividend_yield: base.Rate = _DATA["market"]["dividend_yield"]
    level: base.Volatility = _INITIAL_STATE["factors"][0]
    variance_convention: Literal["divided", "annualised"] = "divided"

    normal_count, is_exact, has_pricing_measure = len(_CHANNELS), False, False
    has_internal_copula = True

    def check_parameters(self, grid: Grid) -> None:
        if not math.isclose(grid.step * _DAYS_PER_YEAR, 1):
            cause = f"jivr has daily steps, so dates_per_year times substeps must be {_DAYS_PER_YEAR}"
            raise RequestError("kind", cause)
        if self.drift is not None:
            raise RequestError("drift", "cannot be set, as jivr specifies the equity risk premium")

    def build_tables(self, grid: Grid) -> dict[str, Tensor]:
        return dict(zip(_CHANNELS, build_shock_quantiles(), strict=True))

    def compute_coefficients(self, grid: Grid) -> dict[str, Tensor]:
        return {"day": to_tensor(grid.step)}

    def build_initial_state(self, grid: Grid) -> dict[str, Tensor]:
        variances, shocks = (list(to_tensor(_INITIAL_STATE[name])) for name in ("variances", "last_shocks"))
        state = {"log_return": to_tensor(0), "last_term_slope": to_tensor(_INITIAL_STATE["term_slope_previous_day"])}
        return {**state, **self._build_surface_state(self._initial_factors, variances, shocks)}

    def advance_state(self, c: Tensors, shocks: Shocks, state: Tensors) -> dict[str, Tensor]:
        low, high = _DATA["shocks"]["probability_clip"]
        cholesky_factor = np.linalg.cholesky(_DATA["shocks"]["copula_correlation"]).tolist()
        draws = []
        for name, weights in zip(_CHANNELS, cholesky_factor, strict=True):
            normal = sum(weight * shock for weight, shock in zip(weights, shocks.normals, strict=True) if weight)
            probability = 0.5 + 0.5 * torch.erf(normal * 0.5**0.5)
            draws.append(interpolate(c[name], (probability - low) * ((len(c[name]) - 1) / (high - low))))
        variances = [state[f"{name}_variance"] for name in _CHANNELS]
        *deviations, spot_deviation = [(variance * c["day"]).sqrt() for variance in variances]

        mean, factors = _DATA["factor_mean"], []
        for intercept, row, scale, draw in zip(mean["intercept"], mean["transition"], deviations, draws, strict=False):
            lag_terms = (weight * state[name] for weight, name in zip(row, _FACTORS, strict=True) if weight)
            factors.append(sum(lag_terms, scale * draw + intercept))
        factors[1] = factors[1] + mean["term_slope_second_lag"] * state["last_term_slope"]

        price = _DATA["equity_risk_price"]
        premium = _compute_cumulant(-price * spot_deviation) - _compute_cumulant((1 - price) * spot_deviation)
        log_return = state["log_return"] + premium + spot_deviation * draws[-1]
        surface_state = self._build_surface_state(factors, variances, draws)
        return {"log_return": log_return, "last_term_slope": state["term_slope"], **surface_state}

    @property
    def _initial_factors(self) -> list[Tensor]:
        return [to_tensor(self.level), *to_tensor(_INITIAL_STATE["factors"][1:])]

    def _build_surface_state(self, factors: list[Tensor], variances: list[Tensor], shocks: list[Tensor]) -> Tensors:
        """Return `factors` by name, and each channel's next variance after `shocks`."""
        rule, state = _DATA["variance"], dict(zip(_FACTORS, factors, strict=True))
        at_the_money = evaluate_surface(factors, to_tensor(0), to_tensor(_DATA["surface"]["anchor_maturity_years"]))
        divisor = _DAYS_PER_YEAR if self.variance_convention == "divided" else 1
        for index, (name, variance, shock) in enumerate(zip(_CHANNELS, variances, shocks, strict=True)):
            multiple = rule["atm_vol_multiple"][index]
            target = rule["long_run_vol"][index] ** 2 / divisor if multiple is None else (multiple * at_the_money) ** 2
            impact = rule["shock_weight"][index] * (shock * shock - 1 - 2 * rule["asymmetry"][index] * shock)
            state[f"{name}_variance"] = target + rule["persistence"][index] * (variance - target) + impact * variance
        return state

    @property
    def initial_volatility(self) -> float:
        return self.level

    def with_volatility(self, volatility: Tensor) -> Underlying:
        return self.model_copy(update={"level": volatility})

    def price_european(self, payoff: fourier.Payoff, forward: Tensor, strike: Tensor, years: Tensor) -> Tensor:
        """Return Black-Scholes call prices. The implied volatility is held constant in spot and time derivatives."""
        volatility = evaluate_surface(self._initial_factors, (forward.detach() / strike).log(), years.detach())
        return black.price_vanilla("call", forward, strike, volatility**2 * years)

    def find_invalid_paths(self, path: Tensors) -> Tensor:
        min_variance = torch.stack([path[f"{name}_variance"].amin(0) for name in _CHANNELS]).amin(0)
        return ~((path["spot"].amax(0) <= _MAX_SPOT_RATIO * self.spot) & (min_variance >= 0))

    def get_factors(self, path: Tensors) -> dict[str, Tensor]:
        volatilities = {f"{name}_volatility": path[f"{name}_variance"].sqrt() for name in _CHANNELS}
        return {name: path[name] for name in _FACTORS} | volatilities

    def forecast_variance(self, grid: Grid, path: Tensors, strike: float | None, expiry: int, dates: int) -> Tensor:
        years, spots = grid.count_years(expiry, dates), path["spot"][:dates]
        moneyness = to_tensor(0) if strike is None else (self.compute_forward(grid, spots, years) / strike).log()
        return evaluate_surface([path[name][:dates] for name in _FACTORS], moneyness, years) ** 2

    def price_calls(self, grid: Grid, path: Tensors, strike: float, expiry: int, dates: int) -> Tensor:
        years = grid.count_years(expiry, dates)
        variance = self.forecast_variance(grid, path, strike, expiry, dates) * years
        return black.price_vanilla("call", self.compute_forward(grid, path["spot"][:dates], years), strike, variance)
