"""A run of updates: its defaults, its schedule, and the choice of the best weights on validation paths."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from pydantic import Field

from hedgerow_worker.account.batch import Batch
from hedgerow_worker.errors import Reason, RequestError
from hedgerow_worker.learning import eigenbasis, evaluation, optimizer
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.divergence import DivergenceGuard
from hedgerow_worker.learning.eigenbasis import REFRESH_UPDATES
from hedgerow_worker.learning.optimizer import Doubles, TrainState
from hedgerow_worker.learning.rollout import ParameterizedPolicy
from hedgerow_worker.learning.updater import NonFiniteUpdateError, UpdateInputs, UpdateMetrics
from hedgerow_worker.learning.updater_factory import create_updater
from hedgerow_worker.progress import Monitor, Progress
from hedgerow_worker.spec import Count, Spec

MAX_UPDATES = 10_000_000
_CURVE_POINTS, _MAX_PASSES = 20, 150
_SECONDS_BETWEEN_REPORTS = 0.1
# A single update has no schedule that decays from the peak rate.
_SINGLE_UPDATE_RATE_FACTOR = 0.1

Pools = Callable[[int], tuple[Batch, float]]
"""Maps a version to the batch to train on and the version at which that batch expires."""


class Plan(Spec, frozen=True):
    """The requested counts of updates and of paths per update; None selects the default."""

    updates: Annotated[int, Field(ge=1, le=MAX_UPDATES)] | None = None
    batch_paths: Count | None = None

    def resolve_sizes(self, config: Config, available: int) -> tuple[int, int]:
        """Return (updates, paths per update) for a pool of `available` paths."""
        if config.is_volt:
            return self.updates or 1000, min(self.batch_paths or available, available)
        if config.actor_critic:
            return self.updates or 500, min(self.batch_paths or 1024, available)
        tail = 1 - config.objective.alpha if config.objective.kind == "cvar" else 1
        # Only paths in the tail have a gradient, so a thin tail needs a larger minibatch.
        batch_paths = min(self.batch_paths or min(max(1024, 64 * round(0.64 / tail)), 16384), available)
        # More passes than this over a small pool only overfit it.
        max_updates = max(600, _MAX_PASSES * available // batch_paths)
        return self.updates or min(3000 if batch_paths <= 2048 else 2000, max_updates), batch_paths


@dataclass(frozen=True)
class CurvePoint:
    """The mean objective of the minibatches since the last point, and the objective on validation paths."""

    updates: int
    training_loss: float | None
    validation_loss: float | None


@dataclass
class Training:
    """A finished or cancelled run. `train_state` is the state after `best_update` of its `updates`."""

    train_state: TrainState
    batch_paths: int
    updates: int = 0
    best_update: int = 0
    validation_loss: float | None = None
    seconds: float = 0.0
    curve: list[CurvePoint] = field(default_factory=list)
    skipped_updates: int = 0
    rollbacks: int = 0
    surplus: float = 0.0


def apply_update(
    policy: ParameterizedPolicy, state: TrainState, version: int, batch: Batch
) -> tuple[ParameterizedPolicy, TrainState, UpdateMetrics]:
    """Apply one Adam update on the whole `batch`, without modifying the arguments."""
    policy, state = _copy_for_training(policy, state, batch)
    network = policy.rollout.policy
    rate = network.config.learning_rate * (_SINGLE_UPDATE_RATE_FACTOR if network.is_annealed else 1)
    inputs = UpdateInputs(policy, state, eigenbasis.create_bases(network, rotated=False), batch, batch.paths)
    metrics = create_updater(inputs).run_updates(version, 0, np.array([rate]))
    return policy, _require_finite(state.add_steps(network, 1)), metrics


def train_policy(
    policy: ParameterizedPolicy,
    state: TrainState,
    version: int,
    pools: Pools,
    sizes: tuple[int, int],
    validation: Batch | None,
    monitor: Monitor,
    keeps_last: bool = False,
) -> tuple[ParameterizedPolicy, Training]:
    """Train for `sizes` = (updates, paths per update) or until cancellation, without modifying the arguments.

    The result has the weights with the lowest `validation` risk, or with `keeps_last` the last ones. A non-finite
    update is skipped, and a diverged run is rolled back. The run fails only if it diverges before it has improved on
    the initial weights.
    """
    start_time, trainer = time.perf_counter(), _Trainer(policy, state, version, pools, sizes)
    result = trainer.result
    trainer.validate_weights(validation, None, keeps_last)
    for stop in np.unique(np.ceil(np.linspace(0, sizes[0], _CURVE_POINTS + 1)[1:]).astype(int)).tolist():
        losses = trainer.train_until(stop, monitor)
        if result.updates > result.curve[-1].updates:
            trainer.validate_weights(validation, float(np.mean(losses)) if losses else None, keeps_last)
    if validation is None:
        trainer.select_weights(None)
    result.seconds, result.rollbacks = time.perf_counter() - start_time, trainer.guard.rollback_count
    return trainer.policy.with_weights(result.train_state.weights), result


class _Trainer:
    """The mutable state of one call of `train_policy`. Updates run in chunks, between which progress is reported."""

    def __init__(
        self, policy: ParameterizedPolicy, state: TrainState, version: int, pools: Pools, sizes: tuple[int, int]
    ) -> None:
        self.network, self.version, self.pools, (updates, batch_paths) = policy.rollout.policy, version, pools, sizes
        peak = self.network.config.learning_rate
        self.rates = optimizer.anneal_rates(peak, updates) if self.network.is_annealed else np.full(updates, peak)
        batch, self.pool_expiry = pools(version)
        self.policy, self.state = _copy_for_training(policy, state, batch)
        self.bases = eigenbasis.create_bases(self.network, rotated=not self.network.config.actor_critic)
        self.updater = create_updater(UpdateInputs(self.policy, self.state, self.bases, batch, batch_paths))
        self.guard = DivergenceGuard(self.state, self.bases, self.network.is_annealed)
        self.result, self.chunk_updates = Training(self.state, batch_paths), 1
        self.first_error: NonFiniteUpdateError | None = None

    def train_until(self, stop: int, monitor: Monitor) -> list[float]:
        """Train until `stop` updates are complete or `monitor` is cancelled, and return the minibatch losses."""
        result, losses = self.result, []
        while result.updates < stop and not monitor.cancelled.is_set():
            if self.version + result.updates >= self.pool_expiry:
                self._replace_pool()
            chunk_losses = self._run_chunk(stop)
            losses += chunk_losses.tolist()
            self._check_divergence()
            mean_loss = float(chunk_losses.mean()) if len(chunk_losses) else None
            monitor.report(Progress("training", result.updates, len(self.rates), mean_loss))
        return losses

    def validate_weights(self, validation: Batch | None, training_loss: float | None, keeps_last: bool) -> None:
        """Append a curve point, and select the current weights if their validation risk is the lowest so far."""
        result, config, loss = self.result, self.network.config, None
        try:
            if validation is not None:
                loss = evaluation.compute_risk(config, evaluation.evaluate_policy(self.policy, validation))
        except RequestError as error:
            if error.reason is not Reason.NOT_FINITE or not result.updates:
                raise
        result.curve.append(CurvePoint(result.updates, training_loss, loss))
        if loss is not None and (keeps_last or result.validation_loss is None or loss <= result.validation_loss):
            self.select_weights(loss)

    def select_weights(self, validation_loss: float | None) -> None:
        """Copy the current state into the result."""
        result, state = self.result, eigenbasis.unrotate_state(self.bases, self.state)
        result.train_state = _require_finite(state.add_steps(self.network, result.updates))
        result.best_update, result.validation_loss = result.updates, validation_loss

    def _replace_pool(self) -> None:
        del self.updater  # It holds the only reference to its pool, so two pools are never in memory.
        batch, self.pool_expiry = self.pools(self.version + self.result.updates)
        self.updater = create_updater(UpdateInputs(self.policy, self.state, self.bases, batch, self.result.batch_paths))

    def _run_chunk(self, max_stop: int) -> Doubles:
        """Run updates up to the next report, pool expiry, basis refresh or guard window, and return their losses."""
        start, start_time = self.result.updates, time.perf_counter()
        period = REFRESH_UPDATES if len(self.bases.layers) else self.guard.window_updates
        stop = min(start + min(self.chunk_updates, period - start % period), max_stop, self.pool_expiry - self.version)
        if len(self.bases.layers) and start and start % period == 0:
            eigenbasis.refresh_bases(self.bases, self.state, is_first=start == period)
        rates = self.rates[start : int(stop)] * self.guard.rate_factor
        try:
            metrics, skipped_count = self.updater.run_updates(self.version + start, start, rates), 0
        except NonFiniteUpdateError as error:
            metrics, skipped_count = error.completed, 1
            self.first_error = self.first_error or error.with_traceback(None)
        self.guard.record_norms(metrics.gradient_norms.tolist() + [math.inf] * skipped_count)
        count = len(metrics.losses) + skipped_count
        self.result.updates += count
        self.result.skipped_updates += skipped_count
        self.chunk_updates = math.ceil(count * _SECONDS_BETWEEN_REPORTS / (time.perf_counter() - start_time))
        return metrics.losses

    def _check_divergence(self) -> None:
        result, guard = self.result, self.guard
        if (result.updates == len(self.rates) or guard.is_window_complete(result.updates)) and not guard.check_window():
            has_improved = result.validation_loss != result.curve[0].validation_loss
            if self.first_error and not (guard.has_stable_window or has_improved):
                raise self.first_error


def _copy_for_training(
    policy: ParameterizedPolicy, state: TrainState, batch: Batch
) -> tuple[ParameterizedPolicy, TrainState]:
    """Copy `state`, and calibrate the copy's scales on `batch` if it has never been trained."""
    state = state.copy()
    if state.steps.any():
        return policy.with_weights(state.weights), state
    policy.rollout.policy.calibrate_scales(state.weights, batch)
    return ParameterizedPolicy(policy.rollout, state.weights), state


def _require_finite(state: TrainState) -> TrainState:
    if not math.isfinite(state.weights.abs().max()):
        cause = "would no longer be finite; see learning_rate and adam.epsilon"
        raise RequestError("weights", cause, Reason.NOT_FINITE)
    return state
