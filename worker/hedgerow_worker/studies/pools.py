"""Pools of training paths that are sampled on demand, in bounded memory."""

import math

from hedgerow_worker.account.batch import Batch
from hedgerow_worker.hedging.sampling import Sampler, count_pool_paths
from hedgerow_worker.hedging.scenario import Scenario
from hedgerow_worker.learning import control_variate
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.evaluation import Rule, RuleRunner
from hedgerow_worker.learning.training import Plan
from hedgerow_worker.progress import Monitor
from hedgerow_worker.studies.stress import Mixture

DEFAULT_PASSES = 8
_MAX_POOL_PATHS, _VOLT_BATCH_PATHS = 1 << 17, 1024
_LEVEL_PATHS = 8192


def uses_control_variate(config: Config, scenario: Scenario, requested: bool | None = None) -> bool:
    """Return whether pools carry the control variate's level. Families and the actor-critic learn the level."""
    if config.objective.kind != "entropic" or config.family or config.actor_critic:
        return False
    return scenario.has_martingale_marks and (not config.is_reproduction if requested is None else requested)


class FreshPools:
    """Samples one pool at a time for one training run. Each path is used about `passes` times.

    A pool's offset in `paths` depends only on the version, so later runs do not reuse paths unless the range wraps
    around. With `fixed_count`, there is a single pool of that many paths.
    """

    def __init__(
        self,
        sampler: Sampler | Mixture,
        config: Config,
        paths: range,
        plan: Plan,
        passes: int,
        version: int,
        fixed_count: int | None = None,
        use_control: bool = False,
    ) -> None:
        self.sampler, self.config, self.passes = sampler.to_device(config.get_device()), config, passes
        self.first_path, self.path_count = paths.start, fixed_count or paths.stop - paths.start
        self._runner = RuleRunner(config, config.get_device()) if use_control else None
        max_batch_paths = plan.batch_paths or _VOLT_BATCH_PATHS if config.is_volt else self.path_count
        self.sizes = plan.resolve_sizes(config, min(self.path_count, max_batch_paths))
        self.last_version = version + self.sizes[0]
        self.fixed_count, self.drawn_paths, self.redrawn_paths = fixed_count, 0, 0

    def __call__(self, version: int) -> tuple[Batch, float]:
        """Return the pool for `version`, and the version at which to replace it."""
        batch_paths = self.sizes[1]
        max_paths = count_pool_paths(self.sampler.elements_per_path, self.config.dtype, _MAX_POOL_PATHS)
        minibatches = min(max(1, max_paths // batch_paths), math.ceil((self.last_version - version) / self.passes))
        size = self.fixed_count or min(minibatches * batch_paths, self.path_count)
        first_path = self.first_path + version * batch_paths % (self.path_count - size + 1)
        sample = self.sampler.sample_paths(first_path, size, self.config.dtype, Monitor())
        self.drawn_paths, self.redrawn_paths = self.drawn_paths + size, self.redrawn_paths + sample.redraw_count
        batch = self._attach_level(sample.batch.to(self.config.get_device()))
        return batch, math.inf if self.fixed_count else version + minibatches * self.passes

    def _attach_level(self, batch: Batch) -> Batch:
        if self._runner is None:
            return batch
        sample = batch.slice_paths(0, _LEVEL_PATHS)
        ledger = self._runner.evaluate_rule(Rule.from_no_hedge(sample), sample)
        payments = ledger["loss"] - ledger["fees"] + ledger["trading_gain"]
        if self.config.objective.parameter * (payments.mean() - payments.min()) > control_variate.MAX_EXPONENT:
            return batch
        return batch.with_constant(control_variate.LEVEL, payments.mean())
