"""The `hedgerow` command."""

import argparse
import re
import sys
import warnings
from collections.abc import Callable

from hedgerow.commands import desk, policies, reproduce, serve, study, sweep
from hedgerow.errors import HedgerowError, InvalidInputError


def main() -> None:
    """Run the command in `sys.argv`. Exit with 2 on invalid input, 130 on Ctrl-C and 1 on any other error."""
    options = _build_parser().parse_args()
    warnings.formatwarning = lambda message, *_: f"Warning: {message}\n"
    try:
        options.command(options)
    except HedgerowError as error:
        error.field = re.sub(r"^(study|scenario|members\[\d+\]\.terms)\.", "", error.field)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidInputError) else 1)
    except OSError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hedgerow", description="Learn, prove and serve hedges for an option book.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(
        name: str, handler: Callable[[argparse.Namespace], None], description: str
    ) -> argparse.ArgumentParser:
        command = subparsers.add_parser(name, help=description, description=description)
        command.set_defaults(command=handler)
        return command

    for group in (study, desk, policies, reproduce, sweep, serve):
        group.add_commands(add_command)
    return parser
