"""Run a sweep on a real two-node Ray cluster on loopback, kill one node in mid-study, and compare with a local run."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import orjson
import psutil

from benchmarks.timing import print_header, print_row

GRID = ["gbm-call", "--costs", "0.001,0.005", "--risk-levels", "0.3,1,3"]
SMALL_SIZES = ["training.updates=300", "training.validation_paths=4000", "assessment.paths=20000"]


def start_sweep(output_directory: Path, *options: str) -> subprocess.Popen:
    """Start `hedgerow sweep` over `GRID` as a subprocess."""
    sizes = [f"--vary={setting}" for setting in SMALL_SIZES]
    command = [sys.executable, "-m", "hedgerow", "sweep", *GRID, *sizes, "--out", str(output_directory), *options]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def read_results(output_directory: Path) -> tuple[list, dict[str, bytes]]:
    """Return a sweep's summaries, and the bytes of each run's checkpoint by run name."""
    policies = {path.parent.name: path.read_bytes() for path in output_directory.glob("runs/*/policy.safetensors")}
    return orjson.loads((output_directory / "sweep.json").read_bytes()), policies


def is_computing(node: psutil.Process) -> bool:
    """Return whether a worker under `node` is using more than 20% of a core."""
    workers = [child for child in node.children(recursive=True) if "hedgerow_worker" in child.cmdline()]
    return any(worker.cpu_percent(0.2) > 20 for worker in workers)


def run_with_node_failure(directory: Path) -> int:
    """Run the sweep on Ray, kill one node, and return the number of studies that had finished by then."""
    # Keep Ray on loopback. By default it sends usage statistics and queries cloud providers' metadata addresses.
    (directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ |= {"HOME": str(directory), "RAY_TMPDIR": str(directory), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""}
    from ray.cluster_utils import Cluster

    cluster, output_directory = (
        Cluster(initialize_head=True, head_node_args={"include_dashboard": False}),
        directory / "ray",
    )
    try:
        [raylet] = cluster.add_node().all_processes["raylet"]
        node, sweep = psutil.Process(raylet.process.pid), start_sweep(output_directory, "--ray", cluster.address)
        while (finished_count := len(list(output_directory.glob("runs/*/result.json")))) < 2 or not is_computing(node):
            assert sweep.poll() is None, "the sweep ended before the node was killed"
            time.sleep(0.1)
        for process in [node, *node.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        assert sweep.wait() == 0
        assert sorted(entry["Alive"] for entry in cluster.global_state.node_table()) == [False, True]
    finally:
        cluster.shutdown()
    return finished_count


if __name__ == "__main__":
    from hedgerow_worker.cache import get_cache_directory

    os.environ["HEDGEROW_CACHE_DIR"] = str(get_cache_directory())
    with tempfile.TemporaryDirectory() as directory:
        finished_count = run_with_node_failure(Path(directory))
        assert start_sweep(Path(directory, "local")).wait() == 0
        (summaries, policies), ray_results = (
            read_results(Path(directory, "local")),
            read_results(Path(directory, "ray")),
        )
    assert len(policies) == len(summaries)
    assert (summaries, policies) == ray_results
    print_header("Studies", "Done when the node was killed", "Figures and checkpoints equal to a local run's")
    print_row([len(summaries), finished_count, len(policies)])
