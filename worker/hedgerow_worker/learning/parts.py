"""The parts that a rollout composes around the policy and the account: costs, limits, further inputs and scores."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from hedgerow_worker.account import account, trading
from hedgerow_worker.kernels.recurrence import Tensors
from hedgerow_worker.learning import control_variate, family_objective
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.policies.base import Mode, Observation, Policy
from hedgerow_worker.learning.policies.critic import Critic, get_aversion
from hedgerow_worker.learning.policies.scaled import ScaledPolicy

SCORE = "score"
"""The per-path value whose risk training minimises. It is the loss, unless a part replaces it in `finish`."""


class Part:
    """An optional component of a rollout. Each hook returns the entries that it adds or replaces."""

    state: tuple[str, ...] = ()
    """The names of the [paths, 1] state entries that the part needs. Those that `begin` omits start at zero."""
    results: tuple[str, ...] = ()
    """The names of the final state entries that an evaluation returns."""
    training_results: tuple[str, ...] = ()

    def __init__(self, config: Config) -> None:
        self.config = config

    def build_constants(self) -> Tensors:
        """Return float64 constants, each [width] or [rows, width] by date. The last row serves all later dates."""
        return {}

    def begin(self, inputs: Tensors, state: Tensors) -> Tensors:
        """Return initial state entries, given the account's initial `state`."""
        return {}

    def step(self, weights: Tensors, observation: Observation, state: Tensors) -> Tensors:
        """Return state entries for the next date, given the `state` before this date's trade."""
        return {}

    def finish(self, inputs: Tensors, state: Tensors) -> Tensors:
        """Return final entries, given the `state` after liquidation and after the preceding parts."""
        return {}


class _RatesAndCosts(Part):
    """The date index, premium, proportional costs and growth factors, which every account reads."""

    def build_constants(self) -> Tensors:
        config, dates = self.config, self.config.dimensions.dates
        return {
            "date": _to_column(range(dates + 1)),
            "premium": _to_column([config.premium]),
            "trading_costs": _to_column(config.trading_costs).T,
            "liquidation_costs": _to_column(config.liquidation_costs).T,
            "cash_growth": _to_column(config.cash_growth),
            "income_growth": _to_column(config.income_growth).view(dates, -1),
        }


class _TradingEnds(Part):
    def build_constants(self) -> Tensors:
        dates = _to_column(range(self.config.dimensions.dates))
        return {"tradable": (dates < torch.tensor(self.config.trading_ends)).double()}


class _BorrowingSpread(Part):
    def build_constants(self) -> Tensors:
        return {"borrowing": _to_column(self.config.borrowing_growth or ()) - _to_column(self.config.cash_growth)}


class _TradingRules(Part):
    def build_constants(self) -> Tensors:
        return trading.build_constants(self.config.trading_rules or (), self.config.dtype)


class _Compounding(Part):
    """The factor by which a critic compounds wealth and value to the last date."""

    def build_constants(self) -> Tensors:
        return {"growth_to_end": _compound_to_end([*self.config.cash_growth, 1.0])}


class _Reserve(Part):
    """The present value of `target_profit`, which a policy subtracts from its wealth input."""

    def build_constants(self) -> Tensors:
        return {"reserve": self.config.target_profit / _compound_to_end(self.config.cash_growth)}


class _Totals(Part):
    state = results = account.LEDGER


class _TrackingPenalty(Part):
    """Flags the paths that breach the original API's `tracking_penalty`. It does not change the score."""

    state, results, training_results = ("breached", "tracking_limit"), ("breached",), ("breached",)

    def begin(self, inputs: Tensors, state: Tensors) -> Tensors:
        assert self.config.tracking_penalty
        return {"tracking_limit": self.config.tracking_penalty.threshold_multiple * self._get_liability(inputs)}

    def step(self, weights: Tensors, observation: Observation, state: Tensors) -> Tensors:
        constants, inputs, limit = observation.constants, observation.inputs, state["tracking_limit"]
        is_breached = account.is_breached(constants, inputs, state["wealth"], self._get_liability(inputs), limit)
        return {"breached": torch.where(is_breached, 1, state["breached"])}

    def _get_liability(self, inputs: Tensors) -> Tensor:
        return inputs["features"][:, self.config.tracking_penalty.liability_feature, None]  # type: ignore[union-attr]


