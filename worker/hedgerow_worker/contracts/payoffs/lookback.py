"""Options on the highest or lowest spot."""

import math
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from hedgerow_worker.contracts.base import MONITORING_SHIFT, BlackScholesInputs, FixingPaths, SingleAssetPosition
from hedgerow_worker.contracts.price_bounds import BoundInputs, PriceBounds
from hedgerow_worker.numerics import black
from hedgerow_worker.spec import Positive


class Lookback(SingleAssetPosition, frozen=True):
    """A call on the maximum spot or a put on the minimum.

    Without a `strike`, it is a floating-strike option: a call struck at the minimum, or a put struck at the maximum.
    """

    kind: Literal["lookback"] = "lookback"
    right: Literal["call", "put"]
    strike: Positive | None = None

    @property
    def _side(self) -> int:
        """1 if the payoff depends on the maximum spot, -1 if on the minimum."""
        return 1 if (self.right == "call") == (self.strike is not None) else -1

    def compute_statistic(self, fixings: FixingPaths) -> tuple[str, Tensor]:
        spot = fixings.spot
        return ("highest", spot.cummax(0).values) if self._side > 0 else ("lowest", spot.cummin(0).values)

    def compute_payoff(self, fixings: FixingPaths) -> Tensor:
        extreme = fixings.spot.amax(0) if self._side > 0 else fixings.spot.amin(0)
        return black.positive_part(self._side * (extreme - (fixings.spot[-1] if self.strike is None else self.strike)))

    def compute_value(self, inputs: BlackScholesInputs) -> Tensor:
        """Use the expected extremum of Goldman, Sosin and Gatto (1979), corrected by `MONITORING_SHIFT`."""
        side, spot, rate = self._side, inputs.spots[0], inputs.variance_rates(self.strike)[0]
        carry = math.copysign(max(abs(inputs.carries[0]), 1e-5), inputs.carries[0])  # The formula divides by it.
        shift = (side * MONITORING_SHIFT * (rate * inputs.interval).sqrt()).exp()
        level = side * (side * inputs.statistic).clamp_min(-math.inf if self.strike is None else side * self.strike)
        level, growth, deviation = level * shift, (carry * inputs.years).exp(), (rate * inputs.years).sqrt()
        d1 = (spot * growth / level).log() / deviation + deviation / 2
        image_weight = (-2 * carry / rate * (spot / level).log()).clamp(max=20).exp()
        image = image_weight * black.normal_cdf(side * (d1 - 2 * carry * inputs.years / deviation))
        premium = growth * black.normal_cdf(side * d1) - image
        vanilla = black.price_vanilla("call" if side > 0 else "put", spot * growth, level, deviation**2)
        extreme = (level + side * vanilla + spot * rate / (2 * carry) * premium) / shift
        return side * (extreme - (inputs.forwards[0] if self.strike is None else self.strike))

    def bound_price(self, inputs: BoundInputs) -> PriceBounds:
        forwards, strike = inputs.forwards[0][:, 0], self.strike or 0
        # The sum of the spots bounds their maximum.
        terms = forwards if strike else torch.stack([forwards[-1], -forwards.sum()])
        bounds = inputs.bound_option(self.right, strike, self.compute_forward_payoff(inputs), terms)
        return replace(bounds, notional=inputs.discount * float(forwards[-1]) + inputs.discount * strike)
