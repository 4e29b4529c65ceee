"""python -m benchmarks.features [FEATURE ...]"""

import sys

from benchmarks.features import commands, compute, pricing, transfer
from benchmarks.features.bench import COLUMNS, Bench
from benchmarks.harness import Service
from benchmarks.timing import print_header

FEATURES = {
    "simulate": compute.benchmark_simulate,
    "price": pricing.benchmark_price,
    "upload": transfer.benchmark_upload,
    "update": compute.benchmark_update,
    "train": compute.benchmark_train,
    "evaluate": compute.benchmark_evaluate,
    "baselines": compute.benchmark_baselines,
    "infer": transfer.benchmark_infer,
    "checkpoint": transfer.benchmark_checkpoint,
    "restore": transfer.benchmark_restore,
    "bounds": pricing.benchmark_bounds,
    "files": commands.benchmark_files,
    "report": commands.benchmark_report,
    "start-up": commands.benchmark_startup,
    "run": commands.benchmark_run,
}


def main() -> None:
    print_header(*COLUMNS)
    for name in sys.argv[1:] or FEATURES:
        with Service("--ephemeral") as service:
            FEATURES[name](Bench(service, name))


if __name__ == "__main__":
    main()
