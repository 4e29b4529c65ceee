"""The commands that use a trained policy: `quote`, `hedge`, `ledger`, `export` and `verify`."""

import argparse
import contextlib
import itertools
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hedgerow import tables
from hedgerow.commands.common import AddCommand, add_server_option, open_client, open_progress_bar
from hedgerow.commands.desk import add_file_options, get_file_options
from hedgerow.errors import InvalidInputError
from hedgerow.outputs import MANIFEST, POLICY, RUN_FILES, lock_for_reading, require_distinct
from hedgerow.studies import FILE_ROLES

if TYPE_CHECKING:
    from hedgerow.client import Client
    from hedgerow.model import Model


def add_commands(add: AddCommand) -> None:
    """Register this module's subcommands and their options."""
    quote = add("quote", _run_quote, "price and hedge members of a family with its trained policy")
    add_policy_arguments(quote)
    quote.add_argument("terms", metavar="TERM=VALUE", nargs="*", help="such as strike=102; repeat a term for several")
    quote.add_argument("--paths", type=int, help="(default: 200000)")
    quote.add_argument("--compare", action="store_true", help="score the classical hedges on the same paths")
    quote.add_argument("--json", action="store_true", help="print JSON instead of a table")

    hedge = add("hedge", _run_hedge, "turn today's market and holdings into orders")
    add_policy_arguments(hedge)
    add_file_options(hedge, "positions", "prices", "quotes")
    hedge.add_argument("--as-of", metavar="DAY", help="default: the last date of the prices")
    hedge.add_argument("--date", type=int, help="today's number, for a study without a calendar")
    for name in ("spot", "volatility", "holding", "fixing", "term"):
        text = {"fixing": "a past spot; repeat it for each date", "term": "of a family's member"}.get(name, "today's")
        hedge.add_argument(f"--{name}", metavar="[NAME=]NUMBER", action="append", default=[], help=text)
    hedge.add_argument("--exercised", metavar="INDEX", type=int, action="append", help="a position of the book, from 0")
    hedge.add_argument("--wealth", type=float, help="the premium plus the hedge's profit so far, if the policy sees it")
    hedge.add_argument("--memory", type=_parse_numbers, help="as printed on the previous date, if the policy has one")
    hedge.add_argument("--out", metavar="FILE", help="also write the orders as CSV or Parquet")
    hedge.add_argument("--json", action="store_true", help="print JSON instead of a table")

    ledger = add("ledger", _run_ledger, "write a policy's account on each test path and date")
    export = add("export", _run_export, "write a policy as an ONNX model")
    for command, extensions in ((ledger, ".parquet or .csv"), (export, ".onnx")):
        add_policy_arguments(command)
        command.add_argument("out", metavar="FILE", help=extensions)
    ledger.add_argument("--paths", type=int, help="(default: 1000)")
    ledger.add_argument("--first-path", type=int, help="(default: 0)")

    verify = add("verify", _run_verify, "check a run's files, and compute its figures again from its manifest")
    verify.add_argument("directory", metavar="DIR", type=Path, help="what `hedgerow run` wrote")
    verify.add_argument("--retrain", action="store_true", help="train again too, instead of using the saved policy")
    add_server_option(verify)


def add_policy_arguments(command: argparse.ArgumentParser) -> None:
    """Add the POLICY argument and `--server`."""
    text = "a directory that `hedgerow run` wrote, a checkpoint, or with --server a model's id"
    command.add_argument("policy", metavar="POLICY", help=text)
    add_server_option(command)


@contextlib.contextmanager
def open_model(client: Client, policy: str, checkpoint: dict[str, Any] | None = None) -> Iterator[Model]:
    """Yield the model that `policy` names. `checkpoint` is its file's content, if that has been read already."""
    if not (path := _locate_policy(policy)).is_file():
        if client.worker or Path(policy).name != policy:
            raise InvalidInputError("POLICY", f"{path} is not a file; `hedgerow run` writes one")
        yield client.model(policy)
        return
    model = client.restore(checkpoint or path, target="available")
    try:
        yield model
    finally:
        model.delete()


@contextlib.contextmanager
def open_policy(options: argparse.Namespace, checkpoint: dict[str, Any] | None = None) -> Iterator[Model]:
    """Open a client, and yield the model that `options.policy` names."""
    with open_client(options) as client, open_model(client, options.policy, checkpoint) as model:
        yield model


def _locate_policy(policy: str) -> Path:
    if not Path(policy).is_dir():
        return Path(policy)
    with lock_for_reading(Path(policy)):  # Completes a first run's interrupted commit.
        return Path(policy, POLICY)


def _require_new_output(field: str, options: argparse.Namespace) -> None:
    """Reject an `options.out` that is the policy, a file of its run, or an input of the run or of this command."""
    from hedgerow.desk import input_files, manifests

    path = _locate_policy(options.policy)
    inputs: list[str | Path] = [path, *input_files.list_input_files(get_file_options(options))]
    if path.name == POLICY and (path.parent / MANIFEST).exists():
        inputs += [path.parent / name for name in RUN_FILES]
        inputs += input_files.list_input_files(manifests.read_manifest(path.parent)["files"])
    require_distinct(field, [options.out], inputs)


def _parse_numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


def _parse_named_lists(field: str, pairs: list[str]) -> dict[Any, list[float]]:
    """Parse `pairs` of the form [NAME=]NUMBER into lists by name. Unnamed numbers have the key None."""
    by_name: dict[Any, list[float]] = {}
    for pair in pairs:
        name, _, text = pair.rpartition("=")
        try:
            by_name.setdefault(name.strip() or None, []).append(float(text))
        except ValueError:
            raise InvalidInputError(field, f"must end in a number with a decimal point, not {pair!r}") from None
    if None in by_name and len(by_name) > 1:
        raise InvalidInputError(field, "has a number without a name beside named ones; name each")
    return by_name


