"""Recurrences and training problems that every kind of kernel is tested on."""

import math

import numpy as np
import torch
from torch.nn import functional as nn

from hedgerow_worker.kernels.recurrence import Feed, Operands, Recurrence
from hedgerow_worker.learning import training
from hedgerow_worker.learning.config import Config
from hedgerow_worker.progress import Monitor
from hedgerow_worker.store import batches
from hedgerow_worker.store.snapshot import Snapshot
from support import OBJECTIVES, make_random_problem

ELEMENTARY = ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "sqrt", "round"]
DESK_RULES = {
    "trading_rules": [{"max_trade": 0.4, "lot_size": 0.01, "bid_ask": 0.01}, {"min_holding": -0.3, "fixed_cost": 0.01}],
    "borrowing_growth": [1.03, 1.03],
    "tracking_limit": {"limit": 0.5},
}
"""For two instruments and two dates, with a `value_feature`."""
ENGINES = [
    ("volt_time_mlp", {"include_wealth": True}),
    ("auto", {"memory_cells": 3, "include_wealth": True}),
    (
        "volt_shared_lstm_reset",
        {"shared_lstm_reset": {"dropout_probability": 0.2}, "small_trade_gate": {"sharpness": 5}},
    ),
]


def make_network(middle_layer, width=7, per_date=False):
    """Return a small recurrent network with `middle_layer(hidden, weights, inputs)` between two linear layers."""

    def step(weights, constants, inputs, state):
        row = torch.cat([inputs["x"] * constants["c"], state["h"]], 1)
        hidden = middle_layer(nn.linear(row, weights["a"], weights["b"]), weights, inputs)
        holdings = hidden @ weights["z"]
        return {
            "h": holdings,
            "total": state["total"] + (holdings * (inputs["ahead"] - inputs["x"])[:, :2]).sum(1, True),
        }

    return Recurrence(
        begin=lambda constants, inputs: {"total": inputs["start"]},
        step=step,
        finish=lambda constants, inputs, state: {"loss": state["total"] ** 2 + state["h"].abs().sum(1, True)},
        state={"h": 2, "total": 1},
        results={"loss": 1},
        records={"h": 2},
        feeds={"x": Feed("x", 3), "ahead": Feed("x", 3, 1), "start": Feed("start", 1, None)},
        noise={"u": width},
        constants={"c": 3},
        weights={"a": (width, 5), "b": (width,), "z": (width, 2), "m": (width, 2 * width), "v": (width,), "s": ()},
        per_date_weights=per_date,
        differentiable=True,
    )


def apply_gate(x, w, _):
    left, right = (x @ w["m"]).chunk(2, 1)
    return left.sigmoid() * right.tanh()


LAYERS = {
    "relu in place": lambda x, w, i: nn.relu(x, inplace=True),
    "smooth activations": lambda x, w, i: nn.silu(x) + nn.gelu(x) + nn.gelu(x, approximate="tanh") + nn.mish(x),
    "kinked activations": lambda x, w, i: nn.elu(x) + nn.leaky_relu(x) + nn.hardswish(x) + nn.hardtanh(x),
    "softplus and softmax": lambda x, w, i: nn.softplus(x) + x.softmax(1),
    "layer norm": lambda x, w, i: nn.layer_norm(x, x.shape[1:], w["v"], w["b"]),
    "gates": apply_gate,
    "sliced weights": lambda x, w, i: (x @ w["m"][:, 3:][:, : x.shape[1]]).tanh() + x @ w["m"][:, : x.shape[1]].T,
    "computed vectors": lambda x, w, i: (x - w["s"] * 2) * w["v"].exp() / (1 + w["s"] ** 2),
    "dropout": lambda x, w, i: torch.where(i["u"] >= 0.5, 2 * x, 0),
    "powers": lambda x, w, i: (1 + x * x).rsqrt() + (x.abs() + 1) ** 0.3 + x.sin() * x.cos() + x.exp().log1p(),
    "bounds": lambda x, w, i: torch.maximum(x, w["v"]).clamp(-0.2, 0.4) + x.clamp(x.mean(1, True), None),
    "joins": lambda x, w, i: torch.cat([(y := x.tanh())[:, -2:], y[:, 1:-1]], 1) * y[:, :1],
    "columns": lambda x, w, i: (
        torch.stack([column * x[:, -1] for column in x.unbind(1)], 1) * torch.tensor([1.0, 2, 3] * 9)[: x.shape[1]]
    ),
}


def check_elementary_functions(create_kernel, dtype, device, count=4000):
    """Compare a kernel's elementary functions with PyTorch's in float64, including at non-finite arguments."""
    recurrence = Recurrence(
        begin=lambda constants, inputs: {},
        step=lambda weights, constants, inputs, state: state,
        finish=lambda constants, inputs, state: {name: getattr(torch, name)(inputs["x"]) for name in ELEMENTARY},
        state={"unused": 1},
        results=dict.fromkeys(ELEMENTARY, 1),
        feeds={"x": Feed("x", 1, None)},
    )
    sizes = torch.logspace(-30, math.log10(80), count, dtype=dtype)
    x = torch.cat([sizes, -sizes, torch.tensor([0, -1, 1000, -1000, math.inf, -math.inf, math.nan], dtype=dtype)])
    operands = Operands(1, len(x), torch.zeros(2, 0, dtype=dtype), {"x": x[:, None]})
    results = create_kernel(recurrence).forward(operands.to(device), 0, len(x))
    error = 8 * torch.finfo(dtype).eps
    for name in ELEMENTARY:
        floor = error if name in ("erf", "sin", "cos") else 0
        expected = getattr(torch, name)(x.double()).to(dtype)
        torch.testing.assert_close(
            results[name][:, 0].cpu(), expected, rtol=error, atol=floor, equal_nan=True, msg=name
        )


def make_random_case(seed, precision):
    """Return configuration fields and arrays whose engine, objective, sizes and optional inputs depend on `seed`."""
    random, (engine, policy) = np.random.default_rng(seed), ENGINES[seed % 3]
    sizes = dict(
        zip(
            ("paths", "dates", "features", "instruments", "hidden_width"),
            random.integers(1, [400, 9, 12, 7, 40]).tolist(),
            strict=True,
        )
    )
    extras = [
        name
        for name in ("exercise", "initial_wealth", "initial_holdings", "cash_flows", "tradable")
        if random.random() < 0.5
    ]
    fields, arrays = make_random_problem(seed, extras=extras, **sizes, **policy)
    return fields | {"policy_engine": engine, "precision": precision, "objective": OBJECTIVES[seed % 4]}, arrays


def prepare_problem(fields, arrays):
    """Return the initial snapshot of the configuration `fields`, and `arrays` as a batch on its device."""
    config = Config.from_fields(fields)
    arrays = {name: value.astype(float) if isinstance(value, np.ndarray) else value for name, value in arrays.items()}
    return Snapshot.from_config(config), batches.build_batch(config, len(arrays["marks"]), arrays)[0].to(
        config.get_device()
    )


def train_snapshot(snapshot, batch, updates, batch_paths):
    """Train on `batch` from version 5, and return the policy and the `Training`."""
    return training.train_policy(
        snapshot.policy, snapshot.train_state, 5, lambda _: (batch, np.inf), (updates, batch_paths), None, Monitor()
    )


def split_parameters(policy, weights):
    """Return the flat `weights` as one array for each parameter, which is the scalar reference's format."""
    network = policy.rollout.policy
    return [network.get_parameter(weights, name).numpy() for name in network.parameters]
