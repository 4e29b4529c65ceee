"""The `reproduce` command."""

import argparse

from hedgerow.commands import common
from hedgerow.errors import InvalidInputError


def add_commands(add: common.AddCommand) -> None:
    """Register this module's subcommands and their options."""
    command = add("reproduce", _run_reproduce, "rerun published studies, and write their figures beside ours")
    command.add_argument("names", metavar="NAME", nargs="*", help="default: all of them, which takes an hour or two")
    command.add_argument("--list", action="store_true", help="list the names")
    budgets = command.add_mutually_exclusive_group()
    budgets.add_argument("--full", action="store_true", help="use the published budgets; run it again to resume")
    budgets.add_argument("--effort", type=float, default=1.0, help="scale the default budgets, such as by 0.1")
    common.add_output_option(command, "results/reproduce")
    common.add_server_option(command)


def _run_reproduce(options: argparse.Namespace) -> None:
    from hedgerow.reproduce import REPRODUCTIONS, reproduce
    from hedgerow_protos.errors import suggest_name

    if options.list:
        print("\n".join(f"{name:<24}{run.__doc__}" for name, run in REPRODUCTIONS.items()))
        return
    for name in options.names:
        if name not in REPRODUCTIONS:
            raise InvalidInputError("NAME", f"{name!r} is unknown; {suggest_name(name, REPRODUCTIONS)}")
    if not 0 < options.effort <= 100:
        raise InvalidInputError("--effort", f"must be above 0 and at most 100, not {options.effort:g}")
    common.require_writable(options.out)
    with common.open_client(options) as client:
        for name in options.names or REPRODUCTIONS:
            directory = options.out / (f"{name}-full" if options.full else name)
            with common.open_progress_bar() as progress:
                findings = reproduce(client, name, directory, options.full, options.effort, progress)
            print(f"{name}: {REPRODUCTIONS[name].__doc__}\n\n{findings.format_text()}")
            print(f"\nReport: {directory / 'report.html'}\n", flush=True)
