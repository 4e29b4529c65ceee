"""Run studies on private workers, locally or on Ray, and yield their output files in order of completion."""

import contextlib
import itertools
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import orjson

from hedgerow.client import Client
from hedgerow.desk.manifests import read_manifest
from hedgerow.errors import HedgerowError, UnavailableError
from hedgerow.outputs import MANIFEST
from hedgerow.process import WorkerProcess
from hedgerow_protos.build import compute_build_id
from hedgerow_protos.forms import Fields

OutputFiles = dict[str, bytes]
Outcomes = Iterator[tuple[str, OutputFiles | str]]
"""Each study's key, with its output files or its error message."""

_MAX_DEFAULT_WORKERS, _RAY_RETRIES, _MAX_RAY_TASKS = 8, 5, 1000

_thread_state = threading.local()
_plot_lock = threading.Lock()  # Matplotlib is not thread-safe.


def run_study(study: Fields, threads: int) -> OutputFiles | str:
    """Return the output files of `study`, or an error message.

    Each thread reuses one worker process, which exits with this process. A worker that crashes is replaced once.
    """
    for _ in range(2):
        try:
            if not hasattr(_thread_state, "client"):
                worker = WorkerProcess(environment={"HEDGEROW_THREADS": str(threads)})
                _thread_state.client = Client(worker.await_address(), worker)
            return _render_outputs(_thread_state.client, study)
        except UnavailableError:
            if client := vars(_thread_state).pop("client", None):
                client.close()
        except (HedgerowError, OSError) as error:
            return str(error).removeprefix("study.")
    return "its worker process crashed or failed to start, twice"


def _render_outputs(client: Client, study: Fields) -> OutputFiles:
    result = client.run(study)
    with _plot_lock, tempfile.TemporaryDirectory() as directory:
        result.write(directory)
        result.model.delete()
        outputs = {path.name: path.read_bytes() for path in Path(directory).iterdir()}
        # The manifest's input paths are relative to the temporary directory, so store them resolved.
        return outputs | {MANIFEST: orjson.dumps(read_manifest(Path(directory)), option=orjson.OPT_INDENT_2)}


def run_locally(studies: Mapping[str, Fields], workers: int | None) -> Outcomes:
    """Run `studies` on `workers` local worker processes, by default one per core up to `_MAX_DEFAULT_WORKERS`."""
    cores = os.process_cpu_count() or 1
    workers = min(workers or min(cores, _MAX_DEFAULT_WORKERS), len(studies))
    with ThreadPool(workers) as pool:  # Its daemon threads do not block exit after Ctrl-C.
        yield from pool.imap_unordered(lambda key: (key, run_study(studies[key], max(1, cores // workers))), studies)


@contextlib.contextmanager
def connect_to_ray(address: str) -> Iterator[str]:
    """Yield the id of the build that the cluster at `address` runs."""
    try:
        import ray
    except ImportError:
        raise HedgerowError("--ray", "needs Ray; in Hedgerow's source directory, run: pip install '.[ray]'") from None
    with ray.init(address, logging_level="error", log_to_driver=False):
        yield ray.get(ray.remote(lambda: compute_build_id()).remote())


def run_on_ray(studies: Mapping[str, Fields]) -> Outcomes:
    """Run `studies` on Ray, each on one CPU, plus a GPU if it trains on CUDA. Ray retries a study if its node fails."""
    import ray

    def submit_study(study: Fields) -> Any:
        gpus = int("cuda" in study.get("training", {}).get("target", ""))
        return task.options(num_cpus=1, num_gpus=gpus, max_retries=_RAY_RETRIES).remote(study, 1)

    task, queued = ray.remote(run_study), iter(studies)
    pending: dict[Any, str] = {}
    while True:
        pending |= {submit_study(studies[key]): key for key in itertools.islice(queued, _MAX_RAY_TASKS - len(pending))}
        if not pending:
            return
        [ready], _ = ray.wait(list(pending))
        try:
            outcome = ray.get(ready)
        except ray.exceptions.RayError as error:
            outcome = f"Ray could not run it: {str(error).strip().splitlines()[-1]}"
        yield pending.pop(ready), outcome
