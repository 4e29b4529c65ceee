"""A market: a time grid, an interest rate and one or more correlated underlyings."""

import datetime
import math
from functools import cached_property
from typing import Annotated

import numpy as np
import torch
from pydantic import AfterValidator, Field
from torch import Tensor

from hedgerow_worker.errors import RequestError, format_unknown_name, prefix_error_field
from hedgerow_worker.market.dynamics.affine import Bates, Gbm, Heston, Merton
from hedgerow_worker.market.dynamics.base import Grid, Rate, Shocks, Tensors, Underlying, to_tensor
from hedgerow_worker.market.dynamics.garch import Garch
from hedgerow_worker.market.dynamics.jivr import Jivr
from hedgerow_worker.market.dynamics.rough_bergomi import RoughBergomi
from hedgerow_worker.spec import Spec, require_length

AnyUnderlying = Annotated[Gbm | Heston | Merton | Bates | RoughBergomi | Jivr | Garch, Field(discriminator="kind")]

Day = Annotated[str, AfterValidator(lambda text: datetime.date.fromisoformat(text).isoformat())]

MAX_STEPS, MAX_YEARS = 20_000, 50
_MIN_STEPS_PER_YEAR = 250  # Sets the default `substeps` of inexact schemes, whose bias grows with the step length.


