"""The default engine: one small network for all dates, which adapts its shape to the problem."""

import torch

from hedgerow_worker.kernels.recurrence import Tensors
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.policies.base import Action, Observation, Parameter, apply_dense, declare_dense
from hedgerow_worker.learning.policies.scaled import ScaledPolicy, compute_trade_logit, compute_width


class Auto(ScaledPolicy):
    """With costs the network gives a no-trade band, and the holding moves only as far as its nearer edge.
    With fixed costs it also gives a wider band, inside which nothing is traded.

    The output is added to the `anchor_features`, if any, and starts at zero. Memory holds the last date's features,
    whose changes become inputs, and gated cells that the network writes.
    """

    is_trace_cacheable = True

    def __init__(self, config: Config) -> None:
        policy = config.policy
        self.has_band = config.has_costs and policy.include_previous_holdings
        super().__init__(config, sees_holdings=self.has_band)
        self.cells, hidden = policy.memory_cells or 0, policy.hidden_width
        self.memory_width = self.cells and policy.feature_count + self.cells
        self.bands = self.has_band * (1 + config.has_fixed_costs)
        parameters = declare_dense("hidden0", self.row_width + self.memory_width, hidden)
        parameters |= declare_dense("hidden1", hidden, hidden)
        parameters |= declare_dense("output", hidden, policy.hedge_count * (1 + self.bands), start=0.0)
        if self.has_band:  # A band that contained the starting position would never trade, and so never get a gradient.
            starts = (0.05,) * policy.hedge_count + (0.0,) * policy.hedge_count * self.bands
            parameters["output.bias"] = Parameter((1, len(starts)), starts)
        if self.cells:
            parameters |= declare_dense("cells", hidden, 2 * self.cells)
        self.rotated_layers = ("hidden0", "hidden1", "output", *["cells"] * bool(self.cells))
        self.parameters: dict[str, Parameter] = parameters | self.value_parameters | self.scales

    def compute_action(self, weights: Tensors, observation: Observation) -> Action:
        constants, instruments = observation.constants, self.config.policy.hedge_count
        if observation.memory is None:
            row = self.build_row(weights, observation)
        else:
            last_features, cells = observation.memory.split([observation.features.shape[1], self.cells], 1)
            is_later = constants["date"] > 0
            changes = torch.where(is_later, (observation.features - last_features) * constants["change_scales"], 0)
            row = self.build_row(weights, observation, changes, cells)
        hidden = apply_dense(weights, "hidden1", apply_dense(weights, "hidden0", row).relu()).relu()
        output = apply_dense(weights, "output", hidden)
        target = centre = output[:, :instruments] * constants["holding_units"] + self.get_anchor(observation.features)
        memory = trade_logit = None
        if self.has_band:
            inner = compute_width(output[:, instruments : 2 * instruments])
            half_width = inner * constants["holding_units"]
            target = observation.previous_holdings.maximum(centre - half_width).minimum(centre + half_width)
        if self.bands > 1:
            trade_logit = compute_trade_logit(observation, centre, inner + compute_width(output[:, 2 * instruments :]))
        if observation.memory is not None:
            gates, candidates = apply_dense(weights, "cells", hidden).chunk(2, 1)
            memory = torch.cat([observation.features, cells + (gates - 1).sigmoid() * (candidates - cells)], 1)
        return Action(target, memory, trade_logit)
