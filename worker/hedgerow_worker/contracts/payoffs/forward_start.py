"""Options whose strike is set on a later date."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from hedgerow_worker.contracts.base import BlackScholesInputs, CallPutPosition, FixingPaths, SingleAssetPosition
from hedgerow_worker.contracts.price_bounds import BoundInputs, PriceBounds
from hedgerow_worker.errors import RequestError
from hedgerow_worker.market.market import Market
from hedgerow_worker.numerics import black
from hedgerow_worker.spec import Positive


class ForwardStart(CallPutPosition, SingleAssetPosition, frozen=True):
    """An option whose strike is `moneyness` times the spot on the date `start`."""

    kind: Literal["forward_start"] = "forward_start"
    start: int
    moneyness: Positive = 1.0

    def check_terms(self, market: Market, earliest_expiry: int) -> None:
        super().check_terms(market, earliest_expiry)
        if self.start >= self.get_expiry(market):
            raise RequestError("start", f"must be before the expiry, date {self.get_expiry(market)}")

    def compute_statistic(self, fixings: FixingPaths) -> tuple[str, Tensor]:
        return f"fixing_{self.start}", fixings.spot[torch.arange(len(fixings.spot)).clamp(max=self.start)]

    def compute_payoff(self, fixings: FixingPaths) -> Tensor:
        return black.compute_payoff(self.right, fixings.spot[-1], self.moneyness * fixings.spot[self.start])

    def compute_value(self, inputs: BlackScholesInputs) -> Tensor:
        """Apply Black's formula, with the strike set from the forward until `start` (Rubinstein, 1991)."""
        tenor = inputs.years.clamp(max=inputs.years[self.start])
        start_forward = inputs.spots[0] * (inputs.carries[0] * (inputs.years - tenor)).exp()
        strike = self.moneyness * torch.where(inputs.years > tenor, start_forward, inputs.statistic)
        return black.price_vanilla(self.right, inputs.forwards[0], strike, inputs.variance_rates(None)[0] * tenor)

    def bound_price(self, inputs: BoundInputs) -> PriceBounds:
        terms = torch.cat([inputs.forwards[0][-1], -self.moneyness * inputs.forwards[0][self.start]])
        return inputs.bound_option(self.right, 0, self.compute_forward_payoff(inputs), terms)

    def has_bounded_put(self, market: Market, is_undersampled: np.ndarray) -> bool:
        return not is_undersampled[self.start, self.get_legs(market)[0]]
