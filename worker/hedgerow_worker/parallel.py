"""Thread pool with dynamic load balancing: a core taken by another process slows a run but never stalls it.

Compiled code uses a lock-free `WorkQueue`: a small int64 array of atomic counters. A leader thread posts numbered
items, which it and any helper threads claim one at a time. The leader makes progress even if no helper starts.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from hedgerow_worker.compiled import compilable

WorkQueue = NDArray[np.int64]

CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREAD_COUNT = max(1, int(os.environ.get("HEDGEROW_THREADS", CORE_COUNT)))

# Indices of the counters, in separate cache lines to avoid false sharing.
_UNCLAIMED, _UNFINISHED, _CLOSED = 0, 16, 32
_MAX_SPINS, _MAX_YIELDS = 2000, 500

_thread = threading.local()
_pool = ThreadPoolExecutor(max(1, THREAD_COUNT - 1), "hedgerow-helper")
_yield_core = types.ExternalFunction("sched_yield", types.int32())
_sleep_microseconds = types.ExternalFunction("usleep", types.int32(types.uint32))


def map_parallel[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply `function`, which should release the GIL, to `items` on all cores. Results are in the order of `items`."""
    if len(items) == 1:
        return [function(items[0])]
    pending, results = enumerate(items), dict[int, Result]()

    def run_items() -> None:
        _thread.is_mapping = True
        try:
            for index, item in pending:
                results[index] = function(item)
        finally:
            _thread.is_mapping = False

    with run_helpers([run_items] * (min(THREAD_COUNT, len(items)) - 1)):
        run_items()
    return [results[index] for index in range(len(items))]


def is_in_parallel_map() -> bool:
    """Return whether this thread is running an item of `map_parallel`, in which case the other cores are busy too."""
    return getattr(_thread, "is_mapping", False)


@contextmanager
def run_helpers(tasks: Iterable[Callable[[], object]]) -> Iterator[None]:
    """Submit `tasks` to the thread pool. On exit, wait for those that started and cancel the rest."""
    futures: list[Future[object]] = [_pool.submit(task) for task in tasks]
    try:
        yield
    finally:
        for future in futures:
            if not future.cancel():
                future.result()


def create_queue() -> WorkQueue:
    """Return an empty, open work queue."""
    return np.zeros(48, np.int64)


def _get_counter(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
    queue = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(queue.data, [arguments[1]])


@intrinsic
def _atomic_load(typing: Any, queue: Any, slot: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.load_atomic(_get_counter(context, builder, signature, arguments), "acquire", 8)

    return types.int64(queue, types.int64), emit


@intrinsic
def _atomic_add(typing: Any, queue: Any, slot: Any, amount: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.atomic_rmw("add", _get_counter(context, builder, signature, arguments), arguments[2], "seq_cst")

    return types.int64(queue, types.int64, types.int64), emit


@intrinsic
def _compare_and_swap(typing: Any, queue: Any, slot: Any, expected: Any, new: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        outcome = builder.cmpxchg(_get_counter(context, builder, signature, arguments), *arguments[2:], "seq_cst")
        return builder.extract_value(outcome, 1)

    return types.boolean(queue, types.int64, types.int64, types.int64), emit


@intrinsic
def call_address(typing: Any, address: Any, arguments: Any) -> Any:
    """Call the void function at `address` with a tuple of integers and addresses."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        words = [builder.extract_value(values[1], index) for index in range(len(arguments))]
        function_type = ir.FunctionType(ir.VoidType(), [word.type for word in words])
        builder.call(builder.inttoptr(values[0], function_type.as_pointer()), words)

    return types.void(types.int64, arguments), emit


@compilable
def post_items(queue: WorkQueue, item_count: int) -> None:
    """Enqueue items 0 to `item_count` - 1. The leader's earlier writes are visible to any thread that claims one."""
    _atomic_add(queue, _UNFINISHED, item_count)
    _atomic_add(queue, _UNCLAIMED, item_count)


@compilable
def claim_item(queue: WorkQueue) -> int:
    """Dequeue an item and return its index, or -1 if the queue is empty. The caller must then call `finish_item`."""
    while True:
        unclaimed: int = _atomic_load(queue, _UNCLAIMED)
        if unclaimed == 0 or _compare_and_swap(queue, _UNCLAIMED, unclaimed, unclaimed - 1):
            return unclaimed - 1


@compilable
def finish_item(queue: WorkQueue) -> None:
    """Mark one claimed item as finished."""
    _atomic_add(queue, _UNFINISHED, -1)


def close_queue(queue: WorkQueue) -> None:
    """Close `queue`, so that `wait_for_item` returns -1 once it is empty."""
    queue[_CLOSED] = 1


@compilable
def wait_until_finished(queue: WorkQueue) -> None:
    """Block until every posted item is finished."""
    attempts = 0
    while _atomic_load(queue, _UNFINISHED) > 0:
        attempts = _back_off(attempts)


@compilable
def wait_for_item(queue: WorkQueue) -> int:
    """Block until an item is claimed and return its index, or return -1 once `queue` is closed."""
    attempts = 0
    while True:
        item = claim_item(queue)
        if item >= 0 or _atomic_load(queue, _CLOSED):
            return item
        attempts = _back_off(attempts)


@compilable
def _back_off(attempts: int) -> int:
    """Spin for about a microsecond of attempts, then yield the core, then sleep. Return the next attempt count."""
    if attempts > _MAX_SPINS + _MAX_YIELDS:
        _sleep_microseconds(50)
    elif attempts > _MAX_SPINS:
        _yield_core()
    return attempts + 1
