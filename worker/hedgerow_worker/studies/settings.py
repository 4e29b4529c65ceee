"""A study's settings, and the model configuration that is derived from them."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from hedgerow_worker.account.risk import Objective
from hedgerow_worker.errors import RequestError, prefix_error_field
from hedgerow_worker.hedging import features
from hedgerow_worker.hedging.sampling import Sampler
from hedgerow_worker.hedging.scenario import DEFAULT_OBSERVABLES, Scenario
from hedgerow_worker.learning import config, devices
from hedgerow_worker.learning.config import Config, CudaTarget, TrackingLimit, Width
from hedgerow_worker.learning.training import Plan
from hedgerow_worker.spec import Count, PathCount, Positive, Seed
from hedgerow_worker.studies.pools import DEFAULT_PASSES
from hedgerow_worker.studies.scoring import Scoring
from hedgerow_worker.studies.stress import ParameterRange

_MEMORY_CELLS = 4
_DERIVED_POLICY_FIELDS = ("time_steps", "feature_count", "hedge_count", "anchor_features", "value_feature")


class StudyTraining(Plan, frozen=True):
    """A study's `training` settings."""

    engine: str = config.AUTO
    learner: Literal["pathwise", "actor_critic"] | None = None
    actor_critic: dict[str, float] | None = None
    hidden_width: Width | None = None
    memory_cells: Annotated[int, Field(le=256)] | None = None
    learning_rate: Positive | None = None
    passes: Count = DEFAULT_PASSES
    pool_paths: PathCount | None = None
    validation_paths: PathCount | None = None
    keep: Literal["best", "last", "start"] | None = None
    control_variate: bool | None = None
    seeds: Annotated[int, Field(ge=1, le=100)] = 1
    precision: Literal["f32", "f64"] = "f32"
    target: Literal["cpu", "metal"] | CudaTarget | None = None
    options: dict[str, float] | None = None
    policy: dict[str, Any] | None = None
    ranges: Annotated[tuple[ParameterRange, ...], Field(max_length=64)] | None = None

    @property
    def has_critic(self) -> bool:
        return self.learner == "actor_critic"


