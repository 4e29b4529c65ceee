"""A study's `files` table: its validation, reader options and checksums."""

import hashlib
from pathlib import Path
from typing import Any

from hedgerow.errors import InvalidInputError
from hedgerow.studies import FILE_ROLES, READER_OPTIONS
from hedgerow_protos.errors import suggest_name
from hedgerow_protos.forms import Fields


def validate_files(study: Fields) -> Fields:
    """Validate the `files` table of `study`, and return it with its values as strings."""
    if not isinstance(files := study.get("files", {}), dict):
        raise InvalidInputError("files", "must be a table")
    for key, value in files.items():
        if key not in (allowed_keys := (*FILE_ROLES, *READER_OPTIONS, "style")):
            raise InvalidInputError(f"files.{key}", f"unknown field; {suggest_name(key, allowed_keys)}")
        if not isinstance(value, str | Path):
            raise InvalidInputError(f"files.{key}", f"must be text, not {value!r:.40}")
    return {key: str(value) for key, value in files.items()}


def get_reader_options(files: Fields) -> Any:
    """Return the entries of `files` that are keyword arguments of the file readers."""
    return {key: files[key] for key in READER_OPTIONS if key in files}


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def list_input_files(files: Fields) -> list[str]:
    """Return the entries of `files` that are paths."""
    return [files[role] for role in FILE_ROLES if role in files]


def format_location(path: str, row: int) -> str:
    """Return the file name of `path` and the number `row`, as an error's field."""
    return f"{Path(path).name}, row {row}"
