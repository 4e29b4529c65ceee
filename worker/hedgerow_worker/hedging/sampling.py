"""Convert a scenario's paths into batches: marks, features, cash flows and the classical hedges' holdings."""

import copy
import functools
import math
import threading
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hedgerow_worker.account.batch import Batch, Dimensions
from hedgerow_worker.account.trading import TradingRules
from hedgerow_worker.errors import RequestError, prefix_error_field
from hedgerow_worker.hedging import batch_writers, features
from hedgerow_worker.hedging.hedges import ClassicalHedges
from hedgerow_worker.hedging.scenario import MarketPaths, Scenario, Terms
from hedgerow_worker.kernels import noise
from hedgerow_worker.market.market import Market
from hedgerow_worker.market.simulation import Simulator
from hedgerow_worker.pricing.exercise.holders import ExerciseState, Holders, SuboptimalExercise
from hedgerow_worker.progress import Monitor, Progress

# In multiples of `chunk_elements`: the total size of all threads' chunks, and the minimum allowance of one thread.
_TOTAL_CHUNK_COLUMNS, _MIN_CHUNK_COLUMNS = 64, 8
_MAX_POOL_BYTES = 128 << 20
# The path indices of each split. They are disjoint, and the training range is too large to exhaust.
SPLIT_RANGES = {"test": range(1 << 40), "validation": range(1 << 40, 1 << 41), "train": range(1 << 41, 1 << 62)}

ExtrasBuilder = Callable[[ClassicalHedges], dict[str, Tensor]]
"""Computes additional arrays from the same paths, each [instruments, dates, paths]."""

Perturbation = Callable[[MarketPaths, int], MarketPaths]
"""Transforms simulated paths, given the index of the first path."""


