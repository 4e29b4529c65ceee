"""The risk-averse actor-critic of Murray, Wood, Buehler, Wiese and Pakkanen (2022).

One update runs a minibatch of episodes through the dates. At each, the critic takes a step towards the certainty
equivalent of the period's loss plus the target network's estimate for the next date; the policy takes a step to lower
the critic's estimate of it; and the target network moves towards the critic by `target_rate`. No gradient passes
from one date to another.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hedgerow_worker.account import account
from hedgerow_worker.kernels import cuda_graphs
from hedgerow_worker.kernels.recurrence import LOSS, Tensors
from hedgerow_worker.learning import family_objective, optimizer
from hedgerow_worker.learning.optimizer import Doubles
from hedgerow_worker.learning.policies.base import Mode, Observation
from hedgerow_worker.learning.policies.critic import LIVE, TARGET, get_aversion
from hedgerow_worker.learning.updater import UpdateInputs, Updater, sample_tensor_rows

_TRAINING = Mode(training=True)


class _Network:
    """A contiguous range of the flat weights, optimised by Adam."""

    def __init__(self, updater: Updater, names: list[str]) -> None:
        policy, self.updater = updater.policy, updater
        self.shapes = {name: policy.parameters[name].shape for name in names}
        self.span = slice(policy.spans[names[0]].start, policy.spans[names[-1]].stop)
        # With a version counter of its own, a step of one network leaves the graph of another valid.
        self.flat = updater.state.weights[self.span].data
        self.fixed = self._split_by_name(self.flat)

    def _split_by_name(self, flat: Tensor) -> dict[str, Tensor]:
        parts = flat.split([math.prod(shape) for shape in self.shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def create_variables(self) -> dict[str, Tensor]:
        """Return the parameters as new autograd leaves."""
        parameters = self.updater.policy.parameters
        return {name: value.detach().requires_grad_(parameters[name].is_trained) for name, value in self.fixed.items()}

    def apply_adam(self, variables: Tensors, loss: Tensor, rate: float, step: float) -> Tensor:
        """Apply one Adam step on `loss`, and return the gradient's squared norm."""
        loss.backward()
        gradients = [torch.zeros_like(value) if value.grad is None else value.grad for value in variables.values()]
        gradient = torch.cat([part.flatten() for part in gradients])
        train_state, adam = self.updater.state, self.updater.config.policy.adam
        uncorrected = adam.epsilon_convention == "tensorflow_uncorrected"
        scales = optimizer.correct_bias(rate, adam.epsilon, adam.beta1, adam.beta2, step, uncorrected)
        settings = (*scales, 1 - adam.beta1, 1 - adam.beta2, self.updater.tiny, 0.5)
        first, second = train_state.first_moments[self.span], train_state.second_moments[self.span]
        change, first[:], second[:] = optimizer.apply_adam(gradient, first, second, settings)
        self.flat.add_(change)
        return gradient.square().sum()


