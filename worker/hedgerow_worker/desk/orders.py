"""Order generation from current market data, with the features that the policy was trained on."""

import bisect
import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from hedgerow_worker.calibration.live_volatility import OptionQuote, fit_chain, imply_volatility
from hedgerow_worker.contracts.base import Position
from hedgerow_worker.contracts.book import AnyPosition
from hedgerow_worker.desk.ledger import build_ledger
from hedgerow_worker.errors import Reason, RequestError, format_unknown_name, prefix_error_field
from hedgerow_worker.hedging.sampling import SPLIT_RANGES, Sampler, count_pool_paths
from hedgerow_worker.learning.inference import InferenceRunner
from hedgerow_worker.learning.rollout import ParameterizedPolicy
from hedgerow_worker.market.dynamics.base import Tensors, to_tensor
from hedgerow_worker.market.market import Day, Market
from hedgerow_worker.progress import Monitor
from hedgerow_worker.spec import Positive, Spec, require_length

_UnitsByTerms = Mapping[tuple[Any, ...], float]

_RANGE_PATHS = 20_000


class UnderlyingState(Spec, frozen=True):
    """One underlying's market data: `spot`, past `fixings`, and its stochastic `factors` or quotes that imply them."""

    name: str | None = None
    spot: Positive | None = None
    fixings: tuple[Positive, ...] = ()
    factors: dict[str, float] = Field(default_factory=dict)
    quote: OptionQuote | None = None
    quotes: tuple[OptionQuote, ...] = ()


class DeskState(Spec, frozen=True):
    """The market data, holdings and book on one date, which is given as `as_of` or as the index `date`."""

    as_of: Day | None = None
    date: int | None = None
    underlyings: tuple[UnderlyingState, ...] = ()
    holdings: dict[str, float] = Field(default_factory=dict)
    wealth: float | None = None
    memory: tuple[float, ...] = ()
    book: tuple[AnyPosition, ...] = ()
    exercised: tuple[int, ...] = ()
    terms: dict[str, float] = Field(default_factory=dict)


@dataclass(frozen=True)
class Order:
    """A trade of `quantity` units, positive to buy, from the holding `held` to `target`."""

    instrument: str
    held: float
    target: float
    quantity: float


@dataclass(frozen=True)
class HedgeDecision:
    """The orders at one date, with the policy's `features` and the `memory` to pass at the next date."""

    date: int
    as_of: str | None
    orders: list[Order]
    features: dict[str, float]
    memory: list[float] | None
    outside_training: bool
    warnings: list[str]


