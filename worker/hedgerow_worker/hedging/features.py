"""A policy's input features. Training, scoring and order generation all compute them here."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hedgerow_worker.hedging.hedges import MODEL, ClassicalHedges, list_hedges
from hedgerow_worker.hedging.scenario import Scenario, Terms
from hedgerow_worker.market.dynamics.base import to_tensor

FEATURE_SCHEMA_VERSION = 1
"""Increment this when a feature here or in `StoppingProblem.compute_features` changes its definition but keeps its
name. Checkpoints without a schema are version 1, so they then need handling too."""

BOOK_VALUE, LOG_AVERSION = "book value", "log risk_aversion"

Features = Iterator[tuple[str, Tensor]]
"""Feature names, each with values that broadcast to [dates, paths]."""


def select_anchor(scenario: Scenario) -> str | None:
    """Return the name of the classical hedge that is a feature and the policy's initial output, if there is one."""
    hedge_names = list_hedges(scenario) if scenario.observes("greeks") and scenario.book else []
    is_free = not any(item.has_costs for item in scenario.instruments)
    has_option = any(item.hedged_risk == "gamma" for item in scenario.instruments)
    return MODEL if MODEL in hedge_names and is_free and not has_option else next(iter(hedge_names), None)


def get_term_feature(name: str) -> str:
    """Return the feature name of the family term `name`."""
    return LOG_AVERSION if name == "risk_aversion" else name


def compute_features(classical: ClassicalHedges, terms: Terms) -> Features:
    """Yield the features in column order: those that `scenario.observe` selects, then the family's `terms`."""
    yield from _compute_market_features(classical)
    yield from _compute_path_features(classical)
    yield from _compute_greek_features(classical)
    for name, values in terms.items():
        feature = to_tensor(values).log() if name == "risk_aversion" else to_tensor(values)
        yield get_term_feature(name), feature.view(1, -1)


def _compute_market_features(classical: ClassicalHedges) -> Features:
    scenario, market, dates = classical.scenario, classical.market, classical.market.dates
    for name, model, path in zip(market.names, market.underlyings, classical.paths, strict=True):
        if scenario.observes("spot"):
            yield f"{name} log return", path["log_spot"][:dates]
        if scenario.observes("variance"):
            yield from ((f"{name} {factor}", values[:dates]) for factor, values in model.get_factors(path).items())
    if scenario.observes("time"):
        yield "years left", market.grid.count_years(dates, dates)
    for item in scenario.instruments if scenario.observes("marks") else ():
        if item.hedged_risk != "delta":
            marks = item.compute_marks(market, classical.paths[item.get_leg(market)])
            yield f"mark: {item.get_label(market)}", marks[:dates]


def _compute_path_features(classical: ClassicalHedges) -> Features:
    scenario, market, dates = classical.scenario, classical.market, classical.market.dates
    statistics = {}
    for position in scenario.book if scenario.observes("statistics") else ():
        if statistic := position.compute_statistic(scenario.get_fixings(position, classical.paths)):
            name = " ".join([*(market.names[leg] for leg in position.get_legs(market)), statistic[0]])
            name += "" if position.get_expiry(market) == dates else f" until date {position.expiry}"
            statistics[name] = statistic[1][torch.arange(dates).clamp(max=position.get_expiry(market))]
    yield from statistics.items()
    if len(scenario.book) > 1 and scenario.observes("statistics"):  # A sole position's end liquidates the hedge.
        for index, end in classical.exercise.end_dates.items():
            yield f"position {index} is alive", (torch.arange(dates)[:, None] < end).double()


def _compute_greek_features(classical: ClassicalHedges) -> Features:
    scenario, market = classical.scenario, classical.market
    if hedge := select_anchor(scenario):
        yield BOOK_VALUE, classical.book_greeks.value
        for instrument, holdings in zip(scenario.instruments, classical.get_holdings(hedge), strict=True):
            if hedge == MODEL or instrument.hedged_risk == "delta":
                yield f"{hedge}: {instrument.get_label(market)}", holdings
    if scenario.observes("gamma"):
        yield from zip((f"{name} gamma" for name in market.names), classical.book_greeks.gamma, strict=True)
    if scenario.observes("sensitivities"):
        yield from classical.compute_sensitivities().items()
