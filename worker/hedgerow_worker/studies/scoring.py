"""Scoring of one book's policies and baselines: tuning on validation paths, then comparison on test paths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from hedgerow_worker.account.batch import Batch
from hedgerow_worker.hedging.baselines import Baselines
from hedgerow_worker.hedging.sampling import SPLIT_RANGES, Sample, Sampler, count_pool_paths
from hedgerow_worker.learning import evaluation
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.evaluation import Ledger, Rule, RuleRunner
from hedgerow_worker.learning.rollout import ParameterizedPolicy
from hedgerow_worker.numerics.figures import Linearization
from hedgerow_worker.progress import Monitor, Progress
from hedgerow_worker.spec import Fraction, PathCount, Spec
from hedgerow_worker.studies import comparison
from hedgerow_worker.studies.assessment import POLICY, Assessor, Comparison
from hedgerow_worker.studies.comparison import IndifferencePricer, StrategyResult
from hedgerow_worker.studies.stress import Stress

_MAX_BATCH_PATHS, _PILOT_PATHS = 1 << 16, 4096
_LIABILITY_ARRAYS = ("cash_flows", "close_step", "initial_holdings")


class Scoring(Spec, frozen=True):
    """A study's `assessment` settings: the number of test paths, the level of VaR and CVaR, and the stress tests."""

    paths: PathCount = 200_000
    level: Fraction | None = None
    stress: Stress = Stress()


@dataclass(frozen=True)
class Variation:
    """Each strategy's risk and mean loss in the stress scenario `name`."""

    name: str
    paths: int
    strategies: list[StrategyResult]


