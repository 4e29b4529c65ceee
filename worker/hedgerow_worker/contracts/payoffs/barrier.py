"""Knock-in and knock-out options."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from hedgerow_worker.contracts.base import MONITORING_SHIFT, BlackScholesInputs, FixingPaths, SingleAssetPosition
from hedgerow_worker.contracts.price_bounds import BoundInputs, PriceBounds
from hedgerow_worker.numerics import black
from hedgerow_worker.spec import Positive


class Barrier(SingleAssetPosition, frozen=True):
    """An option that knocks in or out if the spot reaches `barrier` on a trading date. There is no rebate."""

    kind: Literal["barrier"] = "barrier"
    right: Literal["call", "put"]
    strike: Positive
    barrier: Positive
    knock: Literal["up_and_out", "up_and_in", "down_and_out", "down_and_in"]

    @property
    def _is_up(self) -> bool:
        return self.knock.startswith("up")

    def compute_statistic(self, fixings: FixingPaths) -> tuple[str, Tensor]:
        """Return 1 from the first date on which the spot has reached the barrier, and 0 before."""
        if self._is_up:
            touched = fixings.compute_indicator(fixings.spot[1:].cummax(0).values, self.barrier, tie_value=1)
        else:
            touched = 1 - fixings.compute_indicator(fixings.spot[1:].cummin(0).values, self.barrier, tie_value=0)
        # Date 0 is already fixed, so it is never smoothed.
        initially_touched = fixings.spot[:1] >= self.barrier if self._is_up else fixings.spot[:1] <= self.barrier
        name = f"touched_{self.barrier}_{'above' if self._is_up else 'below'}"
        return name, torch.cat([initially_touched.double(), torch.where(initially_touched, 1, touched)])

    def compute_payoff(self, fixings: FixingPaths) -> Tensor:
        knocked = self.compute_statistic(fixings)[1][-1]
        active = knocked if self.knock.endswith("in") else 1 - knocked
        return black.compute_payoff(self.right, fixings.spot[-1], self.strike) * active

    def compute_value(self, inputs: BlackScholesInputs) -> Tensor:
        """Value a knock-out by the method of images (Merton, 1973), and a knock-in by in-out parity.

        The barrier is moved by `MONITORING_SHIFT`.
        """
        rate, spot, forward = inputs.variance_rates(self.strike)[0], inputs.spots[0], inputs.forwards[0]
        variance, side = rate * inputs.years, 1 if self._is_up else -1
        barrier = self.barrier * (side * MONITORING_SHIFT * (rate * inputs.interval).sqrt()).exp()
        limits = (barrier * black.TINY, barrier) if self._is_up else (barrier, barrier / black.TINY)
        low, high = (x.clamp_min(self.strike) if self.right == "call" else x.clamp_max(self.strike) for x in limits)

        def price_inside_barrier(mean: Tensor) -> Tensor:
            above_low, above_high = (black.price_gap(mean, self.strike, level, variance) for level in (low, high))
            between = above_low - above_high
            return between if self.right == "call" else -between

        weight = ((2 * inputs.carries[0] / rate - 1) * (barrier / spot).log()).clamp(max=20).exp()
        image = weight * price_inside_barrier(forward * (barrier / spot) ** 2)
        out = torch.where(inputs.statistic > 0, 0, price_inside_barrier(forward) - image)
        is_knock_in = self.knock.endswith("in")
        return black.price_vanilla(self.right, forward, self.strike, variance) - out if is_knock_in else out

    def bound_price(self, inputs: BoundInputs) -> PriceBounds:
        bounds = inputs.bound_option(self.right, self.strike, 0.0, inputs.forwards[0][-1:])
        if self.knock == "up_and_out" and self.right == "call":
            return replace(bounds, upper=inputs.discount * max(self.barrier - self.strike, 0), stock_part=0)
        return bounds
