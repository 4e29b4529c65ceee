"""Black-Scholes implied volatilities of European option quotes, and Heston calibration to them."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
import torch
from numpy.typing import ArrayLike, NDArray

from hedgerow_worker.errors import Reason, RequestError
from hedgerow_worker.market.dynamics.affine import Heston
from hedgerow_worker.market.dynamics.base import to_tensor
from hedgerow_worker.numerics import black, fourier

Floats = NDArray[np.float64]

_BOUNDS = {
    "variance": (1e-5, 9.0),
    "long_run_variance": (1e-4, 9.0),
    "mean_reversion": (0.01, 100.0),
    "volatility_of_variance": (0.01, 15.0),
    "correlation": (-0.999, 0.999),
}
_MAX_QUOTES, _MAX_EXPIRIES, _MAX_YEARS, _MAX_VOLATILITY = 20_000, 200, 100, 10
# Fourier inversion cannot resolve a time value that is a smaller fraction than this of the forward or strike.
_RESOLUTION = 1e-9
_START_COUNT, _MAX_EVALUATIONS, _BUMP = 3, 60, 1e-5
_MIN_VOLATILITY_ERROR = 0.001  # The least noise that is assumed in a quoted volatility.
_EXACT_FIT_RESIDUAL = 1e-6


class Quotes:
    """European options on one underlying, each with a price or an implied volatility; NaN marks the missing one.

    `moneyness` is log(forward / strike). A time value is the undiscounted price of the out-of-the-money option, divided
    by the larger of the forward and the strike. A price outside the no-arbitrage bounds raises `RequestError` if
    `check_bounds` is true, and is otherwise only flagged in `is_within_bounds`.
    """

    def __init__(
        self,
        years: ArrayLike,
        strikes: ArrayLike,
        rights: Sequence[str],
        *,
        spot: float,
        rate: float = 0.0,
        dividend_yield: float = 0.0,
        prices: ArrayLike | None = None,
        volatilities: ArrayLike | None = None,
        check_bounds: bool = True,
    ) -> None:
        if len(rights) > _MAX_QUOTES:
            raise RequestError("quotes", f"must be at most {_MAX_QUOTES:,}, not {len(rights):,}", Reason.LIMIT)
        if not 0 < spot < math.inf:
            raise RequestError("spot", f"must be positive, not {spot}")
        for name, value in (("rate", rate), ("dividend_yield", dividend_yield)):
            if not abs(value) <= 1:
                raise RequestError(name, f"must be from -1 to 1, such as 0.03, not {value}")
        columns = {"years": years, "strike": strikes, "price": prices, "volatility": volatilities}
        self.years, self.strikes, price, volatility = (_to_column(*item, len(rights)) for item in columns.items())
        is_call, has_price = np.array([right == "call" for right in rights], bool), ~np.isnan(price)
        _require_all("right", np.isin(rights, ["call", "put"]), lambda i: f"must be call or put, not {rights[i]!r}")
        _require_within("years", self.years, _MAX_YEARS)
        _require_within("strike", self.strikes, 1000 * spot)
        _require_all("price", has_price == np.isnan(volatility), lambda _: "give either a price or a volatility")
        _require_within("volatility", np.where(has_price, 1, volatility), _MAX_VOLATILITY)

        forwards, discounts = spot * np.exp((rate - dividend_yield) * self.years), np.exp(-rate * self.years)
        self.moneyness = np.log(forwards / self.strikes)
        self._unit = discounts * np.maximum(forwards, self.strikes)
        self._intrinsic = discounts * np.maximum(np.where(is_call, 1, -1) * (forwards - self.strikes), 0)
        upper = discounts * np.where(is_call, forwards, self.strikes)
        self.is_within_bounds = ~has_price | ((price > self._intrinsic) & (price < upper))
        if check_bounds and not self.is_within_bounds.all():
            i = int(self.is_within_bounds.argmin())
            cause = f"must lie between the no-arbitrage bounds {self._intrinsic[i]:.8g} and {upper[i]:.8g}, not at "
            cause += f"{price[i]:.8g}; check the spot, the rate and the dividend yield too"
            raise RequestError(f"quotes[{i}].price", cause)
        priced_time_values = (price - self._intrinsic) / self._unit
        self.time_values = np.where(has_price, priced_time_values, self._compute_time_values(volatility))
        self.prices = np.where(has_price, price, self.compute_prices(self.time_values))
        self.volatilities = np.where(has_price, self.imply_volatilities(self.time_values), volatility)

    def compute_prices(self, time_values: Floats) -> Floats:
        """Return the discounted prices of the options at `time_values` [..., quotes]."""
        return np.asarray(self._intrinsic + self._unit * time_values)

    def imply_volatilities(self, time_values: Floats) -> Floats:
        """Return annual volatilities at `time_values` [..., quotes] by bisection, which converges at any strike."""
        log_volatility, step = np.zeros_like(time_values), 8.0
        for _ in range(46):
            log_volatility += np.where(self._compute_time_values(np.exp(log_volatility)) < time_values, step, -step)
            step /= 2
        return np.exp(log_volatility)

    def _compute_time_values(self, volatilities: Floats) -> Floats:
        forward = to_tensor(np.exp(-np.abs(self.moneyness)))
        return black.price_gap(forward, 1.0, 1.0, to_tensor(volatilities**2 * self.years)).numpy()


@dataclass(frozen=True)
class Calibration:
    """A fitted `Heston` as `fields`, with its diagnostics. `error` is the RMS volatility error; 0.01 is one point."""

    fields: dict[str, float]
    market_prices: Floats
    market_volatilities: Floats
    model_prices: Floats
    model_volatilities: Floats
    error: float
    on_bound: tuple[str, ...]
    unidentified: tuple[str, ...]
    warnings: tuple[str, ...]


def calibrate_heston(quotes: Quotes) -> Calibration:
    """Fit Heston by least squares in implied volatility, from the best `_START_COUNT` of a grid of starting points."""
    is_usable = quotes.time_values >= _RESOLUTION
    if (count := len(set(zip(quotes.years[is_usable], quotes.strikes[is_usable], strict=True)))) < len(_BOUNDS):
        cause = f"need at least {len(_BOUNDS)} different strikes or expiries with time value, not {count}"
        raise RequestError("quotes", cause)
    if (expiries := len(set(quotes.years))) > _MAX_EXPIRIES:
        raise RequestError("quotes", f"must have at most {_MAX_EXPIRIES} expiries, not {expiries}", Reason.LIMIT)
    # Market and model time values are both padded, so that quotes below `_RESOLUTION` have residuals near zero.
    targets = quotes.imply_volatilities(quotes.time_values + _RESOLUTION)

    def compute_residuals(points: Floats) -> Floats:
        time_values = _price_time_values(_to_parameters(points), quotes)
        return quotes.imply_volatilities(time_values + _RESOLUTION) - targets

    @functools.lru_cache(maxsize=1)
    def linearize(*point: float) -> tuple[Floats, Floats]:
        """Return the residuals and their Jacobian together: pricing six models costs little more than pricing one."""
        try:
            rows = compute_residuals(point + _BUMP * np.eye(len(point) + 1, len(point), -1))
        except RequestError:  # NaN residuals make the solver shorten its step.
            rows = np.full((len(point) + 1, len(targets)), math.nan)
        return rows[0], (rows[1:] - rows[0]).T / _BUMP

    low, high = _to_coordinates(np.array([*_BOUNDS.values()]).T)
    starts = np.clip(_to_coordinates(_build_starts(quotes)), low + 0.01, high - 0.01)
    minimize = functools.partial(scipy.optimize.least_squares, ftol=1e-7, gtol=1e-13, max_nfev=_MAX_EVALUATIONS)
    fits = []
    for start in starts[np.argsort(np.square(compute_residuals(starts)).sum(1))[:_START_COUNT]]:
        fits.append(minimize(lambda x: linearize(*x)[0], start, lambda x: linearize(*x)[1], (low, high)))
        if np.abs(fits[-1].fun).max() < _EXACT_FIT_RESIDUAL:
            break
    best = min(fits, key=lambda fit: fit.cost)
    return _summarize_fit(quotes, best, np.minimum(best.x - low, high - best.x) < 0.005)


def _summarize_fit(quotes: Quotes, fit: Any, is_on_bound: NDArray[np.bool_]) -> Calibration:
    parameters, error = _to_parameters(fit.x[None]), math.sqrt(np.square(fit.fun).mean())
    fields = dict(zip(_BOUNDS, parameters[0].tolist(), strict=True))
    _, singular_values, directions = np.linalg.svd(fit.jac, full_matrices=False)
    sensitivities = np.linalg.norm(directions / np.maximum(singular_values, 1e-12)[:, None], axis=0)
    standard_errors = max(error, _MIN_VOLATILITY_ERROR) * sensitivities
    on_bound = tuple(itertools.compress(_BOUNDS, is_on_bound))
    # The thresholds are a factor of 1.65 in a positive parameter, and 0.25 in the correlation.
    unidentified = tuple(itertools.compress(_BOUNDS, standard_errors > [0.5, 0.5, 0.5, 0.5, 0.25]))
    warnings = [f"{name} ended on its bound, at {fields[name]:.4g}" for name in on_bound]
    warnings += [f"the quotes do not identify {name}; add other expiries and strikes" for name in unidentified]
    if indices := np.flatnonzero(quotes.time_values < _RESOLUTION).tolist():
        subject = f"{len(indices)} of the quotes, from quotes[{indices[0]}],"
        warnings.append(f"{subject} have too little time value to count; their model volatilities are meaningless")
    if fit.status == 0:
        warnings.append(f"the fit had not converged after {_MAX_EVALUATIONS} evaluations")
    values = _price_time_values(parameters, quotes)[0]
    columns = quotes.prices, quotes.volatilities, quotes.compute_prices(values), quotes.imply_volatilities(values)
    return Calibration(fields, *columns, error, on_bound, unidentified, tuple(warnings))


def _build_starts(quotes: Quotes) -> Floats:
    """Return starting points. The variances are those nearest the money at the first and the last expiry."""
    nearest = (np.lexsort((np.abs(quotes.moneyness), order * quotes.years))[0] for order in (1, -1))
    variances = [quotes.volatilities[index] ** 2 for index in nearest]
    return np.array([[*variances, *rest] for rest in itertools.product((1, 5), (0.4, 1.5), (-0.7, -0.2, 0.4))])


def _to_coordinates(parameters: Floats) -> Floats:
    """Return the solver's coordinates: the logarithms of the positive parameters, and the correlation."""
    return np.hstack([np.log(parameters[:, :-1]), parameters[:, -1:]])


