"""The optimized-certainty-equivalent loss, which gives each member of a family its own risk in a mixed batch.

Each risk is the minimum, over a level c, of the mean of a score of loss and c (Ben-Tal and Teboulle, 2007). With c
learned for each member, the mean score of a mixed batch is the mean of the members' risks. An error in c changes a
member's weight, but for entropic risk not its optimal hedge. For the squared loss, c is the premium.
"""

import math

import torch
from torch import Tensor

from hedgerow_worker.account.batch import Batch
from hedgerow_worker.account.risk import Entropic, Objective
from hedgerow_worker.errors import RequestError
from hedgerow_worker.kernels.recurrence import Tensors
from hedgerow_worker.learning.config import Config

# Above this exponent the exponential is extrapolated linearly, so that one path cannot overflow a gradient.
MAX_EXPONENT = 10.0


def compute_score(config: Config, loss: Tensor, state: Tensors) -> Tensor:
    """Return the score [paths, 1] of `loss` against the `level` in `state`."""
    objective, level, aversion = config.objective, state["level"], state["aversion"]
    gain = state["trading_gain"] if config.control_variate else 0
    if objective.kind == "cvar":
        return level + (loss - level).relu() / (1 - objective.alpha) + gain
    if objective.kind != "entropic":
        # A level that was free to follow the loss would absorb the mean fee, so it follows the liability alone.
        liability = loss - state["fees"] + (0 if config.control_variate else state["trading_gain"])
        fit_error = (liability.detach() - level) ** 2
        return (loss - level.detach()) ** 2 + (fit_error - fit_error.detach())
    exponent = aversion * (loss - level)
    linear_tail = (exponent - MAX_EXPONENT).relu() * math.exp(MAX_EXPONENT)
    return level + (exponent.clamp_max(MAX_EXPONENT).expm1() + linear_tail) / aversion + gain


def get_member_objective(config: Config, batch: Batch) -> Objective:
    """Return the objective of the family member that `batch` belongs to. Raise `RequestError` if it mixes members."""
    if (family := config.family) is None:
        return config.objective
    initial_features = batch.arrays["features"][:, 0]
    terms = initial_features[:, list(family.term_features)]
    if not torch.equal(terms, terms[:1].expand_as(terms)):
        raise RequestError("compare", "needs paths of one member of the family, as risks of members cannot be pooled")
    if (index := family.log_risk_aversion_feature) is None:
        return config.objective
    return Entropic(risk_aversion=float(f"{math.exp(initial_features[0, index]):.5g}"))  # Removes float32 rounding.
