"""Swaps on realised variance."""

import math
from typing import Literal

from torch import Tensor

from hedgerow_worker.contracts.base import BlackScholesInputs, FixingPaths, SingleAssetPosition
from hedgerow_worker.contracts.price_bounds import BoundInputs, PriceBounds
from hedgerow_worker.errors import RequestError
from hedgerow_worker.market.market import Market
from hedgerow_worker.spec import NonNegative

# A variance swap's strike is plausible if its square root is within this factor of the market's volatility.
_MAX_STRIKE_FACTOR = 1.5


class VarianceSwap(SingleAssetPosition, frozen=True):
    """Pays the annualised sum of squared log returns between trading dates, less `strike`, which is a variance."""

    kind: Literal["variance_swap"] = "variance_swap"
    strike: NonNegative = 0.0
    has_cash_notional = True

    @property
    def smile_strike(self) -> None:
        return None

    def estimate_variance(self, market: Market) -> float:
        """Return the market's expected annual variance from today to the expiry."""
        model = self.get_dynamics(market)
        state = model.build_initial_state(market.grid)
        start = {name: value.view(1, -1, 1).squeeze(1) for name, value in state.items()}
        return float(model.forecast_variance(market.grid, start, None, self.get_expiry(market), 1))

    def check_units(self, market: Market) -> None:
        volatility = math.sqrt(self.estimate_variance(market))
        if math.sqrt(self.strike) <= _MAX_STRIKE_FACTOR * volatility:
            return
        if self.strike > 150:  # In variance points, which are squared percentages.
            percent = math.sqrt(self.strike)
        elif self.strike > 1:
            percent = self.strike
        elif volatility / _MAX_STRIKE_FACTOR <= self.strike <= volatility * _MAX_STRIKE_FACTOR:
            percent = 100 * self.strike
        else:
            return
        meaning = f"{self.strike:g} means {math.sqrt(self.strike):.0%} volatility in a market at {volatility:.0%}"
        suggestion = f"for {percent:.4g}% volatility, write {(percent / 100) ** 2:.4g}"
        raise RequestError("strike", f"is a variance, so {meaning}; {suggestion}")

    def compute_statistic(self, fixings: FixingPaths) -> tuple[str, Tensor]:
        return "squared_returns", fixings.spot.log().diff(dim=0, prepend=fixings.spot[:1].log()).square().cumsum(0)

    def compute_payoff(self, fixings: FixingPaths) -> Tensor:
        return self.compute_statistic(fixings)[1][-1] / ((len(fixings.spot) - 1) * fixings.interval) - self.strike

    def compute_value(self, inputs: BlackScholesInputs) -> Tensor:
        """Add the expected remaining variance to the accrued variance."""
        log_return = (inputs.spots[0] / inputs.spots[0].detach()).log()  # Zero, but its square gives the gamma.
        return (inputs.statistic + log_return**2 + inputs.compute_variance(None)) / inputs.years[0] - self.strike

    def bound_price(self, inputs: BoundInputs) -> PriceBounds:
        notional = inputs.discount * self.estimate_variance(inputs.market)
        return PriceBounds(-self.strike * inputs.discount, math.inf, 0, notional)
