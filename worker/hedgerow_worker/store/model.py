"""A resident model. Reads use the last committed snapshot and never block; changes to the weights are serialized."""

import collections
import contextlib
import hashlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

import orjson

from hedgerow_protos.forms import Fields
from hedgerow_worker import memory
from hedgerow_worker.errors import Reason, RequestError, prefix_error_field
from hedgerow_worker.learning import optimizer
from hedgerow_worker.learning.inference import InferenceRunner
from hedgerow_worker.progress import Monitor
from hedgerow_worker.spec import Spec
from hedgerow_worker.store import batches
from hedgerow_worker.store.batches import Placement, StoredBatch
from hedgerow_worker.store.datasets import Dataset, Name, Split
from hedgerow_worker.store.idempotency import IdempotencyCache, JsonReplyCache
from hedgerow_worker.store.jobs import Job
from hedgerow_worker.store.journal import BATCH, NAMED, Journal, make_reply_entries
from hedgerow_worker.store.model_store import Entry
from hedgerow_worker.store.snapshot import Snapshot

_MAX_HISTORY, _POLL_SECONDS = 256, 0.1
# Each waiting call holds one of the server's threads, and some must stay free for reads and cancellations.
MAX_WAITING_CALLS = 256
_waiter_slots = threading.Semaphore(MAX_WAITING_CALLS)


class UpdateRequest(Spec, frozen=True):
    """The fields of an Update call."""

    batch_id: str
    expected_version: int
    request_id: Name | None = None


def make_metric(operation: str, elapsed_ms: float, version: int, batch_sha256: str | None, **fields: Any) -> Fields:
    """Return a Metric message's dict."""
    return {"operation": operation, "elapsed_ms": elapsed_ms, "version": version, "batch_sha256": batch_sha256} | fields


def make_update_metric(reply: Fields) -> Fields:
    """Return the metric for an update's `reply`."""
    names = ("version", "batch_sha256", "paths", "loss_before_update", "gradient_l2_norm")
    return make_metric("update", reply["backward_update_ms"], **{name: reply[name] for name in names})


