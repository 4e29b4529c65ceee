"""Builds the same call for each interface, times it against peers and prints the table rows."""

import collections
import functools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
import tomli_w

from benchmarks.harness import Service
from benchmarks.timing import format_ms, measure_peak_memory, print_row, time_interleaved
from hedgerow import connection
from hedgerow_gateway.operations import OPERATIONS

COLUMNS = ("Feature", "Size", "Interface", "ms", "Peak memory (MB)", "Best peer", "Its ms", "Its time over ours")

Call = Callable[[], object]
Calls = Mapping[str, Call]


@dataclass(frozen=True)
class Bench:
    """Benchmarks one `feature` on `service`."""

    service: Service
    feature: str

    def compare(self, size: str, calls: Calls, peers: Calls, peer_call_count: int = 1) -> None:
        """Print a row for each of `calls` against the fastest peer. One call equals `peer_call_count` peer calls."""
        seconds = time_interleaved({**calls, **peers}, rounds=3, seconds=0.15)
        for interface, call in calls.items():
            peer_seconds = {name: peer_call_count * seconds[name] for name in peers}
            self._print_result(size, interface, seconds[interface], measure_peak_memory(call), peer_seconds)

    def compare_once(self, size: str, interface: str, call: Call, peers: Calls, peer_call_count: int) -> None:
        """Like `compare`, but time a single run of a `call` that is too slow to repeat."""
        start_time, memory = time.perf_counter(), measure_peak_memory(call, interval=0.1)
        seconds = time.perf_counter() - start_time
        peer_seconds = {name: peer_call_count * duration for name, duration in time_interleaved(peers).items()}
        self._print_result(size, interface, seconds, memory, peer_seconds)

    def _print_result(
        self, size: str, interface: str, seconds: float, memory: int, peer_seconds: dict[str, float]
    ) -> None:
        best = min(peer_seconds, key=peer_seconds.__getitem__)
        peer_cells = best, format_ms(peer_seconds[best]), f"{peer_seconds[best] / seconds:.3g}"
        print_row([self.feature, size, interface, format_ms(seconds), f"{memory / 1e6:,.0f}", *peer_cells])

    def make_calls(self, rpc: str, fields: dict[str, Any], client_call: Call) -> dict[str, Call]:
        """Return `client_call` and the equivalent gRPC and HTTP calls, by interface."""
        return {
            "Python": client_call,
            "gRPC": self.make_grpc_call(rpc, fields),
            "HTTP": self.make_http_call(rpc, fields),
        }

    def make_grpc_call(self, rpc: str, fields: dict[str, Any]) -> Call:
        """Return a raw gRPC call. Its messages are built in advance and its replies are not unpacked."""
        request, stub = connection.build_request(rpc, fields), self.service.client.connection.stubs[rpc]
        messages = list(request) if isinstance(request, Iterator) else None

        def call() -> None:
            if isinstance(reply := stub(iter(messages) if messages else request), Iterator):
                collections.deque(reply, 0)

        return call

    def make_http_call(self, rpc: str, fields: dict[str, Any]) -> Call:
        """Return an HTTP call. Its body is serialized in advance and its response is parsed."""
        operation = next(candidate for candidate in OPERATIONS if candidate.rpc == rpc)
        body = {key: value for key, value in fields.items() if f"{{{key}}}" not in operation.route}
        content = None if operation.method == "GET" else encode_json(body)
        return functools.partial(self.service.request_ok, operation.method, operation.route.format_map(fields), content)

    def make_empty_calls(self) -> dict[str, Call]:
        """Return the cheapest call that reaches the worker, by interface."""
        return self.make_calls("ListModels", {}, self.service.client.models)

    def make_command_call(self, *arguments: object) -> Call:
        """Return a call that runs `hedgerow` with `arguments` against the service."""
        return make_python_call("-m", "hedgerow", *arguments, "--server", self.service.grpc_address)


def encode_json(body: object) -> bytes:
    """Serialize `body`, with each array as a flat list."""
    return orjson.dumps(body, lambda array: orjson.Fragment(orjson.dumps(array.ravel().tolist())))


def write_study_file(study: dict, directory: str) -> Path:
    """Write `study` to study.toml in `directory` and return its path."""
    path = Path(directory, "study.toml")
    path.write_text(tomli_w.dumps(study), encoding="utf-8")
    return path


def make_python_call(*arguments: object, **options: Any) -> Call:
    """Return a call that runs Python with `arguments` in a subprocess."""
    command = [sys.executable, *map(str, arguments)]
    return functools.partial(subprocess.run, command, check=True, capture_output=True, **options)


def chain_calls(calls: Calls, cleanup: Call) -> dict[str, Call]:
    """Return `calls`, each followed by `cleanup`."""
    return {name: lambda call=call: (call(), cleanup()) for name, call in calls.items()}
