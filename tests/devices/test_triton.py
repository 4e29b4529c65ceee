"""The generated Triton against the plain path: on a GPU if there is one, and in Triton's interpreter if not."""

import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from cases import DESK_RULES, ENGINES, LAYERS, apply_gate, check_elementary_functions, make_network, prepare_problem
from hedgerow_worker.kernels import noise, selection
from hedgerow_worker.kernels.gpu import kernel as gpu
from hedgerow_worker.kernels.gpu import tiles
from hedgerow_worker.kernels.gpu.program import Program
from hedgerow_worker.kernels.plain import PlainKernel
from hedgerow_worker.kernels.recurrence import Operands, Recurrence
from hedgerow_worker.kernels.selection import load_gpu_kernel, measure_error
from hedgerow_worker.kernels.simd import pointwise
from hedgerow_worker.kernels.tracing import trace_recurrence
from hedgerow_worker.learning import control_variate, evaluation, training
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.inference import InferenceRunner
from hedgerow_worker.market.market import Market
from hedgerow_worker.market.simulation import Simulator
from support import HESTON, JUMPS, OBJECTIVES, ROOT, ROUGH_BERGOMI, compute_relative_error, make_random_problem

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # From NumPy, for values in a tile's padding.
CUDA = torch.device("cuda", 0)


def make_program(recurrence, dtype=torch.float64):
    return Program(recurrence, trace_recurrence(recurrence, dtype), dtype)


def make_kernel(recurrence, dtype, device, **__):
    """Skip validation, so that a wrong kernel fails the test instead of falling back to the plain path."""
    return gpu.GpuKernel(make_program(recurrence, dtype), device)


def test_both_backends_support_the_same_operations():
    assert tiles.OPERATIONS.keys() == pointwise.OPERATIONS.keys()


# The omitted layers decompose into operations that the other layers cover.
@pytest.mark.parametrize("name", [name for name in LAYERS if not name.endswith(("activations", "softmax", "in place"))])
def test_operations_and_their_adjoints_match_pytorch(name, device):
    kernel = make_kernel(make_network(LAYERS[name], width=13), torch.float64, device)
    assert measure_error(kernel.list_variants()[0], torch.float64, seed=11, dates=2) < 1e-11


@pytest.mark.parametrize(("width", "per_date"), [(3, True), (32, False)])
def test_each_geometry_passes_the_check_before_first_use(width, per_date, device):
    kernel = load_gpu_kernel(make_program(make_network(apply_gate, width, per_date), torch.float32), device)
    assert isinstance(kernel, gpu.GpuKernel), kernel.reason


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_elementary_functions_are_accurate_including_special_values(dtype, device):
    check_elementary_functions(lambda recurrence: make_kernel(recurrence, dtype, device), dtype, device, count=100)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_noise_is_bitwise_equal_to_the_plain_path(dtype, device):
    widths = {"narrow": 2, "wide": 11}
    recurrence = Recurrence(
        lambda *_: {}, lambda w, c, inputs, state: state | inputs, lambda *_: {}, {"x": 1}, records=widths, noise=widths
    )
    keys = noise.make_stream_keys(1, "test", 4).view(2, 2)
    operands = Operands(2, 30, torch.zeros(3, 0, dtype=dtype), keys=keys, salt=2**64 - 5, first_path=2**63 - 9)
    actual = make_kernel(recurrence, dtype, device).forward(operands.to(device), 3, 30)
    for name, expected in PlainKernel(recurrence, "forced by the test").forward(operands, 3, 30).items():
        assert torch.equal(actual[name].cpu(), expected)


def test_a_gradient_split_across_launches_matches_the_plain_path(device, monkeypatch):
    monkeypatch.setattr(gpu, "_MAX_PARTIALS", 1)
    kernel = make_kernel(make_network(apply_gate, 9, per_date=True), torch.float64, device).list_variants()[0]
    assert measure_error(kernel, torch.float64, seed=3, dates=2) < 1e-11


