"""Scenarios, test data and service helpers shared by the tests."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import psutil
import pytest

ROOT = Path(__file__).parent.parent
CLI_COMMAND = [sys.executable, "-m", "hedgerow"]
MODELS_ROUTE = "/v2/native/models"

OBJECTIVES = [
    {"kind": "squared_loss"},
    {"kind": "semi_squared_loss"},
    {"kind": "cvar", "alpha": 0.7},
    {"kind": "entropic", "risk_aversion": 0.8},
]
GBM = {"kind": "gbm", "volatility": 0.2}
HESTON = {
    "kind": "heston",
    "variance": 0.04,
    "long_run_variance": 0.04,
    "mean_reversion": 1.0,
    "volatility_of_variance": 2.0,
    "correlation": -0.7,
}
JUMPS = {"jump_intensity": 5.0, "jump_mean": -0.05, "jump_volatility": 0.06}
ROUGH_BERGOMI = {
    "kind": "rough_bergomi",
    "variance": 0.05,
    "hurst": 0.1,
    "volatility_of_variance": 1.9,
    "correlation": -0.8,
}
SHORT_CALL = {"kind": "european", "right": "call", "strike": 100, "quantity": -1}


def make_scenario(*underlyings, book=(SHORT_CALL,), hedges=None, observe=None, **market):
    """Return a scenario with 10 dates and, by default, one short call. `market` overrides fields of the market."""
    fields = {"market": {"dates": 10, **market, "underlyings": list(underlyings)}, "book": list(book)}
    return fields | {"hedges": hedges, "observe": observe}


class Service:
    """Runs `hedgerow serve` on free loopback ports, by default with a temporary state directory.

    `address` is the HTTP address and `worker` the gRPC address.
    """

    def __init__(self, *arguments, environment=None, log=None, tls=None):
        command = [*CLI_COMMAND, "serve", "--port", "0", "--grpc-port", "0", *map(str, arguments)]
        self.state_directory = tempfile.TemporaryDirectory()
        environment = os.environ | {"HEDGEROW_STATE_DIR": self.state_directory.name} | (environment or {})
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment)
        self.address, self.worker = re.findall(r"127\.0\.0\.1:\d+", self.process.stdout.readline())
        self.url, self.tls = f"{'https' if tls else 'http'}://{self.address}", tls

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate(timeout=40)
        self.state_directory.cleanup()

    @property
    def worker_process(self):
        [worker] = psutil.Process(self.process.pid).children()
        return worker

    def send_http(self, method, route, body=None, headers=None):
        """Send `body`, as JSON unless it is bytes, and return the status code and the parsed response."""
        content = (
            body
            if isinstance(body, bytes | None)
            else json.dumps(body, default=lambda array: array.ravel().tolist()).encode()
        )
        try:
            reply = urllib.request.urlopen(
                urllib.request.Request(self.url + route, content, headers or {}, method=method), context=self.tls
            )
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            assert reply.headers["Content-Type"] == "application/json"
            return reply.status, json.load(reply)

    def request_ok(self, method, route, body=None):
        """Send a request, assert that it succeeds, and return the response without its `ok` key."""
        status, reply = self.send_http(method, route, body)
        assert (status, reply.pop("ok")) == (200, True), reply
        return reply

    def get_metrics(self):
        """Return the Prometheus metrics as text."""
        with urllib.request.urlopen(f"{self.url}/metrics") as reply:
            return reply.read().decode()

    def post_model(self, model_id="m", **fields):
        """Create a model over HTTP and return its status."""
        return self.request_ok("POST", MODELS_ROUTE, {"model_id": model_id, **fields})

    def run_operation(self, operation, model_id="m", **body):
        """POST `body` to the model's `operation`, assert that it succeeds, and return the response."""
        return self.request_ok("POST", f"{MODELS_ROUTE}/{model_id}/{operation}", body)


def find_program(name):
    """Return the path of the executable `name`. If it is not installed, skip the test, or fail it in CI."""
    if not (path := shutil.which(name)) and not os.environ.get("CI"):
        pytest.skip(f"{name} is not installed")
    assert path, f"{name} is not installed"
    return path


@contextlib.contextmanager
def open_browser_page(**options):
    """Yield a headless Chromium page. `options` configure its browser context."""
    from playwright.sync_api import sync_playwright

    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        path = find_program(os.environ.get("CHROMIUM", "chromium"))
        with playwright.chromium.launch(executable_path=path, args=flags) as browser:
            yield browser.new_context(**options).new_page()


def wait_until(condition, timeout=60):
    """Poll `condition` until it is true, and fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def make_random_problem(seed, paths=37, dates=4, features=3, instruments=2, extras=(), **policy):
    """Return a config with random costs and growth rates, and matching arrays. `extras` names optional arrays."""
    rng = np.random.default_rng(seed)
    sizes = {"time_steps": dates, "feature_count": features, "hedge_count": instruments}
    config = {
        "seed": seed,
        "premium": 0.3,
        "trading_costs": rng.uniform(0, 0.02, instruments).tolist(),
        "liquidation_costs": rng.uniform(0, 0.03, instruments).tolist(),
        "cash_growth": rng.uniform(0.99, 1.02, dates).tolist(),
        "income_growth": rng.uniform(1, 1.01, dates * instruments).tolist(),
        "policy": sizes | policy,
    }
    marks = 3 * np.exp(0.1 * rng.standard_normal((paths, dates + 1, instruments)).cumsum(1))
    arrays = {
        "marks": marks,
        "features": rng.standard_normal((paths, dates, features)),
        "payoffs": np.abs(marks[:, -1, 0] - 3),
    }
    optional = {
        "exercise": {
            "settlement_step": rng.integers(0, dates + 1, paths),
            "settlement_amounts": rng.normal(0.5, 1, paths),
        },
        "cash_income": rng.normal(0, 0.05, (paths, dates, instruments)),
        "initial_wealth": rng.normal(0.3, 0.1, paths),
        "initial_holdings": rng.normal(0, 0.5, (paths, instruments)),
        "cash_flows": rng.normal(0, 0.1, (paths, dates)),
        "tradable": rng.random((paths, dates, instruments)) < 0.8,
        "force_trade_signal": rng.uniform(0, 0.2, (paths, dates, instruments)),
    }
    arrays |= {name: optional[name] for name in extras}
    return config, arrays | ({"payoffs": np.zeros(paths)} if "exercise" in extras else {})


def attach_batch(model, arrays, batch_id="train", split="train"):
    """Register a dataset named `split`, upload `arrays` to it as `batch_id`, and return `model`."""
    model.register_dataset(split, [{"split": split, "first_path": 0, "paths": 2**40}])
    model.upload(batch_id, split, dataset_id=split, first_path=0, **arrays)
    return model


def flatten_parameters(checkpoint, part="values"):
    """Concatenate the `part` arrays of all parameters of `checkpoint` into one vector."""
    return np.concatenate([parameter[part].ravel() for parameter in checkpoint["parameters"]])


def compute_relative_error(actual, expected):
    """Return the L2 norm of `actual - expected`, relative to that of `expected`."""
    return np.linalg.norm(np.asarray(actual, float) - expected) / np.linalg.norm(expected)
