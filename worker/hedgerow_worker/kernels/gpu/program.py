"""Generate a recurrence's two Triton kernels. Each program instance runs a block of paths through all dates.

    forward(rows, count, output, tape, ...)
        Runs the `count` paths listed in `rows`. Output row r of the i-th goes to output[r * count + i], results first
        and then each date's records. A differentiable recurrence stores each date's state on `tape`.
    backward(rows, count, tape, picks, picked, seeds, partials, ...)
        Backpropagates through the `picked` paths at indices `picks` of a forward run, each loss weighted by its seed.
        Each date is recomputed from its state, which is faster than loading its activations from memory.

Each program has a row of `partials`, or one for each date, and each sum over paths a slice of that row. No address
is written twice, so there are no atomics and no result depends on the order in which programs run.
"""

import itertools
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from hedgerow_worker.kernels.gpu.tiles import (
    MAX_COLUMNS,
    Packing,
    Scope,
    Segment,
    index_matrix,
    index_rows,
    pad_width,
    split_width,
)
from hedgerow_worker.kernels.graph import Node, NotLowerableError, PathSum, list_ancestors
from hedgerow_worker.kernels.recurrence import LOSS, Recurrence, make_spans
from hedgerow_worker.kernels.tracing import Trace

MAX_WIDTH = 128
ALIGNED_POINTERS = ("packed", "partials")
"""The pointers to the start of an allocation, which are aligned for vector loads and stores."""
_ALIGNMENT = 16

Variables = dict[str, list[Segment]]


@dataclass(frozen=True)
class Geometry:
    """A launch configuration: the paths and the warps per program instance."""

    paths: int
    warps: int


