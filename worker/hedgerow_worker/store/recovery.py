"""Recovery of a model from its store: load the snapshot, replay the update log, and resume any running job."""

import collections
import logging
from dataclasses import replace

from hedgerow_protos import checkpoint_file
from hedgerow_worker import memory
from hedgerow_worker.errors import Reason, RequestError
from hedgerow_worker.store import journal, training_jobs
from hedgerow_worker.store.batches import StoredBatch
from hedgerow_worker.store.journal import BATCH, JOB, NAMED, PIN, REPLY, SNAPSHOT, STUDY, Journal
from hedgerow_worker.store.model import Model, make_update_metric
from hedgerow_worker.store.model_store import DataCorruptionError, ModelStore
from hedgerow_worker.store.snapshot import Snapshot

# Tolerance on the boot time, which shifts when the clock is adjusted.
_SAME_BOOT_SECONDS = 5

_log = logging.getLogger(__name__)


def recover_model(model_id: str, store: ModelStore) -> Model:
    """Load a model. A batch or named version that fails to load affects only the calls that use it."""
    entries = store.read_entries()
    files: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for entry in entries:
        files[entry.kind][entry.name] = entry.file or ""
    if not (file := files[SNAPSHOT].get("")):
        raise DataCorruptionError(f"the index of {store.path} names no snapshot")
    model = Model(model_id, _load_snapshot(store, file), Journal(store, file))
    for entry in entries:
        try:
            if entry.kind == SNAPSHOT:
                model.history.extend(entry.metadata["history"])
            elif entry.kind == REPLY:
                model.replies.put(entry.metadata["request"], entry.metadata["reply"])
            elif entry.kind == STUDY:
                model.study = entry.metadata["name"], files[STUDY][""]
            elif entry.kind == BATCH:
                model.batches[entry.name] = _load_batch(model, store, files[BATCH][entry.name])
            elif entry.kind == NAMED:
                named = _load_snapshot(store, files[NAMED][entry.name])
                model.named_versions[entry.name] = model.snapshot.with_weights_of(named, named.version)
        except (DataCorruptionError, RequestError) as error:
            model.load_errors[entry.kind, entry.name] = str(error)
            _log.error("A stored file cannot be loaded: %s", error, extra={"facts": {"model_id": model_id}})
    store.remove_orphans(entries)
    _replay_log(model, store, file)

    def load_pinned() -> dict[str, StoredBatch]:
        loaded = {batch.file: batch for batch in list(model.batches.values())}
        try:
            return {split: loaded.get(name) or _load_batch(model, store, name) for split, name in files[PIN].items()}
        except DataCorruptionError as corruption:
            raise RequestError("batch_id", str(corruption), Reason.NOT_FOUND) from None

    jobs = [entry for entry in entries if entry.kind == JOB]
    for entry in jobs:
        # An earlier job that is stored as running did end, but a full disk prevented storing its outcome.
        if entry is jobs[-1] or entry.metadata["status"]["state"] != "running":
            training_jobs.restore_job(model, entry, load_pinned)
    return model


def _load_snapshot(store: ModelStore, file: str) -> Snapshot:
    return Snapshot.from_checkpoint(checkpoint_file.load(store.verify_file(file)))


def _load_batch(model: Model, store: ModelStore, file: str) -> StoredBatch:
    if (path := store.path / file).exists():
        memory.require_memory("batch", path.stat().st_size)
    return StoredBatch.from_dict(store.read_dict(file), model.rollout.device, file)


def _replay_log(model: Model, store: ModelStore, file: str) -> None:
    """Replay the log. If the result may differ from the last acknowledged version, give it an unused version number."""
    records, end, corruption = store.read_records(file)
    rebooted = bool(records) and abs(records[0]["boot"] - journal.BOOT_TIME) > _SAME_BOOT_SECONDS
    if corruption and not rebooted:
        raise corruption
    saved_version = model.snapshot.version
    for record in records:
        request, reply = record["request"], record["reply"]
        model.snapshot = model.snapshot.apply_update(model.get_batch(request["batch_id"]).batch)[0]
        model.history.append(make_update_metric(reply))
        model.replies.put(request, reply)
        model.journal.track_record(record, end)
    if rebooted:
        version, cause = saved_version + journal.MAX_LOG_RECORDS + 1, "the machine stopped before its log was synced"
    elif records and records[-1]["weights"] != journal.compute_weights_checksum(model.snapshot):
        version, cause = model.snapshot.version + 1, "its logged updates gave other weights this time"
    else:
        return
    with model.lock_commits():
        model.commit(snapshot=replace(model.snapshot, version=version))
    _log.warning("A model has a new version, as %s", cause, extra={"facts": {"model_id": model.id, "version": version}})
