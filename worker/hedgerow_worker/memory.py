"""Allocator tuning, aligned allocation, and admission control against the worker's memory limit."""

import ctypes
import math
import platform
import threading
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import DTypeLike, NDArray

from hedgerow_worker.errors import Reason, RequestError

_MAX_UNCHECKED_BYTES, _CACHE_LINE_BYTES = 16 << 20, 64
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# Of physical memory or the cgroup limit. The rest is for small, short-lived allocations, which are not tracked.
_DEFAULT_FRACTION = 0.85
_CGROUP_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def reuse_freed_blocks() -> None:
    """Raise glibc's mmap and trim thresholds. By default it unmaps freed arrays, and the next allocation faults the
    pages in again.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 32 << 20)


def release_freed_blocks() -> None:
    """Return glibc's free blocks to the operating system, so that a deletion lowers the resident set size."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return an uninitialized array aligned to a cache line. Unlike PyTorch, NumPy requests huge pages, which fault in
    much faster.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _CACHE_LINE_BYTES, np.uint8)
    return raw[-raw.ctypes.data % _CACHE_LINE_BYTES :][:size].view(dtype).reshape(shape)


class MemoryBudget:
    """Admits an allocation if it fits in `limit` bytes with the resident set and other threads' reservations."""

    def __init__(self) -> None:
        limits = [int(text) for path in _CGROUP_LIMITS if path.exists() and (text := path.read_text().strip()) != "max"]
        self.limit = int(_DEFAULT_FRACTION * min([psutil.virtual_memory().total, *limits]))
        self._process, self._lock = psutil.Process(), threading.Lock()
        # Bytes by thread id. Pages become resident when written, which a thread does before its next request.
        self._reserved: dict[int, float] = {}

    def __enter__(self) -> None:
        """Keep this thread's most recent `require` reserved until the block exits."""
        with self._lock:
            self._reserved[threading.get_ident()] = 0

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reserved.pop(threading.get_ident(), None)

    def require(self, field: str, size: float) -> None:
        """Raise `RequestError` on `field` unless `size` more bytes fit after releasing the allocator's free blocks."""
        try:
            self._reserve(field, size)
        except RequestError:
            release_freed_blocks()
            self._reserve(field, size)

    def _reserve(self, field: str, size: float) -> None:
        thread_id = threading.get_ident()
        headroom = self.limit - self._process.memory_info().rss
        if size > _MAX_UNCHECKED_BYTES:
            headroom = min(headroom, psutil.virtual_memory().available)
        with self._lock:
            reserved = sum(amount for owner_id, amount in self._reserved.items() if owner_id != thread_id)
            free = max(0, headroom - reserved)
            if size > free:
                cause = f"needs {size / 2**30:.3g} GiB of memory and {free / 2**30:.3g} GiB is free"
                raise RequestError(field, f"{cause}; --max-memory is {self.limit / 2**30:.3g} GiB", Reason.LIMIT)
            if thread_id in self._reserved:
                self._reserved[thread_id] = size


budget = MemoryBudget()


def require_memory(field: str, size: float) -> None:
    """Raise `RequestError` on `field` if `size` more bytes do not fit. Sizes up to 16 MiB are not checked.

    For data that stays resident, call `budget.require`, which checks any size.
    """
    if size > _MAX_UNCHECKED_BYTES:
        budget.require(field, size)
