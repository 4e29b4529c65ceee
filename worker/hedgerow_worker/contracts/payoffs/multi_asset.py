"""Options on a weighted sum or the maximum of several spots."""

import math
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from hedgerow_worker.contracts.base import BlackScholesInputs, FixingPaths, Position, Vanilla
from hedgerow_worker.contracts.price_bounds import BoundInputs
from hedgerow_worker.errors import RequestError
from hedgerow_worker.market.market import Market
from hedgerow_worker.numerics import black
from hedgerow_worker.spec import Positive, require_length


class _MultiAssetPosition(Position, frozen=True):
    """A position on the named `underlyings`, by default all of the market's."""

    underlyings: tuple[str, ...] | None = None

    def get_legs(self, market: Market) -> list[int]:
        try:
            legs = [market.get_index(name) for name in self.underlyings or market.names]
        except RequestError as error:
            raise RequestError("underlyings", error.cause) from None
        if len(set(legs)) < len(legs):
            raise RequestError("underlyings", "must not contain duplicates")
        return legs


class _MultiAssetOption(Vanilla, _MultiAssetPosition, frozen=True):
    def compute_payoff(self, fixings: FixingPaths) -> Tensor:
        return self.compute_intrinsic(torch.stack([spot[-1] for spot in fixings.spots], 1))[:, 0]

    def _compute_levels(self, fixings: FixingPaths) -> Tensor:
        return self.compute_level(torch.stack(list(fixings.spots), 2))[:, :, 0]


class Basket(_MultiAssetOption, frozen=True):
    """An option on a weighted sum of spots, by default their mean. Negative `weights` make a spread option."""

    kind: Literal["basket"] = "basket"
    weights: tuple[float, ...] | None = None
    allows_negative_strike = True

    def check_terms(self, market: Market, earliest_expiry: int) -> None:
        super().check_terms(market, earliest_expiry)
        require_length("weights", self.weights, len(self.get_legs(market)), "one for each underlying")

    def compute_terms(self, spots: Tensor) -> Tensor:
        return spots * spots.new_tensor(self.weights) if self.weights else spots / spots.shape[-1]

    def compute_statistic(self, fixings: FixingPaths) -> tuple[str, Tensor]:
        return "basket" + "".join(f"_{weight}" for weight in self.weights or ()), self._compute_levels(fixings)

    def compute_value(self, inputs: BlackScholesInputs) -> Tensor:
        """Approximate the basket as normal, and apply Bachelier's formula."""
        terms, rates = self.compute_terms(torch.stack(inputs.forwards, 2)).permute(2, 0, 1), inputs.variance_rates(None)
        volatilities = torch.stack([term * rate.sqrt() for term, rate in zip(terms, rates, strict=True)])
        variance_rate = (volatilities * torch.tensordot(inputs.correlations, volatilities, 1)).sum(0)
        excess, deviation = terms.sum(0) - self.strike, black.safe_sqrt(variance_rate * inputs.years)
        return black.apply_parity(self.right, _price_normal_call(excess, deviation), excess)


class Maximum(_MultiAssetOption, frozen=True):
    """An option on the maximum of several spots."""

    kind: Literal["max"] = "max"
    strike: Positive
    is_symmetric = True

    def compute_level(self, spots: Tensor) -> Tensor:
        return spots.amax(-1, keepdim=True)

    def compute_statistic(self, fixings: FixingPaths) -> tuple[str, Tensor]:
        return "best", self._compute_levels(fixings)

    def compute_value(self, inputs: BlackScholesInputs) -> Tensor:
        """Approximate the maximum of the log spots as normal, adding one leg at a time (Clark, 1961)."""
        deviations = [(rate * inputs.years).sqrt() for rate in inputs.variance_rates(None)]
        means = [forward.log() - std**2 / 2 for forward, std in zip(inputs.forwards, deviations, strict=True)]

        def compute_covariances(leg: int) -> list[Tensor]:
            return [deviations[leg] * other * inputs.correlations[leg, index] for index, other in enumerate(deviations)]

        mean, variance, max_covariances = means[0], deviations[0] ** 2, compute_covariances(0)
        for leg in range(1, len(means)):
            covariances, difference = compute_covariances(leg), mean - means[leg]
            deviation = (variance + covariances[leg] - 2 * max_covariances[leg]).clamp_min(1e-12).sqrt()
            weight, excess = black.normal_cdf(difference / deviation), _price_normal_call(difference, deviation)
            variance = variance * weight + covariances[leg] * (1 - weight) + excess * (difference - excess)
            mean = means[leg] + excess
            max_covariances = [a * weight + b * (1 - weight) for a, b in zip(max_covariances, covariances, strict=True)]
        return black.price_vanilla(self.right, (mean + variance / 2).exp(), self.strike, variance.clamp_min(1e-12))

    def bound_payoffs(self, inputs: BoundInputs, forwards: Tensor) -> Tensor:
        if self.right == "call" or len(inputs.forwards) == 1:
            return super().bound_payoffs(inputs, forwards)
        # A put on the maximum is not convex.
        return (self.compute_level(forwards)[:, 0] - self.strike).relu() * (self.right == "straddle")

    def has_bounded_put(self, market: Market, is_undersampled: np.ndarray) -> bool:
        return False


def _price_normal_call(excess: Tensor, deviation: Tensor) -> Tensor:
    """Return E[max(X, 0)] for a normal X with mean `excess` and standard deviation `deviation`."""
    z_score = excess / deviation
    return excess * black.normal_cdf(z_score) + deviation * (-(z_score**2) / 2).exp() / math.sqrt(2 * math.pi)
