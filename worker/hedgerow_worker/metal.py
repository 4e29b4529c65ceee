"""Serialise PyTorch calls on threads that use Metal: its MPS backend crashes if two threads call it at once.

The lock is held for one PyTorch call, so inference waits for an operation of a training job, not for the job. A worker
that never uses Metal pays nothing.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

DEVICE_TYPE = "mps"

_lock = threading.RLock()
_is_in_use = threading.Event()


class _LockingMode(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _lock:
            return func(*args, **(kwargs or {}))


class _ThreadState(threading.local):
    unlocked_scope: contextlib.ExitStack | None = None


_thread = _ThreadState()


@contextlib.contextmanager
def guard_thread() -> Iterator[None]:
    """Enclose one RPC or job. Its PyTorch calls take the lock if Metal is in use, or from `register_device` on."""
    with contextlib.ExitStack() as scope:
        _thread.unlocked_scope = scope
        scope.callback(setattr, _thread, "unlocked_scope", None)
        if _is_in_use.is_set():
            _start_locking()
        yield


def register_device(device: torch.device) -> torch.device:
    """Declare that this thread is about to use `device`, and return it."""
    if device.type == DEVICE_TYPE:
        _is_in_use.set()
        _start_locking()
    return device


def _start_locking() -> None:
    if scope := _thread.unlocked_scope:
        _thread.unlocked_scope = None
        scope.enter_context(_LockingMode())
