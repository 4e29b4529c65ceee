"""A study from end to end: simulate, train, tune the baselines on validation paths, then score on test paths."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

from hedgerow_worker.account.batch import Batch
from hedgerow_worker.errors import RequestError, prefix_error_field
from hedgerow_worker.hedging.sampling import SPLIT_RANGES, Sampler
from hedgerow_worker.learning import evaluation, training
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.optimizer import TrainState
from hedgerow_worker.learning.rollout import ParameterizedPolicy, Rollout
from hedgerow_worker.learning.training import Pools, Training
from hedgerow_worker.memory import require_memory
from hedgerow_worker.numerics.figures import Figure, Linearization
from hedgerow_worker.pricing import valuation
from hedgerow_worker.pricing.exercise import exercise_valuation, holders
from hedgerow_worker.pricing.exercise.exercise_valuation import ExerciseValuation
from hedgerow_worker.pricing.exercise.holders import SuboptimalExercise
from hedgerow_worker.progress import Monitor, Progress
from hedgerow_worker.studies import surplus
from hedgerow_worker.studies.assessment import Comparison
from hedgerow_worker.studies.pools import FreshPools, uses_control_variate
from hedgerow_worker.studies.scoring import Scorer, Variation, remove_liability
from hedgerow_worker.studies.settings import Study, translate_config_errors
from hedgerow_worker.studies.stress import Mixture

_MAX_SCALE_RATIO = 3

type _Sizes = tuple[int, int]  # The number of updates, and the number of paths in each.


@dataclass(frozen=True)
class TrainedPolicy:
    """A policy with its optimizer state. `version` counts its updates."""

    policy: ParameterizedPolicy
    train_state: TrainState
    version: int


@dataclass(frozen=True)
class StudyFit:
    """A policy and its training for each seed, with the baselines tuned and no test path sampled.

    `speculator` is the policy for an empty book, and `path_counts` has the number of paths sampled by split.
    """

    policies: list[TrainedPolicy]
    trainings: list[Training]
    scorer: Scorer
    price: Figure | None
    speculator: ParameterizedPolicy | None
    path_counts: dict[str, int]
    warnings: list[str]


@dataclass(frozen=True)
class StudyResult:
    """A study's results on test paths. The prices in `comparison` are net of `empty_book_risk`."""

    instruments: Sequence[str]
    feature_names: Sequence[str]
    risk_neutral_price: Figure | None
    empty_book_risk: float
    redrawn_paths: int
    comparison: Comparison
    variations: list[Variation]
    exercise: list[ExerciseValuation]
    seconds: float


def run_study(study: Study, monitor: Monitor, start: TrainedPolicy | None = None) -> tuple[StudyFit, StudyResult]:
    """Fit `study`, then score it on test paths and stress scenarios, and value its exercisable positions."""
    start_time, scoring = time.perf_counter(), study.assessment
    require_memory("assessment.paths", scoring.paths * 8 * 4 * (8 + study.training.seeds))
    fitted = fit_study(study, monitor, start)
    scorer, sampler, policies = fitted.scorer, fitted.scorer.sampler, [trained.policy for trained in fitted.policies]
    comparison, empty_book_risk = scorer.score_policies(policies, scoring, fitted.speculator)
    comparison.warnings.extend(fitted.warnings)
    redrawn_paths, exercisable, cases = scorer.redrawn_paths, sampler.holders.positions, []
    path_count = min(scoring.stress.paths, scoring.paths)
    if scoring.stress.paths > 1:
        cases = [("as studied", sampler, 1.0), *scoring.stress.generate_stress_scenarios(sampler)]
    if cases and exercisable:
        for timing in get_args(SuboptimalExercise):
            cases.append((f"exercised {timing}", sampler.with_exercise(timing), 1.0))
    variations = [scorer.score_variation(name, policies[0], case, path_count, costs) for name, case, costs in cases]
    exercise = []
    for index, item in exercisable.items():
        method = holders.select_method(study, item)
        exercise.append(exercise_valuation.value_position(study, index, method, study.seed, monitor, len(exercisable)))
    return fitted, StudyResult(
        instruments=sampler.labels,
        feature_names=sampler.feature_names,
        risk_neutral_price=fitted.price,
        empty_book_risk=empty_book_risk,
        redrawn_paths=redrawn_paths,
        comparison=comparison,
        variations=variations,
        exercise=exercise,
        seconds=time.perf_counter() - start_time,
    )


