"""Select the kernel for a recurrence. Generated code is validated against the plain path before use or caching."""

import functools
import hashlib
import logging
import math
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field

import llvmlite
import torch
from torch import Tensor

from hedgerow_worker.cache import get_cache_directory, get_source_digest, read_entry, write_entry
from hedgerow_worker.kernels.fused import FusedKernel
from hedgerow_worker.kernels.gpu.kernel import GpuKernel
from hedgerow_worker.kernels.gpu.program import Program as GpuProgram
from hedgerow_worker.kernels.graph import NotLowerableError
from hedgerow_worker.kernels.plain import PlainKernel
from hedgerow_worker.kernels.recurrence import Operands, Recurrence
from hedgerow_worker.kernels.simd.machine import Processor, detect_host
from hedgerow_worker.kernels.simd.program import Program
from hedgerow_worker.kernels.tracing import Trace, trace_recurrence

Kernel = FusedKernel | GpuKernel | PlainKernel

_CHECK_TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-9}
_MAX_CACHED = 128
_MISMATCH_REASON = "its fused kernel disagreed with the plain path"
_log = logging.getLogger(__name__)
_loaded_kernels: weakref.WeakValueDictionary[str, Kernel] = weakref.WeakValueDictionary()
_recent_kernels: deque[Kernel] = deque(maxlen=_MAX_CACHED)  # Outlive their last model.
_build_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


def get_fallback_reason(
    recurrence: Recurrence, dtype: torch.dtype, device: torch.device, cache_key: Hashable = None
) -> str | None:
    """Return why `recurrence` cannot be lowered, or None, without compiling it. An error in the step propagates."""
    if not isinstance(lowered := _lower(recurrence, dtype, device.type, cache_key), str):
        return None
    # Tracing stopped early, so the rest of the step has not been executed yet.
    operands = _draw_operands(recurrence, dtype, paths=8, seed=0)
    PlainKernel(recurrence, lowered).compute_gradient(operands, torch.arange(operands.paths), torch.ones_like)
    return lowered


def select_kernel(
    recurrence: Recurrence,
    dtype: torch.dtype,
    device: torch.device,
    processor: Processor | None = None,
    cache_key: Hashable = None,
) -> Kernel:
    """Return a validated fused kernel for `recurrence` on `device`, or a `PlainKernel` with the reason.

    Recurrences with equal `cache_key` and `dtype` are assumed identical, and are traced only once. `processor` defaults
    to the host's.
    """
    if device.type == "cuda":
        _disable_tf32()
    lowered = _lower(recurrence, dtype, device.type, cache_key)
    if isinstance(lowered, str):
        return PlainKernel(recurrence, lowered)
    if isinstance(lowered, GpuProgram):
        return load_gpu_kernel(lowered, device)
    processor = processor or detect_host()
    key = _hash_kernel(recurrence, lowered, dtype, processor)
    with _build_locks[key]:
        if (loaded := _loaded_kernels.get(key)) is not None:
            return loaded
        program = Program(recurrence, lowered, processor.get_geometry(dtype.itemsize))
        path = get_cache_directory() / "kernels" / key
        cached = read_entry(path)
        object_file = cached or processor.compile(program.build_module(processor.triple))
        kernel = FusedKernel(program, processor, object_file)
        if not cached:
            if not _is_accurate(kernel, dtype):
                return _fall_back(recurrence, _MISMATCH_REASON)
            write_entry(path, object_file)
        _loaded_kernels[key] = kernel
        _recent_kernels.append(kernel)
        return kernel


def load_gpu_kernel(program: GpuProgram, device: torch.device) -> Kernel:
    """Return a validated `GpuKernel`, or a `PlainKernel` if Triton fails or the results differ.

    Triton caches the binaries. Each process validates them again, since the GPU or its driver may have changed.
    """
    key = _hash_kernel(program.recurrence, program.trace, program.dtype, device)
    with _build_locks[key]:
        if (loaded := _loaded_kernels.get(key)) is not None:
            return loaded
        try:
            kernel = GpuKernel(program, device)
            if not all(_is_accurate(variant, program.dtype) for variant in kernel.list_variants()):
                return _fall_back(program.recurrence, _MISMATCH_REASON)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton may be absent, or lack a C compiler, this GPU or enough shared memory.
            cause = "".join(str(error).strip().splitlines()[-1:])
            return _fall_back(program.recurrence, f"Triton could not run it ({type(error).__name__}: {cause})")
        _loaded_kernels[key] = kernel
        return kernel