class ActorCriticUpdater(Updater):
    """The actor-critic loop. Its metrics are the critic's mean risk at date 0 and the policy's gradient norm."""

    def __init__(self, inputs: UpdateInputs) -> None:
        super().__init__(inputs)
        rollout = inputs.policy.rollout
        assert rollout.critic
        assert self.config.actor_critic
        self.critic, self.settings = rollout.critic, self.config.actor_critic
        self.recurrence = rollout.build_recurrence(frozenset(inputs.batch.arrays), _TRAINING)
        spans = self.recurrence.constant_spans
        self.constants = [{name: row[span] for name, span in spans.items()} for row in inputs.policy.constants]
        names = list(self.policy.parameters)
        live, target = ([name for name in names if name.startswith(f"{part}.")] for part in (LIVE, TARGET))
        self.actor = _Network(self, names[: names.index(live[0])])
        self.live, self.target = _Network(self, live), _Network(self, target)
        self.unit = self.policy.get_loss_unit(self.state.weights)

    def _run(self, version: int, segments: Doubles, rates: Doubles, metrics: Doubles) -> int:
        results, device = [], self.operands.weights.device
        versions = torch.arange(version, version + len(rates), device=device)
        rows = sample_tensor_rows(self.key, versions, self.operands.paths, len(self.rows))
        for index, rate in enumerate(rates.tolist()):
            with self.policy.enter_update(version + index), cuda_graphs.block_captures(device):
                results.append(self._run_episodes(rows[index], rate, (segments[0, 2] + index) * self.operands.dates))
        metrics[:2] = torch.stack(results, 1).cpu().numpy()
        return int(np.argmin(np.r_[np.isfinite(metrics).all(0), False]))

    def _run_episodes(self, rows: Tensor, rate: float, steps_before: float) -> Tensor:
        sources = {name: self.operands.sources[name][rows] for name in self.recurrence.sources}
        inputs = self.recurrence.slice_inputs(sources, 0)
        initial = account.initialize_account(self.constants[0], inputs)
        zeros = torch.zeros_like(inputs["payoffs"])
        holdings = initial.get("holdings", torch.zeros_like(inputs["marks"]))
        risk = self.critic.estimate_risk(self.live.fixed, self._observe(0, inputs, holdings))
        risk, squared_norm = risk - initial["wealth"] * self.constants[0]["growth_to_end"], zeros.sum()
        for date in range(self.operands.dates):
            next_inputs = self.recurrence.slice_inputs(sources, date + 1)
            state = {"holdings": holdings, "wealth": zeros}
            holdings, norm = self._train_on_date(date, inputs, next_inputs, state, rate, steps_before + date + 1)
            inputs, squared_norm = next_inputs, squared_norm + norm
        return torch.stack([risk.mean(), squared_norm.sqrt()])

    def _observe(self, date: int, inputs: Tensors, holdings: Tensor) -> Observation:
        features = account.mask_closed(self.constants[date], inputs, inputs["features"])
        return Observation(features, holdings, inputs["payoffs"], None, self.constants[date], inputs, _TRAINING)

    def _train_on_date(
        self, date: int, inputs: Tensors, next_inputs: Tensors, state: Tensors, rate: float, step: float
    ) -> tuple[Tensor, Tensor]:
        """Update all networks on one date. Return the new holdings and the squared norm of the policy's gradient."""
        constants, observation = self.constants[date], self._observe(date, inputs, state["holdings"])
        actor, risk_aversion = self.actor.create_variables(), get_aversion(self.critic, inputs["features"])
        action = self.policy.compute_action(actor, observation)
        after = account.advance_account(constants, inputs, state, action.target, action.trade_logit)

        def compute_error(outcome: Tensor, estimate: Tensor) -> Tensor:
            exponent = (risk_aversion * (outcome - estimate)).detach().clamp_max(family_objective.MAX_EXPONENT)
            return exponent.expm1()

        # Each loss is written as its derivative times its variable; the exponential losses themselves would lose all
        # their digits at a small aversion.
        critic = self.live.create_variables()
        estimate = self.critic.estimate_risk(critic, observation)
        with torch.no_grad():
            target = self._estimate_outcome(date + 1, next_inputs, after, self.target.fixed, TARGET)
            derivative = -compute_error(target, estimate) / risk_aversion - self._compute_control(date, inputs, after)
        critic_loss = account.mask_closed(constants, inputs, derivative * estimate).mean() / self.unit**2
        self.live.apply_adam(critic, critic_loss, rate * self.settings.critic_rate_multiple, step)

        outcome = self._estimate_outcome(date + 1, next_inputs, after, self.live.fixed, LIVE)
        losses = (1 + compute_error(outcome, estimate)) * outcome + self._compute_control(date, inputs, after)
        actor_loss = account.mask_closed(constants, inputs, losses).mean() / self.unit
        norm = self.actor.apply_adam(actor, actor_loss, rate, step)
        self.target.flat.lerp_(self.live.flat, 1.0 if step == 1 else self.settings.target_rate)
        return after["holdings"].detach(), norm

    def _compute_control(self, date: int, inputs: Tensors, after: Tensors) -> Tensor | float:
        """Return the gain of the holdings relative to the anchor. If its mean is zero, adding it cancels most noise."""
        if not self.config.control_variate:
            return 0.0
        gap = after["holdings"] - self.critic.policy.get_anchor(inputs["features"])
        growth: Tensor = self.constants[date + 1]["growth_to_end"]
        return account.compute_gain(self.constants[date], inputs, gap) * growth

    def _estimate_outcome(self, date: int, inputs: Tensors, state: Tensors, weights: Tensors, name: str) -> Tensor:
        """Return the loss of the interval that ends on `date`, plus the certainty equivalent of all later losses."""
        constants = self.constants[date]
        if date == self.operands.dates:
            return account.liquidate_account(constants, inputs, state)[LOSS]
        observation = replace(self._observe(date, inputs, state["holdings"]), mode=Mode())
        risk = self.critic.estimate_risk(weights, observation, name)
        value: Tensor = risk - state["wealth"] * constants["growth_to_end"]
        if (open_mask := account.get_open_mask(constants, inputs)) is None:
            return value
        closed = account.liquidate_account(constants, inputs, state)[LOSS] * constants["growth_to_end"]
        return torch.where(open_mask, value, closed)
