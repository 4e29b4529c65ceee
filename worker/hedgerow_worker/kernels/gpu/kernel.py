"""Launch a recurrence's Triton kernels. No call synchronizes with the device, so a CUDA graph can capture any."""

import copy
import functools
import hashlib
import linecache
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hedgerow_worker.cache import get_cache_directory
from hedgerow_worker.kernels.gpu.program import ALIGNED_POINTERS, Geometry, Program
from hedgerow_worker.kernels.noise import to_i64
from hedgerow_worker.kernels.recurrence import LOSS, Operands, SparseSeeder, make_spans

# One stage, since the dates depend on each other and there is no long stream of loads to pipeline.
LAUNCH_OPTIONS = {"num_stages": 1, "enable_fp_fusion": True}
# A larger block is faster once there are enough blocks to occupy nearly every multiprocessor of a large GPU.
_MIN_PROGRAMS = 128
_MAX_PARTIALS = 1 << 27


def build_functions(program: Program) -> dict[str, Any]:
    """Return the Triton functions of `program` by name. Specialization on argument values is disabled, so each has one
    binary per geometry: the one that was validated.
    """
    import triton  # Installed only with PyTorch's CUDA builds.
    import triton.language as tl
    from triton.language.extra import libdevice

    os.environ.setdefault("TRITON_CACHE_DIR", str(get_cache_directory() / "triton"))
    # Triton reads a function's source through `inspect`, which consults `linecache`.
    filename = f"<hedgerow kernel {hashlib.sha256(program.source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = len(program.source), None, program.source.splitlines(keepends=True), filename
    namespace = {"__name__": __name__, "tl": tl, "libdevice": libdevice}
    exec(compile(program.source, filename, "exec"), namespace)
    return {
        name: triton.jit(namespace[name], do_not_specialize=[key for key in parameters if key not in ALIGNED_POINTERS])
        for name, parameters in program.parameters.items()
    }


class GpuKernel:
    """The kernels that `gpu.program` describes, with the methods of `PlainKernel`."""

    def __init__(self, program: Program, device: torch.device) -> None:
        self.recurrence, self.program, self.device = program.recurrence, program, device
        self.geometries = program.geometries
        self._functions = build_functions(program)
        self._packing = program.packing.indices.to(device)
        if self.recurrence.differentiable:
            self._slots = program.map_weight_slots().to(device)

    @property
    def tile_size(self) -> int:
        """The number of paths in the largest block."""
        return self.geometries[-1].paths

    def list_variants(self) -> list[GpuKernel]:
        """Return one copy per geometry, which uses that geometry for any path count."""
        variants = [copy.copy(self) for _ in self.geometries]
        for variant, geometry in zip(variants, self.geometries, strict=True):
            variant.geometries = [geometry]
        return variants

    def forward(self, operands: Operands, start: int, stop: int) -> dict[str, Tensor]:
        """Return results [paths, width] and records [paths, dates, width] for the paths in `range(start, stop)`."""
        return self._forward(self._build_arguments(operands, torch.arange(start, stop, device=self.device)))

    def compute_gradient(
        self, operands: Operands, rows: Tensor, compute_seeds: Callable[[Tensor], Tensor]
    ) -> tuple[dict[str, Tensor], Tensor]:
        """See `PlainKernel.compute_gradient`."""
        return self.compute_sparse_gradient(operands, rows, lambda losses: (None, compute_seeds(losses)))

    def compute_sparse_gradient(
        self, operands: Operands, rows: Tensor, compute_seeds: SparseSeeder
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Like `compute_gradient`, but run the backward pass only on the paths that `compute_seeds` selects."""
        arguments = self._build_arguments(operands, rows)
        results = self._forward(arguments)
        indices, seeds = compute_seeds(results[LOSS][:, 0])
        indices = torch.arange(len(rows), device=self.device) if indices is None else indices.contiguous()
        seeds = seeds.to(self.program.dtype).contiguous()
        shape = operands.dates if self.recurrence.per_date_weights else 1, self.program.slot_count
        geometry, totals = self._select_geometry(len(indices)), []
        max_paths = max(1, _MAX_PARTIALS // (shape[0] * shape[1])) * geometry.paths
        for first in range(0, len(indices), max_paths):
            count = min(max_paths, len(indices) - first)
            partials = self._allocate(-(-count // geometry.paths), *shape)
            extra = {"picks": indices[first:], "picked": count, "seeds": seeds[first:], "partials": partials}
            self._launch("backward", geometry, count, arguments | extra)
            totals.append(partials.sum(0))
        total = functools.reduce(torch.add, totals)
        return results, functools.reduce(torch.add, (total.index_select(1, slots) for slots in self._slots)).flatten()

    def _forward(self, arguments: dict[str, Any]) -> dict[str, Tensor]:
        program, count, dates = self.program, arguments["count"], arguments["dates"]
        output = self._allocate(program.result_rows + dates * program.record_rows, count)
        self._launch("forward", self._select_geometry(count), count, arguments | {"output": output})
        records = output[program.result_rows :].view(dates, program.record_rows, count).permute(2, 0, 1)
        results = {name: output[span].T for name, span in make_spans(self.recurrence.results).items()}
        return results | {name: records[:, :, span] for name, span in make_spans(self.recurrence.records).items()}

    def _build_arguments(self, operands: Operands, rows: Tensor) -> dict[str, Any]:
        tensors = {"rows": rows, "weights": operands.weights, "constants": operands.constants, "keys": operands.keys}
        arguments: dict[str, Any] = {name: tensor.contiguous() for name, tensor in tensors.items()}
        arguments |= {"count": len(rows), "dates": operands.dates}
        arguments |= {"salt": to_i64(operands.salt), "first_path": to_i64(operands.first_path)}
        for index, name in enumerate(self.recurrence.sources):
            source = operands.sources[name].contiguous()
            arguments |= {f"source{index}": source, f"stride{index}": source.shape[1]}
        if len(self._packing):
            arguments["packed"] = operands.weights.view(-1, self.recurrence.weight_count).index_select(1, self._packing)
        if self.recurrence.differentiable:
            arguments["tape"] = self._allocate(operands.dates + 1, self.program.state_rows, len(rows))
        return arguments

    def _allocate(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.program.dtype, device=self.device)

    def _select_geometry(self, paths: int) -> Geometry:
        candidates = [geometry for geometry in self.geometries if paths >= _MIN_PROGRAMS * geometry.paths]
        return candidates[-1] if candidates else self.geometries[0]

    def _launch(self, name: str, geometry: Geometry, paths: int, arguments: dict[str, Any]) -> None:
        ordered = [arguments[key] for key in self.program.parameters[name]]
        with torch.cuda.device_of(arguments["rows"]):  # Triton launches on the thread's current device.
            launch = self._functions[name][(-(-paths // geometry.paths),)]
            launch(*ordered, BLOCK=geometry.paths, num_warps=geometry.warps, **LAUNCH_OPTIONS)
