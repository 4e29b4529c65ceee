"""The fused CPU kernel matches PyTorch, or falls back to the plain path with a reason."""

import dataclasses
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as nn

from cases import ELEMENTARY, LAYERS, apply_gate, check_elementary_functions, make_network
from hedgerow_worker.cache import get_cache_directory
from hedgerow_worker.kernels import selection
from hedgerow_worker.kernels.fused import FusedKernel
from hedgerow_worker.kernels.plain import PlainKernel
from hedgerow_worker.kernels.selection import measure_error, select_kernel
from hedgerow_worker.kernels.simd import pointwise
from hedgerow_worker.kernels.simd.machine import Processor, detect_host
from hedgerow_worker.kernels.simd.program import Program
from hedgerow_worker.kernels.tracing import trace_recurrence
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.policies.base import Mode
from hedgerow_worker.learning.rollout import Rollout

CPU = torch.device("cpu")
TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-11}


@pytest.mark.parametrize("name", LAYERS)
def test_operations_and_their_adjoints_match_pytorch(name):
    kernel = select_kernel(make_network(LAYERS[name]), torch.float64, CPU)
    assert isinstance(kernel, FusedKernel), kernel.reason
    assert measure_error(kernel, torch.float64, seed=11) < 1e-11


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("vector_bytes", "registers"), [(16, 16), (16, 32), (32, 16), (64, 32)])
def test_every_lane_width_matches_the_plain_path(dtype, vector_bytes, registers):
    processor = dataclasses.replace(detect_host(), vector_bytes=vector_bytes, registers=registers)
    layer = lambda x, w, i: apply_gate(x, w, i) * (i["u"] > 0.2)  # noqa: E731
    kernel = select_kernel(make_network(layer, width=13, per_date=True), dtype, CPU, processor)
    assert isinstance(kernel, FusedKernel), kernel.reason
    assert measure_error(kernel, dtype, seed=12) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("dtype", "vector_bytes", "registers"), [(torch.float32, 32, 16), (torch.float32, 64, 32), (torch.float64, 16, 32)]
)
def test_wide_layers_match_with_packing_transposition_and_doubled_tiles(dtype, vector_bytes, registers):
    processor = dataclasses.replace(detect_host(), vector_bytes=vector_bytes, registers=registers)
    rollout = Rollout.from_config(Config.from_fields({"policy": {"hidden_width": 187}}))
    kernel = select_kernel(
        rollout.build_recurrence(frozenset({"marks", "features", "payoffs"}), Mode(True)), dtype, CPU, processor
    )
    assert isinstance(kernel, FusedKernel), kernel.reason
    assert kernel.tile_size == 2 * processor.get_geometry(dtype.itemsize).tile
    assert measure_error(kernel, dtype, seed=12) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("triple", "name", "features", "instruction", "register"),
    [
        ("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma", b"vfmadd", b"%ymm"),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f", b"vfmadd", b"%zmm"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", b"fmla", b".4s"),
        ("arm64-apple-darwin", "apple-m1", "+neon", b"fmla", b".4s"),
    ],
)
def test_cross_compiles_to_each_vector_unit(triple, name, features, instruction, register):
    processor, recurrence = Processor.from_target(triple, name, features), make_network(apply_gate)
    program = Program(recurrence, trace_recurrence(recurrence, torch.float32), processor.get_geometry(4))
    lines = processor.compile(program.build_module(triple), assembly=True).splitlines()
    assert sum(instruction in line and register in line for line in lines) > 50


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda x, w, i: nn.batch_norm(x, None, None, training=True), "operation"),
        (lambda x, w, i: x - x.mean(0), "across paths"),
        (lambda x, w, i: x.flip(0), "flip"),
        (lambda x, w, i: x ** w["s"], "exponent"),
        (lambda x, w, i: x.cumsum(1), "cumsum"),
        (lambda x, w, i: x if x.sum(1)[0] > 0 else -x, "across paths"),
        (lambda x, w, i: x if w["s"] > 0 else -x, "branches"),
        (lambda x, w, i: x @ w["m"].tanh()[:, :7], "matrix of weights"),
    ],
)
def test_unsupported_steps_fall_back_with_a_reason(layer, reason):
    kernel = select_kernel(make_network(layer), torch.float64, CPU)
    assert isinstance(kernel, PlainKernel)
    assert reason in kernel.reason


def test_a_kernel_that_disagrees_with_the_plain_path_is_not_used():
    kernel = select_kernel(make_network(lambda x, w, i: x * (len(x) / 1000)), torch.float64, CPU)
    assert isinstance(kernel, PlainKernel)
    assert "disagreed" in kernel.reason


def test_kernels_are_cached_on_disk_and_a_corrupt_entry_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("HEDGEROW_CACHE_DIR", str(tmp_path))
    recurrence = make_network(lambda x, w, i: x * 1.25)
    select_kernel(recurrence, torch.float32, CPU)
    [file] = (get_cache_directory() / "kernels").iterdir()
    content, inode = file.read_bytes(), file.stat().st_ino
    selection._loaded_kernels.clear()
    select_kernel(recurrence, torch.float32, CPU)
    assert file.stat().st_ino == inode

    file.write_bytes(content[:-100])
    selection._loaded_kernels.clear()
    assert measure_error(select_kernel(recurrence, torch.float32, CPU), torch.float32, seed=5) < 1e-4
    assert file.read_bytes() == content


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_elementary_functions_are_accurate_including_special_values(dtype):
    assert set(ELEMENTARY) <= set(pointwise.OPERATIONS)
    check_elementary_functions(lambda recurrence: select_kernel(recurrence, dtype, CPU), dtype, CPU)


def test_tracing_does_not_load_torch_compile():
    script = """
import sys
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.rollout import Rollout
config = Config.from_fields({"policy_engine": "auto", "trading_costs": [0.1, 0.1]})
assert Rollout.from_config(config).get_fallback_reason() is None
sys.exit("torch._dynamo" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