def _to_parameters(coordinates: Floats) -> Floats:
    return np.hstack([np.exp(coordinates[:, :-1]), coordinates[:, -1:]])


def _price_time_values(parameters: Floats, quotes: Quotes) -> Floats:
    """Return Heston time values [models, quotes], for one model in each row of `parameters`."""
    columns: dict[str, Any] = dict(zip(_BOUNDS, to_tensor(parameters).T[:, :, None], strict=True))
    models, calls = Heston.model_construct(**columns), np.empty((len(parameters), len(quotes.years)))
    for years in np.unique(quotes.years):
        mask, exponents = quotes.years == years, functools.partial(models.compute_exponents, years=to_tensor(years))
        moneyness = to_tensor(quotes.moneyness[mask])
        with torch.no_grad():
            [values] = fourier.invert_transform(exponents, "call", moneyness, columns["variance"][:, 0])
        calls[:, mask] = values.numpy()
    excess = np.expm1(quotes.moneyness).clip(0)
    return np.asarray((calls - excess) / (1 + excess)).clip(0)


def _to_column(name: str, values: ArrayLike | None, count: int) -> Floats:
    column = np.full(count, math.nan) if values is None else np.array(values, np.float64)
    if column.shape != (count,):
        raise RequestError("quotes", f"must each have one {name}: there are {count} rights and {column.size} of those")
    return column


def _require_all(name: str, is_valid: NDArray[np.bool_], cause: Callable[[int], str]) -> None:
    if not is_valid.all():
        index = int(is_valid.argmin())
        raise RequestError(f"quotes[{index}].{name}", cause(index))


def _require_within(name: str, values: Floats, maximum: float) -> None:
    is_valid = (values > 0) & (values <= maximum)
    _require_all(name, is_valid, lambda i: f"must be above 0 and at most {maximum:g}, not {values[i]}")
