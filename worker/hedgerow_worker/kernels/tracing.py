"""Trace a recurrence and its adjoint into a graph. All use of PyTorch's private API is in this module."""

import hashlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from hedgerow_worker.kernels.graph import Node, NotLowerableError, Section, View
from hedgerow_worker.kernels.recurrence import LOSS, Recurrence, Tensors
from hedgerow_worker.kernels.translation import Traced, Translator, Value

# PyTorch decomposes these into simpler operations, so none of their derivatives is written here.
_DECOMPOSED = (
    "addcmul elu elu_backward gelu gelu_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward "
    "hardtanh hardtanh_backward leaky_relu leaky_relu_backward mish mish_backward native_layer_norm "
    "native_layer_norm_backward sigmoid_backward silu silu_backward _softmax _softmax_backward_data softplus "
    "softplus_backward tanh_backward threshold_backward"
)
_WRAPPED_DECOMPOSITIONS = get_decompositions([getattr(torch.ops.aten, name) for name in _DECOMPOSED.split()])
# Their wrappers only convert types, and would import the whole of torch.compile, which takes seconds.
_DECOMPOSITIONS = {operation: inspect.unwrap(wrapped) for operation, wrapped in _WRAPPED_DECOMPOSITIONS.items()}


@dataclass(frozen=True)
class Trace:
    """The graphs of the three functions of a `Recurrence`."""

    begin: Section
    step: Section
    finish: Section

    @cached_property
    def digest(self) -> str:
        """The SHA-256 hash of the three graphs."""
        described = "\n".join(section.describe() for section in (self.begin, self.step, self.finish))
        return hashlib.sha256(described.encode()).hexdigest()


class _Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports the whole of torch.compile, which takes seconds.


class _Recorder(_Mode):
    """Executes each ATen operation, and maps its result tensors to graph values through `translator`."""

    def __init__(self, translator: Translator) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.translator = translator
        # Tensors are keyed by address, so the references kept here prevent the reuse of an address.
        self.bindings: dict[tuple[Any, ...], tuple[Tensor, Value | None]] = {}

    def bind(self, tensor: Tensor, value: Value) -> Tensor:
        self.bindings[_get_key(tensor)] = tensor, value
        return tensor

    def look_up(self, tensor: Tensor) -> Traced:
        if _get_key(tensor) not in self.bindings:
            with _disable_current_modes():
                self.bind(tensor, self.translator.embed(tensor.flatten().tolist(), tuple(tensor.shape)))
        value = self.bindings[_get_key(tensor)][1]
        if value is None:
            raise NotLowerableError("it changes a tensor in place and then reads another view of it")
        return Traced(value, tuple(tensor.shape))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:
            if (result := _decompose(func, args, kwargs)) is not NotImplemented:
                return result
        name = func.overloadpacket.__name__
        in_place = name.endswith("_") and not name.endswith("__")
        operands, options = tree_map_only(Tensor, self.look_up, (args, kwargs))
        if in_place and isinstance(operands[0].value, View):
            raise NotLowerableError("it changes a weight or a buffer in place")
        result = func(*args, **kwargs)
        tensors = list_tensors(result)
        shapes = [tuple(tensor.shape) for tensor in tensors]
        values = self.translator.translate(name.removesuffix("_") if in_place else name, operands, options, shapes)
        if in_place:
            self._invalidate_views(result)
        for tensor, value in zip(tensors, values, strict=True):
            self.bind(tensor, value)
        return result

    def _invalidate_views(self, changed: Tensor) -> None:
        address = changed.untyped_storage().data_ptr()
        for key, (tensor, _) in self.bindings.items():
            if tensor.untyped_storage().data_ptr() == address:
                self.bindings[key] = tensor, None