def fit_study(study: Study, monitor: Monitor, start: TrainedPolicy | None = None) -> StudyFit:
    """Tune the baselines and train one policy for each seed, from `start` if it is given."""
    study.check_settings()
    if study.training.keep == "start" and not start:
        raise RequestError("training.keep", "can be start only with a model to start from")
    monitor.report(Progress("preparing", 0, 1))
    sampler = Sampler(study.scenario, study.seed, monitor=monitor)
    # Pricing can be slow, so the training settings are checked first.
    config = study.build_config(sampler)
    if start and config.policy.bounded_wealth is None:
        config = config.with_bounded_wealth(start.policy.rollout.config.policy.bounded_wealth)
    else:
        config = config.with_new_model_defaults()
    with translate_config_errors():
        (rollout := Rollout.from_config(config)).get_fallback_reason()
        source = Mixture(sampler, study.training.ranges) if study.training.ranges else sampler
    if start and not _has_compatible_inputs(start.policy.rollout, rollout):
        raise RequestError("training", "gives another network, or other features, than the starting model has")
    with prefix_error_field("family"):
        member_sampler = sampler.with_member(sampler.scenario.resolve_terms(study.objective, {}))
    price = valuation.price_liability(study, study.seed, monitor)
    config = config.model_copy(update={"premium": _resolve_premium(study, config, price)})
    # A policy that is only scored keeps the objective that it was trained for.
    if price and not (start and study.training.keep == "start" and not start.policy.rollout.config.target_profit):
        config = surplus.set_target_profit(config, price.value)

    trainer = _Trainer(study, source, Scorer(member_sampler, config, monitor), monitor)
    warnings = []
    if start and study.training.keep != "start" and not _has_compatible_scale(start, trainer.validation):
        start = None
        warnings = ["The starting policy was for a book of a very different size, so training began afresh."]
    speculator = trainer.train_speculator(config)
    if config.family and speculator:
        ledger = evaluation.evaluate_policy(speculator, remove_liability(trainer.member_batch))
        risk = evaluation.compute_risk(speculator.rollout.config, ledger)
        config = config.model_copy(update={"family": config.family.model_copy(update={"empty_book_risk": risk})})
    seeds = range(study.training.seeds)
    policies, runs = zip(*(trainer.train_policy(config, seed, start) for seed in seeds), strict=True)
    trainer.scorer.redrawn_paths += trainer.redrawn_paths
    if skipped_count := sum(run.skipped_updates for run in runs):
        warnings.append(f"Training skipped {skipped_count:,} updates whose objective or gradient was not finite.")
    path_counts = {"train": trainer.drawn_paths, "validation": trainer.member_batch.paths}
    return StudyFit(list(policies), list(runs), trainer.scorer, price, speculator, path_counts, warnings)


