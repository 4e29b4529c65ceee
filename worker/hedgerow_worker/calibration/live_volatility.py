"""Today's stochastic volatility, implied by one option quote or fitted to a chain at the book's contract terms."""

import bisect
import collections
import datetime
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import scipy
from pydantic import Field

from hedgerow_worker.calibration.option_quotes import Floats, Quotes, calibrate_heston
from hedgerow_worker.contracts.base import Position
from hedgerow_worker.contracts.payoffs.option import Option
from hedgerow_worker.errors import RequestError, prefix_error_field
from hedgerow_worker.market.dynamics.base import Underlying, to_tensor
from hedgerow_worker.market.market import Market
from hedgerow_worker.numerics import black
from hedgerow_worker.pricing.dispatch import require_path_pricer
from hedgerow_worker.spec import NonNegative, Positive, Spec

_VOLATILITY_BOUNDS = (1e-4, 3.0)
_CANDIDATE_VOLATILITIES = np.geomspace(0.005, _VOLATILITY_BOUNDS[1], 256)
_CALENDAR_DAYS_PER_YEAR = 365
# Time values are fractions of the forward, so these are 0.01 and 0.05 on a stock at 100. The padding is added to the
# market's and the model's time value, so that one price tick on a cheap option is not a large volatility error.
_MIN_TIME_VALUE, _TIME_VALUE_PADDING = 1e-4, 5e-4
# Errors are logarithms of the ratio of implied volatilities: 0.15 is about 3 points at a volatility of 20%.
_ERROR_TOLERANCE, _RECALIBRATION_MARGIN, _MAX_ERROR = 0.15, 0.05, 0.3
# With fast mean reversion, today's volatility cannot follow a parallel shift at long expiries. This is tolerated.
_LEVEL_TOLERANCE = 0.1
_EXPIRY_TOLERANCE_YEARS = 5 / _CALENDAR_DAYS_PER_YEAR


class OptionQuote(Spec, frozen=True):
    """A European option with its `price` or its Black-Scholes `volatility`."""

    right: black.Right
    strike: Positive
    years: Annotated[float, Field(gt=0, le=30)]
    price: NonNegative | None = None
    volatility: Positive | None = None


def build_quotes(chain: Sequence[OptionQuote], **options: Any) -> Quotes:
    """Convert `chain` to columns. `options` are the keyword arguments of `Quotes`."""
    columns = {name: [getattr(quote, name) for quote in chain] for name in OptionQuote.model_fields}
    options |= {"prices": np.array(columns["price"], float), "volatilities": np.array(columns["volatility"], float)}
    return Quotes(columns["years"], columns["strike"], columns["right"], **options)


def _require_path_pricer(field: str, market: Market, leg: int, quote: OptionQuote) -> None:
    option = Option(underlying=market.names[leg], quantity=1, right=quote.right, strike=quote.strike)
    with prefix_error_field(field):
        require_path_pricer(market, option)


def imply_volatility(market: Market, leg: int, spot: float, quote: OptionQuote) -> float:
    """Return the volatility at which the model of underlying `leg` prices the option at `quote`."""
    model, grid = market.underlyings[leg], market.grid
    if (quote.price is None) == (quote.volatility is None):
        raise RequestError("quote.price", "or else quote.volatility is required, but not both")
    _require_path_pricer("quote", market, leg, quote)
    expiry = max(1, round(quote.years / grid.interval))
    spots, years = to_tensor([[spot]]), grid.count_years(expiry, 1)
    forward = model.compute_forward(grid, spots, years)
    target = (quote.price or 0) * (growth := float((grid.rate * years).exp()))
    if quote.volatility:
        target = float(black.price_vanilla(quote.right, forward, quote.strike, quote.volatility**2 * years))

    def compute_residual(volatility: float) -> float:
        path = {"spot": spots} | model.build_state({"volatility": to_tensor([[volatility]])})
        with prefix_error_field("quote"):
            call = model.price_calls(grid, path, quote.strike, expiry, 1)
        return float(black.apply_parity(quote.right, call, forward - quote.strike)) - target

    low, high = map(compute_residual, _VOLATILITY_BOUNDS)
    if not low < 0 < high:
        lower, upper = ((end + target) / growth for end in (low, high))
        raise RequestError("quote", f"is outside the prices that the model can give it, {lower:.4g} to {upper:.4g}")
    return float(scipy.optimize.brentq(compute_residual, *_VOLATILITY_BOUNDS, xtol=1e-9))


