"""Values and Greeks by Monte Carlo simulation, one group of paths at a time.

Delta, vega and rho are pathwise derivatives (Broadie and Glasserman, 1996) of a smoothed payoff, by automatic
differentiation. Gamma is a central difference of pathwise deltas.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hedgerow_worker import memory
from hedgerow_worker.contracts.base import FixingPaths, Position
from hedgerow_worker.market.dynamics.base import to_tensor
from hedgerow_worker.market.market import Market
from hedgerow_worker.market.simulation import Simulator
from hedgerow_worker.numerics.estimation import Floats, RunningMean, build_undersampling_error, find_undersampled
from hedgerow_worker.pricing.exercise.holders import attribute_errors
from hedgerow_worker.pricing.formulas import Numbers, compute_gradients
from hedgerow_worker.progress import Monitor, Progress

_GROUP_ELEMENTS, _MIN_GROUPS = 1_200_000, 16
# Measured bytes for one step of one underlying: for each path, and for the nodes of the autograd graph.
_BYTES_WITHOUT_GREEKS = (64, 0)
_BYTES_WITH_GREEKS = {True: (160, 32_000), False: (320, 90_000)}  # By `is_exact`, false with stochastic variance.
_MAX_MEMORY_FRACTION = 0.25
# As fractions of the log spot's standard deviation at expiry: the payoff's smoothing width, and the bump for gamma.
_SMOOTHING, _BUMP = 0.02, 0.1
_MIN_DEVIATION = 1e-9


@dataclass(frozen=True)
class SimulationPlan:
    """`group_count` groups of `group_size` paths. Standard errors come from the variance between groups."""

    market: Market
    seed: int
    greeks: bool
    group_size: int
    group_count: int

    @classmethod
    def from_path_count(cls, market: Market, path_count: int, seed: int, greeks: bool) -> SimulationPlan:
        """Divide about `path_count` paths into groups that fit the memory limit."""
        max_size = int(_MAX_MEMORY_FRACTION * memory.budget.limit / _estimate_bytes(market, greeks)[0])
        preferred_size = _GROUP_ELEMENTS // (market.grid.steps * len(market.underlyings))
        size = max(1, min(max_size, preferred_size, path_count // _MIN_GROUPS))
        return cls(market, seed, greeks, size, max(2, round(path_count / size)))


def _estimate_bytes(market: Market, greeks: bool) -> list[int]:
    """Return the bytes that a group needs for each path, and for its autograd graph."""
    sizes = [_BYTES_WITH_GREEKS[model.is_exact] if greeks else _BYTES_WITHOUT_GREEKS for model in market.underlyings]
    return [market.grid.steps * sum(column) for column in zip(*sizes, strict=True)]


@dataclass(frozen=True)
class Estimates:
    """Rows in the layout of `unpack_row`: one for a unit of each position, and one for the quantity-weighted total."""

    units: RunningMean
    total: RunningMean


def unpack_row(row: Floats) -> Numbers:
    """Split a row into the value alone, or the value, rho and each underlying's delta, gamma and vega."""
    if len(row) == 1:
        return {"value": row[0]}
    delta, gamma, vega = row[2:].reshape(3, -1)
    return {"value": row[0], "delta": delta, "gamma": gamma, "vega": vega, "rho": row[1]}


def estimate_book(plan: SimulationPlan, book: Mapping[int, Position], offsets: Floats, monitor: Monitor) -> Estimates:
    """Simulate the positions of `book`, keyed by index. `offsets` [groups] are added to each group's total value.

    If the paths undersample a spot's upper tail, a call is priced from its bounded put by parity, and a position
    without such a put raises `RequestError`.
    """
    market, positions, by_parity = plan.market, list(book.values()), [False] * len(book)
    estimates, spot_ratios = _simulate(plan, positions, by_parity, offsets, monitor)
    is_undersampled = find_undersampled(spot_ratios)
    for row, (index, position) in enumerate(book.items()):
        legs = [leg for leg in position.get_legs(market) if is_undersampled[position.get_expiry(market), leg]]
        if legs and position.compute_bounds(market).stock_part:
            by_parity[row] = True
            if not position.has_bounded_put(market, is_undersampled):
                with attribute_errors(index):
                    raise build_undersampling_error(market.names[legs[0]], spot_ratios.count)
    return _simulate(plan, positions, by_parity, offsets, monitor)[0] if any(by_parity) else estimates


