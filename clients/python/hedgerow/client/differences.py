"""Compare a recorded result with a recomputed one. Tolerances come from the recomputed result alone."""

import re
from collections.abc import Iterator
from typing import Any

from hedgerow_protos.forms import Fields

ROUNDING_TOLERANCE = 1e-6
# Another build rounds differently, which changes an estimate by far less than its sampling error.
_ERROR_FRACTION, _ERRORS_PER_INTERVAL = 0.1, 4
# Text shows statistics to two or three digits.
_TEXT_TOLERANCE = 0.05
_NUMBER = re.compile(r"([-+]?\d[\d,]*\.?\d*(?:e[-+]?\d+)?)")
_TIMING_KEYS = frozenset({"seconds", "training_seconds"})


def list_differences(
    recorded: Any,
    actual: Any,
    path: str,
    relative: float = ROUNDING_TOLERANCE,
    absolute: float = 0.0,
    is_strict: bool = True,
) -> Iterator[str]:
    """Describe each value of `recorded` that differs from `actual`, timings aside.

    With `is_strict`, a key that only `actual` has is a difference too; otherwise a later release may have added it.
    """
    if isinstance(recorded, dict) and isinstance(actual, dict):
        for key in recorded | actual if is_strict else recorded:
            if key not in _TIMING_KEYS:
                tolerance = _compute_tolerance(actual, key)
                yield from list_differences(
                    recorded.get(key), actual.get(key), f"{path}/{key}", relative, tolerance, is_strict
                )
    elif isinstance(recorded, list) and isinstance(actual, list):
        if len(recorded) != len(actual):
            yield f"{path} had {len(recorded)} entries and now has {len(actual)}"
        for index, (old, new) in enumerate(zip(recorded, actual, strict=False)):
            name = new.get("name", index) if isinstance(new, dict) else index
            yield from list_differences(old, new, f"{path}/{name}", relative, absolute, is_strict)
    elif not _is_close(recorded, actual, relative, absolute):
        yield f"{path} was {recorded!r:.80} and is now {actual!r:.80}"


def is_same_text(recorded: str, actual: str) -> bool:
    """Return whether two texts are equal except for numbers within the relative `_TEXT_TOLERANCE`."""
    old, new = _NUMBER.split(recorded), _NUMBER.split(actual)
    return old[::2] == new[::2] and all(
        _is_close(float(first.replace(",", "")), float(second.replace(",", "")), _TEXT_TOLERANCE, 0)
        for first, second in zip(old[1::2], new[1::2], strict=True)
    )


def _compute_tolerance(estimate: Fields, key: str) -> float:
    if key in ("difference", "low", "high") and {"low", "high"} <= estimate.keys():
        return float(_ERROR_FRACTION * (estimate["high"] - estimate["low"]) / _ERRORS_PER_INTERVAL)
    return float(_ERROR_FRACTION * estimate.get("standard_error", 0)) if key in ("value", "standard_error") else 0.0


def _is_close(recorded: Any, actual: Any, relative: float, absolute: float) -> bool:
    if isinstance(recorded, int | float) and isinstance(actual, float):
        return abs(recorded - actual) <= absolute + relative * abs(actual)
    return bool(recorded == actual)
