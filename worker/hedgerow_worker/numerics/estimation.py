"""Running statistics of simulated samples, and a test of whether paths represent a spot's distribution."""

import math

import numpy as np
import scipy
from numpy.typing import NDArray

from hedgerow_worker.errors import RequestError

Floats = NDArray[np.float64]

# For a spot over its forward. With 262,144 lognormal paths, these are reached when the log spot's deviation is near 2.
_MAX_DEVIATION, _MAX_STANDARD_ERROR = 3.0, 0.02
_MAX_BIAS, _FALSE_ALARM_PROBABILITY = 0.005, 1e-7


class RunningMean:
    """The elementwise mean of samples and its standard error, in constant memory (Chan, Golub and LeVeque, 1983)."""

    def __init__(self, *shape: int) -> None:
        self.count, self.mean, self._squared_deviations = 0, np.zeros(shape), np.zeros(shape)

    def add_samples(self, samples: Floats) -> None:
        """Include `samples`, whose first axis indexes them."""
        with np.errstate(over="ignore", invalid="ignore"):  # Callers refuse results that are not finite.
            mean, share = samples.mean(0), len(samples) / (self.count + len(samples))
            self._squared_deviations += ((samples - mean) ** 2).sum(0) + (mean - self.mean) ** 2 * (self.count * share)
            self.mean += (mean - self.mean) * share
        self.count += len(samples)

    @property
    def standard_error(self) -> Floats:
        return np.sqrt(self._squared_deviations / (self.count * (self.count - 1)))


def find_undersampled(spot_ratios: RunningMean) -> NDArray[np.bool_]:
    """Flag each spot over its forward, whose true mean is 1, where rare paths carry too much of that mean.

    There the sample's own standard error understates the error of any payoff that grows with the spot.
    """
    error = spot_ratios.standard_error
    max_score = -scipy.special.stdtrit(spot_ratios.count - 1, _FALSE_ALARM_PROBABILITY)
    is_unbiased = abs(spot_ratios.mean - 1) <= max_score * error + _MAX_BIAS
    is_precise = error <= max(_MAX_STANDARD_ERROR, _MAX_DEVIATION / math.sqrt(spot_ratios.count))
    return np.asarray(~(is_unbiased & is_precise))


def build_undersampling_error(underlying_name: str, path_count: int) -> RequestError:
    """Return the error for an underlying that `find_undersampled` flags in a sample of `path_count` paths."""
    cause = f"the variance of {underlying_name!r} up to the expiry is too high for {path_count:,} paths"
    return RequestError("", f"cannot be priced by simulation, as {cause}; check its volatility, or use more paths")