class Program:
    """The Triton `source` of a recurrence. `parameters` gives each kernel's arguments in order, with Triton types."""

    def __init__(self, recurrence: Recurrence, trace: Trace, dtype: torch.dtype) -> None:
        self.recurrence, self.trace, self.dtype = recurrence, trace, dtype
        sections = (trace.begin, trace.step, trace.finish)
        roots = [root for part in sections for root in (*part.outputs.values(), *part.get_backward_roots())]
        self.max_width = max(node.width for node in list_ancestors(roots))
        if self.max_width > MAX_WIDTH:
            raise NotLowerableError(f"it is {self.max_width} wide, and GPU kernels stop at {MAX_WIDTH}")
        self.result_rows, self.record_rows = sum(recurrence.results.values()), sum(recurrence.records.values())
        self.state_rows = sum(recurrence.state.values())
        # The first slots of the partials hold zero, for the weights that have no gradient term.
        shapes = map(_get_shape, trace.step.gradients)
        sizes = [-(-rows * pad_width(width) // _ALIGNMENT) * _ALIGNMENT for rows, width in shapes]
        *self._first_slots, self.slot_count = itertools.accumulate(sizes, initial=_ALIGNMENT)
        self._counter, self.packing = itertools.count(), Packing()
        bodies = {"forward": self._emit_forward()}
        bodies |= {"backward": self._emit_backward()} if recurrence.differentiable else {}
        self.parameters = self._list_parameters()
        self.source = "\n\n".join(self._emit_function(name, body) for name, body in bodies.items())

    @property
    def geometries(self) -> list[Geometry]:
        """The launch configurations, smallest first.

        Small blocks spread a small batch over the GPU. Large ones reuse each weight more, and need fewer partial sums.
        """
        if self.max_width <= MAX_COLUMNS:
            return [Geometry(64, 2)]
        # With these, each thread's share of a tile about fills its registers; see `benchmarks.triton_resources`.
        if (row_bytes := self.max_width * self.dtype.itemsize) <= 128:
            return [Geometry(16, 4), Geometry(64, 4)]
        return [Geometry(16, 8), Geometry(32, 8)] if row_bytes <= 256 else [Geometry(16, 8)]

    def map_weight_slots(self) -> Tensor:
        """Return the slots of `partials` that sum to each weight's gradient, [max uses, weights per date]."""
        uses = torch.zeros(self.recurrence.weight_count, dtype=torch.int64)
        table = torch.zeros(len(self._first_slots) + 1, len(uses), dtype=torch.int64)
        for first, term in zip(self._first_slots, self.trace.step.gradients, strict=True):
            rows, columns = _get_shape(term)
            indices = torch.arange(len(uses)).as_strided((rows, columns), term.target.strides, term.target.offset)
            offsets = torch.arange(rows)[:, None] * pad_width(columns) + torch.arange(columns)
            table[uses[indices], indices] = first + offsets
            uses[indices] += 1
        return table[: max(1, int(uses.max()))]

    def _list_parameters(self) -> dict[str, dict[str, str]]:
        recurrence, pointer = self.recurrence, f"*fp{8 * self.dtype.itemsize}"
        shared = {"rows": "*i64", "count": "i64", "dates": "i64"}
        shared |= {name: pointer for name in ("weights", "constants") if getattr(recurrence, name)}
        shared |= {"keys": "*i64", "salt": "i64", "first_path": "i64"} if recurrence.noise else {}
        shared |= {"packed": pointer} if len(self.packing.indices) else {}
        shared |= {"tape": pointer} if recurrence.differentiable else {}
        for index in range(len(recurrence.sources)):
            shared |= {f"source{index}": pointer, f"stride{index}": "i64"}
        backward = shared | {"picks": "*i64", "picked": "i64", "seeds": pointer, "partials": pointer}
        return {"forward": shared | {"output": pointer}} | ({"backward": backward} if recurrence.differentiable else {})

    def _emit_function(self, name: str, body: list[str]) -> str:
        arguments = [key + ": tl.int64" * (kind == "i64") for key, kind in self.parameters[name].items()]
        start = [
            f"REAL: tl.constexpr = tl.float{8 * self.dtype.itemsize}",
            f"PACKED: tl.constexpr = {len(self.packing.indices)}",
            "program = tl.program_id(0).to(tl.int64)",
            "lane = program * BLOCK + tl.arange(0, BLOCK)[:, None]",
        ]
        return "\n".join([f"def {name}({', '.join(arguments)}, BLOCK: tl.constexpr):", *_indent(start + body), ""])

    def _emit_rows(self, position: str) -> list[str]:
        """Return statements that load each lane's row. Lanes past the last path repeat it, so they stay finite."""
        path_index = ["path = row + first_path"] if self.recurrence.noise else []
        return [f"position = {position}", "row = tl.load(rows + position)", *path_index]

    def _emit_forward(self) -> list[str]:
        recurrence, trace, state = self.recurrence, self.trace, self._make_variables("state")
        begin, step, finish = self._make_scope(), self._make_scope(state=state), self._make_scope(state=state)
        for scope, section in ((begin, trace.begin), (step, trace.step), (finish, trace.finish)):
            scope.compute(section.outputs.values())
        for scope in (step, finish) if recurrence.differentiable else ():
            for name, segments in state.items():
                scope.write(self._address_tape(scope, name), 1, segments)
        for scope, section, widths, first in (
            (step, trace.step, recurrence.records, f"{self.result_rows} + date * {self.record_rows}"),
            (finish, trace.finish, recurrence.results, "0"),
        ):
            for name, span in make_spans(widths).items():
                base = f"output + ({first} + {span.start}) * count + lane"
                scope.write(base, "count", scope.get_segments(section.outputs[name]))
        _assign(begin, state, trace.begin.outputs)
        _assign(step, state, trace.step.outputs)
        return [
            "live = lane < count",
            *self._emit_rows("tl.minimum(lane, count - 1)"),
            "date = 0 * dates",
            *begin.lines,
            *_emit_loop("passed", step.lines),
            "date = dates",
            *finish.lines,
        ]

    def _emit_backward(self) -> list[str]:
        trace, per_date, cotangents = self.trace, self.recurrence.per_date_weights, self._make_variables("cotangent")
        finish, step = self._load_tape({LOSS: [Segment("seed")]}), self._load_tape(cotangents)
        finish.compute(trace.finish.get_backward_roots())
        _assign(finish, cotangents, trace.finish.cotangents)

        terms = trace.step.gradients
        zeros = [f"tl.full({tuple(map(pad_width, _get_shape(term)))}, 0, REAL)" for term in terms]
        step.compute(trace.step.get_backward_roots())
        # The sums go last, when their factors are in shared memory after the products. Earlier, they spill registers.
        for index, term in enumerate(terms):
            step.emit(f"sum{index} = {step.add_path_sum(term, zeros[index] if per_date else f'sum{index}')}")
            if per_date:
                step.emit(self._emit_store(index))
        _assign(step, cotangents, trace.step.cotangents)
        start = [
            *self._emit_rows("tl.load(picks + tl.minimum(lane, picked - 1))"),
            "seed = tl.load(seeds + lane, lane < picked, 0)",
            "date = dates",
            *finish.lines,
        ]
        clear = f"tl.store(partial + tl.arange(0, {_ALIGNMENT}), 0)"
        if per_date:
            prologue = [f"partial = partials + (program * dates + date) * {self.slot_count}", clear]
            return [*start, *_emit_loop("dates - 1 - passed", prologue + step.lines)]
        return [
            *start,
            *(f"sum{index} = {zero}" for index, zero in enumerate(zeros)),
            *_emit_loop("dates - 1 - passed", step.lines),
            f"partial = partials + program * {self.slot_count}",
            clear,
            *map(self._emit_store, range(len(terms))),
        ]

    def _emit_store(self, index: int) -> str:
        rows, columns = _get_shape(self.trace.step.gradients[index])
        address = f"partial + {self._first_slots[index]} + {index_matrix(rows, columns)}"
        return f"tl.store({address}, sum{index}, {index_rows(rows)} < {rows})"

    def _make_variables(self, kind: str) -> Variables:
        """Return the variables that carry the state, or its cotangents, from date to date."""
        widths = self.recurrence.state
        return {
            name: [Segment(f"{kind}{span.start + first}", width) for first, width in split_width(widths[name])]
            for name, span in make_spans(widths).items()
        }

    def _make_scope(self, **inputs: Variables) -> Scope:
        bindings = {(kind, name): segments for kind, group in inputs.items() for name, segments in group.items()}
        return Scope(self.recurrence, self.dtype, self._counter, self.packing, bindings)

    def _load_tape(self, cotangents: Variables) -> Scope:
        scope = self._make_scope(cotangent=cotangents)
        for name, width in self.recurrence.state.items():
            scope.bindings["state", name] = scope.read(self._address_tape(scope, name), width)
        return scope

    def _address_tape(self, scope: Scope, name: str) -> str:
        address = scope.bind(f"tape + (date * count + position) * {self.state_rows}", early=True)
        return f"{address} + {make_spans(self.recurrence.state)[name].start}"


def _get_shape(term: PathSum) -> tuple[int, int]:
    return term.left.width if term.left else 1, term.right.width


def _assign(scope: Scope, variables: Variables, nodes: Mapping[str, Node]) -> None:
    """Assign `nodes` to `variables`. All are read before any is written, since one may take another's value."""
    values = {
        variable.name: scope.bind(scope.broadcast(segment))
        for name, segments in variables.items()
        for variable, segment in zip(segments, scope.get_segments(nodes[name]), strict=True)
    }
    for name, value in values.items():
        scope.emit(f"{name} = {value}")


def _emit_loop(date: str, body: list[str]) -> list[str]:
    """Return a loop over dates. Loop-invariant code motion is off, since hoisted weights would fill the registers."""
    return ["for passed in tl.range(dates, disable_licm=True):", *_indent([f"date = 0 * dates + {date}", *body])]


def _indent(lines: Iterable[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]
