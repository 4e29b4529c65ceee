"""Cash-or-nothing options."""

from typing import ClassVar, Literal

from torch import Tensor

from hedgerow_worker.contracts.base import BlackScholesInputs, FixingPaths, SingleAssetPosition
from hedgerow_worker.contracts.price_bounds import BoundInputs, PriceBounds
from hedgerow_worker.numerics import black
from hedgerow_worker.numerics.fourier import Payoff
from hedgerow_worker.spec import Positive


class Digital(SingleAssetPosition, frozen=True):
    """Pays 1 if it expires in the money, and 0.5 if the final spot equals the strike."""

    kind: Literal["digital"] = "digital"
    right: Literal["call", "put"]
    strike: Positive
    is_path_dependent, has_cash_notional = False, True
    formula_payoff: ClassVar[Payoff] = "digital"
    is_european: ClassVar[bool] = True

    @property
    def parity_weights(self) -> tuple[float, int]:
        """The numbers of digital calls that replicate it up to cash, and of forwards sold."""
        return 1 if self.right == "call" else -1, 0

    def apply_parity(self, call: Tensor, forward_less_strike: Tensor | None = None) -> Tensor:
        """Return its undiscounted value, given that of the digital call."""
        return call if self.right == "call" else 1 - call

    def compute_payoff(self, fixings: FixingPaths) -> Tensor:
        return self.apply_parity(fixings.compute_indicator(fixings.spot[-1], self.strike, tie_value=0.5))

    def compute_value(self, inputs: BlackScholesInputs) -> Tensor:
        variance = inputs.compute_variance(self.strike)
        return self.apply_parity(black.price_digital(inputs.forwards[0], self.strike, variance))

    def bound_price(self, inputs: BoundInputs) -> PriceBounds:
        return PriceBounds(0, inputs.discount, 0, inputs.discount)
