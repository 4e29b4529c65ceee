"""Expand a sweep into studies: each source study at each combination of the varied values."""

import copy
import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from hedgerow.client import local
from hedgerow.connection import build_request
from hedgerow.desk import input_files, study_resolution
from hedgerow.errors import HedgerowError, InvalidInputError
from hedgerow.studies import load_study
from hedgerow_protos.errors import SchemaError
from hedgerow_protos.forms import Fields

SEED, COST, RISK_LEVEL = "seed", "cost", "risk level"
MAX_POINTS = 100_000

_RISK_PARAMETERS = {"cvar": "alpha", "entropic": "risk_aversion"}
_DEFAULT_LEVEL = 0.95


@dataclass(frozen=True)
class Point:
    """One study of a sweep.

    `source` is a file or a built-in name, `values` the varied settings, and `scenario_digest` the hash of the study's
    scenario file, or empty.
    """

    source: str
    values: Fields
    study: Fields
    scenario_digest: str

    @cached_property
    def key(self) -> str:
        """A hash of the study and its scenario file, independent of its position in the sweep."""
        options = orjson.OPT_SORT_KEYS | orjson.OPT_SERIALIZE_NUMPY
        content = orjson.dumps([self.study, self.scenario_digest], np.ndarray.tolist, options)
        return hashlib.sha256(content).hexdigest()[:16]

    def format_label(self, *excluded: str) -> str:
        """Return `source` and the varied values, except the axes in `excluded`."""
        settings = (f"{name} {value}" for name, value in self.values.items() if name not in excluded)
        return ", ".join([self.source, *settings])


def build_points(sources: Sequence[str], axes: Mapping[str, Sequence[Any]]) -> list[Point]:
    """Return the distinct studies in the product of `sources` and `axes`.

    An axis is SEED, COST, RISK_LEVEL or a key path such as "book[0].strike".
    """
    by_key: dict[str, Point] = {}
    for source in _expand_sources(sources):
        base, digest = _load_source(source)
        for values in itertools.product(*axes.values()):
            if len(by_key) == MAX_POINTS:
                raise InvalidInputError("", f"a sweep may have at most {MAX_POINTS:,} studies")
            point = Point(source, dict(zip(axes, values, strict=True)), copy.deepcopy(base), digest)
            try:
                _apply_values(point.study, point.values)
            except SchemaError as error:
                raise InvalidInputError(point.format_label(), str(error).removeprefix("study.")) from None
            by_key.setdefault(point.key, point)
    return list(by_key.values())


def _expand_sources(sources: Sequence[str]) -> Iterator[str]:
    for source in sources:
        if not Path(source).is_dir():
            yield source
        elif files := sorted(Path(source).glob("*.toml")):
            yield from map(str, files)
        else:
            raise InvalidInputError(source, "is a directory without a .toml file")


def _load_source(source: str) -> tuple[Fields, str]:
    """Return the resolved study and the hash of its scenario file, if any.

    Input files are read once, here, so that a change alters the key and a cluster needs only scenario files.
    """

    def calibrate(request: Fields) -> Fields:
        with local() as client:
            return client.connection.call("Calibrate", request)

    study = load_study(source)
    try:
        if scenarios := input_files.validate_files(study).get("scenarios"):
            return study, input_files.hash_file(Path(scenarios))
        return study_resolution.resolve_study(study, calibrate).study, ""
    except HedgerowError as error:
        error.field = f"{source}: {error.field}"
        raise


def _validate_study(study: Fields) -> None:
    if "files" not in study:  # A study with a scenario file has no protobuf form.
        build_request("RunStudy", {"study": study})


def _apply_values(study: Fields, values: Fields) -> None:
    """Set `values` in `study`, validating each so that a wrong key or type fails before any study runs."""
    _validate_study(study)
    for name, value in values.items():
        if name == COST:
            _set_cost(study, value)
        elif name == RISK_LEVEL:
            _set_risk_level(study, value)
        else:
            _set_key_path(study, name, value)
        _validate_study(study)


def _set_risk_level(study: Fields, level: float) -> None:
    objective = study.get("objective", {})
    if (parameter := _RISK_PARAMETERS.get(objective.get("kind"))) is None:
        raise SchemaError("--risk-levels", "needs an objective of the kind cvar or entropic")
    # Assess every risk level at the base study's level, so that the tail risks are comparable.
    study.setdefault("assessment", {}).setdefault("level", objective.get("alpha", _DEFAULT_LEVEL))
    objective[parameter] = level


def _set_cost(study: Fields, cost: float) -> None:
    if "files" in study:
        raise SchemaError("--costs", "does not apply with files.scenarios; vary config.trading_costs")
    if not study.get("hedges"):  # The default is each underlying's stock.
        underlyings = study.get("market", {}).get("underlyings", [])
        has_several = len(underlyings) > 1
        names = [item.get("name", f"stock{n}" if has_several else None) for n, item in enumerate(underlyings, 1)]
        study["hedges"] = [{"kind": "stock", "underlying": name} for name in names]
    for instrument in study["hedges"]:
        instrument["trading_cost"] = cost


def _set_key_path(study: Fields, path: str, value: Any) -> None:
    keys = [int(key) if key.isdecimal() else key for key in re.split(r"\]?\.|\[", path.removesuffix("]"))]
    container: Any = study
    try:
        for key in keys[:-1]:
            container = container[key] if isinstance(key, int) else container.setdefault(key, {})
        container[keys[-1]] = value
    except LookupError, TypeError, AttributeError:
        raise SchemaError("--vary", f"the study has no {path}; write a path such as book[0].strike") from None
