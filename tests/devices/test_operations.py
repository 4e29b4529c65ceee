"""Which operations reach a device. The tests use PyTorch's meta device, which has shapes but no values."""

import functools
from importlib.resources import files

import numpy as np
import pytest
import torch
import yaml

from cases import DESK_RULES, ENGINES, prepare_problem
from hedgerow_worker.kernels import cuda_graphs
from hedgerow_worker.kernels.tracing import OperationObserver, list_tensors
from hedgerow_worker.learning import devices, evaluation, training
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.inference import InferenceRunner
from hedgerow_worker.learning.policies import _BUILT_IN
from hedgerow_worker.learning.tensor_updater import TensorUpdater
from hedgerow_worker.progress import Monitor
from support import OBJECTIVES, make_random_problem

META, aten = torch.device("meta"), torch.ops.aten
EXTRAS = ("exercise", "initial_wealth", "initial_holdings", "cash_flows", "tradable")
TRACKED = {"tracking_penalty": {"liability_feature": 0, "threshold_multiple": 1, "coefficient": 1}}
GATED = {"shared_lstm_reset": {"recurrent_activation": "hard_sigmoid"}, "small_trade_gate": {}}
FAMILY = {"family": {"term_features": [1, 2], "log_risk_aversion_feature": 2}, "control_variate": True}
SQUARED, SEMI_SQUARED, CVAR, ENTROPIC = ({"objective": objective} for objective in OBJECTIVES)
CASES = {
    "tracked": (*ENGINES[0], TRACKED | SQUARED),
    "memory": (*ENGINES[1], CVAR),
    "dropout": (*ENGINES[2], SEMI_SQUARED),
    "gate": ("volt_shared_lstm_reset", GATED, ENTROPIC),
    "batch norm": ("published_mlp", {"per_date": True, "batch_norm": {"enabled": True}}, CVAR),
    "family": ("auto", {"anchor_features": [0, -1]}, FAMILY | ENTROPIC),
    "desk": ("auto", {"value_feature": 0}, DESK_RULES | CVAR),
    "actor-critic": ("auto", {}, {"actor_critic": {}} | ENTROPIC),
}


class MetaDevice(OperationObserver):
    """Records the operations that run on the meta device, and returns ones for every read by the host."""

    def __init__(self):
        super().__init__(self._record)
        self.operations, self.dtypes = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            return 1.0
        if func is aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if func is aten.copy_.default and args[1].is_meta and not args[0].is_meta:
            return args[0].fill_(1)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _record(self, operation, *values):
        if on_device := [tensor for tensor in list_tensors(values) if tensor.is_meta]:
            self.operations.add(operation.name().removeprefix("aten::"))
            self.dtypes |= {tensor.dtype for tensor in on_device}
            on_host = [tensor for tensor in list_tensors(values) if not tensor.is_meta]
            assert not on_host or operation in (aten._to_copy.default, aten.copy_.default), operation


@functools.cache
def load_declarations():
    text = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text()
    return {entry["func"].partition("(")[0]: entry for entry in yaml.load(text, yaml.CSafeLoader)}


def is_supported_on_metal(name):
    """Return whether PyTorch declares an MPS kernel or a composite implementation for the operation `name`."""
    entry = load_declarations()[name]
    entry = load_declarations()[entry.get("structured_delegate", name)]
    backends = ", ".join(entry.get("dispatch", ["CompositeImplicitAutograd"])).split(", ")
    return any(backend == "MPS" or backend.startswith("Composite") for backend in backends)


def test_metal_support_is_detected():
    assert is_supported_on_metal("add.Tensor")
    assert not is_supported_on_metal("cudnn_convolution")


def test_every_built_in_engine_is_covered():
    assert {engine for engine, *_ in CASES.values()} == set(_BUILT_IN)


@pytest.mark.parametrize(("name", "has_float64"), [*((name, False) for name in CASES), ("memory", True)])
def test_a_model_stays_on_its_device_and_uses_only_metal_operations(name, has_float64, monkeypatch):
    engine, settings, changes = CASES[name]
    fields, arrays = make_random_problem(0, paths=9, dates=2, extras=EXTRAS, **settings)
    fields |= {"policy_engine": engine, "precision": "f32", "trading_ends": [1, 2]} | changes
    monkeypatch.setattr(Config, "get_device", lambda _: META)
    monkeypatch.setattr(devices, "has_float64", lambda _: has_float64)
    monkeypatch.setattr(training, "REFRESH_UPDATES", 1)
    enqueue, sync_reasons = TensorUpdater._enqueue, []

    def enqueue_checked(*arguments):
        chunks = []
        sync_reasons.append(cuda_graphs.find_capture_blocker(lambda: chunks.extend(enqueue(*arguments))))
        return chunks

    monkeypatch.setattr(TensorUpdater, "_enqueue", enqueue_checked)
    with MetaDevice() as device:
        snapshot, batch = prepare_problem(fields, arrays)
        policy, _ = training.train_policy(
            snapshot.policy, snapshot.train_state, 0, lambda _: (batch, np.inf), (2, 4), None, Monitor()
        )
        evaluation.evaluate_policy(policy, batch, record=True)
        sources = {"features": np.ones((1, 3), "f4"), "holdings": np.ones((1, 2), "f4")}
        InferenceRunner(policy.rollout).infer_holdings(policy, 1, sources, False)

    assert sync_reasons == [None] * (0 if policy.rollout.config.actor_critic else 2), (
        "a run of updates waits for the device"
    )
    assert "addmm" in device.operations
    assert (torch.float64 in device.dtypes) == has_float64
    assert has_float64 or not [used for used in device.operations if not is_supported_on_metal(used)]


@pytest.mark.parametrize(("has_cuda", "expected"), [(True, {"cuda": {"index": 0}}), (False, "cpu")])
def test_the_default_target_is_never_metal(has_cuda, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.get_default_target() == expected
