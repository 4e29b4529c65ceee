"""Engines from other packages: a PyTorch module, found through the `hedgerow.engines` entry points."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points

import numpy as np
import torch
from numpy.typing import NDArray

from hedgerow_worker.errors import Reason, RequestError
from hedgerow_worker.kernels.graph import NotLowerableError
from hedgerow_worker.kernels.noise import make_stream_keys
from hedgerow_worker.kernels.recurrence import Tensors
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.policies.base import Action, Observation, Parameter
from hedgerow_worker.learning.policies.scaled import ScaledPolicy

# Modules share PyTorch's one global generator, and a call swaps a module's weights in and out, so calls are serial.
_module_lock = threading.RLock()


@dataclass(frozen=True)
class Sizes:
    """The dimensions that are passed to a plug-in's factory."""

    inputs: int
    instruments: int
    hidden_width: int
    memory_cells: int
    features: int
    dates: int


def find_entry_points() -> dict[str, EntryPoint]:
    """Return the `hedgerow.engines` entry points by name."""
    return {entry.name: entry for entry in entry_points(group="hedgerow.engines")}


class Plugin(ScaledPolicy):
    """The module maps the scaled row to scaled holdings; with `memory_cells`, (row, memory) to (holdings, memory)."""

    def __init__(self, config: Config) -> None:
        policy = config.policy
        super().__init__(config, policy.include_previous_holdings)
        self.memory_width = policy.memory_cells or 0
        instruments, features, dates = policy.hedge_count, policy.feature_count, policy.time_steps
        sizes = Sizes(self.row_width, instruments, policy.hidden_width, self.memory_width, features, dates)
        options = {name: int(value) if value.is_integer() else value for name, value in (policy.options or {}).items()}
        with self._wrap_plugin_errors(), self._seed_generator("start"):
            self.module: torch.nn.Module = find_entry_points()[config.policy_engine].load()(sizes, **options)
            self._initial = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
            for name, tensor in self._initial.items():
                if tensor.numel() == 0 or not tensor.isfinite().all():
                    raise ValueError(f"its tensor {name} must be finite and not empty")
        declared = {name: Parameter(tuple(t.shape), 0.0, t.requires_grad) for name, t in self._initial.items()}
        self.parameters = declared | self.thresholds | self.value_parameters | self.scales

    def initialize_weights(self) -> NDArray[np.float64]:
        weights = super().initialize_weights()
        for name, tensor in self._initial.items():
            weights[self.spans[name]] = tensor.detach().flatten().double().numpy()
        return weights

    def compute_action(self, weights: Tensors, observation: Observation) -> Action:
        row = self.build_row(weights, observation)
        arguments = (row,) if observation.memory is None else (row, observation.memory)
        # Masks and indices are stored as floats, like all weights.
        tensors = {
            name: weights[name] if start.is_floating_point() else weights[name].to(start.dtype)
            for name, start in self._initial.items()
        }
        with _module_lock, self._wrap_plugin_errors():
            self.module.train(observation.mode.training)
            output = torch.func.functional_call(self.module, after := dict(tensors), arguments)
            for name in (name for name in tensors if after[name] is not tensors[name]):
                raise ValueError(f"it assigns to its buffer {name}, which would not be kept; change it in place")
            holdings, memory = (output, None) if observation.memory is None else output
            for actual, expected in ((holdings, observation.previous_holdings), (memory, observation.memory)):
                if expected is not None and (shape := getattr(actual, "shape", None)) != expected.shape:
                    raise ValueError(f"it must return a tensor of shape {expected.shape}, not {shape}")
        return self.gate_trades(weights, observation, holdings * observation.constants["holding_units"], memory)

    @contextlib.contextmanager
    def enter_update(self, version: int) -> Iterator[None]:
        with self._wrap_plugin_errors(), self._seed_generator(f"update {version}"):
            yield

    @contextlib.contextmanager
    def _seed_generator(self, purpose: str) -> Iterator[None]:
        with _module_lock:
            torch.manual_seed(int(make_stream_keys(self.config.seed, purpose, 1)))
            yield

    @contextlib.contextmanager
    def _wrap_plugin_errors(self) -> Iterator[None]:
        try:
            yield
        except NotLowerableError, RequestError:
            raise
        except Exception as error:
            cause = f"{self.config.policy_engine!r} failed: {type(error).__name__}: {error}"
            raise RequestError("policy_engine", cause, Reason.ENGINE_FAILED) from error
