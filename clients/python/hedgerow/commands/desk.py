"""The `init`, `calibrate` and `backtest` commands."""

import argparse
import json
from pathlib import Path

from hedgerow import studies, tables
from hedgerow.commands import common
from hedgerow.errors import InvalidInputError
from hedgerow.outputs import REPORT, RESULT, publish_directory


def add_commands(add: common.AddCommand) -> None:
    """Register this module's subcommands and their options."""
    init = add("init", _run_init, "write a commented study to start from, for your files if you name them")
    init.add_argument(
        "study", metavar="STUDY", nargs="?", type=Path, default=Path("study.toml"), help="(default: %(default)s)"
    )
    add_file_options(init, "positions", "prices", "quotes")

    calibrate = add("calibrate", _run_calibrate, "fit Heston to option quotes, or a garch market to a price history")
    add_file_options(calibrate, "prices", "quotes")
    calibrate.add_argument("--as-of", metavar="DAY", help="the day of the quotes, if the files do not give it")
    for name in ("spot", "rate", "dividend-yield"):
        calibrate.add_argument(f"--{name}", type=float)
    common.add_output_option(calibrate, "results/calibration")

    backtest = add("backtest", _run_backtest, "walk a study forward through real prices, beside delta and the bands")
    backtest.add_argument("study", metavar="STUDY", nargs="?", help="default: a call on the S&P 500, with its history")
    add_file_options(backtest, "prices")
    backtest.add_argument("--implied", metavar="FILE", help="a history of implied volatilities, which set the premiums")
    backtest.add_argument("--first", metavar="DAY", help="the start of the first episode")
    backtest.add_argument("--every", type=int, help="trading days between episodes (default: 5)")
    backtest.add_argument("--retrain-every", type=int, help="trading days between trainings (default: 126)")
    common.add_output_option(backtest, "results/backtest")
    for command in (calibrate, backtest):
        common.add_server_option(command)


def add_file_options(command: argparse.ArgumentParser, *roles: str) -> None:
    """Add a file option for each of `roles`, and the options of the file readers."""
    for role in roles:
        command.add_argument(f"--{role}", metavar="FILE", help="CSV, Excel or Parquet")
    if "positions" in roles:
        command.add_argument("--style", choices=["european", "american"], help="of calls and puts whose row has none")
    command.add_argument("--decimal", choices=[".", ","], help="if a file is ambiguous")
    command.add_argument("--date-order", choices=["dmy", "mdy"], help="if a file is ambiguous")
    command.add_argument("--sheet", help="of a workbook with several")


def get_file_options(options: argparse.Namespace) -> dict[str, str]:
    """Return the file and reader options that were given, as a study's `files` table."""
    keys = ("positions", "prices", "quotes", "style", *studies.READER_OPTIONS)
    return {key: value for key in keys if (value := getattr(options, key, None))}


def _run_init(options: argparse.Namespace) -> None:
    from hedgerow.desk.study_template import render_study

    if options.study.exists() or options.study.suffix.lower() != ".toml":
        cause = "already exists" if options.study.exists() else "must end in .toml"
        raise InvalidInputError(str(options.study), f"{cause}; name files with --positions, --prices and --quotes")
    options.study.write_text(render_study(get_file_options(options), options.study.parent), encoding="utf-8")
    print(f"Wrote {options.study}. Put your rate and costs in it, then: hedgerow run {options.study}")


def _run_calibrate(options: argparse.Namespace) -> None:
    from hedgerow.report import render_calibration

    common.require_writable(options.out, ["market.toml", REPORT], [options.prices, options.quotes])
    market = {name: getattr(options, name) for name in ("spot", "rate", "dividend_yield", "as_of")}
    with common.open_client(options) as client:
        calibration = client.calibrate(**{**market, **get_file_options(options)})
    sections = [f"[market]\ncorrelation = {calibration['correlation']}"] if calibration["correlation"] else []
    for model in calibration["underlyings"]:
        lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in model.items()]
        sections.append("\n".join(["[[market.underlyings]]", *lines]))
    with publish_directory(options.out) as staging:
        (staging / "market.toml").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
        (staging / REPORT).write_text(render_calibration(calibration), encoding="utf-8")
    if calibration["fits"]:
        print(tables.format_table(tables.build_fit_rows(calibration)), end="\n\n")
    print("\n".join(tables.describe_calibration(calibration)))
    print(f"\nFor a study: {options.out / 'market.toml'}\nReport: {options.out / 'report.html'}")


def _run_backtest(options: argparse.Namespace) -> None:
    study = options.study and studies.load_study(options.study)
    if reader_options := {key: value for key, value in get_file_options(options).items() if key != "prices"}:
        study = study and study | {"files": {**study.get("files", {}), **reader_options}}
    inputs = [options.prices, options.implied, *(common.list_study_files(options.study, study) if study else ())]
    common.require_writable(options.out, ["episodes.csv", RESULT, REPORT], inputs)
    schedule = {"first": options.first, "every": options.every, "retrain_every": options.retrain_every}
    with common.open_client(options) as client, common.open_progress_bar() as progress:
        result = client.backtest(study, options.prices, implied=options.implied, **schedule, progress=progress)
    print(result)
    result.write(options.out)
    print(f"\nReport: {options.out / 'report.html'}")
