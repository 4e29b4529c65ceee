"""The self-financing account: the only definition of what a hedge may trade, earns and pays.

With marks S, holdings h, a trade q = |h - h_before|, cash growth R, income growth G and cash income D, one date is

    fee = sum (rate S q + half spread q + quadratic S q^2 + fixed if q > 0)
    V'  = (V - fee) R + sum h (S' G + D - S R) - cash flow owed

and cash below zero pays the borrowing rate's excess too. Closing is a trade to zero at the liquidation rates, together
with paying `payoffs`. It happens at each path's `close_step`, or else at the last date; cash then grows until the last
date. Loss is minus the final wealth. The derivative of a fee is zero where nothing is traded.

Lots and fixed fees have no derivative. Their values here are exact, and their derivatives are those of smooth
surrogates: the identity for rounding, and a sigmoid of `trade_logit` for the decision to trade. With smooth values, a
policy would learn to execute a small fraction of a very large trade for that fraction of the fee.

An input that a batch lacks is simply absent, so a traced step contains only what its batch needs. A state that has
the names in LEDGER keeps those running totals too, and one that has those in ENTRIES gets each date's amounts.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

Tensors = Mapping[str, Tensor]

LEDGER = ("fees", "turnover", "trading_gain")
ENTRIES = ("interest", "income", "settlement")

# In lots. A limit that is an integer number of lots must stay one, although 0.1 is not exact in binary.
_LOT_TOLERANCE = 1e-4


def initialize_account(constants: Tensors, inputs: Tensors) -> dict[str, Tensor]:
    """Return the initial `wealth`, which defaults to the premium, and any initial `holdings`."""
    state = {"wealth": inputs.get("initial_wealth", constants["premium"])}
    return state | ({"holdings": inputs["initial_holdings"]} if "initial_holdings" in inputs else {})


def get_open_mask(constants: Tensors, inputs: Tensors) -> Tensor | None:
    """Return a mask [paths, 1] of the paths that have not closed, or None if the batch has no `close_step`."""
    return constants["date"] < inputs["close_step"] if "close_step" in inputs else None


def mask_closed(constants: Tensors, inputs: Tensors, values: Tensor) -> Tensor:
    """Return `values` with zeros on the paths that have closed."""
    return values if (open_mask := get_open_mask(constants, inputs)) is None else torch.where(open_mask, values, 0)


def constrain_holdings(constants: Tensors, inputs: Tensors, previous: Tensor, target: Tensor) -> Tensor:
    """Apply position limits, lot sizes and tradability to `target` [paths, instruments], from holdings `previous`."""
    if "max_short" in constants:
        target = _apply_limits(constants, previous, target)
    for tradable in (constants.get("tradable"), inputs.get("tradable")):
        if tradable is not None:
            target = torch.where(tradable > 0, target, previous)
    return target


def advance_account(
    constants: Tensors, inputs: Tensors, state: Tensors, target: Tensor, trade_logit: Tensor | None = None
) -> dict[str, Tensor]:
    """Rebalance to `target` [paths, instruments], deduct fees, accrue one period and return the next state.

    If `trade_logit` is given, only entries with `trade_logit > 0` trade; the backward pass uses the gradient of
    `sigmoid(trade_logit)` (straight-through estimator).
    """
    previous, marks, rates = state["holdings"], inputs["marks"], constants["trading_costs"]
    if (open_mask := get_open_mask(constants, inputs)) is not None:
        rates = torch.where(open_mask, rates, constants["liquidation_costs"])
    holdings = mask_closed(constants, inputs, constrain_holdings(constants, inputs, previous, target))
    fees = _compute_fees(constants, marks, rates, holdings - previous)
    if trade_logit is not None:
        trade_mask = _apply_straight_through((trade_logit > 0).to(trade_logit.dtype), trade_logit.sigmoid())
        untraded = mask_closed(constants, inputs, constrain_holdings(constants, inputs, previous, previous))
        fees = trade_mask * fees + (1 - trade_mask) * _compute_fees(constants, marks, rates, untraded - previous)
        holdings = trade_mask * holdings + (1 - trade_mask) * untraded
    after = _apply_trade(marks, state, holdings, fees)
    settlement = _compute_settlement(constants, inputs) if open_mask is not None else 0
    if open_mask is not None:
        after["wealth"] = after["wealth"] - settlement

    growth, period_gain = constants["cash_growth"], compute_gain(constants, inputs, holdings)
    needs_cash = "borrowing" in constants or "interest" in state
    cash = after["wealth"] - (holdings * marks).sum(1, keepdim=True) if needs_cash else None
    after["wealth"] = after["wealth"] * growth + period_gain - inputs.get("cash_flows", 0)
    surcharge = constants["borrowing"] * (-cash).relu() if cash is not None and "borrowing" in constants else None
    if surcharge is not None:
        after["wealth"] = after["wealth"] - surcharge
    if "trading_gain" in state:
        after["trading_gain"] = state["trading_gain"] * growth + period_gain
    if cash is not None and "interest" in state:
        per_unit = inputs["next_marks"] * (constants["income_growth"] - 1) + inputs.get("cash_income", 0)
        after["interest"] = cash * (growth - 1) - (0 if surcharge is None else surcharge)
        after["income"] = (holdings * mask_closed(constants, inputs, per_unit)).sum(1, keepdim=True)
        after["settlement"] = settlement + torch.zeros_like(cash)
    return after


def compute_excess_gains(constants: Tensors, inputs: Tensors) -> Tensor:
    """Return the gain over cash [paths, instruments] of one unit of each instrument, held to the next date."""
    moves = inputs["next_marks"] * constants["income_growth"] - inputs["marks"] * constants["cash_growth"]
    return mask_closed(constants, inputs, moves + inputs.get("cash_income", 0))


def compute_gain(constants: Tensors, inputs: Tensors, holdings: Tensor) -> Tensor:
    """Return the gain over cash [paths, 1] of `holdings`, held to the next date."""
    return (holdings * compute_excess_gains(constants, inputs)).sum(1, keepdim=True)


def liquidate_account(constants: Tensors, inputs: Tensors, state: Tensors) -> dict[str, Tensor]:
    """Close the open positions at the last date, and add `loss` [paths, 1], minus the final wealth, to the state."""
    zeros, marks = torch.zeros_like(state["holdings"]), inputs["marks"]
    fees = _compute_fees(constants, marks, constants["liquidation_costs"], state["holdings"])
    after, settlement = _apply_trade(marks, state, zeros, fees), _compute_settlement(constants, inputs)
    after["loss"] = settlement - after["wealth"]
    return after | ({"settlement": settlement} if "settlement" in state else {})


def is_breached(constants: Tensors, inputs: Tensors, wealth: Tensor, liability: Tensor, limit: Tensor) -> Tensor:
    """Return whether `liability - wealth` exceeds `limit`, after date 0 and up to each path's `close_step`."""
    is_breached = (liability - wealth > limit) & (constants["date"] > 0)
    return is_breached & (constants["date"] <= inputs["close_step"]) if "close_step" in inputs else is_breached


