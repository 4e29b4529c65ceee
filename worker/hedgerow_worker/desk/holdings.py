"""The value and Greeks of the hedges that a scenario starts with, and their sum with the book's."""

import numpy as np

from hedgerow_worker.contracts.base import Position
from hedgerow_worker.errors import RequestError
from hedgerow_worker.hedging.scenario import Scenario
from hedgerow_worker.pricing.valuation import METHODS_BY_ERROR, Valuation, value_book
from hedgerow_worker.progress import Monitor


def value_holdings(scenario: Scenario, paths: int, seed: int, monitor: Monitor) -> Valuation | None:
    """Value each hedge's `holding` and return the total, or None if all are zero.

    Any simulation is independent of the book's under the same `seed`.
    """
    market = scenario.market
    if not (hedges := [item for item in scenario.hedges if item.holding]):
        return None
    shares = np.zeros(len(market.underlyings))
    positions: list[Position] = []
    for item in hedges:
        if position := item.to_position(market, item.holding or 0.0):
            positions.append(position)
        else:
            shares[item.get_leg(market)] += item.holding
    numbers = {"value": np.asarray(shares @ [model.spot for model in market.underlyings]), "delta": shares}
    numbers |= dict.fromkeys(("gamma", "vega"), np.zeros_like(shares)) | dict.fromkeys(("rho", "theta"), np.zeros(()))
    stock = Valuation("formula", numbers, {})
    if not positions:
        return stock
    # A listed option may expire after the last date.
    last_date = max(market.dates, *(position.get_expiry(market) for position in positions))
    market = market.model_copy(update={"dates": last_date, "trading_days": None})
    extended = Scenario(market=market, book=tuple(positions))
    try:
        extended.check_fields()
        derivatives = value_book(extended, paths, seed ^ 1 << 62, True, monitor)[1]
    except RequestError as error:
        raise RequestError("hedges", f"has a holding that cannot be priced: {error.cause}", error.reason) from None
    return add_valuations(stock, derivatives)


def add_valuations(first: Valuation, second: Valuation) -> Valuation:
    """Add two valuations whose errors are independent. The sum has only the Greeks that both have."""
    numbers = {name: value + second.numbers[name] for name, value in first.numbers.items() if name in second.numbers}
    errors = {
        name: np.hypot(first.standard_errors.get(name, 0), second.standard_errors.get(name, 0))
        for name in numbers
        if name in first.standard_errors or name in second.standard_errors
    }
    return Valuation(max(first.method, second.method, key=METHODS_BY_ERROR.index), numbers, errors)
