"""Regression with the hedging kernels and optimizer.

Each regression or stopping rule is trained as a one-period hedge: an output is a holding, and the matching column of
`moves` is its price change.
"""

import math

import torch
from torch import Tensor

from hedgerow_worker.account.batch import Batch
from hedgerow_worker.account.risk import Mean, Objective
from hedgerow_worker.kernels.recurrence import Tensors
from hedgerow_worker.learning.config import AUTO, Config
from hedgerow_worker.learning.optimizer import TrainState
from hedgerow_worker.learning.policies.base import Action, Mlp, Observation, Policy
from hedgerow_worker.learning.rollout import ParameterizedPolicy, Rollout
from hedgerow_worker.learning.training import train_policy
from hedgerow_worker.progress import Monitor


class _MeanLossConfig(Config, frozen=True):
    @property
    def training_measure(self) -> Objective | Mean:
        return Mean()


class _Network(Policy):
    def __init__(self, config: Config, stack: Mlp, is_probability: bool) -> None:
        super().__init__(config)
        self.stack, self.is_probability, self.rotated_layers = stack, is_probability, (*stack.hidden, stack.output)
        size = config.dimensions
        self.parameters = stack.declare_parameters(size.features, size.instruments, zero_output=True)

    def compute_action(self, weights: Tensors, observation: Observation) -> Action:
        outputs = self.stack.forward(weights, observation.features)
        return Action(outputs.sigmoid() if self.is_probability else outputs)


class Regression:
    """Least squares of targets on outputs times moves, or with `is_probability` the probabilities of highest mean gain.

    Each fit starts from the weights of the previous one.
    """

    def __init__(self, stack: Mlp, inputs: int, outputs: int, template: Config, is_probability: bool = False) -> None:
        sizes = {"time_steps": 1, "feature_count": inputs, "hedge_count": outputs}
        fields = template.model_dump(include={"seed", "target", "precision"}) | {"policy_engine": AUTO, "policy": sizes}
        config = (_MeanLossConfig if is_probability else Config).from_fields(fields | {"learning_rate": 0.01})
        self.rollout = Rollout(_Network(config, stack, is_probability), config.get_device())
        self.start, self.version = TrainState.from_policy(self.rollout.policy, self.rollout.device), 0

    def fit(self, rows: Tensor, moves: Tensor, targets: Tensor, sizes: tuple[int, int], monitor: Monitor) -> Tensors:
        """Fit on `rows` [paths, inputs], `moves` [paths, outputs] and `targets` [paths], and return the weights."""
        marks = torch.stack([torch.zeros_like(moves), moves], 1)
        arrays = {"marks": marks, "features": rows.contiguous(), "payoffs": targets.contiguous()}
        batch = Batch(arrays).to(self.rollout.device)
        policy, silent = ParameterizedPolicy(self.rollout, self.start.weights), Monitor(cancelled=monitor.cancelled)
        policy = train_policy(policy, self.start, self.version, lambda _: (batch, math.inf), sizes, None, silent)[0]
        monitor.raise_if_cancelled()
        self.start.weights.copy_(policy.weights)
        self.version += sizes[0]
        network = self.rollout.policy
        return {name: network.get_parameter(policy.weights, name) for name in network.parameters}
