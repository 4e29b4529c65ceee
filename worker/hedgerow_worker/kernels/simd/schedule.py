"""Fuse the nodes of a section into loops, and allocate memory for the values that cross loops."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from hedgerow_worker.kernels.graph import Node, PathSum, Section, View, list_ancestors

# An epilogue of up to this many operations is fused into a product, while its results are still in registers.
MAX_EPILOGUE_OPERATIONS = 4

RESIDENT = ("feed", "state", "cotangent")
UNIFORM = ("literal", "shared")
_CHEAP_OPERATIONS = {"add", "sub", "mul", "neg", "maximum", "minimum", "where", "lt", "le", "gt", "ge"}

Area = Literal["saved", "temporary", "feed", "state", "cotangent", "next_state", "earlier_cotangent", "output"]


@dataclass(frozen=True)
class BufferLocation:
    """The rows from `row` in an area of a tile's memory. `saved` rows are kept per date, for the backward pass."""

    area: Area
    row: int = 0
    name: str = ""

    def offset_by(self, rows: int) -> BufferLocation:
        """Return the location `rows` rows further on."""
        return BufferLocation(self.area, self.row + rows, self.name)


@dataclass(eq=False)
class Loop:
    """A fused loop: computes its `head` (a product or row sum) if it has one, `nodes` elementwise, then `stores`."""

    width: int
    head: Node | None = None
    nodes: list[Node] = field(default_factory=list)
    stores: list[tuple[Node, BufferLocation]] = field(default_factory=list)


@dataclass(frozen=True)
class LayerSum(PathSum):
    """The gradient term of a weight matrix, fused with the sum of `right` alone for its `bias`."""

    bias: View


Stage = Loop | PathSum


class Schedule:
    """The stages of a section's `forward` and `backward` passes. `rows` counts the rows allocated in each area.

    Nodes are scheduled in reverse order, each as late as its users allow, so most values stay in registers.
    """

    def __init__(self, section: Section, destinations: Mapping[str, list[BufferLocation]]) -> None:
        self.rows: dict[Area, int] = {"saved": 0, "temporary": 0}
        self._locations: dict[Node, BufferLocation] = {}
        self._columns: dict[Node, list[range]] = defaultdict(list)
        self._forward_nodes = set(list_ancestors(section.outputs.values()))
        cotangents = [(node, BufferLocation("earlier_cotangent", name=key)) for key, node in section.cotangents.items()]
        adjoint = [node for node in list_ancestors(section.get_backward_roots()) if node not in self._forward_nodes]
        self.backward = _Pass(self, "saved").build_stages(adjoint, cotangents, _fuse_biases(section.gradients))
        outputs = [(node, location) for name, node in section.outputs.items() for location in destinations[name]]
        self.forward = _Pass(self, "temporary").build_stages(list_ancestors(self._forward_nodes), outputs, [])

    def get_location(self, node: Node) -> BufferLocation | None:
        """Return the memory location of `node`, or None if it has none."""
        if node.operation in RESIDENT:
            return BufferLocation(node.operation, name=node.detail)  # type: ignore[arg-type]
        if node.operation == "slice":
            return (parent := self.get_location(node.arguments[0])) and parent.offset_by(node.detail)
        return self._locations.get(node)

    def get_used_columns(self, product: Node) -> range:
        """Return the range of columns of `product` that are read. Often only part of an input's gradient is needed."""
        used = self._columns[product]
        return range(min(part.start for part in used), max(part.stop for part in used))

    def reserve(self, node: Node, forward_area: Area) -> None:
        """Allocate rows for `node` unless it has a location: in `forward_area` if the forward pass computes it."""
        if self.get_location(node) is None:
            area = forward_area if node in self._forward_nodes else "temporary"
            self._locations[node] = BufferLocation(area, self.rows[area])
            self.rows[area] += node.width

    def record_use(self, node: Node, columns: range) -> None:
        """Record that `columns` of `node` are read."""
        self._columns[node].append(columns)


