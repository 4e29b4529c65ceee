"""Values and Greeks of European options from the formula of their dynamics: Black-Scholes or Fourier inversion.

Puts and straddles follow from calls by put-call parity, and Greeks by automatic differentiation.
"""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hedgerow_worker.contracts.base import FixingPaths, Position
from hedgerow_worker.errors import RequestError, prefix_error_field
from hedgerow_worker.market.dynamics.base import to_tensor
from hedgerow_worker.market.market import Market
from hedgerow_worker.pricing.dispatch import FORMULAS, FormulaPosition, select_pricer

Numbers = dict[str, NDArray[np.float64]]
"""`value`; with Greeks also `rho`, `theta` unless simulated, and for each underlying `delta`, `gamma` and `vega`."""
LEG_GREEKS = "delta", "gamma", "vega"

_MAX_BATCH_SIZE = 256  # The Fourier sums take memory in proportion to options times distinct expiries.
# A put is a call less the forward, so above this ratio of forward to strike, rounding error dominates it.
_MAX_PUT_MONEYNESS = 1e9


def compute_gradients(value: Tensor, variables: Sequence[Tensor], create_graph: bool = False) -> list[Tensor]:
    """Return the gradient of the scalar `value` in each of `variables`, which is zero for an unused one."""
    if not value.requires_grad:
        return [torch.zeros_like(variable) for variable in variables]
    grads = torch.autograd.grad(value, variables, create_graph=create_graph, retain_graph=True, materialize_grads=True)
    return list(grads)


def price_analytically(market: Market, book: Mapping[int, Position], greeks: bool) -> Iterator[tuple[int, Numbers]]:
    """Yield the index in `book` and one unit's numbers for each position that expires today or has a formula.

    Options on one underlying share their Fourier integrals, so they are priced in batches.
    """
    groups = collections.defaultdict(list)
    for index, position in sorted(book.items(), key=lambda item: item[1].get_expiry(market)):
        if position.get_expiry(market) == 0:
            yield index, _price_at_expiry(market, position)
        elif select_pricer(market, position) in FORMULAS:
            option = cast(FormulaPosition, position)
            groups[option.get_legs(market)[0], option.formula_payoff].append((index, option))
    for group in groups.values():
        for batch in map(dict, itertools.batched(group, _MAX_BATCH_SIZE, strict=False)):
            try:
                yield from zip(batch, _price_option_batch(market, list(batch.values()), greeks), strict=True)
            except RequestError:  # Reprice each option alone, so that the error names its index.
                for index, option in batch.items():
                    with prefix_error_field(f"book[{index}]"):
                        _price_option_batch(market, [option], False)
                raise


def _price_at_expiry(market: Market, position: Position) -> Numbers:
    spots = to_tensor([model.spot for model in market.underlyings]).requires_grad_()
    fixings = FixingPaths([spots[leg].view(1, 1) for leg in position.get_legs(market)], market.grid.interval)
    value = position.compute_payoff(fixings)[0]
    numbers = {"value": value.detach().numpy(), "delta": compute_gradients(value, [spots])[0].numpy()}
    return numbers | {n: np.zeros(len(spots) if n in LEG_GREEKS else ()) for n in ("gamma", "vega", "rho", "theta")}


def _price_option_batch(market: Market, options: Sequence[FormulaPosition], greeks: bool) -> list[Numbers]:
    """Return one unit's numbers for each of `options`, which share an underlying and a `formula_payoff`."""
    [leg], payoff = options[0].get_legs(market), options[0].formula_payoff
    model, count = market.underlyings[leg], len(options)
    spots, rates = (to_tensor([value] * count).requires_grad_(greeks) for value in (model.spot, market.rate))
    volatility, elapsed = (to_tensor(value).requires_grad_(greeks) for value in (model.initial_volatility, 0))
    years = to_tensor([option.get_expiry(market) for option in options]) * market.grid.interval - elapsed
    forwards = spots * ((rates - model.dividend_yield) * years).exp()
    strikes = to_tensor([option.strike for option in options])
    is_put = torch.tensor([option.right == "put" and payoff == "call" for option in options])
    if (is_put & (forwards > _MAX_PUT_MONEYNESS * strikes)).any():
        raise RequestError("strike", f"of a put must be at least {1 / _MAX_PUT_MONEYNESS:g} times the forward")
    calls = model.with_volatility(volatility).price_european(payoff, forwards, strikes, years)
    expected = torch.zeros_like(calls)
    for right, representative in {option.right: option for option in options}.items():
        by_parity = representative.apply_parity(calls, forwards - strikes)
        expected = torch.where(torch.tensor([option.right == right for option in options]), by_parity, expected)
    values = expected * (-rates * years).exp()
    results = {"value": values.clamp_min(0)}  # Quadrature error can make a worthless option slightly negative.
    if greeks:
        # `volatility` and `elapsed` are shared, so an option's Greek is the total's differentiated in its weight.
        weights, variables = torch.ones_like(values).requires_grad_(), [spots, rates, volatility, elapsed]
        delta, rho, total_vega, total_theta = compute_gradients(weights @ values, variables, create_graph=True)
        [gamma] = compute_gradients(delta.sum(), [spots])
        vega, theta = (compute_gradients(total, [weights])[0] for total in (total_vega, total_theta))
        leg_mask = to_tensor(np.arange(len(market.underlyings)) == leg)
        results |= {name: row[:, None] * leg_mask for name, row in zip(LEG_GREEKS, (delta, gamma, vega), strict=True)}
        results |= {"rho": rho, "theta": theta}
    arrays = {name: result.detach().numpy() for name, result in results.items()}
    return [{name: array[index] for name, array in arrays.items()} for index in range(count)]
