"""Fit garch dynamics to price histories, with the `arch` package."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from hedgerow_worker.errors import RequestError

MIN_PRICES, MAX_PRICES = 250, 100_000
# A return above both thresholds (a price ratio of 1.45, and 15 robust standard deviations) is probably a stock split.
_SPLIT_LOG_RETURN, _SPLIT_DEVIATIONS = math.log(1.45), 15


@dataclass(frozen=True)
class HistoryFit:
    """A fitted `Garch` as `fields`, the annual `variances` at each price, and the annual historical `drift`."""

    fields: dict[str, Any]
    variances: NDArray[np.float64]
    drift: float


def fit_garch(prices: NDArray[np.float64], steps_per_year: float) -> HistoryFit:
    """Fit GJR-GARCH(1,1) to the log returns of `prices` by Gaussian quasi-maximum likelihood."""
    from arch import arch_model  # Deferred: it imports pandas and statsmodels, which takes seconds.

    if not MIN_PRICES <= len(prices) <= MAX_PRICES:
        raise RequestError("", f"must have from {MIN_PRICES} to {MAX_PRICES:,} prices, not {len(prices):,}")
    returns = np.diff(np.log(prices))
    if (robust_deviation := scipy.stats.median_abs_deviation(returns, scale="normal")) == 0:
        raise RequestError("", "is unchanged on most dates, so its volatility cannot be fitted")
    if (magnitudes := np.abs(returns)).max() > max(_SPLIT_LOG_RETURN, _SPLIT_DEVIATIONS * robust_deviation):
        before, after = prices[magnitudes.argmax() :][:2]
        raise RequestError("", f"moves from {before:g} to {after:g} in one step; use prices adjusted for splits")
    scale = returns.std()  # The optimizer expects returns of order one.
    with warnings.catch_warnings(action="ignore"):
        fitted = arch_model(returns / scale, p=1, o=1, q=1, rescale=False).fit(disp="off", show_warning=False)
    if fitted.convergence_flag:
        raise RequestError("", f"could not be fitted: {fitted.optimization_result.message}")
    annual_scale, parameters = scale**2 * steps_per_year, fitted.params
    next_variance = float(fitted.forecast(horizon=1).variance.iloc[-1, 0])
    variances = annual_scale * np.append(np.asarray(fitted.conditional_volatility) ** 2, next_variance)
    fields = {
        "kind": "garch",
        "spot": float(prices[-1]),
        "variance": float(variances[-1]),
        "base_variance": max(float(annual_scale * parameters["omega"]), 1e-10),
        "shock_weight": max(float(parameters["alpha[1]"]), 0.0),
        "downside_weight": max(float(parameters["gamma[1]"]), -max(float(parameters["alpha[1]"]), 0.0)),
        "memory": min(max(float(parameters["beta[1]"]), 0.0), 1 - 1e-6),
        "residuals": np.asarray(fitted.std_resid).round(6).tolist(),
        "steps_per_year": steps_per_year,
    }
    return HistoryFit(fields, variances, float(np.log1p(np.expm1(returns).mean()) * steps_per_year))


def estimate_correlations(fits: list[HistoryFit]) -> list[float]:
    """Return the row-major correlation matrix of the residuals' normal scores, as `Market.correlation` expects."""
    ranks = scipy.stats.rankdata([fit.fields["residuals"] for fit in fits], axis=1)
    matrix = np.corrcoef(scipy.special.ndtri(ranks / (ranks.shape[1] + 1)))
    matrix = np.atleast_2d((matrix + matrix.T) / 2)
    np.fill_diagonal(matrix, 1)
    return [float(value) for value in matrix.ravel()]