class _Pass:
    """Schedules one pass. `stages` is in reverse execution order; `build_stages` returns it in execution order."""

    def __init__(self, schedule: Schedule, forward_area: Area) -> None:
        self.schedule = schedule
        self.forward_area = forward_area
        self.stages: list[Stage] = []
        self.users: dict[Node, list[Loop]] = defaultdict(list)
        self.latest: dict[Node, int] = defaultdict(int)
        self.copies: dict[Node, list[BufferLocation]] = defaultdict(list)

    def build_stages(
        self, nodes: list[Node], outputs: list[tuple[Node, BufferLocation]], sums: list[PathSum]
    ) -> list[Stage]:
        for node, location in outputs:
            self._copy(node, location, 0)
        local_nodes = set(nodes)
        # Each sum directly follows the last of its factors, while they are still in cache.
        pending = sorted(sums, key=lambda term: max(node.index for node in _get_factors(term)))
        factors = [factor for term in sums for factor in _get_factors(term)]
        for node in list_ancestors([*nodes, *self.copies, *factors])[::-1]:
            while pending and node in _get_factors(pending[-1]):
                self._schedule_sum(pending.pop())
            self._schedule_node(node, is_local=node in local_nodes)
        for stage in self.stages:
            if isinstance(stage, Loop):
                stage.nodes.reverse()
        return self.stages[::-1]

    def _schedule_sum(self, term: PathSum) -> None:
        """Schedule `term` after the loop under construction, if any, so that its factors can fuse into that loop."""
        position = len(self.stages)
        if position and isinstance(current := self.stages[-1], Loop) and current.head is None:
            position -= 1
            self.latest.update({node: latest + 1 for node, latest in self.latest.items() if latest >= position})
        self.stages.insert(position, term)
        for factor in _get_factors(term):
            self._materialize(factor, position + 1)

    def _copy(self, node: Node, location: BufferLocation, latest: int) -> None:
        if node.operation == "concatenate":
            for part in node.arguments:
                self._copy(part, location, latest)
                location = location.offset_by(part.width)
        else:
            self.copies[node].append(location)
            self.latest[node] = max(self.latest[node], latest)

    def _materialize(self, node: Node, latest: int) -> None:
        """Require `node` to be stored by the stage at index `latest`, or by one that executes earlier."""
        columns = range(node.width)
        if node.operation == "slice":
            node, columns = node.arguments[0], range(node.detail, node.detail + node.width)
        self.schedule.reserve(node, self.forward_area)
        self.schedule.record_use(node, columns)
        self.latest[node] = max(self.latest[node], latest)

    def _use(self, node: Node, loop: Loop) -> None:
        position = self.stages.index(loop)
        if node.operation in UNIFORM:
            return
        if node.width != loop.width or node.operation in ("slice", "concatenate", "row_sum"):
            self._materialize(node, position + 1)
        else:
            self.users[node].append(loop)
            self.latest[node] = max(self.latest[node], position)

    def _schedule_node(self, node: Node, is_local: bool) -> None:
        schedule, users, copies = self.schedule, self.users[node], self.copies[node]
        reserved = schedule.get_location(node) if is_local and node.operation not in (*RESIDENT, "slice") else None
        if not is_local or node.operation in (*RESIDENT, *UNIFORM, "slice"):
            if users:
                self._materialize(node, 0)
            if stores := copies + [reserved] * (reserved is not None):
                loop = self._get_loop(node.width, self.latest[node])
                loop.stores += [(node, location) for location in stores if location]
                self._use(node, loop)
                if node.operation not in UNIFORM:
                    self._materialize(node, 0)
        elif node.operation == "concatenate":
            if reserved:
                self._copy(node, reserved, self.latest[node])
        elif users or copies or reserved:
            self._compute(node, users, copies)

    def _compute(self, node: Node, users: list[Loop], copies: list[BufferLocation]) -> None:
        latest = self.latest[node]
        loop = next((user for user in users if self.stages.index(user) == latest), None)
        if node.operation in ("product", "row_sum"):
            if loop is None or not _fits_epilogue(loop):
                self.stages.append(loop := Loop(node.width))
            loop.head = node
            self._materialize(node.arguments[0], self.stages.index(loop) + 1)
        else:
            loop = loop or self._get_loop(node.width, latest)
            loop.nodes.append(node)
            for argument in node.arguments:
                self._use(argument, loop)
        if users or copies:
            self.schedule.record_use(node, range(node.width))
        if any(user is not loop for user in users):
            self.schedule.reserve(node, self.forward_area)
        loop.stores += [(node, location) for location in (*copies, self.schedule.get_location(node)) if location]

    def _get_loop(self, width: int, latest: int) -> Loop:
        for stage in self.stages[latest:]:
            if isinstance(stage, Loop) and stage.width == width and stage.head is None:
                return stage
        self.stages.append(loop := Loop(width))
        return loop


def _fuse_biases(sums: list[PathSum]) -> list[PathSum]:
    merged = list(sums)
    for bias_term in (term for term in sums if term.left is None):
        for position, term in enumerate(merged):
            if type(term) is PathSum and term.left and term.right is bias_term.right and term.target.strides[1] == 1:
                merged[position] = LayerSum(term.left, term.right, term.target, bias_term.target)
                merged.remove(bias_term)
                break
    return merged


def _get_factors(term: PathSum) -> Iterator[Node]:
    return (node for node in (term.left, term.right) if node is not None)


def _fits_epilogue(loop: Loop) -> bool:
    is_cheap = all(node.operation in _CHEAP_OPERATIONS for node in loop.nodes)
    return loop.head is None and is_cheap and len(loop.nodes) <= MAX_EPILOGUE_OPERATIONS
