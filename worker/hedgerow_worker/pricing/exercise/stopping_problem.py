"""The optimal stopping problem of one unit of an exercisable position, under the pricing measure."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hedgerow_worker.contracts.base import Position
from hedgerow_worker.learning.config import Config
from hedgerow_worker.market.market import Market
from hedgerow_worker.market.simulation import Stepper
from hedgerow_worker.pricing.portfolio import Portfolio

_MAX_RANKS = 5


class StoppingProblem:
    """The dates, discount factors and regression features of an exercisable position.

    `dates` is date 0 followed by the exercise dates. A block is an index into `dates`, and `last_block` is the
    expiry's.
    """

    def __init__(self, market: Market, position: Position) -> None:
        self.position, self.dates = position, (0, *position.list_exercise_dates(market))
        self.market = market.to_risk_neutral().select_underlyings(position.get_legs(market))
        self.last_block, self.leg_count = len(self.dates) - 1, len(self.market.underlyings)
        self.discounts = [math.exp(-market.rate * date * market.grid.interval) for date in self.dates]
        self.is_ranked = position.is_symmetric and self.leg_count > 1

    @cached_property
    def stepper(self) -> Stepper:
        """The simulator of the position's underlyings between exercise dates."""
        return Stepper(self.market)

    @cached_property
    def _is_symmetric(self) -> bool:
        """Whether the underlyings are exchangeable, so that the sorted spots are a sufficient state."""
        models = {model.model_copy(update={"name": None, "spot": 1.0}) for model in self.market.underlyings}
        pairs = self.market.build_correlations()[~torch.eye(self.leg_count, dtype=torch.bool)]
        return self.is_ranked and len(models) == 1 and len(pairs.unique()) == 1 and self.stepper.factor_count == 0

    def build_policy_fields(self, method: str) -> dict[str, Any]:
        """Return the fields of a holder's policy configuration that the problem and `method` determine."""
        width = self.compute_features(self.stepper.initial_states.spots, self.stepper.initial_states.factors).shape[1]
        shape: dict[str, Any] = {"method": method, "deciding_features": width - self.leg_count * self._is_symmetric}
        shape["controls"] = 0 if method == "longstaff_schwartz" else 3 if self.is_ranked else 1
        return {"time_steps": self.last_block, "feature_count": width, "hedge_count": self.leg_count, "holder": shape}

    def is_compatible(self, config: Config) -> bool:
        """Return whether the networks of `config` have the shapes that this problem requires."""
        assert config.policy.holder
        expected = self.build_policy_fields(config.policy.holder.method)
        return self.last_block > 0 and config.policy.model_dump(include=set(expected)) == expected

    def compute_features(self, spots: Tensor, factors: Tensor | None) -> Tensor:
        """Return the regression features [paths, features], in the order of `list_holder_features`."""
        level = self.position.compute_level(spots)
        parts = [level, self.position.compute_intrinsic(spots)]
        if self.is_ranked and self.leg_count > _MAX_RANKS:
            parts += [powers.sum(1, keepdim=True).log() for powers in self._compute_powers(spots)]
        if self.is_ranked:
            parts += _select_largest(spots, min(self.leg_count, _MAX_RANKS))[:0:-1]
        return torch.cat([*parts, *([] if factors is None else [factors]), *[spots] * (self.leg_count > 1)], 1)

    def compute_controls(self, spots: Tensor) -> list[Tensor]:
        """Return each control variate's value in each stock [paths, legs]. Any multiple has a mean gain of zero."""
        if self.is_ranked:
            return [spots * powers / powers.sum(1, keepdim=True) for powers in self._compute_powers(spots)]
        return [self.position.compute_terms(spots)]

    def _compute_powers(self, spots: Tensor) -> list[Tensor]:
        """Return the 2nd, 8th and 32nd powers of each spot's ratio to the highest spot."""
        powers = [(spots / self.position.compute_level(spots)).clamp_min(0.1)]  # Smaller ratios give subnormal powers.
        for _ in range(5):
            powers.append(powers[-1] * powers[-1])
        return powers[1::2]


def list_holder_features(portfolio: Portfolio) -> list[str]:
    """Return the column names of `StoppingProblem.compute_features` for `portfolio.book[0]`."""
    problem = StoppingProblem(portfolio.market, portfolio.book[0])
    state = [f"volatility {index}" for index in range(problem.stepper.factor_count)]
    state += [f"{name} spot" for name in problem.market.names if problem.leg_count > 1]
    rank_count = problem.build_policy_fields("regression")["feature_count"] - len(state) - 2
    return ["level", "intrinsic value", *(f"rank statistic {index}" for index in range(rank_count)), *state]


def _select_largest(spots: Tensor, count: int) -> list[Tensor]:
    """Return the `count` largest spots in descending order, by a branch-free insertion sort."""
    largest: list[Tensor] = []
    for spot in spots.split(1, 1):
        for rank, ranked in enumerate(largest):
            largest[rank], spot = torch.maximum(ranked, spot), torch.minimum(ranked, spot)
        largest = [*largest, spot][:count]
    return largest
