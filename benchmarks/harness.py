"""A `hedgerow serve` process on loopback and a small problem, for the load, fault-injection and timing scripts."""

import contextlib
import http.client
import re
import subprocess
import sys
import threading
from typing import Any, Self

import numpy as np
import orjson
import psutil

import hedgerow

MODELS_ROUTE = "/v2/native/models"
PARTITIONS = [{"split": "train", "first_path": 0, "paths": 1 << 40}]
DATES = 8
INFER_REQUEST = {"step": 1, "features": [0.1, 0.5], "previous_holdings": [0.5, 0.0]}


def make_config(**overrides: Any) -> dict:
    """Return a config with two instruments and `DATES` dates, updated with `overrides`."""
    return {"trading_costs": [0.001, 0.002], "policy": {"time_steps": DATES}, **overrides}


def make_arrays(seed: int, paths: int = 128, dates: int = DATES) -> dict[str, np.ndarray]:
    """Return lognormal marks [paths, dates + 1, 2], their logarithms as features, and call payoffs [paths]."""
    marks = np.exp(0.05 * np.random.default_rng(seed).standard_normal((paths, dates + 1, 2)).cumsum(1))
    return {"marks": marks, "features": np.log(marks[:, :-1]), "payoffs": np.maximum(marks[:, -1, 0] - 1, 0)}


def create_resident_model(client: hedgerow.Client, model_id: str, config: dict, paths: int = 128) -> hedgerow.Model:
    """Create a model with the dataset "d" and the training batch "first"."""
    model = client.create_model(config, model_id=model_id)
    model.register_dataset("d", PARTITIONS)
    model.upload(
        "first", "train", dataset_id="d", first_path=0, **make_arrays(0, paths, config["policy"]["time_steps"])
    )
    return model


class Service:
    """Runs `hedgerow serve` with `arguments` on free loopback ports, with a connected `client`."""

    def __init__(self, *arguments: object) -> None:
        self._command = [sys.executable, "-m", "hedgerow", "serve", "--log-level", "warning", *map(str, arguments)]
        self.http_address = self.grpc_address = "127.0.0.1:0"
        self.start()
        self.http_address, self.grpc_address = re.findall(r"127\.0\.0\.1:\d+", self.process.stdout.readline())
        self.client, self._thread_local = hedgerow.connect(self.grpc_address), threading.local()

    def start(self) -> None:
        """Start the gateway. A restart reuses the previous ports."""
        ports = ["--port", self.http_address.split(":")[1], "--grpc-port", self.grpc_address.split(":")[1]]
        self.process = psutil.Popen([*self._command, *ports], stdout=subprocess.PIPE, text=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.client.close()
        self.process.terminate()
        self.process.communicate()

    @property
    def processes(self) -> list[psutil.Process]:
        """The gateway, and its worker if it has one."""
        with contextlib.suppress(psutil.NoSuchProcess):
            return [
                self.process,
                *(child for child in self.process.children() if child.status() != psutil.STATUS_ZOMBIE),
            ]
        return []

    def send_http(self, method: str, route: str, body: Any = None, headers: dict | None = None) -> tuple[int, Any]:
        """Send a request on this thread's persistent connection, and return the status code and parsed response."""
        if not hasattr(self._thread_local, "connection"):
            self._thread_local.connection = http.client.HTTPConnection(self.http_address, timeout=120)
        content = body if isinstance(body, bytes | None) else orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
        try:
            self._thread_local.connection.request(method, route, content, headers or {})
            reply = self._thread_local.connection.getresponse()
            return reply.status, orjson.loads(reply.read())
        except (OSError, http.client.HTTPException) as error:
            self._thread_local.connection.close()
            raise ConnectionError(error) from None

    def request_ok(self, method: str, route: str, body: Any = None) -> dict:
        """Send a request, assert that its status is 200, and return the parsed response."""
        status, reply = self.send_http(method, route, body)
        assert status == 200, reply
        return reply
