"""The error for data that does not match the schema, and suggestions for misspelled names."""

import difflib
from collections.abc import Iterable


class SchemaError(ValueError):
    """Data that does not match the schema. `field` is the path of the invalid value and `cause` the problem."""

    def __init__(self, field: str, cause: str) -> None:
        super().__init__(f"{field}: {cause}" if field else cause)
        self.field, self.cause = field, cause


def suggest_name(name: object, valid_names: Iterable[str]) -> str:
    """Return a hint for the unknown `name`: the closest of `valid_names`, or else all of them."""
    choices = list(valid_names)
    if matches := difflib.get_close_matches(str(name).lower(), choices, 1):
        return f"did you mean {matches[0]!r}?"
    return f"expected one of {', '.join(choices)}" if choices else "none is expected here"
