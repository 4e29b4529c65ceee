"""Translate ATen operations into graph nodes, and reject those that the graph cannot express."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from hedgerow_worker.kernels.graph import Graph, Node, NotLowerableError, PathSum, View

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Transposed:
    """The transpose [width, paths] of `node`, as the left factor of a weight gradient."""

    node: Node


@dataclass(frozen=True)
class Summed:
    """The sum over paths of `node`. Linear operations commute with it, so the kernel defers the sum to the end."""

    node: Node


@dataclass(frozen=True)
class Outer:
    """The sum over paths of left[i] * right[j], or of right[j] alone, at index (row + i, column + j)."""

    left: Node | None
    right: Node
    row: int = 0
    column: int = 0


Value = Node | View | Transposed | Summed | tuple[Outer, ...]


@dataclass(frozen=True)
class Traced:
    """The graph value of a traced tensor, with the tensor's shape."""

    value: Value
    shape: Shape


_PRIMITIVES = {name: name for name in "mul neg abs sqrt exp expm1 log log1p tanh sigmoid erf sin cos".split()}
_PRIMITIVES |= {name: name for name in "floor ceil sign lt le gt ge eq ne where minimum maximum".split()}
_PRIMITIVES |= {"sgn": "sign", "clamp_min": "maximum", "clamp_max": "minimum"}
_PRIMITIVES |= {"logical_and": "and", "bitwise_and": "and", "logical_or": "or", "bitwise_or": "or"}
_IDENTITIES = {"detach", "alias", "clone", "lift_fresh"}
_RESHAPES = {"view", "_unsafe_view", "unsqueeze", "squeeze", "expand", "broadcast_in_dim"}
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "zero": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_ARGUMENT_FILLS = {"scalar_tensor", "full", "full_like", "new_full"}


