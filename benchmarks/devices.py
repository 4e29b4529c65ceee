"""Run the device tests, time CUDA against PyTorch and JAX on the same GPU and print the tables of docs/devices.md."""

import argparse
import functools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any

import torch

import hedgerow
from benchmarks import peers
from benchmarks.peers import Problem
from benchmarks.timing import format_ms, print_header, print_row, time_interleaved
from benchmarks.training import create_problem_model
from hedgerow.process import WorkerProcess

TARGET_SPEEDUPS = {
    Problem(256, 30, 2, 2, 17): 10,
    Problem(256, 30, 2, 2, 32): 10,
    Problem(65_536, 30, 2, 2, 17): 5,
    Problem(65_536, 30, 2, 2, 32): 5,
    Problem(8192, 63, 8, 2, 64): 3,
    Problem(2048, 30, 2, 2, 256): 1,
    Problem(5003, 12, 11, 7, 45): 3,
}
WARM_TRAINING_SECONDS, COLD_TRAINING_SECONDS, SIMULATED_PATHS, SIMULATION_SECONDS = 0.5, 5, 1_000_000, 0.01
UPDATE_COUNT = 200
PEERS = ("CUDA graph", "torch.compile in a graph", "JAX", "JAX unrolled")
REHEARSAL_STUDY = {"training": {"updates": 20, "validation_paths": 1000}, "assessment": {"paths": 1000}}

Target = str | dict[str, Any]


@dataclass(frozen=True)
class StudyRun:
    """Timings of one study, and the policy's risk on test paths with its standard error."""

    training_seconds: float
    total_seconds: float
    risk: dict[str, float]


def format_verdict(is_met: bool) -> str:
    return "yes" if is_met else "no"


def repeat_update(update: peers.Update, count: int, device: torch.device) -> None:
    for _ in range(count):
        update()
    torch.get_device_module(device).synchronize()


def build_peer(name: str, problem: Problem, device: torch.device, count: int) -> peers.Update:
    """Return a call that makes `count` updates with the peer `name` and waits for the device."""
    if name.startswith("JAX"):
        return peers.make_jax_update(problem, count, unroll=name == "JAX unrolled")
    update = peers.make_torch_graphed_update(problem, device, compiled=name != "CUDA graph")
    return functools.partial(repeat_update, update, count, device)


def precompile_peer(name: str, problem: Problem) -> str:
    """Fill the disk cache of Inductor or XLA, so that the timing process does not compile."""
    start_time = time.perf_counter()
    build_peer(name, problem, torch.device("cuda", 0), UPDATE_COUNT)()
    return f"Compiled {name} for {problem} in {time.perf_counter() - start_time:.0f} s."


def time_updates(client: hedgerow.Client, target: Target, problem: Problem, count: int) -> list[float]:
    """Return the seconds per update of the `train` call, graph capture included, and then of each of `PEERS`."""
    device = torch.device("cpu") if target == "cpu" else torch.device("cuda", 0)
    model = create_problem_model(client, problem, problem.make_config() | {"target": target})
    candidates = {"Hedgerow": functools.partial(model.train, "train", updates=5 * count)}
    candidates |= {name: build_peer(name, problem, device, count) for name in PEERS}
    hedgerow_seconds, *peer_seconds = time_interleaved(candidates, rounds=2, seconds=0.1).values()
    model.delete()
    return [hedgerow_seconds / (5 * count), *(seconds / count for seconds in peer_seconds)]


def time_study(target: Target, overrides: dict[str, Any]) -> list[StudyRun]:
    """Run heston-call with an empty compilation cache, then in a new worker with that cache, then again in it."""
    study = hedgerow.load_study("heston-call") | overrides
    study["training"] = study.get("training", {}) | {"target": target}
    runs = []
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = {"HEDGEROW_CACHE_DIR": cache_directory, "TRITON_CACHE_DIR": f"{cache_directory}/triton"}
        for run_count in (1, 2):
            worker = WorkerProcess(environment=environment)
            with hedgerow.Client(worker.await_address(), worker) as client:
                for result in (client.run(study) for _ in range(run_count)):
                    risk = next(iter(result.comparison.strategies.values()))["risk"]
                    runs.append(StudyRun(result.fields["trainings"][0]["seconds"], result.fields["seconds"], risk))
    return runs