class _Trainer:
    """Trains a study's policies. The constructor samples the validation paths and tunes the baselines on them."""

    def __init__(self, study: Study, sampler: Sampler | Mixture, scorer: Scorer, monitor: Monitor) -> None:
        self.study, self.sampler, self.scorer, self.monitor = study, sampler, scorer, monitor
        path_count = study.training.validation_paths or scorer.batch_paths
        self.member_batch = self.validation = scorer.tune_baselines(path_count)
        """`member_batch` has paths of the study's book, and `validation` those of its whole family and ranges."""
        if study.family or study.training.ranges:
            first_path, dtype = SPLIT_RANGES["validation"].start, scorer.config.dtype
            sample = sampler.to_device(scorer.device).sample_paths(first_path, self.member_batch.paths, dtype, monitor)
            self.validation = sample.batch.to(scorer.device)
        self.drawn_paths = self.redrawn_paths = 0

    def train_policy(self, config: Config, seed: int, start: TrainedPolicy | None) -> tuple[TrainedPolicy, Training]:
        """Train the policy whose seed is the study's plus `seed`."""
        config = config.model_copy(update={"seed": (self.study.seed + seed) % 2**64})
        stage = f"training seed {seed + 1}" if self.study.training.seeds > 1 else "training"
        fresh = self._create_pools(self.sampler, config, start.version if start else 0)
        trained = self._train(config, fresh, fresh.sizes, self.validation, stage, start)
        self.drawn_paths, self.redrawn_paths = fresh.drawn_paths, fresh.redrawn_paths  # The same for every seed.
        return trained

    def train_speculator(self, config: Config) -> ParameterizedPolicy | None:
        """Return a policy for an empty book if trading lowers its risk, which is impossible under martingale marks."""
        objective = self.study.objective
        if objective.degree != 1 or self.study.market.is_risk_neutral:
            return None
        policy = config.policy.model_copy(update={"anchor_features": None, "value_feature": None})
        removed = dict.fromkeys(("family", "actor_critic", "tracking_limit"))
        config = config.model_copy(update={"premium": 0.0, "policy": policy, **removed})
        fresh, validation = self._create_pools(self.scorer.sampler, config, 0), remove_liability(self.member_batch)

        def draw_pool(version: int) -> tuple[Batch, float]:
            batch, renewal_version = fresh(version)
            return remove_liability(batch), renewal_version

        trained = self._train(config, draw_pool, fresh.sizes, validation, "training an empty book", None)[0].policy
        losses = evaluation.evaluate_policy(trained, validation)["loss"]
        figure = Linearization.from_seeds([objective.compute_influence(losses)]).to_figure()
        if objective.kind != "cvar":
            return trained if figure.value < 0 else None
        # CVaR is positively homogeneous, so an empty book's minimum risk is either zero or unbounded below.
        if figure.value < -3 * (figure.standard_error or 0):
            cause = "is so low that betting on the drift lowers CVaR without bound; raise it, or use entropic risk"
            raise RequestError("objective.alpha", cause)
        return None

    def _create_pools(self, sampler: Sampler | Mixture, config: Config, version: int) -> FreshPools:
        settings = self.study.training
        passes, fixed_count = settings.passes, settings.pool_paths
        use_control = uses_control_variate(config, self.study, settings.control_variate)
        return FreshPools(sampler, config, SPLIT_RANGES["train"], settings, passes, version, fixed_count, use_control)

    def _train(
        self, config: Config, pools: Pools, sizes: _Sizes, batch: Batch, stage: str, start: TrainedPolicy | None
    ) -> tuple[TrainedPolicy, Training]:
        """Train on `pools` and validate on `batch`, reporting progress as `stage`."""
        rollout, version, keep = Rollout.from_config(config), start.version if start else 0, self.study.training.keep
        state = TrainState.from_policy(rollout.policy, rollout.device)
        if start:
            tensors = start.train_state.weights, start.train_state.first_moments, start.train_state.second_moments
            weights, first_moments, second_moments = (tensor.to(state.weights) for tensor in tensors)
            state = TrainState(weights, first_moments, second_moments, start.train_state.steps)
        policy = ParameterizedPolicy(rollout, state.weights)
        if start and keep == "start":
            loss = evaluation.compute_risk(config, evaluation.evaluate_policy(policy, batch))
            return TrainedPolicy(policy, state, version), Training(state, sizes[1], validation_loss=loss)
        monitor = Monitor(lambda progress: self.monitor.report(replace(progress, stage=stage)), self.monitor.cancelled)
        policy, run = training.train_policy(policy, state, version, pools, sizes, batch, monitor, keep == "last")
        self.monitor.raise_if_cancelled()
        return TrainedPolicy(policy, run.train_state, version + run.updates), run


def _has_compatible_inputs(first: Rollout, second: Rollout) -> bool:
    has_same_layout = first.policy.layout == second.policy.layout
    return has_same_layout and first.config.has_surplus_input == second.config.has_surplus_input


def _has_compatible_scale(start: TrainedPolicy, batch: Batch) -> bool:
    """Return whether the loss scale calibrated on `batch` is within a factor of `_MAX_SCALE_RATIO` of `start`'s.

    Normalization constants are not refitted on a warm start.
    """
    policy, weights = start.policy.rollout.policy, start.train_state.weights.clone()
    policy.calibrate_scales(weights, batch)
    ratio = policy.get_loss_unit(weights) / policy.get_loss_unit(start.train_state.weights)
    return 1 / _MAX_SCALE_RATIO < ratio < _MAX_SCALE_RATIO


def _resolve_premium(study: Study, config: Config, price: Figure | None) -> float:
    """Return the premium. The default is zero if cash only shifts the risk, and otherwise the liability's value."""
    if study.premium is not None or not config.is_cash_sensitive or (price is None and study.objective.degree == 1):
        return study.premium or 0.0
    if price is None:
        raise RequestError("premium", "is required for a squared loss, as this market cannot price this book")
    return price.value
