"""Disk cache of compiled code. A missing, corrupt or unwritable entry only causes a recompilation."""

import functools
import hashlib
import logging
import os
from pathlib import Path

import platformdirs

from hedgerow_protos.atomic_write import write_atomic

_DIGEST_BYTES = hashlib.sha256().digest_size

_log = logging.getLogger(__name__)


def get_cache_directory() -> Path:
    """Return `HEDGEROW_CACHE_DIR`, or the platform's user cache directory if it is unset."""
    return Path(os.environ.get("HEDGEROW_CACHE_DIR") or platformdirs.user_cache_dir("hedgerow"))


@functools.cache
def get_source_digest() -> str:
    """Return a hash of the modules that define compiled code, so that an edit or an upgrade invalidates the cache.

    The modules are selected by name: those that import `compiled.py`, and those under `kernels/`.
    """
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        if b"hedgerow_worker.compiled" in (source := path.read_bytes()) or "kernels" in path.parts[-3:]:
            digest.update(source)
    return digest.hexdigest()[:16]


def read_entry(path: Path) -> bytes | None:
    """Return the content at `path`, or None if it is missing or fails its checksum. Corrupt code would crash."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == checksum else None


def write_entry(path: Path, content: bytes) -> None:
    """Write `content` with its SHA-256 checksum to `path` atomically. An `OSError` is logged, not raised."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, hashlib.sha256(content).digest() + content)
    except OSError as error:
        _log.warning("Compiled code could not be cached, so it will be compiled again next time: %s", error)
