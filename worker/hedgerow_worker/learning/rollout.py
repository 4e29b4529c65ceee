"""Join a policy and the account into the one step that every kernel runs."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from hedgerow_worker.account import account, trading
from hedgerow_worker.account.batch import Batch
from hedgerow_worker.kernels import selection
from hedgerow_worker.kernels.plain import PlainKernel
from hedgerow_worker.kernels.recurrence import LOSS, Feed, Operands, Recurrence, Tensors, make_spans
from hedgerow_worker.kernels.selection import Kernel
from hedgerow_worker.learning import control_variate
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.parts import SCORE, assemble_parts
from hedgerow_worker.learning.policies import build_policy
from hedgerow_worker.learning.policies.base import Mode, Observation, Policy
from hedgerow_worker.learning.policies.critic import Critic
from hedgerow_worker.learning.policies.scaled import ScaledPolicy
from hedgerow_worker.memory import require_memory

_COPIES_IN_TRAINING = 16  # Weights and two moments: committed, current, best and two restore points. A gradient.
_INTEGER_INPUTS = frozenset({"date", "close_step", "tradable", "has_lots"})


class ParameterizedPolicy:
    """A rollout with its flat weights and the constants table that is derived from them."""

    def __init__(self, rollout: Rollout, weights: Tensor, constants: Tensor | None = None) -> None:
        self.rollout, self.weights = rollout, weights
        self.constants = rollout.build_constants(weights) if constants is None else constants

    def with_weights(self, weights: Tensor) -> ParameterizedPolicy:
        """Return the policy with `weights` that were trained from its own, which leaves the constants valid."""
        return ParameterizedPolicy(self.rollout, weights, self.constants)

    def with_scaled_costs(self, multiple: float) -> ParameterizedPolicy:
        """Return the policy with all trading and liquidation costs multiplied by `multiple`."""
        if multiple == 1:
            return self
        constants = self.constants.clone()
        for name, span in make_spans(self.rollout.constant_widths).items():
            constants[:, span] *= multiple if name in trading.COSTS else 1
        return ParameterizedPolicy(self.rollout, self.weights, constants)

    def build_operands(self, batch: Batch) -> Operands:
        """Return the kernel operands that run this policy on `batch`."""
        dates = self.rollout.config.policy.time_steps
        return Operands(dates, batch.paths, self.constants, batch.rows, self.weights, self.rollout.noise_keys)


class Rollout:
    """Builds and caches a policy's kernels: one for each purpose and set of batch arrays."""

    def __init__(self, policy: Policy, device: torch.device) -> None:
        self.policy, self.config, self.device = policy, policy.config, device
        self.critic: Critic | None = None
        if isinstance(policy, ScaledPolicy) and (self.config.family or self.config.actor_critic):
            self.critic = Critic(policy)
            policy.parameters = {**policy.parameters, **self.critic.declare_parameters()}
        self.noise_keys = policy.build_noise_keys().to(device)
        self._kernels: dict[object, Kernel] = {}
        constants = self._collect_constants(torch.ones(policy.size))
        self.constant_widths = {name: values.shape[-1] for name, values in constants.items()}

    @classmethod
    def from_config(cls, config: Config) -> Rollout:
        """Build the configured engine's rollout, after checking that training it fits in memory."""
        policy = build_policy(config)
        size = policy.blocks * sum(math.prod(parameter.shape) for parameter in policy.parameters.values())
        networks = 3 if config.actor_critic else 1
        require_memory("policy", _COPIES_IN_TRAINING * networks * size * config.dtype.itemsize)
        return cls(policy, config.get_device())

    def get_training_kernel(self, arrays: Iterable[str]) -> Kernel:
        """Return the differentiable kernel for a batch with these `arrays`."""
        names = frozenset(arrays)
        return self._get_kernel(("training", names), lambda: self.build_recurrence(names, Mode(training=True)))

    def get_evaluation_kernel(self, arrays: Iterable[str], mode: Mode, record: bool = False) -> Kernel:
        """Return the kernel that gives the loss and the account's totals, and with `record` each date's holdings."""
        names = frozenset(arrays)
        return self._get_kernel((names, mode, record), lambda: self.build_recurrence(names, mode, record))

    def get_ledger_kernel(self, arrays: Iterable[str]) -> Kernel:
        """Return an evaluation kernel that records the state after each date as "daily NAME"."""
        names = frozenset(arrays)

        def build_recurrence() -> Recurrence:
            base = self.build_recurrence(names, Mode(False, self.config.should_sharpen(None)))
            state = {**base.state, **dict.fromkeys(account.ENTRIES, 1)}
            recorded = ("holdings", "wealth", "fees", *account.ENTRIES)

            def step(*arguments: Tensors) -> Tensors:
                after = base.step(*arguments)
                return {**after} | {f"daily {name}": after[name] for name in recorded}

            records = {f"daily {name}": state[name] for name in recorded}
            return replace(base, step=step, state=state, results={**base.results, "settlement": 1}, records=records)

        return self._get_kernel(("itemised", names), build_recurrence)

    def get_inference_kernel(self, arrays: Iterable[str], sharpen: bool = False) -> Kernel:
        """Return the kernel of one date's decision. Sources are named as its state and inputs."""
        names = frozenset(arrays)
        return self._get_kernel(("inference", names, sharpen), lambda: self.build_decision(names, Mode(False, sharpen)))

    def get_fallback_reason(self) -> str | None:
        """Return why training uses the unfused kernel, or None if it is fused."""
        if self.config.actor_critic:
            return "the actor-critic changes its weights between dates"
        for kernel in list(self._kernels.values()):
            if isinstance(kernel, PlainKernel) and kernel.recurrence.differentiable:
                return kernel.reason
        return self._fallback_reason

    @cached_property
    def _fallback_reason(self) -> str | None:
        names = frozenset({"marks", "features", "payoffs"})
        recurrence = self.build_recurrence(names, Mode(training=True))
        identity = self._build_identity(("training", names))
        with self.policy.enter_update(version=0):
            return selection.get_fallback_reason(recurrence, self.config.dtype, self.device, identity)

    def build_constants(self, weights: Tensor) -> Tensor:
        """Return the table [dates + 1, width]. The last row is for liquidation."""
        dates = torch.arange(self.config.policy.time_steps + 1)
        columns = [torch.atleast_2d(values) for values in self._collect_constants(weights).values()]
        table = torch.cat([column[dates.clamp_max(len(column) - 1)] for column in columns], 1)
        return table.to(self.config.dtype).to(self.device)

    def _collect_constants(self, weights: Tensor) -> dict[str, Tensor]:
        parts = assemble_parts(self.policy, self.critic, Mode())
        constants = {name: values for part in parts for name, values in part.build_constants().items()}
        return constants | self.policy.build_constants(weights)

    def _build_identity(self, key: Hashable) -> Hashable:
        """Return a key that is equal for kernels with equal traces, or None if the policy does not guarantee that."""
        if not self.policy.is_trace_cacheable:
            return None
        return type(self.policy), self.config.model_dump_json(exclude={"seed", "premium"}), key

    def _get_kernel(self, key: Hashable, build: Callable[[], Recurrence]) -> Kernel:
        if key not in self._kernels:
            identity = self._build_identity(key)
            self._kernels[key] = selection.select_kernel(build(), self.config.dtype, self.device, cache_key=identity)
        return self._kernels[key]

    def build_recurrence(self, arrays: frozenset[str], mode: Mode, record: bool = False) -> Recurrence:
        """Compose the policy, the account and the configured parts, for a batch with these `arrays`."""
        config, policy, parts = self.config, self.policy, assemble_parts(self.policy, self.critic, mode, arrays)

        def begin(constants: Tensors, inputs: Tensors) -> Tensors:
            state = account.initialize_account(constants, inputs)
            for part in parts:
                state |= part.begin(inputs, state)
            return state

        def step(weights: Tensors, constants: Tensors, inputs: Tensors, state: Tensors) -> Tensors:
            action = policy.compute_action(weights, observation := _build_observation(mode, constants, inputs, state))
            after = account.advance_account(constants, inputs, state, action.target, action.trade_logit)
            for part in parts:
                after |= part.step(weights, observation, state)
            return after if action.memory is None else after | {"memory": action.memory}

        def finish(constants: Tensors, inputs: Tensors, state: Tensors) -> Tensors:
            after = account.liquidate_account(constants, inputs, state)
            after[SCORE] = after[LOSS]
            for part in parts:
                after |= part.finish(inputs, after)
            return after | {LOSS: after[SCORE]} if mode.training else after

        results = [name for part in parts for name in (part.training_results if mode.training else part.results)]
        return Recurrence(
            begin,
            step,
            finish,
            state=self._get_state_widths() | {name: 1 for part in parts for name in part.state},
            results=dict.fromkeys([LOSS, *results], 1),
            records={"holdings": config.policy.hedge_count} if record else {},
            feeds={name: feed for name, feed in self._build_feeds().items() if feed.source in arrays},
            noise=policy.get_noise_widths() if mode.training else {},
            constants=self.constant_widths,
            weights={name: parameter.shape for name, parameter in policy.parameters.items()},
            frozen=frozenset(name for name, parameter in policy.parameters.items() if not parameter.is_trained),
            per_date_weights=policy.per_date,
            differentiable=mode.training,
            integer_inputs=_INTEGER_INPUTS,
        )

    def build_decision(self, arrays: frozenset[str], mode: Mode) -> Recurrence:
        """Return the one-step recurrence of inference, whose results are `holdings` and any `memory`."""
        state = self._get_state_widths()

        def step(weights: Tensors, constants: Tensors, inputs: Tensors, before: Tensors) -> Tensors:
            observation = _build_observation(mode, constants, inputs, before)
            target, memory, logit = self.policy.compute_action(weights, observation)
            target = target if logit is None else torch.where(logit > 0, target, before["holdings"])
            after = {**before, "holdings": account.constrain_holdings(constants, inputs, before["holdings"], target)}
            return after if memory is None else after | {"memory": memory}

        widths = {name: feed.width for name, feed in self._build_feeds().items()} | state
        return replace(
            self.build_recurrence(frozenset(), mode),
            begin=lambda constants, inputs: {name: inputs[name] for name in state if name in inputs},
            step=step,
            finish=lambda constants, inputs, after: after,
            state=state,
            results={name: width for name, width in state.items() if name != "wealth"},
            feeds={name: Feed(name, widths[name], None) for name in sorted(arrays)},
        )

    def _get_state_widths(self) -> dict[str, int]:
        memory = {"memory": self.policy.memory_width} if self.policy.memory_width else {}
        return {"holdings": self.config.policy.hedge_count, "wealth": 1} | memory

    def _build_feeds(self) -> dict[str, Feed]:
        size = self.config.dimensions
        per_instrument = ("marks", "force_trade_signal", "cash_income", "tradable", "target", "reach")
        per_path = ("payoffs", "close_step", "initial_wealth", control_variate.LEVEL)
        return {
            **{name: Feed(name, size.instruments) for name in per_instrument},
            **{name: Feed(name, 1, None) for name in per_path},
            "next_marks": Feed("marks", size.instruments, 1),
            "features": Feed("features", size.features),
            "cash_flows": Feed("cash_flows", 1),
            "initial_holdings": Feed("initial_holdings", size.instruments, None),
        }


def _build_observation(mode: Mode, constants: Tensors, inputs: Tensors, state: Tensors) -> Observation:
    # Mask closed paths, since an overflow after closing would otherwise reach the gradient.
    features = account.mask_closed(constants, inputs, inputs.get("features", state["holdings"]))
    return Observation(features, state["holdings"], state["wealth"], state.get("memory"), constants, inputs, mode)
