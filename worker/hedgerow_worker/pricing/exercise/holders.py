"""The holders of a book's exercisable positions: their exercise rules, and their exercise dates along paths."""

import contextlib
import functools
import threading
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import cachetools
import torch
from torch import Tensor

from hedgerow_worker.contracts.base import Position
from hedgerow_worker.errors import RequestError
from hedgerow_worker.market.dynamics.base import Tensors
from hedgerow_worker.memory import require_memory
from hedgerow_worker.pricing.dispatch import uses_finite_differences
from hedgerow_worker.pricing.exercise import fitting
from hedgerow_worker.pricing.exercise.rule import LearnedRule
from hedgerow_worker.pricing.exercise.stopping_problem import StoppingProblem
from hedgerow_worker.pricing.finite_differences import ContinuationValueGrid, estimate_grid_bytes, solve_grid
from hedgerow_worker.pricing.portfolio import Portfolio
from hedgerow_worker.progress import Monitor

SuboptimalExercise = Literal["never early", "as soon as it pays", "one chance late"]
"""Suboptimal exercise strategies for stress tests. Results store these names."""

_MAX_CACHED_RULES = 256


@dataclass(frozen=True)
class ExerciseRuleFit:
    """A fitted exercise rule and its fitting time."""

    rule: LearnedRule
    seconds: float


@dataclass(frozen=True)
class ExerciseState:
    """By index in the book: each exercisable position's end date [paths], and any finite-difference grid."""

    end_dates: Mapping[int, Tensor] = field(default_factory=dict)
    grids: Mapping[int, ContinuationValueGrid] = field(default_factory=dict)


@contextlib.contextmanager
def attribute_errors(index: int) -> Iterator[None]:
    """Set the field of a `RequestError` to `book[index]`, unless it already names one, such as a holder setting."""
    try:
        yield
    except RequestError as error:
        error.field = error.field or f"book[{index}]"
        raise


def select_method(portfolio: Portfolio, position: Position) -> str:
    """Return the configured exercise method, by default numerical where finite differences apply, else regression."""
    default = "numerical" if uses_finite_differences(portfolio.market, position) else "regression"
    return portfolio.holder_settings.method or default


def _make_cache_key(portfolio: Portfolio, position: Position, method: str, seed: int, monitor: Monitor) -> Hashable:
    settings = portfolio.holder_settings
    return portfolio.market.to_risk_neutral(), position.to_unit(), method, settings.model_dump_json(), seed


@cachetools.cached(cachetools.LRUCache(_MAX_CACHED_RULES), _make_cache_key, threading.Lock())
def get_rule_fit(portfolio: Portfolio, position: Position, method: str, seed: int, monitor: Monitor) -> ExerciseRuleFit:
    """Fit an exercise rule by `method`. It is cached, as a study needs it for the price, the paths and the bounds."""
    start_time, problem = time.perf_counter(), StoppingProblem(portfolio.market, position.to_unit())
    rule = fitting.fit_rule(problem, method, portfolio.holder_settings, seed, monitor)
    return ExerciseRuleFit(rule, time.perf_counter() - start_time)


class Holders:
    """The exercise rules of a book's positions. Long and short positions are exercised by the same rule."""

    def __init__(self, portfolio: Portfolio, seed: int, monitor: Monitor) -> None:
        self.market = market = portfolio.market
        self.positions = {index: position for index, position in enumerate(portfolio.book) if position.is_exercisable}
        self.grids, self.rules = {}, {}
        units = {position.to_unit() for position in portfolio.book if uses_finite_differences(market, position)}
        require_memory("book", sum(estimate_grid_bytes(market, unit) for unit in units))
        solve = functools.cache(lambda unit: solve_grid(market, unit))
        for index, position in enumerate(portfolio.book):
            monitor.raise_if_cancelled()
            with attribute_errors(index):
                if position.to_unit() in units:
                    self.grids[index] = solve(position.to_unit())
                if position.is_exercisable and (method := select_method(portfolio, position)) != "numerical":
                    self.rules[index] = get_rule_fit(portfolio, position, method, seed, monitor).rule

    def compute_exercise(self, paths: Sequence[Tensors], strategy: SuboptimalExercise | None = None) -> ExerciseState:
        """Return each position's exercise or expiry date along `paths`, by its rule or else by `strategy`."""
        end_dates = {index: self._compute_end_dates(index, paths, strategy) for index in self.positions}
        return ExerciseState(end_dates, self.grids)

    def _compute_end_dates(self, index: int, paths: Sequence[Tensors], strategy: SuboptimalExercise | None) -> Tensor:
        position = self.positions[index]
        spots = torch.stack([paths[leg]["spot"] for leg in position.get_legs(self.market)], 2)
        dates = torch.tensor(position.list_exercise_dates(self.market))
        payoff = position.compute_intrinsic(spots[dates])[:, :, 0]
        exercises = payoff > 0
        if strategy == "never early":
            exercises[:] = False
        elif strategy != "as soon as it pays" and len(dates) > 1:
            is_signalled = self._apply_rule(index, paths, spots, dates[:-1], payoff[:-1]) & exercises[:-1]
            if strategy == "one chance late":
                is_signalled = torch.cat([torch.zeros_like(is_signalled[:1]), is_signalled.cummax(0).values[:-1]])
            exercises[:-1] &= is_signalled
        exercises[-1] = True
        return dates[exercises.byte().argmax(0)]  # `argmax` returns the first maximum.

    def _apply_rule(self, index: int, paths: Sequence[Tensors], spots: Tensor, dates: Tensor, payoff: Tensor) -> Tensor:
        """Return whether the rule of position `index` exercises on each of `dates`, as [dates, paths]."""
        if (rule := self.rules.get(index)) is None:
            return self.grids[index].should_exercise(spots[:, :, 0], dates, payoff)
        legs = self.positions[index].get_legs(self.market)
        factors = [values for leg in legs for values in self.market.underlyings[leg].get_factors(paths[leg]).values()]
        stacked = torch.stack(factors, 2) if factors else [None] * len(spots)
        outputs = (rule.evaluate(block, spots[date], stacked[date]) for block, date in enumerate(dates.tolist(), 1))
        return torch.stack([output.exercises for output in outputs])
