"""Hedge instruments and their marks along a path."""

import math
from abc import abstractmethod
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from hedgerow_worker.account.trading import TradingRules
from hedgerow_worker.contracts.base import FixingPaths, Position
from hedgerow_worker.contracts.payoffs.option import Option
from hedgerow_worker.contracts.payoffs.variance_swap import VarianceSwap
from hedgerow_worker.errors import RequestError
from hedgerow_worker.market.dynamics.base import Tensors
from hedgerow_worker.market.market import Market
from hedgerow_worker.numerics import black
from hedgerow_worker.pricing.dispatch import require_path_pricer
from hedgerow_worker.spec import Fraction, Positive

_MAX_OPTION_YEARS = 30


HedgedRisk = Literal["delta", "gamma", "variance"]
"""The exposure that a classical hedge cancels with an instrument: a stock, an option or a variance claim."""


class Instrument(TradingRules, frozen=True):
    """A tradable hedge. Its costs are fractions of the value traded, and `holding` is its initial units."""

    kind: str
    underlying: str | None = None
    trading_cost: Fraction = 0.0
    liquidation_cost: Fraction = 0.0
    holding: float | None = None

    hedged_risk: ClassVar[HedgedRisk]

    @property
    def has_costs(self) -> bool:
        """Whether trading or liquidating it has any cost."""
        return bool(self.trading_cost or self.liquidation_cost or self.has_extra_costs)

    @property
    def has_martingale_marks(self) -> bool:
        """Whether its discounted gains have zero mean in a risk-neutral market."""
        return True

    def to_position(self, market: Market, quantity: float) -> Position | None:
        """Return the contract that `quantity` units amount to, or None for a stock."""
        return None

    def get_leg(self, market: Market) -> int:
        """Return the index of its underlying in `market`."""
        return market.get_index(self.underlying)

    def check_terms(self, market: Market) -> None:
        """Raise `RequestError` if its underlying, terms or trading rules are invalid in `market`."""
        self.get_leg(market)
        self.check_rules()

    @abstractmethod
    def get_label(self, market: Market) -> str:
        """Return its name in results, orders and feature names. Checkpoints store it."""

    def get_income_growth(self, market: Market) -> float:
        """Return the gross factor by which a dividend yield grows a holding's value over one interval."""
        return 1.0

    def get_settle_date(self, market: Market) -> int | None:
        """Return the date of its cash settlement, or None if it does not settle by `market.dates`."""
        return None

    @abstractmethod
    def compute_marks(self, market: Market, path: Tensors) -> Tensor:
        """Return one unit's price [dates + 1, paths]: the payment on the settlement date, and zero afterwards."""


class Stock(Instrument, frozen=True):
    """The underlying itself, with its dividends."""

    kind: Literal["stock"] = "stock"
    hedged_risk = "delta"

    def get_label(self, market: Market) -> str:
        return market.names[self.get_leg(market)]

    def get_income_growth(self, market: Market) -> float:
        return math.exp(market.underlyings[self.get_leg(market)].dividend_yield * market.grid.interval)

    def compute_marks(self, market: Market, path: Tensors) -> Tensor:
        return path["spot"]


class ListedOption(Instrument, frozen=True):
    """A European option marked in the market's own model. It may expire before the last date or after it."""

    kind: Literal["option"] = "option"
    right: black.Right
    strike: Positive
    expiry: Annotated[int, Field(ge=1, le=100_000)]
    hedged_risk = "gamma"

    def to_position(self, market: Market, quantity: float) -> Option:
        return Option(quantity=quantity, **self.model_dump(include={"underlying", "right", "strike", "expiry"}))

    def check_terms(self, market: Market) -> None:
        super().check_terms(market)
        if self.expiry / market.dates_per_year > _MAX_OPTION_YEARS:
            raise RequestError("expiry", f"must be within {_MAX_OPTION_YEARS} years")

    def get_label(self, market: Market) -> str:
        return f"{market.names[self.get_leg(market)]} {self.strike:g} {self.right} to date {self.expiry}"

    def get_settle_date(self, market: Market) -> int | None:
        return self.expiry if self.expiry <= market.dates else None

    def compute_marks(self, market: Market, path: Tensors) -> Tensor:
        model, grid, spot = market.underlyings[self.get_leg(market)], market.grid, path["spot"]
        require_path_pricer(market, option := self.to_position(market, 1))
        live_dates = min(self.expiry, market.dates + 1)
        years, marks = grid.count_years(self.expiry, live_dates), torch.zeros_like(spot)
        call = model.price_calls(grid, path, self.strike, self.expiry, live_dates)
        value = option.apply_parity(call, model.compute_forward(grid, spot[:live_dates], years) - self.strike)
        marks[:live_dates] = value.clamp_min(0) * (-grid.rate * years).exp()
        if self.get_settle_date(market):
            marks[self.expiry] = option.compute_payoff(FixingPaths([spot[: self.expiry + 1]], grid.interval))
        return marks


class VarianceClaim(Instrument, frozen=True):
    """The floating leg of a variance swap to the last date: the model's quadratic variation, not annualised.

    The remaining variation is the expectation of the discrete sum that the simulation accumulates. With
    `remaining="continuous"` it is the continuous-time formula, which makes the last change in the mark predictable. A
    policy learns that arbitrage, and the setting exists to demonstrate it.
    """

    kind: Literal["variance_swap"] = "variance_swap"
    remaining: Literal["discrete", "continuous"] | None = None
    hedged_risk = "variance"

    @property
    def has_martingale_marks(self) -> bool:
        return self.remaining != "continuous"

    def to_position(self, market: Market, quantity: float) -> VarianceSwap:
        years = market.dates * market.grid.interval  # The swap annualises the variance that the claim pays.
        return VarianceSwap(underlying=self.underlying, quantity=quantity * years, expiry=market.dates)

    def get_label(self, market: Market) -> str:
        return f"{market.names[self.get_leg(market)]} variance swap"

    def compute_marks(self, market: Market, path: Tensors) -> Tensor:
        model, years = market.underlyings[self.get_leg(market)], market.grid.count_years(market.dates, market.dates + 1)
        if self.remaining != "continuous":
            remaining = model.compute_grid_variation(market.grid, path)
        else:
            remaining = model.compute_continuous_variation(path, years)
        return (path["accrued"] + remaining).clamp_min(0) * (-market.rate * years).exp()


AnyInstrument = Annotated[Stock | ListedOption | VarianceClaim, Field(discriminator="kind")]
