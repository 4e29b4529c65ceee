"""`RequestError`, the only exception that is returned to callers, and functions that build it."""

import contextlib
import enum
from collections.abc import Iterable, Iterator

from hedgerow_protos.errors import suggest_name


class Reason(enum.Enum):
    """The reason code of a `RequestError`, which determines its gRPC status."""

    INVALID = enum.auto()
    UNKNOWN_MODEL = enum.auto()
    NOT_FOUND = enum.auto()
    ALREADY_EXISTS = enum.auto()
    STALE_VERSION = enum.auto()
    WRONG_SPLIT = enum.auto()
    NOT_FINITE = enum.auto()
    LIMIT = enum.auto()
    NO_DEVICE = enum.auto()
    CANCELLED = enum.auto()
    ENGINE_FAILED = enum.auto()
    BUSY = enum.auto()
    INTERNAL = enum.auto()
    STORAGE = enum.auto()
    UNAUTHENTICATED = enum.auto()
    FORBIDDEN = enum.auto()


class RequestError(Exception):
    """A rejected request that changed no state. `field` is the dotted path of the offending field, or empty."""

    def __init__(
        self, field: str, cause: str, reason: Reason = Reason.INVALID, current_version: int | None = None
    ) -> None:
        super().__init__()
        self.field, self.cause, self.reason, self.current_version = field, cause, reason, current_version

    def __str__(self) -> str:
        return f"{self.field}: {self.cause}" if self.field else self.cause

    def to_dict(self) -> dict[str, object]:
        """Return the fields of the `Failure` message."""
        reason = self.reason.name.lower()
        return {"reason": reason, "field": self.field, "cause": self.cause, "current_version": self.current_version}


def to_request_error(error: Exception) -> RequestError:
    """Convert any exception to a new `RequestError` with no traceback, which would keep arrays alive."""
    if isinstance(error, RequestError):
        return RequestError(error.field, error.cause, error.reason, error.current_version)
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":  # PyTorch's, on a GPU.
        return RequestError("", "the worker has too little memory for this", Reason.LIMIT)
    return RequestError("", f"{type(error).__name__}: {error}", Reason.INTERNAL)


@contextlib.contextmanager
def prefix_error_field(parent: str) -> Iterator[None]:
    """Prepend `parent` to the field path of any `RequestError` raised in the block."""
    try:
        yield
    except RequestError as error:
        error.field = ".".join(filter(None, [parent, error.field]))
        raise


def format_unknown_name(name: str, known: Iterable[str]) -> str:
    """Return the error message for a `name` that is not in `known`, with the closest match or the valid names."""
    return f"{name!r} is unknown; {suggest_name(name, known)}"
