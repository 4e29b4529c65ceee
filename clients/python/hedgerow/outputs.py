"""Write output directories atomically, and never over an input.

New files are written to a staging directory inside the output directory, so that its other files are preserved.
Renaming it to `_COMMITTED` commits them. They are then moved into place under an exclusive lock; if the process dies
meanwhile, the next reader or writer completes the move.
"""

import contextlib
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from hedgerow.errors import InvalidInputError
from hedgerow_protos.atomic_write import sync_path

MANIFEST, RESULT, REPORT = "manifest.json", "result.json", "report.html"
POLICY, START, HOLDER = "policy.safetensors", "start.safetensors", "holder.safetensors"
PATHS, LEDGER = "paths.npz", "ledger.parquet"
RUN_FILES = (MANIFEST, RESULT, REPORT, POLICY, START, PATHS, LEDGER)

_STAGING, _COMMITTED, _TOMBSTONE = ".hedgerow-staging-", ".hedgerow-committed", ".removed"

PathLike = str | os.PathLike[str]


def require_distinct(field: str, outputs: Iterable[PathLike], inputs: Iterable[PathLike]) -> None:
    """Raise InvalidInputError on `field` if a path of `outputs` is the same file as one of `inputs`, links included."""
    existing = [Path(path) for path in inputs if Path(path).is_file()]
    for output in filter(Path.is_file, map(Path, outputs)):
        if any(map(output.samefile, existing)):
            raise InvalidInputError(field, f"would overwrite the input {output}; choose another name")


def require_no_run(field: str, directory: Path) -> None:
    """Raise InvalidInputError on `field` if `directory` holds the results of `hedgerow run`."""
    if (directory / MANIFEST).exists() and (directory / POLICY).exists():
        raise InvalidInputError(field, f"{directory} holds the results of `hedgerow run`; choose another directory")


@contextlib.contextmanager
def publish_directory(directory: PathLike, optional_names: Iterable[str] = ()) -> Iterator[Path]:
    """Yield a staging directory whose files then replace those in `directory` atomically.

    A file in `optional_names` that was not written is removed, since it would belong to an earlier result.
    """
    (directory := Path(directory)).mkdir(parents=True, exist_ok=True)
    staging = directory / f"{_STAGING}{uuid.uuid4().hex}"
    with contextlib.ExitStack() as cleanup:
        with _lock(directory, fcntl.LOCK_EX):
            _remove_abandoned(directory)
            staging.mkdir()
            cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
            cleanup.enter_context(_lock(staging, fcntl.LOCK_EX))
        yield staging
        names = {path.name for path in staging.iterdir()}
        for name in set(optional_names) - names:
            (staging / f"{name}{_TOMBSTONE}").touch()
        for name in names:
            if (directory / name).is_dir():
                raise InvalidInputError(str(directory / name), "is a directory, so no result can be written there")
            sync_path(staging / name)
        sync_path(staging)
        with _lock(directory, fcntl.LOCK_EX):
            _complete_commit(directory)
            if MANIFEST not in names:
                require_no_run("directory", directory)
            staging.rename(directory / _COMMITTED)
            sync_path(directory)
            _complete_commit(directory)


@contextlib.contextmanager
def lock_for_reading(directory: Path) -> Iterator[None]:
    """Hold a shared lock on `directory`, so that all the files that are read belong to one result."""
    if (directory / _COMMITTED).exists():
        with _lock(directory, fcntl.LOCK_EX):
            _complete_commit(directory)
    with _lock(directory, fcntl.LOCK_SH):
        yield


def _complete_commit(directory: Path) -> None:
    if (committed := directory / _COMMITTED).exists():
        for path in list(committed.iterdir()):
            if path.suffix == _TOMBSTONE:
                (directory / path.stem).unlink(missing_ok=True)
                path.unlink()
            else:
                path.replace(directory / path.name)
        committed.rmdir()


def _remove_abandoned(directory: Path) -> None:
    """Remove the staging directories of writers that were killed, which no longer hold their locks."""
    for staging in directory.glob(f"{_STAGING}*"):
        with contextlib.suppress(OSError), _lock(staging, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(staging)


@contextlib.contextmanager
def _lock(directory: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)
