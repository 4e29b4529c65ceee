"""The value and the exercise statistics of one unit of an exercisable position."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hedgerow_worker import parallel
from hedgerow_worker.contracts.base import Position
from hedgerow_worker.contracts.price_bounds import PriceBounds, require_finite
from hedgerow_worker.market.market import Market
from hedgerow_worker.market.simulation import Simulator
from hedgerow_worker.numerics.figures import Figure
from hedgerow_worker.pricing import finite_differences
from hedgerow_worker.pricing.dispatch import uses_finite_differences
from hedgerow_worker.pricing.exercise import bounds, holders
from hedgerow_worker.pricing.exercise.fitting import CHUNK_PATHS
from hedgerow_worker.pricing.exercise.rule import LearnedRule
from hedgerow_worker.pricing.portfolio import Portfolio
from hedgerow_worker.progress import Monitor

_NORMAL_QUANTILE = 1.96  # At 97.5%.
_MIN_IN_THE_MONEY_PATHS = 20
_MAX_BASELINE_PATHS, _MAX_STATISTICS_PATHS, _MAX_CHUNK_NUMBERS = 1 << 20, 1 << 17, 1 << 22


@dataclass(frozen=True)
class ExerciseStatistics:
    """By exercise date, the fraction of paths that exercise, and the level nearest the strike at which any did.

    A boundary is 0 where no path exercised. For a straddle, `upper_boundary` is the one above the strike.
    """

    shares: list[float]
    boundary: list[float]
    upper_boundary: list[float] | None = None


@dataclass(frozen=True)
class IntervalHedge:
    """The mean squared error of replicating the payoff from `capital`, with and without the holder's hedge."""

    capital: float
    mse: Figure
    unhedged_mse: Figure


@dataclass(frozen=True)
class ExerciseValuation:
    """Present values of one unit. [`low`, `high`] is a 95% interval from the `lower` and `upper` bounds.

    The `numerical` fields need a finite-difference pricer, and the later fields a learned holder.
    """

    position: int
    method: str
    dates: list[int]
    numerical_value: float | None = None
    numerical: ExerciseStatistics | None = None
    learned: ExerciseStatistics | None = None
    lower: Figure | None = None
    upper: Figure | None = None
    one_step_upper: Figure | None = None
    low: float | None = None
    high: float | None = None
    longstaff_schwartz: Figure | None = None
    interval_hedge: IntervalHedge | None = None
    training_seconds: float | None = None
    lower_paths: int | None = None
    outer_paths: int | None = None
    inner_paths: int | None = None
    warnings: list[str] | None = None


def value_position(
    portfolio: Portfolio, index: int, method: str, seed: int, monitor: Monitor, position_count: int = 1
) -> ExerciseValuation:
    """Value `portfolio.book[index]` by `method`, with 1 / `position_count` of the default simulation budget.

    Each estimate is clipped to the no-arbitrage bounds. A suboptimal holder's lower bound is loose, but still valid.
    """
    position, market = portfolio.book[index], portfolio.market.to_risk_neutral()
    with holders.attribute_errors(index):
        limits = position.compute_bounds(portfolio.market)
        result = ExerciseValuation(index, method, list(position.list_exercise_dates(market)))
        if uses_finite_differences(market, position):
            grid_value = finite_differences.compute_greeks(market, position, False, False)["value"]
            statistics = _simulate_grid_holder(market, position, seed, monitor)
            result = replace(result, numerical_value=limits.correct_price(grid_value), numerical=statistics)
        if method == "numerical":
            return result
        fit = holders.get_rule_fit(portfolio, position, method, seed, monitor)
        problem, settings = fit.rule.problem, portfolio.holder_settings
        lower_paths, outer_paths, inner_paths = bounds.choose_path_counts(problem, settings, position_count)
        stopped = bounds.simulate_holder(fit.rule, lower_paths, seed, monitor)
        duals = bounds.DualBounds(fit.rule, outer_paths, inner_paths, seed, monitor)
        lower, gap = Figure.from_samples(stopped.payments - stopped.gains), Figure.from_samples(duals.compute_gaps())
        lower_error = lower.standard_error or 0.0
        upper_error = math.hypot(lower_error, gap.standard_error or 0.0)
        limits.correct_price(lower.value, lower_error, shortfall=math.inf)
        paying_counts = int((stopped.payments > 0).sum()), int(torch.stack(duals.payoffs).any(0).sum())
        warning = "Too few paths are in the money to trust the interval; raise lower_paths and outer_paths."
        learned = _compute_statistics(position, len(result.dates), stopped.blocks - 1, stopped.levels, stopped.payments)
        result = replace(
            result,
            learned=learned,
            lower=_clip_figure("lower", lower, limits),
            upper=_clip_figure("upper", Figure(lower.value + gap.value, upper_error), limits),
            one_step_upper=_clip_figure("one_step_upper", Figure.from_samples(duals.compute_one_step_bounds()), limits),
            low=limits.clip_price(lower.value - _NORMAL_QUANTILE * lower_error),
            high=limits.clip_price(lower.value + gap.value + _NORMAL_QUANTILE * upper_error),
            training_seconds=fit.seconds,
            lower_paths=lower_paths,
            outer_paths=outer_paths,
            inner_paths=inner_paths,
            warnings=[warning] if min(paying_counts) < _MIN_IN_THE_MONEY_PATHS else None,
        )
        if method == "longstaff_schwartz":
            return result
        path_count = min(lower_paths, _MAX_BASELINE_PATHS)
        baseline = holders.get_rule_fit(portfolio, position, "longstaff_schwartz", seed, monitor).rule
        figure = Figure.from_samples(bounds.simulate_holder(baseline, path_count, seed, monitor).payments)
        result = replace(result, longstaff_schwartz=_clip_figure("longstaff_schwartz", figure, limits))
        return replace(result, interval_hedge=_evaluate_hedge(fit.rule, path_count, seed, monitor))