class Translator:
    """Builds the graph of one section. `paths` is the size of the path axis in the traced tensors.

    Each method `_op_<name>` takes the result's shape and then the arguments of the ATen operation `<name>`.
    """

    def __init__(self, paths: int) -> None:
        self.graph = Graph()
        self.paths = paths
        self.is_adjoint = False

    def translate(
        self, name: str, operands: Sequence[Any], options: dict[str, Any], shapes: list[Shape]
    ) -> list[Value]:
        """Return the graph value of each result of the ATen operation `name`. `shapes` are the results' shapes."""
        if not shapes:
            raise NotLowerableError("it branches on the value of a tensor")
        if name in ("split", "split_with_sizes", "unbind"):
            return self._split(shapes, operands[0], name == "unbind", *operands[1 if name == "unbind" else 2 :])
        shape = shapes[0]
        if shape.count(self.paths) > 1:
            raise NotLowerableError("it computes across paths")
        if name == "empty":
            return [self.graph.make_literal(0)]
        if name in _IDENTITIES:
            return [operands[0].value]
        if name in _RESHAPES:
            return [self._reshape(shape, operands[0])]
        if name in _FILLS or name in _ARGUMENT_FILLS:
            return [self.graph.expand(self.graph.make_literal(_FILLS.get(name, operands[-1])), self._get_width(shape))]
        if name in _PRIMITIVES:
            return [self._apply(_PRIMITIVES[name], *operands)]
        rule: Callable[..., Value | list[Value]] | None = getattr(self, f"_op_{name}", None)
        if rule is None:
            raise NotLowerableError(f"it uses the operation {name}")
        result = rule(shape, *operands, **options)
        return result if isinstance(result, list) else [result]

    def embed(self, numbers: list[float], shape: Shape) -> Value:
        """Return a tensor that the step closes over as a concatenation of literals."""
        if len(numbers) != self._get_width(shape):
            raise NotLowerableError("it uses per-path numbers that are not among its inputs")
        return self.graph.concatenate([self.graph.make_literal(number) for number in numbers])

    def as_node(self, operand: Traced | Node | float) -> Node:
        """Convert `operand` to a node. Raise `NotLowerableError` if it is not a [paths, width] array or broadcast to
        one.
        """
        if not isinstance(operand, Traced):
            return operand if isinstance(operand, Node) else self.graph.make_literal(operand)
        if isinstance(operand.value, View):
            return self.graph.make_shared(operand.value)
        if isinstance(operand.value, tuple):
            raise NotLowerableError("it uses a matrix of weights other than in a matrix product")
        if not isinstance(operand.value, Node):
            raise NotLowerableError("it computes across paths")
        return operand.value

    def as_path_sums(self, gradient: Traced, weight: View) -> list[PathSum]:
        """Convert `gradient` to the terms that accumulate into the gradient of `weight`."""
        terms = []
        for term in self._to_outers(gradient):
            strides = (0, 1) if term.left is None else weight.strides
            offset = weight.offset + term.row * strides[0] + term.column * strides[1]
            terms.append(PathSum(term.left, term.right, View(weight.space, offset, (1, 1), strides)))
        return terms

    def _to_outers(self, gradient: Traced) -> tuple[Outer, ...]:
        if isinstance(gradient.value, Summed):
            return (Outer(None, gradient.value.node),)
        if not isinstance(gradient.value, tuple):
            raise NotLowerableError("it uses a matrix of weights other than in a matrix product")
        return gradient.value

    def _get_width(self, shape: Shape) -> int:
        columns = shape[1:] if shape[:1] == (self.paths,) else shape
        if self.paths in columns or any(size != 1 for size in columns[:-1]) or 0 in columns:
            raise NotLowerableError(f"it makes a tensor that is not [paths, width] (shape {shape})")
        return math.prod(columns)

    def _apply(self, operation: str, *operands: Traced | Node | float) -> Value:
        sums = [isinstance(operand, Traced) and isinstance(operand.value, Summed) for operand in operands]
        linear = {"neg": [[True]], "mul": [[True, False], [False, True]], "div": [[True, False]]}
        if sums in linear.get(operation, []) or (all(sums) and operation in ("add", "sub")):
            nodes = [x.value.node if is_sum else self.as_node(x) for x, is_sum in zip(operands, sums, strict=True)]  # type: ignore[union-attr]
            return Summed(self.graph.apply(operation, *nodes))
        return self.graph.apply(operation, *map(self.as_node, operands))

    def _map_node(self, operand: Traced, function: Callable[[Node], Node]) -> Value:
        if isinstance(operand.value, Summed):
            return Summed(function(operand.value.node))
        return function(self.as_node(operand))

    def _require_column_axis(self, operand: Traced | Shape, axis: int) -> None:
        shape = operand.shape if isinstance(operand, Traced) else operand
        if axis % len(shape) != len(shape) - 1 or shape[-1] == self.paths:
            raise NotLowerableError("it computes across paths")

    def _reshape(self, shape: Shape, operand: Traced) -> Value:
        if shape == operand.shape:
            return operand.value
        return self._map_node(operand, lambda node: self.graph.expand(node, self._get_width(shape)))

    def _split(self, shapes: list[Shape], operand: Traced, drops_axis: bool, axis: int = 0) -> list[Value]:
        if drops_axis:
            return [self._op_select(shape, operand, axis, index) for index, shape in enumerate(shapes)]
        starts = [sum(shape[axis] for shape in shapes[:index]) for index in range(len(shapes))]
        return [self._op_slice(shape, operand, axis, start) for shape, start in zip(shapes, starts, strict=True)]

    def _op_add(self, _: Shape, left: Traced, right: Traced | float, alpha: float = 1) -> Value:
        if isinstance(right, Traced) and alpha == 1 and tuple in (type(left.value), type(right.value)):
            return self._to_outers(left) + self._to_outers(right)
        scaled = right if alpha == 1 else self.graph.apply("mul", self.as_node(right), alpha)
        return self._apply("add", left, scaled)

    def _op_sub(self, _: Shape, left: Traced | float, right: Traced | float, alpha: float = 1) -> Value:
        scaled = right if alpha == 1 else self.graph.apply("mul", self.as_node(right), alpha)
        return self._apply("sub", left, scaled)

    def _op_rsub(self, shape: Shape, left: Traced, right: Traced | float, alpha: float = 1) -> Value:
        return self._op_sub(shape, right, left, alpha)

    def _op_div(self, _: Shape, left: Traced, right: Traced | float, rounding_mode: str | None = None) -> Value:
        if rounding_mode is not None:
            raise NotLowerableError("it uses a rounded division")
        if isinstance(right, Traced) or right == 0:
            return self._apply("div", left, right)
        return self._apply("mul", left, 1 / right)

    def _op_reciprocal(self, _: Shape, operand: Traced) -> Value:
        return self._apply("div", 1, operand)

    def _op_rsqrt(self, shape: Shape, operand: Traced) -> Value:
        return self._op_pow(shape, operand, -0.5)

    def _op_pow(self, shape: Shape, base: Traced | float, exponent: Traced | float) -> Node:
        apply, node = self.graph.apply, self.as_node(base)
        if isinstance(exponent, Traced) or abs(exponent) > 8 or 2 * exponent != int(2 * exponent):
            may_be_integer = isinstance(exponent, Traced) or exponent % 1 == 0
            if may_be_integer and (isinstance(base, Traced) or base <= 0):  # A negative base is then valid.
                raise NotLowerableError("it takes a power with a large or variable exponent")
            return apply("exp", apply("mul", apply("log", node), self.as_node(exponent)))
        if exponent < 0:
            return apply("div", 1, self._op_pow(shape, base, -exponent))
        result = apply("sqrt", node) if exponent % 1 else self.graph.make_literal(1)
        for _ in range(int(exponent)):
            result = apply("mul", result, node)
        return self.graph.expand(result, node.width)

    def _op_relu(self, _: Shape, operand: Traced) -> Value:
        return self._apply("maximum", operand, 0)

    def _op_round(self, _: Shape, operand: Traced, decimals: int = 0) -> Value:
        scaled = self.graph.apply("mul", self.as_node(operand), 10.0**decimals)
        return self._apply("mul", self.graph.apply("round", scaled), 10.0**-decimals)

    def _op_clamp(self, _: Shape, operand: Traced, low: Traced | None = None, high: Traced | None = None) -> Value:
        node = self.as_node(operand)
        for operation, bound in (("maximum", low), ("minimum", high)):
            node = node if bound is None else self.graph.apply(operation, node, self.as_node(bound))
        return node

    def _op_logical_not(self, _: Shape, operand: Traced) -> Value:
        return self._apply("eq", operand, 0)

    _op_bitwise_not = _op_logical_not

    def _op_masked_fill(self, _: Shape, operand: Traced, mask: Traced, fill: Traced | float) -> Value:
        return self._apply("where", mask, fill, operand)

    def _op__to_copy(self, _: Shape, operand: Traced, dtype: torch.dtype | None = None, **__: Any) -> Value:
        if dtype is torch.bool:
            return self._apply("ne", operand, 0)
        if dtype is torch.int64:
            return self._apply("trunc", operand)
        if dtype not in (None, torch.float32, torch.float64):
            raise NotLowerableError(f"it converts to {dtype}")
        return operand.value

    def _op_take(self, _: Shape, table: Traced, index: Traced) -> Value:
        if not isinstance(table.value, View) or len(table.shape) != 1:
            raise NotLowerableError("it looks up values other than in a vector of weights")
        return self.graph.make_node("take", (node := self.as_node(index),), node.width, table.value)

    def _op_t(self, _: Shape, operand: Traced) -> Value:
        value = operand.value
        if len(operand.shape) < 2:
            return value
        if isinstance(value, View):
            return value.transpose()
        if isinstance(value, Transposed):
            return value.node
        if isinstance(value, tuple) and all(term.left for term in value):
            return tuple(Outer(term.right, term.left, term.column, term.row) for term in value if term.left)
        if operand.shape[0] != self.paths:
            raise NotLowerableError("it transposes computed weights")
        return Transposed(self.as_node(operand))

    def _op_transpose(self, shape: Shape, operand: Traced, *axes: int) -> Value:
        return operand.value if shape == operand.shape and len(set(axes)) == 1 else self._op_t(shape, operand)

    def _op_permute(self, shape: Shape, operand: Traced, order: list[int]) -> Value:
        return operand.value if order == sorted(order) else self._op_t(shape, operand)

    def _op_mm(self, shape: Shape, left: Traced, right: Traced) -> Value:
        if isinstance(left.value, Transposed) and self.is_adjoint:
            return (Outer(left.value.node, self.as_node(right)),)
        return self._op_addmm(shape, None, left, right)

    def _op_addmm(self, _: Shape, bias: Traced | None, left: Traced, right: Traced, **scales: float) -> Value:
        if not isinstance(right.value, View) or left.shape[0] != self.paths or set(scales.values()) - {1}:
            raise NotLowerableError("it has a matrix product that is not inputs times weights")
        if bias is None or isinstance(bias.value, View):
            return self.graph.make_product(self.as_node(left), right.value, self.as_node(bias) if bias else None)
        return self._apply("add", self.graph.make_product(self.as_node(left), right.value), bias)

    def _op_sum(self, _: Shape, operand: Traced, axes: list[int] | None = None, *__: bool, **___: Any) -> Value:
        rank = len(operand.shape)
        reduced = {axis % rank for axis in axes} if axes else set(range(rank))
        across_paths = operand.shape[:1] == (self.paths,) and 0 in reduced
        across_columns = rank - 1 in reduced and operand.shape[-1] != self.paths
        value = self._map_node(operand, self.graph.sum_columns if across_columns else lambda node: node)
        if not across_paths:
            return value
        if not self.is_adjoint or not isinstance(value, Node):
            raise NotLowerableError("it computes across paths")
        return Summed(value)

    def _op_mean(self, shape: Shape, operand: Traced, *axes: Any, **options: Any) -> Value:
        total = Traced(self._op_sum(shape, operand, *axes, **options), shape)
        return self._apply("mul", total, math.prod(shape) / math.prod(operand.shape))

    def _op_var_mean(
        self, shape: Shape, operand: Traced, axes: list[int], *, correction: int = 1, **_: Any
    ) -> list[Value]:
        mean = self.as_node(Traced(self._op_mean(shape, operand, axes), shape))
        centred = self.graph.apply("sub", self.as_node(operand), mean)
        squares = self.graph.sum_columns(self.graph.apply("mul", centred, centred))
        return [self.graph.apply("div", squares, centred.width - correction), mean]

    def _op_amax(self, _: Shape, operand: Traced, axes: list[int], *__: bool) -> Value:
        for axis in axes or [0]:
            self._require_column_axis(operand, axis)
        largest, *rest = self.graph.split_columns(self.as_node(operand))
        for column in rest:
            largest = self.graph.apply("maximum", largest, column)
        return largest

    def _op_slice(
        self, shape: Shape, operand: Traced, axis: int = 0, start: int | None = None, *end_step: int
    ) -> Value:
        if shape == operand.shape:
            return operand.value
        first, _, step = slice(start, *(end_step or [None])).indices(operand.shape[axis])
        if step != 1 or 0 in shape:
            raise NotLowerableError("it takes an empty slice or one with a step")
        if isinstance(operand.value, View):
            return operand.value.narrow(axis % len(shape), first, shape[axis])
        self._require_column_axis(operand, axis)
        return self._map_node(operand, lambda node: self.graph.slice(node, first, shape[axis]))

    def _op_select(self, _: Shape, operand: Traced, axis: int, index: int) -> Value:
        self._require_column_axis(operand, axis)
        return self._map_node(operand, lambda node: self.graph.slice(node, index % operand.shape[axis], 1))

    def _op_slice_backward(self, shape: Shape, part: Traced, _: Shape, axis: int, start: int, *__: int) -> Value:
        if shape == part.shape:
            return part.value
        first = slice(start, None).indices(shape[axis])[0]
        if isinstance(part.value, tuple | Summed):
            side = "column" if axis % len(shape) == len(shape) - 1 else "row"
            return tuple(replace(term, **{side: getattr(term, side) + first}) for term in self._to_outers(part))
        self._require_column_axis(shape, axis)
        node, zero = self.as_node(part), self.graph.make_literal(0)
        before, after = ([self.graph.expand(zero, n)] if n else [] for n in (first, shape[-1] - first - node.width))
        return self.graph.concatenate([*before, node, *after])

    def _op_select_backward(self, shape: Shape, part: Traced, sizes: Shape, axis: int, index: int) -> Value:
        return self._op_slice_backward(shape, part, sizes, axis, index)

    def _op_cat(self, shape: Shape, parts: list[Traced], axis: int = 0) -> Value:
        parts = [part for part in parts if 0 not in part.shape]
        sums = [part.value.node for part in parts if isinstance(part.value, Summed)]
        self._require_column_axis(shape, axis)
        if len(sums) == len(parts):
            return Summed(self.graph.concatenate(sums))
        return self.graph.concatenate([self.as_node(part) for part in parts])

    _op_stack = _op_cat
