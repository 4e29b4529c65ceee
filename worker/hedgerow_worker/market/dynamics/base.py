"""The interface of one underlying's dynamics: a branch-free simulation step, and the prices that it supports."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from hedgerow_worker.errors import RequestError
from hedgerow_worker.numerics.fourier import Payoff
from hedgerow_worker.spec import Spec

Tensors = Mapping[str, Tensor]

Rate = Annotated[float, Field(ge=-1, le=1)]
Volatility = Annotated[float, Field(ge=0, le=5)]
Correlation = Annotated[float, Field(gt=-1, lt=1)]


@dataclass(frozen=True)
class Grid:
    """`dates` trading intervals of `interval` years, each simulated in `substeps` steps, at the annual `rate`."""

    dates: int
    interval: float
    substeps: int
    rate: float

    @property
    def steps(self) -> int:
        """The number of simulation steps."""
        return self.dates * self.substeps

    @property
    def step(self) -> float:
        """The length of one simulation step in years."""
        return self.interval / self.substeps

    def count_years(self, expiry: int, dates: int) -> Tensor:
        """Return the years [dates, 1] from each of the first `dates` dates to the date `expiry`."""
        return (expiry - torch.arange(dates, dtype=torch.float64)[:, None]) * self.interval


@dataclass(frozen=True)
class Shocks:
    """One step's random draws, each [paths, 1]. Only `normals[0]` is correlated with other underlyings."""

    normals: Sequence[Tensor]
    uniforms: Sequence[Tensor]


def to_tensor(value: object) -> Tensor:
    """Convert `value` to a float64 tensor. A parameter is a float, or a tensor while Greeks are computed."""
    return torch.as_tensor(value, dtype=torch.float64)


def interpolate(table: Tensor, position: Tensor) -> Tensor:
    """Interpolate the vector `table` linearly at the fractional index `position`, clamped to its range."""
    position = position.clamp(0, len(table) - 1)
    index = position.floor().clamp(max=len(table) - 2)
    low, high = table.take(index.long()), table.take((index + 1).long())
    return low + (position - index) * (high - low)