def _simulate(
    plan: SimulationPlan, positions: Sequence[Position], by_parity: Sequence[bool], offsets: Floats, monitor: Monitor
) -> tuple[Estimates, RunningMean]:
    """Return the estimates, and the statistics of each spot over its forward as [dates + 1, underlyings]."""
    market, greeks, leg_count = plan.market, plan.greeks, len(plan.market.underlyings)
    path_bytes, graph_bytes = _estimate_bytes(market, greeks)
    memory.require_memory("market.dates", plan.group_size * path_bytes + graph_bytes)
    volatilities = to_tensor([model.initial_volatility for model in market.underlyings]).requires_grad_()
    models = [model.with_volatility(v) for model, v in zip(market.underlyings, volatilities, strict=True)]
    simulated_market = market.with_underlyings(models) if greeks else market
    simulator = Simulator(simulated_market, plan.seed, excluded=("accrued", "past"), differentiable=greeks)
    forwards = [market.compute_forwards(leg, market.dates) for leg in range(leg_count)]
    # Results are copied into one array. Small tensors kept between large temporaries would fragment the heap.
    rows = np.empty((len(positions), 2 + 3 * leg_count if greeks else 1))
    estimates = Estimates(RunningMean(*rows.shape), RunningMean(rows.shape[1]))
    spot_ratios = RunningMean(market.dates + 1, leg_count)
    quantities = np.array([-position.owed_units for position in positions])

    def add_group(group: int) -> None:
        spots = [path["spot"] for path in simulator.simulate_paths(group * plan.group_size, plan.group_size)[0]]
        spot_ratios.add_samples((torch.stack(spots, 1).detach() / torch.stack(forwards, 1)).permute(2, 0, 1).numpy())
        for row, position, uses_parity in zip(rows, positions, by_parity, strict=True):
            monitor.raise_if_cancelled()
            row[:] = _value_on_paths(plan, position, spots, volatilities, forwards if uses_parity else None)
        with np.errstate(over="ignore", invalid="ignore"):  # The caller rejects a total that is not finite.
            total = quantities @ rows
            total[0] += offsets[group]
        estimates.units.add_samples(rows[None])
        estimates.total.add_samples(total[None])

    for group in range(plan.group_count):
        add_group(group)
        monitor.report(Progress("pricing", group + 1, plan.group_count))
    return estimates, spot_ratios


def _value_on_paths(
    plan: SimulationPlan, position: Position, spots: list[Tensor], volatilities: Tensor, forwards: list[Tensor] | None
) -> Floats:
    """Return one unit's row in the layout of `unpack_row`, by put-call parity if `forwards` are given.

    Paths scale with the initial spot and with the growth of cash, so neither bump needs another simulation.
    """
    market = plan.market
    expiry, legs, interval = position.get_expiry(market), position.get_legs(market), market.grid.interval
    times = interval * torch.arange(expiry + 1.0, dtype=torch.float64)[:, None]
    initial_spots = to_tensor([model.spot for model in market.underlyings])
    is_fixed = (times == 0) & position.is_path_dependent  # Today's fixing does not scale with the spot.

    def compute_value(scales: Tensor, rate_shift: Tensor, smoothing: float, paths: list[Tensor]) -> Tensor:
        def build_fixings(levels: list[Tensor]) -> FixingPaths:
            factors = {leg: torch.where(is_fixed, 1, scales[leg]) * (rate_shift * times).exp() for leg in legs}
            return FixingPaths([levels[leg][: expiry + 1] * factors[leg] for leg in legs], interval, smoothing)

        if forwards is None:
            payoff = position.compute_payoff(build_fixings(paths)).mean()
        else:  # The payoff less `put_count` puts is linear in the spots, so its mean is its value at the forwards.
            put, put_count = position.to_put(), position.option_count
            full_payoff, put_payoff = (option.compute_payoff(build_fixings(forwards)) for option in (position, put))
            linear = full_payoff - put_count * put_payoff
            payoff = put_count * put.compute_payoff(build_fixings(paths)).mean() + linear[0]
        return payoff * (-(market.rate + rate_shift) * times[-1, 0]).exp()

    detached, ones, shift = [spot.detach() for spot in spots], torch.ones_like(initial_spots), to_tensor(0)
    value = compute_value(ones, shift, 0, detached)[None]
    if not plan.greeks:
        return value.numpy()
    deviation = max(*(float(detached[leg][expiry].log().std(correction=0)) for leg in legs), _MIN_DEVIATION)
    scales, shift = ones.clone().requires_grad_(), shift.requires_grad_()
    smoothing = _SMOOTHING * deviation
    delta, vega, rho = compute_gradients(compute_value(scales, shift, smoothing, spots), [scales, volatilities, shift])
    # A kinked payoff has no second derivative along a path, so gamma is a difference of deltas.
    gamma, bump = torch.zeros_like(initial_spots), min(_BUMP * deviation, 0.05)
    for leg in legs if deviation > _MIN_DEVIATION else ():
        for side in (-1, 1):
            bumped = ones.index_fill(0, torch.tensor(leg), 1 + side * bump).requires_grad_()
            [bumped_delta] = compute_gradients(compute_value(bumped, to_tensor(0), smoothing, detached), [bumped])
            gamma[leg] += side * bumped_delta[leg] / (2 * bump)
    return torch.cat([value, rho[None], delta / initial_spots, gamma / initial_spots**2, vega]).numpy()
