"""Risk-neutral values and Greeks: each position's choice of pricer, the check of its result, and the book's total."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from hedgerow_worker import memory
from hedgerow_worker.contracts.base import Position
from hedgerow_worker.contracts.price_bounds import require_finite
from hedgerow_worker.errors import Reason, RequestError, prefix_error_field
from hedgerow_worker.market.market import Market
from hedgerow_worker.numerics.estimation import Floats, RunningMean
from hedgerow_worker.numerics.figures import Figure
from hedgerow_worker.pricing import finite_differences, monte_carlo
from hedgerow_worker.pricing.dispatch import Pricer, select_pricer
from hedgerow_worker.pricing.exercise import bounds, holders
from hedgerow_worker.pricing.formulas import LEG_GREEKS, Numbers, price_analytically
from hedgerow_worker.pricing.monte_carlo import SimulationPlan, unpack_row
from hedgerow_worker.pricing.portfolio import Portfolio
from hedgerow_worker.progress import Monitor

DEFAULT_PATHS = 1 << 18
_FORMULA, _DIFFERENCES, _SIMULATION = METHODS_BY_ERROR = "formula", "finite differences", "simulation"
# The fraction of its notional by which a learned holder may realize less than the position's lower bound.
_MAX_HOLDER_SHORTFALL = 0.02


@dataclass(frozen=True)
class Valuation:
    """The value and Greeks of a position or a book, signed by quantity: a short option has a negative value."""

    method: str
    numbers: Numbers
    standard_errors: Numbers


def value_book(
    portfolio: Portfolio, path_count: int, seed: int, greeks: bool, monitor: Monitor, as_traded: bool = False
) -> tuple[list[Valuation], Valuation]:
    """Return each position's valuation and the book's. All are finite, and within their no-arbitrage bounds.

    With `as_traded`, positions are exercised as along a study's paths, and any simulation avoids those paths.
    """
    check_units(portfolio)
    market, positions = portfolio.market.to_risk_neutral(), []
    try:
        units, total_errors = _value_units(portfolio, path_count, seed, greeks, monitor, as_traded)
    finally:
        memory.release_freed_blocks()
    for index, position in enumerate(portfolio.book):
        with prefix_error_field(f"book[{index}]"):
            unit = _apply_bounds(market, position, units[index], position.is_american and not as_traded)
            positions.append(_scale_valuation(unit, -position.owed_units))
    return positions, _sum_valuations(positions, total_errors)


def price_liability(portfolio: Portfolio, seed: int, monitor: Monitor) -> Figure | None:
    """Return the book's value as a liability, or None if it cannot be priced."""
    check_units(portfolio)
    try:
        book = value_book(portfolio, 4 * DEFAULT_PATHS, seed, False, monitor, as_traded=True)[1]
    except RequestError as error:
        if error.reason is not Reason.INVALID:
            raise
        return None
    stderr = book.standard_errors.get("value")
    return Figure(-float(book.numbers["value"]), None if stderr is None else float(stderr))


def check_units(portfolio: Portfolio) -> None:
    """Raise `RequestError` if a term of a position appears to be in the wrong unit."""
    for index, position in enumerate(portfolio.book):
        with prefix_error_field(f"book[{index}]"):
            position.check_units(portfolio.market)


def _value_units(
    portfolio: Portfolio, path_count: int, seed: int, greeks: bool, monitor: Monitor, as_traded: bool
) -> tuple[dict[int, Valuation], Numbers]:
    """Return one unit's valuation by index in the book, and the standard errors of the book's total."""
    market, book = portfolio.market.to_risk_neutral(), dict(enumerate(portfolio.book))
    units = {index: Valuation(_FORMULA, numbers, {}) for index, numbers in price_analytically(market, book, greeks)}
    plan = SimulationPlan.from_path_count(market, path_count, seed ^ as_traded << 63, greeks)
    holder_values, simulated = np.zeros(1), {}
    for index, position in [item for item in book.items() if item[0] not in units]:
        monitor.raise_if_cancelled()
        with prefix_error_field(f"book[{index}]"):
            if (pricer := select_pricer(market, position)) is Pricer.FINITE_DIFFERENCES:
                units[index] = _value_by_differences(market, position, greeks, position.is_american and not as_traded)
            elif pricer is Pricer.EXERCISE_RULE:
                values = _value_by_rule(portfolio, position, plan, seed, monitor)
                units[index], holder_values = _summarize_values(values), holder_values - position.owed_units * values
            elif pricer is Pricer.MONTE_CARLO:
                simulated[index] = position
            else:
                raise RequestError("kind", "has no price in this market, whose surface prices only European options")
    if not simulated:
        return units, _summarize_values(holder_values).standard_errors if len(holder_values) > 1 else {}
    estimates = monte_carlo.estimate_book(plan, simulated, np.broadcast_to(holder_values, plan.group_count), monitor)
    for index, means, errors in zip(simulated, estimates.units.mean, estimates.units.standard_error, strict=True):
        units[index] = Valuation(_SIMULATION, unpack_row(means), unpack_row(errors))
    return units, unpack_row(estimates.total.standard_error)


