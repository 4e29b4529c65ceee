"""Walk-forward backtest. Each market fit, policy and band uses only the prices up to its first episode."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from hedgerow_worker.calibration import history
from hedgerow_worker.errors import RequestError, prefix_error_field
from hedgerow_worker.hedging import hedges
from hedgerow_worker.hedging.hedges import ClassicalHedges
from hedgerow_worker.hedging.scenario import DEFAULT_OBSERVABLES
from hedgerow_worker.learning.evaluation import Rule
from hedgerow_worker.market.dynamics.base import Tensors, to_tensor
from hedgerow_worker.market.dynamics.garch import Garch
from hedgerow_worker.numerics.estimation import Floats
from hedgerow_worker.numerics.figures import Figure
from hedgerow_worker.pricing.exercise.holders import ExerciseState
from hedgerow_worker.progress import Monitor, Progress
from hedgerow_worker.spec import Count, Spec
from hedgerow_worker.studies.comparison import StrategyResult
from hedgerow_worker.studies.settings import Study
from hedgerow_worker.studies.stress import ParameterRange
from hedgerow_worker.studies.study import StudyFit, fit_study

IMPLIED_DELTA = "delta at implied volatility"
_RESAMPLES, _MIN_BLOCKS, _REFIT_UPDATES = 2000, 8, 1000


class WalkForwardSchedule(Spec, frozen=True):
    """The first episode's price index, and the intervals between episodes and between refits, in prices."""

    first: int | None = None
    every: Count = 5
    retrain_every: Count = 126


@dataclass(frozen=True)
class History:
    """Prices in date order. Any `implied` volatilities align with the last `len(implied)` prices."""

    prices: Floats
    implied: Floats | None


@dataclass(frozen=True)
class BacktestResult:
    """`starts` has each episode's first price index, and `separate_episodes` is how many would fit without overlap.

    `block_episodes` is the bootstrap's block length, and `trainings` is the number of refits.
    """

    starts: list[int]
    separate_episodes: int
    block_episodes: int
    trainings: int
    strategies: list[StrategyResult]
    warnings: list[str]


