"""Keep a premium above the liability's value out of training.

The squared loss penalises a profit as it does a loss, so its minimiser would spend such a surplus on fees. Under the
semi-squared loss, fees that the surplus covers would cost nothing.
"""

import math

from hedgerow_worker.account.batch import Batch
from hedgerow_worker.account.risk import SemiSquaredLoss, SquaredLoss
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.evaluation import Rule, RuleRunner
from hedgerow_worker.learning.training import Pools
from hedgerow_worker.studies.assessment import detect_drift

_SAMPLE_PATHS, _MIN_STANDARD_ERRORS = 100_000, 4


def set_target_profit(config: Config, liability_value: float) -> Config:
    """Return `config` with the premium's excess over `liability_value`, grown to the last date, as its target."""
    if not _needs_target_profit(config) or config.premium <= liability_value:
        return config
    target = (config.premium - liability_value) * math.prod(config.cash_growth)
    return config.model_copy(update={"objective": config.objective.model_copy(update={"target_profit": target})})


class SurplusFreePools:
    """Training pools whose payoffs include the surplus that is estimated on the pool at `version`."""

    def __init__(self, config: Config, pools: Pools, version: int) -> None:
        self._pools, self._first = pools, {version: pools(version)}
        self.surplus = _estimate_surplus(config, self._first[version][0])

    def __call__(self, version: int) -> tuple[Batch, float]:
        batch, renewal_version = self._first.pop(version) if version in self._first else self._pools(version)
        return self.add_surplus(batch), renewal_version

    def add_surplus(self, batch: Batch) -> Batch:
        """Return `batch` with the surplus added to its payoffs."""
        return Batch({**batch.arrays, "payoffs": batch.arrays["payoffs"] + self.surplus}) if self.surplus else batch


def _estimate_surplus(config: Config, batch: Batch) -> float:
    """Return the mean profit without a hedge on `batch`, if it is significantly positive, and otherwise zero.

    If the marks drift, the mean payoff is not the liability's value, so no surplus can be identified.
    """
    if not _needs_target_profit(config):
        return 0.0
    wealth = batch.arrays["initial_wealth"].mean() if "initial_wealth" in batch.arrays else config.premium
    if batch.sum_payments().mean() >= wealth * math.prod(config.cash_growth):
        return 0.0
    stride = math.ceil(batch.paths / _SAMPLE_PATHS)
    sample = Batch({name: array[::stride].contiguous() for name, array in batch.arrays.items()})
    profits = -RuleRunner(config, config.get_device()).evaluate_rule(Rule.from_no_hedge(sample), sample)["loss"]
    is_significant = profits.mean() * math.sqrt(len(profits)) > _MIN_STANDARD_ERRORS * profits.std()
    return float(profits.mean()) if is_significant and not detect_drift(config, sample) else 0.0


def _needs_target_profit(config: Config) -> bool:
    is_unset = isinstance(config.objective, SquaredLoss | SemiSquaredLoss) and config.objective.target_profit is None
    return is_unset and not (config.is_reproduction or config.family)
