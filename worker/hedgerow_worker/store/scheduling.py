"""A cooperative scheduler: up to `slots` jobs run at once, round-robin by owner.

An owner's jobs start in order. A job whose time slice has expired yields at its next progress report, so neither many
requests nor an endless job can starve another owner.
"""

import collections
import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from hedgerow_worker import parallel

DEFAULT_SLOTS = max(2, parallel.THREAD_COUNT // 4)
# A job that has yielded retains its memory, so the number of started jobs is bounded.
_SLICE_SECONDS, _MAX_STARTED_PER_SLOT = 1.0, 8


@dataclass(eq=False)
class Ticket:
    """A job's scheduling state. `may_run` is set while it has a slot, and after it is released."""

    owner: Hashable
    may_run: threading.Event = field(default_factory=threading.Event)
    slice_end: float = 0.0
    is_released: bool = False


class Scheduler:
    """Assigns `slots` to tickets in time slices of `slice_seconds`."""

    def __init__(self, slots: int = DEFAULT_SLOTS, slice_seconds: float = _SLICE_SECONDS) -> None:
        self.slots, self._slice_seconds, self._lock = slots, slice_seconds, threading.Lock()
        self._queues: dict[Hashable, collections.deque[Ticket]] = {}
        self._running: set[Ticket] = set()
        self._started: set[Ticket] = set()

    def enqueue(self, ticket: Ticket) -> None:
        """Append `ticket` to its owner's queue, unless it was already released."""
        with self._lock:
            if not ticket.is_released:
                self._queues.setdefault(ticket.owner, collections.deque()).append(ticket)
                self._dispatch()

    def yield_slot(self, ticket: Ticket) -> None:
        """If the time slice has expired, requeue `ticket` behind the other owners and block until it has a slot."""
        if time.monotonic() < ticket.slice_end:
            return
        with self._lock:
            if ticket in self._running:
                self._running.remove(ticket)
                ticket.may_run.clear()
                queue = self._queues[ticket.owner] = self._queues.pop(ticket.owner, collections.deque())
                queue.appendleft(ticket)
                self._dispatch()
        ticket.may_run.wait()

    def release(self, ticket: Ticket) -> None:
        """Remove the ticket of a job that has ended, or that is cancelled and needs no slot to finish."""
        with self._lock:
            if ticket in (queue := self._queues.get(ticket.owner, collections.deque())):
                queue.remove(ticket)
                if not queue:
                    del self._queues[ticket.owner]
            self._running.discard(ticket)
            self._started.discard(ticket)
            ticket.is_released = True
            ticket.may_run.set()
            self._dispatch()

    def _dispatch(self) -> None:
        while len(self._running) < self.slots:
            has_capacity = len(self._started) < _MAX_STARTED_PER_SLOT * self.slots
            queue = next((queue for queue in self._queues.values() if has_capacity or queue[0] in self._started), None)
            if queue is None:
                return
            ticket = queue.popleft()
            del self._queues[ticket.owner]
            if queue:
                self._queues[ticket.owner] = queue
            self._running.add(ticket)
            self._started.add(ticket)
            ticket.slice_end = time.monotonic() + self._slice_seconds
            ticket.may_run.set()