class OperationObserver(_Mode):
    """Dispatch mode that calls `callback(operation, arguments, options, result)` after each ATen operation."""

    def __init__(self, callback: Callable[[Any, Any, Any, Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.callback = callback

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.callback(func, args, kwargs or {}, result)
        return result


def list_tensors(values: object) -> list[Tensor]:
    """Return the tensors among the leaves of the nested containers `values`."""
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _decompose(func: Any, args: Any, kwargs: Any) -> Any:
    if func in _DECOMPOSITIONS:
        return _DECOMPOSITIONS[func](*args, **kwargs)
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), composite)
    return func._op_dk(composite, *args, **kwargs) if is_composite else NotImplemented


def _get_key(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.dtype


def trace_recurrence(recurrence: Recurrence, dtype: torch.dtype) -> Trace:
    """Trace `recurrence`, and its adjoint if it is differentiable. Raise `NotLowerableError` if it cannot be fused."""

    def begin(_: Tensors, constants: Tensors, inputs: Tensors, state: Tensors) -> Tensors:
        return {name: torch.zeros((), dtype=dtype) for name in state} | dict(recurrence.begin(constants, inputs))

    def finish(_: Tensors, constants: Tensors, inputs: Tensors, state: Tensors) -> Tensors:
        return recurrence.finish(constants, inputs, state)

    state, backward = recurrence.state, recurrence.differentiable
    return Trace(
        _trace_section(recurrence, dtype, begin, state, []),
        _trace_section(recurrence, dtype, recurrence.step, {**state, **recurrence.records}, list(state) * backward),
        _trace_section(recurrence, dtype, finish, recurrence.results, [LOSS] * backward),
    )


def _trace_section(
    recurrence: Recurrence,
    dtype: torch.dtype,
    function: Callable[[Tensors, Tensors, Tensors, Tensors], Tensors],
    widths: Mapping[str, int],
    differentiated: list[str],
) -> Section:
    translator = Translator(_choose_path_count(recurrence))
    recorder, graph = _Recorder(translator), translator.graph

    def bind_leaf(kind: str, name: str, width: int) -> Tensor:
        tensor = torch.full((translator.paths, width), 0.5, dtype=dtype)
        return recorder.bind(tensor, graph.make_node(kind, (), width, name))

    def bind_view(view: View) -> Tensor:
        return recorder.bind(torch.full(view.shape, 0.5, dtype=dtype), view)

    def to_node(tensor: Tensor, width: int) -> Node:
        return graph.expand(translator.as_node(recorder.look_up(tensor)), width)

    views = {
        name: View("weights", recurrence.weight_spans[name].start, shape, torch.empty(shape).stride())
        for name, shape in recurrence.weights.items()
    }
    weights = {name: bind_view(view) for name, view in views.items()}
    constants = {
        name: bind_view(View("constants", span.start, (span.stop - span.start,), (1,)))
        for name, span in recurrence.constant_spans.items()
    }
    inputs = {name: bind_leaf("feed", name, feed.width) for name, feed in recurrence.feeds.items()}
    inputs |= {name: bind_leaf("noise", name, width) for name, width in recurrence.noise.items()}
    state = {name: bind_leaf("state", name, width) for name, width in recurrence.state.items()}
    incoming = {name: bind_leaf("cotangent", name, widths[name]) for name in differentiated}
    trained = [name for name in weights if name not in recurrence.frozen]
    variables = [*state.values(), *(weights[name] for name in trained)]
    for variable in variables:
        variable.requires_grad_(bool(incoming))

    with recorder, torch.enable_grad():
        returned = function(weights, constants, inputs, state)
        outputs = {name: to_node(returned[name], width) for name, width in widths.items()}
        if not incoming:
            return Section(outputs, {}, [])
        translator.is_adjoint = True
        # Scalar roots, since passing cotangents to autograd makes PyTorch import SymPy.
        roots = [(returned[name] * incoming[name]).sum() for name in incoming if returned[name].requires_grad]
        adjoints = torch.autograd.grad(roots, variables, allow_unused=True) if roots else [None] * len(variables)
        cotangents = {
            name: to_node(torch.zeros(()) if tensor is None else tensor, width)
            for (name, width), tensor in zip(recurrence.state.items(), adjoints, strict=False)
        }
        gradients = [
            term
            for name, tensor in zip(trained, adjoints[len(state) :], strict=True)
            if tensor is not None
            for term in translator.as_path_sums(recorder.look_up(tensor), views[name])
        ]
    return Section(outputs, cotangents, gradients)


def _choose_path_count(recurrence: Recurrence) -> int:
    """Return a size that no other axis has, so that a tensor's shape identifies its path axis."""
    sizes = {size for shape in recurrence.weights.values() for size in shape}
    sizes |= {*recurrence.state.values(), *(feed.width for feed in recurrence.feeds.values())}
    return next(count for count in range(1009, 2**16, 2) if count not in sizes)
