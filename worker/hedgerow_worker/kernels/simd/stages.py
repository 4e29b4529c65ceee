"""Emit the stages of one date for one tile: elementwise loops, matrix products and sums over paths."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from llvmlite import ir

from hedgerow_worker.kernels.graph import Node, PathSum, View
from hedgerow_worker.kernels.simd import pointwise
from hedgerow_worker.kernels.simd.builder import I32, I64, Builder, Geometry, Index, Value
from hedgerow_worker.kernels.simd.schedule import BufferLocation, LayerSum, Loop, Schedule, Stage

# A longer loop has enough independent work already, and widening it would only slow compilation.
_MAX_NODES_TO_WIDEN = 120
# Measured break-even sizes: weights in a matrix for prefetching, terms in a sum for packing, rows for transposing.
# Packed weights are on the stack, hence the upper limit on terms.
_MIN_PREFETCH_WEIGHTS, _PACKED_TERM_COUNTS, _MIN_TRANSPOSE_ROWS = 2000, range(100, 2049), 16
_PREFETCH_DISTANCE = 18


@dataclass(frozen=True)
class Rows:
    """Rows of one scalar per path of a tile, from the address `first`, `stride` scalars apart."""

    first: Value
    stride: Index


@dataclass(frozen=True)
class Memory:
    """The addresses of one date's operands. `paths` points to the tile's int64 path indices, for noise."""

    rows: Callable[[BufferLocation], Rows]
    shared: Mapping[str, Value]
    keys: Mapping[str, Value]
    paths: Value
    gradient: Value | None = None


class StageEmitter:
    """Emits the stages of `schedule` into `code`, for operands in `memory`."""

    def __init__(self, code: Builder, schedule: Schedule, memory: Memory) -> None:
        self.code, self.schedule, self.memory = code, schedule, memory

    @property
    def geometry(self) -> Geometry:
        """The builder's current geometry, which changes within a widened loop."""
        return self.code.geometry

    def emit(self, stages: list[Stage]) -> None:
        """Emit `stages` in order."""
        for stage in stages:
            if isinstance(stage, PathSum):
                self._emit_path_sum(stage)
            elif stage.head is None:
                self._emit_elementwise(stage)
            elif stage.head.operation == "product":
                self._emit_product(stage, stage.head)
            else:
                self._emit_row_sum(stage, stage.head)

    def _emit_elementwise(self, loop: Loop) -> None:
        has_long_chains = any(node.operation in pointwise.POLYNOMIALS for node in loop.nodes)
        code, factor = self.code, 4 if has_long_chains and len(loop.nodes) <= _MAX_NODES_TO_WIDEN else 1
        with code.widen_vectors(factor), code.loop(loop.width) as row, code.loop(self.geometry.chunks) as chunk:
            self._emit_body(loop, {}, row, chunk)

    def _locate(self, location: BufferLocation, row: Index, chunk: Index) -> Value:
        rows = self.memory.rows(location)
        return rows.first + (rows.stride * (row + location.row) + chunk * self.geometry.lanes)

    def _load_shared(self, view: View, *indices: Index) -> Value:
        offset = sum((index * stride for index, stride in zip(indices, view.strides, strict=True)), view.offset)
        return self.code.broadcast(self.memory.shared[view.space] + offset)

    def _read(self, node: Node, row: Index, chunk: Index) -> Value:
        if node.operation == "literal":
            return self.code.fill_vector(node.detail)
        if node.operation == "shared":
            return self._load_shared(node.detail, row)
        location = self.schedule.get_location(node)
        assert location is not None, node.describe()
        return self.code.load(self._locate(location, row if node.width > 1 else 0, chunk))

    def _emit_body(self, loop: Loop, values: dict[Node, Value], row: Index, chunk: Index) -> None:
        """Compute and store one vector of each node of the loop."""

        def get_value(node: Node) -> Value:
            return values[node] if node in values else self._read(node, row, chunk)

        for node in loop.nodes:
            if node.operation == "noise":
                values[node] = self._emit_noise(node, row, chunk)
            elif node.operation == "take":
                values[node] = self._take(node.detail, get_value(node.arguments[0]))
            else:
                values[node] = pointwise.OPERATIONS[node.operation](*map(get_value, node.arguments))
        for result, location in [(get_value(node), location) for node, location in loop.stores]:
            self.code.store(result, self._locate(location, row, chunk))

    def _emit_noise(self, node: Node, row: Index, chunk: Index) -> Value:
        code, lanes = self.code, self.geometry.lanes
        paths = code.load(code.index_pointer(self.memory.paths, chunk * lanes, I64), ir.VectorType(I64, lanes))
        position = paths * node.width + code.splat(code.to_integer(row))
        return pointwise.draw_uniform(code.splat(self.memory.keys[node.detail]), position)

    def _take(self, table: View, positions: Value) -> Value:
        """Gather entries of `table`. An index that is out of range or NaN reads the first entry."""
        code, lanes = self.code, self.geometry.lanes
        clamped = (positions.compare(">=", 0) & positions.compare("<", table.shape[0])).select(positions, 0)
        indices, result = code.emit("fptosi", clamped, ir.VectorType(I32, lanes)), code.fill_vector(0)
        for lane in range(lanes):
            index = code.emit("zext", code.emit("extract_element", indices, I32(lane)), I64)
            entry = code.load(self.memory.shared[table.space] + (index * table.strides[0] + table.offset), code.scalar)
            result = code.emit("insert_element", result, entry, I32(lane))
        return result

    def _emit_row_sum(self, loop: Loop, node: Node) -> None:
        code, chunks = self.code, range(self.geometry.chunks)
        totals = [code.make_variable(code.fill_vector(0)) for _ in chunks]
        with code.loop(node.arguments[0].width) as row:
            for chunk, total in enumerate(totals):
                code.store(code.load(total) + self._read(node.arguments[0], row, chunk), total)
        for chunk, total in enumerate(totals):
            self._emit_body(loop, {node: code.load(total)}, 0, chunk)

    def _loop_blocks(self, span: range, size: int, even: bool) -> Iterator[tuple[Index, int]]:
        """Loop over `span` in blocks of at most `size`: nearly equal ones, or full ones and a remainder."""
        count = -(-len(span) // size)
        low, larger_count = divmod(len(span), count)
        full, remainder = divmod(len(span), size)
        shapes = [(low + 1, larger_count), (low, count - larger_count)] if even else [(size, full), (remainder, 1)]
        start = span.start
        for height, repeats in shapes:
            if height and repeats:
                with self.code.loop(repeats) as block:
                    yield block * height + start, height
                start += height * repeats

    def _emit_product(self, loop: Loop, node: Node) -> None:
        """Emit a product in register blocks of a few output rows by a few vectors, with one broadcast per weight."""
        code, geometry, (inputs, *bias) = self.code, self.geometry, node.arguments
        accumulators = geometry.registers * 3 // 4
        for first, height in self._loop_blocks(self.schedule.get_used_columns(node), 6, even=True):
            rows = [first + offset for offset in range(height)]
            block_chunks = min(geometry.chunks, 1 << (accumulators // height).bit_length() - 1)
            weights, (by_term, by_row) = self._load_panel(node.detail, first, height)
            with code.loop(geometry.chunks // block_chunks) as part:
                chunks = [part * block_chunks + offset for offset in range(block_chunks)]
                starts = [self._read(bias[0], row, 0) if bias else code.fill_vector(0) for row in rows]
                totals = [[code.make_variable(start) for _ in chunks] for start in starts]
                for first_term, terms in self._loop_blocks(range(inputs.width), 4, even=False):
                    self._prefetch_weights(node.detail, first_term, terms, rows[-1] + 1, part)
                    for term in [first_term + offset for offset in range(terms)]:
                        factors = [self._read(inputs, term, chunk) for chunk in chunks]
                        for offset, row_totals in enumerate(totals):
                            weight = code.broadcast(weights + (term * by_term + offset * by_row))
                            for factor, total in zip(factors, row_totals, strict=True):
                                code.store(code.load(total) + weight * factor, total)
                for row, row_totals in zip(rows, totals, strict=True):
                    for chunk, total in zip(chunks, row_totals, strict=True):
                        self._emit_body(loop, {node: code.load(total)}, row, chunk)

    def _load_panel(self, matrix: View, first: Index, columns: int) -> tuple[Value, tuple[int, ...]]:
        """Return the address and strides of a column panel of `matrix`, packed if its rows would evict each other."""
        code, base = self.code, self.memory.shared[matrix.space] + (first * matrix.strides[1] + matrix.offset)
        if matrix.strides[1] != 1 or matrix.shape[0] not in _PACKED_TERM_COUNTS:
            return base, matrix.strides
        packed = code.make_buffer(matrix.shape[0] * columns)
        with code.loop(matrix.shape[0]) as term:
            line = code.load(base + term * matrix.strides[0], ir.VectorType(code.scalar, columns))
            code.store(line, packed + term * columns)
        return packed, (columns, 1)

    def _prefetch_weights(self, matrix: View, first_term: Index, terms: int, next_column: Index, part: Index) -> None:
        """Prefetch the weights of later blocks, whose access pattern the hardware prefetcher does not predict."""
        if math.prod(matrix.shape) < _MIN_PREFETCH_WEIGHTS:
            return
        by_term, by_column = matrix.strides
        base = self.memory.shared[matrix.space] + (first_term * by_term + next_column * by_column + matrix.offset)
        ahead = [term * by_term + _PREFETCH_DISTANCE for term in range(terms)]
        for offset in ahead if by_column == 1 else [(part * 2 + column) * by_column for column in range(2)]:
            self.code.prefetch(base + offset)

    def _emit_path_sum(self, term: PathSum) -> None:
        left, right, target = term.left, term.right, term.target
        if left is not None and target.strides[1] != 1:
            left, right, target = right, left, target.transpose()
        bias, panel, done = term.bias if isinstance(term, LayerSum) else None, 2 * self.geometry.lanes, 0
        if left is not None and (bias or left.width >= _MIN_TRANSPOSE_ROWS) and right.width >= panel:
            self._emit_outer_products(left, right, target, bias, done := right.width - right.width % panel)
        if done < right.width:
            self._emit_lane_sums(left, right, target, done)
            if bias:
                self._emit_lane_sums(None, right, bias, done)

    def _emit_lane_sums(self, left: Node | None, right: Node, target: View, done: int) -> None:
        """Emit dot products of row pairs along the lanes, in register blocks. Adjacent totals are reduced together."""
        code, geometry = self.code, self.geometry
        assert self.memory.gradient is not None
        max_columns = min(right.width - done, 4 if left else 8)
        max_rows = (geometry.registers - 1) // (max_columns + 1)
        for first_row, height in self._loop_blocks(range(left.width if left else 1), max_rows, even=True):
            for first_column, columns in self._loop_blocks(range(done, right.width), max_columns, even=False):
                totals = [[code.make_variable(code.fill_vector(0)) for _ in range(columns)] for _ in range(height)]
                with code.loop(geometry.chunks // 2) as pair:
                    for chunk in (pair * 2, pair * 2 + 1):
                        lefts = [self._read(left, first_row + i, chunk) if left else 1 for i in range(height)]
                        for j in range(columns):
                            factor = self._read(right, first_column + j, chunk)
                            for i in range(height):
                                code.store(code.load(totals[i][j]) + factor * lefts[i], totals[i][j])
                base = self.memory.gradient + (first_row * target.strides[0] + first_column + target.offset)
                entries = [(i * target.strides[0] + j, totals[i][j]) for i in range(height) for j in range(columns)]
                for start in range(0, len(entries), geometry.group):
                    self._accumulate(base, entries[start : start + geometry.group])

    def _emit_outer_products(self, left: Node, right: Node, target: View, bias: View | None, columns: int) -> None:
        """Emit outer products with a transposed panel of `right`, whose columns lie along the lanes: no horizontal
        sums.
        """
        code, geometry, gradient = self.code, self.geometry, self.memory.gradient
        lanes, group, (lefts, rights) = geometry.lanes, geometry.group, map(self.schedule.get_location, (left, right))
        assert gradient
        assert lefts
        assert rights
        panel = code.make_buffer(2 * lanes * geometry.tile)
        for first_column, _ in self._loop_blocks(range(columns), 2 * lanes, even=False):
            with code.loop(2) as half:
                column, total = first_column + half * lanes, code.make_variable(code.fill_vector(0))
                with code.loop(geometry.tile // group) as block:
                    starts = [self._locate(rights, column + lane, 0) + block * group for lane in range(lanes)]
                    transposed = code.load_transposed(starts)
                    for offset, vector in enumerate(transposed):
                        code.store(vector, panel + ((block * group + offset) * 2 + half) * lanes)
                    code.store(sum(transposed[1:], transposed[0]) + code.load(total), total)
                if bias:
                    line = gradient + (column + bias.offset)
                    code.store(code.load(line) + code.load(total), line)
            for first_row, height in self._loop_blocks(range(left.width), geometry.registers * 3 // 8, even=True):
                stride = target.strides[0]
                lines = [gradient + ((first_row + i) * stride + first_column + target.offset) for i in range(height)]
                for line in lines:
                    code.prefetch(line + (2 * lanes - 1))
                totals = [[code.make_variable(code.fill_vector(0)) for _ in range(2)] for _ in lines]
                with code.loop(geometry.tile // 4) as block:
                    for path in [block * 4 + offset for offset in range(4)]:
                        factors = [code.load(panel + (path * 2 + half) * lanes) for half in range(2)]
                        for i, pair in enumerate(totals):
                            scale = code.broadcast(self._locate(lefts, first_row + i, 0) + path)
                            for factor, total in zip(factors, pair, strict=True):
                                code.store(code.load(total) + scale * factor, total)
                for line, pair in zip(lines, totals, strict=True):
                    for half, total in enumerate(pair):
                        code.store(code.load(line + half * lanes) + code.load(total), line + half * lanes)

    def _accumulate(self, base: Value, entries: list[tuple[int, Value]]) -> None:
        code, offsets = self.code, [offset for offset, _ in entries]
        sums = code.sum_lanes([code.load(total) for _, total in entries])
        if offsets == list(range(offsets[0], offsets[0] + self.geometry.group)):
            code.store(code.load(base + offsets[0], sums.raw.type) + sums, base + offsets[0])
            return
        for lane, offset in enumerate(offsets):
            total = code.emit("extract_element", sums, I32(lane))
            code.store(code.load(base + offset, code.scalar) + total, base + offset)
