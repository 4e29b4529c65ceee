"""Timing and memory measurement, and Markdown table output."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import psutil


def time_interleaved(
    candidates: Mapping[str, Callable[[], object]], rounds: int = 5, seconds: float = 0.3
) -> dict[str, float]:
    """Return each candidate's seconds per call: the best of `rounds` interleaved rounds, after a warm-up call."""
    best = dict.fromkeys(candidates, float("inf"))
    for call in candidates.values():
        call()
    for _ in range(rounds):
        for name, call in candidates.items():
            time.sleep(0.1)  # The previous candidate's threads may still be spinning.
            start_time, count = time.perf_counter(), 0
            while count == 0 or time.perf_counter() - start_time < seconds:
                call()
                count += 1
            best[name] = min(best[name], (time.perf_counter() - start_time) / count)
    return best


def get_total_rss() -> int:
    """Return the resident set size in bytes of this process and its descendants."""
    total = 0
    for process in (current := psutil.Process(), *current.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def measure_peak_memory(call: Callable[[], object], interval: float = 0.002) -> int:
    """Return the peak increase in bytes of `get_total_rss` during `call`, sampled every `interval` seconds."""
    before = peak = get_total_rss()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(call)
        while wait([future], interval).not_done:
            peak = max(peak, get_total_rss())
        future.result()
    return max(peak, get_total_rss()) - before


def print_header(*columns: str) -> None:
    """Start a Markdown table."""
    print()
    print_row(columns)
    print("|---" * len(columns) + "|")


def print_row(cells: Sequence[object]) -> None:
    """Print one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def format_ms(seconds: float) -> str:
    """Format `seconds` as milliseconds, without the unit."""
    return f"{1000 * seconds:,.0f}" if seconds >= 0.1 else f"{1000 * seconds:.3g}"
