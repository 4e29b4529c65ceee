"""The registry of a worker's models, by id."""

import contextlib
import logging
import re
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from hedgerow_protos.errors import SchemaError
from hedgerow_protos.forms import Fields
from hedgerow_worker import memory, metal
from hedgerow_worker.errors import Reason, RequestError, to_request_error
from hedgerow_worker.store.idempotency import IdempotencyCache
from hedgerow_worker.store.journal import ORIGIN, Journal
from hedgerow_worker.store.model import Model
from hedgerow_worker.store.model_store import DataCorruptionError, Entry, ModelStore
from hedgerow_worker.store.recovery import recover_model
from hedgerow_worker.store.snapshot import Snapshot
from hedgerow_worker.store.state_directory import StateDirectory

MAX_MODELS = 100_000

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _RegistryEntry:
    """An entry that loads `model` on first access.

    If loading fails, `problem` has the error message, `id` stays reserved and the files are not deleted. Loading is
    retried unless `is_final`.
    """

    id: str
    store: ModelStore | None
    model: Model | None = None
    problem: str | None = None
    is_final: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


class Registry:
    """Creates, loads and deletes models. They are durable if `directory` is not None."""

    def __init__(self, directory: StateDirectory | None) -> None:
        self._directory, self.is_durable = directory, directory is not None
        self._entries: dict[str, _RegistryEntry] = {}
        self._created: IdempotencyCache[_RegistryEntry] = IdempotencyCache()
        self._lock = threading.Lock()
        for model_id, store in directory.list_stores() if directory else ():
            entry = self._entries[model_id] = _RegistryEntry(model_id, store)
            with contextlib.suppress(DataCorruptionError):  # Loading reports it.
                for origin in store.read_entries(ORIGIN):
                    self._created.put(origin.name, origin.metadata["request"], entry)

    @metal.guard_thread()
    def load_all(self) -> None:
        """Load every stored model and resume its job. Calls are served meanwhile."""
        for entry in list(self._entries.values()):
            self._load(entry)

    @metal.guard_thread()
    def save_all(self) -> None:
        """Replace each update log by a snapshot, so that the next start has nothing to replay."""
        for model in self.list_loaded():
            with contextlib.suppress(RequestError), model.lock_commits():  # On failure, the log remains valid.
                if model.unsaved_snapshot:
                    model.commit(snapshot=model.unsaved_snapshot)

    def list_ids(self) -> list[str]:
        """Return the sorted ids of all models, loaded or not."""
        return sorted(self._entries)

    def list_loaded(self) -> list[Model]:
        """Return the models that are in memory."""
        return [model for entry in list(self._entries.values()) if (model := entry.model)]

    def list_summaries(self) -> list[Fields]:
        """Return a ModelSummary message's dict for each model, sorted by id."""
        return [
            model.get_summary() if (model := entry.model) else {"model_id": name, "problem": entry.problem or "loading"}
            for name, entry in sorted(self._entries.copy().items())
        ]

    def get(self, model_id: str) -> Model:
        """Return a model, loading it if necessary, or raise `RequestError` with `Reason.UNKNOWN_MODEL`."""
        entry = self._get_entry(model_id)
        if (model := entry.model or self._load(entry)) is None:
            raise RequestError("model_id", f"{model_id!r} {entry.problem}", Reason.UNKNOWN_MODEL)
        metal.register_device(model.rollout.device)
        return model

    def create(
        self,
        model_id: str | None,
        build: Callable[[], Snapshot],
        request_id: str | None = None,
        request: str | None = None,
    ) -> Model:
        """Add a model with the snapshot that `build` returns. `build` may be slow, and runs under no lock.

        `request` is a digest that distinguishes a retry from a reuse of `request_id`.
        """
        if model_id and not re.fullmatch("[A-Za-z0-9_-]{1,64}", model_id):
            raise RequestError("model_id", f"must be 1 to 64 letters, digits, '_' or '-', not {model_id!r:.100}")
        if request_id is not None and not 1 <= len(request_id.encode()) <= 128:
            raise RequestError("request_id", "must be 1 to 128 bytes long")
        model_id = model_id or uuid.uuid4().hex
        if existing_id := self._find_created(model_id, request_id, request):
            return self.get(existing_id)
        memory.budget.require("model_id", 1)
        snapshot = build()
        snapshot.policy.rollout.get_fallback_reason()  # Traces the policy, so that a faulty plug-in is rejected now.
        with contextlib.ExitStack() as cleanup:
            directory, store = self._directory, None
            if directory:
                cleanup.callback(directory.delete_store, store := directory.create_store())
            model = Model(model_id, snapshot, Journal(store))
            model.commit([Entry(ORIGIN, request_id, {"request": request})] if request_id else [], snapshot=snapshot)
            with self._lock:
                if not (existing_id := self._find_created(model_id, request_id, request)):
                    if directory and store:
                        directory.publish_store(store, model_id)
                    cleanup.pop_all()
                    entry = _RegistryEntry(model_id, store, model, is_final=True)
                    self._entries[model_id] = self._created.put(request_id, request, entry)
        return self.get(existing_id) if existing_id else model

    def delete(self, model_id: str) -> None:
        """Cancel a model's jobs, and delete the model and its files."""
        entry, directory = self._get_entry(model_id), self._directory

        def detach_store() -> None:
            with self._lock:
                if self._entries.get(model_id) is not entry:
                    raise RequestError("model_id", f"{model_id!r} was deleted", Reason.UNKNOWN_MODEL)
                if directory and entry.store:
                    directory.detach_store(entry.store)
                del self._entries[model_id]

        with entry.lock:
            if entry.model:
                entry.model.close(detach_store)
            else:
                detach_store()
            entry.model, entry.problem, entry.is_final = None, "was deleted", True
        if directory and entry.store:
            directory.delete_store(entry.store)

    def _get_entry(self, model_id: str) -> _RegistryEntry:
        if (entry := self._entries.get(model_id)) is None:
            raise RequestError("model_id", f"{model_id!r:.100} is not a model here", Reason.UNKNOWN_MODEL)
        return entry

    def _load(self, entry: _RegistryEntry) -> Model | None:
        with entry.lock:
            if entry.store and not entry.is_final:
                try:
                    entry.model, entry.is_final = recover_model(entry.id, entry.store), True
                except Exception as error:
                    # Retry later if memory or disk space was insufficient.
                    entry.is_final = to_request_error(error).reason not in (Reason.LIMIT, Reason.STORAGE)
                    entry.problem = f"is stored but cannot be loaded: {error}"
                    is_expected = isinstance(error, DataCorruptionError | SchemaError | RequestError | OSError)
                    extra = {"facts": {"model_id": entry.id}}
                    _log.error("A model %s", entry.problem, exc_info=not is_expected, extra=extra)
            return entry.model

    def _find_created(self, model_id: str, request_id: str | None, request: str | None) -> str | None:
        """Return the id of the model that this request already created, if any.

        Raise `RequestError` if `model_id` is in use or the registry has `MAX_MODELS` models.
        """
        if created := self._created.get(request_id, request):
            if self._entries.get(created.id) is not created:
                raise RequestError("request_id", "made a model that has since been deleted", Reason.ALREADY_EXISTS)
            return created.id
        if model_id in self._entries:
            raise RequestError("model_id", f"{model_id!r} already exists", Reason.ALREADY_EXISTS)
        if len(self._entries) >= MAX_MODELS:
            raise RequestError("model_id", f"this worker has its limit of {MAX_MODELS:,} models", Reason.LIMIT)
        return None
