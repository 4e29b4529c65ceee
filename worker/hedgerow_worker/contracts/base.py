"""The interface of a position: its payoff, its path statistic, its Black-Scholes value and its price bounds.

`compute_value` supplies the Greeks of the classical hedges. For path-dependent and multi-asset contracts it is a
closed-form approximation, which pricing does not use.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from hedgerow_worker.contracts.price_bounds import BoundInputs, PriceBounds
from hedgerow_worker.errors import RequestError
from hedgerow_worker.market.dynamics.base import Underlying
from hedgerow_worker.market.market import Market
from hedgerow_worker.numerics import black
from hedgerow_worker.spec import Positive, Spec

# Discrete monitoring of a level is approximated by continuous monitoring of one that is this many one-interval standard
# deviations further from the spot (Broadie, Glasserman and Kou, 1997).
MONITORING_SHIFT = 0.5826


@dataclass(frozen=True)
class FixingPaths:
    """The spots of a position's legs from date 0 to its expiry, each [expiry + 1, paths], `interval` years apart.

    A positive `smoothing`, in log spot, replaces each discontinuity of a payoff with a sigmoid of that width, so that
    the payoff is differentiable.
    """

    spots: Sequence[Tensor]
    interval: float
    smoothing: float = 0.0

    @property
    def spot(self) -> Tensor:
        """The spots of the first leg."""
        return self.spots[0]

    def compute_indicator(self, level: Tensor, threshold: float, tie_value: float) -> Tensor:
        """Return 1 where `level` exceeds `threshold`, 0 where it is less, and `tie_value` where they are equal."""
        if self.smoothing:
            return ((level / threshold).log() / self.smoothing).sigmoid()
        return torch.heaviside(level.detach() - threshold, level.new_tensor(tie_value))


@dataclass(frozen=True)
class BlackScholesInputs:
    """The inputs of the Black-Scholes formulas at each date before expiry, as [expiry, paths] or [expiry, 1].

    `statistic` includes that date's fixing, and `years` is the time to expiry. For each leg, `carries` is the rate less
    the dividend yield, and `variance_rates(strike)` is the annual variance at `strike`, or at the money for None.
    """

    spots: Sequence[Tensor]
    statistic: Tensor
    years: Tensor
    interval: float
    carries: Sequence[float]
    variance_rates: Callable[[float | None], Sequence[Tensor]]
    correlations: Tensor

    @property
    def forwards(self) -> list[Tensor]:
        """Each leg's forward to the expiry."""
        return [spot * (carry * self.years).exp() for spot, carry in zip(self.spots, self.carries, strict=True)]

    def compute_variance(self, strike: float | None) -> Tensor:
        """Return the first leg's total variance of the log spot to expiry, as implied at `strike`."""
        return self.variance_rates(strike)[0] * self.years