def time_simulation(client: hedgerow.Client, target: Target, path_count: int) -> float:
    """Time the `simulate` call, which also computes the marks, features and payoffs."""
    scenario = hedgerow.load_study("heston-call") | {"observe": ["spot", "variance"]}
    model = client.create_model(client.sample(scenario, 1).config | {"precision": "f32", "target": target})
    model.register_dataset("market", [{"split": "train", "first_path": 0, "paths": path_count}], study=scenario)

    def simulate_paths() -> None:
        model.simulate("paths", "train", dataset_id="market", first_path=0, paths=path_count)
        model.drop_batch("paths")

    return time_interleaved({"simulate": simulate_paths}, rounds=3)["simulate"]


def print_timings(is_rehearsal: bool) -> None:
    target: Target = "cpu" if is_rehearsal else {"cuda": {"index": 0}}
    device_name = "A rehearsal on the CPU, which measures nothing" if is_rehearsal else torch.cuda.get_device_name(0)
    print(f"{device_name}; {os.cpu_count()} CPU cores; PyTorch {torch.__version__}.")
    with hedgerow.local() as client:
        print_header("One update (ms)", "Hedgerow", *PEERS, "Speedup", "Target", "Met")
        for problem, target_speedup in ({Problem(8, 2, 2, 2, 17): 10} if is_rehearsal else TARGET_SPEEDUPS).items():
            seconds = time_updates(client, target, problem, 3 if is_rehearsal else UPDATE_COUNT)
            speedup = min(seconds[1:]) / seconds[0]
            print_row(
                [
                    problem,
                    *map(format_ms, seconds),
                    f"{speedup:.1f}",
                    target_speedup,
                    format_verdict(speedup >= target_speedup),
                ]
            )
        path_count = 1000 if is_rehearsal else SIMULATED_PATHS
        simulation_seconds = time_simulation(client, target, path_count)

    print_header("heston-call: training, whole study (s)", "Empty cache", "New worker", "Warm worker")
    runs = {}
    for name, study_target in (("CUDA", target), ("CPU", "cpu")):
        runs[name] = time_study(study_target, REHEARSAL_STUDY if is_rehearsal else {})
        print_row([name, *(f"{run.training_seconds:.2f}, {run.total_seconds:.2f}" for run in runs[name])])

    print_header("heston-call", "Measured", "Target", "Met")
    (cold, _, warm), cpu_risk = runs["CUDA"], runs["CPU"][-1].risk
    for label, value, limit in (
        ("Warm training (s)", warm.training_seconds, WARM_TRAINING_SECONDS),
        ("Cold training (s)", cold.training_seconds, COLD_TRAINING_SECONDS),
        (f"Simulating {path_count:,} paths (ms)", 1000 * simulation_seconds, 1000 * SIMULATION_SECONDS),
    ):
        print_row([label, f"{value:.3g}", f"{limit:g}", format_verdict(value < limit)])
    is_met = warm.risk["value"] <= cpu_risk["value"] + cpu_risk["standard_error"]
    reference = f"{cpu_risk['value']:.4f} as on the CPU, within its standard error"
    print_row(["CVaR 50%", f"{warm.risk['value']:.4f}", reference, format_verdict(is_met)])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.devices", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run the timings on the CPU, at a tiny size")
    if parser.parse_args().rehearse:
        return print_timings(is_rehearsal=True)
    if not (torch.cuda.is_available() or torch.backends.mps.is_available()):
        sys.exit("error: this PyTorch finds no CUDA or Metal device")
    has_cuda, core_count = torch.cuda.is_available(), os.cpu_count() or 1
    command = [sys.executable, "-m", "pytest", "tests/devices", "--verbose", "--durations=5", "--dist=worksteal"]
    with tempfile.TemporaryDirectory() as jax_cache:
        os.environ |= {
            "JAX_COMPILATION_CACHE_DIR": jax_cache,
            "JAX_PLATFORMS": "cuda",  # Without its CUDA plug-in, JAX must fail and not be timed on the CPU.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # The process pool already uses every core.
        }
        tests = subprocess.Popen([*command, f"--numprocesses={min(core_count, 8)}"])
        slowest_first = sorted(TARGET_SPEEDUPS, key=lambda problem: -problem.dates) if has_cuda else []
        with ProcessPoolExecutor(min(core_count, 10), multiprocessing.get_context("spawn")) as pool:
            builds = [pool.submit(precompile_peer, name, problem) for name in PEERS[1:] for problem in slowest_first]
            for build in as_completed(builds):
                print(build.result(), flush=True)
        exit_status = tests.wait()
        if has_cuda:
            print_timings(is_rehearsal=False)
    sys.exit("error: some device tests failed; see above" if exit_status else 0)


if __name__ == "__main__":
    main()
