"""Emit a recurrence's two entry points, which run a tile of paths through all dates.

    forward(table, rows, count, scratch, output, stride, keep)
        Runs the `count` paths listed in `rows`. Output row r of the i-th goes to output[r * stride + i], results
        first and then each date's records; whole tiles are written. With `keep`, only the first tile runs,
        and scratch retains it.
    backward(table, seeds, scratch, gradient)
        Adds the retained tile's gradient, each path's loss weighted by its seed, to `gradient`.

`table` is an int64 array: the fields of `Slot`, then the address, row stride and row length of each source.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import IntEnum

from llvmlite import ir

from hedgerow_worker.kernels.recurrence import Feed, Recurrence, make_spans
from hedgerow_worker.kernels.simd.builder import I32, I64, POINTER, Builder, Geometry, Index, Value
from hedgerow_worker.kernels.simd.schedule import BufferLocation, Schedule
from hedgerow_worker.kernels.simd.stages import Memory, Rows, StageEmitter
from hedgerow_worker.kernels.tracing import Trace

_PATH_INDEX_ROWS = 2  # One int64 for each path of a tile.
_FLUSH_TO_ZERO = 1 << 15
# Larger weights miss the cache and are reloaded for each tile, so the tile is doubled to halve that traffic.
_MAX_CACHED_BYTES_PER_DATE, _MAX_CACHED_BYTES_SHARED = 128 << 10, 256 << 10


class Slot(IntEnum):
    """Indices in the argument table."""

    DATES = 0
    FIRST_PATH = 1
    SALT = 2
    WEIGHTS = 3
    CONSTANTS = 4
    KEYS = 5
    SOURCES = 6


class Program:
    """The schedules and the scratch layout of a recurrence, from which `build_module` emits LLVM IR.

    Scratch memory is rows of one scalar per path: temporaries, two sets of cotangents, sources, then frames. A frame
    holds one date's state and the values saved for its backward pass.
    """

    def __init__(self, recurrence: Recurrence, trace: Trace, geometry: Geometry) -> None:
        max_bytes = _MAX_CACHED_BYTES_PER_DATE if recurrence.per_date_weights else _MAX_CACHED_BYTES_SHARED
        if recurrence.weight_count * geometry.item_bytes > max_bytes:
            geometry = replace(geometry, tile_bytes=2 * geometry.tile_bytes)
        self.recurrence, self.geometry = recurrence, geometry
        carried = {name: [BufferLocation("next_state", name=name)] for name in recurrence.state}
        recorded = {name: [*carried.get(name, []), BufferLocation("output", name=name)] for name in recurrence.records}
        self.begin = Schedule(trace.begin, {name: [BufferLocation("state", name=name)] for name in recurrence.state})
        self.step = Schedule(trace.step, carried | recorded)
        results = {name: [BufferLocation("output", name=name)] for name in recurrence.results}
        self.finish = Schedule(trace.finish, results)

        schedules = (self.begin, self.step, self.finish)
        self.state_rows = sum(recurrence.state.values())
        self.frame_rows = self.state_rows + max(schedule.rows["saved"] for schedule in schedules)
        self.cotangent_row = _PATH_INDEX_ROWS + max(schedule.rows["temporary"] for schedule in schedules)

    def locate_sources(self, dates: Index) -> tuple[dict[str, Index], Index]:
        """Return the first scratch row of each source, and the row after the last source."""
        first_rows: dict[str, Index] = {}
        row: Index = self.cotangent_row + 2 * self.state_rows
        for name, feed in self.recurrence.sources.items():
            first_rows[name] = row
            row = row + (1 if feed.lead is None else dates + 1) * feed.width
        return first_rows, row

    def get_scratch_size(self, dates: int, keep: bool) -> int:
        """Return the number of scalars in scratch memory: with a frame per date if `keep`, else with two frames."""
        frames_row = self.locate_sources(dates)[1]
        assert isinstance(frames_row, int)
        return (frames_row + (dates + 1 if keep else 2) * self.frame_rows) * self.geometry.tile

    def build_module(self, triple: str) -> ir.Module:
        """Return the LLVM module with both entry points, for the target `triple`."""
        module = ir.Module()
        module.triple = triple
        _emit_prefetch(module, self.geometry)
        _emit_gather(module, self.geometry)
        with Builder(module, self.geometry, "forward", [POINTER, POINTER, I64, POINTER, POINTER, I64, I64]) as code:
            self._emit_forward(code)
        with Builder(module, self.geometry, "backward", [POINTER] * 4) as code:
            if self.recurrence.differentiable:
                self._emit_backward(code)
        return module

    def _emit_forward(self, code: Builder) -> None:
        table, rows, count, scratch, output, stride, keep = code.arguments
        run = _CallContext(self, code, table, scratch, frame_mask=keep.compare("!=", 0).select(code.to_integer(-1), 1))
        tile, recurrence = self.geometry.tile, self.recurrence

        def locate_outputs(first_row: Index, widths: Mapping[str, int]) -> dict[str, Rows]:
            rows = {name: first_row + span.start for name, span in make_spans(widths).items()}
            return {name: Rows(output + (stride * row + start), stride) for name, row in rows.items()}

        path_count = keep.compare("!=", 0).select(code.emit_min(count, tile), count)
        lanes_per_date = (run.dates + (tile - 1)) // run.dates
        with _flush_subnormals(code), code.loop((path_count + (tile - 1)) // tile) as index:
            start = index * tile
            run.gather(code.index_pointer(rows, start, I64), count - start)
            run.make_emitter(self.begin, 0).emit(self.begin.forward)
            with code.loop(run.dates) as date:
                # Prefetch a share of the next tile's sources at each date.
                ahead = start + tile + date * lanes_per_date
                next_rows = code.index_pointer(rows, ahead, I64)
                run.prefetch(next_rows, code.emit_min(code.emit_min(count, start + 2 * tile) - ahead, lanes_per_date))
                first = sum(recurrence.results.values()) + date * sum(recurrence.records.values())
                run.make_emitter(self.step, date, locate_outputs(first, recurrence.records)).emit(self.step.forward)
            run.make_emitter(self.finish, run.dates, locate_outputs(0, recurrence.results)).emit(self.finish.forward)

    def _emit_backward(self, code: Builder) -> None:
        table, seeds, scratch, gradient = code.arguments
        run = _CallContext(self, code, table, scratch, frame_mask=code.to_integer(-1))
        with _flush_subnormals(code):
            run.make_emitter(self.finish, run.dates, seeds=seeds).emit(self.finish.backward)
            with code.loop(run.dates) as remaining:
                run.make_emitter(self.step, run.dates - 1 - remaining, gradient=gradient).emit(self.step.backward)


class _CallContext:
    """Computes the addresses within one call of an entry point."""

    def __init__(self, program: Program, code: Builder, table: Value, scratch: Value, frame_mask: Value) -> None:
        self.program, self.code, self.table, self.scratch, self.frame_mask = program, code, table, scratch, frame_mask
        self.dates = self._load_field(Slot.DATES)
        self.sources, self.frames = program.locate_sources(self.dates)

    def _load_field(self, slot: int, kind: ir.Type = I64) -> Value:
        return self.code.load(self.code.index_pointer(self.table, slot, I64), kind)

    def _address_row(self, row: Index) -> Value:
        return self.scratch + row * self.code.geometry.tile

    def _load_source(self, index: int) -> tuple[Value, Value, Value]:
        slot = Slot.SOURCES + 3 * index
        return self._load_field(slot, POINTER), self._load_field(slot + 1), self._load_field(slot + 2)

    def prefetch(self, rows: Value, count: Value) -> None:
        for index in range(len(self.sources)):
            self.code.call("prefetch", ir.VoidType(), *self._load_source(index), rows, count)

    def gather(self, rows: Value, remaining: Value) -> None:
        """Copy a tile's sources into scratch. Lanes past the last path repeat it, so they stay finite."""
        code, path_indices = self.code, self.scratch
        self.prefetch(rows, code.emit_min(remaining, code.geometry.tile))
        for index, first in enumerate(self.sources.values()):
            code.call("gather", ir.VoidType(), *self._load_source(index), rows, remaining, self._address_row(first))
        if self.program.recurrence.noise:
            with code.loop(code.geometry.tile) as lane:
                row = code.load(code.index_pointer(rows, code.emit_min(lane, remaining - 1), I64), I64)
                code.store(row + self._load_field(Slot.FIRST_PATH), code.index_pointer(path_indices, lane, I64))

    def make_emitter(
        self,
        schedule: Schedule,
        date: Index,
        outputs: Mapping[str, Rows] | None = None,
        seeds: Value | None = None,
        gradient: Value | None = None,
    ) -> StageEmitter:
        program, recurrence, code = self.program, self.program.recurrence, self.code
        date_index = code.to_integer(date)

        def locate_state(first: Index) -> dict[str, Value]:
            return {name: self._address_row(first + span.start) for name, span in make_spans(recurrence.state).items()}

        def locate_frame(date: Value) -> Value:
            return (date & self.frame_mask) * program.frame_rows + self.frames

        def locate_cotangents(date: Value) -> dict[str, Value]:
            return locate_state((date & 1) * program.state_rows + program.cotangent_row)

        def locate_feed(feed: Feed) -> Value:
            offset = 0 if feed.lead is None else (date_index + feed.lead) * feed.width
            return self._address_row(self.sources[feed.source] + offset)

        areas = {
            "temporary": {"": self._address_row(_PATH_INDEX_ROWS)},
            "saved": {"": self._address_row(locate_frame(date_index) + program.state_rows)},
            "state": locate_state(locate_frame(date_index)),
            "next_state": locate_state(locate_frame(date_index + 1)),
            "cotangent": dict.fromkeys(recurrence.results, seeds) if seeds else locate_cotangents(date_index + 1),
            "earlier_cotangent": locate_cotangents(date_index),
            "feed": {name: locate_feed(feed) for name, feed in recurrence.feeds.items()},
        }

        def locate_rows(location: BufferLocation) -> Rows:
            if outputs and location.area == "output":
                return outputs[location.name]
            return Rows(areas[location.area][location.name], code.geometry.tile)

        def load_key(slot: int) -> Value:
            table, index = self._load_field(Slot.KEYS, POINTER), date_index * len(recurrence.noise) + slot
            return code.load(code.index_pointer(table, index, I64), I64) ^ self._load_field(Slot.SALT)

        keys = {name: load_key(slot) for slot, name in enumerate(recurrence.noise if schedule is program.step else ())}
        block = date_index * (recurrence.weight_count if recurrence.per_date_weights else 0)
        shared = {
            "weights": self._load_field(Slot.WEIGHTS, POINTER) + block,
            "constants": self._load_field(Slot.CONSTANTS, POINTER) + date_index * sum(recurrence.constants.values()),
        }
        memory = Memory(locate_rows, shared, keys, self.scratch, gradient and gradient + block)
        return StageEmitter(code, schedule, memory)


