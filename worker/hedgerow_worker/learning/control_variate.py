"""A control variate for entropic risk, where the marks are martingales.

The risk's gradient weighs each path by exp(aversion * (loss - risk)). At a low aversion the weights are all near one,
and the gradient is mostly that of the mean trading gain, which is pure noise. Adding the gain's gradient cancels it.
Each path's is first divided by exp(aversion * (loss - level)), so that the weights leave the same fraction of it on
every path and its mean stays zero. With the liability's mean as the level, that fraction is at most one, and it falls
as the aversion rises and the noise ceases to matter. No value changes.
"""

import torch
from torch import Tensor

from hedgerow_worker.kernels.recurrence import Tensors

LEVEL = "mean_liability"
"""A training batch that has this array [paths] enables the control variate."""

# Float32 needs a cap on the exponent. A capped path would bias the gradient, so a batch must stay far from it.
MAX_EXPONENT, _EXPONENT_CAP = 15.0, 45.0


def apply_control_variate(aversion: float, loss: Tensor, inputs: Tensors, state: Tensors) -> Tensor:
    """Return `loss` [paths, 1] unchanged in value, with the control variate added to its gradient."""
    gain, exponent = state["trading_gain"], aversion * (inputs[LEVEL] - loss.detach())
    return loss + (gain - gain.detach()) * torch.exp(exponent.clamp_max(_EXPONENT_CAP))
