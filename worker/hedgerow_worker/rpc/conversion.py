"""Conversion of the worker's typed results to the dicts from which messages are built."""

from dataclasses import is_dataclass
from typing import Any

from hedgerow_worker.spec import Spec
from hedgerow_worker.studies.comparison import StrategyResult


def to_fields(result: object) -> Any:
    """Return `result` with each dataclass and `Spec` replaced by a dict of its fields. Arrays are not copied."""
    match result:
        case StrategyResult():
            return to_fields({"name": result.name, **result.figures, **result.arrays})
        case Spec():
            return result.to_dict()
        case dict():
            return {key: to_fields(value) for key, value in result.items()}
        case list() | tuple():
            return [*map(to_fields, result)]
    return to_fields(vars(result)) if is_dataclass(result) else result
