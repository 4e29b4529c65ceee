"""A model's configuration, with its defaults and rules."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field

from hedgerow_worker import metal
from hedgerow_worker.account.batch import Dimensions
from hedgerow_worker.account.risk import Mean, Objective, SquaredLoss
from hedgerow_worker.account.trading import TradingRules
from hedgerow_worker.errors import Reason, RequestError, prefix_error_field
from hedgerow_worker.learning import original_api
from hedgerow_worker.spec import Count, Fraction, NonNegative, Positive, Seed, Spec, require_length

AUTO, PUBLISHED_MLP, HOLDER = "auto", "published_mlp", "exercise_holder"
TIME_MLP, SHARED_LSTM = original_api.TIME_MLP, original_api.SHARED_LSTM
MAX_DATES, MAX_WIDTH, MAX_GROWTH_FACTORS = 100_000, 4096, 4_000_000

Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]


class Cuda(Spec, frozen=True):
    """A CUDA device, by index."""

    index: int = 0


class CudaTarget(Spec, frozen=True):
    """The `target` that selects a CUDA device."""

    cuda: Cuda


class Adam(Spec, frozen=True):
    """Adam's settings. `tensorflow_uncorrected` adds `epsilon` to the second moment's root before bias correction."""

    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    epsilon: Positive = 1e-8
    epsilon_convention: Literal["bias_corrected", "tensorflow_uncorrected"] = "bias_corrected"


class BatchNorm(Spec, frozen=True):
    """Batch normalisation of the hidden layers, for `published_mlp` with `per_date`."""

    enabled: bool = False
    epsilon: Positive = 1e-5
    momentum: Annotated[float, Field(ge=0, le=1)] = 0.1


class FeatureAffine(Spec, frozen=True):
    """A fixed transform of the features: (feature - offset) * scale."""

    offsets: tuple[float, ...]
    scales: tuple[Positive, ...]


class Family(Spec, frozen=True):
    """Training on several books at once. `term_features` are the indices of the features that identify a book."""

    term_features: Annotated[tuple[int, ...], Field(min_length=1)]
    log_risk_aversion_feature: int | None = None
    empty_book_risk: float | None = None


class ActorCritic(Spec, frozen=True):
    """The critic's learning rate as a multiple of the policy's, and the target network's averaging rate."""

    critic_rate_multiple: Positive = 2.0
    target_rate: Annotated[float, Field(gt=0, le=1)] = 0.05


class TrackingLimit(Spec, frozen=True):
    """A limit on the running loss (the rise in the liability's value less that in wealth), and its penalty's weight."""

    limit: NonNegative
    weight: Positive = 10.0


class HolderShape(Spec, frozen=True):
    """An exercise rule's method and sizes. Only the first `deciding_features` feed the rule; all feed the hedge."""

    method: Literal["regression", "direct", "longstaff_schwartz"]
    deciding_features: Width
    controls: Annotated[int, Field(le=16)]


class PolicyConfig(Spec, frozen=True):
    """The dimensions, inputs, network and optimizer settings of a policy."""

    time_steps: Annotated[int, Field(ge=1, le=MAX_DATES)] = 2
    feature_count: Width = 2
    hedge_count: Width = 2
    include_previous_holdings: bool = True
    hidden_width: Width = 8
    max_batch_rows: Count | None = None
    batch_norm: BatchNorm = BatchNorm()
    adam: Adam = Adam()
    feature_affine: FeatureAffine | None = None
    action_scales: tuple[Positive, ...] | None = None
    previous_holding_scales: tuple[Positive, ...] | None = None
    include_wealth: bool = False
    shared_lstm_reset: original_api.SharedLstmReset | None = None
    small_trade_gate: original_api.SmallTradeGate | None = None
    memory_cells: Width | None = None
    anchor_features: tuple[int, ...] | None = None
    options: dict[str, float] | None = None
    hidden_layers: Annotated[int, Field(ge=1, le=16)] | None = None
    activation: Literal["relu", "sigmoid", "tanh"] | None = None
    per_date: bool | None = None
    value_feature: int | None = None
    holder: HolderShape | None = None
    bounded_wealth: bool | None = None


