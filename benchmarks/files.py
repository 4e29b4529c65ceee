"""Load scenario files of one and ten million rows, compared with reading them with polars alone.

python -m benchmarks.files [csv] [parquet]
"""

import functools
import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.timing import format_ms, measure_peak_memory, print_header, print_row, time_interleaved
from hedgerow.files import read_scenarios

DATES, SIZES = 50, (1_000_000, 10_000_000)


def make_scenario_frame(row_count: int) -> pl.DataFrame:
    """Return a scenario table with two instruments, two features and a payoff on the last date."""
    rng, (path, date) = np.random.default_rng(0), np.divmod(np.arange(row_count), DATES)
    columns = {name: rng.lognormal(0, 0.1, row_count) for name in ("mark_a", "mark_b", "feature_x", "feature_y")}
    return pl.DataFrame({"path": path, "date": date, **columns, "payoff": (date == DATES - 1) * rng.random(row_count)})


def measure_read(path: Path, read_polars: Callable[[Path], object]) -> tuple[float, float, int]:
    """Return the seconds of `read_polars` and of `read_scenarios`, and the latter's peak memory in bytes."""
    best = time_interleaved({"polars": lambda: read_polars(path), "hedgerow": lambda: read_scenarios(path)}, rounds=3)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return (
            best["polars"],
            best["hedgerow"],
            pool.apply(measure_peak_memory, [functools.partial(read_scenarios, path)]),
        )


def main() -> None:
    growths = [f"Ten times the rows: {cost}" for cost in ("bare time", "our time", "our memory")]
    print_header("Format", "Row order", "Bare read (ms)", "Ours (ms)", "Ratio", "Memory (MB)", *growths)
    for extension in sys.argv[1:] or ["csv", "parquet"]:
        for order in ("sorted", "shuffled"):
            measurements = []
            for size in SIZES:
                with tempfile.TemporaryDirectory() as directory:
                    path, frame = Path(directory) / f"paths.{extension}", make_scenario_frame(size)
                    frame = frame[np.random.default_rng(1).permutation(size)] if order == "shuffled" else frame
                    getattr(frame, f"write_{extension}")(path)
                    del frame
                    measurements.append(measure_read(path, getattr(pl, f"read_{extension}")))
            growth = [f"{large / small:.1f}" for small, large in zip(*measurements, strict=True)]
            polars_seconds, seconds, memory = measurements[-1]
            times = format_ms(polars_seconds), format_ms(seconds), f"{seconds / polars_seconds:.2f}"
            print_row([extension, order, *times, f"{memory / 1e6:,.0f}", *growth])


if __name__ == "__main__":
    main()
