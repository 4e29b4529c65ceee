"""What a model writes to its store before it acknowledges a change. `recovery` reads it.

Every change is synced except a single update, which is one log line to be replayed from the last snapshot.
"""

import functools
import zlib
from collections.abc import Iterable

import psutil

from hedgerow_protos import checkpoint_file
from hedgerow_protos.forms import Fields
from hedgerow_worker.errors import RequestError
from hedgerow_worker.store.idempotency import MAX_CACHED_REPLIES
from hedgerow_worker.store.model_store import Entry, ModelStore
from hedgerow_worker.store.snapshot import Snapshot

# Entry kinds. A pin retains a batch's file for the running job, even if the batch is dropped.
SNAPSHOT, ORIGIN, BATCH, NAMED, JOB, PIN, REPLY, STUDY = "snapshot origin batch named job pin reply study".split()

MAX_STORED_JOBS = 256
MAX_LOG_RECORDS = 1000
"""Recovery from a power failure relies on this bound, so it must never be lowered."""
_MAX_REPLAY_SECONDS = 2.0

BOOT_TIME = psutil.boot_time()


def compute_weights_checksum(snapshot: Snapshot) -> int:
    """Return the CRC-32 of the snapshot's weights."""
    return zlib.crc32(snapshot.train_state.weights.numpy(force=True))


def make_reply_entries(request: Fields, reply: Fields) -> list[Entry]:
    """Return the entry that stores `reply` for retries, or no entry if `request` has no `request_id`."""
    request_id = request.get("request_id")
    return [] if request_id is None else [Entry(REPLY, request_id, {"request": request, "reply": reply})]


class Journal:
    """A model's write-ahead journal, a no-op if `store` is None. Hold the model's lock for `log_update` and `save`."""

    def __init__(self, store: ModelStore | None, snapshot_file: str = "") -> None:
        self.store, self._snapshot_file = store, snapshot_file
        self.record_count, self._log_end, self._replay_seconds = 0, 0, 0.0

    @property
    def has_capacity(self) -> bool:
        return self.record_count < MAX_LOG_RECORDS and self._replay_seconds < _MAX_REPLAY_SECONDS

    def log_update(self, snapshot: Snapshot, request: Fields, reply: Fields) -> None:
        """Append the update that produced `snapshot` to the log."""
        if self.store:
            checksum = compute_weights_checksum(snapshot)
            record = {"request": request, "reply": reply, "weights": checksum, "boot": BOOT_TIME}
            self.track_record(record, self.store.append_record(self._snapshot_file, self._log_end, record))

    def track_record(self, record: Fields, end: int) -> None:
        """Account for a `record` that is in the log. `end` is the offset of the next one, in bytes."""
        self.record_count, self._log_end = self.record_count + 1, end
        self._replay_seconds += record["reply"]["backward_update_ms"] / 1000

    def write_file(self, content: Snapshot | Fields) -> str | None:
        """Write `content` to a new file for an entry of the next `save`, and return the file's name."""
        if self.store is None:
            return None
        if isinstance(content, Snapshot):
            return self.store.write_file(functools.partial(checkpoint_file.save, content.to_checkpoint()))
        return self.store.write_dict(content)

    def discard_file(self, file: str | None) -> None:
        """Delete a `file` that no entry references."""
        if self.store and file:
            self.store.discard_file(file)

    def save(
        self, put: Iterable[Entry], drop: Iterable[tuple[str, str]], snapshot: Snapshot | None, history: list[Fields]
    ) -> None:
        """Add `put` and remove `drop` in one transaction. A `snapshot` replaces the previous one and its log."""
        if self.store is None:
            return
        if file := self.write_file(snapshot) if snapshot else None:
            logged = self.store.read_records(self._snapshot_file)[0] if self.record_count else []
            replies = [entry for record in logged for entry in make_reply_entries(record["request"], record["reply"])]
            put = [*replies, *put, Entry(SNAPSHOT, "", {"history": history}, file)]
        try:
            self.store.commit_entries(put, drop, [(REPLY, MAX_CACHED_REPLIES), (JOB, MAX_STORED_JOBS)])
        except RequestError:
            self.discard_file(file)
            raise
        if file:
            self._snapshot_file, self.record_count, self._log_end, self._replay_seconds = file, 0, 0, 0.0
