"""A second network, which estimates a path's certainty equivalent: the sure loss that is as bad as what is to come.

The actor-critic learns it at every date. A family needs it at date 0, to give each member a risk of its own.
"""

from dataclasses import replace

import torch
from torch import Tensor

from hedgerow_worker.kernels.recurrence import Tensors
from hedgerow_worker.learning.policies.base import Mlp, Observation, Parameter
from hedgerow_worker.learning.policies.scaled import ScaledPolicy

LIVE, TARGET = "critic", "target"

# In loss units. The residual after hedging is a small fraction of the liability's standard deviation.
_OUTPUT_SCALE = 0.2
_FAMILY_WIDTH = 16
# The policy learns from the derivative in the distance from the anchor, where a few hundredths of a unit matter.
_GAP_SCALE = 8


class Critic:
    """Estimates the certainty equivalent of the loss at the last date, excluding current wealth."""

    def __init__(self, policy: ScaledPolicy) -> None:
        self.policy, self.config = policy, policy.config
        full_stack = Mlp.from_config(LIVE, self.config.policy)
        self.stack = full_stack if self.config.actor_critic else replace(full_stack, layers=1, width=_FAMILY_WIDTH)
        self.has_gap_inputs = bool(self.config.actor_critic) and policy.has_holdings_input

    def declare_parameters(self) -> dict[str, Parameter]:
        """Declare the critic's parameters, and for the actor-critic those of its untrained target network."""
        gaps = 2 * self.config.policy.hedge_count * self.has_gap_inputs
        live = self.stack.declare_parameters(self.policy.row_width + gaps, 1, zero_output=True)
        if not self.config.actor_critic:
            return live
        return live | {name.replace(LIVE, TARGET): Parameter(p.shape, 0.0, False) for name, p in live.items()}

    def estimate_risk(self, weights: Tensors, observation: Observation, network: str = LIVE) -> Tensor:
        """Return the certainty equivalent [paths, 1] according to `network`, which is `LIVE` or `TARGET`."""
        offset = observation.previous_holdings - self.policy.get_anchor(observation.features)
        gap = offset * observation.constants["holding_scales"] * _GAP_SCALE
        row = self.policy.build_row(weights, observation, *[gap, (1 + gap * gap).sqrt() - 1] * self.has_gap_inputs)
        excess = replace(self.stack, name=network).forward(weights, row)
        estimate = excess * (_OUTPUT_SCALE * observation.constants["loss_unit"])
        if (index := self.config.policy.value_feature) is None:
            return estimate
        return estimate + observation.features[:, index, None] * observation.constants["growth_to_end"]


def get_aversion(critic: Critic, features: Tensor) -> Tensor:
    """Return each path's risk aversion [paths, 1]."""
    config = critic.config
    if config.family and (index := config.family.log_risk_aversion_feature) is not None:
        return features[:, index, None].exp()
    return torch.full_like(features[:, :1], config.objective.parameter)