def _parse_named_values(field: str, pairs: list[str], default_name: str | None = None) -> dict[Any, float]:
    by_name = _parse_named_lists(field, pairs)
    for name in (name for name, values in by_name.items() if len(values) > 1):
        raise InvalidInputError(field, f"is given twice for {name or 'the unnamed value'}")
    return {name or default_name: values[0] for name, values in by_name.items()}


def _run_hedge(options: argparse.Namespace) -> None:
    from hedgerow.desk import manifests

    files, checkpoint, manifest = get_file_options(options), None, None
    if options.out:
        _require_new_output("--out", options)
    if Path(options.policy).is_dir() and (path := _locate_policy(options.policy)).is_file():
        checkpoint, manifest = manifests.read_policy(path)
    observations: dict[str, Any] = {
        name: _parse_named_values(f"--{name}", getattr(options, name)) for name in ("spot", "volatility")
    }
    observations["fixings"] = _parse_named_lists("--fixing", options.fixing)
    state: dict[str, Any] = {name: values.get(None, values or None) for name, values in observations.items()}
    state |= {name: getattr(options, name) for name in ("as_of", "date", "wealth", "memory", "exercised")}
    holdings = _parse_named_values("--holding", options.holding)
    if manifest:  # Default to the current contents of the run's input files.
        if "positions" in manifest["files"]:
            state["book"] = manifest["study"]["book"][: manifest["stated_positions"]]
        defaults = {key: value for key, value in manifest["files"].items() if key != "quotes" or not options.volatility}
        files = defaults | files
        for role in ("positions", "prices", "quotes"):
            if role in files and not Path(files[role]).is_file():
                raise InvalidInputError(f"--{role}", f"must name today's file; there is none at {files[role]}")
    with open_policy(options, checkpoint) as model:
        if None in holdings:
            name, *others = model.ledger(1).fields["instruments"]
            if others:
                cause = f"needs an instrument's name, as in {name}=100, as there are several"
                raise InvalidInputError("--holding", cause)
            holdings = {name: holdings[None]}
        terms = _parse_named_values("--term", options.term, "")
        orders = model.hedge(**state, holdings=holdings, terms=terms, files=files)
    unchanged = manifests.find_unchanged_inputs(manifest, files) if manifest and orders.fields["date"] else {}
    if "quotes" in unchanged:
        raise InvalidInputError(unchanged["quotes"], "has the quotes of the first date; give today's, or --volatility")
    if "positions" in unchanged and not holdings:
        warning = f"{unchanged['positions']} is as it was on the first date. Is its holding today's?"
        orders.fields["warnings"].append(warning)
    if options.out:
        from hedgerow.files import write_table

        rows = [order | {"model_version": orders.fields["version"]} for order in orders.fields["orders"]]
        write_table(options.out, {key: [row[key] for row in rows] for key in rows[0]})
    print(json.dumps(orders.fields, indent=2) if options.json else orders)
    if not options.json and (file_names := [os.path.relpath(files[role]) for role in FILE_ROLES if role in files]):
        print(f"Read: {', '.join(file_names)}")


def _run_ledger(options: argparse.Namespace) -> None:
    _require_new_output("FILE", options)
    with open_policy(options) as model:
        model.ledger(options.paths, first_path=options.first_path).write(options.out)
    print(f"Wrote {options.out}")


def _run_export(options: argparse.Namespace) -> None:
    _require_new_output("FILE", options)
    with open_policy(options) as model:
        model.export_onnx(options.out)
    print(f"Wrote {options.out}")


def _run_verify(options: argparse.Namespace) -> None:
    with open_client(options) as client, open_progress_bar() as progress:
        checks = client.verify(options.directory, retrain=options.retrain, progress=progress)
    print("\n".join(f"{'ok    ' if check.passed else 'FAILED'}  {check.name}: {check.detail}" for check in checks))
    if not all(check.passed for check in checks):
        sys.exit(1)


def _run_quote(options: argparse.Namespace) -> None:
    from hedgerow.results import strip_arrays

    terms = _parse_named_lists("TERM=VALUE", options.terms)
    if None in terms:
        raise InvalidInputError("TERM=VALUE", "needs the term's name, as in strike=102")
    members = [dict(zip(terms, values, strict=True)) for values in itertools.product(*terms.values())]
    with open_policy(options) as model, open_progress_bar() as progress:
        quotes = model.quote(*members, paths=options.paths, compare=options.compare, progress=progress)
    if options.json:
        print(json.dumps([strip_arrays(quote.fields) | {"holdings": quote.holdings} for quote in quotes], indent=2))
        return
    first = quotes[0]
    rows = [[*first.terms, "price", "standard error", "risk-neutral", *(f"hold {name}" for name in first.holdings)]]
    for quote in quotes:
        prices = (quote.price, quote.standard_error, quote.risk_neutral_price)
        cells = [f"{value:.10g}" for value in quote.terms.values()]
        cells += [tables.format_number(price, quote.price) for price in prices]
        rows.append([*cells, *map(tables.format_number, quote.holdings.values())])
    print(tables.format_table(rows))
    for quote in quotes:
        heading = ", ".join(f"{name} {value:.10g}" for name, value in quote.terms.items())
        if quote.comparison:
            print(f"\n{heading}\n{quote.comparison}")
        elif quote.fields["warnings"]:
            print(f"\nWarning for {heading}: {' '.join(quote.fields['warnings'])}")
