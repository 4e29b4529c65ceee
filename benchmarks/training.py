"""Training through the `train` call, against eager PyTorch and jitted JAX."""

import subprocess
import sys

import torch

import hedgerow
from benchmarks import peers
from benchmarks.peers import Problem
from benchmarks.timing import format_ms, print_header, print_row, time_interleaved

PROBLEMS = [
    Problem(128, 2, 2, 2, 8),
    Problem(256, 30, 2, 2, 17),
    Problem(8192, 30, 2, 2, 17),
    Problem(1024, 63, 8, 2, 64),
    Problem(2048, 30, 2, 2, 256),
    Problem(8192, 30, 2, 2, 17, alpha=0.95),
    Problem(777, 41, 5, 3, 23),
    Problem(5003, 12, 11, 7, 45),
]
LSTM_STUDY = Problem(1000, 63, 17, 2, 56)
RECIPE, RECIPE_UPDATES = Problem(256, 30, 2, 2, 17, alpha=0.5), 30_000


def create_problem_model(client: hedgerow.Client, problem: Problem, config: dict[str, object]) -> hedgerow.Model:
    """Create a model from `config` and upload the arrays of `problem` as the batch "train"."""
    model = client.create_model(config)
    model.register_dataset("paths", [{"split": "train", "first_path": 0, "paths": problem.paths}])
    model.upload("train", "train", dataset_id="paths", first_path=0, **problem.make_arrays())
    return model


def time_per_update(model: hedgerow.Model, problem: Problem, peer_updates: dict[str, peers.Update]) -> dict[str, float]:
    """Return the seconds per update of Hedgerow and of each of `peer_updates`."""
    updates = max(8, int(1e11 / (problem.flops + 1e6)))
    seconds = time_interleaved({"Hedgerow": lambda: model.train("train", updates=updates), **peer_updates})
    return seconds | {"Hedgerow": seconds["Hedgerow"] / updates}


def time_with_busy_core(model: hedgerow.Model, problem: Problem) -> float:
    """Return Hedgerow's seconds per update while another process occupies one core."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
        try:
            return time_per_update(model, problem, {})["Hedgerow"]
        finally:
            spinner.kill()


def main() -> None:
    matrix = torch.randn(2048, 2048)
    peak_flops = 2 * 2048**3 / time_interleaved({"product": lambda: matrix @ matrix})["product"]
    print(f"PyTorch multiplies float32 matrices at {peak_flops / 1e9:.0f} GFLOP/s here.")
    with hedgerow.local() as client:
        print_header(
            "One update (ms)", "Hedgerow", "PyTorch", "JAX", "Ratio to the faster", "GFLOP/s", "Slower with a core busy"
        )
        for problem in PROBLEMS:
            peer_updates = {"PyTorch": peers.make_torch_update(problem), "JAX": peers.make_jax_update(problem)}
            model = create_problem_model(client, problem, problem.make_config())
            hedgerow_seconds, *peer_seconds = time_per_update(model, problem, peer_updates).values()
            slowdown = time_with_busy_core(model, problem) / hedgerow_seconds
            model.delete()
            rate = "" if problem.alpha else f"{problem.flops / hedgerow_seconds / 1e9:.0f}"
            times, speedup = map(format_ms, (hedgerow_seconds, *peer_seconds)), min(peer_seconds) / hedgerow_seconds
            print_row([problem, *times, f"{speedup:.1f}", rate, f"{slowdown:.1f}"])

        lstm = {
            "shared_lstm_reset": {"recurrent_activation": "hard_sigmoid"},
            "small_trade_gate": {},
            "include_wealth": True,
        }
        config = LSTM_STUDY.make_config(**lstm) | {"policy_engine": "volt_shared_lstm_reset"}
        peer_updates = {
            "as stated": peers.make_torch_lstm_update(LSTM_STUDY, 4),
            "pruned": peers.make_torch_lstm_update(LSTM_STUDY, 3),
        }
        seconds = time_per_update(create_problem_model(client, LSTM_STUDY, config), LSTM_STUDY, peer_updates)
        for name in peer_updates:
            times, speedup = map(format_ms, (seconds["Hedgerow"], seconds[name])), seconds[name] / seconds["Hedgerow"]
            print_row([f"LSTM, {LSTM_STUDY}; PyTorch's {name}", *times, "", f"{speedup:.1f}", "", ""])

        recipe_update = peers.make_torch_update(RECIPE, batch_norm=True)
        peer_seconds = RECIPE_UPDATES * time_interleaved({"recipe": recipe_update}, seconds=1)["recipe"]
        hedgerow_seconds = min(client.run("heston-call").fields["trainings"][0]["seconds"] for _ in range(2))
        print_header("A whole training (s)", "Hedgerow", "Published recipe in PyTorch", "Ratio")
        speedup = peer_seconds / hedgerow_seconds
        print_row(["heston-call", f"{hedgerow_seconds:.1f}", f"{peer_seconds:.0f}", f"{speedup:.0f}"])


if __name__ == "__main__":
    main()