class LiveHedger:
    """Computes one policy's orders from market data, with the features of `sampler`."""

    def __init__(self, policy: ParameterizedPolicy, sampler: Sampler) -> None:
        self.policy, self.sampler, self.config = policy, sampler, policy.rollout.config
        self.scenario, self.market, self.runner = sampler.scenario, sampler.market, InferenceRunner(policy.rollout)

    def compute_orders(self, today: DeskState, *, infer_exercise: bool = True) -> HedgeDecision:
        """Return the policy's orders in the state `today`.

        With `infer_exercise`, an exercisable position that is missing from `today.book` counts as exercised. Without
        it the book must match as a whole, so that a caller cannot test a guess at one position.
        """
        date = self._resolve_date(today)
        with prefix_error_field("terms"):
            sampler = self.sampler.with_member(self.scenario.resolve_terms(self.config.objective, today.terms))
        book = sampler.member.book
        exercised = self._find_exercised(today, book, date, infer_exercise)
        live = [p for index, p in enumerate(book) if index not in exercised and p.get_expiry(self.market) > date]
        paths, warnings = self._build_paths(today, date, live)
        features = sampler.compute_features(paths, exercised)[date]
        holdings, wealth = self._resolve_holdings(today, date), self._resolve_wealth(today, date)
        sources = {"features": features, "holdings": holdings} | self._resolve_memory(today, date)
        sources |= {} if wealth is None else {"wealth": np.array([wealth])}
        dtype = f"f{self.config.dtype.itemsize}"
        with np.errstate(over="ignore"):
            inputs = {name: np.array(values, dtype, ndmin=2) for name, values in sources.items()}
        outputs = self.runner.infer_holdings(self.policy, date, inputs, self.config.should_sharpen(None))
        if not all(np.isfinite(values).all() for values in (*inputs.values(), *outputs.values())):
            raise RequestError("", "this state gives numbers that are not finite", Reason.NOT_FINITE)
        orders = []
        for column, (label, item) in enumerate(zip(self.sampler.labels, self.scenario.instruments, strict=True)):
            quantity = float(outputs["holdings"][0, column]) - float(inputs["holdings"][0, column])
            target = float(outputs["holdings"][0, column]) if quantity else holdings[column]
            if item.lot_size:
                target = holdings[column] + (quantity := round(quantity / item.lot_size) * item.lot_size)
            orders.append(Order(label, holdings[column], target, target - holdings[column]))
        by_name = dict(zip(self.sampler.feature_names, features.tolist(), strict=True))
        range_warnings = self._build_range_warnings(date, [*features, *holdings, *([] if wealth is None else [wealth])])
        as_of = self.market.trading_days[date] if self.market.trading_days else None
        memory = outputs["memory"][0].tolist() if "memory" in outputs else None
        return HedgeDecision(date, as_of, orders, by_name, memory, bool(range_warnings), warnings + range_warnings)

    def _resolve_date(self, today: DeskState) -> int:
        days, date = self.market.trading_days, today.date
        if (today.as_of is None) == (date is None):
            raise RequestError("as_of", "or else date is required, but not both")
        if today.as_of is not None:
            if not days:
                raise RequestError("as_of", "needs a study with a calendar; give the date's number instead")
            date = bisect.bisect_left(days, today.as_of)
            if today.as_of < days[0]:
                raise RequestError("as_of", f"is before the policy's first date, {days[0]}")
            if date <= self.market.dates and days[date] != today.as_of:
                raise RequestError("as_of", f"is not a trading date; the nearest are {days[date - 1]} and {days[date]}")
        assert date is not None
        if date >= self.market.dates:
            last = days[self.market.dates - 1] if days else f"date {self.market.dates - 1}"
            raise RequestError("as_of" if today.as_of else "date", f"is past the policy's last decision, on {last}")
        return date

    def _find_exercised(self, today: DeskState, book: Sequence[Position], date: int, infer_exercise: bool) -> set[int]:
        """Return `today.exercised`, and with `infer_exercise` each exercisable position that `today.book` lacks."""
        first_dates = {i: min(p.list_exercise_dates(self.market)) for i, p in enumerate(book) if p.is_exercisable}
        exercisable = {index for index, first_date in first_dates.items() if first_date <= date}
        for index in set(today.exercised) - exercisable:
            cause = f"has {index}, which is not a position that could have been exercised by now"
            raise RequestError("exercised", cause)
        exercised, actual = set(today.exercised), _sum_units(today.book, self.market, date)
        if today.book and infer_exercise:
            exercised |= {i for i in exercisable if not _sum_units([book[i]], self.market, date).keys() & actual}
        if today.book:
            remaining = [position for index, position in enumerate(book) if index not in exercised]
            _require_same_units(actual, _sum_units(remaining, self.market, date))
        if all(index in exercised or p.get_expiry(self.market) <= date for index, p in enumerate(book)):
            raise RequestError("book", "has no position left, so the hedge should simply be closed")
        return exercised

    def _build_paths(self, today: DeskState, date: int, book: Sequence[Position]) -> tuple[list[Tensors], list[str]]:
        """Return a path for each underlying, with the given fixings and a constant future, and any warnings."""
        by_leg, warnings = {}, []
        for index, observed in enumerate(today.underlyings):
            with prefix_error_field(f"underlyings[{index}]"):
                try:
                    leg = self.market.get_index(observed.name)
                except RequestError as error:
                    raise RequestError("name", error.cause) from None
                if leg in by_leg:
                    raise RequestError("name", f"{self.market.names[leg]!r} is given twice")
                by_leg[leg], path_warnings = self._build_path(leg, observed, date, book)
                warnings += path_warnings
        for leg in set(range(len(self.market.names))) - by_leg.keys():
            raise RequestError("underlyings", f"lacks the spot of {self.market.names[leg]!r}")
        return [by_leg[leg] for leg in sorted(by_leg)], warnings

    def _build_path(
        self, leg: int, observed: UnderlyingState, date: int, book: Sequence[Position]
    ) -> tuple[Tensors, list[str]]:
        market, model, rows = self.market, self.market.underlyings[leg], self.market.dates + 1
        if observed.spot is None:
            raise RequestError("spot", "is required: today's price")
        # An expired position's statistic is frozen at its expiry, as in training, so it needs fixings too.
        needs_fixings = any(
            leg in p.get_legs(market)
            and (p.is_path_dependent or (len(p.get_legs(market)) > 1 and p.get_expiry(market) < date))
            for p in self.scenario.book
        )
        if observed.fixings or needs_fixings:
            require_length("fixings", observed.fixings, date, "the spot on each trading date before today")
        spots = to_tensor([*(observed.fixings or [observed.spot] * date), *[observed.spot] * (rows - date)])[:, None]
        path = {**self.sampler.simulator.initial_paths[leg], "spot": spots, "log_spot": (spots / model.spot).log()}
        factor_names, factors = list(model.get_factors(path)), dict(observed.factors)
        if model.has_hidden_factors and self.sampler.anchor and date:
            raise RequestError("", f"the Greeks of {model.kind} need its whole past; train without observing greeks")
        has_variance_swap = any(item.hedged_risk == "variance" for item in self.scenario.instruments)
        if self.scenario.observes("marks") and has_variance_swap:
            raise RequestError("", "a variance swap's mark does not follow from spots; train without observing marks")
        for name in factors.keys() - factor_names:
            cause = format_unknown_name(name, factor_names) if factor_names else "is constant in this model"
            raise RequestError(f"factors.{name}", cause)
        for name in (name for name, value in factors.items() if name.endswith("volatility") and not 0 <= value <= 5):
            raise RequestError(f"factors.{name}", f"must be from 0 to 5, such as 0.2 for 20%, not {factors[name]:g}")
        if observed.quote and observed.quotes:
            raise RequestError("quote", "must be left out if quotes is given")
        if (observed.quote or observed.quotes) and (factor_names != ["volatility"] or factors):
            field = "quote" if observed.quote else "quotes"
            raise RequestError(field, "applies only in place of a single stochastic volatility")
        warnings: list[str] = []
        if observed.quote:
            factors["volatility"] = imply_volatility(market, leg, observed.spot, observed.quote)
        elif observed.quotes:
            positions = [position for position in book if leg in position.get_legs(market)]
            fit = fit_chain(market, leg, date, observed.spot, observed.quotes, positions)
            factors["volatility"], warnings = fit.volatility, fit.warnings
        elif not factors and model.is_filterable and len(observed.fixings) == date and market.grid.substeps == 1:
            factors["volatility"] = model.filter_volatility(market.grid, spots[: date + 1, 0])
        missing = [name for name in factor_names if name not in factors]
        if missing and date and self.scenario.observes("variance"):
            alternatives = " or a quote" * (factor_names == ["volatility"]) + " or the fixings" * model.is_filterable
            raise RequestError("factors", f"today's {', '.join(missing)}{alternatives} must be given")
        state = model.build_state({name: to_tensor(value).expand(rows, 1) for name, value in factors.items()})
        return path | state, warnings

    def _resolve_holdings(self, today: DeskState, date: int) -> list[float]:
        labels, instruments = self.sampler.labels, self.scenario.instruments
        for name in today.holdings.keys() - labels:
            raise RequestError(f"holdings.{name}", format_unknown_name(name, labels))
        if date and (missing := [label for label in labels if label not in today.holdings]):
            cause = f"must give every instrument after the first date; {missing[0]!r} is missing"
            raise RequestError("holdings", cause)
        return [today.holdings.get(label, item.holding or 0.0) for label, item in zip(labels, instruments, strict=True)]

    def _resolve_wealth(self, today: DeskState, date: int) -> float | None:
        if not self.config.policy.include_wealth:
            return None
        if today.wealth is None and date:
            cause = f"is required: the premium, {self.config.premium:.6g}, plus the hedge's profit so far, less fees"
            raise RequestError("wealth", cause)
        return self.config.premium if today.wealth is None else today.wealth

    def _resolve_memory(self, today: DeskState, date: int) -> dict[str, Any]:
        if today.memory or date:
            width = self.policy.rollout.policy.memory_width
            require_length("memory", today.memory, width, "as the last date's reply had")
        return {"memory": today.memory} if today.memory else {}

    @cached_property
    def _training_ranges(self) -> tuple[Tensor, Tensor]:
        """The minimum and maximum [dates, inputs] of the features, holdings and any wealth, within one date."""
        count = count_pool_paths(4 * self.sampler.elements_per_path, self.config.dtype, _RANGE_PATHS)
        batch = self.sampler.sample_paths(SPLIT_RANGES["train"].start, count, self.config.dtype, Monitor()).batch
        account = build_ledger(self.policy, batch.to(self.policy.rollout.device))
        parts = [batch.arrays["features"].double(), torch.from_numpy(account.holdings - account.trades)[:, :-1]]
        if self.config.policy.include_wealth:
            parts.append(torch.from_numpy(account.wealth + account.fees)[:, :-1, None])
        values = torch.cat(parts, 2)
        low, high = (side * torch.max_pool1d((side * values).amax(0).T, 3, 1, 1).T for side in (-1, 1))
        margin = 0.02 * (high - low) + 1e-6 * torch.maximum(low.abs(), high.abs())
        return low - margin, high + margin

    def _build_range_warnings(self, date: int, values: list[float]) -> list[str]:
        names = [*self.sampler.feature_names, *(f"holding of {label}" for label in self.sampler.labels), "wealth"]
        low, high = (limits[date].tolist() for limits in self._training_ranges)
        return [
            f"{name} is {value:.4g}, and training saw {minimum:.4g} to {maximum:.4g} at this date."
            for name, value, minimum, maximum in zip(names, values, low, high, strict=False)
            if not minimum <= value <= maximum
        ]


