"""Bounds on an option's value from a learned holder: a lower bound by following it, and upper bounds by duality.

For any martingale M that starts at zero, the mean over paths of max(discounted payoff - M) is an upper bound (Rogers,
2002; Haugh and Kogan, 2004). Errors in M, including those of the inner means, can only raise it.
"""

import itertools
import math
import threading
from collections.abc import Callable
from dataclasses import fields

import torch
from torch import Tensor

from hedgerow_worker import parallel
from hedgerow_worker.memory import require_memory
from hedgerow_worker.pricing.exercise.fitting import CHUNK_PATHS
from hedgerow_worker.pricing.exercise.rule import ExerciseRuleOutput, HedgeMode, LearnedRule, StoppedPaths
from hedgerow_worker.pricing.exercise.stopping_problem import StoppingProblem
from hedgerow_worker.pricing.portfolio import HolderSettings
from hedgerow_worker.progress import Monitor, Progress

# Budgets in exercise decisions, which bound the run time of the default path counts.
_LOWER_WORK, _NESTED_WORK = 4e7, 1e8

_InnerSampler = Callable[[int, Tensor, Tensor, Tensor, int], Tensor]
"""Returns one sample for each inner path, given the block, state, exposure, random keys and first path index."""


def choose_path_counts(problem: StoppingProblem, settings: HolderSettings, position_count: int) -> tuple[int, int, int]:
    """Return the lower, outer and inner path counts. The defaults divide a budget among `position_count` positions."""
    steps = problem.dates[-1] * problem.market.grid.substeps
    cost = position_count * (problem.last_block + steps / 4) * (1 + problem.leg_count / 8)
    nested = _NESTED_WORK / (cost * problem.last_block / 3)
    lower = settings.lower_paths or int(min(max(_LOWER_WORK / cost, 1 << 15), 1 << 21))
    inner_count = settings.inner_paths or int(min(max(math.sqrt(nested), 32), 1024))
    return lower, settings.outer_paths or int(min(max(nested / inner_count, 128), 2048)), inner_count


def simulate_holder(
    rule: LearnedRule, path_count: int, seed: int, monitor: Monitor, mode: HedgeMode = "controls"
) -> StoppedPaths:
    """Simulate `rule` on `path_count` paths from date 0 that are independent of its training paths."""
    require_memory("holder.lower_paths", 80 * path_count)
    (start, output), keys = rule.evaluate_start(mode), rule.problem.stepper.make_keys(seed, "holder lower bound")

    def simulate_chunk(first_path: int) -> StoppedPaths:
        count = min(CHUNK_PATHS, path_count - first_path)
        return rule.simulate_paths(0, start.state.repeat(count, 1), output.exposure, keys, first_path, mode)

    chunks = _map_with_progress(simulate_chunk, range(0, path_count, CHUNK_PATHS), "following the holder", monitor)
    return StoppedPaths(*(torch.cat([getattr(chunk, item.name) for chunk in chunks]) for item in fields(StoppedPaths)))


class DualBounds:
    """Two martingale upper bounds along outer paths, which always run to expiry."""

    def __init__(self, rule: LearnedRule, outer_count: int, inner_count: int, seed: int, monitor: Monitor) -> None:
        self.rule, self.problem, self.seed, self.monitor = rule, rule.problem, seed, monitor
        self.inner_count, stepper, dates = inner_count, self.problem.stepper, self.problem.dates
        require_memory("holder.outer_paths", 64 * outer_count * len(dates) * (self.problem.leg_count + 4))
        self.states = list(stepper.generate_states(dates, outer_count, stepper.make_keys(seed, "holder outer"), 0))
        self.outputs = [rule.evaluate(block, states.spots, states.factors) for block, states in enumerate(self.states)]
        self.payoffs = [self.problem.discounts[block] * output.payoff for block, output in enumerate(self.outputs)]

    def compute_gaps(self) -> Tensor:
        """Return the duality gaps [outer paths] when M follows the rule's value (Andersen and Broadie, 2004).

        Inner paths are needed only where the payoff is positive, because the rule never exercises elsewhere.
        """

        def sample_continuation(block: int, state: Tensor, exposure: Tensor, keys: Tensor, first_path: int) -> Tensor:
            stopped = self.rule.simulate_paths(block, state, exposure, keys, first_path)
            return stopped.payments - stopped.gains

        blocks = range(1, self.problem.last_block)
        masks = {block: self.payoffs[block] > 0 for block in blocks}
        means = self._compute_inner_means(masks, sample_continuation, "nested upper bound")
        forgone = torch.zeros_like(self.payoffs[0])
        gaps = torch.full_like(forgone, -math.inf)
        for block in blocks:
            payoff, exercises = self.payoffs[block], self.outputs[block].exercises
            excess = torch.where(exercises, 0, payoff - means[block]) - forgone
            gaps = torch.where(payoff > 0, torch.maximum(gaps, excess), gaps)
            forgone = forgone + torch.where(exercises, payoff - means[block], 0)
        return torch.maximum(gaps, -forgone)

    def compute_one_step_bounds(self) -> Tensor:
        """Return the bounds [outer paths] when M follows max(payoff, fitted continuation value)."""
        problem = self.problem

        def compute_value(block: int, output: ExerciseRuleOutput) -> Tensor:
            return problem.discounts[block] * torch.maximum(output.payoff, output.continuation)

        def sample_next_value(block: int, state: Tensor, exposure: Tensor, keys: Tensor, first_path: int) -> Tensor:
            date, end_date = problem.dates[block : block + 2]
            states = problem.stepper.advance_states(state, date, end_date, keys, first_path)
            gains = problem.discounts[block] * (exposure * states.returns).sum(1)
            return compute_value(block + 1, self.rule.evaluate(block + 1, states.spots, states.factors)) - gains

        masks = dict.fromkeys(range(problem.last_block), torch.ones_like(self.payoffs[0], dtype=torch.bool))
        means = self._compute_inner_means(masks, sample_next_value, "one-step upper bound")
        increments = torch.stack([compute_value(b + 1, self.outputs[b + 1]) - means[b] for b in means])
        return (torch.stack(self.payoffs[1:]) - increments.cumsum(0)).amax(0)

    def _compute_inner_means(self, masks: dict[int, Tensor], estimate: _InnerSampler, stage: str) -> dict[int, Tensor]:
        means = {block: torch.zeros_like(self.payoffs[0]) for block in masks}
        keys, chunk_rows = self.problem.stepper.make_keys(self.seed, stage), max(1, CHUNK_PATHS // self.inner_count)
        chunks = [(b, rows) for b in masks for rows in masks[b].nonzero()[:, 0].split(chunk_rows) if len(rows)]

        def average_chunk(index: int) -> None:
            block, rows = chunks[index]
            tensors = (self.states[block].state, self.outputs[block].exposure)
            state, exposure = (values[rows].repeat_interleave(self.inner_count, 0) for values in tensors)
            samples = estimate(block, state, exposure, keys, index * chunk_rows * self.inner_count)
            means[block][rows] = samples.view(len(rows), self.inner_count).mean(1)

        _map_with_progress(average_chunk, range(len(chunks)), stage, self.monitor)
        return means


def _map_with_progress[T](function: Callable[[int], T], items: range, stage: str, monitor: Monitor) -> list[T]:
    lock, done_counts = threading.Lock(), itertools.count(1)

    def run_item(item: int) -> T:
        monitor.raise_if_cancelled()
        result = function(item)
        with lock:
            monitor.report(Progress(stage, next(done_counts), len(items)))
        return result

    return parallel.map_parallel(run_item, items)