class _TrackingLimit(Part):
    """Penalises the score by the amount by which the hedged book's maximum running loss exceeds the limit."""

    state, results = ("initial_shortfall", "max_loss"), (SCORE, "past_tracking_limit")

    def begin(self, inputs: Tensors, state: Tensors) -> Tensors:
        return {"initial_shortfall": self._compute_shortfall(inputs, state)}

    def step(self, weights: Tensors, observation: Observation, state: Tensors) -> Tensors:
        loss = self._compute_shortfall(observation.inputs, state) - state["initial_shortfall"]
        loss = account.mask_closed(observation.constants, observation.inputs, loss)
        return {"max_loss": torch.maximum(state["max_loss"], loss)}

    def finish(self, inputs: Tensors, state: Tensors) -> Tensors:
        config, loss = self.config, state[SCORE]
        assert config.tracking_limit
        max_loss = torch.maximum(state["max_loss"], loss - state["initial_shortfall"])
        penalty = config.tracking_limit.weight * (max_loss - config.tracking_limit.limit).relu()
        is_breached = penalty > 0
        if config.objective.degree == 1:
            return {SCORE: loss + penalty, "past_tracking_limit": is_breached.to(loss.dtype)}
        error = loss + config.target_profit
        error = error if config.objective.kind == "squared_loss" else error.relu()
        squares = torch.where(is_breached, error * error + penalty * penalty, 1)
        score = torch.where(is_breached, squares.sqrt() - config.target_profit, loss)
        return {SCORE: score, "past_tracking_limit": is_breached.to(loss.dtype)}

    def _compute_shortfall(self, inputs: Tensors, state: Tensors) -> Tensor:
        return inputs["features"][:, self.config.policy.value_feature, None] - state["wealth"]


class _FamilyCritic(Part):
    """Scores each path against the level that the critic estimates for its family member at date 0."""

    results = (SCORE,)

    def __init__(self, critic: Critic) -> None:
        self.config, self.critic = critic.config, critic
        self.state = ("level", "aversion", "trading_gain", *("fees", "turnover") * (self.config.objective.degree == 2))

    def begin(self, inputs: Tensors, state: Tensors) -> Tensors:
        return {"aversion": get_aversion(self.critic, inputs["features"])}

    def step(self, weights: Tensors, observation: Observation, state: Tensors) -> Tensors:
        risk = self.critic.estimate_risk(weights, observation)
        level = risk - state["wealth"] * observation.constants["growth_to_end"]
        return {"level": torch.where(observation.constants["date"] > 0, state["level"], level)}

    def finish(self, inputs: Tensors, state: Tensors) -> Tensors:
        return {SCORE: family_objective.compute_score(self.config, state[SCORE], state)}


class _ControlVariate(Part):
    state = ("trading_gain",)

    def finish(self, inputs: Tensors, state: Tensors) -> Tensors:
        aversion = self.config.objective.parameter
        return {SCORE: control_variate.apply_control_variate(aversion, state[SCORE], inputs, state)}


class _ValueRegression(Part):
    """Fits a policy's value network by adding the gradient of its error to that of a squared loss. No value changes.

    Trained through the policy's objective instead, the estimate drifts until the wealth input saturates.
    """

    state = ("value_error",)

    def __init__(self, policy: ScaledPolicy) -> None:
        self.config, self.policy = policy.config, policy

    def step(self, weights: Tensors, observation: Observation, state: Tensors) -> Tensors:
        error = self.policy.compute_value_error(weights, observation) / self.config.dimensions.dates
        error = account.mask_closed(observation.constants, observation.inputs, error)
        return {"value_error": state["value_error"] + error}

    def finish(self, inputs: Tensors, state: Tensors) -> Tensors:
        # The squared loss multiplies this gradient by the same factor, so every path's weight is positive.
        factor, error = state[SCORE].detach() + self.config.target_profit, state["value_error"]
        return {SCORE: state[SCORE] + factor * (error - error.detach())}


def assemble_parts(policy: Policy, critic: Critic | None, mode: Mode, arrays: Collection[str] = ()) -> list[Part]:
    """Return the parts for `mode` and a batch with these `arrays`, in the order in which they apply.

    The constants depend on neither `mode` nor `arrays`, so all kernels of a rollout share one table.
    """
    config = policy.config
    settings: dict[type[Part], object] = {
        _RatesAndCosts: True,
        _TradingEnds: config.trading_ends,
        _BorrowingSpread: config.borrowing_growth,
        _TradingRules: config.trading_rules,
        _Compounding: critic,
        _Reserve: config.target_profit,
        _Totals: not mode.training,
        _TrackingPenalty: config.tracking_penalty,
        _TrackingLimit: config.tracking_limit,
    }
    parts = [part_type(config) for part_type, setting in settings.items() if setting]
    parts += [_FamilyCritic(critic)] if critic and config.family and (mode.training or mode.scores) else []
    if mode.training and isinstance(policy, ScaledPolicy) and policy.learns_value:
        parts.append(_ValueRegression(policy))
    return parts + ([_ControlVariate(config)] if mode.training and control_variate.LEVEL in arrays else [])


def _to_column(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)[:, None]


def _compound_to_end(growth_factors: Sequence[float]) -> Tensor:
    return _to_column(growth_factors).flip(0).cumprod(0).flip(0)
