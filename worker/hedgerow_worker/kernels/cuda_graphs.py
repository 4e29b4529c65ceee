"""CUDA graph capture: record the kernel launches of a function once, and replay them without Python."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from hedgerow_worker.kernels.tracing import OperationObserver, list_tensors

# A capture owns the device's random generator, so a concurrent draw on another thread would fail.
_capture_lock = threading.RLock()


def is_supported(device: torch.device) -> bool:
    """Return whether `device` supports graph capture."""
    return device.type == "cuda"


def block_captures(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Return a context manager that blocks captures on `device`, for code that may use PyTorch's random generator."""
    return _capture_lock if is_supported(device) else contextlib.nullcontext()


def find_capture_blocker(function: Callable[[], object]) -> str | None:
    """Call `function`, and return why a graph replay would differ from a second call, or None if it would not."""
    reasons: list[str | None] = []
    with OperationObserver(lambda *call: reasons.append(_diagnose_operation(*call))):
        function()
    return next(filter(None, reasons), None)


def _diagnose_operation(operation: Any, arguments: Any, options: Any, result: Any) -> str | None:
    name, tags = operation.overloadpacket.__name__, operation.tags
    if torch.Tag.nondeterministic_seeded in tags:
        return "it draws from PyTorch's generator"
    synchronizes = torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
    if name.startswith("index") and isinstance(arguments[1], list | tuple):  # Only a mask gives a dynamic shape.
        synchronizes = any(index.dtype is torch.bool for index in list_tensors(arguments[1]))
    if synchronizes:
        return f"the operation {name} waits for the device"
    # Except in a copy, a CPU scalar is passed by value and needs no transfer.
    tensors = [tensor for tensor in list_tensors((arguments, result)) if tensor.dim() or "copy" in name]
    if name == "lift_fresh" or len({tensor.device for tensor in tensors}) > 1:
        return "it copies data between the host and the device"
    return None


def capture_graph(function: Callable[[], object], device: torch.device) -> Callable[[], None]:
    """Capture `function` without executing its kernels, and return a function that replays them.

    This thread must have called `function` before, to initialize the libraries that it uses. Replays run on the
    caller's stream, like all other work, so graphs never race for a library's workspace.
    """
    graph = torch.cuda.CUDAGraph()
    # `torch.cuda.graph` would leave this thread on the capturing stream if the capture failed.
    with _capture_lock, torch.cuda.device(device), torch.cuda.stream(_get_capture_stream(device)):
        torch.cuda.empty_cache()  # Frees the memory of earlier graphs, which is impossible during a capture.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            function()
        finally:
            graph.capture_end()
    return graph.replay


@functools.cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
