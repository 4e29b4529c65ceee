"""The `sweep` command."""

import argparse
import contextlib
import sys
import tomllib
from typing import Any

from hedgerow.commands import common
from hedgerow.errors import HedgerowError, InvalidInputError


def add_commands(add: common.AddCommand) -> None:
    """Register this module's subcommands and their options."""
    sweep = add("sweep", _run_sweep, "run a grid or a list of studies, resuming where it stopped, and compare them")
    option, executor = sweep.add_argument, sweep.add_mutually_exclusive_group().add_argument
    option("studies", nargs="+", metavar="STUDY", help="TOML files, directories of them, or built-in names")
    option("--seeds", type=_parse_values, metavar="1,2,...", help="of the paths and the policy")
    option("--costs", type=_parse_values, metavar="0,0.001,...", help="the trading_cost of every hedge instrument")
    option("--risk-levels", type=_parse_values, metavar="0.5,0.95,...", help="CVaR's alpha, or entropic risk_aversion")
    example = "such as 'book[0].strike=90,100'"
    option("--vary", type=_parse_axis, action="append", default=[], metavar="KEY=A,B,...", help=example)
    common.add_output_option(sweep, "results/sweep")
    executor(
        "--workers", type=common.parse_positive_int, metavar="N", help="on this machine (default: its cores, up to 8)"
    )
    executor("--ray", metavar="ADDRESS", help="run on that Ray cluster, such as auto or HOST:6379")


def _parse_values(text: str) -> list[Any]:
    """Parse `text` as the items of a TOML array, in which strings may be unquoted."""
    try:
        values = tomllib.loads(f"values = [{text}]")["values"]
    except tomllib.TOMLDecodeError:
        values = [_parse_scalar(word.strip()) for word in text.split(",")]
    if not values:
        raise argparse.ArgumentTypeError("needs at least one value")
    return list(values)


def _parse_scalar(word: str) -> float | str:
    try:
        return int(word) if word.isdecimal() else float(word)
    except ValueError:
        return word


def _parse_axis(text: str) -> tuple[str, list[Any]]:
    key, _, values = text.partition("=")
    if not key.strip() or not values:
        raise argparse.ArgumentTypeError(f"must be KEY=A,B,..., not {text!r}")
    return key.strip(), _parse_values(values)


def _run_sweep(options: argparse.Namespace) -> None:
    from hedgerow.sweep import grid, report, results, running
    from hedgerow_protos.build import compute_build_id

    named_axes = {grid.COST: options.costs, grid.RISK_LEVEL: options.risk_levels, grid.SEED: options.seeds}
    axes = [*options.vary, *(axis for axis in named_axes.items() if axis[1])]
    if len(dict(axes)) < len(axes):
        raise InvalidInputError("--vary", "names a key that is varied twice; list all its values once")
    points, directory = grid.build_points(options.studies, dict(axes)), results.SweepDirectory(options.out)
    common.require_writable(options.out, ["report.html", "sweep.json"], options.studies)
    failures = {}
    with running.connect_to_ray(options.ray) if options.ray else contextlib.nullcontext(compute_build_id()) as build_id:
        stored = {point.key: directory.read_result(point, build_id) for point in points}
        pending = {point.key: point.study for point in points if stored[point.key] is None}
        done_count = len(points) - len(pending)
        print(f"{done_count} of {len(points)} studies are already done in {options.out}.", file=sys.stderr)
        outcomes = running.run_on_ray(pending) if options.ray else running.run_locally(pending, options.workers)
        with common.open_progress_bar() as progress:
            progress({"stage": "studies", "done": 0, "total": len(pending)})
            for done, (key, outcome) in enumerate(outcomes if pending else (), 1):
                if isinstance(outcome, str):
                    failures[key] = outcome
                else:
                    directory.save_result(key, outcome)
                progress({"stage": "studies", "done": done, "total": len(pending)})
    completed = {
        point.key: result
        for point in points
        if point.key not in failures and (result := stored[point.key] or directory.read_result(point))
    }
    print(report.write_report(options.out, points, completed, failures))
    print(f"\nReport: {options.out / 'report.html'}")
    if failures:
        causes = [f"  {point.format_label()}: {failures[point.key]}" for point in points if point.key in failures]
        raise HedgerowError("", "\n".join([f"{len(failures)} of {len(points)} studies failed:", *causes]))
