"""Emit a section's nodes as Triton statements, for one date and one block of paths.

A value up to `MAX_COLUMNS` wide is a list of columns, each a scalar or [BLOCK, 1]. A wider one is a tile, [1 or BLOCK,
padded width]. A tile's padding is undefined and may be NaN, so it is zeroed before any sum over columns.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from hedgerow_worker.kernels import noise
from hedgerow_worker.kernels.graph import COMPARISONS, Node, PathSum, View, list_ancestors
from hedgerow_worker.kernels.recurrence import Recurrence

MAX_COLUMNS = 8
_MIN_DOT_TERMS = 16  # The minimum inner dimension of `tl.dot`.

# Triton's own exp, square root and float32 division are approximations; libdevice's are not.
_LIBDEVICE_FUNCTIONS = "exp expm1 log log1p tanh erf sin cos floor ceil trunc".split()
OPERATIONS = {
    "copy": "{0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "libdevice.div_rn({0}, {1})",
    "neg": "-{0}",
    "abs": "tl.abs({0})",
    "sqrt": "libdevice.sqrt_rn({0})",
    "round": "libdevice.rint({0})",
    "sigmoid": "libdevice.rcp_rn(1 + libdevice.exp(-{0}))",
    "sign": "({0} > 0).to(REAL) - ({0} < 0).to(REAL)",
    "maximum": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "where": "tl.where({0} != 0, {1}, {2})",
    "and": "(({0} != 0) & ({1} != 0)).to(REAL)",
    "or": "(({0} != 0) | ({1} != 0)).to(REAL)",
    **{name: f"libdevice.{name}({{0}})" for name in _LIBDEVICE_FUNCTIONS},
    **{name: f"({{0}} {symbol} {{1}}).to(REAL)" for name, symbol in COMPARISONS.items()},
}


@dataclass(frozen=True)
class Segment:
    """A Triton variable that holds one column, or a tile of `width` columns."""

    name: str
    width: int = 1


def pad_width(width: int) -> int:
    """Round `width` up to a power of two, as Triton's shapes require."""
    return 1 << (width - 1).bit_length()


def split_width(width: int) -> list[tuple[int, int]]:
    """Return the first column and the width of each segment of a value of `width` columns."""
    return [(0, width)] if width > MAX_COLUMNS else [(column, 1) for column in range(width)]


def index_columns(width: int) -> str:
    """Return the expression for a tile's column indices, [1, padded width]."""
    return f"tl.arange(0, {pad_width(width)})[None, :]"


def index_rows(height: int) -> str:
    """Return the expression for a tile's row indices, [padded height, 1]."""
    return f"tl.arange(0, {pad_width(height)})[:, None]"


def index_matrix(rows: int, columns: int) -> str:
    """Return the expression for the element offsets of a padded row-major matrix."""
    return f"({index_rows(rows)} * {pad_width(columns)} + {index_columns(columns)})"


class Packing:
    """The layout of the weights that tiles read: padded, aligned and row-major, for vector loads.

    `indices` gathers the packed array from one date's weights. Padding repeats a matrix's last row and column, so it is
    finite if the matrix is.
    """

    def __init__(self) -> None:
        self.indices = torch.empty(0, dtype=torch.int64)
        self._offsets: dict[View, int] = {}

    def get_offset(self, matrix: View, height: int) -> int:
        """Return the offset of `matrix`, padded to `height` rows, in the packed array. It is appended on first use."""
        if matrix not in self._offsets:
            rows = torch.arange(height).clamp_max(matrix.shape[0] - 1)
            columns = torch.arange(pad_width(matrix.shape[1])).clamp_max(matrix.shape[1] - 1)
            indices = matrix.offset + rows[:, None] * matrix.strides[0] + columns * matrix.strides[1]
            self._offsets[matrix], self.indices = len(self.indices), torch.cat([self.indices, indices.flatten()])
        return self._offsets[matrix]


Bindings = Mapping[tuple[str, str], list[Segment]]


