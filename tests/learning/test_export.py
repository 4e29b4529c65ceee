"""An exported ONNX model computes the same holdings as the policy."""

from importlib.metadata import EntryPoint

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from hedgerow_worker.errors import RequestError
from hedgerow_worker.kernels.graph import list_ancestors
from hedgerow_worker.kernels.plain import PlainKernel
from hedgerow_worker.kernels.recurrence import Feed, Operands, Recurrence
from hedgerow_worker.kernels.simd.pointwise import OPERATIONS
from hedgerow_worker.kernels.tracing import trace_recurrence
from hedgerow_worker.learning.config import Config
from hedgerow_worker.learning.export import export_onnx, translate_step
from hedgerow_worker.learning.inference import InferenceRunner
from hedgerow_worker.learning.policies import list_engines, plugin
from hedgerow_worker.learning.rollout import ParameterizedPolicy, Rollout
from support import ROOT, compute_relative_error, make_random_problem

TOLERANCE = {"f32": 2e-5, "f64": 1e-12}
GATE = {"small_trade_gate": {"sharpness": 2.0}}
# Engines that are not listed are checked with their defaults.
CASES = [(engine, {}) for engine in list_engines()] + [
    ("auto", {"memory_cells": 2, "include_wealth": True, "anchor_features": [1, -1]}),
    ("volt_shared_lstm_reset", GATE),
    ("published_mlp", {"per_date": True, "batch_norm": {"enabled": True}}),
    ("residual", {"options": {"depth": 1}}),
    ("recurrent", {"memory_cells": 6}),
]


@pytest.fixture(autouse=True)
def example_engines(monkeypatch):
    targets = {"residual": "Residual", "recurrent": "Recurrent", "normalised": "Normalised"}
    entries = {name: EntryPoint(name, f"my_engines:{target}", "hedgerow.engines") for name, target in targets.items()}
    monkeypatch.syspath_prepend(ROOT / "examples/plugin")
    monkeypatch.setattr(plugin, "find_entry_points", lambda: entries)


def make_policy(engine, precision="f64", **policy):
    fields = make_random_problem(0, **policy)[0] | {
        "policy_engine": engine,
        "precision": precision,
        "trading_ends": [4, 3],
    }
    rollout = Rollout.from_config(Config.parse(fields))
    weights = rollout.policy.initialize_weights() + np.random.default_rng(1).normal(0, 0.1, rollout.policy.size)
    return ParameterizedPolicy(rollout, torch.tensor(weights, dtype=rollout.config.dtype))


def create_session(content):
    onnx.checker.check_model(content, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options)


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize(("engine", "settings"), CASES)
def test_onnx_matches_inference_for_every_engine_and_date(engine, settings, precision):
    policy, sharpen = make_policy(engine, precision, **settings), settings is GATE
    session, runner = create_session(export_onnx(policy, sharpen, {})), InferenceRunner(policy.rollout)
    random, dtype = np.random.default_rng(2), policy.weights.numpy().dtype
    for step, paths in enumerate((1, 7, 200, 3)):
        inputs = {
            port.name: random.normal(size=(paths, port.shape[1])).astype(dtype) for port in session.get_inputs()[1:]
        }
        outputs = session.run(None, inputs | {"step": np.array(step)})
        sources = {name.removeprefix("previous_"): values for name, values in inputs.items()}
        expected = runner.infer_holdings(policy, step, sources, sharpen)
        for actual_values, expected_values in zip(outputs, expected.values(), strict=True):
            assert (actual_values.shape, actual_values.dtype) == (expected_values.shape, dtype)
            assert compute_relative_error(actual_values, expected_values) < TOLERANCE[precision]


def test_the_model_declares_its_inputs_and_rejects_a_step_outside_the_horizon():
    minimal = create_session(export_onnx(make_policy("volt_time_mlp"), False, {"version": "7"}))
    assert minimal.get_modelmeta().custom_metadata_map == {"version": "7"}
    assert [port.name for port in minimal.get_inputs()] == ["step", "features", "previous_holdings"]
    for step in (-1, 4):
        with pytest.raises(Exception, match="out of data bounds"):
            minimal.run(
                None, {"step": np.array(step), "features": np.ones((1, 3)), "previous_holdings": np.ones((1, 2))}
            )
    full = create_session(export_onnx(make_policy("auto", memory_cells=2, include_wealth=True), False, {}))
    assert [(port.name, port.shape) for port in full.get_inputs()[3:] + full.get_outputs()] == [
        ("wealth", ["paths", 1]),
        ("memory", ["paths", 5]),
        ("holdings", ["paths", 2]),
        ("next_memory", ["paths", 5]),
    ]


def test_an_untraceable_step_is_rejected_with_the_reason():
    with pytest.raises(RequestError, match=r"policy_engine: cannot be exported to ONNX, because .*batch_norm"):
        export_onnx(make_policy("normalised"), False, {})


def apply_all_operations(weights, constants, inputs, state):
    x, y = inputs["x"], inputs["x"] * constants["c"]
    size, halves, tiny = x.abs() + 0.1, (2 * x).round() / 2, x * 1e-12
    parts = [
        x.exp(),
        x.expm1(),
        size.log(),
        size.log1p(),
        size.sqrt(),
        x.tanh(),
        x.sigmoid(),
        x.erf(),
        x.sin(),
        x.cos(),
    ]
    parts += [-x, x.sign(), x.floor(), x.ceil(), halves.round(), x.long(), x - y, x / size, x * x.sigmoid()]
    parts += [halves < 0, halves <= 0, halves > 0, halves >= 0, halves == 0, halves != 0]
    parts += [
        (x > 0) & (y > 1),
        (x > 0) | (y > 1),
        torch.where(x > y, x, 2),
        x.maximum(y),
        x.minimum(y).clamp(-0.1, 0.7),
    ]
    parts += [tiny.expm1() / tiny, tiny.log1p() / tiny, weights["v"].take(size.clamp_max(5).long())]
    parts += [x.sum(1, True).expand(-1, 6), torch.addmm(weights["v"], x * 0.1, weights["m"].T[:, 1:]).relu()]
    parts += [torch.cat([x[:, 1:], constants["c"][:1].expand(len(x), 1)], 1)]
    return {"all": torch.cat([part.to(x.dtype) for part in parts], 1)}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
def test_every_operation_of_the_graph_language_matches_pytorch(dtype, tolerance):
    width = {"all": 6 * 36}
    recurrence = Recurrence(
        lambda constants, inputs: {},
        apply_all_operations,
        lambda constants, inputs, state: state,
        state=width,
        results=width,
        feeds={"x": Feed("x", 6, None)},
        constants={"c": 6},
        weights={"v": (6,), "m": (7, 6)},
    )
    used = {node.operation for node in list_ancestors(trace_recurrence(recurrence, dtype).step.outputs.values())}
    assert used >= {*OPERATIONS, "take", "row_sum", "product", "slice", "concatenate", "shared", "literal"}
    generator = torch.Generator().manual_seed(0)
    x, weights, constants = (
        2 * torch.randn(size, generator=generator, dtype=dtype) for size in [(99, 6), (48,), (3, 6)]
    )
    session = create_session(translate_step(recurrence, ["x"], weights, constants).SerializeToString())
    expected = PlainKernel(recurrence, "").forward(Operands(1, 99, constants[1:], {"x": x}, weights), 0, 99)["all"]
    [outputs] = session.run(None, {"step": np.array(1), "x": x.numpy()})
    np.testing.assert_allclose(outputs, expected, rtol=tolerance, atol=tolerance)
