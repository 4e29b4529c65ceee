"""One model's files: an SQLite index of entries, the files that they reference, and an update log for the snapshot.

A file is written and synced before an entry references it, and is immutable, so a change takes effect when the index
commits. Every entry, file and log line has a checksum. No file stays open between changes.
"""

import contextlib
import os
import sqlite3
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import safetensors
import safetensors.numpy

from hedgerow_protos.atomic_write import sync_descriptor, sync_path
from hedgerow_protos.forms import Fields
from hedgerow_worker.errors import Reason, RequestError

_INDEX, _SUFFIX, _TENSOR = "index.sqlite", ".safetensors", "$tensor"
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS entries (kind, name, facts, file, checksum, UNIQUE (kind, name) ON CONFLICT REPLACE)"
)
_PRUNE = "DELETE FROM entries WHERE rowid IN (SELECT rowid FROM entries WHERE kind = ? ORDER BY rowid DESC LIMIT ?, -1)"
_STORAGE_ERRORS = (OSError, sqlite3.Error, safetensors.SafetensorError)


class DataCorruptionError(Exception):
    """A stored file is missing, is unreadable or does not match its checksum."""


class Entry(NamedTuple):
    """A row of the index, unique by `kind` and `name`, with JSON metadata and an optional file name."""

    kind: str
    name: str
    metadata: Fields
    file: str | None = None


@contextlib.contextmanager
def convert_storage_errors() -> Iterator[None]:
    """Convert file system and SQLite errors to `RequestError` with `Reason.STORAGE`."""
    try:
        yield
    except _STORAGE_ERRORS as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise RequestError("", f"the state directory cannot be written: {cause}", Reason.STORAGE) from None


def make_file_name(stem: str, path: Path) -> str:
    """Return a file name made of `stem` and the CRC-32 of the content at `path`."""
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return f"{stem}.{checksum:08x}{_SUFFIX}"


