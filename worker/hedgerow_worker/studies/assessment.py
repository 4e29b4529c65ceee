"""Comparison of policies and rules on common paths, one batch at a time."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from hedgerow_worker.account import account
from hedgerow_worker.account.batch import Batch
from hedgerow_worker.account.risk import Objective
from hedgerow_worker.errors import Reason, RequestError
from hedgerow_worker.learning import evaluation, family_objective
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.evaluation import Ledger, Rule, RuleRunner
from hedgerow_worker.learning.rollout import ParameterizedPolicy
from hedgerow_worker.market.dynamics.base import to_tensor
from hedgerow_worker.numerics.figures import Linearization
from hedgerow_worker.studies import comparison
from hedgerow_worker.studies.comparison import IndifferencePricer, StrategyResult

POLICY = "policy"
_PLOTTED_PATHS, _DRIFT_PATHS = 200, 100_000
_MAX_FLOAT64_PATHS = 4_000_000  # Larger ledgers keep the model's precision, to halve their memory.
_DEFAULT_LEVEL = 0.95


@dataclass(frozen=True)
class Comparison:
    """Strategies on common paths, the policy first. `level` is that of VaR and CVaR.

    `sample_marks` [paths, dates + 1, instruments] has the first paths, for plots.
    """

    paths: int
    objective: Objective
    level: float
    premium: float
    strategies: list[StrategyResult]
    sample_marks: NDArray[np.floating]
    notes: list[str]
    warnings: list[str]


class Assessor:
    """Accumulates ledgers over `path_count` paths. `policies` has one entry for each training seed.

    If `runner` is given, its configuration supplies the objective.
    """

    def __init__(
        self,
        policies: Sequence[ParameterizedPolicy],
        path_count: int,
        sharpen: bool | None = None,
        runner: RuleRunner | None = None,
    ) -> None:
        self.policies, self.sharpen, rollout = policies, sharpen, policies[0].rollout
        self.runner = runner or RuleRunner(rollout.config, rollout.device)
        self.config: Config = self.runner.config
        self._objective = runner and runner.config.objective
        self._path_count, self._offset = path_count, 0
        self._ledgers: defaultdict[tuple[str, int], dict[str, NDArray[np.floating]]] = defaultdict(dict)
        self._holdings: dict[str, NDArray[np.floating]] = {}
        self._marks: NDArray[np.floating] = np.empty(0)
        self._unit_gains: list[NDArray[np.float64]] | None = None if runner else []
        self._premiums: list[NDArray[np.floating]] = []

    def add_batch(self, batch: Batch, rules: Mapping[str, Rule]) -> None:
        """Run every policy and each of `rules` on `batch`, and append their ledgers."""
        self._objective = self._objective or family_objective.get_member_objective(self.config, batch)
        if not self._holdings:
            self._store_plotted_paths(batch.slice_paths(0, _PLOTTED_PATHS), rules)
        for seed, policy in enumerate(self.policies):
            self._store_ledger(POLICY, seed, evaluation.evaluate_policy(policy, batch, self.sharpen, scores=False))
        for name, rule in rules.items():
            self._store_ledger(name, 0, self.runner.evaluate_rule(rule, batch))
        self._offset += batch.paths
        if self._unit_gains is not None:
            self._unit_gains.append(_compute_unit_gains(self.config, batch))
        if "initial_wealth" in batch.arrays:
            self._premiums.append(batch.arrays["initial_wealth"].cpu().numpy())

    def _store_ledger(self, name: str, seed: int, batch_ledger: Ledger) -> None:
        ledger = self._ledgers[name, seed]
        size = self.config.dtype.itemsize if self._path_count > _MAX_FLOAT64_PATHS else 8
        for key, values in batch_ledger.items():
            if key not in ledger:
                ledger[key] = np.empty(self._path_count, f"f{size}")
            ledger[key][self._offset :][: len(values)] = values

    def _store_plotted_paths(self, batch: Batch, rules: Mapping[str, Rule]) -> None:
        self._marks = batch.arrays["marks"].cpu().numpy().copy()
        ledger = evaluation.evaluate_policy(self.policies[0], batch, self.sharpen, record=True, scores=False)
        self._holdings[POLICY] = ledger["holdings"]
        for name, rule in rules.items():
            ledger = self.runner.evaluate_rule(rule.slice_paths(batch.paths), batch, record=True)
            self._holdings[name] = ledger["holdings"]

    def build_comparison(
        self,
        level: float | None,
        risk_neutral: bool | None,
        empty_book: Linearization | None = None,
        notes: Sequence[str] = (),
        warnings: Sequence[str] = (),
    ) -> Comparison:
        """Return the comparison. Call it only once, because it negates the stored losses in place."""
        config, strategies = self.config.model_copy(update={"objective": self._objective}), defaultdict(list)
        for (name, _), ledger in self._ledgers.items():
            strategies[name].append(ledger)
        if level is None:
            level = config.objective.alpha if config.objective.kind == "cvar" else _DEFAULT_LEVEL
        premium = float(np.concatenate(self._premiums).mean(dtype=np.float64)) if self._premiums else config.premium
        pricer = IndifferencePricer(premium, math.prod(config.cash_growth), empty_book)
        with np.errstate(all="ignore"):
            figures = comparison.compare_strategies(strategies, config.objective, level, pricer)
        for name, by_statistic in figures.items():
            if not all(math.isfinite(number or 0) for figure in by_statistic.values() for number in astuple(figure)):
                cause = f"the losses of {name!r} are too large for their statistics"
                raise RequestError("comparison", cause, Reason.NOT_FINITE)
        losses, warnings = strategies[POLICY][0]["loss"], list(warnings)
        if risk_neutral is None and self._unit_gains:
            warnings += comparison.build_drift_warnings(np.concatenate(self._unit_gains), self._marks[:, 0].mean(0))
        warnings += comparison.build_warnings(losses, config.objective, level, figures, risk_neutral)
        results = []
        for name, (ledger, *_) in strategies.items():
            pnl = np.subtract(0, ledger["loss"], out=ledger["loss"])
            arrays = {"path_pnl": pnl, "sample_holdings": self._holdings[name]}
            arrays |= {f"path_{total}": ledger[total] for total in account.LEDGER}
            results.append(StrategyResult(name, figures[name], arrays))
        return Comparison(len(losses), config.objective, level, premium, results, self._marks, list(notes), warnings)


def detect_drift(config: Config, batch: Batch) -> list[str]:
    """Return drift warnings from a strided sample of `batch`, because files of paths are often sorted."""
    stride = math.ceil(batch.paths / _DRIFT_PATHS)
    sample = Batch({name: array[::stride] for name, array in batch.arrays.items()})
    marks = sample.arrays["marks"][:, 0].mean(0).cpu().numpy()
    return comparison.build_drift_warnings(_compute_unit_gains(config, sample), marks)


def _compute_unit_gains(config: Config, batch: Batch) -> NDArray[np.float64]:
    """Return the gain over cash [paths, instruments] of one unit from date 0 to the close. Its mean is the drift."""
    size, arrays = config.dimensions, {name: array.cpu() for name, array in batch.arrays.items() if name != "features"}
    gains = torch.zeros(batch.paths, size.instruments, dtype=torch.float64)
    for date in range(size.dates):
        constants = {"date": to_tensor(date), "cash_growth": to_tensor(config.cash_growth[date])}
        constants["income_growth"] = to_tensor(config.income_growth[date * size.instruments :][: size.instruments])
        inputs = {"marks": arrays["marks"][:, date].double(), "next_marks": arrays["marks"][:, date + 1].double()}
        inputs |= {"cash_income": arrays["cash_income"][:, date]} if "cash_income" in arrays else {}
        inputs |= {"close_step": arrays["close_step"][:, None]} if "close_step" in arrays else {}
        gains += account.compute_excess_gains(constants, inputs)
    return gains.numpy()
