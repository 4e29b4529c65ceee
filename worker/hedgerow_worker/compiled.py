"""Decorators that compile functions with Numba, with shared options and a checksummed disk cache."""

import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import caching, serialize

from hedgerow_worker.cache import get_cache_directory, get_source_digest, read_entry, write_entry

# Numba does not detect a change to a callee in another file, so the cache is keyed by all compiled modules.
numba.config.CACHE_DIR = str(get_cache_directory() / "loops" / get_source_digest())

# Division by zero follows IEEE 754. Reference counting is off to avoid contention, so compiled code cannot allocate.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


class _ChecksummedCache(caching.FunctionCache):  # type: ignore[misc]
    """Numba cache with one checksummed file per signature. Numba's index file never recovers from truncation."""

    def _get_path(self, signature: Any, codegen: Any) -> Path:
        key = repr([self._impl.filename_base, numba.__version__, str(signature), codegen.magic_tuple()])
        return Path(self.cache_path, hashlib.sha256(key.encode()).hexdigest())

    def _load_overload(self, signature: Any, context: Any) -> Any:
        content = read_entry(self._get_path(signature, context.codegen()))
        return content and self._impl.rebuild(context, pickle.loads(content))

    def _save_overload(self, signature: Any, result: Any) -> None:
        if self._impl.check_cachable(result):
            write_entry(self._get_path(signature, result.codegen), serialize.dumps(self._impl.reduce(result)))


def compiled[Function: Callable[..., object]](function: Function) -> Function:
    """Compile `function` on first call, into a function that is callable from Python and releases the GIL."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    dispatcher._cache = _ChecksummedCache(function)
    return cast(Function, dispatcher)


def compilable[Function: Callable[..., object]](function: Function) -> Function:
    """Make `function` callable from compiled code. Calls from Python are not compiled, so they accept tensors too."""
    return cast(Function, numba.extending.register_jitable(**_OPTIONS)(function))


def compilable_sums[Function: Callable[..., object]](function: Function) -> Function:
    """Like `compilable`, but let LLVM reassociate sums to vectorize them. The order is fixed for a build."""
    return cast(Function, numba.extending.register_jitable(fastmath={"reassoc", "nsz"}, **_OPTIONS)(function))
