"""A run's manifest: what was computed from which inputs, and the checksum of each output file."""

import contextlib
import importlib.metadata
import os
import platform
from pathlib import Path

import orjson

from hedgerow.desk.input_files import hash_file
from hedgerow.desk.study_resolution import ResolvedStudy
from hedgerow.errors import InvalidInputError
from hedgerow.outputs import MANIFEST, POLICY, lock_for_reading
from hedgerow.studies import FILE_ROLES
from hedgerow_protos import checkpoint_file
from hedgerow_protos.build import get_library_versions
from hedgerow_protos.errors import SchemaError
from hedgerow_protos.forms import Fields

FORMAT_VERSION = 1
TEST_BATCH = "test"
"""The id of the resident batch that a run on `files.scenarios` is scored on."""


def write_manifest(staging: Path, directory: Path, resolved: ResolvedStudy, fields: Fields, worker: Fields) -> None:
    """Write the manifest of the files in `staging`, which will be published in `directory`.

    `fields` is the RunStudyResponse, and `worker` the DescribeResponse.
    """
    versions = {"python": platform.python_version(), "platform": platform.platform()}
    versions |= {"worker": worker["version"], "build": worker["build"]} | get_library_versions()
    for name in ("hedgerow", "hedgerow-client"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    # Relative, so that a copy of a desk's directory reads its own files.
    files = {
        key: os.path.relpath(Path(value).resolve(), directory.resolve()) if key in FILE_ROLES else value
        for key, value in resolved.files.items()
    }
    manifest = {
        "format_version": FORMAT_VERSION,
        "study": {key: value for key, value in resolved.study.items() if key != "files"},
        "stated_positions": resolved.inline_position_count,
        "seed": fields.get("study", {}).get("seed"),
        "paths": fields.get("paths"),
        "model_version": fields["status"]["version"],
        "versions": versions,
        "files": files,
        "input_sha256": resolved.digests,
        "output_sha256": {path.name: hash_file(path) for path in sorted(staging.iterdir())},
    }
    (staging / MANIFEST).write_bytes(orjson.dumps(manifest, option=orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY))


def read_manifest(directory: Path) -> Fields:
    """Read and validate the manifest in `directory`, and make the paths of its `files` absolute."""
    try:
        manifest = orjson.loads((directory / MANIFEST).read_bytes())
        if manifest["format_version"] == FORMAT_VERSION and POLICY in manifest["output_sha256"] and "study" in manifest:
            files = manifest["files"]
            files |= {role: str((directory / files[role]).resolve()) for role in FILE_ROLES if role in files}
            return dict(manifest)
    except (OSError, orjson.JSONDecodeError, KeyError, TypeError) as error:
        cause = f"cannot be read ({error}); `hedgerow run` writes it"
        raise InvalidInputError(str(directory / MANIFEST), cause) from None
    raise InvalidInputError(str(directory / MANIFEST), f"is not a manifest of format version {FORMAT_VERSION}")


def read_policy(path: Path) -> tuple[Fields, Fields | None]:
    """Return the checkpoint at `path` and, if it is a run's policy, the manifest that it was checked against."""
    if path.name != POLICY:
        return _load_checkpoint(path), None
    with lock_for_reading(path.parent):
        manifest = read_manifest(path.parent) if (path.parent / MANIFEST).exists() else None
        if manifest and hash_file(path) != manifest["output_sha256"][POLICY]:
            raise InvalidInputError(str(path), f"is not the policy that {MANIFEST} records; run the study again")
        return _load_checkpoint(path), manifest


def _load_checkpoint(path: Path) -> Fields:
    try:
        return checkpoint_file.load(path)
    except SchemaError as error:
        raise InvalidInputError(error.field, error.cause) from None


def find_unchanged_inputs(manifest: Fields, files: Fields) -> dict[str, str]:
    """Return, by role, the names of the `files` whose digests equal those in `manifest`."""
    paths = {role: Path(files[role]) for role in manifest["input_sha256"] if role in files}
    return {role: path.name for role, path in paths.items() if hash_file(path) == manifest["input_sha256"][role]}