def run_backtest(study: Study, series: History, schedule: WalkForwardSchedule, monitor: Monitor) -> BacktestResult:
    """Hedge the study's book along each episode of `series`, refitting the market and the policy on `schedule`."""
    _validate_study(study)
    span = study.market.grid.steps
    first_implied = 0 if series.implied is None else len(series.prices) - len(series.implied)
    min_first = max(history.MIN_PRICES - 1, first_implied)
    first = max(min_first, min(1000, len(series.prices) // 2)) if schedule.first is None else schedule.first
    if first < min_first:
        cause = f"must be at least {min_first}, to leave a history to fit and any implied volatility"
        raise RequestError("first", cause)
    starts = np.arange(first, len(series.prices) - span, schedule.every)
    if len(starts) < 2:
        raise RequestError("prices", f"leave room for fewer than two episodes of {span} steps after price {first}")
    windows = np.split(starts, np.flatnonzero(np.diff((starts - first) // schedule.retrain_every)) + 1)
    fitted, parts = None, []
    for index, window in enumerate(windows):
        monitor.report(Progress("walking forward", index, len(windows)))
        fitted = _refit_study(study, series.prices[: window[0] + 1], fitted, Monitor(cancelled=monitor.cancelled))
        parts.append(_run_episodes(fitted, series, window))
    ledgers = {
        name: {key: np.concatenate([part[name][key] for part in parts]) for key in ledger}
        for name, ledger in parts[0].items()
    }
    count, warnings = len(starts), []
    block = min(2 * math.ceil(span / schedule.every), count - 1)
    if count < _MIN_BLOCKS * block:
        warnings.append(f"{count} episodes make only {count / block:.1f} blocks, so the intervals are unreliable.")
    separate_count = min(count, int(starts[-1] - starts[0]) // span + 1)
    strategies = compare_episodes(ledgers, block, study.seed)
    return BacktestResult(starts.tolist(), separate_count, block, len(windows), strategies, warnings)


def _validate_study(study: Study) -> None:
    with prefix_error_field("study"):
        study.scenario.check_fields()
        if study.training.ranges:
            raise RequestError("training.ranges", "does not apply in a backtest, which fits a market of its own")
        if len(study.market.underlyings) > 1:
            raise RequestError("market.underlyings", "must be one for a backtest")
        if study.market.underlyings[0].dividends_by_date:
            raise RequestError("market.underlyings[0].dividends", "cannot be replayed; state a dividend_yield instead")
        if not all(item.hedged_risk == "delta" for item in study.instruments):
            raise RequestError("hedges", "must be the stock alone, as the history has no other instrument's prices")


def _refit_study(study: Study, prices: Floats, previous: StudyFit | None, monitor: Monitor) -> StudyFit:
    """Fit GARCH to `prices`, and train across its past variances, because later episodes start at other variances."""
    market, stock = study.market, study.market.underlyings[0]
    with prefix_error_field("prices"):
        garch = history.fit_garch(prices, 1 / market.grid.step)
    model = Garch.parse(garch.fields | stock.model_dump(include={"name", "spot", "dividend_yield"}, exclude_none=True))
    low, high = np.quantile(garch.variances, [0.02, 0.95])
    changes = {
        "ranges": (ParameterRange(parameter="variance", low=low, high=max(high, model.variance)),),
        "seeds": 1,
        "validation_paths": study.training.validation_paths or 20_000,
        "updates": study.training.updates or (_REFIT_UPDATES if previous else None),
    }
    # The premium differs by episode, so one policy's wealth input would have no fixed origin.
    observe = tuple(name for name in study.scenario.observe or DEFAULT_OBSERVABLES if name != "wealth")
    market = market.with_underlyings([model]).model_copy(update={"substeps": market.grid.substeps})
    fields = {"market": market, "training": study.training.model_copy(update=changes), "observe": observe}
    with prefix_error_field("study"):
        return fit_study(study.model_copy(update=fields), monitor, previous.policies[0] if previous else None)


def _run_episodes(fitted: StudyFit, series: History, starts: NDArray[np.int64]) -> dict[str, dict[str, Floats]]:
    """Return ledgers by strategy. Each episode is rescaled to the study's spot, to preserve the book's moneyness."""
    sampler, config = fitted.scorer.sampler, fitted.scorer.config
    model, grid = cast(Garch, sampler.market.underlyings[0]), sampler.market.grid
    prices = to_tensor(series.prices[starts[0] : starts[-1] + grid.steps + 1])
    rows = torch.from_numpy(starts - starts[0]) + grid.substeps * torch.arange(grid.dates + 1)[:, None]
    growth = prices[rows] / prices[rows[0]]
    variance = model.filter_variances(grid, prices, model.variance)[rows]
    path = {"spot": model.spot * growth, "log_spot": growth.log(), "variance": variance}

    def replay_history(simulated: Sequence[Tensors], first: int) -> list[Tensors]:
        return [{name: values[:, first : first + simulated[0]["spot"].shape[1]] for name, values in path.items()}]

    sample = fitted.scorer.sample_test_paths(sampler.with_perturbation(replay_history), 0, len(starts))
    rules, exercise_state = fitted.scorer.build_rules(sample), sampler.holders.compute_exercise([path])
    classical = ClassicalHedges(sampler.member, [path], sampler.simulator.initial_paths, exercise_state, False)
    premiums = classical.book_greeks.value[0]
    if series.implied is not None:
        implied = to_tensor(series.implied)[rows + int(starts[0]) - (len(series.prices) - len(series.implied))]
        premiums, rules[IMPLIED_DELTA] = _hedge_at_implied(fitted, {**path, "variance": implied**2}, exercise_state)
    cash = (premiums.numpy() - config.premium) * math.prod(config.cash_growth)
    ledgers = fitted.scorer.compute_ledgers(fitted.policies[0].policy, sample, rules, record=True)
    return {
        name: {"loss": ledger["loss"] - cash, "fees": ledger["fees"], "holdings": ledger["holdings"][:, :, 0]}
        for name, ledger in ledgers.items()
    }


def _hedge_at_implied(fitted: StudyFit, path: Tensors, exercise_state: ExerciseState) -> tuple[torch.Tensor, Rule]:
    """Return the book's Black-Scholes value at date 0, and its delta rule, at each date's variance in `path`."""
    sampler = fitted.scorer.sampler
    scenario = sampler.member.model_copy(update={"greeks_volatility": "current", "observe": None})
    exercise_state = replace(exercise_state, grids={})
    classical = ClassicalHedges(scenario, [path], sampler.simulator.initial_paths, exercise_state, False)
    return classical.book_greeks.value[0], Rule(classical.get_holdings(hedges.DELTA).permute(2, 1, 0))


def compare_episodes(ledgers: dict[str, dict[str, Floats]], block_length: int, seed: int) -> list[StrategyResult]:
    """Return each strategy's mean loss, deviation and fees, with paired differences from the first strategy.

    Overlapping episodes are dependent, so all strategies share the resamples of one circular block bootstrap.
    """
    from arch.bootstrap import CircularBlockBootstrap

    indices = np.arange(len(next(iter(ledgers.values()))["loss"]))
    bootstrap = CircularBlockBootstrap(block_length, indices, seed=seed)
    rows = np.array([indices, *(resample for (resample,), _ in bootstrap.bootstrap(_RESAMPLES))])
    strategies, reference = [], dict[str, Floats]()
    for name, ledger in ledgers.items():
        losses = ledger["loss"][rows]
        draws = {"mean_loss": losses.mean(1), "deviation": losses.std(1, ddof=1), "fees": ledger["fees"][rows].mean(1)}
        figures = {key: Figure.from_bootstrap(draws[key], reference.get(key), len(ledgers) - 1) for key in draws}
        reference = reference or draws
        arrays = {"pnl": -ledger["loss"], "holdings": np.ascontiguousarray(ledger["holdings"])}
        strategies.append(StrategyResult(name, figures, arrays))
    return strategies