def measure_error(kernel: FusedKernel | GpuKernel, dtype: torch.dtype, seed: int, dates: int = 3) -> float:
    """Return the largest relative error, in norm, of any output or gradient of `kernel` against the plain path.

    The operands are random, with two full tiles of paths and a partial one.
    """
    sample = _draw_operands(kernel.recurrence, dtype, 2 * kernel.tile_size + 5, seed, dates)

    def run_kernel(candidate: Kernel, operands: Operands) -> list[Tensor]:
        rows = torch.arange(operands.paths, device=operands.constants.device)
        outputs = list(candidate.forward(operands, 0, operands.paths).values())
        if kernel.recurrence.differentiable:
            outputs.append(candidate.compute_gradient(operands, rows, lambda _: 1 + (rows % 3).to(dtype))[1])
        return [tensor.cpu().double().nan_to_num(0, 0, 0) for tensor in outputs]

    outputs = run_kernel(kernel, sample.to(kernel.device) if isinstance(kernel, GpuKernel) else sample)
    pairs = zip(outputs, run_kernel(PlainKernel(kernel.recurrence, "it is the reference"), sample), strict=True)
    return max(float((fused - plain).norm() / plain.norm().clamp_min(1e-30)) for fused, plain in pairs)


def _is_accurate(kernel: FusedKernel | GpuKernel, dtype: torch.dtype) -> bool:
    """Return whether any of six samples is within tolerance: rounding can cross a kink or dominate a zero gradient."""
    return any(measure_error(kernel, dtype, seed) <= _CHECK_TOLERANCE[dtype] for seed in range(6))


def _fall_back(recurrence: Recurrence, reason: str) -> PlainKernel:
    _log.warning("A step will run on the plain path, because %s.", reason)
    return PlainKernel(recurrence, reason)


def _lower(recurrence: Recurrence, dtype: torch.dtype, kind: str, cache_key: Hashable) -> Trace | GpuProgram | str:
    """Return the trace for the CPU or the program for CUDA, or else the reason why there is none."""
    if kind not in ("cpu", "cuda"):
        return "fused kernels run on the CPU and on CUDA only"
    try:
        keyed = _KeyedRecurrence(cache_key, recurrence)
        traced = _trace_cached(keyed, dtype) if cache_key else trace_recurrence(recurrence, dtype)
        return traced if kind == "cpu" else GpuProgram(recurrence, traced, dtype)
    except NotLowerableError as error:
        return str(error)


@dataclass(frozen=True)
class _KeyedRecurrence:
    key: Hashable
    recurrence: Recurrence = field(compare=False)


@functools.lru_cache(maxsize=_MAX_CACHED)
def _trace_cached(keyed: _KeyedRecurrence, dtype: torch.dtype) -> Trace:
    return trace_recurrence(keyed.recurrence, dtype)


def _disable_tf32() -> None:
    """cuDNN rounds float32 to a 10-bit mantissa by default, and importing a plug-in may enable that in cuBLAS."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False


def _draw_operands(recurrence: Recurrence, dtype: torch.dtype, paths: int, seed: int, dates: int = 3) -> Operands:
    generator = torch.Generator().manual_seed(seed)

    def draw_positive(name: str, *shape: int) -> Tensor:
        draws = torch.rand(shape, generator=generator, dtype=dtype)
        return (draws * (dates + 1)).floor() if name in recurrence.integer_inputs else 0.25 + 0.75 * draws

    def draw_weight(name: str, shape: tuple[int, ...]) -> Tensor:
        draws = draw_positive(name, dates if recurrence.per_date_weights else 1, math.prod(shape))
        return draws if name in recurrence.frozen else (draws - 0.6) * 4 / math.sqrt(max(shape, default=1))

    empty = torch.empty(0, dtype=dtype)
    constants = [draw_positive(name, dates + 1, width) for name, width in recurrence.constants.items()]
    return Operands(
        dates,
        paths,
        constants=torch.cat([empty, *constants], 1),
        sources={
            name: draw_positive(name, paths, feed.width * (1 if feed.lead is None else dates + 1))
            for name, feed in recurrence.sources.items()
        },
        weights=torch.cat([empty, *(draw_weight(*item) for item in recurrence.weights.items())], -1).flatten(),
        keys=torch.randint(2**62, (dates, len(recurrence.noise)), generator=generator),
        salt=2**63 + seed,
        first_path=2**40,
    )


def _hash_kernel(recurrence: Recurrence, traced: Trace, dtype: torch.dtype, processor: Processor | torch.device) -> str:
    fields = {name: value for name, value in vars(recurrence).items() if name in Recurrence.__dataclass_fields__}
    values = [value for value in fields.values() if not callable(value)]
    layout = [sorted(value) if isinstance(value, frozenset) else value for value in values]
    versions = [get_source_digest(), llvmlite.__version__, torch.__version__]
    return hashlib.sha256(repr([layout, traced.digest, dtype, processor, versions]).encode()).hexdigest()
