"""Run a policy, or a rule that has no weights, through the account."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hedgerow_worker.account.batch import Batch
from hedgerow_worker.errors import Reason, RequestError
from hedgerow_worker.kernels.recurrence import LOSS, Tensors
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.parts import SCORE
from hedgerow_worker.learning.policies.base import Action, Mode, Observation, Parameter, Policy
from hedgerow_worker.learning.rollout import ParameterizedPolicy, Rollout

Ledger = dict[str, NDArray[np.float64]]
"""Each path's `loss`, `fees`, `turnover` and `trading_gain`; on request, `holdings` [paths, dates, instruments]."""


def evaluate_policy(
    policy: ParameterizedPolicy, batch: Batch, sharpen: bool | None = None, record: bool = False, scores: bool = True
) -> Ledger:
    """Run `policy` on `batch` and return the ledger, with the holdings if `record` is true.

    Without `scores`, a family's critic is not run, and the ledger is not valid for `compute_risk`.
    """
    config = policy.rollout.config
    mode = Mode(False, config.should_sharpen(None) if sharpen is None else sharpen, scores and bool(config.family))
    kernel = policy.rollout.get_evaluation_kernel(batch.arrays, mode, record)
    results = kernel.forward(policy.build_operands(batch), 0, batch.paths)
    ledger = {name: values.cpu().numpy() for name, values in results.items()}
    if not (is_finite := np.isfinite(ledger[LOSS][:, 0])).all():
        raise RequestError("pnl", f"is not finite on path {is_finite.argmin()}", Reason.NOT_FINITE)
    return {name: values if name == "holdings" else values[:, 0].astype(np.float64) for name, values in ledger.items()}


def compute_risk(config: Config, ledger: Ledger) -> float:
    """Return the training objective, including any tracking limit's penalty.

    For a family it is the mean score, which is at least the mean of its members' risks.
    """
    return config.training_measure.compute_risk_and_gradient(ledger.get(SCORE, ledger[LOSS]))[0]


@dataclass(frozen=True)
class Rule:
    """Target holdings [paths, dates, instruments], with an optional no-trade band of ± `half_width * multiple`."""

    target: Tensor
    half_width: Tensor | None = None
    multiple: float = 1.0
    style: Literal["edge", "centre"] = "edge"

    @classmethod
    def from_no_hedge(cls, batch: Batch) -> Rule:
        """Return zero holdings, as a view that allocates no memory until the rule is run."""
        marks = batch.arrays["marks"]
        return cls(marks.new_zeros(()).expand_as(marks[:, 1:]))

    def slice_paths(self, paths: int) -> Rule:
        """Return the rule for the first `paths` paths."""
        half_width = None if self.half_width is None else self.half_width[:paths]
        return replace(self, target=self.target[:paths], half_width=half_width)


def _apply_band(previous: Tensor, target: Tensor, reach: Tensor, to_centre: Tensor) -> Tensor:
    """Trade to the nearer edge of `target` ± `reach`, or with `to_centre` to `target` once outside the band."""
    to_edge = torch.minimum(torch.maximum(previous, target - reach), target + reach)
    is_outside = ((target - previous).abs() / (reach + 1e-30)).sum(1, keepdim=True) > 1
    return torch.where(to_centre, torch.where(is_outside, target, previous), to_edge)


class _RulePolicy(Policy):
    is_trace_cacheable = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.parameters = {"multiple": Parameter((1,), 1.0, False), "to_centre": Parameter((1,), 0.0, False)}

    def compute_action(self, weights: Tensors, observation: Observation) -> Action:
        if "reach" not in observation.inputs:
            return Action(observation.inputs["target"])
        reach = observation.inputs["reach"] * weights["multiple"]
        target, to_centre = observation.inputs["target"], weights["to_centre"] > 0.5
        return Action(_apply_band(observation.previous_holdings, target, reach, to_centre))


class RuleRunner:
    """Runs rules under the costs, financing and trading limits of `config`."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self.config = config
        rule_config = config.model_copy(update=dict.fromkeys(("tracking_penalty", "family", "actor_critic")))
        self.rollout = Rollout(_RulePolicy(rule_config), device)
        self._constants = self.rollout.build_constants(torch.empty(0))

    def evaluate_rule(self, rule: Rule, batch: Batch, record: bool = False, cost_multiple: float = 1.0) -> Ledger:
        """Return the ledger of `rule` on `batch`, with all costs multiplied by `cost_multiple`."""
        marks = batch.arrays["marks"]
        rule_arrays = {"target": rule.target} | ({} if rule.half_width is None else {"reach": rule.half_width})
        arrays = {key: array for key, array in batch.arrays.items() if key != "features" or self.config.tracking_limit}
        arrays |= {name: array.to(marks.dtype).to(marks.device).contiguous() for name, array in rule_arrays.items()}
        weights = marks.new_tensor([rule.multiple, rule.style == "centre"])
        policy = ParameterizedPolicy(self.rollout, weights, self._constants).with_scaled_costs(cost_multiple)
        return evaluate_policy(policy, Batch(arrays), False, record)
