"""The rows of a positions file, and the matching of their tickers to a study's underlyings."""

import datetime
from collections.abc import Sequence

from hedgerow.desk.input_files import format_location, get_reader_options
from hedgerow.errors import InvalidInputError
from hedgerow_protos.forms import Fields


def read_options_and_stock(files: Fields, as_of: datetime.date | None = None) -> tuple[list[Fields], list[Fields]]:
    """Read `files["positions"]`, and return its option rows and its stock rows."""
    from hedgerow.files import read_positions

    rows = read_positions(files["positions"], style=files.get("style"), as_of=as_of, **get_reader_options(files))
    return [row for row in rows if row["kind"] != "stock"], [row for row in rows if row["kind"] == "stock"]


def list_tickers(items: Sequence[Fields]) -> list[str]:
    """Return the distinct underlyings of `items`, ignoring case, each in its first spelling."""
    tickers = [name for item in items for name in item.get("underlyings") or [item.get("underlying")] if name]
    return list({str(name).casefold(): str(name) for name in reversed(tickers)}.values())[::-1]


def match_ticker_case(item: Fields, names: Sequence[str]) -> Fields:
    """Return `item` with its underlyings in the letter case of `names`."""
    by_casefold = {name.casefold(): name for name in names}
    item = item | {key: by_casefold.get(str(item[key]).casefold(), item[key]) for key in item.keys() & {"underlying"}}
    return item | {
        key: [by_casefold.get(str(name).casefold(), name) for name in item[key]]
        for key in item.keys() & {"underlyings"}
        if isinstance(item[key], list)
    }


def select_modelled_stock(files: Fields, stock: list[Fields], tickers: Sequence[str]) -> tuple[list[Fields], list[str]]:
    """Return the rows of `stock` that are in `tickers`, in that letter case, and a warning for each other row."""
    rows, messages = [match_ticker_case(row, tickers) for row in stock], []
    unmodelled = [row for row in rows if "underlying" in row and row["underlying"] not in tickers]
    for row in rows:
        location = format_location(files["positions"], row["row"])
        if "underlying" not in row and (unmodelled or len(tickers) > 1):
            raise InvalidInputError(location, "names no ticker, but there are several stocks; fill it in")
        if row in unmodelled:
            from hedgerow.files.parsing import find_similar_ticker

            if similar := find_similar_ticker(row["underlying"], tickers):
                raise InvalidInputError(location, f"holds {row['underlying']!r}, which may be the study's {similar!r}")
            cause = f"{row['quantity']:g} shares of {row['underlying']} are left out"
            messages.append(f"{location}: {cause}, as the study models only {', '.join(tickers)}.")
    return [row for row in rows if row not in unmodelled], messages
