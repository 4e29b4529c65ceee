"""Allocate a batch's arrays on the CPU or a GPU, and transpose simulated columns into them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hedgerow_worker import parallel
from hedgerow_worker.compiled import compiled
from hedgerow_worker.errors import Reason, RequestError
from hedgerow_worker.learning import devices
from hedgerow_worker.memory import allocate_aligned, require_memory

Columns = Tensor | list[Tensor]
"""A batch array as a list of columns, each [dates, paths], or as a single column."""


class HostWriter:
    """Writes a batch on the CPU in small parallel chunks, each transposed while it is in the cache."""

    device = torch.device("cpu")
    # Elements in each [dates, paths] array of a chunk. With fewer, contention for the GIL dominates.
    chunk_elements, thread_count = 160_000, parallel.THREAD_COUNT

    def allocate_arrays(self, shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype) -> dict[str, Tensor]:
        """Return an uninitialized array for each of `shapes`. Raise `RequestError` if memory is insufficient."""
        require_memory("paths", dtype.itemsize * sum(map(math.prod, shapes.values())))
        return {name: torch.from_numpy(allocate_aligned(shape, f"f{dtype.itemsize}")) for name, shape in shapes.items()}

    def run_chunks(self, fill: Callable[[int], None], chunk_starts: Sequence[int]) -> None:
        """Call `fill` with the index of each chunk's first path."""
        parallel.map_parallel(fill, chunk_starts)

    def write_columns(self, destination: Tensor, source: Columns, name: str) -> None:
        """Transpose `source` into `destination` [paths, ...]. Raise `RequestError` if a value is not finite."""
        columns = source if destination.ndim == 3 else [source.reshape(-1, len(destination))]  # type: ignore[union-attr]
        by_date = destination.view(len(destination), -1, len(columns))
        expanded = [values.expand(by_date.shape[1], len(destination)) for values in columns]
        if not self._copy_transposed(expanded, by_date):
            precision = f"float{8 * destination.itemsize}"
            raise RequestError("market", f"gives {name} that are not finite in {precision}", Reason.NOT_FINITE)

    def _copy_transposed(self, columns: list[Tensor], destination: Tensor) -> bool:
        """Copy `columns` into `destination` [paths, dates, columns], and return whether all values are finite."""
        return all(_transpose(values.numpy(), destination.numpy()[:, :, index]) for index, values in enumerate(columns))


class DeviceWriter(HostWriter):
    """Writes a batch on a GPU in large sequential chunks, without copies to the host."""

    chunk_elements, thread_count = 1 << 24, 1

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def allocate_arrays(self, shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype) -> dict[str, Tensor]:
        return {name: torch.empty(shape, dtype=dtype, device=self.device) for name, shape in shapes.items()}

    def run_chunks(self, fill: Callable[[int], None], chunk_starts: Sequence[int]) -> None:
        with _DeviceTransferMode(self.device):
            for start in chunk_starts:
                fill(start)

    def _copy_transposed(self, columns: list[Tensor], destination: Tensor) -> bool:
        for index, values in enumerate(columns):
            destination[:, :, index].copy_(values.T)
        return bool(destination.isfinite().all())


def create_writer(device: torch.device) -> HostWriter:
    """Return the writer for `device`. Paths are float64, which Metal lacks, so it uses the host's writer."""
    return DeviceWriter(device) if device.type != "cpu" and devices.has_float64(device) else HostWriter()


class _DeviceTransferMode(TorchFunctionMode):
    """Copies CPU operands to `device` in any operation that also has a device operand.

    Market and contract code can therefore build its time grids and tables on the CPU, independently of the device.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        operands = [x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg])]
        if name not in ("to", "copy_") and any(isinstance(x, Tensor) and x.device.type != "cpu" for x in operands):
            # The output of an in-place operation is not transferred, because the write would go to the copy.
            output_count = int(name.startswith(("__set", "__i")) or (name.endswith("_") and not name.endswith("__")))
            args = (*args[:output_count], *map(self._transfer, args[output_count:]))
        return func(*args, **(kwargs or {}))

    def _transfer(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._transfer, value))
        return value.to(self.device) if isinstance(value, Tensor) else value


@compiled
def _transpose(source: NDArray[np.float64], destination: NDArray[np.floating]) -> bool:
    """Copy `source` [dates, paths] into `destination` [paths, dates], and return whether all values are finite."""
    is_finite = True
    for path in range(source.shape[1]):
        for date in range(source.shape[0]):
            destination[path, date] = value = destination.dtype.type(source[date, path])
            is_finite &= bool(abs(value) < math.inf)
    return is_finite
