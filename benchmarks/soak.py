"""Soak test: run many rate-limited clients on many models of a durable service, counting errors and logging memory."""

import argparse
import collections
import itertools
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hedgerow
from benchmarks import harness
from benchmarks.harness import INFER_REQUEST, MODELS_ROUTE, Service
from benchmarks.timing import print_header, print_row

CLIENT_COUNT, MODEL_COUNT = 64, 200
OPERATION_WEIGHTS = {"infer": 60, "update": 25, "status": 8, "evaluate": 3, "upload": 2, "train": 1.5, "replace": 0.5}


def run_client(service: Service, index: int, rate: float, stop: threading.Event) -> collections.Counter[str]:
    """Send random operations until `stop` is set, and return the counts of operations and errors.

    Odd-numbered clients infer and update over HTTP. Each writes only to its own models, so no conflict is expected.
    """
    rng, counts, arrays = random.Random(index), collections.Counter[str](), harness.make_arrays(index)
    with hedgerow.connect(service.grpc_address) as client:
        models = [client.model(str(model_index)) for model_index in range(index, MODEL_COUNT, CLIENT_COUNT)]
        versions, request_ids = {model.id: 0 for model in models}, itertools.count()

        def run_operation(operation: str, model: hedgerow.Model) -> None:
            fields = {"batch_id": "first", "expected_version": versions[model.id], "request_id": str(next(request_ids))}
            if operation == "infer" and index % 2:
                service.request_ok("POST", f"{MODELS_ROUTE}/{model.id}/infer", INFER_REQUEST | {"paths": 1})
            elif operation == "infer":
                model.infer(**INFER_REQUEST)
            elif operation == "update" and index % 2:
                versions[model.id] = service.request_ok("POST", f"{MODELS_ROUTE}/{model.id}/update", fields)["version"]
            elif operation == "update":
                versions[model.id] = model.update(**fields)["version"]
            elif operation == "status":
                assert model.version == versions[model.id]
            elif operation == "evaluate":
                model.evaluate("first")
            elif operation == "upload":
                model.upload("more", "train", dataset_id="d", first_path=0, **arrays)
                model.drop_batch("more")
            elif operation == "train":
                versions[model.id] = model.train(**fields, updates=50)["version"]
            else:
                model.delete()
                versions[harness.create_resident_model(client, model.id, harness.make_config()).id] = 0

        while not stop.wait(rng.expovariate(rate)):
            [operation] = rng.choices(list(OPERATION_WEIGHTS), list(OPERATION_WEIGHTS.values()))
            try:
                run_operation(operation, rng.choice(models))
                counts["operations"] += 1
            except (hedgerow.HedgerowError, ConnectionError, AssertionError) as error:
                print(f"{operation}: {error!r}")
                counts["errors"] += 1
    return counts


def main(minutes: int, rate: float) -> None:
    stop = threading.Event()
    with tempfile.TemporaryDirectory() as state_directory, Service("--state-dir", state_directory) as service:
        for model_index in range(MODEL_COUNT):
            model = harness.create_resident_model(service.client, str(model_index), harness.make_config())
            model.infer(**INFER_REQUEST)
        gateway, worker = service.processes
        print_header("Minute", "Worker (MiB)", "Gateway (MiB)", "Worker's threads", "State directory (MiB)")
        with ThreadPoolExecutor(CLIENT_COUNT) as pool:
            futures = [pool.submit(run_client, service, index, rate, stop) for index in range(CLIENT_COUNT)]
            try:
                for minute in range(1, minutes + 1):
                    time.sleep(60)
                    sizes = [f"{process.memory_info().rss / 2**20:.1f}" for process in (worker, gateway)]
                    print_row(
                        [
                            minute,
                            *sizes,
                            worker.num_threads(),
                            f"{get_directory_size(Path(state_directory)) / 2**20:.0f}",
                        ]
                    )
            finally:
                stop.set()
        counts = sum((future.result() for future in futures), collections.Counter())
    print_header("Clients", "Models", "Operations", "Errors")
    print_row([CLIENT_COUNT, MODEL_COUNT, f"{counts['operations']:,}", counts["errors"]])
    raise SystemExit(counts["errors"] > 0)


def get_directory_size(state_directory: Path) -> int:
    """Return the total size in bytes of everything under `state_directory`."""
    try:
        return sum(path.stat().st_size for path in state_directory.rglob("*"))
    except FileNotFoundError:  # A file was replaced during the scan.
        return get_directory_size(state_directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--rate", type=float, default=1.0, help="operations a second from each client")
    main(**vars(parser.parse_args()))
