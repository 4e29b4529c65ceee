"""The client's exceptions. A rejected call has no side effects."""


class HedgerowError(Exception):
    """Base class of the client's errors. `reason` is a Reason of the gRPC schema in lower case, or "unavailable"."""

    def __init__(self, field: str, cause: str, reason: str = "invalid", current_version: int | None = None) -> None:
        super().__init__(field, cause, reason, current_version)
        self.field, self.cause, self.reason, self.current_version = field, cause, reason, current_version

    def __str__(self) -> str:
        return f"{self.field}: {self.cause}" if self.field else self.cause


class InvalidInputError(HedgerowError, ValueError):
    """The request is invalid, and a retry would fail in the same way."""


class NotFoundError(HedgerowError, LookupError):
    """There is no such model, dataset, batch, job or named version."""


class StaleVersionError(HedgerowError):
    """`expected_version` is no longer the model's version. Retry with `current_version`."""


class UnavailableError(HedgerowError, ConnectionError):
    """The worker is unreachable. A call in flight may or may not have been applied, and is safe to retry."""


def create_error(reason: str, field: str, cause: str, current_version: int | None = None) -> HedgerowError:
    """Return an instance of the `HedgerowError` subclass that corresponds to `reason`."""
    error_types: dict[str, type[HedgerowError]] = {
        **dict.fromkeys(("invalid", "already_exists", "wrong_split"), InvalidInputError),
        **dict.fromkeys(("unknown_model", "not_found"), NotFoundError),
        "stale_version": StaleVersionError,
        "unavailable": UnavailableError,
    }
    return error_types.get(reason, HedgerowError)(field, cause, reason, current_version)