class Position(Spec, frozen=True):
    """`quantity` times `multiplier` units of a contract; a negative `quantity` is a short position.

    A subclass must implement `get_legs`, `compute_payoff` and `compute_value`.
    """

    kind: str
    quantity: float
    multiplier: Positive = 1.0
    expiry: int | None = None

    is_path_dependent: ClassVar[bool] = True
    has_cash_notional: ClassVar[bool] = False
    """Whether a unit is an amount of cash rather than a share."""
    allows_negative_strike: ClassVar[bool] = False
    is_symmetric: ClassVar[bool] = False
    """Whether the payoff depends only on the sorted spots."""

    @property
    def owed_units(self) -> float:
        """The number of units that the book owes, which is positive for a short position."""
        return -self.quantity * self.multiplier

    @property
    def is_exercisable(self) -> bool:
        """Whether it may be exercised before its expiry."""
        return False

    @property
    def is_american(self) -> bool:
        """Whether it may be exercised at any time, not only on specified dates."""
        return False

    @property
    def option_count(self) -> int:
        """The number of calls or puts in one unit: 2 for a straddle, otherwise 1."""
        return 1

    @property
    def smile_strike(self) -> float | None:
        """The strike whose implied volatility drives its value, or None for at the money."""
        return self.get_term("strike")

    @property
    def vega_netting_key(self) -> str:
        """Positions with equal keys, strikes and expiries have the same vega per option."""
        return self.model_dump_json(exclude={"quantity"})

    def get_term(self, name: str) -> float | None:
        """Return the numeric field `name`, or None if the contract has no such term."""
        return dict(self).get(name)

    def to_unit(self) -> Self:
        """Return one bought unit of the same contract."""
        return self.model_copy(update={"quantity": 1, "multiplier": 1})

    def list_exercise_dates(self, market: Market) -> tuple[int, ...]:
        """Return the exercise dates in ascending order, ending with the expiry; empty without early exercise."""
        return ()

    def compute_terms(self, spots: Tensor) -> Tensor:
        """Return each leg's term [..., legs] in the level, for `spots` [..., legs]."""
        return spots

    def compute_level(self, spots: Tensor) -> Tensor:
        """Return the level [..., 1] that is compared with the strike, for `spots` [..., legs]."""
        return self.compute_terms(spots).sum(-1, keepdim=True)

    def compute_intrinsic(self, spots: Tensor) -> Tensor:
        """Return one unit's payoff [..., 1] on exercise at `spots` [..., legs]."""
        raise NotImplementedError

    def get_expiry(self, market: Market) -> int:
        """Return the expiry's date index, by default the market's last date."""
        return market.dates if self.expiry is None else self.expiry

    @abstractmethod
    def get_legs(self, market: Market) -> list[int]:
        """Return the indices of its underlyings in `market`."""

    def get_dynamics(self, market: Market) -> Underlying:
        """Return the model of the first leg."""
        return market.underlyings[self.get_legs(market)[0]]

    def check_terms(self, market: Market, earliest_expiry: int) -> None:
        """Raise `RequestError` if a term is invalid in `market`, or the expiry is before `earliest_expiry`."""
        self.get_legs(market)
        earliest = max(earliest_expiry, self.is_path_dependent, self.is_exercisable)
        if not earliest <= self.get_expiry(market) <= market.dates:
            raise RequestError("expiry", f"must be a date from {earliest} to market.dates, {market.dates}")

    def check_units(self, market: Market) -> None:
        """Raise `RequestError` if a term appears to be in the wrong unit. A stored policy's book is not checked."""

    def compute_statistic(self, fixings: FixingPaths) -> tuple[str, Tensor] | None:
        """Return the name and values [expiry + 1, paths] of the path statistic that becomes a policy feature, if any.

        The name must include every term on which the values depend.
        """
        return None

    @abstractmethod
    def compute_payoff(self, fixings: FixingPaths) -> Tensor:
        """Return one unit's payoff [paths] at expiry."""

    @abstractmethod
    def compute_value(self, inputs: BlackScholesInputs) -> Tensor:
        """Return one unit's undiscounted expected payoff [expiry, paths] in the Black-Scholes model."""

    def compute_forward_greeks(self, inputs: BlackScholesInputs, with_gamma: bool) -> list[Tensor]:
        """Return the value and its forward derivatives in closed form, or an empty list to use autograd."""
        return []

    def compute_bounds(self, market: Market, is_continuous: bool = False) -> PriceBounds:
        """Return model-free bounds on one unit's price. With `is_continuous`, it can also be exercised today."""
        expiry = self.get_expiry(market)
        dates = torch.tensor([0] * is_continuous + list(self.list_exercise_dates(market) or [expiry]))
        forwards = [market.compute_forwards(leg, expiry) for leg in self.get_legs(market)]
        discounts = (-market.rate * market.grid.interval * dates.double()).exp()
        return self.bound_price(BoundInputs(market, forwards, dates, discounts))

    def bound_price(self, inputs: BoundInputs) -> PriceBounds:
        """Derive the bounds from the forwards. By default there are none, and the payoff may grow with the spots."""
        notional = inputs.discount * sum(float(forwards[-1]) for forwards in inputs.forwards)
        return PriceBounds(-math.inf, math.inf, notional, notional)

    def compute_forward_payoff(self, inputs: BoundInputs) -> Tensor:
        """Return the payoff along the forwards, a lower bound on the expected payoff if that is convex."""
        return self.compute_payoff(FixingPaths(inputs.forwards, inputs.market.grid.interval))

    def to_european(self) -> Position | None:
        """Return the contract without early exercise, if a formula for that may bound its price from below."""
        return None

    def to_put(self) -> Self:
        """Return the put with the same terms. It is called only if `has_bounded_put` may be true."""
        return self.model_copy(update={"right": "put"})

    def has_bounded_put(self, market: Market, is_undersampled: np.ndarray) -> bool:
        """Whether it is puts plus a linear payoff, and they depend on no tail in `is_undersampled` [dates, legs]."""
        return False


class SingleAssetPosition(Position, frozen=True):
    """A position on one underlying, whose name is optional if the market has only one."""

    underlying: str | None = None

    def get_legs(self, market: Market) -> list[int]:
        return [market.get_index(self.underlying)]


class CallPutPosition(Position, frozen=True):
    """A call, a put or a straddle, for which put-call parity holds."""

    right: black.Right

    @property
    def option_count(self) -> int:
        return 2 if self.right == "straddle" else 1

    def has_bounded_put(self, market: Market, is_undersampled: np.ndarray) -> bool:
        return not self.to_put().compute_bounds(market).stock_part


class Vanilla(CallPutPosition, frozen=True):
    """Pays the vanilla payoff of `compute_level` at the expiry, or on exercise at one of `exercise_dates`."""

    strike: float
    exercise_dates: tuple[int, ...] | None = None
    is_path_dependent = False

    @property
    def is_exercisable(self) -> bool:
        return self.is_american or bool(self.exercise_dates)

    def list_exercise_dates(self, market: Market) -> tuple[int, ...]:
        dates = range(1, self.get_expiry(market)) if self.is_american else self.exercise_dates or ()
        return tuple(sorted({*dates, self.get_expiry(market)})) if self.is_exercisable else ()

    def check_terms(self, market: Market, earliest_expiry: int) -> None:
        super().check_terms(market, earliest_expiry)
        expiry = self.get_expiry(market)
        for index, date in enumerate(self.exercise_dates or ()):
            if not 1 <= date <= expiry:
                raise RequestError(f"exercise_dates[{index}]", f"must be from 1 to the expiry, {expiry}")

    def compute_intrinsic(self, spots: Tensor) -> Tensor:
        return black.compute_payoff(self.right, self.compute_level(spots), self.strike)

    def bound_price(self, inputs: BoundInputs) -> PriceBounds:
        spots = torch.cat(inputs.forwards, 1)[inputs.dates]
        floors = self.bound_payoffs(inputs, spots)
        return inputs.bound_option(self.right, self.strike, floors, self.compute_terms(spots))

    def bound_payoffs(self, inputs: BoundInputs, forwards: Tensor) -> Tensor:
        """Return a lower bound [dates] on the expected payoff at `forwards` [dates, legs], by Jensen's inequality."""
        return self.compute_intrinsic(forwards)[:, 0]
