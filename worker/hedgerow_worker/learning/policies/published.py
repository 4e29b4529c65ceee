"""The networks of the Deep Hedging papers, trained as there: plain Adam at a constant rate."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import batch_norm

from hedgerow_worker.kernels.recurrence import Tensors
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.policies.base import Action, Mlp, Observation, Parameter
from hedgerow_worker.learning.policies.scaled import ScaledPolicy


class PublishedMlp(ScaledPolicy):
    """A multilayer perceptron. With `anchor_features`, holdings are relative to them and the output starts at zero."""

    is_annealed = False

    def __init__(self, config: Config) -> None:
        policy = config.policy
        super().__init__(config, policy.include_previous_holdings)
        self.per_date, self.stack = bool(policy.per_date), Mlp.from_config("network", policy)
        has_anchor = bool(policy.anchor_features)
        parameters = self.stack.declare_parameters(self.row_width, policy.hedge_count, zero_output=has_anchor)
        for layer in self.stack.hidden if policy.batch_norm.enabled else ():
            for name, start in (("gamma", 1.0), ("beta", 0.0), ("mean", 0.0), ("variance", 1.0)):
                parameters[f"{layer}.{name}"] = Parameter((policy.hidden_width,), start, name in ("gamma", "beta"))
        self.parameters = parameters | self.thresholds | self.scales

    def compute_action(self, weights: Tensors, observation: Observation) -> Action:
        normalise = partial(self._apply_batch_norm, weights, observation)
        output = self.stack.forward(weights, self.build_row(weights, self.subtract_anchor(observation)), normalise)
        target = output * observation.constants["holding_units"] + self.get_anchor(observation.features)
        return self.gate_trades(weights, observation, target)

    def _apply_batch_norm(self, weights: Tensors, observation: Observation, layer: str, values: Tensor) -> Tensor:
        if not (settings := self.config.policy.batch_norm).enabled:
            return values
        mean, variance, gamma, beta = (weights[f"{layer}.{name}"] for name in ("mean", "variance", "gamma", "beta"))
        if observation.mode.training and len(values) > 1:
            standard = batch_norm(values, mean, variance, gamma, beta, True, settings.momentum, settings.epsilon)
        else:
            standard = (values - mean) * (gamma / (variance + settings.epsilon).sqrt()) + beta
        return torch.where(observation.constants["date"] > 0, standard, values)  # Paths are equal at date 0.
