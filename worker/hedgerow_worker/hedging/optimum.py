"""The optimal hedge of European options on one GBM stock, under proportional costs and entropic risk.

The value function is then independent of wealth, so dynamic programming over spot and holding gives a no-trade band at
each date (Hodges and Neuberger, 1989), here on the discrete trading dates.
"""

import math
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from hedgerow_worker.contracts.base import FixingPaths
from hedgerow_worker.contracts.payoffs.option import Option
from hedgerow_worker.hedging.scenario import Scenario
from hedgerow_worker.market.dynamics.affine import Gbm
from hedgerow_worker.pricing.dispatch import Pricer, select_pricer

_POINTS_PER_DEVIATION, _STEP_DEVIATIONS, _HORIZON_DEVIATIONS, _HOLDING_COUNT = 5, 7, 6, 161
_MAX_EXPONENT = 600


@dataclass(frozen=True)
class OptimalBand:
    """The band's edges [dates, grid] in shares, on log spots `spacing` apart from `min_log_spots` [dates]."""

    lower: Tensor
    upper: Tensor
    min_log_spots: Tensor
    spacing: float

    def interpolate(self, spots: Tensor) -> tuple[Tensor, Tensor]:
        """Return the band's centre and half-width at `spots`, all [dates, paths]."""
        table = torch.stack([self.upper + self.lower, self.upper - self.lower], 1)[:, :, None] / 2
        # Each date is an image of one row, across which `grid_sample` interpolates from -1 to 1.
        offsets = spots.log().sub_(self.min_log_spots[:, None]).mul_(2 / (self.spacing * (table.shape[3] - 1))).sub_(1)
        grid = offsets[:, None, :, None].expand(-1, -1, -1, 2).contiguous()
        band = torch.nn.functional.grid_sample(table, grid, padding_mode="border", align_corners=True)
        return band[:, 0, 0], band[:, 1, 0]


def is_solvable(scenario: Scenario) -> bool:
    """Return whether `scenario` meets the assumptions of `solve_band`."""
    market, book, model, stock = scenario.market, scenario.book, scenario.market.underlyings[0], scenario.instruments[0]
    has_one_stock = len(market.underlyings) == len(scenario.instruments) == 1 and stock.hedged_risk == "delta"
    is_supported = not (stock.has_limits or stock.has_extra_costs or model.dividends_by_date)
    is_supported = is_supported and market.borrowing_rate in (None, market.rate)
    has_only_options = all(select_pricer(market, p) is Pricer.BLACK_SCHOLES and not p.has_cash_notional for p in book)
    return has_one_stock and model.is_lognormal and model.initial_volatility > 0 and is_supported and has_only_options