class Scope:
    """A basic block of Triton statements, which read `date`, `row`, `path` and the kernel's arguments.

    `bindings` holds the segments of the state and of the cotangents, by kind and name.
    """

    def __init__(
        self, recurrence: Recurrence, dtype: torch.dtype, counter: Iterator[int], packing: Packing, bindings: Bindings
    ) -> None:
        self.recurrence, self.dtype, self.bindings = recurrence, dtype, dict(bindings)
        self._counter, self._packing = counter, packing
        # Loads come first, so that their latencies overlap.
        self._loads: list[str] = []
        self._statements: list[str] = []
        self._names: dict[str, str] = {}
        self._values: dict[Node, list[Segment]] = {}

    @property
    def lines(self) -> list[str]:
        """The statements, loads first."""
        return self._loads + self._statements

    def emit(self, statement: str) -> None:
        """Append `statement`."""
        self._statements.append(statement)

    def bind(self, expression: str, early: bool = False) -> str:
        """Return the variable that holds `expression`, assigning it on first use: among the loads if `early`."""
        if expression not in self._names:
            name = self._names[expression] = f"v{next(self._counter)}"
            (self._loads if early else self._statements).append(f"{name} = {expression}")
        return self._names[expression]

    def load(self, address: str, masks: Sequence[str] = ()) -> str:
        """Return a variable loaded from `address`, which is zero where any of `masks` is false."""
        masked = f", {' & '.join(masks)}, 0" if masks else ""
        return self.bind(f"tl.load({address}{masked})", early=True)

    def read(self, base: str, width: int, stride: int | str = 1) -> list[Segment]:
        """Load `width` columns, `stride` elements apart. `base` is each path's address of the first column."""
        parts = split_width(width)
        return [Segment(self.load(*_address_columns(base, first, count, stride)), count) for first, count in parts]

    def write(self, base: str, stride: int | str, segments: Sequence[Segment]) -> None:
        """Store `segments` for the live paths. `base` is each path's address of the first column."""
        for first, segment in _with_offsets(segments):
            address, masks = _address_columns(base, first, segment.width, stride)
            self.emit(f"tl.store({address}, {self.broadcast(segment)}, {' & '.join(['live', *masks])})")

    def compute(self, roots: Iterable[Node]) -> None:
        """Emit `roots` in traced order. Of a product or an input that is only sliced, only the slices are computed."""
        nodes = list_ancestors(roots := list(roots))
        unsliced = {*roots, *(argument for node in nodes if node.operation != "slice" for argument in node.arguments)}
        for node in nodes:
            if node.operation in ("feed", "noise", "product"):
                if node in unsliced:
                    self._values[node] = self._emit_columns(node, 0, node.width)
            else:
                self._values[node] = self._evaluate(node)

    def get_segments(self, node: Node) -> list[Segment]:
        """Return the segments of a computed `node`, split as by `split_width`."""
        segments = self._values[node]
        return [self._join(segments)] if node.width > MAX_COLUMNS else segments

    def broadcast(self, segment: Segment) -> str:
        """Return the expression for `segment` with one row per path, even if all rows are equal."""
        return f"tl.broadcast_to({segment.name}, (BLOCK, {pad_width(segment.width)}))"

    def add_path_sum(self, term: PathSum, total: str) -> str:
        """Return the expression for `total` plus `term`, as a padded matrix."""
        right = self._zero_pad(self._values[term.right])
        if term.left is None:
            return f"{total} + tl.sum({right}, 0, keep_dims=True)"
        return _format_dot(f"tl.trans({self._zero_pad(self._values[term.left])})", right, total)

    def _evaluate(self, node: Node) -> list[Segment]:
        operation = node.operation
        if operation in ("state", "cotangent"):
            return self.bindings[operation, node.detail]
        if operation == "literal":
            return [self._emit_literal(node.detail)]
        if operation == "shared":
            return self._load_vector(node.detail)
        if operation == "concatenate":
            return [segment for part in node.arguments for segment in self._values[part]]
        if operation == "slice":
            return self._slice(node.arguments[0], node.detail, node.width)
        if operation == "row_sum":
            return [Segment(self._sum_terms(self._sum_columns(segment) for segment in self._values[node.arguments[0]]))]
        arguments = [self.get_segments(argument) for argument in node.arguments]
        return [
            Segment(self._emit_pointwise(node, [segments[index % len(segments)].name for segments in arguments]), width)
            for index, (_, width) in enumerate(split_width(node.width))
        ]

    def _emit_pointwise(self, node: Node, arguments: list[str]) -> str:
        if node.operation != "take":
            return self.bind(OPERATIONS[node.operation].format(*arguments))
        table, [position] = node.detail, arguments
        # An index that is out of range or NaN reads the first entry.
        index = f"tl.where(({position} >= 0) & ({position} < {table.shape[0]}), {position}, 0).to(tl.int32)"
        return self.bind(f"tl.load({self._address_view(table)} + {index} * {table.strides[0]})")

    def _emit_literal(self, value: float) -> Segment:
        return Segment(self.bind(f"tl.full((), float('{value!r}'), REAL)", early=True))

    def _address_view(self, view: View) -> str:
        recurrence = self.recurrence
        step = sum(recurrence.constants.values())
        if view.space == "weights":
            step = recurrence.weight_count * recurrence.per_date_weights
        return f"{view.space} + {f'date * {step} + ' if step else ''}{view.offset}"

    def _load_vector(self, view: View) -> list[Segment]:
        [width], [stride] = view.shape, view.strides
        if width > MAX_COLUMNS and view.space == "weights":
            return [Segment(self._load_matrix(View(view.space, view.offset, (1, width), (0, stride))), width)]
        return self.read(self._address_view(view), width, stride)

    def _load_matrix(self, view: View, height: int = 1) -> str:
        date_offset = "date * PACKED + " if self.recurrence.per_date_weights else ""
        offset = self._packing.get_offset(view, height)
        return self.load(f"packed + ({date_offset}{offset}) + {index_matrix(height, view.shape[1])}")

    def _emit_columns(self, node: Node, start: int, width: int) -> list[Segment]:
        if node.operation == "product":
            return self._emit_product(node, start, width)
        if node.operation == "noise":
            return [Segment(self._emit_noise(node, start + first, count), count) for first, count in split_width(width)]
        feed = self.recurrence.feeds[node.detail]
        source = list(self.recurrence.sources).index(feed.source)
        # One base address per source, with constant offsets: a separate address would take two registers per column.
        base = f"source{source} + row * stride{source}" + ("" if feed.lead is None else f" + date * {feed.width}")
        return self.read(f"{self.bind(base, early=True)} + {(feed.lead or 0) * feed.width + start}", width)

    def _slice(self, node: Node, start: int, width: int) -> list[Segment]:
        if node not in self._values:
            return self._emit_columns(node, start, width)
        segments = self.get_segments(node)
        if node.width <= MAX_COLUMNS:
            return segments[start : start + width]
        if width > MAX_COLUMNS:
            return [self._shift(segments[0], start, width)]
        masked = (f"tl.where({index_columns(node.width)} == {start + j}, {segments[0].name}, 0)" for j in range(width))
        return [Segment(self.bind(f"tl.sum({column}, 1, keep_dims=True)")) for column in masked]

    def _shift(self, tile: Segment, start: int, width: int) -> Segment:
        """Return a tile whose column j is column `start` + j of `tile`, where that column exists."""
        if start == 0 and pad_width(width) == pad_width(tile.width):
            return Segment(tile.name, width)
        index = Segment(f"({index_columns(width)} + {start}) & {pad_width(tile.width) - 1}", width)
        return Segment(self.bind(f"tl.gather({self.broadcast(tile)}, {self.broadcast(index)}, 1)"), width)

    def _join(self, segments: Sequence[Segment], width: int = 0) -> Segment:
        """Concatenate `segments` into one tile, filled with zeros up to `width` if that is greater."""
        if width > (filled := sum(segment.width for segment in segments)):
            segments = [*segments, self._emit_literal(0.0)]
        width, name = max(width, filled), ""
        for first, segment in _with_offsets(segments):
            shifted = segment if segment.width == 1 else self._shift(segment, -first, width)
            merged = f"tl.where({index_columns(width)} >= {first}, {shifted.name}, {name})"
            name = self.bind(merged) if first else shifted.name
        return Segment(name, width)

    def _zero_pad(self, segments: Sequence[Segment], min_width: int = 1) -> str:
        """Return one tile with a row per path, at least `min_width` columns, and zero padding."""
        width = pad_width(sum(segment.width for segment in segments))
        return self.broadcast(self._join(segments, max(min_width, width)))

    def _sum_columns(self, segment: Segment, factor: Segment | None = None) -> str:
        times = f" * {factor.name}" if factor else ""
        if segment.width == 1:
            return segment.name + times
        return f"tl.sum({self._zero_pad([segment])}{times}, 1, keep_dims=True)"

    def _sum_terms(self, terms: Iterable[str]) -> str:
        return functools.reduce(lambda total, term: self.bind(f"{total} + {term}"), map(self.bind, terms))

    def _emit_product(self, node: Node, start: int, width: int) -> list[Segment]:
        inputs, *bias = node.arguments
        results = []
        for first, count in split_width(width):
            matrix, total = node.detail.narrow(1, start + first, count), self._emit_literal(0.0).name
            for view in (part.detail for part in bias):
                total = self._load_vector(view.narrow(0, start + first, count) if view.shape[0] > 1 else view)[0].name
            # Narrow inputs are padded too, since `tl.dot` also fixes the layout of the tile across threads.
            if count > 1 and inputs.width > 2:
                height = max(_MIN_DOT_TERMS, pad_width(inputs.width))
                terms, weights = self._zero_pad(self._values[inputs], height), self._load_matrix(matrix, height)
                total = self.bind(_format_dot(terms, weights, self.broadcast(Segment(total, count))))
            else:
                for row, segment in _with_offsets(self._values[inputs]):
                    block = matrix.narrow(0, row, segment.width)
                    vector = replace(block, shape=(max(block.shape),), strides=(block.strides[count > 1],))
                    [line] = self._load_vector(vector)
                    total = self.bind(f"{total} + {self._sum_columns(segment, line)}")
            results.append(Segment(total, count))
        return results

    def _emit_noise(self, node: Node, first: int, width: int) -> str:
        """Emit the draws of `noise.draw_uniforms`."""
        slots = list(self.recurrence.noise)
        key = self.load(f"keys + date * {len(slots)} + {slots.index(node.detail)}")
        position = f"path * {node.width} + {first + 1}" + (f" + {index_columns(width)}" if width > 1 else "")
        bits = self.bind(f"(({key} ^ salt) + ({position}) * {noise.to_i64(noise.GAMMA)}).to(tl.uint64, bitcast=True)")
        for count, multiplier in zip(noise.SHIFTS, noise.MULTIPLIERS, strict=False):
            bits = self.bind(f"({bits} ^ ({bits} >> {count})) * {multiplier}")
        bit_count, shift = noise.MANTISSA_BITS[self.dtype], noise.SHIFTS[2]
        return self.bind(f"(({bits} ^ ({bits} >> {shift})) >> {64 - bit_count}).to(REAL) * {2.0**-bit_count!r}")


def _with_offsets(segments: Sequence[Segment]) -> Iterator[tuple[int, Segment]]:
    return zip(itertools.accumulate((segment.width for segment in segments), initial=0), segments, strict=False)


def _address_columns(base: str, first: int, width: int, stride: int | str) -> tuple[str, list[str]]:
    if width == 1:
        return f"{base} + {first} * {stride}", []
    masks = [f"({index_columns(width)} < {width})"] if width < pad_width(width) else []
    return f"{base} + ({index_columns(width)} + {first}) * {stride}", masks


def _format_dot(left: str, right: str, total: str) -> str:
    return f"tl.dot({left}, {right}, {total}, input_precision='ieee', out_dtype=REAL)"
