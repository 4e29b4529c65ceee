"""The market, book, hedge instruments and observables of a study."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor

from hedgerow_worker.account.risk import Objective
from hedgerow_worker.contracts.base import FixingPaths, Position
from hedgerow_worker.contracts.family import Term
from hedgerow_worker.errors import RequestError, format_unknown_name, prefix_error_field
from hedgerow_worker.hedging.instruments import AnyInstrument, Stock
from hedgerow_worker.market.dynamics.base import Tensors
from hedgerow_worker.pricing.dispatch import uses_finite_differences
from hedgerow_worker.pricing.portfolio import HolderSettings, Portfolio

Observable = Literal["spot", "variance", "statistics", "greeks", "wealth", "time", "marks", "gamma", "sensitivities"]
DEFAULT_OBSERVABLES: tuple[Observable, ...] = ("spot", "variance", "statistics", "greeks")

MarketPaths = Sequence[Tensors]
"""For each underlying, its state variables by name, each [dates + 1, paths]."""

Terms = Mapping[str, Tensor | float]
"""A family's terms by name, each a constant or one value per path [paths]."""


class Scenario(Portfolio, frozen=True):
    """A portfolio with its hedge instruments, the policy's observables and any family of terms."""

    hedges: Annotated[tuple[AnyInstrument, ...], Field(max_length=256)] = ()
    observe: tuple[Observable, ...] | None = None
    family: Annotated[tuple[Term, ...], Field(max_length=256)] | None = None
    greeks_volatility: Literal["expected", "current"] | None = None
    holder: HolderSettings | None = None

    @property
    def holder_settings(self) -> HolderSettings:
        return self.holder or HolderSettings()

    def observes(self, observable: Observable) -> bool:
        """Return whether the policy's inputs include `observable`."""
        return observable in (self.observe or DEFAULT_OBSERVABLES)

    @property
    def terms(self) -> dict[str, Term]:
        """The family's terms by name."""
        return {term.get_name(self.book): term for term in self.family or ()}

    def resolve_terms(self, objective: Objective, overrides: Mapping[str, float]) -> dict[str, float]:
        """Return every term of the family: from `overrides`, or else from the book and `objective`."""
        for name in overrides.keys() - self.terms.keys():
            cause = format_unknown_name(name, self.terms) if self.terms else "this policy has no family"
            raise RequestError(name, cause)
        terms = {}
        for name, term in self.terms.items():
            default = objective.parameter if term.is_aversion else self.book[term.position or 0].get_term(term.vary)
            terms[name] = overrides.get(name, default or 0.0)
            term.require_within(name, terms[name])
        return terms

    def with_terms(self, values: Terms) -> Scenario:
        """Return the family member with the terms `values`, or one member per path if those are tensors [paths]."""
        book = list(self.book)
        for name, term in self.terms.items():
            if not term.is_aversion:
                book[term.position or 0] = book[term.position or 0].model_copy(update={term.vary: values[name]})
        return self.model_copy(update={"book": tuple(book)})

    @property
    def instruments(self) -> tuple[AnyInstrument, ...]:
        """`hedges`, or by default each underlying's stock."""
        return self.hedges or tuple(Stock(underlying=name) for name in self.market.names)

    @property
    def has_martingale_marks(self) -> bool:
        """Whether every trading strategy has an expected discounted gain of zero."""
        return self.market.is_risk_neutral and all(item.has_martingale_marks for item in self.hedges)

    def check_fields(self, earliest_expiry: int = 1) -> None:
        """Raise `RequestError`, with the field's path, if the market, book, family or hedges are invalid."""
        with prefix_error_field("market"):
            self.market.check_consistency()
        for index, position in enumerate(self.book):
            with prefix_error_field(f"book[{index}]"):
                position.check_terms(self.market, earliest_expiry)
                self._check_priceable(position)
        for index, term in enumerate(self.family or ()):
            with prefix_error_field(f"family[{index}]"):
                term.check_fields(self.book)
                varied = self.book[term.position or 0] if term.vary == "strike" else None
                if varied and (varied.is_exercisable or uses_finite_differences(self.market, varied)):
                    raise RequestError("vary", "cannot be a strike with early exercise or cash dividends")
                if self.terms[term.get_name(self.book)] is not term:
                    raise RequestError("vary", f"{term.get_name(self.book)} is varied twice")
        labels: list[str] = []
        for index, instrument in enumerate(self.hedges):
            with prefix_error_field(f"hedges[{index}]"):
                instrument.check_terms(self.market)
                if (label := instrument.get_label(self.market)) in labels:
                    raise RequestError("", f"repeats hedges[{labels.index(label)}], {label}")
                labels.append(label)

    def _check_priceable(self, position: Position) -> None:
        models = [self.market.underlyings[leg] for leg in position.get_legs(self.market)]
        is_numerical = uses_finite_differences(self.market, position)
        if any(model.dividends_by_date for model in models) and not is_numerical:
            raise RequestError("kind", "must be european, american or bermudan on a stock with cash dividends")
        if position.is_exercisable and not all(model.has_pricing_measure for model in models):
            cause = "cannot be exercisable in this market, which has no pricing measure for a holder"
            raise RequestError("kind", cause)
        if position.is_exercisable and self.holder_settings.method == "numerical" and not is_numerical:
            raise RequestError("", "has no numerical holder, which is only for a call or put on one gbm stock")

    def get_fixings(self, position: Position, paths: MarketPaths) -> FixingPaths:
        """Return the spots of the underlyings of `position`, from date 0 to its expiry."""
        spots = [paths[leg]["spot"][: position.get_expiry(self.market) + 1] for leg in position.get_legs(self.market)]
        return FixingPaths(spots, self.market.grid.interval)
