"""The holdings of the classical hedges (delta, delta-gamma and the model hedge), and no-trade bands around them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from hedgerow_worker.contracts.base import BlackScholesInputs, Position
from hedgerow_worker.contracts.payoffs.option import Option
from hedgerow_worker.hedging.instruments import HedgedRisk
from hedgerow_worker.hedging.scenario import MarketPaths, Scenario
from hedgerow_worker.market.dynamics.affine import Affine, StochasticVariance
from hedgerow_worker.numerics.fourier import Channel
from hedgerow_worker.pricing.dispatch import FormulaPosition, Pricer, list_pricers
from hedgerow_worker.pricing.exercise.holders import ExerciseState
from hedgerow_worker.pricing.finite_differences import ContinuationValueGrid

DELTA, DELTA_GAMMA, MODEL = "delta", "delta-gamma", "model hedge"

_MIN_VARIANCE_RATE, _BUMP = 1e-6, 1e-4
# A hedge option's holding tapers off below this ratio of its gamma to the at-the-money gamma, or it would diverge.
_MIN_GAMMA_RATIO = 0.15


@dataclass(frozen=True)
class Greeks:
    """A liability's value [dates, paths], and its delta and gamma in each spot [underlyings, dates, paths]."""

    value: Tensor
    delta: Tensor
    gamma: Tensor


def list_hedges(scenario: Scenario) -> list[str]:
    """Return the names of the classical hedges that `scenario` has the instruments and observables for."""
    market, risks = scenario.market, {instrument.hedged_risk for instrument in scenario.instruments}
    models = [market.underlyings[leg] for position in scenario.book for leg in position.get_legs(market)]
    has_fourier = all(Pricer.FOURIER in list_pricers(market, position) for position in scenario.book)
    equals_delta = all(model.is_lognormal for model in models)
    is_observed = scenario.observes("variance") or not any(model.has_affine_variance for model in models)
    candidates = {DELTA: True, DELTA_GAMMA: "gamma" in risks, MODEL: has_fourier and is_observed and not equals_delta}
    return [name for name, applies in candidates.items() if applies and "delta" in risks]


