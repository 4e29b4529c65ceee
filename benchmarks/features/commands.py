"""File loading, reports and CLI commands, against the underlying libraries and the published recipe."""

import functools
import io
import itertools
import os
import tempfile
from pathlib import Path

import polars as pl
from matplotlib.figure import Figure

import hedgerow
from benchmarks import peers
from benchmarks.features.bench import Bench, make_python_call
from benchmarks.files import make_scenario_frame
from benchmarks.training import RECIPE, RECIPE_UPDATES
from hedgerow.files import read_scenarios


def benchmark_files(bench: Bench) -> None:
    for extension, row_count in itertools.product(("csv", "parquet"), (100_050, 7_000_050)):
        with tempfile.TemporaryDirectory() as directory:
            getattr(make_scenario_frame(row_count), f"write_{extension}")(path := Path(directory, f"paths.{extension}"))
            hedgerow_read, polars_read = (
                functools.partial(read, path) for read in (read_scenarios, getattr(pl, f"read_{extension}"))
            )
            bench.compare(f"{extension}, {row_count:,} rows", {"Python": hedgerow_read}, {"bare polars": polars_read})


def _render_empty_plots() -> None:
    """Render the report's three figures without data."""
    for rows, columns in ((1, 1), (2, 2), (1, 1)):
        (figure := Figure(layout="constrained")).subplots(rows, columns)
        figure.savefig(io.BytesIO(), format="svg")


def benchmark_report(bench: Bench) -> None:
    for paths in (2003, 1_000_003):
        overrides = {"training": {"updates": 50}, "assessment": {"paths": paths, "stress": {"paths": 2000}}}
        result = bench.service.client.run(hedgerow.load_study("heston-call") | overrides)
        calls = {"Python": functools.partial(result.comparison.render_report, result.fields)}
        calls["HTTP"] = bench.make_http_call("GetStudy", {"model_id": result.model.id})
        bench.compare(f"{paths:,} paths", calls, {"empty Matplotlib plots": _render_empty_plots})


def benchmark_startup(bench: Bench) -> None:
    bench.compare(
        "`--help`",
        {"CLI": make_python_call("-m", "hedgerow", "--help")},
        {"`import grpc`": make_python_call("-c", "import grpc")},
    )
    local = make_python_call("-c", "import hedgerow; hedgerow.local().close()")
    bench.compare(
        "a private worker",
        {"Python": local},
        {"`import torch`": make_python_call("-c", "import os, torch; os._exit(0)")},
    )


def benchmark_run(bench: Bench) -> None:
    recipe = {"the published recipe in PyTorch": peers.make_torch_update(RECIPE, batch_norm=True)}
    with tempfile.TemporaryDirectory() as directory:
        command = make_python_call(
            "-m", "hedgerow", "run", "heston-call", cwd=directory, env=os.environ | {"HEDGEROW_CACHE_DIR": directory}
        )
        bench.compare_once("heston-call, nothing compiled", "CLI", command, recipe, RECIPE_UPDATES)
        bench.compare_once("heston-call", "CLI", command, recipe, RECIPE_UPDATES)