def _compute_settlement(constants: Tensors, inputs: Tensors) -> Tensor:
    if "close_step" not in inputs:
        return inputs["payoffs"]
    return torch.where(constants["date"] == inputs["close_step"], inputs["payoffs"], 0)


def _compute_fees(constants: Tensors, marks: Tensor, rates: Tensor, trades: Tensor) -> Tensor:
    units = trades.abs()
    fees = rates * (marks * units)
    if "fixed_costs" not in constants:
        return fees
    per_unit = constants["half_spreads"] + constants["quadratic_costs"] * marks * units
    # An option that has settled is marked at zero, and closing it has no fee.
    return fees + torch.where((units > 0) & (marks > 0), per_unit * units + constants["fixed_costs"], 0)


def _apply_trade(marks: Tensor, state: Tensors, holdings: Tensor, fees: Tensor) -> dict[str, Tensor]:
    fee = fees.sum(1, keepdim=True)
    after = {**state, "holdings": holdings, "wealth": state["wealth"] - fee}
    if "fees" in state:
        traded = (marks * (holdings - state["holdings"]).abs()).sum(1, keepdim=True)
        after |= {"fees": state["fees"] + fee, "turnover": state["turnover"] + traded}
    return after


def _apply_limits(constants: Tensors, previous: Tensor, target: Tensor) -> Tensor:
    """Clip and round `target`. A holding outside its limits moves towards them by at most `max_trades` per date."""
    lower, upper, max_trade = -constants["max_short"], constants["max_long"], constants["max_trades"]
    has_lots = constants["has_lots"] > 0.5
    rounding = 2 * torch.finfo(previous.dtype).eps * (previous.detach().abs() + max_trade)
    max_step = torch.where(has_lots, max_trade, (max_trade - rounding).clamp_min(0))
    low, high = (_clip(edge, previous - max_step, previous + max_step) for edge in (lower, upper))
    clipped = _clip(target, low, high)
    if "lots" not in constants:
        return clipped
    lot, max_lots = constants["lots"], (max_trade / constants["lots"] + _LOT_TOLERANCE).floor()
    lot_range = ((low - previous) / lot - _LOT_TOLERANCE).ceil(), ((high - previous) / lot + _LOT_TOLERANCE).floor()
    lot_count = _clip(_clip(((clipped - previous) / lot).round(), *lot_range), -max_lots, max_lots)
    limits = torch.minimum(lower, previous), torch.maximum(upper, previous)
    return torch.where(has_lots, _apply_straight_through(_clip(previous + lot_count * lot, *limits), clipped), clipped)


def _clip(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Clip `values`. Unlike `clamp` with tensor bounds, a value equal to a bound keeps its full derivative."""
    return torch.where(values < low, low, torch.where(values > high, high, values))


def _apply_straight_through(values: Tensor, surrogate: Tensor) -> Tensor:
    return values.detach() + (surrogate - surrogate.detach())
