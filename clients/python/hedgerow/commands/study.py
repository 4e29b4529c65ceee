"""The `run`, `price`, `exercise` and `studies` commands."""

import argparse
import contextlib
import json
from pathlib import Path

from hedgerow import studies, tables
from hedgerow.commands import common
from hedgerow.commands.policies import open_model
from hedgerow.outputs import HOLDER, REPORT, RESULT, RUN_FILES


def add_commands(add: common.AddCommand) -> None:
    """Register this module's subcommands and their options."""
    run = add("run", _run_study, "train a policy for a study, score it beside the classical hedges and write a report")
    price = add("price", _run_price, "give the risk-neutral value and Greeks of a study's book")
    exercise = add("exercise", _run_exercise, "learn when to exercise an option, and bound its value from both sides")
    for command in (run, price, exercise):
        command.add_argument("study", metavar="STUDY", help="a TOML file, or a built-in name such as heston-call")
        common.add_server_option(command)
    for command, default in ((run, "results/STUDY"), (exercise, "results/STUDY-holder")):
        command.add_argument("--out", metavar="DIR", type=Path, help=f"where to write the results (default: {default})")
    run.add_argument(
        "--start-from", metavar="POLICY", help="start training from that policy, such as yesterday's results"
    )
    exercise.add_argument("--position", type=int, help="its index in the book, if several are exercisable")
    price.add_argument("--paths", type=int, help="for positions without a formula (default: 262144)")
    price.add_argument("--json", action="store_true", help="print JSON instead of a table")
    listing = add("studies", _list_studies, "list the built-in studies, or print one to start your own from")
    listing.add_argument("name", nargs="?")


def _run_study(options: argparse.Namespace) -> None:
    study = studies.load_study(options.study)
    directory = options.out or Path("results", Path(options.study).stem)
    common.require_writable(directory, RUN_FILES, common.list_study_files(options.study, study))
    with common.open_client(options) as client:
        with (
            common.open_progress_bar() as progress,
            open_model(client, options.start_from) if options.start_from else contextlib.nullcontext() as start,
        ):
            result = client.run(study, start_from=start, progress=progress)
        print(result)
        result.write(directory)
    print(f"\nReport: {directory / 'report.html'}")
    if options.server:
        print(f"The policy is resident on {options.server} as the model {result.model.id}.")


def _run_exercise(options: argparse.Namespace) -> None:
    study = studies.load_study(options.study)
    directory = options.out or Path("results", f"{Path(options.study).stem}-holder")
    common.require_writable(directory, [HOLDER, RESULT, REPORT], common.list_study_files(options.study, study))
    with common.open_client(options) as client:
        with common.open_progress_bar() as progress:
            result = client.value_exercise(study, position=options.position, progress=progress)
        print(result)
        result.write(directory)
    print(f"\nReport: {directory / 'report.html'}")
    if options.server and result.holder:
        print(f"The holder is resident on {options.server} as the model {result.holder.id}.")


def _run_price(options: argparse.Namespace) -> None:
    study = studies.load_study(options.study)
    with common.open_client(options) as client, common.open_progress_bar() as progress:
        reply = client.price(study, paths=options.paths, progress=progress)
    print(json.dumps(reply, indent=2) if options.json else tables.format_valuation(reply))


def _list_studies(options: argparse.Namespace) -> None:
    if options.name:
        print(studies.locate_study(options.name).read_text(encoding="utf-8"), end="")
        return
    for name, path in studies.list_built_in_studies().items():
        print(f"{name:<20}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")
