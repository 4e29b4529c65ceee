"""Call the machine code of a recurrence on the CPU."""

import ctypes
import threading
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hedgerow_worker import parallel
from hedgerow_worker.kernels.noise import to_i64
from hedgerow_worker.kernels.recurrence import LOSS, Operands, make_spans
from hedgerow_worker.kernels.simd.machine import Processor
from hedgerow_worker.kernels.simd.program import Program, Slot
from hedgerow_worker.memory import allocate_aligned

# In paths times dates. Below this, waking another thread costs more than it saves.
_MIN_WORK_PER_THREAD = 16384
_WEIGHTS, _CONSTANTS = int(Slot.WEIGHTS), int(Slot.CONSTANTS)


class FusedKernel:
    """The loaded entry points that `simd.program` describes. Calls release the GIL and may run concurrently."""

    def __init__(self, program: Program, processor: Processor, object_file: bytes) -> None:
        self.recurrence, self.program, self.tile_size = program.recurrence, program, program.geometry.tile
        self.dtype = np.dtype(f"f{program.geometry.item_bytes}")
        self.result_spans = make_spans(self.recurrence.results)
        self.result_rows = sum(self.recurrence.results.values())
        self._record_spans = make_spans(self.recurrence.records)
        self._record_rows = sum(self.recurrence.records.values())
        self._engine = processor.load(object_file)
        self.forward_address: int = self._engine.get_function_address("forward")
        self.backward_address: int = self._engine.get_function_address("backward")
        self._forward = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)(self.forward_address)
        self._backward = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(self.backward_address)

    def build_table(self, operands: Operands) -> NDArray[np.int64]:
        """Return the argument table of `operands`. It holds raw addresses, so the caller must keep `operands` alive."""
        fields = [operands.dates, to_i64(operands.first_path), to_i64(operands.salt)]
        fields += [operands.weights.data_ptr(), operands.constants.data_ptr(), operands.keys.data_ptr()]
        for name in self.recurrence.sources:
            source = operands.sources[name]
            fields += [source.data_ptr(), source.stride(0), source.shape[1]]
        return np.array(fields, np.int64)

    def round_to_tiles(self, paths: int) -> int:
        """Round `paths` up to a multiple of the tile size."""
        return -(-paths // self.tile_size) * self.tile_size

    def get_scratch(self, dates: int, keep: bool) -> NDArray[np.floating]:
        """Return this thread's scratch buffer. With `keep`, it has a frame for each date, for the backward pass."""
        return _get_thread_scratch(self.program.get_scratch_size(dates, keep) * self.dtype.itemsize).view(self.dtype)

    def forward(self, operands: Operands, start: int, stop: int) -> dict[str, Tensor]:
        """Return results [paths, width] and records [paths, dates, width] for the paths in `range(start, stop)`."""
        count, dates, table = stop - start, operands.dates, self.build_table(operands)
        rows, stride = np.arange(start, stop, dtype=np.int64), self.round_to_tiles(count)
        output = np.empty((self.result_rows + dates * self._record_rows, stride), self.dtype)
        paths_per_task = max(_MIN_WORK_PER_THREAD // dates, count // (4 * parallel.THREAD_COUNT))
        chunk_size = self.round_to_tiles(count if parallel.is_in_parallel_map() else paths_per_task)

        def run_chunk(first: int) -> None:
            size = min(chunk_size, count - first)
            buffers = _get_address(self.get_scratch(dates, keep=False)), _get_address(output[0, first:])
            self._forward(_get_address(table), _get_address(rows[first:]), size, *buffers, stride, False)

        parallel.map_parallel(run_chunk, range(0, count, chunk_size))
        return self._split_output(output[:, :count], dates)

    def compute_gradient(
        self, operands: Operands, rows: Tensor, compute_seeds: Callable[[Tensor], Tensor]
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Single-threaded `PlainKernel.compute_gradient`. Training calls the entry points from compiled code."""
        table, scratch, count = self.build_table(operands), self.get_scratch(operands.dates, keep=True), len(rows)
        row_count = self.result_rows + operands.dates * self._record_rows
        output = np.empty((row_count, self.round_to_tiles(count)), self.dtype)
        table_address = _get_address(table)

        def forward(first: int, keep: bool) -> None:
            addresses = _get_address(scratch), _get_address(output[0, first:])
            self._forward(table_address, rows[first:].data_ptr(), count - first, *addresses, output.shape[1], keep)

        forward(0, keep=False)
        results = self._split_output(output[:, :count], operands.dates)
        seeds = torch.nn.functional.pad(compute_seeds(results[LOSS][:, 0]), (0, self.tile_size))
        gradient = torch.zeros_like(operands.weights)
        for first in range(0, count, self.tile_size):
            forward(first, keep=True)
            self._backward(table_address, seeds[first:].data_ptr(), _get_address(scratch), gradient.data_ptr())
        return results, gradient

    def _split_output(self, output: NDArray[np.floating], dates: int) -> dict[str, Tensor]:
        arrays = {name: output[span].T for name, span in self.result_spans.items()}
        if self._record_rows:
            records = output[self.result_rows :].reshape(dates, self._record_rows, -1).transpose(2, 0, 1)
            arrays |= {name: records[:, :, span] for name, span in self._record_spans.items()}
        return {name: torch.from_numpy(values) for name, values in arrays.items()}


class TileRunner:
    """Runs one date for at most one tile of paths, in preallocated buffers. Not thread-safe.

    Fill the first rows of each array in `sources`, call `run`, and read the first rows of each array in `results`.
    """

    def __init__(self, kernel: FusedKernel) -> None:
        tile, recurrence = kernel.tile_size, kernel.recurrence
        self.sources = {name: np.zeros((tile, feed.width), kernel.dtype) for name, feed in recurrence.sources.items()}
        tensors = {name: torch.from_numpy(source) for name, source in self.sources.items()}
        table = kernel.build_table(Operands(1, tile, torch.empty(0), tensors))
        output = np.empty((kernel.result_rows, tile), kernel.dtype)
        self.results = {name: output[span].T for name, span in kernel.result_spans.items()}
        scratch = np.empty(kernel.program.get_scratch_size(1, False), kernel.dtype)
        self._arrays = table, np.arange(tile, dtype=np.int64), scratch, output
        self._addresses, self._kernel = [_get_address(array) for array in self._arrays], kernel
        # The call takes microseconds, so it holds the GIL: reacquiring it could take much longer.
        self._forward = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 7)(kernel.forward_address)

    def run(self, weights_address: int, constants_address: int, paths: int) -> None:
        """Compute `results` for the first `paths` rows of `sources`."""
        table, rows, scratch, output = self._addresses
        self._arrays[0][_WEIGHTS], self._arrays[0][_CONSTANTS] = weights_address, constants_address
        self._forward(table, rows, paths, scratch, output, self._kernel.tile_size, False)


def _get_address(array: NDArray[np.generic]) -> int:
    return array.ctypes.data


_per_thread = threading.local()
_MAX_RETAINED_SCRATCH_BYTES = 1 << 20


def _get_thread_scratch(size: int) -> NDArray[np.uint8]:
    """Return at least `size` bytes of cache-aligned, thread-local memory, valid until this thread's next call."""
    scratch: NDArray[np.uint8] | None = getattr(_per_thread, "scratch", None)
    if scratch is None or len(scratch) < size or len(scratch) > max(size, _MAX_RETAINED_SCRATCH_BYTES):
        scratch = _per_thread.scratch = allocate_aligned((size,), np.uint8)
    return scratch
