"""An instrument's limits, lot size and further costs, and the constants that the account reads them from."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hedgerow_worker.errors import RequestError
from hedgerow_worker.spec import NonNegative, Positive, Spec

COSTS = ("trading_costs", "liquidation_costs", "half_spreads", "quadratic_costs", "fixed_costs")
"""The account's constants that fees are proportional to."""

_UNLIMITED = 1e20


class TradingRules(Spec, frozen=True):
    """Limits and lot size in units of the instrument, and non-proportional costs. `bid_ask` is the full spread."""

    min_holding: float | None = None
    max_holding: float | None = None
    max_trade: NonNegative | None = None
    lot_size: Positive | None = None
    bid_ask: NonNegative | None = None
    quadratic_cost: NonNegative | None = None
    fixed_cost: NonNegative | None = None

    @property
    def has_extra_costs(self) -> bool:
        return bool(self.bid_ask or self.quadratic_cost or self.fixed_cost)

    @property
    def has_limits(self) -> bool:
        return any(value is not None for value in (self.min_holding, self.max_holding, self.max_trade, self.lot_size))

    def check_rules(self) -> None:
        """Raise `RequestError` if the limits and the lot size contradict each other."""
        span = np.inf if self.min_holding is None or self.max_holding is None else self.max_holding - self.min_holding
        if span < 0:
            raise RequestError("max_holding", f"must be at least min_holding, {self.min_holding:g}")
        if span < (self.lot_size or 0):
            raise RequestError("lot_size", "must be at most max_holding - min_holding")
        if self.lot_size and self.max_trade and self.max_trade < self.lot_size:
            raise RequestError("max_trade", f"is below lot_size, {self.lot_size:g}, so nothing could be traded")
        if self.lot_size and not 1e-9 <= self.lot_size <= 1e15:
            raise RequestError("lot_size", f"must be from 1e-9 to 1e15, not {self.lot_size:g}")


def build_constants(rules: Sequence[TradingRules], dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the constants [instruments] that at least one of `rules` needs, so a traced step has no unused terms.

    Any positive values are valid for them, which is required because kernels are verified on random constants.
    """

    def build_column(name: str, default: float = 0.0) -> Tensor:
        values = [default if (value := getattr(rule, name)) is None else value for rule in rules]
        return torch.tensor(values, dtype=torch.float64).clamp(-_UNLIMITED, _UNLIMITED)

    table: dict[str, Tensor] = {}
    if any(rule.has_extra_costs for rule in rules):
        table |= {"half_spreads": build_column("bid_ask") / 2, "quadratic_costs": build_column("quadratic_cost")}
        table["fixed_costs"] = build_column("fixed_cost")
    if any(rule.has_limits for rule in rules):
        table["max_short"] = _round_down(-build_column("min_holding", -_UNLIMITED), dtype)
        table["max_long"] = _round_down(build_column("max_holding", _UNLIMITED), dtype)
        table["max_trades"] = build_column("max_trade", _UNLIMITED)
        table["has_lots"] = (build_column("lot_size") > 0).double()
    if any(rule.lot_size for rule in rules):
        table["lots"] = build_column("lot_size", 1.0)
    return table


def _round_down(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round down to `dtype`, so that a limit of 0.3 does not become float32's 0.30000001."""
    converted = values.to(dtype)
    return torch.where(converted > values, converted.nextafter(converted.new_tensor(-np.inf)), converted).double()
