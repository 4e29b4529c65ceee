"""The table that chooses a pricer for a contract under given dynamics. No other module tests their concrete types."""

import enum
from collections.abc import Callable
from types import UnionType
from typing import Any

from hedgerow_worker.contracts.base import Position
from hedgerow_worker.contracts.payoffs.digital import Digital
from hedgerow_worker.contracts.payoffs.option import Option
from hedgerow_worker.errors import RequestError
from hedgerow_worker.market.dynamics.affine import Affine, Gbm
from hedgerow_worker.market.dynamics.base import Underlying
from hedgerow_worker.market.dynamics.garch import Garch
from hedgerow_worker.market.dynamics.jivr import Jivr
from hedgerow_worker.market.market import Market


class Pricer(enum.Enum):
    """A valuation method."""

    FINITE_DIFFERENCES = enum.auto()
    EXERCISE_RULE = enum.auto()
    """Simulation with a learned exercise rule."""
    BLACK_SCHOLES = enum.auto()
    FOURIER = enum.auto()
    IMPLIED_SURFACE = enum.auto()
    """Black-Scholes at the volatility of the model's own surface."""
    MONTE_CARLO = enum.auto()
    GARCH_GRID = enum.auto()
    """Backward induction on a grid of moneyness and variance, which only marks options along paths."""


FORMULAS = frozenset({Pricer.BLACK_SCHOLES, Pricer.FOURIER, Pricer.IMPLIED_SURFACE})
"""The pricers that the dynamics implement as formulas for European options."""
FormulaPosition = Option | Digital

# In order of preference: pricer, contract type, dynamics type of every leg, and a condition on the contract and leg.
_PRICERS: tuple[tuple[Pricer, type | UnionType, type, Callable[[Any, Underlying], object]], ...] = (
    (Pricer.FINITE_DIFFERENCES, Option, Gbm, lambda option, model: option.is_exercisable or model.dividends_by_date),
    (Pricer.EXERCISE_RULE, Position, Underlying, lambda position, _: position.is_exercisable),
    (Pricer.BLACK_SCHOLES, FormulaPosition, Gbm, lambda position, _: position.is_european),
    (Pricer.FOURIER, FormulaPosition, Affine, lambda position, _: position.is_european),
    (Pricer.IMPLIED_SURFACE, Option, Jivr, lambda option, _: option.is_european),
    (Pricer.MONTE_CARLO, Position, Underlying, lambda _, model: model.has_pricing_measure),
    (Pricer.GARCH_GRID, Option, Garch, lambda option, _: option.is_european),
)


def list_pricers(market: Market, position: Position) -> list[Pricer]:
    """Return every pricer that applies to `position` in `market`, in order of preference."""
    models = [market.underlyings[leg] for leg in position.get_legs(market)]
    return [
        pricer
        for pricer, contract, dynamics, condition in _PRICERS
        if isinstance(position, contract) and all(isinstance(m, dynamics) and condition(position, m) for m in models)
    ]


def select_pricer(market: Market, position: Position) -> Pricer | None:
    """Return the preferred pricer, or None if `market` cannot price `position`."""
    return next(iter(list_pricers(market, position)), None)


def uses_finite_differences(market: Market, position: Position) -> bool:
    """Whether the preferred pricer is the finite-difference solver."""
    return select_pricer(market, position) is Pricer.FINITE_DIFFERENCES


def require_path_pricer(market: Market, option: Option) -> None:
    """Raise `RequestError` unless the dynamics can mark the European `option` along paths."""
    pricers, model = list_pricers(market, option), option.get_dynamics(market)
    if Pricer.FINITE_DIFFERENCES in pricers or not {*FORMULAS, Pricer.GARCH_GRID} & {*pricers}:
        context = "with cash dividends" if model.dividends_by_date else f"in the {model.kind} model"
        raise RequestError("", f"a listed option has no formula {context}, so it cannot be marked")