class Config(Spec, frozen=True):
    """A model's configuration. Costs are fractions of the traded value, and growth factors are per period."""

    target: Literal["cpu", "metal"] | CudaTarget = "cpu"
    precision: Literal["f32", "f64"] = "f64"
    policy_engine: str = TIME_MLP
    seed: Seed = 23
    learning_rate: Positive = 0.001
    premium: float = 0.0
    objective: Objective = SquaredLoss()
    trading_costs: tuple[NonNegative, ...] = ()
    liquidation_costs: tuple[NonNegative, ...] = ()
    cash_growth: tuple[Positive, ...] = ()
    income_growth: tuple[Positive, ...] = ()
    trading_ends: tuple[int, ...] | None = None
    tracking_penalty: original_api.TrackingPenalty | None = None
    budget: original_api.Budget = original_api.Budget()
    provenance_budget_bytes: Count = original_api.DEFAULT_PROVENANCE_BYTES
    policy: PolicyConfig = PolicyConfig()
    family: Family | None = None
    actor_critic: ActorCritic | None = None
    control_variate: bool | None = None
    trading_rules: tuple[TradingRules, ...] | None = None
    borrowing_growth: tuple[Positive, ...] | None = None
    tracking_limit: TrackingLimit | None = None

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        """Validate `fields`, and fill in the defaults that depend on the engine and the dimensions."""
        if fields.get("policy_engine", TIME_MLP) not in (TIME_MLP, SHARED_LSTM, PUBLISHED_MLP):
            policy = fields.get("policy", {})
            width = min(max(32, 8 * policy.get("hedge_count", 2)), 128)
            policy = {"hidden_width": width, **policy, "adam": {"beta2": 0.99, **policy.get("adam", {})}}
            learning_rate = 0.015 if fields.get("actor_critic") is None else 0.002
            fields = {"learning_rate": learning_rate, **fields, "policy": policy}
        parsed = cls.parse(fields)
        dates, instruments = parsed.policy.time_steps, parsed.policy.hedge_count
        if dates * instruments > MAX_GROWTH_FACTORS:
            raise RequestError("policy.time_steps", f"times hedge_count must be at most {MAX_GROWTH_FACTORS:,}")
        defaults = dict.fromkeys(("trading_costs", "liquidation_costs"), (0.0,) * instruments)
        defaults |= {"cash_growth": (1.0,) * dates, "income_growth": (1.0,) * (dates * instruments)}
        config = parsed.model_copy(update={name: getattr(parsed, name) or value for name, value in defaults.items()})
        config._check_lengths()
        config._check_engine()
        config._check_critic()
        return config

    def with_bounded_wealth(self, value: bool | None) -> Self:
        """Return a copy with `policy.bounded_wealth` set to `value`."""
        return self.model_copy(update={"policy": self.policy.model_copy(update={"bounded_wealth": value})})

    def with_new_model_defaults(self) -> Self:
        """Add the defaults that a restored checkpoint must not get, because they would change its decisions."""
        is_default = self.policy.bounded_wealth is None and self._prefers_bounded_wealth
        return self.with_bounded_wealth(True) if is_default else self

    @cached_property
    def dimensions(self) -> Dimensions:
        return Dimensions(self.policy.time_steps, self.policy.feature_count, self.policy.hedge_count)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.precision == "f32" else torch.float64

    @property
    def training_measure(self) -> Objective | Mean:
        """The measure that training applies to its kernel's `loss` results."""
        return Mean() if self.family else self.objective

    @property
    def is_volt(self) -> bool:
        return self.policy_engine in (TIME_MLP, SHARED_LSTM)

    @property
    def has_surplus_input(self) -> bool:
        """Whether the policy's wealth input is wealth less the liability's value."""
        if self.policy.bounded_wealth is not None:
            return self.policy.bounded_wealth and self.policy.include_wealth and self.objective.degree == 2
        return self._prefers_bounded_wealth and self.policy_engine == AUTO and self.policy.value_feature is not None

    @property
    def _prefers_bounded_wealth(self) -> bool:
        is_exempt = self.is_reproduction or self.tracking_limit
        return self.policy.include_wealth and self.objective.degree == 2 and not is_exempt

    @property
    def is_reproduction(self) -> bool:
        """Whether the engine reproduces published numbers, and so gets no improvement by default."""
        return self.is_volt or self.policy_engine == PUBLISHED_MLP

    @property
    def target_profit(self) -> float:
        return self.objective.parameter if self.objective.degree == 2 else 0.0

    @property
    def has_costs(self) -> bool:
        has_rule_costs = any(rules.has_extra_costs for rules in self.trading_rules or ())
        return has_rule_costs or any(self.trading_costs) or any(self.liquidation_costs)

    @property
    def has_fixed_costs(self) -> bool:
        return any(rules.fixed_cost for rules in self.trading_rules or ())

    def get_device(self) -> torch.device:
        """Return the device of `target`, or raise `RequestError` if this worker lacks it."""
        if isinstance(self.target, CudaTarget):
            if (index := self.target.cuda.index) >= (count := torch.cuda.device_count()):
                cause = f"CUDA device {index} is absent; this worker has {count}"
                raise RequestError("target", cause, Reason.NO_DEVICE)
            return torch.device("cuda", index)
        if self.target == "cpu":
            return torch.device("cpu")
        if self.precision != "f32":
            raise RequestError("precision", "must be f32 on Metal", Reason.NO_DEVICE)
        if not torch.backends.mps.is_available():
            raise RequestError("target", "this worker has no Metal device", Reason.NO_DEVICE)
        return metal.register_device(torch.device(metal.DEVICE_TYPE))

    def should_sharpen(self, override: bool | None) -> bool:
        """Return whether evaluation and inference sharpen the small-trade gate, given a request's `override`."""
        if (gate := self.policy.small_trade_gate) is None and override is not None:
            raise RequestError("sharpen_gate", "needs a policy with a small_trade_gate")
        return gate is not None and (gate.inference_sharpen if override is None else override)

    @property
    def is_cash_sensitive(self) -> bool:
        """Whether the premium affects the optimal hedge, rather than only shifting the risk."""
        return self.objective.degree == 2 or bool(self.borrowing_growth)

    def require_rows(self, field: str, paths: int) -> None:
        """Raise `RequestError` on `field` if `paths` exceeds a configured `max_batch_rows`."""
        for name, limit in (("policy", self.policy.max_batch_rows), ("budget", self.budget.max_batch_rows)):
            if limit is not None and paths > limit:
                raise RequestError(field, f"{paths} paths exceed {name}.max_batch_rows, which is {limit}")

    def _check_lengths(self) -> None:
        policy, size = self.policy, self.dimensions
        for name in ("trading_costs", "liquidation_costs", "trading_ends", "trading_rules"):
            require_length(name, getattr(self, name), size.instruments, "one for each instrument")
        require_length("cash_growth", self.cash_growth, size.dates, "one for each date")
        require_length("borrowing_growth", self.borrowing_growth, size.dates, "one for each date")
        for date, (borrowing, lending) in enumerate(zip(self.borrowing_growth or (), self.cash_growth, strict=False)):
            if borrowing < lending:
                raise RequestError(f"borrowing_growth[{date}]", f"must be at least cash_growth, {lending}")
        for index, rules in enumerate(self.trading_rules or ()):
            with prefix_error_field(f"trading_rules[{index}]"):
                rules.check_rules()
        if (policy.value_feature or 0) >= size.features:
            raise RequestError("policy.value_feature", f"must be below feature_count, {size.features}")
        require_length("income_growth", self.income_growth, size.dates * size.instruments, "dates times instruments")
        if self.dtype is torch.float32 and abs(self.premium) > torch.finfo(torch.float32).max:
            raise RequestError("premium", "must be finite in float32")
        with prefix_error_field("policy"):
            for name in ("action_scales", "previous_holding_scales", "anchor_features"):
                require_length(name, getattr(policy, name), size.instruments, "one for each instrument")
            for name in ("offsets", "scales") if policy.feature_affine else ():
                values = getattr(policy.feature_affine, name)
                require_length(f"feature_affine.{name}", values, size.features, "one for each feature")
            if not all(-1 <= index < size.features for index in policy.anchor_features or ()):
                raise RequestError("anchor_features", f"each must be a feature's index, below {size.features}, or -1")

    def _check_engine(self) -> None:
        policy, engine = self.policy, self.policy_engine
        if policy.batch_norm.enabled and not (engine == PUBLISHED_MLP and policy.per_date):
            cause = f"must be false, except for the engine {PUBLISHED_MLP} with per_date"
            raise RequestError("policy.batch_norm.enabled", cause)
        original_api.check_settings(engine, policy.feature_count, policy.shared_lstm_reset, self.tracking_penalty)
        if engine == HOLDER and (policy.holder is None or self.family or self.actor_critic):
            raise RequestError("policy_engine", f"can be {HOLDER} only in a model that value_exercise made")
        allowed = {
            "holder": engine == HOLDER,
            "bounded_wealth": not self.is_reproduction and engine != HOLDER,
            "shared_lstm_reset": engine == SHARED_LSTM,
            "small_trade_gate": engine == SHARED_LSTM,
            "memory_cells": not self.is_volt and engine not in (PUBLISHED_MLP, HOLDER),
            "anchor_features": engine in (AUTO, PUBLISHED_MLP),
            "options": not self.is_volt and engine not in (AUTO, PUBLISHED_MLP),
            **dict.fromkeys(("hidden_layers", "activation", "per_date"), engine == PUBLISHED_MLP),
        }
        for name, is_allowed in allowed.items():
            if getattr(policy, name) is not None and not is_allowed:
                raise RequestError(f"policy.{name}", f"does not apply to the engine {engine}")

    def _check_critic(self) -> None:
        policy, family = self.policy, self.family
        if self.tracking_limit and (policy.value_feature is None or self.actor_critic or self.tracking_penalty):
            cause = "needs the liability's value in policy.value_feature, and no actor-critic or tracking_penalty"
            raise RequestError("tracking_limit", cause)
        if not (family or self.actor_critic):
            if self.control_variate is not None:
                raise RequestError("control_variate", "applies only to a family or to the actor-critic")
            return
        if self.actor_critic and self.borrowing_growth:
            raise RequestError("actor_critic", "learns without wealth, so it cannot allow for a borrowing rate")
        field = "family" if family else "actor_critic"
        if self.is_volt or policy.per_date:
            raise RequestError(field, "needs one network for all dates, of an engine other than the volt ones")
        aversion = family and family.log_risk_aversion_feature
        if family and max(family.term_features) >= policy.feature_count:
            raise RequestError("family.term_features", f"each must be below feature_count, {policy.feature_count}")
        if family and aversion not in (None, *family.term_features):
            raise RequestError("family.log_risk_aversion_feature", "must be one of term_features")
        if (self.actor_critic or aversion is not None) and self.objective.kind != "entropic":
            raise RequestError("objective", "must be entropic for the actor-critic, or for a family of aversions")
        if self.target_profit:
            raise RequestError("objective.target_profit", "must be left out in a family, which learns its premiums")
        if self.objective.kind == "semi_squared_loss":
            raise RequestError("objective", "has no best premium for each member of a family; choose another")
        for name in ("include_wealth", "memory_cells") if self.actor_critic else ():
            if getattr(policy, name):
                raise RequestError(f"policy.{name}", "must be left out for the actor-critic, which learns date by date")
