"""A policy's account by path and date, itemized so that a validator can reconcile it."""

from dataclasses import dataclass

import numpy as np

from hedgerow_worker.account.batch import Batch
from hedgerow_worker.learning.rollout import ParameterizedPolicy
from hedgerow_worker.numerics.estimation import Floats


@dataclass(frozen=True)
class AccountLedger:
    """`marks`, `holdings` and `trades` are [paths, dates + 1, instruments], and the others are [paths, dates + 1].

    `fees` and `settlement` are positive when paid. `holdings` and `wealth` are those after each date's trades.
    """

    marks: Floats
    holdings: Floats
    trades: Floats
    fees: Floats
    interest: Floats
    income: Floats
    settlement: Floats
    wealth: Floats


def build_ledger(policy: ParameterizedPolicy, batch: Batch) -> AccountLedger:
    """Run `policy` on `batch`, and return its account in float64."""
    outputs = policy.rollout.get_ledger_kernel(batch.arrays).forward(policy.build_operands(batch), 0, batch.paths)
    arrays = {name: array.cpu().double().numpy() for name, array in batch.arrays.items()}
    records = {name: array.cpu().double().numpy() for name, array in outputs.items()}

    def get_daily(name: str) -> Floats:
        return np.asarray(records[f"daily {name}"][:, :, 0])

    def prepend_zero(amounts: Floats) -> Floats:
        return np.pad(amounts, ((0, 0), (1, 0)))

    holdings = np.pad(records["daily holdings"], ((0, 0), (0, 1), (0, 0)))
    initial_holdings = arrays.get("initial_holdings", np.zeros_like(holdings[:, 0]))
    trades = np.diff(holdings, axis=1, prepend=initial_holdings[:, None])
    fees = np.diff(np.hstack([get_daily("fees"), records["fees"]]), prepend=0)
    interest, income = prepend_zero(get_daily("interest")), prepend_zero(get_daily("income"))
    settlement = np.hstack([get_daily("settlement"), records["settlement"]])
    # The kernel records wealth at the start of the next date, after that date's cash flows.
    initial_wealth = arrays.get("initial_wealth", np.full(batch.paths, policy.rollout.config.premium))
    wealth = np.hstack([initial_wealth[:, None], get_daily("wealth")]) - fees - settlement
    if "cash_flows" in arrays:
        settlement = settlement + prepend_zero(arrays["cash_flows"])
    return AccountLedger(arrays["marks"], holdings, trades, fees, interest, income, settlement, wealth)
