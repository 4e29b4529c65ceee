"""The terms that vary across a family of books, which one policy hedges."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor

from hedgerow_worker.contracts.base import Position
from hedgerow_worker.errors import RequestError
from hedgerow_worker.spec import Spec


class Term(Spec, frozen=True):
    """A varying term, sampled uniformly from `low` to `high`, or from `levels` equally spaced values in that range.

    A risk aversion is sampled on a log scale. `position` is an index in the book.
    """

    vary: Literal["strike", "quantity", "risk_aversion"]
    position: int | None = None
    low: float
    high: float
    levels: Annotated[int, Field(ge=2)] | None = None

    @property
    def is_aversion(self) -> bool:
        """Whether the term is the objective's risk aversion, not a field of a position."""
        return self.vary == "risk_aversion"

    def get_name(self, book: Sequence[Position]) -> str:
        """Return the term's name, which includes `position` if `book` has several."""
        return self.vary if self.is_aversion or len(book) == 1 else f"{self.vary}{self.position}"

    def check_fields(self, book: Sequence[Position]) -> None:
        """Raise `RequestError` if the range is invalid or `book` has no such term."""
        if self.high <= self.low:
            raise RequestError("high", f"must be above low, {self.low:g}")
        index, allows_negative = self.position or 0, self.vary == "quantity"
        if self.is_aversion and self.position is not None:
            raise RequestError("position", "does not apply to risk_aversion")
        if not self.is_aversion:
            if self.position is None and len(book) > 1:
                raise RequestError("position", f"is required, as the book has {len(book)} positions, indexed from 0")
            if index >= len(book):
                raise RequestError("position", f"must be below the number of positions, {len(book)}")
            if book[index].get_term(self.vary) is None:
                raise RequestError("vary", f"book[{index}] has no {self.vary}")
            allows_negative |= book[index].allows_negative_strike
        if self.low <= 0 and not allows_negative:
            raise RequestError("low", f"must be greater than 0, not {self.low:g}")

    def require_within(self, field: str, value: float) -> None:
        """Raise `RequestError` on `field` unless `value` is from `low` to `high`."""
        if not self.low <= value <= self.high:
            cause = f"must be within the family's range, {self.low:g} to {self.high:g}, not {value:g}"
            raise RequestError(field, cause)

    def sample_values(self, uniforms: Tensor) -> Tensor:
        """Map `uniforms` in [0, 1) to values of the term."""
        fractions = uniforms if self.levels is None else (uniforms * self.levels).floor() / (self.levels - 1)
        if self.is_aversion:
            return self.low * (fractions * math.log(self.high / self.low)).exp()
        return self.low + fractions * (self.high - self.low)