def solve_band(scenario: Scenario, risk_aversion: float) -> OptimalBand:
    """Return the optimal no-trade band by backward induction. `risk_aversion` is per unit of money."""
    market, grid, [stock] = scenario.market, scenario.market.grid, scenario.instruments
    model = cast(Gbm, market.underlyings[0])
    excess_return = 0 if model.drift is None else model.drift - grid.rate
    drift = (grid.rate + excess_return - model.dividend_yield - model.volatility**2 / 2) * grid.interval
    spacing = model.volatility * math.sqrt(grid.interval) / _POINTS_PER_DEVIATION
    radius = _STEP_DEVIATIONS * _POINTS_PER_DEVIATION
    grid_radius = math.ceil(_HORIZON_DEVIATIONS * _POINTS_PER_DEVIATION * math.sqrt(grid.dates))
    offsets = spacing * torch.arange(-grid_radius - radius, grid_radius + radius + 1, dtype=torch.float64)
    shocks = torch.arange(-radius, radius + 1, dtype=torch.float64) / _POINTS_PER_DEVIATION
    probabilities = (-0.5 * shocks**2).log_softmax(0).exp()
    holdings = _build_holding_grid(scenario, excess_return / (risk_aversion * model.volatility**2 * model.spot))

    def compute_spots(date: int) -> Tensor:
        """Return the spot grid, which moves with the drift so that all points share the transition probabilities."""
        return model.spot * (offsets + drift * date).exp()[:, None]

    # Risks are in money of the last date.
    risk = stock.liquidation_cost * compute_spots(grid.dates) * holdings.abs()
    edges = []
    for date in reversed(range(grid.dates)):
        growth = math.exp(grid.rate * grid.interval * (grid.dates - date))
        spots, next_spots = compute_spots(date)[radius:-radius], compute_spots(date + 1)
        expiring = [position for position in scenario.book if position.get_expiry(market) == date + 1]
        fixings = FixingPaths([next_spots[None]], grid.interval)
        payment = sum(position.owed_units * position.compute_payoff(fixings) for position in expiring)
        net_payment = payment - holdings * next_spots * stock.get_income_growth(market)
        next_risk = risk + growth * math.exp(-grid.rate * grid.interval) * net_payment
        holding_risk = _log_mean_exp(risk_aversion * next_risk, probabilities) / risk_aversion
        holding_risk = holding_risk + growth * holdings * spots
        fee = growth * stock.trading_cost * spots * holdings
        edges.append((_find_minimum(holding_risk + fee, holdings), _find_minimum(holding_risk - fee, holdings)))
        buy_risk = (holding_risk + fee).flip(1).cummin(1).values.flip(1) - fee
        min_risk = torch.minimum(buy_risk, (holding_risk - fee).cummin(1).values + fee)
        risk = min_risk[torch.arange(-radius, len(min_risk) + radius).clamp(0, len(min_risk) - 1)]
    lower, upper = (torch.stack(side[::-1]) for side in zip(*edges, strict=True))
    min_log_spots = math.log(model.spot) - grid_radius * spacing + drift * torch.arange(grid.dates)
    return OptimalBand(lower, upper, min_log_spots, spacing)


def _log_mean_exp(values: Tensor, weights: Tensor) -> Tensor:
    """Return log(sum(weights * exp(values))) over each window of `len(weights)` rows.

    Adjacent windows share their exponentials, in blocks small enough that none underflows.
    """
    count, max_step = len(values) - len(weights) + 1, float(values.diff(dim=0).abs().max())
    block = int(min(max(_MAX_EXPONENT / max(max_step, 1), 1), 128))
    padded = values[torch.arange(len(values) + -count % block).clamp(max=len(values) - 1)]
    windows = padded.unfold(0, block + len(weights) - 1, block).mT
    band = torch.nn.functional.pad(weights, (block - 1, block - 1)).unfold(0, windows.shape[1], 1).flip(0)
    maxima = windows.amax(1, keepdim=True)
    return ((band @ (windows - maxima).exp_()).log_() + maxima).flatten(0, 1)[:count]


def _build_holding_grid(scenario: Scenario, merton_holding: float) -> Tensor:
    """Return holdings that cover zero, the payoff's deltas and an empty book's optimum, `merton_holding`."""
    delta_range, options = [0.0, 0.0], cast(tuple[Option, ...], scenario.book)
    for expiry in {option.get_expiry(scenario.market) for option in options}:
        expiring = [option for option in options if option.get_expiry(scenario.market) == expiry]
        # The net delta of the payoff just above zero and just above each strike.
        deltas = [
            sum(o.owed_units * (o.right != "put" if level >= o.strike else -(o.right != "call")) for o in expiring)
            for level in (0, *(option.strike for option in expiring))
        ]
        delta_range = [delta_range[0] + min(*deltas, 0), delta_range[1] + max(*deltas, 0)]
    low, high = min(delta_range[0] + min(2 * merton_holding, 0), 0), max(delta_range[1] + max(2 * merton_holding, 0), 0)
    margin = 0.1 * (high - low) or 1.0
    return torch.linspace(low - margin, high + margin, _HOLDING_COUNT, dtype=torch.float64)


def _find_minimum(values: Tensor, holdings: Tensor) -> Tensor:
    """Return the holding that minimises each row of `values`, refined by parabolic interpolation."""
    index = values.argmin(1, keepdim=True).clamp(1, len(holdings) - 2)
    before, at, after = (values.gather(1, index + shift)[:, 0] for shift in (-1, 0, 1))
    vertex = ((before - after) / (2 * (before - 2 * at + after).clamp_min(1e-300))).clamp(-1, 1)
    return holdings[index[:, 0]] + vertex * (holdings[1] - holdings[0])
