"""The networks of an option's holder, one set for each interval between exercise dates."""

import torch
from torch import Tensor

from hedgerow_worker.account.batch import Batch
from hedgerow_worker.errors import RequestError
from hedgerow_worker.kernels.recurrence import Tensors
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.policies.base import Action, Mlp, Observation, Parameter, Policy

# Far outside the training paths, a polynomial would diverge.
_INPUT_BOUND = 12.0


class Holder(Policy):
    """`value` gives the continuation value and the control variates' coefficients. The direct method adds `stop`.

    As a policy it is the interval hedge, which `hedge` gives in units of each stock.
    """

    per_date = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        policy = config.policy
        assert policy.holder
        self.shape, features, width = policy.holder, policy.feature_count, policy.hidden_width
        self.is_linear = self.shape.method == "longstaff_schwartz"
        self.value = Mlp("value", 0 if self.is_linear else 2, width, "tanh")
        self.stop = Mlp("stop", 2, width, "relu") if self.shape.method == "direct" else None
        self.hedge = None if self.is_linear else Mlp("hedge", 2, width, "tanh")
        inputs = self.build_inputs(torch.zeros(1, features)).shape[1]
        parameters = self.value.declare_parameters(inputs, 1 + self.shape.controls, zero_output=True)
        parameters |= self.stop.declare_parameters(inputs, 1, zero_output=True) if self.stop else {}
        if self.hedge:
            parameters |= self.hedge.declare_parameters(features, policy.hedge_count, zero_output=True)
        shapes = {name: parameter.shape for name, parameter in parameters.items()}
        shapes |= {"offsets": (features,), "scales": (features,), "unit": (1,)}
        self.parameters = {name: Parameter(shape, 0.0, is_trained=False) for name, shape in shapes.items()}

    def standardise_features(self, weights: Tensors, features: Tensor) -> Tensor:
        """Return `features` [paths, n] standardised and clipped to `_INPUT_BOUND`."""
        return ((features - weights["offsets"]) * weights["scales"]).clamp(-_INPUT_BOUND, _INPUT_BOUND)

    def build_inputs(self, standard: Tensor) -> Tensor:
        """Return the rule's inputs. Longstaff-Schwartz adds cubics, and products with the first and last feature."""
        row = standard[:, : self.shape.deciding_features]
        if not self.is_linear:
            return row
        squares = row * row
        return torch.cat([row, squares, squares * row, row * row[:, :1], squares * row[:, :1], row * row[:, -1:]], 1)

    def evaluate_exercise(
        self, weights: Tensors, features: Tensor, payoff: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return whether to exercise [paths, 1], the continuation value [paths, 1] and the controls' coefficients."""
        row = self.build_inputs(self.standardise_features(weights, features))
        outputs = self.value.forward(weights, row)
        time_value = outputs[:, :1] * weights["unit"]
        prefers_exercise = self.stop.forward(weights, row) >= 0 if self.stop else time_value <= 0
        return prefers_exercise & (payoff > 0), payoff + time_value, outputs[:, 1:] if self.shape.controls else None

    def compute_holdings(self, weights: Tensors, features: Tensor) -> Tensor:
        """Return the interval hedge [paths, instruments], which is zero for Longstaff-Schwartz."""
        if self.hedge is None:
            return torch.zeros_like(features[:, :1]).expand(-1, self.config.policy.hedge_count)
        return self.hedge.forward(weights, self.standardise_features(weights, features))

    def compute_action(self, weights: Tensors, observation: Observation) -> Action:
        return Action(self.compute_holdings(weights, observation.features))

    def calibrate_scales(self, weights: Tensor, batch: Batch) -> None:
        raise RequestError("model_id", "names a holder, which only value_exercise trains")
