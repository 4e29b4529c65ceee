"""The overhead of durability on an update, and of concurrent training on inference latency."""

import functools
import itertools
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np

from benchmarks import harness
from benchmarks.harness import INFER_REQUEST, MODELS_ROUTE, Service
from benchmarks.timing import format_ms, print_header, print_row

ROUNDS = 10


def time_calls(call: Callable[[], object], count: int, pause: float = 0) -> list[float]:
    """Return the seconds of each of `count` calls, made `pause` seconds apart."""
    seconds = []
    for _ in range(count):
        start_time = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start_time)
        if pause:
            time.sleep(pause)
    return seconds


def make_update_calls(service: Service, paths: int, dates: int, width: int) -> dict[str, Callable[[], object]]:
    """Create a model, and return for each interface a call that updates it once."""
    config = harness.make_config(policy={"time_steps": dates, "hidden_width": width})
    model, versions = harness.create_resident_model(service.client, str(dates), config, paths), itertools.count()

    def make_fields() -> dict:
        return {"batch_id": "first", "expected_version": (version := next(versions)), "request_id": str(version)}

    return {
        "Python client": lambda: model.update(**make_fields()),
        "HTTP": lambda: service.request_ok("POST", f"{MODELS_ROUTE}/{model.id}/update", make_fields()),
    }


def benchmark_durability() -> None:
    """Print means of over 1,000 updates in interleaved rounds, so that the snapshots that end a log are included."""
    print_header("One float64 `update` (ms)", "Ephemeral", "Durable", "Added")
    with (
        tempfile.TemporaryDirectory() as state_directory,
        Service("--ephemeral") as ephemeral_service,
        Service("--state-dir", state_directory) as durable_service,
    ):
        for size in ((128, 2, 8), (256, 30, 17)):
            call_sets = [make_update_calls(service, *size) for service in (ephemeral_service, durable_service)]
            for name in call_sets[0]:
                [calls[name]() for calls in call_sets]
                rounds = [[time_calls(calls[name], 50) for calls in call_sets] for _ in range(2 * ROUNDS + 1)]
                ephemeral, durable = np.mean(rounds, (0, 2))
                times = format_ms(ephemeral), format_ms(durable)
                print_row([f"{size[0]} x {size[1]}, {name}", *times, f"{durable / ephemeral - 1:.0%}"])


def benchmark_latency() -> None:
    """Print latencies in interleaved rounds, idle and while the model trains on every core. Calls are 1 ms apart."""
    print_header(
        "`infer` for one path (ms)", "Idle median", "Idle 99%", "Training median", "Training 99%", "Ratio at 99%"
    )
    with tempfile.TemporaryDirectory() as state_directory, Service("--state-dir", state_directory) as service:
        config = harness.make_config(policy_engine="auto", precision="f32")
        model = harness.create_resident_model(service.client, "m", config, 50_000)
        model.train("first", updates=100)
        calls = {
            "Python client": functools.partial(model.infer, **INFER_REQUEST),
            "HTTP": functools.partial(
                service.request_ok, "POST", f"{MODELS_ROUTE}/m/infer", INFER_REQUEST | {"paths": 1}
            ),
        }
        for name, call in calls.items():
            call()
            idle, training = [], []
            for _ in range(ROUNDS):
                idle += time_calls(call, 200, 0.001)
                job = model.start_training("first", updates=1_000_000)
                while not job.status()["progress"]["done"]:
                    time.sleep(0.01)
                training += time_calls(call, 200, 0.001)
                assert job.cancel()["state"] == "cancelled"
            quantiles = np.quantile([idle, training], [0.5, 0.99], axis=1).T
            print_row([name, *map(format_ms, quantiles.ravel()), f"{quantiles[1, 1] / quantiles[0, 1]:.1f}"])


if __name__ == "__main__":
    for part in sys.argv[1:] or ("durability", "latency"):
        {"durability": benchmark_durability, "latency": benchmark_latency}[part]()
