"""What subcommands share: common options, the client, the progress bar and checks of the output directory."""

import argparse
import contextlib
import functools
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hedgerow import outputs, process, tables
from hedgerow.errors import InvalidInputError
from hedgerow.studies import FILE_ROLES

if TYPE_CHECKING:
    from hedgerow.client import Client

AddCommand = Callable[[str, Callable[[argparse.Namespace], None], str], argparse.ArgumentParser]
"""Registers a subcommand from its name, handler and description, and returns its parser."""


def add_server_option(command: argparse.ArgumentParser) -> None:
    """Add `--server`, the address of a running worker."""
    text = "a running worker's gRPC address; see HEDGEROW_TOKEN (default: start a private one)"
    command.add_argument("--server", metavar="HOST:PORT", help=text)


def add_output_option(command: argparse.ArgumentParser, default: str) -> None:
    """Add `--out`, the output directory."""
    command.add_argument("--out", metavar="DIR", type=Path, default=Path(default), help="(default: %(default)s)")


def parse_positive_int(text: str) -> int:
    """Parse an option's value as an integer above 0."""
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def list_study_files(source: str, study: dict[str, Any]) -> list[str]:
    """Return the study file `source`, and the files that it names."""
    files = study.get("files")
    return [source, *(str(files[role]) for role in FILE_ROLES if isinstance(files, dict) and role in files)]


def require_writable(directory: Path, names: Sequence[str] = (), inputs: Iterable[str | None] = ()) -> None:
    """Check before the work that the files `names` can be written to `directory`, and that none is among `inputs`."""
    outputs.require_distinct("--out", [directory / name for name in names], filter(None, inputs))
    if names and outputs.MANIFEST not in names:
        outputs.require_no_run("--out", directory)
    try:
        ancestor = next(path for path in (directory, *directory.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=ancestor).close()
    except OSError as error:
        raise InvalidInputError("--out", f"cannot write to {directory}: {error.strerror}") from None


def open_client(options: argparse.Namespace) -> Client:
    """Connect to `options.server`, or else start a private worker."""
    worker = None if options.server else process.WorkerProcess()  # It starts up while this process loads gRPC.
    from hedgerow.client import Client, connect

    return Client(worker.await_address(), worker) if worker else connect(options.server)


@contextlib.contextmanager
def open_progress_bar() -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a progress callback that draws one bar for each stage on standard error."""
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # Its default lock would start a process to track a semaphore.
    bar_format = "{desc:<24}{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    interval, bars = 0.1 if sys.stderr.isatty() else 5, {}
    create_bar = functools.partial(tqdm, bar_format=bar_format, leave=False, mininterval=interval, ncols=90)

    def update_bar(progress: dict[str, Any]) -> None:
        if (stage := progress["stage"]) not in bars:
            close_bars()
            bars[stage] = create_bar(desc=stage, total=progress["total"])
        bar = bars[stage]
        if "loss" in progress:
            bar.set_postfix_str(f"risk {tables.format_number(progress['loss'])}", refresh=False)
        bar.update(progress["done"] - bar.n)

    def close_bars() -> None:
        while bars:
            bars.popitem()[1].close()

    try:
        yield update_bar
    finally:
        close_bars()
