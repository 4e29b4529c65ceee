"""Hedgerow's Python client: `local()` starts a private worker, and `connect(address)` connects to a running one."""

import importlib
from typing import TYPE_CHECKING, Any

from hedgerow.errors import HedgerowError, InvalidInputError, NotFoundError, StaleVersionError, UnavailableError

if TYPE_CHECKING:
    from hedgerow.client import Client, connect, local
    from hedgerow.model import Decision, Job, Model
    from hedgerow.results import Comparison, Evaluation, Sample
    from hedgerow.studies import load_study
    from hedgerow.study_results import StudyResult

__all__ = [
    "Client",
    "Comparison",
    "Decision",
    "Evaluation",
    "HedgerowError",
    "InvalidInputError",
    "Job",
    "Model",
    "NotFoundError",
    "Sample",
    "StaleVersionError",
    "StudyResult",
    "UnavailableError",
    "connect",
    "load_study",
    "local",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts without loading gRPC and NumPy."""
    if name not in __all__:
        raise AttributeError(f"module 'hedgerow' has no attribute {name!r}")
    module_names = ("studies", "results", "model", "study_results", "client")
    modules = (importlib.import_module(f"hedgerow.{module}") for module in module_names)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