class ClassicalHedges:
    """The book's Greeks and the classical hedges along `paths`, from only the state that the policy observes.

    Unless the variance is observed, state variables other than the spot are fixed at their values in `start`.
    """

    def __init__(
        self, scenario: Scenario, paths: MarketPaths, start: MarketPaths, exercise: ExerciseState, with_gamma: bool
    ) -> None:
        self.exercise = exercise
        self._holdings: dict[str, Tensor] = {}
        self.scenario, self.market, self.paths = scenario, scenario.market, paths
        self.with_gamma = with_gamma or scenario.observes("gamma")
        self.shape = self.market.dates, paths[0]["spot"].shape[1]
        self.observed_paths = paths
        if not scenario.observes("variance"):
            self.observed_paths = [{**state, "spot": path["spot"]} for state, path in zip(start, paths, strict=True)]

    @cached_property
    def book_greeks(self) -> Greeks:
        """The Greeks of what the book owes, so a sold option has a positive value."""
        return self._sum_greeks(self.with_gamma, self.exercise.grids)

    def get_holdings(self, name: str) -> Tensor:
        """Return the units [instruments, dates, paths] of hedge `name`, cached as features and baselines share them."""
        if name in self._holdings:
            return self._holdings[name]
        holdings = self._make_zeros(len(self.scenario.instruments))
        for leg in range(len(self.paths)):
            if name == MODEL:
                delta = self._match_variance(leg, holdings)
            else:
                delta = self.book_greeks.delta[leg] - (self._match_gamma(leg, holdings) if name == DELTA_GAMMA else 0)
            for index in self._find_instruments("delta", leg):
                holdings[index] = delta
        return self._holdings.setdefault(name, holdings)

    def compute_band(self, risk_aversion: float, for_fixed_costs: bool = False) -> Tensor:
        """Return the half-widths [instruments, dates, paths] of Whalley and Wilmott (1997) around each delta."""
        half_widths, grid = self._make_zeros(len(self.scenario.instruments)), self.market.grid
        discount = (-grid.rate * grid.count_years(grid.dates, grid.dates)).exp()
        for leg, path in enumerate(self.paths):
            for index in self._find_instruments("delta", leg):
                stock = self.scenario.instruments[index]
                curvature = discount * self.book_greeks.gamma[leg] ** 2 / risk_aversion
                if for_fixed_costs:
                    half_widths[index] = (12 * (stock.fixed_cost or 0) * curvature).sqrt_().sqrt_()
                else:
                    fee = stock.trading_cost * path["spot"][:-1] + (stock.bid_ask or 0) / 2
                    half_widths[index] = (1.5 * fee * curvature).log_().div_(3).exp_()  # Faster than a power.
        return half_widths

    def compute_sensitivities(self) -> dict[str, Tensor]:
        """Return vega, vomma, theta, vanna and charm [dates, paths], by bumping time or all volatilities together."""
        time_step = _BUMP * self.market.grid.interval
        bumps = (0, 0), (_BUMP, 0), (-_BUMP, 0), (0, time_step)
        book, up, down, later = (self._sum_greeks(False, {}, *bump) for bump in bumps)
        greeks = {
            "vega": (up.value - down.value) / (2 * _BUMP),
            "vomma": (up.value - 2 * book.value + down.value) / _BUMP**2,
            "theta": (later.value - book.value) / time_step,
        }
        for leg, name in enumerate(self.market.names):
            greeks[f"{name} vanna"] = (up.delta[leg] - down.delta[leg]) / (2 * _BUMP)
            greeks[f"{name} charm"] = (later.delta[leg] - book.delta[leg]) / time_step
        return greeks

    def _make_zeros(self, *leading: int) -> Tensor:
        return self.paths[0]["spot"].new_zeros(*leading, *self.shape)

    def _find_instruments(self, risk: HedgedRisk, leg: int) -> list[int]:
        instruments = enumerate(self.scenario.instruments)
        return [index for index, item in instruments if item.hedged_risk == risk and item.get_leg(self.market) == leg]

    def _list_options(self, leg: int) -> list[tuple[int, slice, Option]]:
        """Return each hedge option on `leg`: its index, the dates on which it is the first unexpired, its contract."""
        options, first_date = [], 0
        for index in self._find_instruments("gamma", leg):
            option = cast(Option, self.scenario.instruments[index].to_position(self.market, -1))
            options.append((index, slice(first_date, option.expiry), option))
            first_date = max(first_date, option.get_expiry(self.market))
        return options

    def _match_gamma(self, leg: int, holdings: Tensor) -> Tensor:
        """Write the option units that cancel the book's gamma into `holdings`, and return their delta."""
        delta = self._make_zeros()
        for index, dates, option in self._list_options(leg):
            greeks = self._make_zero_greeks()
            self._add_greeks(greeks, option, option.owed_units, True)
            holdings[index, dates] = self._compute_units(option, self.book_greeks.gamma[leg], greeks.gamma[leg])[dates]
            delta += holdings[index] * greeks.delta[leg]
        return delta

    def _match_variance(self, leg: int, holdings: Tensor) -> Tensor:
        """Write the units that cancel the book's variance exposure into `holdings`, and return the residual delta."""
        model, grid = cast(StochasticVariance, self.market.underlyings[leg]), self.market.grid
        positions = [position for position in self.scenario.book if position.get_legs(self.market) == [leg]]
        delta, exposure = self._compute_model_greeks(leg, positions)
        if not model.has_affine_variance:
            return delta
        if swaps := self._find_instruments("variance", leg):
            years = grid.count_years(grid.dates, grid.dates)
            holdings[swaps[0]] = exposure / (model.compute_variance_exposure(years) * (-grid.rate * years).exp())
            return delta
        for index, dates, option in self._list_options(leg):
            option_delta, option_exposure = self._compute_model_greeks(leg, [option])
            holdings[index, dates] = self._compute_units(option, exposure, option_exposure)[dates]
            delta, exposure = delta - holdings[index] * option_delta, exposure - holdings[index] * option_exposure
        # The stock hedges the part of the residual variance exposure that is correlated with the spot.
        return delta + model.correlation * model.volatility_of_variance * exposure / self.paths[leg]["spot"][:-1]

    def _compute_units(self, option: Option, target: Tensor, per_unit: Tensor) -> Tensor:
        """Return `target / per_unit` units of `option`, tapered to zero far from the money."""
        inputs, units = self._build_inputs(option), self._make_zeros()
        variance, dates = inputs.compute_variance(option.strike), len(inputs.years)
        log_gamma_ratio = -((inputs.forwards[0].detach() / option.strike).log() ** 2) / (2 * variance)
        weight = (4 * (log_gamma_ratio - math.log(_MIN_GAMMA_RATIO))).sigmoid()
        is_usable = (weight > 1e-9) & (per_unit[:dates] > 0)
        units[:dates] = torch.where(is_usable, weight * target[:dates] / per_unit[:dates], 0)
        return units

    def _compute_model_greeks(self, leg: int, positions: Sequence[Position]) -> tuple[Tensor, Tensor]:
        """Return the derivatives [dates, paths] of the model value of `positions` in the spot and the variance."""
        model, grid, path = cast(Affine, self.market.underlyings[leg]), self.market.grid, self.paths[leg]
        delta, exposure = self._make_zeros(), self._make_zeros()
        channels: list[Channel] = ["by_log_forward", "by_variance"]
        for position in cast(Sequence[FormulaPosition], positions):
            expiry, (calls, forward_count) = position.get_expiry(self.market), position.parity_weights
            dates = min(expiry, grid.dates)
            years, spot = grid.count_years(expiry, dates), path["spot"][:dates]
            payoff, strike = position.formula_payoff, position.strike
            derivatives = model.interpolate_channels(grid, path, payoff, channels, strike, expiry, dates)
            units = position.owed_units * (-grid.rate * years).exp()
            forwards = model.compute_forward(grid, spot, years) if forward_count else 0
            delta[:dates] += units * (calls * derivatives[0] - forwards) / spot
            exposure[:dates] += units * calls * derivatives[1]
        return delta, exposure

    def _make_zero_greeks(self) -> Greeks:
        return Greeks(self._make_zeros(), self._make_zeros(len(self.paths)), self._make_zeros(len(self.paths)))

    def _sum_greeks(self, with_gamma: bool, grids: Mapping[int, ContinuationValueGrid], *bumps: float) -> Greeks:
        """Sum the book's Greeks. An exercisable position that is not in `grids` is European until it is exercised."""
        total = self._make_zero_greeks()
        for index, position in enumerate(self.scenario.book):
            dates, units = min(position.get_expiry(self.market), self.market.dates), position.owed_units
            if index in self.exercise.end_dates:
                units = units * (torch.arange(dates)[:, None] < self.exercise.end_dates[index]).double()  # type: ignore[assignment]
            if index not in grids:
                self._add_greeks(total, position, units, with_gamma, *bumps)
                continue
            [leg] = position.get_legs(self.market)
            greeks = grids[index].interpolate(self.paths[leg]["spot"][:dates])
            for sums, values in zip((total.value, total.delta[leg], total.gamma[leg]), greeks, strict=True):
                sums[:dates] += units * values
        return total

    def _add_greeks(self, total: Greeks, position: Position, units: float, with_gamma: bool, *bumps: float) -> None:
        inputs = self._build_inputs(position, *bumps)
        dates, scale = len(inputs.years), units * (-self.market.rate * inputs.years).exp()
        if greeks := position.compute_forward_greeks(inputs, with_gamma):
            [leg], growth = position.get_legs(self.market), (inputs.carries[0] * inputs.years).exp()
            totals = total.value, total.delta[leg], total.gamma[leg]
            for order, (sums, derivative) in enumerate(zip(totals, greeks, strict=False)):
                sums[:dates].addcmul_(derivative, scale * growth**order)
            return
        value = position.compute_value(inputs) * scale
        total.value[:dates] += value.detach()
        if not value.requires_grad:
            return
        deltas = torch.autograd.grad(value.sum(), inputs.spots, create_graph=with_gamma)
        for leg, spot, delta in zip(position.get_legs(self.market), inputs.spots, deltas, strict=True):
            total.delta[leg, :dates] += delta.detach()
            if with_gamma:
                total.gamma[leg, :dates] += torch.autograd.grad(delta.sum(), spot, retain_graph=True)[0]

    def _build_inputs(self, position: Position, volatility_bump: float = 0, time_bump: float = 0) -> BlackScholesInputs:
        market, grid, legs = self.market, self.market.grid, position.get_legs(self.market)
        expiry, history = position.get_expiry(market), self.scenario.get_fixings(position, self.paths)
        dates = min(expiry, grid.dates)

        def compute_rates(strike: float | None) -> list[Tensor]:
            is_current, rates = self.scenario.greeks_volatility == "current", []
            for leg in legs:
                model, path = market.underlyings[leg], self.observed_paths[leg]
                if is_current and "volatility" in (factors := model.get_factors(path)):
                    rates.append(factors["volatility"][:dates] ** 2)
                else:
                    rates.append(model.forecast_variance(grid, path, strike, expiry, dates))
            rates = [rate.clamp_min(_MIN_VARIANCE_RATE) for rate in rates]
            return [(rate.sqrt() + volatility_bump) ** 2 for rate in rates] if volatility_bump else rates

        spots = [spot[:dates].detach().requires_grad_() for spot in history.spots]
        named_statistic = position.compute_statistic(history) if position.is_path_dependent else None
        statistic = (named_statistic[1] if named_statistic else history.spot)[:dates]
        years, correlations = grid.count_years(expiry, dates) - time_bump, market.build_correlations()[legs][:, legs]
        carries = [grid.rate - market.underlyings[leg].dividend_yield for leg in legs]
        return BlackScholesInputs(spots, statistic, years, grid.interval, carries, compute_rates, correlations)
