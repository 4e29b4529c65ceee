"""A model's training jobs. A job is stored before it is acknowledged, and its result together with its version.

A job depends only on its request, its batches and its starting version, so an interrupted job is resumed by running it
again.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from hedgerow_protos.forms import Fields
from hedgerow_worker.errors import Reason, RequestError
from hedgerow_worker.learning import training
from hedgerow_worker.learning.training import Plan, Pools
from hedgerow_worker.progress import Monitor, Progress
from hedgerow_worker.spec import Count
from hedgerow_worker.store import jobs
from hedgerow_worker.store.batches import StoredBatch
from hedgerow_worker.store.datasets import Name
from hedgerow_worker.store.jobs import Job
from hedgerow_worker.store.journal import JOB, MAX_STORED_JOBS, PIN
from hedgerow_worker.store.model import Model, make_metric
from hedgerow_worker.store.model_store import Entry
from hedgerow_worker.studies.pools import DEFAULT_PASSES, FreshPools, uses_control_variate
from hedgerow_worker.studies.surplus import SurplusFreePools

_PIN_KEYS = [(PIN, "train"), (PIN, "validation")]

_log = logging.getLogger(__name__)

type _Work = Callable[[Monitor], Fields]


class TrainRequest(Plan, frozen=True):
    """The fields of a Train call."""

    expected_version: int
    batch_id: str | None = None
    dataset_id: str | None = None
    passes: Count | None = None
    validation_batch_id: str | None = None
    request_id: Name | None = None


def start_job(model: Model, request: TrainRequest, blocking: bool, is_active: Callable[[], bool]) -> Job:
    """Start a training job on `model`. A repeated `request.request_id` returns the existing job.

    If another job is running, wait for it when `blocking` is true; otherwise raise `RequestError` with `Reason.BUSY`.
    """
    if job := model.job_cache.get(request.request_id, request):
        return job
    if not blocking and (running := [job for job in list(model.jobs.values()) if not job.ended.is_set()]):
        raise RequestError("wait", f"job {running[0].id} is running; wait for it or cancel it", Reason.BUSY)
    with contextlib.ExitStack() as write_lock:
        write_lock.enter_context(model.acquire_write_lock(is_active))
        if job := model.job_cache.get(request.request_id, request):
            return job
        jobs.require_capacity()
        job = Job("Train", model.id, model.id)
        with model.lock_commits():
            model.require_version(request.expected_version)
            batches = _get_batches(model, request)
            work = _make_work(model, job, request, batches)
            pins = [Entry(PIN, split, {}, stored_batch.file) for split, stored_batch in batches.items()]
            model.commit([_make_entry(job, request, {}), *pins], _PIN_KEYS, model.unsaved_snapshot)
            _register_job(model, job, request)
        _launch_job(model, job, request, work, write_lock.pop_all())
        return job


def restore_job(model: Model, stored: Entry, load_pinned: Callable[[], Mapping[str, StoredBatch]]) -> None:
    """Restore a job after a restart. If it had not ended, run it again on the batches from `load_pinned`."""
    request, status = TrainRequest.parse(stored.metadata["request"]), stored.metadata["status"]
    job = Job("Train", model.id, model.id, job_id=stored.name)
    _register_job(model, job, request)
    if status["state"] != "running":
        job.outcome = status
        job.ended.set()
        return

    def work(monitor: Monitor) -> Fields:
        return _make_work(model, job, request, load_pinned())(monitor)

    _log.info("Resuming a job", extra={"facts": {"job_id": job.id, "model_id": model.id}})
    job.version, job.progress = status["version"], Progress("training", 0, status["progress"]["total"])
    with contextlib.ExitStack() as write_lock:
        write_lock.enter_context(model.acquire_write_lock(lambda: True))
        _launch_job(model, job, request, work, write_lock.pop_all())


def _make_work(model: Model, job: Job, request: TrainRequest, batches: Mapping[str, StoredBatch]) -> _Work:
    before, stored_batch = model.require_version(request.expected_version), batches.get("train")
    pools, sizes = _make_pools(model, request, stored_batch)
    validation = batches["validation"].batch if "validation" in batches else None
    job.version, job.progress = before.version, Progress("training", 0, sizes[0])

    def work(monitor: Monitor) -> Fields:
        started = time.perf_counter()
        paths = SurplusFreePools(model.config, pools, before.version)
        validation_batch = validation and paths.add_surplus(validation)
        policy, run = training.train_policy(
            before.policy, before.train_state, before.version, paths, sizes, validation_batch, monitor
        )
        run.surplus = paths.surplus
        version, state = before.version + run.updates, "done" if run.updates == sizes[0] else "cancelled"
        outcome = {"state": state, "version": version, "training": jobs.summarize_training(run)}
        if run.updates:
            elapsed_ms, digest = 1000 * (time.perf_counter() - started), stored_batch.sha256 if stored_batch else None
            record = make_metric("train", elapsed_ms, version, digest, updates=run.updates, paths=sizes[1])
            with model.lock_commits():
                after = replace(model.snapshot, version=version, policy=policy, train_state=run.train_state)
                model.commit([_make_entry(job, request, outcome)], _PIN_KEYS, after, [record])
        return outcome

    return work


def _launch_job(model: Model, job: Job, request: TrainRequest, work: _Work, lock: contextlib.ExitStack) -> None:
    def finish(outcome: Fields) -> None:
        # If the outcome cannot be stored, the job runs again after a restart, unless the version has changed.
        with lock, contextlib.suppress(RequestError):
            if outcome.get("version", job.version) == job.version:
                with model.lock_commits():
                    model.commit([_make_entry(job, request, outcome)], _PIN_KEYS)

    job.start(work, finish)


def _make_entry(job: Job, request: TrainRequest, outcome: Fields) -> Entry:
    return Entry(JOB, job.id, {"request": request.to_dict(), "status": job.get_status() | outcome})


def _register_job(model: Model, job: Job, request: TrainRequest) -> None:
    model.jobs = dict([*model.jobs.items(), (job.id, job)][-MAX_STORED_JOBS:])
    model.job_cache.put(request.request_id, request, job)


def _get_batches(model: Model, request: TrainRequest) -> dict[str, StoredBatch]:
    """Return the request's resident batches by split."""
    batches = {}
    if request.dataset_id is None:
        batches["train"] = model.get_batch(request.batch_id, split="train")
        if request.passes is not None:
            raise RequestError("passes", "applies only with dataset_id")
    elif request.batch_id is not None:
        raise RequestError("dataset_id", "cannot be given together with batch_id")
    if request.validation_batch_id is not None:
        batches["validation"] = model.get_batch(request.validation_batch_id, "validation_batch_id", "validation")
    return batches


def _make_pools(model: Model, request: TrainRequest, stored_batch: StoredBatch | None) -> tuple[Pools, tuple[int, int]]:
    if stored_batch:
        batch = stored_batch.batch
        return lambda _: (batch, float("inf")), request.resolve_sizes(model.config, batch.paths)
    dataset = model.snapshot.datasets[request.dataset_id or ""]
    dataset.require_compatible(model.config)
    ranges = [partition for partition in dataset.partitions if partition.split == "train"]
    if not ranges:
        raise RequestError("dataset_id", f"{request.dataset_id!r} has no train partition", Reason.WRONG_SPLIT)
    largest = max(ranges, key=lambda partition: partition.paths)
    paths, passes = range(largest.first_path, largest.end), request.passes or DEFAULT_PASSES
    sampler, config = dataset.sampler, model.config
    use_control = uses_control_variate(config, sampler.scenario)
    fresh = FreshPools(sampler, config, paths, request, passes, request.expected_version, use_control=use_control)
    return fresh, fresh.sizes
