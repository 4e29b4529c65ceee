"""Load study files, whether built in (the TOML files of this package) or the user's."""

import copy
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hedgerow.errors import InvalidInputError
from hedgerow_protos.errors import suggest_name

StudyLike = str | os.PathLike[str] | Mapping[str, Any]

FILE_ROLES = ("positions", "prices", "quotes", "scenarios")
READER_OPTIONS = ("decimal", "date_order", "sheet")
_NON_SCENARIO_KEYS = ("name", "seed", "objective", "premium", "tracking_limit", "training", "assessment")


def list_built_in_studies() -> dict[str, Path]:
    """Return the path of each built-in study, by name in sorted order."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"), key=lambda path: path.stem)}


def locate_study(study: str | os.PathLike[str]) -> Path:
    """Return the path of `study`, which is a file or the name of a built-in study."""
    if Path(study).is_file():
        return Path(study)
    name, paths = os.fspath(study), list_built_in_studies()
    if name in paths:
        return paths[name]
    raise InvalidInputError("study", f"{name!r} is neither a file nor a built-in study; {suggest_name(name, paths)}")


def load_study(study: StudyLike) -> dict[str, Any]:
    """Return a study as a new, mutable dict, from a built-in name, a TOML file or a dict."""
    if isinstance(study, Mapping):
        return copy.deepcopy(dict(study))
    path = locate_study(study)
    try:
        fields: dict[str, Any] = {"name": path.stem} | tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InvalidInputError(str(path), "is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidInputError(str(path), f"is not valid TOML: {error}") from None
    if isinstance(files := fields.get("files"), dict):
        file_names = {role: files[role] for role in FILE_ROLES if isinstance(files.get(role), str)}
        files |= {role: str(path.parent.absolute() / name) for role, name in file_names.items()}
    return fields


def build_scenario_fields(study: StudyLike, seed: int | None) -> dict[str, Any]:
    """Return the `scenario` and `seed` fields of a request. `seed` defaults to the study's."""
    fields = load_study(study)
    scenario = {key: value for key, value in fields.items() if key not in _NON_SCENARIO_KEYS}
    return {"scenario": scenario, "seed": fields.get("seed") if seed is None else seed}
