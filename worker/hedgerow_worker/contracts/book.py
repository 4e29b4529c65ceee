"""The union of all position types, collected from the modules of `contracts.payoffs`."""

import importlib
import inspect
import pkgutil
from typing import TYPE_CHECKING, Annotated, Union

from pydantic import Field

from hedgerow_worker.contracts import payoffs
from hedgerow_worker.contracts.base import Position


def find_position_types() -> tuple[type[Position], ...]:
    """Return each `Position` subclass in `contracts.payoffs` that has a default `kind`."""
    names = [module.name for module in pkgutil.iter_modules(payoffs.__path__, f"{payoffs.__name__}.")]
    classes = [cls for name in names for _, cls in inspect.getmembers(importlib.import_module(name), inspect.isclass)]
    positions = [cls for cls in dict.fromkeys(classes) if issubclass(cls, Position)]
    return tuple(cls for cls in positions if not cls.model_fields["kind"].is_required())


if TYPE_CHECKING:
    AnyPosition = Position
else:
    AnyPosition = Annotated[Union[*find_position_types()], Field(discriminator="kind")]
