"""A learned exercise rule: its decisions in given states, and its payments along simulated paths."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from hedgerow_worker.kernels import selection
from hedgerow_worker.kernels.recurrence import Feed, Operands, Recurrence, Tensors
from hedgerow_worker.learning.policies.holder import Holder
from hedgerow_worker.learning.rollout import ParameterizedPolicy
from hedgerow_worker.market.simulation import States
from hedgerow_worker.pricing.exercise.stopping_problem import StoppingProblem

HedgeMode = Literal["controls", "hedge"]
"""Whether a rule's `exposure` is that of the control variates or of the interval hedge."""


@dataclass(frozen=True)
class ExerciseRuleOutput:
    """A rule's output in money of its date: `exposure` [paths, legs] is the value in each stock, the rest [paths]."""

    exercises: Tensor
    payoff: Tensor
    continuation: Tensor
    exposure: Tensor


@dataclass(frozen=True)
class StoppedPaths:
    """Each path's discounted payment and hedge gain, and the block and level at which it stopped, all [paths]."""

    payments: Tensor
    gains: Tensor
    blocks: Tensor
    levels: Tensor


class LearnedRule:
    """The exercise rule for `problem` that the `Holder` networks in `policy` define."""

    def __init__(self, problem: StoppingProblem, policy: ParameterizedPolicy) -> None:
        holder = policy.rollout.policy
        assert isinstance(holder, Holder)
        self.problem, self.policy, self.holder = problem, policy, holder
        self._kernels: dict[HedgeMode, selection.Kernel] = {}

    def evaluate(
        self, block: int, spots: Tensor, factors: Tensor | None, mode: HedgeMode = "controls"
    ) -> ExerciseRuleOutput:
        """Evaluate the rule at `block` for `spots` [paths, legs] and any volatility `factors` [paths, factors]."""
        if block == self.problem.last_block:
            payoff = self.problem.position.compute_intrinsic(spots)[:, 0]
            return ExerciseRuleOutput(payoff > 0, payoff, torch.zeros_like(payoff), torch.zeros_like(spots))
        weights, count = self.policy.weights, len(spots)
        if mode not in self._kernels:
            self._kernels[mode] = selection.select_kernel(self._build_recurrence(mode), weights.dtype, weights.device)
        inputs = {"spots": spots} | ({} if factors is None else {"factors": factors})
        sources = {name: values.to(weights.dtype).contiguous().to(weights.device) for name, values in inputs.items()}
        block_weights = weights.view(self.problem.last_block, -1)[block]
        operands = Operands(1, count, weights.new_empty(2, 0), sources, block_weights)
        outputs = self._kernels[mode].forward(operands, 0, count)
        outputs = {name: values.to(spots.device).to(spots.dtype) for name, values in outputs.items()}
        exercises, payoff, continuation = (outputs[name][:, 0] for name in ("exercises", "payoff", "continuation"))
        return ExerciseRuleOutput(exercises > 0, payoff, continuation, outputs["exposure"])

    def simulate_paths(
        self, block: int, state: Tensor, exposure: Tensor, keys: Tensor, first_path: int, mode: HedgeMode = "controls"
    ) -> StoppedPaths:
        """Simulate from the unexercised `state` at `block`, with the initial `exposure`, until each path stops."""
        problem, rows = self.problem, torch.arange(len(state))
        payments, gains, levels = (state.new_zeros(len(state)) for _ in range(3))
        blocks = torch.full_like(rows, problem.last_block)
        for next_block in range(block + 1, problem.last_block + 1):
            start_date, end_date = problem.dates[next_block - 1 : next_block + 1]
            states = problem.stepper.advance_states(state, start_date, end_date, keys, first_path)
            gains.index_add_(0, rows, (exposure * states.returns).sum(1), alpha=problem.discounts[next_block - 1])
            output = self.evaluate(next_block, states.spots, states.factors, mode)
            exercised = output.exercises.nonzero()[:, 0]
            stopped = rows[exercised]
            payments[stopped], blocks[stopped] = problem.discounts[next_block] * output.payoff[exercised], next_block
            levels[stopped] = problem.position.compute_level(states.spots[exercised])[:, 0]
            alive = (~output.exercises).nonzero()[:, 0]
            if next_block == problem.last_block or len(alive) == 0:
                break
            rows, state, exposure = (values.index_select(0, alive) for values in (rows, states.state, output.exposure))
        return StoppedPaths(payments, gains, blocks, levels)

    def evaluate_start(self, mode: HedgeMode = "controls") -> tuple[States, ExerciseRuleOutput]:
        """Return the state at date 0 and the rule's output in it."""
        start = self.problem.stepper.initial_states
        return start, self.evaluate(0, start.spots, start.factors, mode)

    def _build_recurrence(self, mode: HedgeMode) -> Recurrence:
        problem, holder = self.problem, self.holder
        widths = {"exercises": 1, "payoff": 1, "continuation": 1, "exposure": problem.leg_count}

        def step(weights: Tensors, constants: Tensors, inputs: Tensors, state: Tensors) -> Tensors:
            spots = inputs["spots"]
            features = problem.compute_features(spots, inputs.get("factors"))
            payoff = problem.position.compute_intrinsic(spots)
            exercises, continuation, controls = holder.evaluate_exercise(weights, features, payoff)
            exposure = torch.zeros_like(spots)
            if mode == "hedge":
                exposure = holder.compute_holdings(weights, features) * spots
            elif controls is not None:
                for units, portfolio in zip(controls.split(1, 1), problem.compute_controls(spots), strict=True):
                    exposure = exposure + units * portfolio
            return dict(zip(widths, (exercises.to(spots.dtype), payoff, continuation, exposure), strict=True))

        input_widths = {"spots": problem.leg_count, "factors": problem.stepper.factor_count}
        return Recurrence(
            begin=lambda constants, inputs: {},
            step=step,
            finish=lambda constants, inputs, state: state,
            state=widths,
            results=widths,
            feeds={name: Feed(name, width, None) for name, width in input_widths.items() if width},
            weights={name: parameter.shape for name, parameter in holder.parameters.items()},
        )
