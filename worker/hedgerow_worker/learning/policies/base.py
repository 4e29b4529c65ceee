"""The interface of an engine, and the dense layers that engines are built from."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hedgerow_worker.account.batch import Batch
from hedgerow_worker.kernels import noise
from hedgerow_worker.kernels.recurrence import Tensors, make_spans
from hedgerow_worker.learning.config import Config, PolicyConfig


@dataclass(frozen=True)
class Parameter:
    """A named tensor. Matrices of trained parameters start Glorot-uniform unless `initial_value` is set."""

    shape: tuple[int, ...]
    initial_value: float | tuple[float, ...] | None = None
    is_trained: bool = True
    minimum: float = -math.inf


@dataclass(frozen=True)
class Mode:
    """How a policy is run. `sharpen` applies to the small-trade gate; with `scores`, an evaluation returns the score
    too.
    """

    training: bool = False
    sharpen: bool = False
    scores: bool = False


@dataclass(frozen=True)
class Observation:
    """What a policy may read at one date. Each tensor is [paths, width], but `constants` are [width]."""

    features: Tensor
    previous_holdings: Tensor
    wealth: Tensor
    memory: Tensor | None
    constants: Tensors
    inputs: Tensors
    mode: Mode


class Action(NamedTuple):
    """Target holdings [paths, instruments]. With a `trade_logit` of that shape, only its positive entries trade."""

    target: Tensor
    memory: Tensor | None = None
    trade_logit: Tensor | None = None


class Policy(ABC):
    """A network without its weights, which live in one flat vector: a block of `parameters`, or one for each date."""

    parameters: Mapping[str, Parameter]
    per_date = False
    memory_width = 0
    rotated_layers: tuple[str, ...] = ()
    """The dense layers that `train_policy` optimises in their eigenbases."""
    is_annealed = True
    """Whether `train_policy` warms the rate up, decays it and clips gradients, or uses Adam at a constant rate."""

    is_trace_cacheable = False
    """Whether equal configurations give the same step, which then need be traced only once."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def compute_action(self, weights: Tensors, observation: Observation) -> Action:
        """Return the target holdings, and any memory for the next date."""

    def build_constants(self, weights: Tensor) -> dict[str, Tensor]:
        """Return the constants of `compute_action`, each [dates, width] or [width]. Training must not change them."""
        return {}

    def get_noise_widths(self) -> dict[str, int]:
        """Return the widths of the uniform draws that `compute_action` reads among its inputs in training."""
        return {}

    def build_noise_keys(self) -> Tensor:
        """Return the int64 keys [dates, noise inputs] of those draws."""
        return torch.empty(0, dtype=torch.int64)

    def calibrate_scales(self, weights: Tensor, batch: Batch) -> None:
        """Fit scales to the first training batch, in place."""
        return

    def get_loss_unit(self, weights: Tensor) -> float:
        """Return the scale of the losses. Dividing by it makes training independent of the book's units."""
        return 1.0

    def enter_update(self, version: int) -> contextlib.AbstractContextManager[object]:
        """Return the context in which the unfused forward and backward passes of update `version` run."""
        return contextlib.nullcontext()

    @property
    def blocks(self) -> int:
        """The number of parameter blocks: the count of dates if `per_date`, otherwise one."""
        return self.config.policy.time_steps if self.per_date else 1

    @cached_property
    def spans(self) -> dict[str, slice]:
        """Each parameter's range within a block."""
        return make_spans({name: math.prod(parameter.shape) for name, parameter in self.parameters.items()})

    @cached_property
    def size(self) -> int:
        """The length of the flat weights."""
        return self.blocks * sum(math.prod(parameter.shape) for parameter in self.parameters.values())

    @property
    def layout(self) -> object:
        """A value that is equal for policies with interchangeable weights."""
        return self.config.policy_engine, self.blocks, [(name, p.shape) for name, p in self.parameters.items()]

    def get_parameter[Flat: (Tensor, NDArray[Any])](self, weights: Flat, name: str) -> Flat:
        """Return a view of parameter `name` in flat weights or moments, with a leading axis of dates if `per_date`."""
        flat: Any = weights
        leading = (self.blocks,) if self.per_date else ()
        return flat.reshape(self.blocks, -1)[:, self.spans[name]].reshape(leading + self.parameters[name].shape)  # type: ignore[no-any-return]

    def initialize_weights(self) -> NDArray[np.float64]:
        """Return flat weights. Random matrices consume the seed's stream in order of date and then of parameter."""
        weights = np.empty((self.blocks, self.size // self.blocks))
        random_shapes = {name: p.shape for name, p in self.parameters.items() if p.initial_value is None}
        offsets = make_spans({name: math.prod(shape) for name, shape in random_shapes.items()})
        count = self.blocks * sum(map(math.prod, random_shapes.values()))
        bits = noise.draw_bits(np.uint64(self.config.seed), np.arange(count, dtype=np.uint64))  # type: ignore[arg-type]
        centred = np.reshape(2 * ((bits >> np.uint64(11)) * 2.0**-53) - 1, (self.blocks, -1))
        for name, parameter in self.parameters.items():
            if name in random_shapes:
                weights[:, self.spans[name]] = centred[:, offsets[name]] * math.sqrt(6 / sum(parameter.shape))
            else:
                weights[:, self.spans[name]] = parameter.initial_value
        return weights.ravel()


def declare_dense(name: str, inputs: int, outputs: int, start: float | None = None) -> dict[str, Parameter]:
    """Declare a dense layer's weight [inputs, outputs] and its zero bias [1, outputs]."""
    return {f"{name}.weight": Parameter((inputs, outputs), start), f"{name}.bias": Parameter((1, outputs), 0.0)}


def apply_dense(weights: Tensors, name: str, row: Tensor, columns: slice = slice(None)) -> Tensor:
    """Apply the dense layer `name` to `row` [paths, inputs], computing only the outputs in `columns`."""
    return torch.addmm(weights[f"{name}.bias"][:, columns], row, weights[f"{name}.weight"][:, columns])


@dataclass(frozen=True)
class Mlp:
    """A multilayer perceptron with hidden layers of equal width and a linear output."""

    name: str
    layers: int
    width: int
    activation: str

    @classmethod
    def from_config(cls, name: str, policy: PolicyConfig) -> Mlp:
        """Return the stack that `policy` configures, by default with two ReLU layers."""
        return cls(name, policy.hidden_layers or 2, policy.hidden_width, policy.activation or "relu")

    @property
    def hidden(self) -> list[str]:
        return [f"{self.name}.hidden{index}" for index in range(self.layers)]

    @property
    def output(self) -> str:
        return f"{self.name}.output"

    def declare_parameters(self, inputs: int, outputs: int, zero_output: bool) -> dict[str, Parameter]:
        """Declare the stack's parameters. With `zero_output`, the output layer starts at zero."""
        parameters: dict[str, Parameter] = {}
        for layer in self.hidden:
            parameters, inputs = parameters | declare_dense(layer, inputs, self.width), self.width
        return parameters | declare_dense(self.output, inputs, outputs, 0.0 if zero_output else None)

    def forward(
        self, weights: Tensors, row: Tensor, normalise: Callable[[str, Tensor], Tensor] = lambda layer, values: values
    ) -> Tensor:
        """Map `row` [paths, inputs] to [paths, outputs], calling `normalise` before each activation."""
        for layer in self.hidden:
            row = getattr(normalise(layer, apply_dense(weights, layer, row)), self.activation)()
        return apply_dense(weights, self.output, row)
