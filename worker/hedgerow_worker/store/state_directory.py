"""The state directory: a lock file, a format version, and a directory for each model under `models`."""

import fcntl
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from hedgerow_protos.atomic_write import sync_path, write_atomic
from hedgerow_worker.store.journal import SNAPSHOT
from hedgerow_worker.store.model_store import Entry, ModelStore, convert_storage_errors, make_file_name

FORMAT_VERSION = 2

_TEMPORARY_PREFIX = ".aside-"


class StateDirectory:
    """Locks `root`, creating or migrating it if necessary. Raises `OSError` if it is in use or of an unknown format."""

    def __init__(self, root: Path) -> None:
        self._models = root / "models"
        root.mkdir(0o700, parents=True, exist_ok=True)
        self._models.mkdir(exist_ok=True)
        self._lock = (root / "lock").open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            advice = "give this one another --state-dir, or --ephemeral"
            raise OSError(f"another worker is using the state directory {root}; {advice}") from None
        if not (stamp := root / "format").exists():
            self._migrate_format_1()
            write_atomic(stamp, f"{FORMAT_VERSION}\n".encode(), durable=True)
        if (version := stamp.read_text(errors="replace").strip()) != str(FORMAT_VERSION):
            raise OSError(f"{stamp} says {version!r:.20}, and this release reads formats up to {FORMAT_VERSION}")
        for path in self._models.glob(f"{_TEMPORARY_PREFIX}*"):
            shutil.rmtree(path, ignore_errors=True)

    def list_stores(self) -> Iterator[tuple[str, ModelStore]]:
        """Yield the id and the store of each model."""
        return ((model_id, ModelStore(path)) for model_id, path in self._list_model_paths(""))

    def create_store(self) -> ModelStore:
        """Return an empty temporary store, which belongs to no model until `publish_store`."""
        with convert_storage_errors():
            (path := self._make_temporary_path()).mkdir()
        return ModelStore(path)

    def publish_store(self, store: ModelStore, model_id: str) -> None:
        """Rename the store to the hex of `model_id`, so that ids that differ only in case are distinct on any file
        system.
        """
        self._move(store, self._models / model_id.encode().hex())

    def detach_store(self, store: ModelStore) -> None:
        """Rename the store to a temporary name, which the next start deletes."""
        self._move(store, self._make_temporary_path())

    def delete_store(self, store: ModelStore) -> None:
        """Delete the files of a temporary or detached store."""
        shutil.rmtree(store.path, ignore_errors=True)

    def _move(self, store: ModelStore, path: Path) -> None:
        with convert_storage_errors():
            store.path = store.path.rename(path)
            sync_path(self._models)

    def _make_temporary_path(self) -> Path:
        return self._models / f"{_TEMPORARY_PREFIX}{uuid.uuid4().hex}"

    def _list_model_paths(self, suffix: str) -> Iterator[tuple[str, Path]]:
        for path in sorted(self._models.iterdir()):
            if match := re.fullmatch(f"((?:[2-7][0-9a-f])+){suffix}", path.name):  # Ignore others, such as backups.
                yield bytes.fromhex(match[1]).decode(), path

    def _migrate_format_1(self) -> None:
        """Move each model's single checkpoint file into a store, unread. An interrupted migration can be repeated."""
        for _, checkpoint in self._list_model_paths(r"\.safetensors"):
            store, file = ModelStore(checkpoint.with_suffix("")), make_file_name(uuid.uuid4().hex, checkpoint)
            store.path.mkdir(exist_ok=True)
            store.commit_entries([Entry(SNAPSHOT, "", {"history": []}, file)])
            sync_path(checkpoint)
            checkpoint.rename(store.path / file)
            sync_path(store.path)
        sync_path(self._models)