def _clip_figure(name: str, figure: Figure, limits: PriceBounds) -> Figure:
    require_finite(name, [figure.value, figure.standard_error or 0])
    return replace(figure, value=limits.clip_price(figure.value))


def _evaluate_hedge(rule: LearnedRule, path_count: int, seed: int, monitor: Monitor) -> IntervalHedge:
    capital = float(rule.evaluate_start()[1].continuation)
    stopped = bounds.simulate_holder(rule, path_count, seed, monitor, "hedge")
    mse = Figure.from_samples((capital + stopped.gains - stopped.payments) ** 2)
    return IntervalHedge(capital, mse, Figure.from_samples((capital - stopped.payments) ** 2))


def _simulate_grid_holder(market: Market, position: Position, seed: int, monitor: Monitor) -> ExerciseStatistics:
    portfolio = Portfolio(market=market.select_underlyings(position.get_legs(market)), book=(position,))
    simulator, holder = Simulator(portfolio.market, seed), holders.Holders(portfolio, seed, monitor)
    dates = torch.tensor(position.list_exercise_dates(market))
    chunk_size = min(CHUNK_PATHS, _MAX_CHUNK_NUMBERS // market.grid.steps)

    def simulate_chunk(first_path: int) -> tuple[Tensor, Tensor]:
        paths = simulator.simulate_paths(first_path, chunk_size)[0]
        ends = holder.compute_exercise(paths).end_dates[0]
        return torch.searchsorted(dates, ends), paths[0]["spot"].gather(0, ends[None])[0]

    parts = parallel.map_parallel(simulate_chunk, range(0, min(_MAX_STATISTICS_PATHS, 8 * chunk_size), chunk_size))
    date_indices, levels = (torch.cat(part) for part in zip(*parts, strict=True))
    payments = position.compute_intrinsic(levels[:, None])[:, 0]
    return _compute_statistics(position, len(dates), date_indices, levels, payments)


def _compute_statistics(
    position: Position, date_count: int, date_indices: Tensor, levels: Tensor, payments: Tensor
) -> ExerciseStatistics:
    """Summarize paths that stop at `date_indices` into the exercise dates. All tensors are [paths]."""
    terms, is_exercised = position.model_dump(), payments > 0

    def find_boundary(mask: Tensor) -> list[float]:
        indices, distances = date_indices[mask], (levels[mask] - terms["strike"]).abs()
        minima = levels.new_full((date_count,), math.inf).scatter_reduce(0, indices, distances, "amin")
        is_nearest = distances == minima[indices]
        return levels.new_zeros(date_count).index_put((indices[is_nearest],), levels[mask][is_nearest]).tolist()

    shares = (date_indices[is_exercised].bincount(minlength=date_count).double() / len(payments)).tolist()
    if terms["right"] != "straddle":
        return ExerciseStatistics(shares, find_boundary(is_exercised))
    is_above = levels > terms["strike"]
    return ExerciseStatistics(shares, find_boundary(is_exercised & ~is_above), find_boundary(is_exercised & is_above))