@dataclass(frozen=True)
class ChainFit:
    """Today's `volatility`, with a warning for each way in which the chain and the book or the model disagree."""

    volatility: float
    warnings: list[str]


def fit_chain(
    market: Market, leg: int, date: int, spot: float, chain: Sequence[OptionQuote], positions: Sequence[Position]
) -> ChainFit:
    """Fit the volatility of underlying `leg` to the quotes nearest each of `positions`, which are alive on `date`.

    The fit is weighted least squares in log implied volatility. A position's weight is its units times the normal
    density at its moneyness, to which the sensitivity of its delta to log volatility is proportional.

    Raises:
        RequestError: If no quote has time value, or if the root mean square error exceeds the tolerance. An error
            that recalibration would not reduce is accepted on date 0, and up to `_MAX_ERROR` on later dates.
    """
    model, calendar = market.underlyings[leg], _Calendar(market, date)
    terms = {"spot": spot, "rate": market.rate, "dividend_yield": model.dividend_yield}
    quotes = build_quotes(chain, check_bounds=False, **terms)
    # An underlying with no live position still needs a volatility, so it uses the at-the-money one at the horizon.
    exposures = _sum_exposures(positions, calendar, spot) or [(calendar.count_years(market.dates), spot, 1.0)]
    weights, warnings = _weight_quotes(quotes, chain, exposures)
    selected = [chain[index] for index in weights]
    problem = _FitProblem(build_quotes(selected, **terms), np.array([*weights.values()]), calendar)

    _require_path_pricer("quotes", market, leg, selected[0])
    error = problem.compute_error(model)
    volatility = problem.fit_volatility(model)
    mismatch = problem.describe_worst_quote(model, volatility)
    if error > _ERROR_TOLERANCE:
        is_inherent = (
            model.is_calibrated_to_quotes
            and (date == 0 or error <= _MAX_ERROR)
            and (recalibrated := _recalibrate(model, [*itertools.compress(chain, quotes.is_within_bounds)], terms))
            and error <= problem.compute_error(recalibrated) + _RECALIBRATION_MARGIN
        )
        if not is_inherent:
            raise RequestError(
                "quotes",
                f"the study's model no longer fits the quotes at the book's expiries and strikes: it misses their "
                f"implied volatilities by {error:.0%} of their size, and the limit is {_ERROR_TOLERANCE:.0%}; "
                f"{mismatch}; train again on today's quotes, or give the volatility",
            )
    if mismatch:
        warnings.append(f"The model does not fit every quote of the book: {mismatch}.")
    return ChainFit(volatility, warnings)


@dataclass(frozen=True)
class _Calendar:
    """Converts between the market's dates and a quote's years, which are calendar time if there is a calendar."""

    market: Market
    date: int

    def count_years(self, expiry: int) -> float:
        """Return the years from today to the date `expiry`."""
        if not self.market.trading_days:
            return (expiry - self.date) * self.market.grid.interval
        return (self._get_day(expiry) - self._get_day(self.date)).days / _CALENDAR_DAYS_PER_YEAR

    def count_dates(self, years: float) -> int:
        """Return the number of trading dates in the next `years`, at least 1."""
        market = self.market
        if not market.trading_days or years >= self.count_years(market.dates):
            years_after_horizon = years - self.count_years(market.dates)
            return max(1, market.dates - self.date + round(years_after_horizon * market.dates_per_year))
        day = self._get_day(self.date) + datetime.timedelta(round(years * _CALENDAR_DAYS_PER_YEAR))
        return max(1, bisect.bisect_right(market.trading_days, day.isoformat()) - 1 - self.date)

    def _get_day(self, date: int) -> datetime.date:
        assert self.market.trading_days
        return datetime.date.fromisoformat(self.market.trading_days[date])


