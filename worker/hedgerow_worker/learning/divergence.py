"""Detect a diverged training run, and restore an earlier optimizer state.

A policy reads its own previous holdings, so it is a recurrent network. If an update raises the gain of that feedback
above one, gradients grow exponentially with the count of dates. Clipping bounds their length but not their noise, so
the run does not recover by itself.
"""

import math
from collections.abc import Iterable

import numpy as np

from hedgerow_worker.learning.eigenbasis import Bases
from hedgerow_worker.learning.optimizer import TrainState

_MAX_NORM_GROWTH, _MAX_FAILURES = 100.0, 50
_WINDOW_UPDATES, _CONSTANT_RATE_WINDOW_UPDATES = 100, 1000


class DivergenceGuard:
    """Classifies windows of updates by their median gradient norm, which is infinite for an update that was skipped.

    A window has diverged if that median is infinite or, with `is_annealed`, `_MAX_NORM_GROWTH` times that of the first
    window. `state` and `bases` are then reset in place to the start of the last stable window, and `rate_factor` is
    halved. Windows end at fixed update counts, so the outcome does not depend on timing.
    """

    def __init__(self, state: TrainState, bases: Bases, is_annealed: bool) -> None:
        self._state, self._bases, self._is_annealed = state, bases, is_annealed
        self.window_updates = _WINDOW_UPDATES if is_annealed else _CONSTANT_RATE_WINDOW_UPDATES
        self.rollback_count, self.has_stable_window = 0, False
        self._norms: list[float] = []
        self._norm_limit = math.inf
        self._stable = self._window_start = state.copy(), bases.sides.copy()

    @property
    def rate_factor(self) -> float:
        """The multiplier of the learning rate, halved by each rollback."""
        return 0.5**self.rollback_count

    def record_norms(self, norms: Iterable[float]) -> None:
        """Add gradient norms to the current window."""
        self._norms += norms

    def is_window_complete(self, update_count: int) -> bool:
        """Return whether a window ends at `update_count`, or has reached `_MAX_FAILURES` skipped updates."""
        return update_count % self.window_updates == 0 or self._norms.count(math.inf) >= _MAX_FAILURES

    def check_window(self) -> bool:
        """End the current window. Return False if it diverged and the state was restored."""
        median, self._norms = float(np.median(self._norms)), []
        if median < self._norm_limit:
            if self._is_annealed and self._norm_limit == math.inf and median > 0:
                self._norm_limit = _MAX_NORM_GROWTH * median
            self._stable, self._window_start = self._window_start, (self._state.copy(), self._bases.sides.copy())
            self.has_stable_window = True
            return True
        state, self._bases.sides[...] = self._window_start = self._stable
        for name in ("weights", "first_moments", "second_moments"):
            getattr(self._state, name).copy_(getattr(state, name))
        self.rollback_count += 1
        return False
