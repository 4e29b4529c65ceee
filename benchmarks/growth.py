"""Scaling of run time with the path and date counts, and the peak memory for ten million paths."""

import functools
import tempfile
import time

import hedgerow
from benchmarks.features.bench import make_python_call, write_study_file
from benchmarks.features.compute import HESTON, create_simulating_model, make_short_call
from benchmarks.timing import format_ms, measure_peak_memory, print_header, print_row, time_interleaved

PATHS, DATES, MANY_PATHS = 30_011, 23, 10_000_000


def time_operations(client: hedgerow.Client, paths: int, dates: int) -> dict[str, float]:
    """Return the seconds of each operation on a Heston call with `paths` paths and `dates` dates."""
    scenario = make_short_call(HESTON, dates, 1e-3)
    model = create_simulating_model(client, scenario)
    simulate = functools.partial(model.simulate, split="train", dataset_id="market", first_path=0, paths=paths)
    study = scenario | {
        "objective": {"kind": "cvar", "alpha": 0.9},
        "assessment": {"paths": paths, "stress": {"paths": 0}},
    }
    study["training"] = {"updates": 50, "validation_paths": paths // 10}
    asian = scenario | {"book": [scenario["book"][0] | {"kind": "asian"}]}
    simulate("resident")
    calls = {
        "simulate": lambda: (simulate("temporary"), model.drop_batch("temporary")),
        "update": lambda: model.update("resident"),
        "evaluate": lambda: model.evaluate("resident", compare=True),
        "price with simulated Greeks": lambda: client.price(asian, paths=paths),
        "a study": lambda: client.run(study).model.delete(),
    }
    seconds = time_interleaved(calls, rounds=2, seconds=0.1)
    model.delete()
    return seconds


def main() -> None:
    with hedgerow.local() as client:
        sizes = (PATHS, DATES), (10 * PATHS, DATES), (PATHS, 10 * DATES)
        base, *larger = (time_operations(client, *size) for size in sizes)
    print_header("Heston", f"{PATHS:,} x {DATES} (ms)", "Ten times the paths", "Ten times the dates")
    for name, seconds in base.items():
        print_row([name, format_ms(seconds), *(f"{other[name] / seconds:.1f}" for other in larger)])

    print_header("`hedgerow run heston-call`", "Seconds", "Peak memory of the worker and the client (GiB)")
    study = hedgerow.load_study("heston-call") | {"assessment": {"paths": MANY_PATHS}}
    with tempfile.TemporaryDirectory() as directory:
        command = make_python_call("-m", "hedgerow", "run", write_study_file(study, directory), cwd=directory)
        start_time, peak = time.perf_counter(), measure_peak_memory(command, interval=0.05)
    print_row([f"Scored on {MANY_PATHS:,} paths", f"{time.perf_counter() - start_time:.0f}", f"{peak / 2**30:.2f}"])


if __name__ == "__main__":
    main()