def _emit_prefetch(module: ir.Module, geometry: Geometry) -> None:
    """Emit prefetch(source, stride, length, rows, count), which prefetches the start of each scattered row."""
    with Builder(module, geometry, "prefetch", [POINTER, I64, I64, POINTER, I64]) as code:
        code.function.linkage = "internal"
        source, stride, length, rows, count = code.arguments
        with code.loop(count) as lane:
            start = source + code.load(code.index_pointer(rows, lane, I64), I64) * stride
            with code.loop(code.emit_min((length * geometry.item_bytes + 127) // 64, 8)) as line:
                code.prefetch(start + line * (64 // geometry.item_bytes))


def _emit_gather(module: ir.Module, geometry: Geometry) -> None:
    """Emit gather(source, stride, length, rows, remaining, destination), which transposes a tile's rows into lanes."""
    with Builder(module, geometry, "gather", [POINTER, I64, I64, POINTER, I64, POINTER]) as code:
        code.function.attributes.add("noinline")
        code.function.linkage = "internal"
        source, stride, length, rows, remaining, destination = code.arguments
        lanes, group, tile = geometry.lanes, geometry.group, geometry.tile

        def address_path(lane: Index) -> Value:
            return source + code.load(code.index_pointer(rows, code.emit_min(lane, remaining - 1), I64), I64) * stride

        with code.loop(geometry.chunks) as chunk:
            starts, column = [address_path(chunk * lanes + lane) for lane in range(lanes)], destination + chunk * lanes
            with code.loop(length // group) as block:
                for offset, vector in enumerate(code.load_transposed([start + block * group for start in starts])):
                    code.store(vector, column + (block * group + offset) * tile)
            grouped = length // group * group
            with code.loop(length - grouped) as extra:
                for offset, start in enumerate(starts):
                    scalar = code.load(start + (grouped + extra), code.scalar)
                    code.store(scalar, column + ((grouped + extra) * tile + offset))


@contextlib.contextmanager
def _flush_subnormals(code: Builder) -> Iterator[None]:
    """Set flush-to-zero on x86: saturated gates give subnormal gradients, 100 times slower on many x86 CPUs."""
    if not code.function.module.triple.startswith("x86_64"):
        yield
        return
    saved = code.make_variable(code.make_constant(I32, 0))
    code.call("llvm.x86.sse.stmxcsr", ir.VoidType(), saved)
    flushing = code.make_variable(code.emit("or_", code.load(saved, I32), I32(_FLUSH_TO_ZERO)))
    code.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), flushing)
    yield
    code.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), saved)
