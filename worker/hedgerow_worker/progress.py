"""Progress reporting and cooperative cancellation for long-running work."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from hedgerow_worker.errors import Reason, RequestError


@dataclass(frozen=True)
class Progress:
    """`done` of `total` units of `stage` are complete. `loss` is the latest training loss, if there is one."""

    stage: str
    done: int
    total: int
    loss: float | None = None


@dataclass(frozen=True)
class Monitor:
    """The progress callback and the cancellation event of one call or job."""

    report: Callable[[Progress], None] = lambda _: None
    cancelled: threading.Event = field(default_factory=threading.Event)

    def raise_if_cancelled(self) -> None:
        """Raise `RequestError` if the work is cancelled. For work that has no partial result to keep."""
        if self.cancelled.is_set():
            raise RequestError("", "the call was cancelled", Reason.CANCELLED)
