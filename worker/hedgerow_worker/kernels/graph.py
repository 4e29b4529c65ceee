"""The intermediate representation of a traced step: a dataflow graph of [paths, width] arrays."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

# Arrays up to this width are split into columns, so that the whole account fuses into one loop in registers.
MAX_SPLIT_WIDTH = 4
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}

Space = Literal["weights", "constants"]


class NotLowerableError(Exception):
    """The step cannot be lowered to a fused kernel, so it runs on the plain path. The message gives the reason."""


@dataclass(frozen=True)
class View:
    """A strided view of one date's weights or constants, shared by all paths. `offset` and `strides` count elements."""

    space: Space
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def transpose(self) -> View:
        """Return the view with its axes reversed."""
        return View(self.space, self.offset, self.shape[::-1], self.strides[::-1])

    def narrow(self, axis: int, start: int, length: int) -> View:
        """Return the `length` entries from `start` along `axis`."""
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return View(self.space, self.offset + start * self.strides[axis], shape, self.strides)


@dataclass(frozen=True, eq=False)
class Node:
    """One operation, whose value is a [paths, width] array. `index` is its position in topological order.

    Leaves: `feed`, `state`, `cotangent` and `noise` (`detail` is a name), `literal` (a number), `shared` (a `View`).
    Layout: `slice` (`detail` is the first column) and `concatenate`.
    Across columns: `row_sum`, and `product` (`detail` is a matrix `View`; arguments: the input and an optional bias).
    All other operations are elementwise and broadcast arguments of width 1. The `detail` of `take` is a `View`.
    """

    index: int
    operation: str
    arguments: tuple[Node, ...]
    width: int
    detail: Any = None

    def __repr__(self) -> str:
        return f"%{self.index}"

    def describe(self) -> str:
        """Return the node as one line of text."""
        return f"{self!r}[{self.width}] = {self.operation}{self.arguments} {self.detail!r}"


@dataclass(frozen=True)
class PathSum:
    """A gradient term: adds the sum over paths of left[i] * right[j], or of right[j] alone, to `target`[i, j]."""

    left: Node | None
    right: Node
    target: View


@dataclass(frozen=True)
class Section:
    """One traced function and its adjoint. `cotangents` are those of the input state, given those of `outputs`."""

    outputs: dict[str, Node]
    cotangents: dict[str, Node]
    gradients: list[PathSum]

    def get_backward_roots(self) -> list[Node]:
        """Return the nodes that the backward pass must compute."""
        factors = [node for term in self.gradients for node in (term.left, term.right) if node is not None]
        return [*self.cotangents.values(), *factors]

    def describe(self) -> str:
        """Return the section as text, which is hashed for the cache key."""
        nodes = list_ancestors([*self.outputs.values(), *self.get_backward_roots()])
        return "\n".join([*(node.describe() for node in nodes), repr(self)])


def list_ancestors(roots: Iterable[Node]) -> list[Node]:
    """Return `roots` and all nodes that they depend on, in topological order."""
    visited: set[Node] = set()
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            pending.extend(node.arguments)
    return sorted(visited, key=lambda node: node.index)


class Graph:
    """Builds nodes, with common subexpression elimination and simplification of layout operations."""

    def __init__(self) -> None:
        self._nodes: dict[Hashable, Node] = {}

    def make_node(self, operation: str, arguments: Sequence[Node], width: int, detail: Hashable = None) -> Node:
        """Return the node with these fields, creating it unless an equal one exists."""
        key = (operation, tuple(arguments), width, repr(detail))
        if key not in self._nodes:
            self._nodes[key] = Node(len(self._nodes), operation, tuple(arguments), width, detail)
        return self._nodes[key]

    def make_literal(self, value: float) -> Node:
        """Return a constant node of width 1."""
        return self.make_node("literal", (), 1, float(value))

    def make_shared(self, view: View) -> Node:
        """Return a node that reads the scalar or vector `view` on every path."""
        if any(size != 1 for size in view.shape[:-1]):
            raise NotLowerableError("it uses a matrix of weights other than in a matrix product")
        width, stride = (view.shape[-1], view.strides[-1]) if view.shape else (1, 0)
        vector = View(view.space, view.offset, (width,), (stride if width > 1 else 0,))
        return self.make_node("shared", (), width, vector)

    def apply(self, operation: str, *operands: Node | float) -> Node:
        """Apply an elementwise `operation`, by column up to `MAX_SPLIT_WIDTH`. Adding 0 and multiplying by 1 are
        elided.
        """
        arguments = [operand if isinstance(operand, Node) else self.make_literal(operand) for operand in operands]
        width = max(argument.width for argument in arguments)
        if 1 < width <= MAX_SPLIT_WIDTH:
            columns = [self.split_columns(self.expand(argument, width)) for argument in arguments]
            return self.concatenate([self.apply(operation, *column) for column in zip(*columns, strict=True)])
        if operation in ("add", "mul"):
            neutral = self.make_literal(operation == "mul")
            if neutral in arguments:
                return arguments[arguments[0] is neutral]
        return self.make_node(operation, arguments, width)

    def expand(self, node: Node, width: int) -> Node:
        """Broadcast `node` to `width` columns."""
        if node.width == width:
            return node
        return self.concatenate([node] * width) if width <= MAX_SPLIT_WIDTH else self.make_node("copy", (node,), width)

    def split_columns(self, node: Node) -> list[Node]:
        """Return one node for each column of `node`."""
        return [self.slice(node, column, 1) for column in range(node.width)]

    def slice(self, node: Node, start: int, width: int) -> Node:
        """Return the `width` columns of `node` from `start`."""
        if width == node.width:
            return node
        if node.operation == "slice":
            return self.slice(node.arguments[0], node.detail + start, width)
        if node.operation == "shared":
            return self.make_shared(node.detail.narrow(0, start, width))
        if node.operation == "copy":
            return self.expand(node.arguments[0], width)
        if node.operation == "add" and width <= MAX_SPLIT_WIDTH:  # Products in it then compute only these columns.
            terms = (part if part.width == 1 else self.slice(part, start, width) for part in node.arguments)
            return self.apply("add", *terms)
        if node.operation != "concatenate":
            return self.make_node("slice", (node,), width, start)
        parts = []
        for part in node.arguments:
            first, last = max(start, 0), min(start + width, part.width)
            if first < last:
                parts.append(self.slice(part, first, last - first))
            start -= part.width
        return self.concatenate(parts)

    def concatenate(self, parts: Sequence[Node]) -> Node:
        """Join `parts` along the column axis, flattening nested concatenations."""
        flat = [inner for part in parts for inner in (part.arguments if part.operation == "concatenate" else [part])]
        return flat[0] if len(flat) == 1 else self.make_node("concatenate", flat, sum(part.width for part in flat))

    def sum_columns(self, node: Node) -> Node:
        """Return the sum of the columns of `node`, with width 1."""
        if node.width > MAX_SPLIT_WIDTH:
            return self.make_node("row_sum", (node,), 1)
        total, *rest = self.split_columns(node)
        for column in rest:
            total = self.apply("add", total, column)
        return total

    def make_product(self, node: Node, matrix: View, bias: Node | None = None) -> Node:
        """Return `node @ matrix + bias`."""
        return self.make_node("product", (node,) if bias is None else (node, bias), matrix.shape[1], matrix)
