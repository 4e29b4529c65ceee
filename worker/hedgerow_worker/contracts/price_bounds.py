"""Model-free bounds on the price of one unit of a position, and the check of a computed price against them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from hedgerow_worker.errors import RequestError
from hedgerow_worker.market.market import Market
from hedgerow_worker.numerics.black import Right

# The numerical error that is corrected instead of rejected: a z-score, plus a fraction of the notional.
_MAX_Z_SCORE, _TOLERANCE = 8.0, 1e-4
# An estimate is rejected if its standard error exceeds both this fraction of its value and that of its notional.
_MAX_ERROR_PER_VALUE, _MAX_ERROR_PER_NOTIONAL = 0.25, 0.01


@dataclass(frozen=True)
class PriceBounds:
    """Present values. `notional` is the scale for tolerances; `stock_part` is the part of `upper` that is not cash."""

    lower: float
    upper: float
    stock_part: float
    notional: float

    def clip_price(self, value: float) -> float:
        """Return `value` clamped to the bounds."""
        return min(max(value, self.lower), self.upper)

    def correct_price(self, value: float, standard_error: float = 0.0, shortfall: float = 0.0) -> float:
        """Return `value` clamped to the bounds, or raise `RequestError` if it is imprecise or too far outside them.

        `shortfall` is the fraction of the notional by which a lower estimate may be below `lower`.
        """
        require_finite("value", [value, standard_error])
        size = max(abs(value), value - self.lower)  # A swap at its fair strike has the size of its floating leg.
        if standard_error > max(_MAX_ERROR_PER_VALUE * size, _MAX_ERROR_PER_NOTIONAL * self.notional):
            estimate = f"{value:.4g} with a standard error of {standard_error:.4g}"
            raise RequestError("", f"has a simulated unit price of {estimate}, which is too imprecise; use more paths")
        tolerance = _MAX_Z_SCORE * standard_error + _TOLERANCE * self.notional
        if not self.lower - tolerance - shortfall * self.notional <= value <= self.upper + tolerance:
            bounds = f"its no-arbitrage bounds, {self.lower:.6g} to {self.upper:.6g}"
            raise RequestError("", f"cannot be priced accurately in this market: {value:.6g} is outside {bounds}")
        return self.clip_price(value)


def require_finite(name: str, values: ArrayLike) -> None:
    """Raise `RequestError` unless all `values` of the quantity `name` are finite."""
    if not np.isfinite(values).all():
        raise RequestError("", f"cannot be priced: its {name} is not finite; check its terms and the market parameters")


@dataclass(frozen=True)
class BoundInputs:
    """Each leg's `forwards` [expiry + 1, 1], and the `discounts` of the `dates` on which a position can pay."""

    market: Market
    forwards: list[Tensor]
    dates: Tensor
    discounts: Tensor

    @property
    def discount(self) -> float:
        """The largest discount factor."""
        return float(self.discounts.max())

    def bound_option(self, right: Right, strike: float, floors: Tensor | float, terms: Tensor) -> PriceBounds:
        """Return the bounds of an option whose expected payoff is at least `floors` [dates].

        `terms` [dates, terms] are expected values whose positive ones bound a call's payoff, and negative ones a put's.
        """
        terms, strike = self.discounts[:, None] * terms, self.discount * strike
        long, short = (float((side * terms).relu().amax(0).sum()) for side in (1, -1))
        call, put = (max(-strike, 0), long), (max(strike, 0), short)
        cash, stock = {"call": call, "put": put, "straddle": (abs(strike), long + short)}[right]
        return PriceBounds(float((self.discounts * floors).max()), cash + stock, stock, long + short + abs(strike))
