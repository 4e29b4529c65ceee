"""A thin layer over llvmlite, with Python operators for arithmetic and context managers for loops."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Union

from llvmlite import ir

I32, I64, POINTER = ir.IntType(32), ir.IntType(64), ir.PointerType()
_FLOAT_FLAGS = ("contract", "nsz")
# Pairs of shuffles whose sum halves the number of vectors, by (lanes in 128 bits, vectors left). Each is one cheap
# instruction, whereas adding even lanes to odd ones becomes x86's slow horizontal add.
_FOLDS = {(4, 4): ((0, 4, 1, 5), (2, 6, 3, 7)), (4, 2): ((0, 1, 6, 7), (2, 3, 4, 5)), (2, 2): ((0, 3), (1, 2))}

Operand = Union["Value", int, float]
Index = Union["Value", int]


@dataclass(frozen=True)
class Geometry:
    """The target's vector size and register count, and the sizes of a scalar and of a tile's row, in bytes."""

    vector_bytes: int
    registers: int
    item_bytes: int
    tile_bytes: int = 256

    @property
    def lanes(self) -> int:
        """The number of scalars in a vector."""
        return self.vector_bytes // self.item_bytes

    @property
    def group(self) -> int:
        """The number of lanes in 128 bits, within which shuffles are cheapest."""
        return 16 // self.item_bytes

    @property
    def tile(self) -> int:
        """The number of paths that run through all dates together."""
        return self.tile_bytes // self.item_bytes

    @property
    def chunks(self) -> int:
        """The number of vectors in a row of a tile."""
        return self.tile // self.lanes


class Value:
    """An LLVM value whose operators emit instructions. Pointer arithmetic counts floating-point elements."""

    def __init__(self, code: Builder, raw: Any) -> None:
        self.code, self.raw = code, raw

    @property
    def is_float(self) -> bool:
        """Whether the type, or a vector's element type, is not an integer."""
        return not isinstance(getattr(self.raw.type, "element", self.raw.type), ir.IntType)

    def coerce(self, other: Operand) -> Value:
        """Return `other`, converted to a constant of this value's type if it is a number."""
        return other if isinstance(other, Value) else self.code.make_constant(self.raw.type, other)

    def _emit_arithmetic(self, name: str, other: Operand) -> Value:
        if self.is_float:
            return self.code.emit("f" + name, self, self.coerce(other), flags=_FLOAT_FLAGS)
        return self.code.emit(name, self, self.coerce(other))

    def __add__(self, other: Operand) -> Value:
        if isinstance(self.raw.type, ir.PointerType):
            return self.code.index_pointer(self, other, self.code.scalar)  # type: ignore[arg-type]
        return self._emit_arithmetic("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._emit_arithmetic("sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._emit_arithmetic("mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._emit_arithmetic("div", other)

    def __rsub__(self, other: Operand) -> Value:
        return self.coerce(other) - self

    def __rtruediv__(self, other: Operand) -> Value:
        return self.coerce(other) / self

    def __floordiv__(self, other: Index) -> Value:
        return self.code.emit("udiv", self, self.coerce(other))

    def __and__(self, other: Index) -> Value:
        return self.code.emit("and_", self, self.coerce(other))

    def __xor__(self, other: Index) -> Value:
        return self.code.emit("xor", self, self.coerce(other))

    def __rshift__(self, other: Index) -> Value:
        return self.code.emit("lshr", self, self.coerce(other))

    def __lshift__(self, other: Index) -> Value:
        return self.code.emit("shl", self, self.coerce(other))

    __radd__, __rmul__ = __add__, __mul__

    def compare(self, comparison: str, other: Operand) -> Value:
        """Emit a comparison such as "<". With a NaN operand, only "!=" is true."""
        kind = "icmp_signed" if not self.is_float else "fcmp_unordered" if comparison == "!=" else "fcmp_ordered"
        return self.code.emit(kind, comparison, self, self.coerce(other))

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        """Emit a select with this value as the condition."""
        prototype = next((x for x in (if_true, if_false) if isinstance(x, Value)), self.code.fill_vector(0))
        return self.code.emit("select", self, prototype.coerce(if_true), prototype.coerce(if_false))


class Builder:
    """Emits one LLVM function that returns void. Leaving the context manager terminates the function."""

    def __init__(self, module: ir.Module, geometry: Geometry, name: str, argument_types: Sequence[ir.Type]) -> None:
        self.geometry = geometry
        self.scalar = ir.FloatType() if geometry.item_bytes == 4 else ir.DoubleType()
        self.function = ir.Function(module, ir.FunctionType(ir.VoidType(), argument_types), name)
        self.arguments = [Value(self, argument) for argument in self.function.args]
        self._entry = ir.IRBuilder(self.function.append_basic_block())
        self._ir = ir.IRBuilder(self.function.append_basic_block())

    def __enter__(self) -> Builder:
        return self

    def __exit__(self, *_: object) -> None:
        self._ir.ret_void()
        self._entry.branch(self.function.blocks[1])

    @contextlib.contextmanager
    def widen_vectors(self, factor: int) -> Iterator[None]:
        """Treat up to `factor` registers as one vector in the block, so that their dependency chains interleave."""
        original = self.geometry
        self.geometry = replace(original, vector_bytes=original.vector_bytes * min(factor, original.chunks))
        yield
        self.geometry = original

    @property
    def vector(self) -> ir.VectorType:
        """The floating-point vector type."""
        return ir.VectorType(self.scalar, self.geometry.lanes)

    def emit(self, instruction: str, *operands: Any, **options: Any) -> Value:
        """Call the `IRBuilder` method named `instruction`."""
        raw = [operand.raw if isinstance(operand, Value) else operand for operand in operands]
        return Value(self, getattr(self._ir, instruction)(*raw, **options))

    def make_constant(self, kind: ir.Type, number: float) -> Value:
        """Return a constant of type `kind`, with `number` in every lane if that is a vector type."""
        if isinstance(kind, ir.VectorType):
            return Value(self, kind([self.make_constant(kind.element, number).raw] * kind.count))
        return Value(self, kind(number if isinstance(kind, ir.IntType) else float(number)))

    def fill_vector(self, number: float) -> Value:
        """Return a constant floating-point vector with `number` in every lane."""
        return self.make_constant(self.vector, number)

    def to_integer(self, index: Index) -> Value:
        """Return `index`, converted to an int64 constant if it is a Python integer."""
        return index if isinstance(index, Value) else self.make_constant(I64, index)

    def emit_min(self, left: Index, right: Index) -> Value:
        """Emit the signed minimum of two integers."""
        return self.to_integer(left).compare("<", right).select(self.to_integer(left), right)

    def call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        """Call the function `name` with return type `result`, declaring it if necessary."""
        module, kind = self.function.module, ir.FunctionType(result, [argument.raw.type for argument in arguments])
        function = module.globals.get(name) or ir.Function(module, kind, name)
        return self.emit("call", function, [argument.raw for argument in arguments])

    def call_intrinsic(self, name: str, *arguments: Value) -> Value:
        """Call the floating-point vector intrinsic `llvm.<name>`."""
        return self.call(f"llvm.{name}.v{self.geometry.lanes}f{8 * self.geometry.item_bytes}", self.vector, *arguments)

    def index_pointer(self, pointer: Value, index: Index, kind: ir.Type) -> Value:
        """Return the address of `pointer[index]`, for elements of type `kind`."""
        return self.emit("gep", pointer, [self.to_integer(index).raw], inbounds=True, source_etype=kind)

    def load(self, pointer: Value, kind: ir.Type | None = None) -> Value:
        """Load a value of type `kind`, by default a vector, without assuming vector alignment."""
        return self.emit("load", pointer, typ=kind or self.vector, align=4)

    def store(self, value: Value, pointer: Value) -> None:
        """Store `value` without assuming vector alignment."""
        self.emit("store", value, pointer, align=4)

    def prefetch(self, pointer: Value) -> None:
        """Prefetch the cache line at `pointer`, which need not be a valid address."""
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, *(self.make_constant(I32, flag) for flag in (0, 3, 1)))

    def make_buffer(self, size: int) -> Value:
        """Allocate `size` scalars on the stack, aligned to a cache line."""
        slot = self._entry.alloca(ir.ArrayType(self.scalar, size))
        slot.type, slot.align = POINTER, 64
        return Value(self, slot)

    def make_variable(self, initial: Value) -> Value:
        """Return a pointer to a mutable stack variable, which LLVM promotes to a register."""
        slot = self._entry.alloca(initial.raw.type)
        slot.type = POINTER
        self.store(initial, Value(self, slot))
        return Value(self, slot)

    def shuffle(self, left: Value, right: Value, lanes: Sequence[int]) -> Value:
        """Select `lanes` from the concatenation of `left` and `right`."""
        return self.emit("shuffle_vector", left, right, ir.VectorType(I32, len(lanes))(list(lanes)))

    def splat(self, scalar: Value) -> Value:
        """Return a vector with `scalar` in every lane."""
        lanes = self.geometry.lanes
        single = self.emit("insert_element", ir.VectorType(scalar.raw.type, lanes)(ir.Undefined), scalar, I32(0))
        return self.shuffle(single, single, [0] * lanes)

    def broadcast(self, pointer: Value) -> Value:
        """Load the scalar at `pointer` into every lane."""
        return self.splat(self.load(pointer, self.scalar))

    def join(self, parts: Sequence[Value]) -> Value:
        """Concatenate vectors of equal length. Their number must be a power of two."""
        if len(parts) == 1:
            return parts[0]
        left, right = self.join(parts[: len(parts) // 2]), self.join(parts[len(parts) // 2 :])
        return self.shuffle(left, right, range(2 * left.raw.type.count))

    def unzip(self, left: Value, right: Value) -> tuple[Value, Value]:
        """Deinterleave within each 128 bits: the even lanes of `left` and `right`, and then their odd lanes."""
        lanes, group = self.geometry.lanes, self.geometry.group
        starts = [side + start for start in range(0, lanes, group) for side in (0, lanes)]
        evens = [start + lane for start in starts for lane in range(0, group, 2)]
        return self.shuffle(left, right, evens), self.shuffle(left, right, [lane + 1 for lane in evens])

    def load_transposed(self, starts: Sequence[Value]) -> list[Value]:
        """Return `group` vectors, where lane j of vector i is `starts[j][i]`."""
        group = self.geometry.group
        parts = [self.load(start, ir.VectorType(self.scalar, group)) for start in starts]
        vectors = [self.join(parts[first::group]) for first in range(group)]
        for _ in range(group.bit_length() - 1):
            pairs = [self.unzip(left, right) for left, right in zip(vectors[::2], vectors[1::2], strict=True)]
            vectors = [pair[parity] for parity in (0, 1) for pair in pairs]
        return vectors

    def sum_lanes(self, vectors: Sequence[Value]) -> Value:
        """Return the horizontal sums of up to `group` vectors, as the first lanes of one 128-bit vector."""
        group = self.geometry.group
        level = [*vectors, *[vectors[-1]] * (group - len(vectors))]
        starts = range(0, self.geometry.lanes, group)
        while len(level) > 1:
            pairs = zip(level[::2], level[1::2], strict=True)
            orders = [
                [start + lane % group + lane // group * self.geometry.lanes for start in starts for lane in pattern]
                for pattern in _FOLDS[group, len(level)]
            ]
            level = [self.shuffle(*pair, orders[0]) + self.shuffle(*pair, orders[1]) for pair in pairs]
        parts = [self.shuffle(level[0], level[0], range(start, start + group)) for start in starts]
        return functools.reduce(Value.__add__, parts)

    @contextlib.contextmanager
    def loop(self, count: Index) -> Iterator[Index]:
        """Emit the block as a loop of `count` iterations, and yield its index."""
        if isinstance(count, int) and count == 1:
            yield 0
            return
        preheader, body, exit_block = self._ir.block, self._ir.append_basic_block(), self._ir.append_basic_block()
        self.emit("cbranch", self.to_integer(count).compare(">", 0), body, exit_block)
        self._ir.position_at_end(body)
        index = self.emit("phi", I64)
        index.raw.add_incoming(I64(0), preheader)
        yield index
        next_index = index + 1
        index.raw.add_incoming(next_index.raw, self._ir.block)
        self.emit("cbranch", next_index.compare("<", count), body, exit_block)
        self._ir.position_at_end(exit_block)