def count_pool_paths(elements_per_path: int, dtype: torch.dtype, max_paths: int) -> int:
    """Return the number of paths, from 2 to `max_paths`, that fit in the memory of one pool."""
    return max(2, min(max_paths, _MAX_POOL_BYTES // (elements_per_path * dtype.itemsize)))


@dataclass(frozen=True)
class Sample:
    """A batch, its extra arrays [paths, dates, instruments] by name, and the number of paths that were redrawn."""

    batch: Batch
    extras: dict[str, Tensor]
    redraw_count: int


class Sampler:
    """Generates batches of a scenario, determined by `seed` and the path indices.

    The constructor validates the scenario by simulating one path. In a family, each path draws its own terms.
    """

    def __init__(self, scenario: Scenario, seed: int, monitor: Monitor | None = None) -> None:
        scenario.check_fields()
        self.scenario, self.market, self.seed = scenario, scenario.market, seed
        self.labels = [instrument.get_label(self.market) for instrument in scenario.instruments]
        self.simulator, self.anchor = Simulator(scenario.market, seed), features.select_anchor(scenario)
        self.holders = Holders(scenario, seed, monitor or Monitor())
        self._member_terms: Mapping[str, float] | None = None
        self._suboptimal_exercise: SuboptimalExercise | None = None
        self._perturbation: Perturbation | None = None
        self._path_simulator, self._writer = self.simulator, batch_writers.HostWriter()
        self._get_minimal_simulator = functools.cache(self._create_minimal_simulator)  # Shared with every copy.
        self._probe = self._prepare_chunk(self.simulator.simulate_paths(0, 1)[0], 0, with_gamma=True)
        self.feature_names = [name for name, _ in features.compute_features(*self._probe)]
        if not self.feature_names:
            raise RequestError("observe", "selects no features for this market and book")
        self.dimensions = Dimensions(self.market.dates, len(self.feature_names), len(self.labels))
        self._shapes = {name: self.dimensions.shapes[name] for name in _compute_arrays(self.market, *self._probe)}
        self.elements_per_path = sum(map(math.prod, self._shapes.values()))

    def to_device(self, device: torch.device) -> Sampler:
        """Return a sampler of the same paths, up to rounding, that runs on `device` if that supports float64."""
        return self._copy_with(_writer=batch_writers.create_writer(device))

    def with_member(self, terms: Mapping[str, float]) -> Sampler:
        """Return a sampler of the same paths with the family's terms fixed at `terms`."""
        return self._copy_with(_member_terms=terms)

    def with_exercise(self, strategy: SuboptimalExercise) -> Sampler:
        """Return a sampler of the same paths whose holders exercise by `strategy`."""
        return self._copy_with(_suboptimal_exercise=strategy)

    def with_market(self, market: Market) -> Sampler:
        """Return a sampler with the paths and marks of `market`. Features and hedges still use `scenario.market`."""
        return self._copy_with(_path_simulator=Simulator(market, self.seed))

    def with_perturbation(self, perturbation: Perturbation) -> Sampler:
        """Return a sampler that applies `perturbation` to the simulated paths."""
        return self._copy_with(_perturbation=perturbation)

    def _copy_with(self, **attributes: object) -> Sampler:
        sampler = copy.copy(self)
        vars(sampler).update(attributes)
        return sampler

    def compute_features(self, paths: MarketPaths, exercised: Container[int]) -> NDArray[np.float64]:
        """Return the features [dates, features] of one path. `exercised` has the exercised positions' indices."""
        expiries = {index: position.get_expiry(self.market) for index, position in self.holders.positions.items()}
        ends = {index: torch.tensor([0 if index in exercised else expiry]) for index, expiry in expiries.items()}
        exercise = ExerciseState(ends, self.holders.grids)
        classical = ClassicalHedges(self.member, paths, self.simulator.initial_paths, exercise, False)
        columns = features.compute_features(classical, self._member_terms or {})
        return torch.cat([values.expand(self.market.dates, 1) for _, values in columns], 1).numpy()

    @property
    def member(self) -> Scenario:
        """The scenario with the terms of `with_member` applied."""
        return self.scenario.with_terms(self._member_terms) if self._member_terms else self.scenario

    def _create_minimal_simulator(self) -> Simulator:
        """Return a simulator for samples without extras. It omits unused state, which is slow to record."""
        needs_greeks = self.anchor or self.scenario.observes("gamma") or self.scenario.observes("sensitivities")
        if needs_greeks or any(item.hedged_risk == "variance" for item in self.scenario.instruments):
            return self.simulator
        return Simulator(self.market, self.seed, excluded=("accrued", "past"))

    def build_config_fields(self) -> dict[str, Any]:
        """Return the fields of `Config` that the scenario determines."""
        market, instruments, size = self.market, self.scenario.instruments, self.dimensions
        fields: dict[str, Any] = {
            "trading_costs": [item.trading_cost for item in instruments],
            "liquidation_costs": [item.liquidation_cost for item in instruments],
            "cash_growth": [math.exp(market.rate * market.grid.interval)] * size.dates,
            "income_growth": [item.get_income_growth(market) for item in instruments] * size.dates,
            "policy": {"time_steps": size.dates, "feature_count": size.features, "hedge_count": size.instruments},
        }
        if any(item.get_settle_date(market) for item in instruments):
            fields["trading_ends"] = [item.get_settle_date(market) or size.dates for item in instruments]
        if any(item.has_limits or item.has_extra_costs for item in instruments):
            rules = set(TradingRules.model_fields)
            fields["trading_rules"] = [item.model_dump(include=rules, exclude_none=True) for item in instruments]
        if market.borrowing_rate not in (None, market.rate):
            fields["borrowing_growth"] = [math.exp((market.borrowing_rate or 0) * market.grid.interval)] * size.dates
        if indices := [self.feature_names.index(features.get_term_feature(name)) for name in self.scenario.terms]:
            aversion = next((index for index in indices if self.feature_names[index] == features.LOG_AVERSION), None)
            fields["family"] = {"term_features": indices, "log_risk_aversion_feature": aversion}
        return fields

    def find_anchor_features(self) -> list[int] | None:
        """Return each instrument's anchor holding as a feature index or -1, or None if there is no anchor."""
        indices = {name: index for index, name in enumerate(self.feature_names)}
        return [indices.get(f"{self.anchor}: {label}", -1) for label in self.labels] if self.anchor else None

    def sample_paths(
        self, first_path: int, count: int, dtype: torch.dtype, monitor: Monitor, extras: ExtrasBuilder | None = None
    ) -> Sample:
        """Simulate `count` paths from index `first_path`, with the arrays that `extras` computes from them."""
        if first_path + count > 2**64:
            raise RequestError("first_path", "plus the number of paths must not exceed 2^64")
        writer, extra_names = self._writer, extras(self._probe[0]) if extras else {}
        shapes = self._shapes | dict.fromkeys(extra_names, (self.market.dates, len(self.labels)))
        arrays = writer.allocate_arrays({name: (count, *shape) for name, shape in shapes.items()}, dtype)
        max_size = writer.chunk_elements // ((self.market.grid.steps + 1) * math.isqrt(len(self.market.underlyings)))
        # A book can have a feature for each position, and a chunk has all of them in memory at once.
        column_count = max(_MIN_CHUNK_COLUMNS, _TOTAL_CHUNK_COLUMNS // writer.thread_count)
        max_size = min(max_size, column_count * writer.chunk_elements // self.elements_per_path)
        # An odd multiple of 32, so that a chunk's rows do not all map to the same cache sets.
        chunk_size = min(max_size, count // writer.thread_count + 64) // 64 * 64 + 32
        lock, done_count, redraws = threading.Lock(), 0, 0
        is_minimal = not extras and self._path_simulator is self.simulator
        simulator = (self._get_minimal_simulator() if is_minimal else self._path_simulator).to_device(writer.device)

        def fill_chunk(start: int) -> None:
            nonlocal done_count, redraws
            monitor.raise_if_cancelled()
            paths, chunk_redraws = simulator.simulate_paths(first_path + start, min(chunk_size, count - start))
            perturbed = self._perturbation(paths, first_path + start) if self._perturbation else paths
            classical, terms = self._prepare_chunk(perturbed, first_path + start, with_gamma=extras is not None)
            chunk = _compute_arrays(simulator.market, classical, terms) | (extras(classical) if extras else {})
            for name, columns in chunk.items():
                writer.write_columns(arrays[name][start : start + chunk_size], columns, name)
            with lock:
                done_count, redraws = done_count + min(chunk_size, count - start), redraws + chunk_redraws
                monitor.report(Progress("simulating", done_count, count))

        writer.run_chunks(fill_chunk, range(0, count, chunk_size))
        extra_arrays = {name: arrays.pop(name) for name in extra_names}
        return Sample(Batch(arrays), extra_arrays, redraws)

    def _prepare_chunk(self, paths: MarketPaths, first_path: int, with_gamma: bool) -> tuple[ClassicalHedges, Terms]:
        """Return the classical hedges along `paths`, and the family's terms, drawn per path unless fixed."""
        terms: Terms = self._member_terms or {}
        if self.scenario.family and not terms:
            indices = torch.arange(paths[0]["spot"].shape[1], device=paths[0]["spot"].device) + noise.to_i64(first_path)
            keys = noise.make_stream_keys(self.seed, "family", 1)
            draws = noise.draw_uniforms(keys, indices, len(self.scenario.family), torch.float64).T
            family = self.scenario.terms
            terms = {name: term.sample_values(draws[index]) for index, (name, term) in enumerate(family.items())}
        scenario = self.scenario.with_terms(terms)
        exercise = self.holders.compute_exercise(paths, self._suboptimal_exercise)
        return ClassicalHedges(scenario, paths, self.simulator.initial_paths, exercise, with_gamma), terms


def _compute_arrays(market: Market, classical: ClassicalHedges, terms: Terms) -> dict[str, Any]:
    """Return each batch array as `batch_writers.Columns`. The instruments are marked in `market`."""
    scenario, paths = classical.scenario, classical.paths
    spot, marks, income = paths[0]["spot"], [], {}
    for index, instrument in enumerate(scenario.instruments):
        with prefix_error_field(f"hedges[{index}]"):
            marks.append(instrument.compute_marks(market, paths[instrument.get_leg(market)]))
        if date := instrument.get_settle_date(market):  # Paid as income, so that settling costs no fee.
            income[index] = torch.zeros_like(spot[1:])
            income[index][date - 1], marks[-1][date] = marks[-1][date].clone(), 0
        if instrument.hedged_risk == "delta" and "paid" in (path := paths[instrument.get_leg(market)]):
            income[index] = path["paid"].diff(dim=0)
    arrays = {"marks": marks, "features": [values for _, values in features.compute_features(classical, terms)]}
    if income:
        arrays["cash_income"] = [income.get(index, spot.new_zeros(1, 1)) for index in range(len(marks))]
    if any(item.holding for item in scenario.instruments):
        holdings = spot.new_tensor([item.holding or 0 for item in scenario.instruments])
        return arrays | _compute_payments(classical) | {"initial_holdings": holdings[:, None].expand(-1, spot.shape[1])}
    return arrays | _compute_payments(classical)


def _compute_payments(classical: ClassicalHedges) -> dict[str, Tensor]:
    """Return the book's payments. With early exercise, a path's hedge is liquidated when its last position ends."""
    scenario, market, paths, ends = classical.scenario, classical.market, classical.paths, classical.exercise.end_dates
    expiries = {position.get_expiry(market) for index, position in enumerate(scenario.book) if index not in ends}
    if expiries <= {market.dates} and not ends:
        payments = (p.owed_units * p.compute_payoff(scenario.get_fixings(p, paths)) for p in scenario.book)
        return {"payoffs": sum(payments, torch.zeros_like(paths[0]["spot"][0]))}
    cash_flows = paths[0]["spot"].new_zeros(paths[0]["spot"].shape)
    for index, position in enumerate(scenario.book):
        if index in ends:
            end_dates = ends[index][None]
            spots = torch.stack([paths[leg]["spot"].gather(0, end_dates) for leg in position.get_legs(market)], 2)
            cash_flows.scatter_add_(0, end_dates, position.owed_units * position.compute_intrinsic(spots)[:, :, 0])
        else:
            payoff = position.compute_payoff(scenario.get_fixings(position, paths))
            cash_flows[position.get_expiry(market)] += position.owed_units * payoff
    if not ends:
        return {"payoffs": cash_flows[-1].clone(), "cash_flows": cash_flows[1:].index_fill(0, torch.tensor(-1), 0)}
    close_dates = torch.stack(list(ends.values())).amax(0).clamp_min(max(expiries, default=0))[None]
    arrays = {"payoffs": cash_flows.gather(0, close_dates)[0], "close_step": close_dates[0].double()}
    return arrays | ({"cash_flows": cash_flows.scatter(0, close_dates, 0)[1:]} if len(scenario.book) > 1 else {})
