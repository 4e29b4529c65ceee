"""The base class and the constrained number types of all caller-supplied settings."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import pydantic
from pydantic import Field

from hedgerow_worker.errors import RequestError

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
PathCount = Annotated[int, Field(ge=2, le=1 << 30)]
Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**64)]


class Spec(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True):
    """Immutable settings, validated once on construction. Unknown fields and non-finite numbers are rejected."""

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        """Validate `fields`, and raise `RequestError` with the path of the first invalid one."""
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as errors:
            error = errors.errors()[0]
        field = _format_field_path(error["loc"], fields)
        if error["type"] == "missing":
            raise RequestError(field, "is required")
        if error["type"] == "union_tag_not_found":
            raise RequestError(f"{field}.kind", "is required")
        cause = error["msg"].removeprefix("Value error, ").replace(" after validation", "")
        cause = cause.replace("Input should", "must").replace("Tuple should", "must")
        value = error["input"]
        raise RequestError(field, cause if isinstance(value, dict | list) else f"{cause}, not {value!r:.100}")

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as nested dictionaries, omitting those that are None."""
        return self.model_dump(exclude_none=True)


def require_length(field: str, values: tuple[object, ...] | None, length: int, meaning: str) -> None:
    """Raise `RequestError` on `field` unless `values` is None or has `length` entries, which `meaning` describes."""
    if values is not None and len(values) != length:
        raise RequestError(field, f"must have {length} values ({meaning}), not {len(values)}")


def _format_field_path(location: tuple[int | str, ...], fields: Any) -> str:
    """Return pydantic's error `location` as a dotted path, without the union tags that pydantic inserts."""
    name, follows_tag = "", False
    for part in location:
        if not follows_tag and isinstance(fields, dict) and fields.get("kind") == part:
            follows_tag = True
            continue
        follows_tag = False
        name += f"[{part}]" if isinstance(part, int) else f".{part}"
        fields = fields.get(part) if isinstance(fields, Mapping) else fields[part]
    return name.removeprefix(".")