def _sum_exposures(positions: Sequence[Position], calendar: _Calendar, spot: float) -> list[tuple[float, float, float]]:
    """Return (years, strike, absolute size in shares). Calls and puts with equal terms net, as their vegas are equal.

    A position without a strike on this underlying counts as at the money.
    """
    sizes: collections.defaultdict[tuple[float, float, str], float] = collections.defaultdict(float)
    for position in positions:
        strike = position.smile_strike or spot
        if len(position.get_legs(calendar.market)) > 1 or strike < 0:
            strike = spot
        size = position.owed_units / (spot if position.has_cash_notional else 1) * position.option_count
        sizes[calendar.count_years(position.get_expiry(calendar.market)), strike, position.vega_netting_key] += size
    return [(years, strike, abs(size)) for (years, strike, _), size in sizes.items()]


def _weight_quotes(
    quotes: Quotes, chain: Sequence[OptionQuote], exposures: Sequence[tuple[float, float, float]]
) -> tuple[dict[int, float], list[str]]:
    """Return the weight of each selected quote by its index, and a warning if an expiry of the book has no quote."""
    is_usable = quotes.is_within_bounds & (quotes.time_values >= _MIN_TIME_VALUE)
    if not is_usable.any():
        raise RequestError("quotes", "has no quote with time value inside the no-arbitrage bounds; check the spot")
    expiries = np.unique(quotes.years[is_usable])
    is_out_of_the_money = (quotes.moneyness < 0) == np.array([quote.right == "call" for quote in chain])
    weights: collections.defaultdict[int, float] = collections.defaultdict(float)
    unquoted_years = set()
    for years, strike, size in exposures:
        expiry = expiries[np.abs(expiries - years).argmin()]
        if abs(expiry - years) > _EXPIRY_TOLERANCE_YEARS:
            unquoted_years.add(years)
        candidates = np.flatnonzero(is_usable & (quotes.years == expiry))
        distances = np.abs(quotes.strikes[candidates] - strike)
        nearest = candidates[distances == distances.min()]
        if is_out_of_the_money[nearest].any():  # It has the narrower spread, and less early exercise premium.
            nearest = nearest[is_out_of_the_money[nearest]]
        for index in nearest.tolist():
            moneyness = quotes.moneyness[index] + math.log(quotes.strikes[index] / strike)
            density = math.exp(-(moneyness**2) / (2 * quotes.volatilities[index] ** 2 * years))
            weights[index] += max(size * density, black.TINY) / len(nearest)
    days = ", ".join(f"{years * _CALENDAR_DAYS_PER_YEAR:.0f}" for years in sorted(unquoted_years))
    warning = f"No usable quote expires with the book's positions in {days:.100} days, so the nearest expiry is used."
    return dict(weights), [warning] if unquoted_years else []


