"""The inputs of a valuation: a market, a book and the exercise settings."""

from typing import Annotated, Any, Literal

from pydantic import Field

from hedgerow_worker.contracts.book import AnyPosition
from hedgerow_worker.market.market import Market
from hedgerow_worker.spec import PathCount, Spec


class HolderSettings(Spec, frozen=True):
    """How exercisable positions are exercised, and how many paths bound their values."""

    method: Literal["numerical", "regression", "direct", "longstaff_schwartz"] | None = None
    updates: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    hidden_width: Annotated[int, Field(ge=1, le=1024)] | None = None
    target: Any = None
    training_paths: PathCount | None = None
    lower_paths: PathCount | None = None
    outer_paths: PathCount | None = None
    inner_paths: Annotated[int, Field(ge=1, le=1 << 18)] | None = None


class Portfolio(Spec, frozen=True):
    """A book in a market."""

    market: Market
    book: Annotated[tuple[AnyPosition, ...], Field(max_length=10_000)] = ()

    @property
    def holder_settings(self) -> HolderSettings:
        """The exercise settings of its exercisable positions."""
        return HolderSettings()
