"""Calls dominated by data transfer: small ones against an empty call, large ones against raw gRPC or orjson."""

import contextlib
import functools
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import grpc
import numpy as np
import orjson

from benchmarks.features.bench import Bench, Call, Calls, chain_calls, encode_json
from benchmarks.peers import Problem
from benchmarks.training import create_problem_model
from hedgerow_protos.arrays import CHUNK_BYTES

SMALL, LARGE = Problem(3, 2, 2, 2, 8, "f64"), Problem(16, 37, 4, 3, 131, "f64")
_CHUNK = bytes(CHUNK_BYTES)


def _generate_chunks(size: int) -> Iterator[bytes]:
    return (_CHUNK[: size - start] for start in range(0, size, CHUNK_BYTES))


def _serve_raw_stream(ready: Connection) -> None:
    def exchange(requests: Iterator[bytes], _: grpc.ServicerContext) -> Iterator[bytes]:
        reply_bytes = int(next(requests))
        sum(map(len, requests))
        return _generate_chunks(reply_bytes)

    server = grpc.server(ThreadPoolExecutor(1))
    server.add_registered_method_handlers("bare", {"Exchange": grpc.stream_stream_rpc_method_handler(exchange)})
    ready.send(server.add_insecure_port("127.0.0.1:0"))
    server.start()
    server.wait_for_termination()


@contextlib.contextmanager
def open_raw_stream() -> Iterator[Callable[[int, int], object]]:
    """Yield a call that sends `request_bytes` to a loopback server and receives `reply_bytes`, in chunks."""
    parent_end, child_end = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=_serve_raw_stream, args=(child_end,), daemon=True)
    server.start()
    exchange = grpc.insecure_channel(f"127.0.0.1:{parent_end.recv()}").stream_stream("/bare/Exchange")
    yield lambda request_bytes, reply_bytes: sum(
        map(len, exchange(iter([b"%d" % reply_bytes, *_generate_chunks(request_bytes)])))
    )
    server.terminate()


def _compare_with_empty_call(bench: Bench, size: str, calls: Calls, cleanup: Call | None = None) -> None:
    """If `cleanup` is given, it runs after each of `calls`, and the peer is then two empty calls."""
    for name, empty in bench.make_empty_calls().items():
        call = chain_calls({name: calls[name]}, cleanup) if cleanup else {name: calls[name]}
        peer = (
            chain_calls({"two empty calls": empty}, bench.make_grpc_call("ListModels", {}))
            if cleanup
            else {"an empty call": empty}
        )
        bench.compare(size, call, peer)


def _compare_with_raw_stream(bench: Bench, size: str, calls: Calls, request_bytes: int, reply_bytes: int) -> None:
    with open_raw_stream() as exchange:
        bench.compare(
            size,
            {name: calls[name] for name in ("Python", "gRPC")},
            {"a bare stream": lambda: exchange(request_bytes, reply_bytes)},
        )


def _compare_with_orjson(bench: Bench, size: str, call: Call, body: object, reply: object) -> None:
    """As in the HTTP `call`, `body` is only parsed, and `reply` is serialized and parsed."""
    content = encode_json(body)
    bench.compare(
        size, {"HTTP": call}, {"bare orjson": lambda: (orjson.loads(content), orjson.loads(orjson.dumps(reply)))}
    )


def _count_parameter_bytes(checkpoint: dict) -> int:
    return sum(3 * parameter["values"].nbytes for parameter in checkpoint["parameters"])


def benchmark_upload(bench: Bench) -> None:
    for problem in (SMALL, Problem(20_011, 37, 4, 3, 8, "f64"), Problem(1_000_003, 37, 4, 3, 8)):
        model, arrays = bench.service.client.create_model(problem.make_config()), problem.make_arrays()
        model.register_dataset("d", [{"split": "train", "first_path": 0, "paths": problem.paths}])
        source, size = {"dataset_id": "d", "first_path": 0}, sum(array.nbytes for array in arrays.values())
        fields = {"model_id": model.id, "batch_id": "b", "split": "train"}
        fields["batch"] = {"paths": problem.paths, "provenance": source, **arrays}
        calls = {
            "Python": functools.partial(model.upload, "b", "train", **source, **arrays),
            "gRPC": bench.make_grpc_call("UploadBatch", fields),
        }
        drop = bench.make_grpc_call("DropBatch", {"model_id": model.id, "batch_id": "b"})
        if problem is SMALL:
            _compare_with_empty_call(
                bench, "3 paths", calls | {"HTTP": bench.make_http_call("UploadBatch", fields)}, drop
            )
        elif problem.precision == "f32":
            _compare_with_raw_stream(bench, f"{size / 1e6:,.0f} MB", chain_calls(calls, drop), size, 0)
        else:
            http = chain_calls({"HTTP": bench.make_http_call("UploadBatch", fields)}, drop)["HTTP"]
            _compare_with_orjson(bench, f"{size / 1e6:,.0f} MB", http, fields, {})


def benchmark_infer(bench: Bench) -> None:
    model = bench.service.client.create_model(Problem(0, 37, 4, 3, 29, "f64").make_config())
    for paths in (1, 100_003):
        state = {
            "features": np.random.default_rng(0).random((paths, 4)),
            "previous_holdings": np.full((paths, 3), 1 / 3),
        }
        fields = {"model_id": model.id, "step": 3, "paths": paths, **state}
        calls = bench.make_calls("Infer", fields, functools.partial(model.infer, 3, **state))
        if paths == 1:
            _compare_with_empty_call(bench, "1 path", calls)
        else:
            _compare_with_raw_stream(bench, f"{paths:,} paths", calls, 8 * 7 * paths, 8 * 3 * paths)
            _compare_with_orjson(bench, f"{paths:,} paths", calls["HTTP"], fields, calls["HTTP"]())


def benchmark_checkpoint(bench: Bench) -> None:
    for problem in (SMALL, LARGE):
        model = create_problem_model(bench.service.client, problem, problem.make_config())
        model.update("train")
        calls = bench.make_calls("GetCheckpoint", {"model_id": model.id}, model.checkpoint)
        size = _count_parameter_bytes(model.checkpoint())
        if problem is SMALL:
            _compare_with_empty_call(bench, f"{size / 1e3:.0f} kB", calls)
        else:
            _compare_with_raw_stream(bench, f"{size / 1e6:.0f} MB", calls, 0, size)
            _compare_with_orjson(bench, f"{size / 1e6:.0f} MB", calls["HTTP"], {}, calls["HTTP"]())


def benchmark_restore(bench: Bench) -> None:
    client, delete = bench.service.client, bench.make_grpc_call("DeleteModel", {"model_id": "m"})
    for problem in (SMALL, LARGE):
        model = create_problem_model(client, problem, problem.make_config())
        model.update("train")
        state = model.checkpoint()
        body = {"model_id": "m", "checkpoint": bench.make_http_call("GetCheckpoint", {"model_id": model.id})()}
        calls = {
            "Python": functools.partial(client.restore, state, model_id="m"),
            "gRPC": bench.make_grpc_call("RestoreModel", {"model_id": "m", "checkpoint": state}),
            "HTTP": bench.make_http_call("CreateModel", body),
        }
        if problem is SMALL:
            _compare_with_empty_call(bench, f"{_count_parameter_bytes(state) / 1e3:.0f} kB", calls, delete)
        else:
            calls, size = chain_calls(calls, delete), _count_parameter_bytes(state)
            _compare_with_raw_stream(bench, f"{size / 1e6:.0f} MB", calls, size, 0)
            _compare_with_orjson(bench, f"{size / 1e6:.0f} MB", calls["HTTP"], body, {})
