"""The two engines of the `/v2/native/models` API, which give the same numbers as that API's first service."""

import torch
from torch import Tensor

from hedgerow_worker.kernels import noise
from hedgerow_worker.kernels.recurrence import Tensors
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.original_api import SharedLstmReset, SmallTradeGate
from hedgerow_worker.learning.policies.base import Action, Observation, Parameter, Policy, apply_dense, declare_dense

_DENSE_LAYERS = ("hidden0", "hidden1")


class _Volt(Policy):
    """Inputs and outputs are scaled only as the configuration states."""

    is_annealed, is_trace_cacheable = False, True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        policy = config.policy
        holding_width = policy.include_previous_holdings * policy.hedge_count
        self.input_width = policy.feature_count + policy.include_wealth + holding_width

    def build_constants(self, weights: Tensor) -> dict[str, Tensor]:
        policy = self.config.policy
        configured = {"action_scales": policy.action_scales, "holding_scales": policy.previous_holding_scales}
        if policy.feature_affine:
            configured |= {"offsets": policy.feature_affine.offsets, "scales": policy.feature_affine.scales}
        return {name: torch.tensor(values, dtype=torch.float64) for name, values in configured.items() if values}

    def _build_row(self, observation: Observation) -> Tensor:
        policy, constants, features = self.config.policy, observation.constants, observation.features
        parts = [(features - constants["offsets"]) * constants["scales"] if "offsets" in constants else features]
        if policy.include_wealth:
            parts.append(observation.wealth)
        if policy.include_previous_holdings:
            parts.append(observation.previous_holdings / constants.get("holding_scales", 1))
        return torch.cat(parts, 1)

    def _compute_target(self, weights: Tensors, observation: Observation, hidden: Tensor) -> Tensor:
        return apply_dense(weights, "output", hidden) * observation.constants.get("action_scales", 1)


class TimeMlp(_Volt):
    """A network of two ReLU layers for each date. The batch-norm slots exist only for the checkpoint format."""

    per_date = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        width = config.policy.hidden_width
        parameters: dict[str, Parameter] = {}
        for name, inputs in zip(_DENSE_LAYERS, (self.input_width, width), strict=True):
            parameters |= declare_dense(name, inputs, width)
            parameters[f"{name}.gamma"] = Parameter((1, width), 1.0, is_trained=False)
            parameters[f"{name}.beta"] = Parameter((1, width), 0.0, is_trained=False)
        self.parameters = parameters | declare_dense("output", width, config.policy.hedge_count)

    def compute_action(self, weights: Tensors, observation: Observation) -> Action:
        hidden = self._build_row(observation)
        for name in _DENSE_LAYERS:
            hidden = apply_dense(weights, name, hidden).relu()
        return Action(self._compute_target(weights, observation, hidden))


class SharedLstm(_Volt):
    """Two LSTM layers whose state is reset at each date, two ReLU layers and an optional small-trade gate.

    With no state, the recurrent kernels and forget blocks have no effect. They are stored but never computed.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.settings = config.policy.shared_lstm_reset or SharedLstmReset()
        self.gate = config.policy.small_trade_gate
        self.width = width = config.policy.hidden_width
        parameters: dict[str, Parameter] = {}
        for name, inputs in (("lstm0", self.input_width), ("lstm1", width)):
            parameters[f"{name}.weight"] = Parameter((inputs, 4 * width))
            parameters[f"{name}.recurrent"] = Parameter((width, 4 * width))
            parameters[f"{name}.bias"] = Parameter((1, 4 * width), (0.0,) * width + (1.0,) * width + (0.0,) * 2 * width)
        for name in _DENSE_LAYERS:
            parameters |= declare_dense(name, width, width)
        parameters |= declare_dense("output", width, config.policy.hedge_count)
        if self.gate:
            parameters["trade_threshold"] = Parameter((1, 1), self.gate.initial_trade_threshold, minimum=0.0)
        self.parameters = parameters

    def get_noise_widths(self) -> dict[str, int]:
        return dict.fromkeys(_DENSE_LAYERS, self.width) if self.settings.dropout_probability else {}

    def build_noise_keys(self) -> Tensor:
        """Return the dropout keys [dates, layers]. The trainer mixes in the version."""
        seed, (by_date, by_layer) = self.settings.dropout_seed, noise.MULTIPLIERS
        dates = range(self.config.policy.time_steps)
        return torch.tensor([[noise.to_i64(seed ^ t * by_date ^ layer * by_layer) for layer in (0, 1)] for t in dates])

    def compute_action(self, weights: Tensors, observation: Observation) -> Action:
        hidden, dropout = self._build_row(observation), self.settings.dropout_probability
        for name in ("lstm0", "lstm1"):
            input_gate, cell, output_gate = (
                apply_dense(weights, name, hidden, slice(block * self.width, (block + 1) * self.width))
                for block in (0, 2, 3)
            )
            hidden = self._activate_gate(output_gate) * (self._activate_gate(input_gate) * cell.tanh()).tanh()
        for name in _DENSE_LAYERS:
            hidden = apply_dense(weights, name, hidden).relu()
            if observation.mode.training and dropout:
                hidden = torch.where(observation.inputs[name] >= dropout, hidden / (1 - dropout), 0)
        target = self._compute_target(weights, observation, hidden)
        return Action(_apply_trade_gate(self.gate, weights, observation, target) if self.gate else target)

    def _activate_gate(self, logit: Tensor) -> Tensor:
        is_smooth = self.settings.recurrent_activation == "sigmoid"
        return logit.sigmoid() if is_smooth else 0.2 * logit.clamp(-2.5, 2.5) + 0.5


def _apply_trade_gate(gate: SmallTradeGate, weights: Tensors, observation: Observation, target: Tensor) -> Tensor:
    previous, threshold = observation.previous_holdings, weights["trade_threshold"]
    activity = (gate.sharpness * ((target - previous).abs().sum(1, keepdim=True) - threshold)).sigmoid()
    signal = observation.inputs.get("force_trade_signal", torch.zeros_like(activity))
    fraction = torch.maximum(activity, (gate.sharpness * (signal - gate.force_threshold)).sigmoid())
    if observation.mode.sharpen:
        fraction = (gate.sharpness * (fraction - 0.5)).sigmoid()
    return fraction * target + (1 - fraction) * previous