class Study(Scenario, frozen=True):
    """A scenario with an objective, and the settings for training and assessment."""

    name: str = "study"
    seed: Seed = 1
    objective: Objective
    premium: float | None = None
    tracking_limit: TrackingLimit | None = None
    training: StudyTraining = StudyTraining()
    assessment: Scoring = Scoring()

    @property
    def scenario(self) -> Scenario:
        """The scenario fields alone, with the actor-critic's default observations filled in."""
        fields = {name: getattr(self, name) for name in Scenario.model_fields}
        if self.training.has_critic and self.observe is None:
            fields["observe"] = (*DEFAULT_OBSERVABLES, "gamma", "sensitivities")
        return Scenario.model_construct(**fields)

    def check_settings(self) -> None:
        """Raise `RequestError` if the settings are inconsistent with each other or with the scenario."""
        settings = self.training
        if not self.book:
            raise RequestError("book", "must hold at least one position")
        if settings.actor_critic is not None and not settings.has_critic:
            raise RequestError("training.actor_critic", 'needs learner = "actor_critic"')
        if settings.control_variate and not self.has_martingale_marks:
            raise RequestError("training.control_variate", "needs a market without drift or arbitrage")
        if settings.control_variate and not (self.family or self.objective.kind == "entropic"):
            raise RequestError("training.control_variate", "applies only to entropic risk or to a family")
        for name in (settings.policy or {}).keys() & _DERIVED_POLICY_FIELDS:
            raise RequestError(f"training.policy.{name}", "follows from the study, so it must be left out")
        if self.tracking_limit and not features.select_anchor(self.scenario):
            cause = "needs the book's value, so greeks must be observed and a stock be a hedge"
            raise RequestError("tracking_limit", cause)
        if self.family and self.objective.degree == 2 and (self.premium is not None or not self.market.is_risk_neutral):
            cause = "with a squared loss gives each member its expected payoff as premium, so state no premium or drift"
            raise RequestError("family", cause)
        if self.family and "wealth" in (self.observe or ()):
            raise RequestError("observe", "cannot have wealth in a family, whose members' premiums are not yet known")

    def build_config(self, sampler: Sampler) -> Config:
        """Return the model configuration for the features and instruments of `sampler`."""
        settings, fields = self.training, sampler.build_config_fields()
        fields |= settings.model_dump(include={"learning_rate", "precision", "target"}, exclude_none=True)
        fields.setdefault("target", devices.get_default_target())
        fields |= {"policy_engine": settings.engine, "seed": self.seed, "objective": self.objective.to_dict()}
        fields["policy"] |= self._build_policy_fields(sampler) | (settings.policy or {})
        fields["tracking_limit"] = self.tracking_limit
        if settings.has_critic:
            fields["actor_critic"] = settings.actor_critic or {}
        learns_levels = settings.has_critic or bool(self.family)
        if learns_levels and self.has_martingale_marks and settings.control_variate is not False:
            fields["control_variate"] = True
        with translate_config_errors():
            return Config.from_fields(fields)

    def _build_policy_fields(self, sampler: Sampler) -> dict[str, Any]:
        settings, is_volt = self.training, self.training.engine in (config.TIME_MLP, config.SHARED_LSTM)
        # The entropic hedge is independent of wealth. Under CVaR, a policy with a wealth input takes more risk after a
        # loss, which lowers the CVaR slightly and makes the far tail much heavier, so that input is opt-in.
        needs_wealth = not self.family and (self.objective.degree == 2 or bool(self.tracking_limit))
        has_wealth = "wealth" in self.observe if self.observe else needs_wealth
        policy: dict[str, Any] = {"include_wealth": has_wealth} | ({"hidden_width": 32} if is_volt else {})
        policy |= settings.model_dump(include={"hidden_width", "options"}, exclude_none=True)
        if settings.engine in (config.AUTO, config.PUBLISHED_MLP):
            policy["anchor_features"] = sampler.find_anchor_features()
        if settings.engine == config.SHARED_LSTM:
            policy["shared_lstm_reset"] = {}
        may_use_surplus = has_wealth and not is_volt and settings.engine != config.PUBLISHED_MLP
        uses_value = settings.has_critic or self.family or self.tracking_limit or may_use_surplus
        if uses_value and features.BOOK_VALUE in sampler.feature_names:
            policy["value_feature"] = sampler.feature_names.index(features.BOOK_VALUE)
        needs_memory = settings.engine == config.AUTO and not settings.has_critic and self._has_hidden_state(sampler)
        cells = _MEMORY_CELLS * needs_memory if settings.memory_cells is None else settings.memory_cells
        return policy | {"memory_cells": cells or None}

    def _has_hidden_state(self, sampler: Sampler) -> bool:
        models, initial_paths = self.market.underlyings, sampler.simulator.initial_paths
        factors = (model.get_factors(path) for model, path in zip(models, initial_paths, strict=True))
        hides_statistics = not self.observes("statistics") and any(position.is_path_dependent for position in self.book)
        hides_variance = not self.observes("variance") and any(factors)
        return hides_variance or hides_statistics or any(model.has_hidden_factors for model in models)


@contextlib.contextmanager
def translate_config_errors() -> Iterator[None]:
    """Rewrite the `Config` field in a `RequestError` as the study key that it came from."""
    try:
        yield
    except RequestError as error:
        field = error.field.removeprefix("policy_")
        if (setting := field.removeprefix("policy.")) in StudyTraining.model_fields:
            field = setting
        error.field = field
        with prefix_error_field("" if field.startswith(("objective", "family", "tracking_limit")) else "training"):
            raise
