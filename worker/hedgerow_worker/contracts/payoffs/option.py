"""European, American and Bermudan options on one underlying."""

import math
from typing import ClassVar, Literal

import torch
from pydantic import Field, ValidationInfo, field_validator
from pydantic_core import PydanticKnownError
from torch import Tensor

from hedgerow_worker.contracts.base import BlackScholesInputs, FixingPaths, SingleAssetPosition, Vanilla
from hedgerow_worker.contracts.price_bounds import BoundInputs, PriceBounds
from hedgerow_worker.market.market import Market
from hedgerow_worker.numerics import black
from hedgerow_worker.numerics.fourier import Payoff
from hedgerow_worker.spec import Positive


class Option(Vanilla, SingleAssetPosition, frozen=True):
    """A call, a put or a straddle whose `kind` is its exercise style.

    Along simulated paths an American option can be exercised on each trading date after the first.
    """

    kind: Literal["european", "american", "bermudan"] = "european"
    strike: Positive
    # A batch's digest hashes the dumped fields, so the key is omitted rather than null.
    exercise_dates: tuple[int, ...] | None = Field(default=None, validate_default=True, exclude_if=lambda v: v is None)
    formula_payoff: ClassVar[Payoff] = "call"

    @field_validator("exercise_dates", mode="before")
    @classmethod
    def _require_dates_only_if_bermudan(cls, dates: object, info: ValidationInfo) -> object:
        if (dates is None) == (info.data.get("kind") == "bermudan"):
            raise PydanticKnownError("missing" if dates is None else "extra_forbidden")
        return dates

    @property
    def is_european(self) -> bool:
        """Whether its exercise style is European."""
        return self.kind == "european"

    @property
    def is_american(self) -> bool:
        return self.kind == "american"

    @property
    def vega_netting_key(self) -> str:
        return "vanilla"

    @property
    def parity_weights(self) -> tuple[float, int]:
        """The numbers of `formula_payoff` calls per unit of strike that replicate it, and of forwards sold."""
        return self.strike * self.option_count, self.right != "call"

    def to_european(self) -> Option:
        return self.model_copy(update={"kind": "european", "exercise_dates": None})

    def apply_parity(self, call: Tensor, forward_less_strike: Tensor) -> Tensor:
        """Return its undiscounted value, given that of the call."""
        return black.apply_parity(self.right, call, forward_less_strike)

    def compute_payoff(self, fixings: FixingPaths) -> Tensor:
        return black.compute_payoff(self.right, fixings.spot[-1], self.strike)

    def compute_value(self, inputs: BlackScholesInputs) -> Tensor:
        """Apply Black's formula (1976), without early exercise."""
        return black.price_vanilla(self.right, inputs.forwards[0], self.strike, inputs.compute_variance(self.strike))

    def compute_forward_greeks(self, inputs: BlackScholesInputs, with_gamma: bool) -> list[Tensor]:
        forward = inputs.spots[0].detach() * (inputs.carries[0] * inputs.years).exp()
        variance = inputs.compute_variance(self.strike)
        return black.price_with_greeks(self.right, forward, self.strike, variance, with_gamma)

    def compute_bounds(self, market: Market, is_continuous: bool = False) -> PriceBounds:
        """Use floats for a European option, as tensor overhead would exceed the formula's cost in a large book."""
        model, years = self.get_dynamics(market), self.get_expiry(market) * market.grid.interval
        if not self.is_european or model.dividends_by_date:
            return super().compute_bounds(market, is_continuous)
        stock, cash = model.spot * math.exp(-model.dividend_yield * years), self.strike * math.exp(-market.rate * years)
        has_call, has_put = self.right != "put", self.right != "call"
        lower = max(has_call * (stock - cash), has_put * (cash - stock), 0)
        return PriceBounds(lower, has_call * stock + has_put * cash, has_call * stock, stock + cash)

    def bound_payoffs(self, inputs: BoundInputs, forwards: Tensor) -> Tensor:
        """Minimize the payoff over the possible forwards, as a dividend is capped at the stock's price."""
        market, dates, dividends = inputs.market, inputs.dates, self.get_dynamics(inputs.market).dividends_by_date
        growths = (market.rate * market.grid.interval * torch.arange(int(dates[-1]) + 1).double()).exp()
        amounts = growths.new_tensor([dividends.get(date, 0) for date in range(len(growths))])
        min_forwards = forwards - (growths * (amounts / growths).cumsum(0))[dates, None]
        return self.compute_intrinsic(torch.full_like(forwards, self.strike).clamp(min_forwards, forwards))[:, 0]
