"""Profile training on CUDA, and print the launches and the device time of one update by kernel."""

import collections
import math
import re

import torch
from torch.profiler import ProfilerActivity, profile

import hedgerow
from benchmarks.peers import Problem
from benchmarks.timing import print_header, print_row
from hedgerow_worker.account.batch import Batch
from hedgerow_worker.hedging.sampling import Sampler
from hedgerow_worker.learning import training
from hedgerow_worker.learning.config import Config
from hedgerow_worker.progress import Monitor
from hedgerow_worker.store import batches
from hedgerow_worker.store.snapshot import Snapshot
from hedgerow_worker.studies.settings import Study

CUDA = {"cuda": {"index": 0}}
UPDATE_COUNT, POOL_PATHS = 500, 1 << 17


def prepare_problem(problem: Problem) -> tuple[Config, Batch]:
    config = Config.from_fields(problem.make_config() | {"target": CUDA})
    return config, batches.build_batch(config, problem.paths, problem.make_arrays())[0].to(config.get_device())


def prepare_study(name: str) -> tuple[Config, Batch]:
    study = Study.parse(hedgerow.load_study(name) | {"training": {"target": CUDA}})
    sampler = Sampler(study.scenario, study.seed)
    config = study.build_config(sampler)
    return config, sampler.to_device(config.get_device()).sample_paths(0, POOL_PATHS, config.dtype, Monitor()).batch


def shorten_kernel_name(name: str) -> str:
    """Drop the namespaces, template arguments and parameters of a C++ kernel name."""
    name = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split(r"[<(]", name)[0].rpartition("::")[2].strip()


def print_profile(title: str, config: Config, batch: Batch) -> None:
    """Train on `batch` with the default minibatch size and no validation. Wall time is taken without the profiler."""
    snapshot, sizes = (
        Snapshot.from_config(config),
        training.Plan(updates=UPDATE_COUNT).resolve_sizes(config, batch.paths),
    )

    def time_training() -> float:
        arguments = snapshot.policy, snapshot.train_state, 0, lambda _: (batch, math.inf), sizes, None, Monitor()
        return training.train_policy(*arguments)[1].seconds

    wall_seconds = min(time_training() for _ in range(3))
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        time_training()
    launches, microseconds = collections.Counter[str](), collections.Counter[str]()
    for event in profiler.key_averages():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            launches[shorten_kernel_name(event.key)] += event.count
            microseconds[shorten_kernel_name(event.key)] += event.device_time_total
    print_header(title, "Launches per update", "Microseconds per update")
    for name, total in microseconds.most_common():
        print_row([name, f"{launches[name] / UPDATE_COUNT:.2f}", f"{total / UPDATE_COUNT:.1f}"])
    print_row(["All kernels", f"{launches.total() / UPDATE_COUNT:.2f}", f"{microseconds.total() / UPDATE_COUNT:.1f}"])
    print_row(["Wall time", "", f"{1e6 * wall_seconds / UPDATE_COUNT:.1f}"])


def main() -> None:
    print(f"{torch.cuda.get_device_name(0)}; PyTorch {torch.__version__}.")
    for problem in (Problem(256, 30, 2, 2, 17), Problem(65_536, 30, 2, 2, 17)):
        print_profile(str(problem), *prepare_problem(problem))
    print_profile("heston-call", *prepare_study("heston-call"))


if __name__ == "__main__":
    main()
