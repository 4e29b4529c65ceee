"""American calls and puts on one GBM stock whose expiry does not affect their value (Merton, 1973).

Where the drift is large relative to the volatility, the time value is confined to a layer around the exercise boundary
that is too thin for a grid. There the perpetual option's formula is the price.
"""

import math

from hedgerow_worker.contracts.payoffs.option import Option
from hedgerow_worker.market.dynamics.affine import Gbm
from hedgerow_worker.market.dynamics.base import to_tensor
from hedgerow_worker.pricing.formulas import compute_gradients

# At this z-score, exercise after the expiry contributes under 4e-5 of the perpetual option's value.
_MIN_Z_SCORE = 4.0
_MIN_VOLATILITY = 1e-6


def compute_greeks(model: Gbm, option: Option, rate: float, years: float) -> dict[str, float] | None:
    """Return one unit's value and Greeks, or None if the expiry, `years` away, affects them."""
    side = 1 if option.right == "call" else -1
    gain_rate, cost_rate = (model.dividend_yield, rate)[::side]
    if option.right == "straddle" or model.dividends or model.volatility < _MIN_VOLATILITY:
        return None
    if gain_rate < 0 or (gain_rate == 0 and cost_rate + model.volatility**2 / 2 >= 0):
        return None  # No single exercise boundary exists.
    spot, volatility, variable_rate = (to_tensor(x).requires_grad_() for x in (model.spot, model.volatility, rate))
    drift = variable_rate - model.dividend_yield - volatility**2 / 2
    radical = side * (drift**2 + 2 * variable_rate * volatility**2).sqrt()
    # Both forms are the same root of the characteristic equation; each avoids cancellation for one sign of the drift.
    power = 2 * variable_rate / (radical + drift) if side * drift > 0 else (radical - drift) / volatility**2
    boundary = option.strike * power / (power - 1)
    distance = side * (boundary / spot).log()
    if distance <= 0:
        zero_greeks = dict.fromkeys(("gamma", "vega", "rho", "theta"), 0.0)
        return {"value": side * (model.spot - option.strike), "delta": side, **zero_greeks}
    if not radical.abs() * years - distance >= _MIN_Z_SCORE * model.volatility * math.sqrt(years):
        return None
    value = side * option.strike / (power - 1) * (-side * power * distance).exp()
    delta, vega, rho = compute_gradients(value, [spot, volatility, variable_rate], create_graph=True)
    greeks = {"value": value, "delta": delta, "gamma": compute_gradients(delta, [spot])[0], "vega": vega, "rho": rho}
    return {name: float(number.detach()) for name, number in greeks.items()} | {"theta": 0.0}