class ModelStore:
    """The index, data files and update log in the directory `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read_entries(self, kind: str = "%") -> list[Entry]:
        """Return the entries of `kind` ("%" for all), oldest first, after verifying every entry's checksum."""
        if not (self.path / _INDEX).exists():
            raise DataCorruptionError(f"{self.path / _INDEX} is missing")
        try:
            with self._index() as index:
                rows = index.execute("SELECT * FROM entries NOT INDEXED ORDER BY rowid").fetchall()
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise DataCorruptionError(f"{self.path / _INDEX} is damaged: {error}") from None
        if not rows or any(row[-1] != _hash_row(row[:-1]) for row in rows):
            raise DataCorruptionError(f"{self.path / _INDEX} is damaged: its entries do not match their checksums")
        return [Entry(row[0], row[1], orjson.loads(row[2]), row[3]) for row in rows if kind in ("%", row[0])]

    def commit_entries(
        self, put: Iterable[Entry], drop: Iterable[tuple[str, str]] = (), max_counts: Iterable[tuple[str, int]] = ()
    ) -> None:
        """Remove `drop` and add `put` in one transaction, then delete the files that are no longer referenced.

        `max_counts` bounds the number of entries of each kind; the oldest are evicted first.
        """
        rows = [(entry.kind, entry.name, orjson.dumps(entry.metadata), entry.file) for entry in put]
        with convert_storage_errors(), self._index() as index, index:
            index.execute(_SCHEMA)
            before = _list_files(index)
            index.executemany("DELETE FROM entries WHERE kind = ? AND name = ?", drop)
            index.executemany("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", [(*row, _hash_row(row)) for row in rows])
            index.executemany(_PRUNE, max_counts)
            unreferenced = before - _list_files(index)
        for file in unreferenced:
            self.discard_file(file)

    def write_file(self, save: Callable[[Path], None]) -> str:
        """Create a synced file with `save` and return its name. The caller must put it in an entry or discard it."""
        partial = self.path / uuid.uuid4().hex
        with convert_storage_errors():
            try:
                save(partial)
                sync_path(partial)
                name = partial.rename(self.path / make_file_name(partial.name, partial)).name
                sync_path(self.path)
            finally:
                partial.unlink(missing_ok=True)
        return name

    def write_dict(self, content: Fields) -> str:
        """Like `write_file`, for JSON-like `content` with arrays at any depth."""
        tensors: Fields = {}

        def extract_tensor(value: Any) -> Any:
            if isinstance(value, np.generic):
                return value.item()
            tensors[str(len(tensors))] = np.asarray(value, order="C")
            return {_TENSOR: len(tensors) - 1}

        header = {"hedgerow": orjson.dumps(content, extract_tensor).decode()}
        return self.write_file(lambda path: safetensors.numpy.save_file(tensors, path, header))

    def read_dict(self, file: str) -> Any:
        """Return the content that `write_dict` stored in `file`."""

        def insert_tensors(value: Any) -> Any:
            if not isinstance(value, dict):
                return [*map(insert_tensors, value)] if isinstance(value, list) else value
            if type(value.get(_TENSOR)) is int:
                return reader.get_tensor(str(value[_TENSOR]))
            return {key: insert_tensors(item) for key, item in value.items()}

        with safetensors.safe_open(self.verify_file(file), "numpy") as reader:
            return insert_tensors(orjson.loads(reader.metadata()["hedgerow"]))

    def verify_file(self, file: str) -> Path:
        """Return the path of `file`, or raise `DataCorruptionError` if it does not match the checksum in its name."""
        try:
            if make_file_name(file.partition(".")[0], path := self.path / file) == file:
                return path
        except OSError as error:
            raise DataCorruptionError(f"{path} cannot be read: {error.strerror}") from None
        raise DataCorruptionError(f"{path} is damaged: it does not match its checksum")

    def discard_file(self, file: str) -> None:
        """Delete `file` and its log, ignoring errors."""
        for path in (self.path / file, self._get_log_path(file)):
            with contextlib.suppress(OSError):  # `remove_orphans` retries at the next load.
                path.unlink()

    def remove_orphans(self, entries: Iterable[Entry]) -> None:
        """Delete a killed worker's unreferenced files: those whose names start with 32 hex digits or a dot."""
        referenced = {entry.file.partition(".")[0] for entry in entries if entry.file}
        for path in [*self.path.glob("[0-9a-f]" * 32 + "*"), *self.path.glob(".*")]:
            if path.name.partition(".")[0] not in referenced and path.is_file():
                self.discard_file(path.name)

    def append_record(self, file: str, offset: int, record: Fields) -> int:
        """Write `record` at byte `offset` of the log of `file`, over any torn line, and return the new end offset.

        Only the first record is synced.
        """
        content = orjson.dumps(record)
        line = b"%08x %b\n" % (zlib.crc32(content), content)
        with convert_storage_errors():
            descriptor = os.open(self._get_log_path(file), os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                written = 0
                while written < len(line):
                    written += os.pwrite(descriptor, line[written:], offset + written)
                if offset == 0:
                    sync_descriptor(descriptor)
                    sync_path(self.path)
            except OSError:
                os.ftruncate(descriptor, offset)
                raise
            finally:
                os.close(descriptor)
        return offset + len(line)

    def read_records(self, file: str) -> tuple[list[Fields], int, DataCorruptionError | None]:
        """Return the log's valid records, their end offset, and any later corruption, ignoring a torn last line."""
        records: list[Fields] = []
        path, end = self._get_log_path(file), 0
        for line in (path.read_bytes() if path.exists() else b"").split(b"\n")[:-1]:
            if line[:9] != b"%08x " % zlib.crc32(line[9:]):
                return records, end, DataCorruptionError(f"{path} is damaged at line {len(records) + 1}")
            records.append(orjson.loads(line[9:]))
            end += len(line) + 1
        return records, end, None

    def _get_log_path(self, file: str) -> Path:
        return self.path / f"{file.partition('.')[0]}.log"

    @contextlib.contextmanager
    def _index(self) -> Iterator[sqlite3.Connection]:
        with contextlib.closing(sqlite3.connect(self.path / _INDEX)) as index:
            # A persistent journal retains its disk space, so that a batch can still be dropped on a full disk.
            index.executescript("PRAGMA journal_mode = PERSIST; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
            yield index


def _list_files(index: sqlite3.Connection) -> set[str]:
    return {file for [file] in index.execute("SELECT file FROM entries WHERE file IS NOT NULL")}


def _hash_row(row: tuple[object, ...]) -> int:
    return zlib.crc32(ascii(row).encode())
