"""Send mutated requests and corrupted checkpoints to both interfaces of a local service, under a memory cap.

Each is a valid request with one mutation. None may cause a 500 status, terminate a process, or change the served or
stored state. A mutated request that is still valid is accepted; it is counted separately and the state is reset.
"""

import argparse
import collections
import contextlib
import copy
import gzip
import hashlib
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
import orjson
import psutil
from google.protobuf.message import Message

import hedgerow
from benchmarks import harness
from benchmarks.harness import INFER_REQUEST, MODELS_ROUTE, PARTITIONS, Service
from benchmarks.timing import print_header, print_row
from hedgerow.connection import build_request
from hedgerow_gateway.operations import OPERATIONS
from hedgerow_protos.forms import Fields
from hedgerow_protos.transport import SERVICE

MAX_MEMORY_GIB, HARD_CAP_BYTES = 1.5, 3 << 30

SCENARIO = {
    "market": {"dates": 3, "underlyings": [{"kind": "gbm", "volatility": 0.2}]},
    "book": [{"kind": "european", "right": "call", "strike": 100, "quantity": -1}],
}
BATCH = {"paths": 2, "provenance": {"dataset_id": "d", "first_path": 0}}
BATCH |= {name: array.ravel().tolist() for name, array in harness.make_arrays(1, 2).items()}
EXPECTED_VERSION = {"expected_version": 3}
VALID_REQUESTS = {
    "create": {"model_id": "new", "config": harness.make_config(objective={"kind": "cvar", "alpha": 0.9})},
    "register_dataset": {"dataset_id": "e", "partitions": PARTITIONS},
    "upload": {"batch_id": "new", "split": "train", "batch": BATCH},
    "simulate": {"batch_id": "new", "split": "train", "dataset_id": "d", "first_path": 0, "paths": 2},
    "drop_batch": {"batch_id": "first"},
    "update": {"batch_id": "first"} | EXPECTED_VERSION,
    "train": {"batch_id": "first", "updates": 2} | EXPECTED_VERSION,
    "name_version": {"name": "new"} | EXPECTED_VERSION,
    "roll_back": {"name": "named"} | EXPECTED_VERSION,
    "drop_version": {"name": "named"},
    "get_job": {"job_id": "none"},
    "cancel_job": {"job_id": "none"},
    "evaluate": {"batch_id": "first", "level": 0.9, "strategies": [{"name": "x", "holdings": [0.0] * 32}]},
    "infer": INFER_REQUEST | {"paths": 1, "version_name": "named"},
    "sample": {"scenario": SCENARIO, "paths": 2},
    "price": {"scenario": SCENARIO, "paths": 2},
    "run_study": {"study": SCENARIO | {"objective": {"kind": "cvar", "alpha": 2.0}}},
}
NUMBERS = [-1, 0, 2**31, 2**32 - 1, 2**63, 2**64 - 1, 10**13, -1e308, 1e308, 5e-324, 0.5]
STRINGS = ["", " ", "../../x", "\0", "é" * 200, "<script>", "os.system", "x" * 100_000]
INVALID_VALUES = [*NUMBERS, *STRINGS, None, True, [], {}, [[]], [None], [1, [2]], {"kind": "x"}, {"": {}}, [1e308] * 3]
NESTED_ARRAYS = [orjson.Fragment(b"[" * depth + b"]" * depth) for depth in (70, 900, 100_000)]