class _FitProblem:
    """The errors of a model at the selected `quotes`, as functions of today's volatility."""

    def __init__(self, quotes: Quotes, weights: Floats, calendar: _Calendar) -> None:
        self._quotes, self._weights, self._grid = quotes, weights / weights.sum(), calendar.market.grid
        self._date_counts = np.array([calendar.count_dates(years) for years in quotes.years])
        self._padded_volatilities = quotes.imply_volatilities(quotes.time_values + _TIME_VALUE_PADDING)
        # The model counts trading days and the quotes may count calendar days. That alone can cause these residuals.
        self._day_count_residuals = 0.5 * np.log(self._date_counts * self._grid.interval / quotes.years)

    def fit_volatility(self, model: Underlying) -> float:
        """Return the least-squares volatility, by a grid search that is refined around its minimum."""
        candidates = _CANDIDATE_VOLATILITIES
        for _ in range(3):
            best = int((self._compute_residuals(model, candidates) ** 2 @ self._weights).argmin())
            volatility = float(candidates[best])
            candidates = np.linspace(candidates[max(best - 1, 0)], candidates[min(best + 1, len(candidates) - 1)], 33)
        return volatility

    def compute_error(self, model: Underlying) -> float:
        """Return the least root mean square error over today's volatility, after a bounded parallel shift."""
        errors = self._compute_errors(model, _CANDIDATE_VOLATILITIES)
        errors -= (errors @ self._weights).clip(-_LEVEL_TOLERANCE, _LEVEL_TOLERANCE)[:, None]
        return math.sqrt((errors**2 @ self._weights).min())

    def describe_worst_quote(self, model: Underlying, volatility: float) -> str | None:
        """Describe the quote with the largest weighted error among those beyond the tolerance, if there is one."""
        [errors] = np.abs(self._compute_errors(model, np.array([volatility])))
        if errors.max() <= _ERROR_TOLERANCE:
            return None
        quotes, index = self._quotes, np.where(errors > _ERROR_TOLERANCE, self._weights * errors**2, -1).argmax()
        [model_volatilities] = quotes.imply_volatilities(self._compute_time_values(model, np.array([volatility])))
        return (
            f"strike {quotes.strikes[index]:g} at {quotes.years[index] * _CALENDAR_DAYS_PER_YEAR:.0f} days is quoted "
            f"at a volatility of {quotes.volatilities[index]:.1%}, and the model gives {model_volatilities[index]:.1%}"
        )

    def _compute_errors(self, model: Underlying, volatilities: Floats) -> Floats:
        """Return the residuals less the part that the choice of day count explains."""
        residuals = self._compute_residuals(model, volatilities)
        limits = self._day_count_residuals.clip(max=0), self._day_count_residuals.clip(min=0)
        return np.asarray(residuals - residuals.clip(*limits))

    def _compute_residuals(self, model: Underlying, volatilities: Floats) -> Floats:
        """Return [volatilities, quotes] logarithms of the model's implied volatility over the market's."""
        padded_time_values = self._compute_time_values(model, volatilities) + _TIME_VALUE_PADDING
        return np.log(self._quotes.imply_volatilities(padded_time_values) / self._padded_volatilities)

    def _compute_time_values(self, model: Underlying, volatilities: Floats) -> Floats:
        """Return [volatilities, quotes] time values, in the unit of `Quotes`, at each quote's forward."""
        grid, quotes, columns = self._grid, self._quotes, []
        state = model.build_state({"volatility": to_tensor(volatilities)[None]})
        rows = zip(quotes.strikes.tolist(), quotes.moneyness.tolist(), self._date_counts.tolist(), strict=True)
        for strike, moneyness, date_count in rows:
            forward = strike * math.exp(moneyness)
            spot = forward / model.compute_forward(grid, to_tensor(1), grid.count_years(date_count, 1))
            path = state | {"spot": spot.expand(1, len(volatilities))}
            with prefix_error_field("quotes"):
                [calls] = model.price_calls(grid, path, strike, date_count, 1)
            columns.append((calls.numpy() - max(forward - strike, 0)) / max(forward, strike))
        return np.stack(columns, 1)


def _recalibrate(model: Underlying, chain: Sequence[OptionQuote], terms: dict[str, float]) -> Underlying | None:
    """Return `model` with the parameters that a new study would fit to `chain`, or None if `chain` is invalid."""
    try:
        return model.model_copy(update=calibrate_heston(build_quotes(chain, **terms)).fields)
    except RequestError:
        return None
