"""Conversion of NumPy arrays to and from `Array` messages, inline or as a stream of chunks after the message."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hedgerow_protos.errors import SchemaError
from hedgerow_protos.v1 import common_pb2
from hedgerow_protos.v1.common_pb2 import Array

CHUNK_BYTES = 1 << 20

_DTYPES: dict[int, np.dtype[Any]] = {
    common_pb2.DTYPE_UNSPECIFIED: np.dtype("<f8"),
    common_pb2.DTYPE_FLOAT64: np.dtype("<f8"),
    common_pb2.DTYPE_FLOAT32: np.dtype("<f4"),
    common_pb2.DTYPE_INT64: np.dtype("<i8"),
}
_CODES: dict[np.dtype[Any], Any] = {dtype: code for code, dtype in _DTYPES.items()}


class Chunk(NamedTuple):
    """A substitute for a message whose only field is `chunk`."""

    chunk: memoryview


def _encode_header(size: int) -> bytes:
    """Return the tag of field 15 and `size` as a varint, which remains valid when padded to three bytes."""
    return bytes([15 << 3 | 2, size & 127 | 128, size >> 7 & 127 | 128, size >> 14 & 127])


def parse_chunk(serialized: bytes) -> Chunk | None:
    """Return the payload of a chunk-only message, or None. Bypassing protobuf's parser saves two copies."""
    size = len(serialized) - 4
    return Chunk(memoryview(serialized)[4:]) if 0 < size < 1 << 21 and serialized[:4] == _encode_header(size) else None


def to_numeric_array(field: str, values: object) -> NDArray[Any]:
    """Convert array-like `values` to float32, float64 or int64. Non-numeric values raise `SchemaError` for `field`."""
    if type(values) is np.ndarray and values.dtype in _CODES:
        return values
    if isinstance(values, np.ndarray) and np.ma.is_masked(values):
        values = np.ma.filled(values.astype(np.float64), np.nan)  # Masked values are then rejected as NaN.
    types = set(map(type, values)) if isinstance(values, list) else set()
    if isinstance(values, list) and types == {float}:
        return np.fromiter(values, np.float64, len(values))
    if isinstance(values, list) and (invalid_types := types & {bool, str, dict, type(None)}):
        index = next(index for index, value in enumerate(values) if type(value) in invalid_types)
        raise SchemaError(f"{field}[{index}]", f"invalid type: expected a number, not {values[index]!r:.40}")
    try:
        array = np.asarray(values)
    except ValueError:
        raise SchemaError(field, "has rows of unequal length") from None
    if array.dtype in _CODES:
        return array
    if array.dtype.kind not in "fiub" or isinstance(values, bool):
        raise SchemaError(field, f"invalid type: expected an array of numbers, not {array.dtype.name}")
    return array.astype(np.int64 if array.dtype.kind == "i" else np.float64)


class ArrayPacker:
    """Packs the arrays of one message, in field order.

    With `streams`, arrays beyond the first `CHUNK_BYTES` are deferred to `iter_chunks`. Otherwise all are inline.
    """

    def __init__(self, streams: bool = True) -> None:
        self._inline_budget = CHUNK_BYTES if streams else math.inf
        self._streamed: list[NDArray[Any]] = []

    def pack(self, array: NDArray[Any], message: Array) -> None:
        """Write the dtype and shape of `array` to `message`, and either inline its data or mark it as streamed."""
        message.dtype = _CODES[array.dtype]
        message.shape.extend(array.shape)
        if array.nbytes <= self._inline_budget:
            message.data, self._inline_budget = array.tobytes(), self._inline_budget - array.nbytes
        else:
            message.streamed = True
            self._streamed.append(array)

    def iter_chunks(self) -> Iterator[bytes]:
        """Yield the streamed arrays as serialized chunk-only messages. Bypassing protobuf saves two copies of each."""
        for array in self._streamed:
            rows = max(1, CHUNK_BYTES // (array.nbytes // len(array)))
            for first in range(0, len(array), rows):
                content = np.ascontiguousarray(array[first : first + rows]).data.cast("B")
                for start in range(0, len(content), CHUNK_BYTES):
                    part = content[start : start + CHUNK_BYTES]
                    yield _encode_header(len(part)) + part


class ArrayUnpacker:
    """Unpacks the arrays of one message, in field order, reading streamed ones from `chunks`.

    `check_size(field, byte_count)` is called before a streamed array is allocated, and `on_data` with all data read.
    """

    def __init__(
        self,
        chunks: Iterable[bytes | memoryview] = (),
        check_size: Callable[[str, int], None] = lambda field, size: None,
        on_data: Callable[[Any], object] = lambda content: None,
    ) -> None:
        self._chunks, self._check_size, self._on_data = iter(chunks), check_size, on_data

    def unpack(self, field: str, message: Array) -> NDArray[Any]:
        """Return the array in `message`. `field` names it in errors."""
        shape, data, dtype = message.shape[:], message.data, _DTYPES.get(message.dtype)
        if dtype is None or len(shape) > 8:
            raise SchemaError(field, "has an unknown dtype or more than eight axes")
        if bool(data) + bool(message.values) + (is_streamed := message.streamed) > 1:
            raise SchemaError(field, "must have only one of data, values and streamed")
        if is_streamed:
            return self._read_chunks(field, shape, dtype)
        if len(data) % dtype.itemsize:
            raise SchemaError(field, f"has {len(data)} bytes, which is not a multiple of the size of {dtype.name}")
        array = np.frombuffer(bytearray(data), dtype) if data else np.array(message.values, np.float64)
        self._on_data(array)
        if shape and math.prod(shape) != array.size:
            raise SchemaError(field, f"has shape {shape} but {array.size} values")
        return array.reshape(shape) if shape and array.size else array

    def _read_chunks(self, field: str, shape: list[int], dtype: np.dtype[Any]) -> NDArray[Any]:
        if (size := math.prod(shape) * dtype.itemsize) == 0:
            return np.empty(0, dtype)
        self._check_size(field, size)
        array, offset = np.empty(shape, dtype), 0
        content = array.reshape(-1).view(np.uint8)
        while offset < size:
            chunk = next(self._chunks, None)
            if chunk is None or offset + len(chunk) > size:
                cause = f"has shape {shape} ({size} bytes), but its chunks have a different total size"
                raise SchemaError(field, cause)
            content[offset : offset + len(chunk)] = np.frombuffer(chunk, np.uint8)
            self._on_data(content[offset : offset + len(chunk)])
            offset += len(chunk)
        return array

    def require_end(self) -> None:
        """Raise `SchemaError` if any chunk is unread."""
        if any(self._chunks):
            raise SchemaError("chunk", "there are more chunks than the streamed arrays need")