class Underlying(Spec, frozen=True):
    """The dynamics of one underlying. A path maps each state name, and `spot`, to a tensor [dates + 1, paths].

    The state's `log_return` excludes the drift, so its exponential is a martingale in every risk-neutral model.
    """

    kind: str
    name: str | None = None
    spot: Annotated[float, Field(ge=1e-9, le=1e12)] = 100.0
    dividend_yield: Rate = 0.0
    drift: Rate | None = None

    normal_count: ClassVar[int] = 1
    uniform_count: ClassVar[int] = 0
    """The numbers of normal and uniform draws that one step consumes."""
    is_exact: ClassVar[bool] = True
    """Whether a step of any length has the model's exact distribution."""
    has_pricing_measure: ClassVar[bool] = True
    has_hidden_factors: ClassVar[bool] = False
    has_internal_copula: ClassVar[bool] = False
    has_affine_variance: ClassVar[bool] = False
    """Whether the variance is a square-root process, whose exposure the model hedge can cancel."""
    is_filterable: ClassVar[bool] = False
    """Whether past spots determine the volatility."""
    is_lognormal: ClassVar[bool] = False
    is_calibrated_to_quotes: ClassVar[bool] = False
    """Whether `calibrate_heston` fits all of its parameters."""

    @property
    def dividends_by_date(self) -> dict[int, float]:
        """The cash dividend per share by ex-dividend date. The spot at that date is net of it."""
        return {}

    def check_parameters(self, grid: Grid) -> None:
        """Raise `RequestError` if the parameters are inconsistent with each other or with `grid`."""

    def build_tables(self, grid: Grid) -> dict[str, Tensor]:
        """Return the lookup vectors that `advance_state` reads."""
        return {}

    @abstractmethod
    def compute_coefficients(self, grid: Grid) -> dict[str, Tensor]:
        """Return the constants of `advance_state`: scalars, vectors, or [steps + 1, 1] if they depend on time."""

    def build_initial_state(self, grid: Grid) -> dict[str, Tensor]:
        """Return the state at date 0. `accrued` is the realized quadratic variation, which a variance swap pays."""
        return {"log_return": to_tensor(0), "accrued": to_tensor(0)}

    @abstractmethod
    def advance_state(self, c: Tensors, shocks: Shocks, state: Tensors) -> dict[str, Tensor]:
        """Return `state` after one simulation step. `c` has the coefficients and the lookup tables."""

    @property
    def independent_loading(self) -> float:
        """The loading of the spot's Brownian motion on `normals[0]`, the part that is independent of the variance."""
        return 1.0

    @property
    @abstractmethod
    def initial_volatility(self) -> float:
        """The annual volatility at date 0, with respect to which vega is computed."""

    @abstractmethod
    def with_volatility(self, volatility: Tensor) -> Underlying:
        """Return a copy whose `initial_volatility` is `volatility`."""

    def scale_volatility(self, factor: float) -> Underlying:
        """Return a copy whose volatility is multiplied by `factor`."""
        return self.with_volatility(self.initial_volatility * factor)  # type: ignore[arg-type]

    def build_state(self, factors: Tensors) -> dict[str, Tensor]:
        """Return the state entries for which `get_factors` returns `factors`."""
        return {
            name.replace("volatility", "variance"): values**2 if name.endswith("volatility") else values
            for name, values in factors.items()
        }

    def find_invalid_paths(self, path: Tensors) -> Tensor | None:
        """Return a mask [paths] of the paths to redraw, or None if the model never rejects a path."""
        return None

    def get_factors(self, path: Tensors) -> dict[str, Tensor]:
        """Return the observable volatility factors of `path` by name."""
        return {}

    @abstractmethod
    def forecast_variance(self, grid: Grid, path: Tensors, strike: float | None, expiry: int, dates: int) -> Tensor:
        """Return the annual Black-Scholes variance of an option at each of the first `dates` dates."""

    def price_european(self, payoff: Payoff, forward: Tensor, strike: Tensor, years: Tensor) -> Tensor:
        """Return undiscounted call or digital call prices at date 0; tensors are [options]. See `pricing.dispatch`."""
        raise NotImplementedError

    def price_calls(self, grid: Grid, path: Tensors, strike: float, expiry: int, dates: int) -> Tensor:
        """Return a call's undiscounted prices [dates, paths] at the first `dates` dates, all before `expiry`."""
        raise NotImplementedError

    def compute_grid_variation(self, grid: Grid, path: Tensors) -> Tensor:
        """Return the expected remaining increase of `accrued` at each date, under the simulation scheme."""
        raise RequestError("", f"a variance swap cannot be marked in the {self.kind} model")

    def compute_continuous_variation(self, path: Tensors, years: Tensor) -> Tensor:
        """Return the expected quadratic variation over the next `years` [dates + 1, 1] in continuous time."""
        raise RequestError("remaining", "can be continuous only in the heston model")

    def filter_volatility(self, grid: Grid, spots: Tensor) -> float:
        """Return the volatility after `spots` [steps + 1], if `is_filterable`."""
        raise NotImplementedError

    def compute_forward(self, grid: Grid, spot: Tensor, years: Tensor) -> Tensor:
        """Return the forward `years` ahead of `spot`, ignoring cash dividends."""
        return spot * ((grid.rate - self.dividend_yield) * years).exp()


class VarianceDriven(Underlying, frozen=True):
    """Dynamics whose one observable factor is the annual variance, which starts at `variance`."""

    variance: float

    def build_initial_state(self, grid: Grid) -> dict[str, Tensor]:
        return super().build_initial_state(grid) | {"variance": to_tensor(self.variance)}

    @property
    def initial_volatility(self) -> float:
        return math.sqrt(self.variance)

    def with_volatility(self, volatility: Tensor) -> Underlying:
        return self.model_copy(update={"variance": volatility**2})

    def get_factors(self, path: Tensors) -> dict[str, Tensor]:
        return {"volatility": path["variance"].sqrt()}
