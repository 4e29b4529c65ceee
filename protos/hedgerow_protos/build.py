"""Identify the code that computes results, so that a stored result is reused only by the build that made it."""

import functools
import hashlib
import importlib.metadata
import importlib.util
from pathlib import Path

_PACKAGES = ("hedgerow_protos", "hedgerow_worker", "hedgerow")
_LIBRARIES = ("torch", "numba", "llvmlite", "numpy", "scipy", "arch")


def get_library_versions() -> dict[str, str]:
    """Return the versions of the numerical libraries that are installed."""
    return {name: importlib.metadata.version(name) for name in _LIBRARIES if importlib.util.find_spec(name)}


@functools.cache
def compute_build_id() -> str:
    """Return a hash of Hedgerow's installed source and data files, and of the numerical libraries' versions."""
    digest = hashlib.sha256(repr(get_library_versions()).encode())
    for spec in filter(None, map(importlib.util.find_spec, _PACKAGES)):
        for path in sorted(Path(spec.origin or "").parent.rglob("*")):
            if path.suffix in (".py", ".json"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