def iter_entries(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each (container, key) in `value` recursively. For a list, yield only the first and last index."""
    keys = value if isinstance(value, dict) else {0, len(value) - 1} if isinstance(value, list) and value else ()
    for key in keys:
        yield value, key
        yield from iter_entries(value[key])


def mutate_dict(rng: random.Random, original: Fields) -> Fields:
    """Return a copy of `original` with one entry deleted, added or replaced."""
    container, key = rng.choice(list(iter_entries(body := copy.deepcopy(original))))
    if (draw := rng.random()) < 0.1:
        del container[key]
    elif draw < 0.2 and isinstance(container, dict):
        container[rng.choice(STRINGS)] = 1
    else:
        container[key] = rng.choice(INVALID_VALUES + NESTED_ARRAYS)
    return body


def mutate_bytes(rng: random.Random, original: bytes) -> bytes:
    """Return `original` truncated, with a bit flipped or with bytes inserted, or return random bytes."""
    offset = rng.randrange(len(original))
    changed = original[:offset] + bytes([original[offset] ^ 1 << rng.randrange(8)]) + original[offset + 1 :]
    return rng.choice(
        [original[:offset], changed, original[:offset] + rng.randbytes(9) + original[offset:], rng.randbytes(40)]
    )


def mutate_message(rng: random.Random, message: Message) -> None:
    """Clear or overwrite one field of `message` in place, at any depth."""
    set_fields = [field for field, _ in message.ListFields()]
    if not (fields := set_fields if set_fields and rng.random() < 0.8 else list(message.DESCRIPTOR.fields)):
        return
    field = rng.choice(fields)
    value = getattr(message, field.name)
    if rng.random() < 0.1:
        message.ClearField(field.name)
    elif field.message_type and not field.is_repeated:
        value.SetInParent()
        mutate_message(rng, value)
    elif field.message_type and hasattr(value, "add"):
        mutate_message(rng, rng.choice(value) if value else value.add())
    else:
        values = [*NUMBERS, *STRINGS, float("nan"), float("inf"), b"\xff" * 8, b"\xff" * 7, True]
        for candidate in rng.sample(values, len(values)):
            with contextlib.suppress(TypeError, ValueError, OverflowError, AttributeError):
                return value.append(candidate) if field.is_repeated else setattr(message, field.name, candidate)


class Fuzzer:
    """Sends mutated requests to `service`. Each `fuzz_*` method sends one and returns whether it was accepted."""

    def __init__(self, service: Service, directory: Path, seed: int) -> None:
        self.service, self.client, self.directory, self.rng = service, service.client, directory, random.Random(seed)
        self.operations = [operation for operation in OPERATIONS if operation.name in VALID_REQUESTS]
        self.reset()
        self.client.model("m").save(directory / "valid.safetensors")
        self.checkpoint, self.document = (
            self.client.model("m").checkpoint(),
            service.request_ok("POST", f"{MODELS_ROUTE}/m/checkpoint"),
        )

    def reset(self) -> None:
        for model_id in self.client.models():
            self.client.model(model_id).delete()
        model = harness.create_resident_model(self.client, "m", harness.make_config(), paths=2)
        [model.update("first") for _ in range(2)]
        model.name_version("named")
        model.update("first")
        self.initial_state = self.capture_state()

    def capture_state(self) -> object:
        files = sorted(path for path in (self.directory / "state").rglob("*") if path.is_file())
        served = (
            self.client.overview()["models"],
            "m" in self.client.models() and self.client.model("m").infer(**INFER_REQUEST),
        )
        return repr(served), [(path, hashlib.sha256(path.read_bytes()).digest()) for path in files]

    def fuzz_http_request(self) -> bool:
        operation = self.rng.choice(self.operations)
        return self.post_mutated(operation.route.format(model_id="m"), VALID_REQUESTS[operation.name])

    def fuzz_http_checkpoint(self) -> bool:
        return self.post_mutated(MODELS_ROUTE, {"checkpoint": self.document})

    def fuzz_grpc_request(self) -> bool:
        operation = self.rng.choice(self.operations)
        return self.call_mutated(
            operation.rpc, VALID_REQUESTS[operation.name] | ({"model_id": "m"} if "{" in operation.route else {})
        )

    def fuzz_grpc_checkpoint(self) -> bool:
        return self.call_mutated("RestoreModel", {"checkpoint": self.checkpoint})

    def fuzz_checkpoint_file(self) -> bool:
        corrupted = mutate_bytes(self.rng, (self.directory / "valid.safetensors").read_bytes())
        (path := self.directory / "corrupted.safetensors").write_bytes(corrupted)
        with contextlib.suppress(hedgerow.InvalidInputError):
            return bool(self.client.restore(path))
        return False

    def post_mutated(self, route: str, original: Fields) -> bool:
        headers, draw = {}, self.rng.random()
        if draw < 0.8:
            body = orjson.dumps(mutate_dict(self.rng, original))
        elif draw < 0.95:
            body = mutate_bytes(self.rng, orjson.dumps(original))
        else:
            body, headers = mutate_bytes(self.rng, gzip.compress(orjson.dumps(original))), {"Content-Encoding": "gzip"}
        status, reply = self.service.send_http("POST", route, body, headers)
        assert status in (200, 400, 404, 413), (route, body[:2000], reply)
        return status == 200

    def call_mutated(self, name: str, original: Fields) -> bool:
        method = SERVICE.methods_by_name[name]
        message = next(build_request(name, original)) if method.client_streaming else build_request(name, original)
        if self.rng.random() < 0.8:
            mutate_message(self.rng, message)
            content = message.SerializeToString()
        else:
            content = mutate_bytes(self.rng, message.SerializeToString())
        try:
            stub = self.client.connection.stubs[name]
            reply = stub(iter([content]) if method.client_streaming else content, timeout=60)
            return bool([*reply] if method.server_streaming else True)
        except grpc.RpcError as error:
            if error.code().name in ("INTERNAL", "UNKNOWN", "UNAVAILABLE", "DEADLINE_EXCEEDED"):
                raise AssertionError((name, content[:2000], error.details())) from None
            return False


def main(count: int, seed: int) -> None:
    weights = {
        "http_request": 35,
        "grpc_request": 35,
        "http_checkpoint": 10,
        "grpc_checkpoint": 10,
        "checkpoint_file": 10,
    }
    rejected, accepted, peak_rss = collections.Counter[str](), collections.Counter[str](), 0
    with (
        tempfile.TemporaryDirectory() as directory,
        Service("--state-dir", Path(directory, "state"), "--max-memory", MAX_MEMORY_GIB) as service,
    ):
        processes, fuzzer = service.processes, Fuzzer(service, Path(directory), seed)
        for process in processes:
            process.rlimit(psutil.RLIMIT_DATA, (HARD_CAP_BYTES, HARD_CAP_BYTES))
        while rejected.total() < count:
            [kind] = fuzzer.rng.choices(list(weights), list(weights.values()))
            was_accepted = getattr(fuzzer, f"fuzz_{kind}")()
            (accepted if was_accepted else rejected)[kind] += 1
            if fuzzer.capture_state() != fuzzer.initial_state:
                assert was_accepted, f"rejected {kind} number {rejected.total()} changed the state"
                fuzzer.reset()
            peak_rss = max(peak_rss, processes[1].memory_info().rss)
        assert service.processes == processes
    print_header("No 500, no crash and no change", "Rejected", "Still valid, and accepted")
    for kind in weights:
        print_row([kind.replace("_", " "), f"{rejected[kind]:,}", f"{accepted[kind]:,}"])
    print(f"\nThe worker's peak RSS after a request was {peak_rss / 2**30:.2f} GiB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000, help="the number of rejected requests to reach")
    parser.add_argument("--seed", type=int, default=1)
    main(**vars(parser.parse_args()))