def _sum_units(book: Sequence[Position], market: Market, date: int) -> _UnitsByTerms:
    """Return the units of unexpired positions by contract terms, independent of line order and multipliers."""
    units: collections.defaultdict[tuple[Any, ...], float] = collections.defaultdict(float)
    for position in book:
        terms = position.model_dump(exclude={"quantity", "multiplier"}, exclude_none=True)
        expiry = terms.pop("expiry", market.dates)
        if [terms.get("underlying")] == list(market.names):
            del terms["underlying"]
        if "exercise_dates" in terms:
            terms["exercise_dates"] = tuple(sorted({day for day in terms["exercise_dates"] if date < day < expiry}))
        if expiry > date:
            units[*terms.items(), ("expiry", expiry)] -= position.owed_units
    return dict(units)


def _require_same_units(actual: _UnitsByTerms, expected: _UnitsByTerms) -> None:
    for terms in [*actual, *expected]:
        if not np.isclose(actual.get(terms, 0), expected.get(terms, 0), rtol=1e-9, atol=0):
            description = ", ".join(f"{key} {value}" for key, value in terms)
            cause = f"has {actual.get(terms, 0):g} units of ({description}); training had {expected.get(terms, 0):g}"
            raise RequestError("book", f"{cause}; train again, starting from this policy")
