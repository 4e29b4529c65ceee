"""Options on an average spot."""

from typing import Literal

import torch
from torch import Tensor

from hedgerow_worker.contracts.base import BlackScholesInputs, CallPutPosition, FixingPaths, SingleAssetPosition
from hedgerow_worker.contracts.price_bounds import BoundInputs, PriceBounds
from hedgerow_worker.numerics import black
from hedgerow_worker.spec import Positive


class Asian(CallPutPosition, SingleAssetPosition, frozen=True):
    """An option on the arithmetic mean of the spot at dates 1 to expiry."""

    kind: Literal["asian"] = "asian"
    strike: Positive

    def compute_statistic(self, fixings: FixingPaths) -> tuple[str, Tensor]:
        """Return the final mean if all remaining fixings equal the current spot."""
        spot, expiry = fixings.spot, len(fixings.spot) - 1
        remaining = torch.arange(expiry, -1, -1)[:, None]
        return f"mean_to_{expiry}", (spot.cumsum(0) - spot[0] + remaining * spot) / expiry

    def compute_payoff(self, fixings: FixingPaths) -> Tensor:
        return black.compute_payoff(self.right, fixings.spot[1:].mean(0), self.strike)

    def compute_value(self, inputs: BlackScholesInputs) -> Tensor:
        """Approximate the sum of the remaining fixings as one lognormal, by moment matching."""
        fixing_count, remaining, spot = len(inputs.years), inputs.years / inputs.interval, inputs.spots[0]
        accrued = inputs.statistic - spot.detach() * remaining / fixing_count
        forward = spot * remaining / fixing_count * (inputs.carries[0] * (inputs.years + inputs.interval) / 2).exp()
        period_variance = inputs.variance_rates(self.strike)[0] * inputs.interval
        variance = period_variance * (remaining + 1) * (2 * remaining + 1) / (6 * remaining)
        return black.price_vanilla(self.right, forward, self.strike - accrued, variance)

    def bound_price(self, inputs: BoundInputs) -> PriceBounds:
        mean = inputs.forwards[0][1:].mean()
        return inputs.bound_option(self.right, self.strike, self.compute_forward_payoff(inputs), mean)
