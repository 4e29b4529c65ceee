"""Undiscounted Black (1976) formulas. `variance` is the total log variance; results stay finite when it is zero."""

import math
from typing import Literal

import torch
from torch import Tensor

Right = Literal["call", "put", "straddle"]

_MIN_VARIANCE = 1e-24
TINY = 1e-100


def normal_cdf(x: Tensor) -> Tensor:
    """Return the standard normal distribution function at `x`."""
    return torch.erfc(x * -(0.5**0.5)).mul_(0.5)


def safe_sqrt(variance: Tensor) -> Tensor:
    """Return the square root of `variance`, with a derivative of zero rather than infinity at zero."""
    return variance.clamp_min(TINY).sqrt()


def positive_part(x: Tensor) -> Tensor:
    """Return max(x, 0), with a derivative of 1/2 at zero: the delta that is reported at the strike on expiry."""
    return 0.5 * (x + x.abs())


def apply_parity(right: Right, call: Tensor, forward_less_strike: Tensor | float) -> Tensor:
    """Convert the value `call` to that of `right` by put-call parity."""
    if right == "call":
        return call
    return (call if right == "put" else 2 * call) - forward_less_strike


def compute_payoff(right: Right, level: Tensor, strike: Tensor | float) -> Tensor:
    """Return the vanilla payoff of a call, a put or a straddle on `level`."""
    return apply_parity(right, positive_part(level - strike), level - strike)


def price_gap(forward: Tensor, strike: Tensor | float, trigger: Tensor | float, variance: Tensor) -> Tensor:
    """Return E[(S - strike) if S > trigger else 0], for a lognormal S with mean `forward`."""
    deviation = safe_sqrt(variance)
    score = (forward / trigger).log() / deviation
    return forward * normal_cdf(score + deviation / 2) - strike * normal_cdf(score - deviation / 2)


def price_vanilla(right: Right, forward: Tensor, strike: Tensor | float, variance: Tensor) -> Tensor:
    """Return the price of a call, put or straddle. `strike` may be zero or negative, as in a seasoned Asian option."""
    trigger = strike.clamp_min(TINY) if isinstance(strike, Tensor) else max(strike, TINY)
    call = price_gap(forward, strike, trigger, variance.clamp_min(_MIN_VARIANCE))
    if not (has_variance := variance > _MIN_VARIANCE).all():
        call = torch.where(has_variance, call, positive_part(forward - strike))
    return apply_parity(right, call, forward - strike)


def price_with_greeks(
    right: Right, forward: Tensor, strike: Tensor | float, variance: Tensor, with_gamma: bool
) -> list[Tensor]:
    """Return the price, forward delta and optionally gamma, for a positive `strike` and `variance`.

    The derivatives are analytic because autograd is much slower.
    """
    deviation = variance.sqrt()
    score = (forward / strike).log_().div_(deviation).add_(deviation / 2)
    delta = normal_cdf(score)
    call = (forward * delta).sub_(normal_cdf(score - deviation).mul_(strike))
    results = [call if right == "call" else apply_parity(right, call, forward - strike), apply_parity(right, delta, 1)]
    if with_gamma:
        density = score.square_().mul_(-0.5).exp_().div_(forward).div_(deviation * math.sqrt(2 * math.pi))
        results.append(apply_parity(right, density, 0))
    return results


def price_digital(forward: Tensor, strike: Tensor | float, variance: Tensor) -> Tensor:
    """Return the probability of ending above `strike`, or 1/2 if `variance` is zero and `forward` equals `strike`."""
    deviation = variance.clamp_min(_MIN_VARIANCE).sqrt()
    probability = normal_cdf((forward / strike).log() / deviation - deviation / 2)
    return torch.where(variance > _MIN_VARIANCE, probability, 0.5 + 0.5 * (forward - strike).sign())