class Market(Spec, frozen=True):
    """Correlated underlyings on one time grid. Rates are annual and continuously compounded.

    The keys of tables, coefficients and states are those of each underlying, prefixed by its index and a dot.
    """

    dates: Annotated[int, Field(ge=1, le=5000)]
    dates_per_year: Annotated[float, Field(gt=0, le=1e6)] = 252.0
    substeps: Annotated[int, Field(ge=1)] | None = None
    rate: Rate = 0.0
    borrowing_rate: Rate | None = None
    trading_days: tuple[Day, ...] | None = None
    underlyings: Annotated[tuple[AnyUnderlying, ...], Field(min_length=1, max_length=64)]
    correlation: tuple[Annotated[float, Field(ge=-1, le=1)], ...] | None = None

    @property
    def grid(self) -> Grid:
        """The time grid, with the default number of substeps if `substeps` is None."""
        is_exact = all(model.is_exact for model in self.underlyings)
        substeps = self.substeps or (1 if is_exact else math.ceil(_MIN_STEPS_PER_YEAR / self.dates_per_year))
        return Grid(self.dates, 1 / self.dates_per_year, substeps, self.rate)

    @cached_property
    def names(self) -> list[str]:
        """Each underlying's name. The default is `stock`, or `stock1`, `stock2` and so on if there are several."""
        is_single = len(self.underlyings) == 1
        return [model.name or f"stock{'' if is_single else index + 1}" for index, model in enumerate(self.underlyings)]

    @property
    def is_risk_neutral(self) -> bool:
        """Whether every underlying is simulated under the pricing measure."""
        return all(model.has_pricing_measure and model.drift in (None, self.rate) for model in self.underlyings)

    def to_risk_neutral(self) -> Market:
        """Return a copy in which every underlying's drift is `rate`."""
        return self.with_underlyings([model.model_copy(update={"drift": None}) for model in self.underlyings])

    def with_underlyings(self, underlyings: list[Underlying]) -> Market:
        """Return a copy with `underlyings` replaced, without validation."""
        return self.model_copy(update={"underlyings": tuple(underlyings)})

    def select_underlyings(self, legs: list[int]) -> Market:
        """Return the market of the underlyings at the indices `legs`, in that order, on the same grid."""
        models = tuple(self.underlyings[leg].model_copy(update={"name": self.names[leg]}) for leg in legs)
        correlation = self.correlation and tuple(self.build_correlations()[legs][:, legs].flatten().tolist())
        fields = self.model_dump(include={"dates", "dates_per_year", "rate"})
        fields.update(substeps=self.grid.substeps, underlyings=models, correlation=correlation)
        return Market.model_construct(**fields)

    def get_index(self, name: str | None) -> int:
        """Return the index of the underlying `name`, which may be None if there is only one."""
        if name is None and len(self.names) > 1:
            raise RequestError("underlying", f"is required, as the market has several: {', '.join(self.names)}")
        if name is not None and name not in self.names:
            raise RequestError("underlying", format_unknown_name(name, self.names))
        return self.names.index(name or self.names[0])

    def compute_forwards(self, leg: int, last_date: int) -> Tensor:
        """Return an underlying's forward at each date from 0 to `last_date`, as [dates, 1], ignoring cash dividends."""
        model, years = self.underlyings[leg], self.grid.count_years(last_date, last_date + 1).flip(0)
        return model.compute_forward(self.grid, torch.full_like(years, model.spot), years)

    def check_consistency(self) -> None:
        """Raise `RequestError` if fields are inconsistent, or if the grid exceeds `MAX_STEPS` or `MAX_YEARS`."""
        if self.grid.steps > MAX_STEPS:
            raise RequestError("substeps", f"multiplied by dates must be at most {MAX_STEPS:,}")
        if self.dates / self.dates_per_year > MAX_YEARS:
            raise RequestError("dates", f"divided by dates_per_year must be at most {MAX_YEARS} years")
        if self.borrowing_rate is not None and self.borrowing_rate < self.rate:
            raise RequestError("borrowing_rate", f"must be at least the lending rate, {self.rate:g}")
        require_length("trading_days", self.trading_days, self.dates + 1, "one for each date from 0 to the last")
        if self.trading_days and list(self.trading_days) != sorted(set(self.trading_days)):
            raise RequestError("trading_days", "must be strictly increasing")
        for index, model in enumerate(self.underlyings):
            with prefix_error_field(f"underlyings[{index}]"):
                model.check_parameters(self.grid)
                if self.names[index] in self.names[:index]:
                    raise RequestError("name", f"{self.names[index]!r} is used twice")
                if model.has_internal_copula and len(self.underlyings) > 1:
                    raise RequestError("kind", f"{model.kind} has a copula, so it must be the only underlying")
        self._factor_correlations()

    def build_correlations(self) -> Tensor:
        """Return the correlation matrix of the spots' Brownian motions. A single `correlation` applies to all pairs."""
        count, entries = len(self.underlyings), self.correlation or (0.0,)
        if len(entries) == 1:
            return torch.full((count, count), entries[0], dtype=torch.float64).fill_diagonal_(1)
        require_length("correlation", entries, count * count, "the matrix by rows; or one for all pairs")
        matrix = to_tensor(entries).view(count, count)
        if not (torch.allclose(matrix, matrix.T, atol=1e-12) and bool((matrix.diagonal() == 1).all())):
            raise RequestError("correlation", "must be symmetric, with ones on its diagonal")
        return matrix

    def _factor_correlations(self) -> list[list[float]]:
        """Return the Cholesky factor that, applied to each underlying's `normals[0]`, gives the spots' correlations."""
        loadings = to_tensor([model.independent_loading for model in self.underlyings])
        matrix = (self.build_correlations() / torch.outer(loadings, loadings)).fill_diagonal_(1).numpy()
        try:
            return np.linalg.cholesky(matrix + 1e-14 * np.eye(len(matrix))).tolist()  # type: ignore[no-any-return]
        except np.linalg.LinAlgError:
            limit = float(loadings.sort().values[:2].prod())
            detail = f" given the spot-variance correlations, which limit one pair to {limit:.2f}" if limit < 1 else ""
            raise RequestError("correlation", f"is not positive semidefinite{detail}") from None

    @property
    def draw_count(self) -> int:
        """The number of uniform draws per step: two for each pair of normals, plus the underlyings' uniforms."""
        pair_count = math.ceil(sum(model.normal_count for model in self.underlyings) / 2)
        return 2 * pair_count + sum(model.uniform_count for model in self.underlyings)

    def build_tables(self) -> dict[str, Tensor]:
        """Return the lookup vectors of all underlyings."""
        return _add_prefixes([model.build_tables(self.grid) for model in self.underlyings])

    def build_initial_state(self) -> dict[str, Tensor]:
        """Return the state of all underlyings at date 0.

        With cash dividends, `paid` is their running sum, and `dividend_drag` the log of the fraction of the spot that
        remains after them.
        """
        states = [model.build_initial_state(self.grid) for model in self.underlyings]
        for model, state in zip(self.underlyings, states, strict=True):
            if model.dividends_by_date:
                state |= {"paid": to_tensor(0), "dividend_drag": to_tensor(0)}
        return _add_prefixes(states)

    def compute_coefficients(self) -> dict[str, Tensor]:
        """Return the constants of all underlyings. `trend` [steps + 1, 1] is the cumulative drift of the log spot."""
        grid, parts = self.grid, []
        for model, cholesky_row in zip(self.underlyings, self._factor_correlations(), strict=True):
            growth = (self.rate if model.drift is None else model.drift) - model.dividend_yield
            trend = growth * grid.step * torch.arange(grid.steps + 1, dtype=torch.float64)[:, None]
            constants = {"trend": trend, "initial_spot": to_tensor(model.spot), "cholesky_row": to_tensor(cholesky_row)}
            if model.dividends_by_date:
                amounts = torch.zeros_like(trend)
                for date, amount in model.dividends_by_date.items():
                    amounts[date * grid.substeps - 1 :][:1] = amount
                constants |= {"dividend": amounts, "next_trend": trend + growth * grid.step}
            parts.append(model.compute_coefficients(grid) | constants)
        return _add_prefixes(parts)

    def advance_state(self, constants: Tensors, uniforms: list[Tensor], state: Tensors) -> dict[str, Tensor]:
        """Return the next state, with each underlying's `compute_spot` before the step. It consumes `uniforms`."""
        normals: list[Tensor] = []
        while len(normals) < sum(model.normal_count for model in self.underlyings):  # Box and Muller (1958).
            radius, angle = (-2 * (1 - uniforms.pop()).log()).sqrt(), 2 * math.pi * uniforms.pop()
            normals += [radius * angle.cos(), radius * angle.sin()]
        spot_normals, parts = [normals.pop(0) for _ in self.underlyings], []
        for index, model in enumerate(self.underlyings):
            c, before = strip_prefix(constants, index), strip_prefix(state, index)
            terms = (c["cholesky_row"][other] * spot_normals[other] for other in range(index) if self.correlation)
            model_normals = [sum(terms, c["cholesky_row"][index] * spot_normals[index])]
            model_normals += [normals.pop(0) for _ in range(model.normal_count - 1)]
            shocks = Shocks(model_normals, [uniforms.pop() for _ in range(model.uniform_count)])
            after = model.advance_state(c, shocks, before)
            dividend_state = _pay_dividend(c, before, after) if "paid" in before else {}
            parts.append(after | compute_spot(c, before) | dividend_state)
        return _add_prefixes(parts)


def compute_spot(c: Tensors, state: Tensors) -> dict[str, Tensor]:
    """Return `spot` and `log_spot`, the log of spot over initial spot, from one underlying's constants and state."""
    log_spot = c["trend"] + state["log_return"] + state.get("dividend_drag", 0)
    return {"log_spot": log_spot, "spot": c["initial_spot"] * log_spot.exp()}


def _pay_dividend(c: Tensors, before: Tensors, after: Tensors) -> dict[str, Tensor]:
    """Return the dividend state after a step. A payment is capped at 99.9% of the spot, which stays positive."""
    spot = compute_spot({**c, "trend": c["next_trend"]}, {**before, **after})["spot"]
    fraction = (c["dividend"] / spot).clamp_max(0.999)
    return {"paid": before["paid"] + fraction * spot, "dividend_drag": before["dividend_drag"] + (-fraction).log1p()}


def _add_prefixes(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {f"{index}.{name}": value for index, part in enumerate(parts) for name, value in part.items()}


def strip_prefix(tensors: Tensors, index: int) -> dict[str, Tensor]:
    """Return the entries of `tensors` for the underlying at `index`, without their key prefix."""
    prefix = f"{index}."
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