@pytest.mark.parametrize("underlying", [HESTON | JUMPS | {"kind": "bates"}, ROUGH_BERGOMI], ids=["bates", "rough"])
def test_simulated_paths_match_the_cpu(underlying, device, monkeypatch):
    market = Market.parse({"dates": 4, "underlyings": [underlying]})
    [expected], _ = Simulator(market, 7).simulate_paths(2**40, 50)

    def select_on_device(recurrence, dtype, _, **__):
        kernel = make_kernel(recurrence, dtype, device)
        forward = kernel.forward
        kernel.forward = lambda operands, *rows: forward(operands.to(device), *rows)
        return kernel

    monkeypatch.setattr(selection, "select_kernel", select_on_device)
    [actual], _ = Simulator(market, 7).simulate_paths(2**40, 50)
    assert actual.keys() == expected.keys()
    for name in expected:
        torch.testing.assert_close(actual[name].cpu(), expected[name], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("index", range(len(ENGINES)))
def test_engines_train_evaluate_and_infer_as_on_the_plain_path(index, device, monkeypatch):
    engine, policy = ENGINES[index]
    extras = ("exercise", "initial_holdings", "cash_flows", "tradable")
    fields, arrays = make_random_problem(index, 21, 2, features=3 + 3 * index, extras=extras, hidden_width=11, **policy)
    fields |= {"policy_engine": engine, "objective": OBJECTIVES[(index + 2) % 4]}
    if engine == "auto":
        fields |= DESK_RULES | {"policy": fields["policy"] | {"value_feature": 0}}

    def compute_outputs():
        snapshot, batch = prepare_problem(fields, arrays)
        batch = batch.with_constant(control_variate.LEVEL, 0.1) if fields["objective"]["kind"] == "entropic" else batch
        weights = snapshot.train_state.weights
        weights += 0.05 * torch.rand(len(weights), generator=torch.Generator().manual_seed(0)).to(weights.device)
        parameterized, train_state, metrics = training.apply_update(snapshot.policy, snapshot.train_state, 3, batch)
        sources = {"features": arrays["features"][:, 1].copy(), "holdings": arrays["initial_holdings"]}
        decision = InferenceRunner(parameterized.rollout).infer_holdings(parameterized, 1, sources, False)
        ledger = evaluation.evaluate_policy(parameterized, batch, record=True)
        return [metrics.losses, train_state.first_moments.cpu(), *ledger.values(), *decision.values()]

    monkeypatch.setattr(
        selection, "select_kernel", lambda recurrence, *_, **__: PlainKernel(recurrence, "forced by the test")
    )
    reference = compute_outputs()
    monkeypatch.setattr(selection, "select_kernel", make_kernel)
    monkeypatch.setattr(Config, "get_device", lambda _: device)
    for actual, expected in zip(compute_outputs(), reference, strict=True):
        assert compute_relative_error(actual, np.asarray(expected)) < 1e-10


def test_a_kernel_that_disagrees_or_cannot_run_is_not_used(device):
    wrong = make_network(lambda x, w, i: x * (len(x) / 1000), width=2)
    kernel = load_gpu_kernel(make_program(dataclasses.replace(wrong, differentiable=False)), device)
    assert isinstance(kernel, PlainKernel)
    assert "disagreed" in kernel.reason

    broken = make_program(make_network(apply_gate))
    broken.source = broken.source.replace("tl.load", "tl.absent")
    assert "Triton could not run it" in load_gpu_kernel(broken, device).reason


@pytest.mark.parametrize(
    ("recurrence", "reason"),
    [(make_network(LAYERS["dropout"], 256), "256 wide"), (make_network(lambda x, w, i: x - x.mean(0)), "across paths")],
)
def test_cuda_falls_back_with_a_reason_and_disables_tf32(recurrence, reason):
    torch.set_float32_matmul_precision("medium")
    assert reason in selection.select_kernel(recurrence, torch.float32, CUDA).reason
    assert reason in selection.get_fallback_reason(recurrence, torch.float32, CUDA)
    assert not torch.backends.cuda.matmul.allow_tf32
    assert not torch.backends.cudnn.allow_tf32


def test_the_kernels_compile_for_an_h100_in_ieee_arithmetic_and_fit_its_registers(device):
    """Runs in a subprocess, since Triton cannot compile in interpreter mode."""
    command = [sys.executable, "-m", "benchmarks.triton_resources", "Width 32", "Heston"]
    table = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    names, _, *lines = (line.strip("| ").split(" | ") for line in table.strip().splitlines())
    assert len(lines) == 5
    for kernel in (dict(zip(names, line, strict=True)) for line in lines):
        assert kernel["TF32"] == "False"
        assert int(kernel["Stack (bytes)"]) <= 64
        assert int(kernel["Shared (bytes)"]) <= 48 * 1024