class Scorer:
    """Scores strategies on the one book that `sampler` simulates, under `config`'s costs, objective and premium."""

    def __init__(self, sampler: Sampler, config: Config, monitor: Monitor) -> None:
        self.sampler, self.config, self.monitor, self.device = sampler, config, monitor, config.get_device()
        # The baselines' holdings are stored with each path.
        numbers_per_path = sampler.elements_per_path + 4 * config.dimensions.dates * config.dimensions.instruments
        self.batch_paths = count_pool_paths(numbers_per_path, config.dtype, _MAX_BATCH_PATHS)
        self.runner, self.redrawn_paths = RuleRunner(config, self.device), 0
        self.baselines: Baselines | None = None

    def tune_baselines(self, paths: int) -> Batch:
        """Tune the classical hedges and include them in later scores. Return the validation batch that was used."""
        first_path = SPLIT_RANGES["validation"].start
        pilot = self.sampler.sample_paths(first_path, min(paths, _PILOT_PATHS), self.config.dtype, Monitor()).batch
        loss_scale = float(pilot.sum_payments().std()) or 1.0
        self.baselines = baselines = Baselines(self.sampler.member, self.config.objective, loss_scale)
        sample = self._sample_paths(self.sampler, first_path, paths, self.monitor, baselines.has_bands)
        baselines.tune_band(self.runner, sample, self.monitor)
        return sample.batch

    def score_policies(
        self,
        policies: Sequence[ParameterizedPolicy],
        scoring: Scoring,
        empty_book: ParameterizedPolicy | float | None = None,
    ) -> tuple[Comparison, float]:
        """Return the comparison on test paths, and the risk of `empty_book`, which its prices are net of."""
        assessor, losses = Assessor(policies, scoring.paths, runner=self.runner), []
        for first_path in range(0, scoring.paths, self.batch_paths):
            self.monitor.report(Progress("scoring", first_path, scoring.paths))
            sample = self.sample_test_paths(self.sampler, first_path, min(self.batch_paths, scoring.paths - first_path))
            assessor.add_batch(sample.batch, self.build_rules(sample))
            if isinstance(empty_book, ParameterizedPolicy):
                losses.append(evaluation.evaluate_policy(empty_book, remove_liability(sample.batch))["loss"])
        self.monitor.report(Progress("scoring", scoring.paths, scoring.paths))
        del sample
        empty_risk = None
        if isinstance(empty_book, ParameterizedPolicy):
            empty_risk = Linearization.from_seeds([self.config.objective.compute_influence(np.concatenate(losses))])
        elif empty_book:
            empty_risk = Linearization(np.array([empty_book]), np.zeros(scoring.paths))
        notes = [self.baselines.band.format_note()] if self.baselines and self.baselines.band else []
        if target := self.config.target_profit:
            notes.append(f"Risk is measured about a profit of {target:,.5g}, so that no hedge spends it on fees.")
        result = assessor.build_comparison(scoring.level, self.sampler.market.is_risk_neutral, empty_risk, notes)
        return result, float(empty_risk.by_seed[0]) if empty_risk else 0.0

    def score_variation(
        self, name: str, policy: ParameterizedPolicy, sampler: Sampler, paths: int, cost_multiple: float = 1.0
    ) -> Variation:
        """Score `policy` and the tuned baselines on at most one batch of the test paths of `sampler`."""
        self.monitor.report(Progress(f"scoring: {name}", 0, 1))
        sample = self.sample_test_paths(sampler, 0, min(paths, self.batch_paths))
        ledgers = self.compute_ledgers(policy, sample, self.build_rules(sample), cost_multiple)
        pricer, level = IndifferencePricer(0, 1), 0.5  # Neither affects the risk or the mean loss.
        strategies = {key: [ledger] for key, ledger in ledgers.items()}
        results = [
            StrategyResult(key, {statistic: figures[statistic] for statistic in ("risk", "mean_loss")})
            for key, figures in comparison.compare_strategies(strategies, self.config.objective, level, pricer).items()
        ]
        return Variation(name, sample.batch.paths, results)

    def compute_ledgers(
        self,
        policy: ParameterizedPolicy,
        sample: Sample,
        rules: Mapping[str, Rule],
        cost_multiple: float = 1.0,
        record: bool = False,
    ) -> dict[str, Ledger]:
        """Return the ledgers of `policy` and `rules` on `sample` by strategy name, with holdings if `record`."""
        policy = policy.with_scaled_costs(cost_multiple)
        ledgers = {POLICY: evaluation.evaluate_policy(policy, sample.batch, record=record, scores=False)}
        for name, rule in rules.items():
            ledgers[name] = self.runner.evaluate_rule(rule, sample.batch, record, cost_multiple)
        return ledgers

    def build_rules(self, sample: Sample) -> dict[str, Rule]:
        """Return the baselines' rules on `sample`, which are empty before `tune_baselines`."""
        return self.baselines.build_rules(sample) if self.baselines else {}

    def sample_test_paths(self, sampler: Sampler, first_path: int, count: int) -> Sample:
        """Sample `count` paths from offset `first_path` in the test range, with the baselines' inputs."""
        monitor = Monitor(cancelled=self.monitor.cancelled)
        return self._sample_paths(sampler, SPLIT_RANGES["test"].start + first_path, count, monitor, with_rules=True)

    def _sample_paths(self, sampler: Sampler, offset: int, count: int, monitor: Monitor, with_rules: bool) -> Sample:
        extras = self.baselines.compute_extras if self.baselines and with_rules else None
        sample = sampler.to_device(self.device).sample_paths(offset, count, self.config.dtype, monitor, extras)
        self.redrawn_paths += sample.redraw_count
        batch = sample.batch
        if self.config.family and self.config.is_cash_sensitive:  # Each member has a different premium.
            batch = batch.with_constant("initial_wealth", self.config.premium)
        return replace(sample, batch=batch.to(self.device))


def remove_liability(batch: Batch) -> Batch:
    """Return `batch` for an empty book: zero payoffs, and no cash flows, early close or initial holdings."""
    arrays = {name: array for name, array in batch.arrays.items() if name not in _LIABILITY_ARRAYS}
    return Batch(arrays | {"payoffs": torch.zeros_like(arrays["payoffs"])})
