"""Atomic file replacement, and syncing to the disk."""

import contextlib
import fcntl
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that atomically replaces `path` if the block succeeds, and is deleted otherwise."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary.open("wb") as file:
            yield file
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomic(path: Path, content: bytes, *, durable: bool = False) -> None:
    """Atomically replace `path` by `content`. If `durable`, sync the file before the rename and its directory after."""
    with open_atomic(path) as file:
        file.write(content)
        if durable:
            file.flush()
            sync_descriptor(file.fileno())
    if durable:
        sync_path(path.parent)


def sync_descriptor(descriptor: int) -> None:
    """Return once the data would survive a power failure. On macOS, `fsync` leaves it in the drive's cache."""
    if command := getattr(fcntl, "F_FULLFSYNC", None):
        with contextlib.suppress(OSError):  # Network file systems support only `fsync`.
            fcntl.fcntl(descriptor, command)
            return
    os.fsync(descriptor)


def sync_path(path: Path) -> None:
    """Apply `sync_descriptor` to a file or a directory."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)
