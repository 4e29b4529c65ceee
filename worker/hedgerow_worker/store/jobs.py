"""Long-running jobs. Each has a thread, waits for a scheduler slot, and can be watched or cancelled by any caller."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Hashable
from dataclasses import asdict, replace
from typing import Any

from hedgerow_protos.forms import Fields
from hedgerow_worker import memory, metal, parallel
from hedgerow_worker.errors import Reason, RequestError, to_request_error
from hedgerow_worker.learning.training import Training
from hedgerow_worker.progress import Monitor, Progress
from hedgerow_worker.store.scheduling import Scheduler, Ticket

MAX_JOBS = 256
_MAX_CURVE_POINTS = 256

# Process-wide, because all jobs share the process's cores.
scheduler = Scheduler()
_active_jobs: list[Job] = []

_log = logging.getLogger(__name__)


def summarize_training(training: Training) -> dict[str, Any]:
    """Return `training` as a Training message's dict."""
    fields = {name: value for name, value in vars(training).items() if name != "train_state"}
    return fields | {"curve": [asdict(point) for point in training.curve]}


def list_active_jobs() -> list[Job]:
    """Return the running and queued jobs, oldest first."""
    return _active_jobs.copy()


def require_capacity() -> None:
    """Raise `RequestError` with `Reason.BUSY` if `MAX_JOBS` jobs are running or queued."""
    if len(_active_jobs) >= MAX_JOBS:
        raise RequestError("", f"the limit of {MAX_JOBS} running and queued jobs is reached; retry later", Reason.BUSY)


class Job:
    """A cancellable job. `call` names the RPC that submitted it, and `owner` is the key of its scheduler queue."""

    def __init__(self, call: str, owner: Hashable, model_id: str, title: str = "", job_id: str | None = None) -> None:
        self.id, self.call, self.model_id, self.title = job_id or uuid.uuid4().hex, call, model_id, title
        self.monitor, self.ended = Monitor(self._record_progress), threading.Event()
        self.version, self.progress = 0, Progress("starting", 0, 1)
        self.outcome: Fields = {"state": "running"}
        self.on_progress: Callable[[Progress], None] = lambda progress: None
        self._ticket, self._accepted_at = Ticket(owner), time.monotonic()
        self._curve: list[Progress] = []
        self._thread: threading.Thread | None = None

    def start(self, work: Callable[[Monitor], Fields], finish: Callable[[Fields], None]) -> None:
        """Run `work` on a new thread. It returns the status fields that it changes.

        `finish` receives those fields, or the failure, before they are visible to any other thread.
        """

        def run() -> None:
            outcome = self._execute(work)
            scheduler.release(self._ticket)
            try:
                finish(outcome)
            finally:
                self.outcome, self._curve, self._thread = outcome, [], None
                _active_jobs.remove(self)
                self.ended.set()
            log_fields = {"job_id": self.id, "call": self.call, "model_id": self.model_id, "state": outcome["state"]}
            _log.info("A job ended", extra={"facts": log_fields})

        _active_jobs.append(self)
        scheduler.enqueue(self._ticket)
        self._thread = threading.Thread(target=run, name=f"job-{self.id}", daemon=True)
        self._thread.start()

    def cancel(self) -> None:
        """Request cancellation, and release the job's slot or queue position."""
        self.monitor.cancelled.set()
        scheduler.release(self._ticket)

    @property
    def is_queued(self) -> bool:
        return self._thread is not None and not self._ticket.may_run.is_set()

    def get_status(self) -> Fields:
        """Return the job as a Job message's dict."""
        progress = replace(self.progress, stage="queued") if self.is_queued else self.progress
        return {"job_id": self.id, "version": self.version, "progress": asdict(progress)} | self.outcome

    def get_overview(self) -> Fields:
        """Return the job as a Work message's dict."""
        names = {"job_id": self.id, "call": self.call, "model_id": self.model_id, "title": self.title}
        progress_fields = {"progress": self.get_status()["progress"], "curve": [*map(asdict, list(self._curve))]}
        return names | progress_fields | {"seconds": time.monotonic() - self._accepted_at}

    def _execute(self, work: Callable[[Monitor], Fields]) -> Fields:
        try:
            self._ticket.may_run.wait()
            if self.monitor.cancelled.is_set():
                return {"state": "cancelled"}
            with memory.budget, metal.guard_thread():
                return work(self.monitor)
        except Exception as error:
            if (request_error := to_request_error(error)).reason is Reason.INTERNAL:
                _log.exception("A job failed")
            if request_error.reason is Reason.CANCELLED:
                return {"state": "cancelled"}
            return {"state": "failed", "failure": request_error.to_dict()}

    def _record_progress(self, progress: Progress) -> None:
        self.progress = progress
        if progress.loss is not None:
            self._extend_curve(progress)
        self.on_progress(progress)
        # Do not yield in a parallel region: it also reports from pool threads, and under a lock that they need.
        if threading.current_thread() is self._thread and not parallel.is_in_parallel_map():
            scheduler.yield_slot(self._ticket)

    def _extend_curve(self, progress: Progress) -> None:
        curve = self._curve
        if not curve or curve[-1].stage != progress.stage or curve[-1].done > progress.done:
            self._curve = [progress]
        elif (progress.done - curve[-1].done) * _MAX_CURVE_POINTS >= progress.done:
            self._curve = [*(curve if len(curve) < _MAX_CURVE_POINTS else curve[::2]), progress]