class Model:
    """A model's snapshot, batches, named versions and jobs.

    Each change is journaled before it takes effect, so a failed write changes nothing.
    """

    def __init__(self, model_id: str, snapshot: Snapshot, journal: Journal) -> None:
        self.id, self.snapshot, self.journal = model_id, snapshot, journal
        self.rollout, self.config = snapshot.policy.rollout, snapshot.policy.rollout.config
        self.inference_runner = InferenceRunner(self.rollout)
        self.history: collections.deque[Fields] = collections.deque(maxlen=_MAX_HISTORY)
        self.batches: dict[str, StoredBatch] = {}
        self.named_versions: dict[str, Snapshot] = {}
        self.jobs: dict[str, Job] = {}
        self.replies = JsonReplyCache()
        self.job_cache: IdempotencyCache[Job] = IdempotencyCache()
        self.study: tuple[str, str | Fields] | None = None
        """The name of the study that trained this model, and its result or the name of the file that stores it."""
        self.load_errors: dict[tuple[str, str], str] = {}
        """The error message of each batch or named version that failed to load, by entry kind and name."""
        self._write_lock = threading.Lock()  # Held for the duration of an update or a job.
        self._commit_lock = threading.Lock()
        self._is_closed = False

    def get_status(self) -> Fields:
        """Return a ModelStatus message's dict."""
        snapshot, reason = self.snapshot, self.rollout.get_fallback_reason()
        return {
            "model_id": self.id,
            "version": snapshot.version,
            "config": self.config.to_dict(),
            "fused": reason is None,
            "plain_reason": reason,
            "resident_batches": len(self.batches),
            "dataset_count": len(snapshot.datasets.by_id),
            "provenance_bytes": snapshot.datasets.provenance_bytes,
            "memory_width": self.rollout.policy.memory_width,
            "named_versions": self._list_named_versions(),
        }

    def get_summary(self) -> Fields:
        """Return a ModelSummary message's dict."""
        return {
            "model_id": self.id,
            "version": self.snapshot.version,
            "engine": self.config.policy_engine,
            "resident_bytes": sum(stored.batch.size_bytes for stored in list(self.batches.values())),
            "named_versions": self._list_named_versions(),
            "study": self.study and self.study[0],
        }

    def get_snapshot(self, name: str | None, field: str = "version_name") -> Snapshot:
        """Return the version called `name`, or the current one if `name` is None. An error names `field`."""
        if name is None:
            return self.snapshot
        snapshot = self.named_versions.get(name)
        return snapshot or self._raise_not_found(field, NAMED, name, "names no version of this model")

    def close(self, detach_store: Callable[[], None]) -> None:
        """Free the batches and cancel the jobs. `detach_store` is called first, while no commit is in progress."""
        with self._commit_lock:
            detach_store()
            self._is_closed = True
            self.batches.clear()
            for job in self.jobs.values():
                job.cancel()

    @contextlib.contextmanager
    def lock_commits(self) -> Iterator[None]:
        """Hold the commit lock, which guards each change. Raise `RequestError` if the model was deleted."""
        with self._commit_lock:
            self._require_open()
            yield

    def commit(
        self,
        put: Iterable[Entry] = (),
        drop: Iterable[tuple[str, str]] = (),
        snapshot: Snapshot | None = None,
        records: Iterable[Fields] = (),
    ) -> None:
        """Store entries, and any new `snapshot` with its metric `records`, atomically. Call under `lock_commits`."""
        self.journal.save(put, drop, snapshot, [*list(self.history), *records][-_MAX_HISTORY:])
        self.snapshot = snapshot or self.snapshot
        self.history.extend(records)

    def commit_file(self, entry: Entry, snapshot: Snapshot | None = None) -> None:
        """Commit `entry` and any `snapshot`, and delete `entry.file` if the commit fails."""
        try:
            self.commit([entry], snapshot=snapshot)
        except RequestError:
            self.journal.discard_file(entry.file)
            raise

    @property
    def unsaved_snapshot(self) -> Snapshot | None:
        """The current snapshot if recovering it would need a replay of the log, or else None."""
        return self.snapshot if self.journal.record_count else None

    def register_dataset(self, dataset: Dataset) -> bool:
        """Register `dataset`, with the feature names of any scenario, and return whether it is new."""
        if dataset.scenario:
            dataset.require_compatible(self.config)
            dataset = dataset.with_feature_names(dataset.sampler.feature_names)
        with self.lock_commits():
            datasets = self.snapshot.datasets.with_datasets([dataset], self.config)
            if is_new := datasets is not self.snapshot.datasets:
                memory.budget.require("partitions", datasets.provenance_bytes)
                self.commit(snapshot=replace(self.snapshot, datasets=datasets))
        return is_new

    def get_batch(self, batch_id: str | None, field: str = "batch_id", split: Split | None = None) -> StoredBatch:
        """Return the resident batch `batch_id`, which must be in `split` if that is given. An error names `field`."""
        if batch_id is None:
            raise RequestError(field, "is required")
        stored = self.batches.get(batch_id) or self._raise_not_found(field, BATCH, batch_id, "is not resident")
        if split not in (None, stored.placement.split):
            cause = f"must name a {split} batch, but {batch_id!r} is in the {stored.placement.split} split"
            raise RequestError(field, cause, Reason.WRONG_SPLIT)
        return stored

    def upload_batch(
        self, placement: Placement, receive: Callable[[], tuple[Fields, Callable[[], str]]], label: str | None
    ) -> StoredBatch:
        """Store a caller's batch. A `label` replaces its reported SHA-256.

        `receive` returns the arrays and a function that returns their hash. It is not called if `placement` is invalid.
        """
        self._validate_placement(placement, "batch.provenance.", "batch.paths")
        arrays, digest = receive()
        is_resident = placement.batch_id in self.batches  # Otherwise the hash can finish during validation.
        if is_resident and (existing := self._find_duplicate(placement, [digest(), *sorted(arrays)])):
            return existing
        with prefix_error_field("batch"):
            batch, exercise = batches.build_batch(self.config, placement.paths, arrays)
        identity = [digest(), *sorted(arrays)]
        return self._store_batch(StoredBatch(placement, batch, label or digest(), identity, exercise), "batch")

    def simulate_batch(self, placement: Placement, monitor: Monitor) -> StoredBatch:
        """Simulate and store the paths of `placement` from its dataset's scenario."""
        dataset = self._validate_placement(placement, "", "paths")
        source = dataset.model_dump(include={"scenario", "seed"}) | {"range": [placement.first_path, placement.paths]}
        digest = hashlib.sha256(orjson.dumps(source)).hexdigest()
        if existing := self._find_duplicate(placement, [digest]):
            return existing
        dataset.require_compatible(self.config)
        sampler = dataset.sampler.to_device(self.rollout.device)
        sample = sampler.sample_paths(placement.first_path, placement.paths, self.config.dtype, monitor)
        new_batch = StoredBatch(placement, sample.batch, digest, [digest], None, sample.redraw_count)
        return self._store_batch(new_batch, "paths")

    def drop_batch(self, batch_id: str | None) -> tuple[str, int]:
        """Delete a batch, and return its id and its size in bytes."""
        with self.lock_commits():
            if batch_id is None or (BATCH, batch_id) not in self.load_errors:
                batch_id = self.get_batch(batch_id).placement.batch_id
            self.commit(drop=[(BATCH, batch_id)], snapshot=self.unsaved_snapshot)  # A replay may need this batch.
            stored = self.batches.pop(batch_id, None)
            self.load_errors.pop((BATCH, batch_id), None)
        return batch_id, stored.batch.size_bytes if stored else 0

    def apply_update(self, request: UpdateRequest, is_active: Callable[[], bool]) -> Fields:
        """Apply one update on a whole batch. Waiting for the write lock ends when `is_active` returns false."""
        fields = request.to_dict()
        if reply := self.replies.get(fields):
            return reply
        with self.acquire_write_lock(is_active):
            if reply := self.replies.get(fields):
                return reply
            before, started = self.require_version(request.expected_version), time.perf_counter()
            stored, policy = self.get_batch(request.batch_id, split="train"), self.rollout.policy
            after, metrics = before.apply_update(stored.batch)
            reply = {
                "version": after.version,
                "loss_before_update": (loss := float(metrics.losses[0])),
                "gradient_l2_norm": float(metrics.gradient_norms[0]),
                "updated_parameters": policy.blocks * int(optimizer.get_trained_mask(policy).sum()),
                "backward_update_ms": 1000 * (time.perf_counter() - started),
                "batch_id": request.batch_id,
                "batch_sha256": stored.sha256,
                "paths": stored.batch.paths,
                **self.build_tracking_fields(float(metrics.breaches[0]), loss, "source_loss_before_update"),
            }
            with self.lock_commits():
                if self.snapshot is not before:  # A dataset was registered meanwhile.
                    after = self.snapshot.with_weights_of(after, after.version)
                if self.journal.has_capacity and self.batches.get(request.batch_id) is stored:
                    self.journal.log_update(after, fields, reply)
                    self.snapshot = after
                    self.history.append(make_update_metric(reply))
                else:
                    self.commit(make_reply_entries(fields, reply), snapshot=after, records=[make_update_metric(reply)])
            return self.replies.put(fields, reply)

    def get_job(self, job_id: str | None) -> Job:
        """Return the job `job_id` of this model, or raise `RequestError`."""
        if job_id is None:
            raise RequestError("job_id", "is required")
        if (job := self.jobs.get(job_id)) is None:
            raise RequestError("job_id", f"{job_id!r} is not a job of this model", Reason.NOT_FOUND)
        return job

    def build_tracking_fields(self, breach_rate: float, loss: float, total_name: str) -> dict[str, float]:
        """Return a reply's tracking-penalty fields, if any. The key `total_name` has `loss` plus the penalty."""
        if (rule := self.config.tracking_penalty) is None:
            return {}
        penalty = rule.coefficient * breach_rate
        return {"tracking_violation_fraction": breach_rate, "tracking_penalty": penalty, total_name: loss + penalty}

    @contextlib.contextmanager
    def acquire_write_lock(self, is_active: Callable[[], bool]) -> Iterator[None]:
        """Hold the lock on the weights. Raise `RequestError` if `is_active` returns false while waiting."""
        if not self._write_lock.acquire(timeout=_POLL_SECONDS):
            self._wait_for_write_lock(is_active)
        try:
            self._require_open()
            yield
        finally:
            self._write_lock.release()

    def require_version(self, expected_version: int) -> Snapshot:
        """Return the current snapshot, or raise `RequestError` if it is not at `expected_version`."""
        if (snapshot := self.snapshot).version != expected_version:
            cause = f"is {expected_version}, but the model is at version {snapshot.version}"
            raise RequestError("expected_version", cause, Reason.STALE_VERSION, snapshot.version)
        return snapshot

    def _wait_for_write_lock(self, is_active: Callable[[], bool]) -> None:
        if not _waiter_slots.acquire(blocking=False):
            cause = f"{MAX_WAITING_CALLS} calls are already waiting for running jobs; retry later, or cancel the job"
            raise RequestError("", cause, Reason.BUSY)
        try:
            while not self._write_lock.acquire(timeout=_POLL_SECONDS):
                if not is_active():
                    raise RequestError("", "the call was cancelled", Reason.CANCELLED)
        finally:
            _waiter_slots.release()

    def _require_open(self) -> None:
        if self._is_closed:
            raise RequestError("model_id", f"{self.id!r} was deleted", Reason.UNKNOWN_MODEL)

    def _list_named_versions(self) -> list[Fields]:
        named_versions = sorted(self.named_versions.copy().items())
        return [{"name": name, "version": snapshot.version} for name, snapshot in named_versions]

    def _raise_not_found(self, field: str, kind: str, name: str, cause: str) -> NoReturn:
        load_error = self.load_errors.get((kind, name))
        cause = f"is stored but cannot be loaded: {load_error}" if load_error else cause
        raise RequestError(field, f"{name!r} {cause}", Reason.NOT_FOUND)

    def _validate_placement(self, placement: Placement, field_prefix: str, paths_field: str) -> Dataset:
        if (existing := self.batches.get(placement.batch_id)) and existing.placement != placement:
            self._find_duplicate(placement, None)
        with prefix_error_field(field_prefix.removesuffix(".")):
            dataset = self.snapshot.datasets[placement.dataset_id]
            dataset.require_range("first_path", placement.partition)
        self.config.require_rows(paths_field, placement.paths)
        return dataset

    def _find_duplicate(self, placement: Placement, identity: list[str] | None) -> StoredBatch | None:
        existing = self.batches.get(placement.batch_id)
        if existing and (existing.placement, existing.identity) != (placement, identity):
            cause = f"{placement.batch_id!r} is already resident with other content; drop it first"
            raise RequestError("batch_id", cause, Reason.ALREADY_EXISTS)
        return existing

    def _store_batch(self, new_batch: StoredBatch, field: str) -> StoredBatch:
        memory.budget.require(field, 1)  # Usage includes the batch, but small allocations skip the check.
        batch_id, batch = new_batch.placement.batch_id, new_batch.batch.to(self.rollout.device)
        stored = replace(new_batch, batch=batch, file=self.journal.write_file(new_batch.to_dict()))
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.journal.discard_file, stored.file)
            with self.lock_commits():
                if existing := self._find_duplicate(stored.placement, stored.identity):
                    return existing
                self.commit([Entry(BATCH, batch_id, {}, stored.file)])
                cleanup.pop_all()
                self.batches[batch_id] = stored
                self.load_errors.pop((BATCH, batch_id), None)
        return stored