def _value_by_differences(market: Market, position: Position, greeks: bool, is_continuous: bool) -> Valuation:
    leg_mask = np.arange(len(market.underlyings)) == position.get_legs(market)[0]
    scalars = finite_differences.compute_greeks(market, position, is_continuous, greeks)
    numbers = {name: np.asarray(leg_mask * value if name in LEG_GREEKS else value) for name, value in scalars.items()}
    return Valuation(_DIFFERENCES, numbers, {})


def _value_by_rule(
    portfolio: Portfolio, position: Position, plan: SimulationPlan, seed: int, monitor: Monitor
) -> Floats:
    """Return one unit's mean discounted payoff, less hedge gains, under a fitted rule in each group of paths."""
    rule = holders.get_rule_fit(portfolio, position, holders.select_method(portfolio, position), seed, monitor).rule
    stopped = bounds.simulate_holder(rule, plan.group_size * plan.group_count, seed, monitor)
    return (stopped.payments - stopped.gains).view(plan.group_count, -1).mean(1).numpy()


def _summarize_values(values: Floats) -> Valuation:
    statistics = RunningMean()
    statistics.add_samples(values)
    return Valuation(_SIMULATION, {"value": statistics.mean}, {"value": statistics.standard_error})


def _apply_bounds(market: Market, position: Position, unit: Valuation, is_continuous: bool) -> Valuation:
    """Clamp a unit's value to its bounds. Raise `RequestError` if it is far outside them or a number is not finite."""
    for name, values in [*unit.numbers.items(), *unit.standard_errors.items()]:
        require_finite(name, values)
    price_bounds = position.compute_bounds(market, is_continuous and unit.method == _DIFFERENCES)
    if position.is_exercisable and (european := position.to_european()):
        price_bounds = replace(price_bounds, lower=max(price_bounds.lower, _price_european(market, european)))
    shortfall = _MAX_HOLDER_SHORTFALL if position.is_exercisable and unit.method == _SIMULATION else 0
    standard_error = float(unit.standard_errors.get("value", 0))
    value = price_bounds.correct_price(float(unit.numbers["value"]), standard_error, shortfall)
    return replace(unit, numbers=unit.numbers | {"value": np.asarray(value)})


def _price_european(market: Market, option: Position) -> float:
    """Return the price of a European `option`, or 0 if no formula gives it."""
    with contextlib.suppress(RequestError):
        for _, numbers in price_analytically(market, {0: option}, False):
            return float(numbers["value"])
    return 0


def _scale_valuation(unit: Valuation, quantity: float) -> Valuation:
    with np.errstate(over="ignore", invalid="ignore"):
        numbers = {name: quantity * values + 0.0 for name, values in unit.numbers.items()}
        errors = {name: abs(quantity) * values for name, values in unit.standard_errors.items()}
    _check_overflow("quantity", [*numbers.values(), *errors.values()])
    return Valuation(unit.method, numbers, errors)


def _sum_valuations(positions: list[Valuation], errors: Numbers) -> Valuation:
    """Sum the numbers that every position has. `errors` are those of the simulated part of each sum."""
    names = [name for name in positions[0].numbers if all(name in p.numbers for p in positions)] if positions else []
    with np.errstate(over="ignore", invalid="ignore"):
        numbers = {name: np.sum([p.numbers[name] for p in positions], 0) for name in names or ["value"]}
    errors = {name: errors[name] for name in numbers if name in errors}
    _check_overflow("book", [*numbers.values(), *errors.values()])
    method = max((position.method for position in positions), key=METHODS_BY_ERROR.index, default=_FORMULA)
    return Valuation(method, numbers, errors)


def _check_overflow(field: str, arrays: Iterable[Floats]) -> None:
    if not all(np.isfinite(values).all() for values in arrays):
        cause = "is too large: a value or Greek times quantity and multiplier overflows float64"
        raise RequestError(field, cause, Reason.NOT_FINITE)
