"""One date's decision as an ONNX model, translated node by node from the graph that the kernels run."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from hedgerow_worker.errors import Reason, RequestError
from hedgerow_worker.kernels.graph import Node, NotLowerableError, Section, View, list_ancestors
from hedgerow_worker.kernels.recurrence import Recurrence
from hedgerow_worker.kernels.tracing import trace_recurrence
from hedgerow_worker.learning.policies.base import Mode
from hedgerow_worker.learning.rollout import ParameterizedPolicy

_OPSET = helper.make_opsetid("", 18)
_INPUT_NAMES = {"holdings": "previous_holdings"}
# ONNX gives each name one value, so the memory cannot come in and go out under the same one.
_OUTPUT_NAMES = {"memory": "next_memory"}
_ERF_BOUND, _ERF_STEP = 6.0, 0.25

_DIRECT = {name: name.title() for name in "add sub mul div neg abs sign sqrt exp log tanh sigmoid".split()}
_DIRECT |= {name: name.title() for name in "sin cos floor ceil round".split()}
_DIRECT |= {"maximum": "Max", "minimum": "Min"}
_COMPARISONS = {"lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual", "eq": "Equal"}


def export_onnx(policy: ParameterizedPolicy, sharpen: bool, metadata: Mapping[str, str]) -> bytes:
    """Serialise one date's decision as an ONNX model.

    Inputs: `step`, `features`, `previous_holdings`, and `wealth` and `memory` if the policy has them. Outputs:
    `holdings`, and `next_memory` with a memory. `step` is an int64 scalar; the rest are [paths, width].
    """
    rollout = policy.rollout
    optional = {"wealth": rollout.config.policy.include_wealth, "memory": rollout.policy.memory_width}
    sources = ["features", "holdings", *(name for name, is_needed in optional.items() if is_needed)]
    recurrence = rollout.build_decision(frozenset(sources), Mode(False, sharpen))
    try:
        model = translate_step(recurrence, sources, policy.weights, policy.constants[:-1])
    except NotLowerableError as error:
        raise RequestError("policy_engine", f"cannot be exported to ONNX, because {error}") from None
    helper.set_model_props(model, dict(metadata))
    return bytes(model.SerializeToString())


def translate_step(recurrence: Recurrence, sources: list[str], weights: Tensor, constants: Tensor) -> onnx.ModelProto:
    """Translate one step of `recurrence` to ONNX. `constants` has a row for each valid value of `step`."""
    traced = trace_recurrence(recurrence, constants.dtype)
    inputs = {name: _INPUT_NAMES.get(name, name) for name in sources}
    writer = _Writer(recurrence, inputs, weights, constants)
    state: dict[str, str] = {}
    for section in (traced.begin, traced.step, traced.finish):
        state = writer.write_section(section, state)
    if sum(array.nbytes for array in writer.arrays.values()) > onnx.checker.MAXIMUM_PROTOBUF - 2**24:
        raise RequestError("policy", "has more than the 2 GB of weights that one ONNX file holds", Reason.LIMIT)
    outputs = {name: _OUTPUT_NAMES.get(name, name) for name in recurrence.results}
    renamed = [helper.make_node("Identity", [state[name]], [output]) for name, output in outputs.items()]

    def declare_tensor(name: str, width: int) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, writer.element, ["paths", width])

    step = helper.make_tensor_value_info("step", TensorProto.INT64, [])
    graph_inputs = [step, *(declare_tensor(public, recurrence.feeds[name].width) for name, public in inputs.items())]
    graph_outputs = [declare_tensor(public, recurrence.results[name]) for name, public in outputs.items()]
    initializers = [numpy_helper.from_array(array, name) for name, array in writer.arrays.items()]
    graph = helper.make_graph([*writer.nodes, *renamed], "decision", graph_inputs, graph_outputs, initializers)
    version = helper.find_min_ir_version_for([_OPSET])
    return helper.make_model(graph, opset_imports=[_OPSET], ir_version=version, producer_name="hedgerow")


class _Writer:
    """Accumulates ONNX nodes. Values are names; one that all paths share has a single row, which ONNX broadcasts."""

    def __init__(self, recurrence: Recurrence, inputs: Mapping[str, str], weights: Tensor, constants: Tensor) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.arrays: dict[str, np.ndarray[Any, Any]] = {}
        self._inputs, self._counter = inputs, itertools.count()
        blocks = len(constants) if recurrence.per_date_weights else 1
        self._tables = {"weights": weights.detach().cpu().reshape(blocks, -1), "constants": constants.cpu()}
        self._dtype = self._tables["constants"].numpy().dtype
        self.element = helper.np_dtype_to_tensor_dtype(self._dtype)
        self._paths = self._emit("Shape", next(iter(inputs.values())), end=1)
        # Gather counts a negative index from the end, so such a step is moved past the end, where it is an error.
        before_start = self._emit("Less", "step", self._add_ints(0))
        self._date = self._emit("Where", before_start, self._add_ints(len(constants)), "step")

    def write_section(self, section: Section, state: Mapping[str, str]) -> dict[str, str]:
        """Emit the nodes of `section`, and return its outputs, each [paths, width]."""
        values: dict[Node, str] = {}
        for node in list_ancestors(section.outputs.values()):
            if node.operation in ("feed", "state"):
                values[node] = (self._inputs if node.operation == "feed" else state)[node.detail]
            else:
                values[node] = self._write_operation(node, *(values[argument] for argument in node.arguments))
        return {name: self._broadcast(values[node], node.width) for name, node in section.outputs.items()}

    def _write_operation(self, node: Node, *arguments: str) -> str:
        if node.operation in _DIRECT:
            return self._emit(_DIRECT[node.operation], *arguments)
        if node.operation in _COMPARISONS:
            return self._to_real(self._emit(_COMPARISONS[node.operation], *arguments))
        rule: Callable[..., str] | None = getattr(self, f"_op_{node.operation}", None)
        if rule is None:
            raise NotLowerableError(f"it uses the operation {node.operation}")
        return rule(node, *arguments)

    def _emit(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator.lower()}_{next(self._counter)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def _add_array(self, array: np.ndarray[Any, Any]) -> str:
        self.arrays[name := f"array_{next(self._counter)}"] = array
        return name

    def _add_ints(self, numbers: int | list[int]) -> str:
        return self._add_array(np.array(numbers, np.int64))

    def _add_real(self, number: float) -> str:
        return self._add_array(np.full((1, 1), number, self._dtype))

    def _read_view(self, view: View, shape: tuple[int, ...]) -> str:
        table = self._tables[view.space].contiguous()
        sizes, strides = (len(table), *view.shape), (table.shape[1], *view.strides)
        dated = table.as_strided(sizes, strides, table.storage_offset() + view.offset).reshape(-1, *shape).numpy()
        if view.space == "weights" and len(dated) == 1:
            return self._add_array(dated[0])
        return self._emit("Gather", self._add_array(dated), self._date)

    def _broadcast(self, value: str, width: int) -> str:
        return self._emit("Expand", value, self._emit("Concat", self._paths, self._add_ints([width]), axis=0))

    def _to_bool(self, value: str) -> str:
        return self._emit("Cast", value, to=TensorProto.BOOL)

    def _to_real(self, mask: str) -> str:
        return self._emit("Cast", mask, to=self.element)

    def _op_literal(self, node: Node) -> str:
        return self._add_real(node.detail)

    def _op_shared(self, node: Node) -> str:
        return self._read_view(node.detail, (1, node.width))

    def _op_copy(self, node: Node, value: str) -> str:
        return self._broadcast(value, node.width)

    def _op_slice(self, node: Node, value: str) -> str:
        return self._emit("Slice", value, *(self._add_ints([n]) for n in (node.detail, node.detail + node.width, 1)))

    def _op_concatenate(self, node: Node, *parts: str) -> str:
        widths = (argument.width for argument in node.arguments)
        return self._emit("Concat", *map(self._broadcast, parts, widths, strict=True), axis=1)

    def _op_row_sum(self, _: Node, value: str) -> str:
        return self._emit("ReduceSum", value, self._add_ints([1]))

    def _op_product(self, node: Node, value: str, *bias: str) -> str:
        return self._emit("Gemm", value, self._read_view(node.detail, node.detail.shape), *bias)

    def _op_take(self, node: Node, position: str) -> str:
        """As in the kernels, a position outside the table reads the first entry."""
        zero, end = self._add_real(0), self._add_real(node.detail.shape[0])
        inside = self._emit("And", self._emit("GreaterOrEqual", position, zero), self._emit("Less", position, end))
        index = self._emit("Cast", self._emit("Where", inside, position, zero), to=TensorProto.INT64)
        return self._emit("Gather", self._read_view(node.detail, node.detail.shape), index)

    def _op_where(self, _: Node, test: str, chosen: str, otherwise: str) -> str:
        return self._emit("Where", self._to_bool(test), chosen, otherwise)

    def _op_and(self, _: Node, left: str, right: str) -> str:
        return self._to_real(self._emit("And", self._to_bool(left), self._to_bool(right)))

    def _op_or(self, _: Node, left: str, right: str) -> str:
        return self._to_real(self._emit("Or", self._to_bool(left), self._to_bool(right)))

    def _op_ne(self, _: Node, left: str, right: str) -> str:
        return self._to_real(self._emit("Not", self._emit("Equal", left, right)))

    def _op_trunc(self, _: Node, value: str) -> str:
        return self._emit("Mul", self._emit("Sign", value), self._emit("Floor", self._emit("Abs", value)))

    def _op_erf(self, _: Node, value: str) -> str:
        """onnxruntime has no float64 Erf, so that is the trapezoid rule on 2/pi exp(-t^2) sin(2xt) / t over t > 0."""
        if self._dtype == np.float32:
            return self._emit("Erf", value)
        x = self._emit("Min", self._emit("Max", value, self._add_real(-_ERF_BOUND)), self._add_real(_ERF_BOUND))
        last, t = self._add_ints([2]), _ERF_STEP * np.arange(1, 26)
        sines = self._emit("Sin", self._emit("Mul", self._emit("Unsqueeze", x, last), self._add_array(2 * t)))
        terms = self._emit("Mul", sines, self._add_array(np.exp(-t * t) / t))
        total = self._emit("Add", x, self._emit("ReduceSum", terms, last, keepdims=0))
        return self._emit("Mul", total, self._add_real(2 * _ERF_STEP / np.pi))

    def _op_log1p(self, _: Node, value: str) -> str:
        one_plus = self._emit("Add", value, self._add_real(1))
        rounded = self._emit("Sub", one_plus, self._add_real(1))
        return self._correct_rounding(self._emit("Log", one_plus), value, rounded)

    def _op_expm1(self, _: Node, value: str) -> str:
        power = self._emit("Exp", value)
        return self._correct_rounding(self._emit("Sub", power, self._add_real(1)), value, self._emit("Log", power))

    def _correct_rounding(self, result: str, argument: str, rounded: str) -> str:
        """Near zero, correct `result`, computed from `rounded`, by the ratio `argument / rounded` (Goldberg, 1991)."""
        corrected = self._emit("Mul", result, self._emit("Div", argument, rounded))
        corrected = self._emit("Where", self._to_bool(rounded), corrected, argument)
        is_small = self._emit("Less", self._emit("Abs", argument), self._add_real(0.5))
        return self._emit("Where", is_small, corrected, result)
