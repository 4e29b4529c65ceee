"""Estimates with standard errors and paired intervals, for comparisons, backtests and price bounds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special
from torch import Tensor

from hedgerow_worker.numerics.estimation import Floats

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Figure:
    """An estimated statistic. `difference` is a reference's value minus `value`, with the interval [`low`, `high`].

    The intervals of `comparison_count` figures against one reference hold jointly at `CONFIDENCE` (Bonferroni).
    """

    value: float
    standard_error: float | None
    difference: float | None = None
    low: float | None = None
    high: float | None = None

    @classmethod
    def from_samples(cls, samples: Tensor) -> Self:
        """Return the mean of independent `samples` [count]."""
        return cls(float(samples.mean()), float(samples.std()) / math.sqrt(len(samples)))

    @classmethod
    def from_bootstrap(cls, values: Floats, reference: Floats | None = None, comparison_count: int = 1) -> Self:
        """Return the statistic `values[0]`, whose bootstrap replicates are `values[1:]`, with a percentile interval.

        `reference` has the same layout, and comes from the same resamples.
        """
        if reference is None:
            return cls(values[0], values[1:].std())
        differences, tail = reference - values, _compute_tail_probability(comparison_count)
        return cls(values[0], values[1:].std(), differences[0], *np.quantile(differences[1:], [tail, 1 - tail]))


@dataclass(frozen=True)
class Linearization:
    """A statistic for each training seed, and each path's first-order `influence` on their mean."""

    by_seed: Floats
    influence: Floats

    @classmethod
    def from_seeds(cls, seeds: Sequence[tuple[float, Floats]]) -> Self:
        """Combine one (value, influence [paths]) pair for each seed."""
        values, (influence, *others) = zip(*seeds, strict=True)
        return cls(np.array(values), sum(others, influence) / len(seeds) if others else influence)

    def __sub__(self, other: Linearization) -> Linearization:
        return Linearization(self.by_seed - other.by_seed, self.influence - other.influence)

    def _compute_error(self) -> tuple[float, float] | None:
        """Return the standard error over paths and seeds, and its Welch-Satterthwaite degrees of freedom."""
        if len(self.influence) < 2:
            return None
        samples = [sample for sample in (self.influence, self.by_seed) if len(sample) > 1]
        variances = np.array([sample.var(ddof=1) / len(sample) for sample in samples])
        if variances.sum() == 0:
            return 0.0, math.inf
        weights = variances / variances.sum()
        return math.sqrt(variances.sum()), 1 / sum(weights**2 / [len(sample) - 1 for sample in samples])

    def to_figure(self, reference: Linearization | None = None, comparison_count: int = 1) -> Figure:
        """Return the mean over seeds, with a Student's t interval for its paired difference from `reference`."""
        value, error = float(self.by_seed.mean()), self._compute_error()
        if reference is None:
            return Figure(value, error and error[0])
        paired = reference - self
        difference = float(paired.by_seed.mean())
        if error is None or (paired_error := paired._compute_error()) is None:
            return Figure(value, None, difference)
        quantile = float(special.stdtrit(paired_error[1], 1 - _compute_tail_probability(comparison_count)))
        half_width = paired_error[0] * quantile
        return Figure(value, error[0], difference, difference - half_width, difference + half_width)


def _compute_tail_probability(comparison_count: int) -> float:
    return (1 - CONFIDENCE) / (2 * comparison_count)
