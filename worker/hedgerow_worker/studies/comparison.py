"""Statistics of strategies on common paths, with standard errors and paired intervals. All sums are in float64."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from hedgerow_worker.account.risk import Cvar, Floats, Objective, SquaredLoss
from hedgerow_worker.numerics.figures import Figure, Linearization

Ledger = Mapping[str, NDArray[np.floating]]

_MIN_TAIL_PATHS = 30
_MEAN_COLUMNS = ("fees", "turnover", "trading_gain", "past_tracking_limit")


@dataclass(frozen=True)
class StrategyResult:
    """One strategy's `figures` by statistic, and its `arrays` by name, whose first axis is the path or episode."""

    name: str
    figures: dict[str, Figure]
    arrays: Ledger = field(default_factory=dict)


@dataclass(frozen=True)
class IndifferencePricer:
    """Converts a risk at the last date to the premium at date 0 that reduces it to the risk of `empty_book`."""

    premium: float
    growth: float
    empty_book: Linearization | None = None

    def compute_price(self, cost: Linearization, figure: Figure) -> Figure:
        """Return the price for `cost`, whose figure is `figure`. The empty book cancels in paired differences."""
        net = figure if self.empty_book is None else (cost - self.empty_book).to_figure()
        amounts = (net.standard_error, figure.difference, figure.low, figure.high)
        return Figure(net.value / self.growth + self.premium, *(amount and amount / self.growth for amount in amounts))


def compare_strategies(
    strategies: Mapping[str, Sequence[Ledger]], objective: Objective, level: float, pricer: IndifferencePricer
) -> dict[str, dict[str, Figure]]:
    """Return the figures by strategy and statistic, with paired differences from the first strategy.

    Each strategy has one ledger for each training seed. Statistics are computed one at a time, because each needs
    several arrays of size [paths].
    """
    figures: dict[str, dict[str, Figure]] = {name: {} for name in strategies}
    [first, *_], tail = next(iter(strategies.values())), Cvar(alpha=level)
    statistics: dict[str, tuple[str, Callable[[Floats], tuple[float, Floats]]]] = {
        "risk": ("loss", objective.compute_influence),
        "mean_loss": ("loss", _estimate_mean),
        "mse": ("loss", SquaredLoss().compute_influence),
        "var": ("loss", lambda losses: _estimate_var(losses, level)),
        "cvar": ("loss", tail.compute_influence),
        **{name: (name, _estimate_mean) for name in _MEAN_COLUMNS if name in first},
    }
    for statistic, (column, estimator) in statistics.items():
        reference = None
        for name, ledgers in strategies.items():
            if statistic == "cvar" and objective == tail:
                figures[name][statistic] = figures[name]["risk"]
                continue
            columns = (ledger[column].astype(np.float64, copy=False) for ledger in ledgers)
            estimate = Linearization.from_seeds([*map(estimator, columns)])
            figure = figures[name][statistic] = estimate.to_figure(reference, len(strategies) - 1)
            # A squared loss is minimal when the premium equals the mean loss; other risks are cash-invariant.
            if statistic == ("risk" if objective.degree == 1 else "mean_loss"):
                figures[name]["price"] = pricer.compute_price(estimate, figure)
            reference = reference or estimate
            del estimate
    return figures


def build_warnings(
    losses: NDArray[np.floating],
    objective: Objective,
    level: float,
    figures: Mapping[str, Mapping[str, Figure]],
    risk_neutral: bool | None,
) -> list[str]:
    """Return warnings about too few tail paths and a nonzero mean trading gain. `risk_neutral` is None if unknown."""
    warnings = []
    if (tail := (1 - level) * len(losses)) < _MIN_TAIL_PATHS:
        warnings.append(f"Only {tail:.3g} paths lie beyond the {100 * level:g}% level, so VaR and CVaR are unreliable.")
    if objective.kind == "entropic":
        weights = objective.compute_risk_and_gradient(losses.astype(np.float64))[1]
        if (effective_count := 1 / np.square(weights).sum()) < _MIN_TAIL_PATHS:
            warnings.append(
                f"The entropic risk rests on about {effective_count:.0f} paths, so the risks, the price and any "
                "optimum are unreliable: the risk aversion is high for a book of this size."
            )
    gain = next(iter(figures.values()))["trading_gain"]
    if gain.standard_error and abs(gain.value) > 4 * gain.standard_error and risk_neutral is not False:
        cause = "check the simulation" if risk_neutral else "the paths have a drift, which a policy can bet on"
        score = gain.value / gain.standard_error
        warnings.append(f"The mean trading gain is {score:.1f} standard errors from zero: {cause}.")
    return warnings


def build_drift_warnings(gains: Floats, marks: NDArray[np.floating]) -> list[str]:
    """Return a warning for each instrument whose excess `gains` [paths, instruments] have a significant mean.

    A mean below 1e-5 of the instrument's entry in `marks` is ignored.
    """
    means, errors = gains.mean(0), gains.std(0) / math.sqrt(len(gains))
    is_drifting = (np.abs(means) > np.maximum(4 * errors, 1e-5 * marks)) & (len(gains) >= _MIN_TAIL_PATHS)
    return [
        f"Holding instrument {index} earns {means[index]:+.4g} ± {errors[index]:.2g} beyond cash on average, "
        "so these paths let a policy speculate as well as hedge. Remove the drift, or check the growth of cash."
        for index in np.flatnonzero(is_drifting)
    ]


def _estimate_mean(values: Floats) -> tuple[float, Floats]:
    return float(values.mean()), values


def _estimate_var(losses: Floats, level: float) -> tuple[float, Floats]:
    """Return the lower `level` quantile of `losses` and its influence, with the density from nearby quantiles."""
    count = len(losses)
    rank, bandwidth = max(math.ceil(level * count - 1e-9) - 1, 0), math.ceil(2 * math.sqrt(count * level * (1 - level)))
    ranks = [max(rank - bandwidth, 0), rank, min(rank + bandwidth, count - 1)]
    low, value, high = np.partition(losses, ranks)[ranks]
    return float(value), (losses > value) * ((high - low) * count / max(ranks[2] - ranks[0], 1))
