"""Fit an exercise rule by backward induction, each date with the later decisions fixed.

The regression and direct methods are those of Becker, Cheridito and Jentzen (2020 and 2019), and the polynomial rule
that of Longstaff and Schwartz (2001). The neural fits also learn a hedge, whose gains are subtracted from each path's
future cash flow as a control variate: the target keeps its mean and loses most of its variance.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from hedgerow_worker import parallel
from hedgerow_worker.errors import prefix_error_field
from hedgerow_worker.kernels.recurrence import Tensors
from hedgerow_worker.learning.config import HOLDER, Config
from hedgerow_worker.learning.regression import Regression
from hedgerow_worker.learning.rollout import ParameterizedPolicy, Rollout
from hedgerow_worker.memory import require_memory
from hedgerow_worker.numerics.estimation import RunningMean, build_undersampling_error, find_undersampled
from hedgerow_worker.pricing.exercise.rule import LearnedRule
from hedgerow_worker.pricing.exercise.stopping_problem import StoppingProblem
from hedgerow_worker.pricing.portfolio import HolderSettings
from hedgerow_worker.progress import Monitor, Progress

CHUNK_PATHS = 16384
_POOL_ELEMENTS, _MAX_PATHS, _BATCH_PATHS, _SCALING_PATHS = 50_000_000, 1 << 19, 2048, 2048
_TOTAL_UPDATES, _MIN_UPDATES, _FIRST_FIT_MULTIPLE = 4000, 75, 3


@dataclass(frozen=True)
class _Pool:
    """Paths as [blocks, paths, width], in float32. `returns` are those of the interval that ends at the block."""

    spots: Tensor
    returns: Tensor
    factors: Tensor

    def get_state(self, block: int, count: int | None = None) -> tuple[Tensor, Tensor | None]:
        """Return the spots and any volatility factors of the first `count` paths at `block`."""
        return self.spots[block, :count], self.factors[block, :count] if self.factors.shape[2] else None


def fit_rule(
    problem: StoppingProblem, method: str, settings: HolderSettings, seed: int, monitor: Monitor
) -> LearnedRule:
    """Simulate training paths and fit a rule by `method`: regression, direct or longstaff_schwartz."""
    with prefix_error_field("holder"):
        rollout = Rollout.from_config(_build_config(problem, method, settings, seed))
    path_size = len(problem.dates) * (2 * problem.leg_count + problem.stepper.factor_count)
    path_count = settings.training_paths or max(CHUNK_PATHS, min(_MAX_PATHS, _POOL_ELEMENTS // path_size))
    require_memory("holder.training_paths", 4 * path_count * (path_size + 12 * (problem.leg_count + 20)))
    pool = _simulate_pool(problem, path_count, seed, monitor)
    _check_sampling(problem, pool)
    rule = LearnedRule(problem, ParameterizedPolicy(rollout, torch.zeros(rollout.policy.size, device=rollout.device)))
    updates = settings.updates or max(_MIN_UPDATES, min(_TOTAL_UPDATES // problem.last_block, 600))
    _Fitter(rule, pool, updates, monitor).fit()
    return rule


def _build_config(problem: StoppingProblem, method: str, settings: HolderSettings, seed: int) -> Config:
    policy = problem.build_policy_fields(method) | {"hidden_width": settings.hidden_width or 32}
    fields = {"policy_engine": HOLDER, "precision": "f32", "seed": seed, "policy": policy}
    return Config.from_fields(fields | {"target": settings.target or "cpu"})


def _simulate_pool(problem: StoppingProblem, count: int, seed: int, monitor: Monitor) -> _Pool:
    stepper, keys = problem.stepper, problem.stepper.make_keys(seed, "holder training")
    widths = problem.leg_count, problem.leg_count, stepper.factor_count
    pool = _Pool(*(torch.empty(len(problem.dates), count, width) for width in widths))

    def fill_chunk(start: int) -> None:
        monitor.raise_if_cancelled()
        rows = slice(start, start + CHUNK_PATHS)
        chunk_size = min(CHUNK_PATHS, count - start)
        for block, states in enumerate(stepper.generate_states(problem.dates, chunk_size, keys, start)):
            pool.spots[block, rows], pool.returns[block, rows] = states.spots, states.returns
            if states.factors is not None:
                pool.factors[block, rows] = states.factors

    parallel.map_parallel(fill_chunk, range(0, count, CHUNK_PATHS))
    return pool


def _check_sampling(problem: StoppingProblem, pool: _Pool) -> None:
    """Raise `RequestError` if a spot at expiry is undersampled, as the payoff and the control variate depend on it."""
    for leg, name in enumerate(problem.market.names):
        ratios, forward = RunningMean(), problem.market.compute_forwards(leg, problem.dates[-1])[-1]
        ratios.add_samples((pool.spots[-1, :, leg].double() / forward).numpy())
        if not problem.market.underlyings[leg].dividends_by_date and find_undersampled(ratios):
            raise build_undersampling_error(name, ratios.count)


class _Fitter:
    def __init__(self, rule: LearnedRule, pool: _Pool, updates: int, monitor: Monitor) -> None:
        self.rule, self.problem, self.holder = rule, rule.problem, rule.holder
        self.pool, self.updates, self.monitor = pool, updates, monitor
        self.regressions: dict[str, Regression] = {}
        blocks = range(1, self.problem.last_block + 1, max(1, self.problem.last_block // 12))
        states = (pool.get_state(block, _SCALING_PATHS) for block in blocks)
        sample = torch.cat([self.problem.compute_features(spots, factors) for spots, factors in states]).double()
        deviations = sample.std(0, correction=0)
        is_varying = deviations > 1e-6 * sample.abs().mean(0)
        self.scaling = {"offsets": sample.mean(0).float(), "scales": torch.where(is_varying, 1 / deviations, 0).float()}
        self.unit = max(float(deviations[1]), 1e-3 * float(sample[:, 0].abs().mean()), 1e-30)
        self._store_weights(slice(None), self.scaling | {"unit": torch.tensor(self.unit)})

    def fit(self) -> None:
        problem, pool = self.problem, self.pool
        cash_flow = next_value = problem.position.compute_intrinsic(pool.spots[-1])[:, 0]
        for block in range(problem.last_block - 1, -1, -1):
            self.monitor.report(Progress("learning the holder", problem.last_block - 1 - block, problem.last_block))
            discount, returns = problem.discounts[block + 1] / problem.discounts[block], pool.returns[block + 1]
            spots, factors = pool.get_state(block)
            scaled = self.holder.standardise_features(self.scaling, problem.compute_features(spots, factors))
            payoff, cash_flow = problem.position.compute_intrinsic(spots)[:, 0], discount * cash_flow
            self._fit_value(block, scaled, payoff, cash_flow)
            output = self.rule.evaluate(block, spots, factors)
            cash_flow = cash_flow - (output.exposure * returns).sum(1)
            if self.holder.stop and block:
                advantage = torch.where(payoff > 0, payoff - cash_flow, 0)[:, None] / self.unit
                self._fit_network("stop", block, self.holder.build_inputs(scaled), advantage, torch.zeros_like(payoff))
                output = self.rule.evaluate(block, spots, factors)
            if self.holder.hedge:
                change = discount * next_value - output.continuation.clamp_min(0)
                self._fit_network("hedge", block, scaled, spots * returns / self.unit, change / self.unit)
            cash_flow = torch.where(output.exercises, payoff, cash_flow)
            next_value = torch.maximum(payoff, output.continuation)

    def _fit_value(self, block: int, scaled: Tensor, payoff: Tensor, cash_flow: Tensor) -> None:
        time_value = (cash_flow - payoff) / self.unit
        if self.holder.is_linear:
            is_included = payoff > 0 if block else torch.ones_like(payoff, dtype=torch.bool)
            self._fit_linear(block, scaled, time_value, is_included.nonzero()[:, 0])
            return
        returns, controls = self.pool.returns[block + 1], self.problem.compute_controls(self.pool.spots[block])
        gains = [(exposure * returns).sum(1) / self.unit for exposure in controls]
        moves = torch.stack([torch.ones_like(payoff), *gains], 1)
        self._fit_network("value", block, self.holder.build_inputs(scaled), moves, time_value)

    def _fit_linear(self, block: int, scaled: Tensor, targets: Tensor, rows: Tensor) -> None:
        """Regress `targets` on `scaled` over `rows`, summing cross products in chunks that fit the cache."""

        def compute_products(chunk: Tensor) -> Tensor:
            inputs, responses = self.holder.build_inputs(scaled.index_select(0, chunk)), targets[chunk, None]
            design = torch.cat([inputs.T, torch.ones_like(responses.T), responses.T]).double()
            return design[:-1] @ design.T

        products = torch.stack(parallel.map_parallel(compute_products, rows.split(CHUNK_PATHS))).sum(0)
        solution = torch.linalg.pinv(products[:, :-1], rtol=1e-10, hermitian=True) @ products[:, -1]
        if len(rows) < 4 * len(products):  # Too few paths are in the money for a fit, so the rule continues.
            solution = torch.nn.functional.pad(torch.zeros_like(solution[1:]), (0, 1), value=1e-6)
        self._store_weights(block, {"value.output.weight": solution[:-1, None], "value.output.bias": solution[-1:]})

    def _fit_network(self, name: str, block: int, rows: Tensor, moves: Tensor, targets: Tensor) -> None:
        is_first = name not in self.regressions
        if is_first:
            network, config = getattr(self.holder, name), self.holder.config
            self.regressions[name] = Regression(network, rows.shape[1], moves.shape[1], config, name == "stop")
        sizes = self.updates * (_FIRST_FIT_MULTIPLE if is_first else 1), min(_BATCH_PATHS, len(rows))
        self._store_weights(block, self.regressions[name].fit(rows, moves, targets, sizes, self.monitor))

    def _store_weights(self, blocks: int | slice, weights: Tensors) -> None:
        flat_weights = self.rule.policy.weights
        for name, values in weights.items():
            self.holder.get_parameter(flat_weights, name)[blocks] = values.to(torch.float32).to(flat_weights.device)
