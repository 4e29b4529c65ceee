"""Scales fitted to the first training batch, so that a network's inputs and outputs are of order one in any units."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from hedgerow_worker.account.batch import Batch
from hedgerow_worker.kernels.recurrence import Tensors
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.policies.base import Action, Mlp, Observation, Parameter, Policy

_SAMPLE_SIZE, _MIN_SAMPLE_PATHS = 400_000, 500
# Bounded inputs bound the holdings. Otherwise wealth feeds back into ever larger bets on a rare path.
_INPUT_BOUND = 10.0
# In loss units. A squared loss pays for betting a shortfall back, and a wider bound lets such bets diverge.
_SURPLUS_UNIT, _SURPLUS_BOUND = 0.5, 0.3
_OUTLIER_DEVIATIONS = 40
# Paths within about a fifth of a threshold contribute to its gradient.
_LOGIT_SHARPNESS = 8.0
# Estimates the liability's value from the features, for paths that do not carry it.
_VALUE_NETWORK = Mlp("value", layers=1, width=16, activation="relu")


class ScaledPolicy(Policy):
    """A policy with calibrated scales. They are untrained parameters, so checkpoints store them."""

    def __init__(self, config: Config, sees_holdings: bool) -> None:
        super().__init__(config)
        policy, configured = config.policy, config.policy.feature_affine
        self.has_holdings_input = sees_holdings
        self.row_width = policy.feature_count + 3 + sees_holdings * policy.hedge_count + policy.include_wealth
        starts = {
            "feature_offsets": configured.offsets if configured else (0.0,) * policy.feature_count,
            "feature_scales": configured.scales if configured else (1.0,) * policy.feature_count,
            "change_scales": (1.0,) * policy.feature_count,
            "holding_units": policy.action_scales or (1.0,) * policy.hedge_count,
            "wealth_offset": (config.premium,),
            "loss_unit": (1.0,),
        }
        self.scales = {f"scaling.{name}": Parameter((len(start),), start, False) for name, start in starts.items()}
        self.learns_value = config.has_surplus_input and policy.value_feature is None
        value_parameters = _VALUE_NETWORK.declare_parameters(policy.feature_count + 3, 1, zero_output=True)
        self.value_parameters = value_parameters if self.learns_value else {}
        self.thresholds = {"trade_threshold": Parameter((policy.hedge_count,), 0.0)} if config.has_fixed_costs else {}

    def build_constants(self, weights: Tensor) -> dict[str, Tensor]:
        policy = self.config.policy
        time_left = torch.arange(policy.time_steps, 0, -1, dtype=torch.float64) / policy.time_steps
        # Hedges change ever faster towards the end, so the time left is also given on two stretched scales.
        clocks = torch.stack([time_left, time_left.sqrt(), time_left.log()], 1)
        scales = {name: self.get_parameter(weights, name).cpu().double() for name in self.scales}
        constants = {name.removeprefix("scaling."): values for name, values in scales.items()}
        configured = policy.previous_holding_scales
        holding_units = torch.tensor(configured, dtype=torch.float64) if configured else constants["holding_units"]
        return constants | {
            "clocks": (clocks - clocks.mean(0)) / _compute_std(clocks, 0),
            "holding_scales": torch.where(holding_units > 0, 1 / holding_units, 1),
        }

    def build_row(self, weights: Tensors, observation: Observation, *extra: Tensor) -> Tensor:
        """Return standardised features, clocks, any holdings and wealth inputs, and `extra`, as [paths, width]."""
        market = _standardise_market(observation.features, constants := observation.constants)
        account = [observation.previous_holdings * constants["holding_scales"]] if self.has_holdings_input else []
        if self.config.policy.include_wealth:
            account.append(self._build_wealth_input(weights, observation))
        return torch.cat([*market, *(part.clamp(-_INPUT_BOUND, _INPUT_BOUND) for part in (*account, *extra))], 1)

    def _build_wealth_input(self, weights: Tensors, observation: Observation) -> Tensor:
        constants, index = observation.constants, self.config.policy.value_feature
        if self.config.has_surplus_input and index is not None:
            surplus = observation.wealth - constants.get("reserve", 0) - observation.features[:, index, None]
            return (surplus / constants["loss_unit"]).clamp(-_SURPLUS_BOUND, _SURPLUS_BOUND) / _SURPLUS_UNIT
        wealth = _standardise_wealth(observation)
        if not self.learns_value:
            return wealth
        # The bound is smooth, so that an error in the estimate does not hide the wealth.
        surplus = (wealth - self._estimate_value(weights, observation).detach()) / _SURPLUS_UNIT
        return surplus / (1 + surplus.abs())

    def compute_value_error(self, weights: Tensors, observation: Observation) -> Tensor:
        """Return the pseudo-Huber error [paths, 1] of the value network, whose target is the hedge's own wealth."""
        residual = self._estimate_value(weights, observation) - _standardise_wealth(observation).detach()
        return (1 + residual * residual).sqrt()

    def _estimate_value(self, weights: Tensors, observation: Observation) -> Tensor:
        market = _standardise_market(observation.features, observation.constants)
        return _VALUE_NETWORK.forward(weights, torch.cat(market, 1))

    def get_anchor(self, features: Tensor) -> Tensor | float:
        """Return the holdings [paths, instruments] that the network's output is added to, or zero."""
        if (indices := self.config.policy.anchor_features) is None:
            return 0.0
        return torch.stack([features[:, i] if i >= 0 else torch.zeros_like(features[:, 0]) for i in indices], 1)

    def gate_trades(
        self, weights: Tensors, observation: Observation, target: Tensor, memory: Tensor | None = None
    ) -> Action:
        """Return the action for `target`. With fixed costs, only trades above a learned threshold are made."""
        if not self.thresholds:
            return Action(target, memory)
        threshold = compute_width(weights["trade_threshold"])
        return Action(target, memory, compute_trade_logit(observation, target, threshold))

    def subtract_anchor(self, observation: Observation) -> Observation:
        """Return `observation` with the anchor subtracted from the previous holdings."""
        anchor = self.get_anchor(observation.features)
        return replace(observation, previous_holdings=observation.previous_holdings - anchor)

    def get_loss_unit(self, weights: Tensor) -> float:
        return float(self.get_parameter(weights, "scaling.loss_unit").flatten()[0])

    def calibrate_scales(self, weights: Tensor, batch: Batch) -> None:
        config, size = self.config, self.config.dimensions
        stride = math.ceil(batch.paths * size.dates * (size.features + size.instruments) / _SAMPLE_SIZE)
        stride = max(1, min(stride, batch.paths // _MIN_SAMPLE_PATHS))
        sample = {name: array[::stride].cpu().double() for name, array in batch.arrays.items()}
        features, marks = sample["features"], sample["marks"]
        moves = marks.diff(dim=1) + sample.get("cash_income", 0)
        date_count = features.shape[1]  # A warm start's batch may be of another length than the policy's.
        close_steps = sample.get("close_step", torch.full((len(marks),), date_count))
        is_open = torch.arange(date_count) < close_steps[:, None]  # Dates after settlement must have no effect.
        gains = (moves * is_open[:, :, None]).sum(1)
        payments = batch.sum_payments().cpu().double()
        loss_unit = _compute_std(payments, 0, default=self._compute_fallback_unit(sample, gains))
        fitted = {
            "change_scales": 1 / _compute_std(_replace_outliers(features.diff(dim=1)[is_open[:, 1:]]), 0),
            "wealth_offset": sample["initial_wealth"].mean() if "initial_wealth" in sample else config.premium,
            "loss_unit": loss_unit,
        }
        if not config.policy.feature_affine:
            rows = _replace_outliers(features[is_open])
            fitted |= {"feature_offsets": rows.mean(0).nan_to_num(), "feature_scales": 1 / _compute_std(rows, 0)}
        if not config.policy.action_scales:
            # One unit of any instrument, held throughout, is then about as risky as the liability.
            # One whose moves are lost in rounding hedges nothing, and the rounding would look like a sure gain.
            rounding = 100 * torch.finfo(config.dtype).eps * marks[:, 0].mean(0)
            is_risky = gains.std(0, correction=0) > rounding
            fitted["holding_units"] = torch.where(is_risky, loss_unit / _compute_std(gains, 0), 0)
        for name, values in fitted.items():
            # The reciprocal of a tiny spread can overflow the model's precision.
            finite = torch.as_tensor(values, dtype=torch.float64).clamp_max(torch.finfo(weights.dtype).max)
            self.get_parameter(weights, f"scaling.{name}").copy_(finite.to(weights.dtype))

    def _compute_fallback_unit(self, sample: dict[str, Tensor], gains: Tensor) -> float:
        """Return the loss unit for a constant liability, from the initial holdings or else the risk aversion."""
        objective = self.config.objective
        default = 1 / objective.risk_aversion if objective.kind == "entropic" else 1.0
        return float(_compute_std((gains * sample.get("initial_holdings", 0)).sum(1), 0, default))


def _standardise_wealth(observation: Observation) -> Tensor:
    return (observation.wealth - observation.constants["wealth_offset"]) / observation.constants["loss_unit"]


def _standardise_market(features: Tensor, constants: Tensors) -> list[Tensor]:
    """Return `features` [paths, n] and the three clocks, standardised and within `_INPUT_BOUND`."""
    standard = (features - constants["feature_offsets"]) * constants["feature_scales"]
    clocks = constants["clocks"].expand(len(features), -1)
    return [part.clamp(-_INPUT_BOUND, _INPUT_BOUND) for part in (standard, clocks)]


def compute_width(output: Tensor) -> Tensor:
    """Map a network output to a positive fraction of a holding unit, which is small where the output is zero."""
    return 0.1 * torch.nn.functional.softplus(4 * output - 2)


def compute_trade_logit(observation: Observation, centre: Tensor, threshold: Tensor) -> Tensor:
    """Return a logit that is positive where the holding is over `threshold` holding units from `centre`."""
    constants = observation.constants
    radius = (threshold + 1e-4) * constants["holding_units"] + 1e-30
    if "lots" in constants:  # Nearer than this nothing is traded anyway, so the threshold would get no gradient.
        radius = radius + constants["lots"] * constants["has_lots"] / 2
    return (_LOGIT_SHARPNESS * ((centre - observation.previous_holdings).abs() / radius - 1)).clamp_max(30)


def _replace_outliers(rows: Tensor) -> Tensor:
    """Replace the rare values that would otherwise set a column's scale and flatten all the others.

    A column whose other values are all equal, such as a rare indicator, is left as it is: those values are its signal.
    """
    original, is_replaced = rows, torch.zeros_like(rows, dtype=torch.bool)
    for _ in range(12):
        centre, radius = rows.mean(0), _OUTLIER_DEVIATIONS * _compute_std(rows, 0)
        if not (is_outlier := (rows - centre).abs_() > radius).any():
            break
        rows, is_replaced = torch.where(is_outlier, centre, rows), is_replaced | is_outlier
    if not is_replaced.any():
        return rows
    minima, maxima = rows.masked_fill(is_replaced, math.inf).amin(0), rows.masked_fill(is_replaced, -math.inf).amax(0)
    return torch.where(maxima - minima > 1e-12 * maxima.abs(), rows, original)


def _compute_std(values: Tensor, axis: int, default: float = 1.0) -> Tensor:
    """Return the standard deviation along `axis`, or `default` where it is only rounding noise."""
    deviation = (values - values.mean(axis)).square().mean(axis).sqrt()
    return torch.where(deviation > 1e-12 * values.abs().mean(axis), deviation, default)
