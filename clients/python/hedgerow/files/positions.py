"""Read a positions file as the entries of a study's book."""

import datetime
import re
from collections import defaultdict
from typing import Any, Unpack

import polars as pl

from hedgerow.errors import InvalidInputError
from hedgerow.files.loading import PathLike, load_table
from hedgerow.files.parsing import NOT_APPLICABLE, find_similar_ticker, make_key
from hedgerow.files.table import ReadOptions, Table
from hedgerow.files.unsupported_terms import PATH_DEPENDENT_KINDS, reject_unsupported_terms

STRIKE_ALIASES = "strike strikeprice exerciseprice k"
EXPIRY_ALIASES = "expiry expiration maturity expirydate expirationdate maturitydate expdate exdate exp expires"

_QUANTITY = "quantity qty position pos contracts netquantity netqty netposition | lots units shares size amount"
_SIDE = "side buysell bs longshort ls direction | action"
_DESCRIPTIONS = (
    "kind type style right cp pc callput putcall callorput putorcall cpflag optiontype opttype optionstyle exercise "
    "exercisestyle exercisetype product producttype payoff instrumenttype securitytype sectype assettype "
    "knock barriertype"
)
_FIELDS = {
    "underlying": "underlying underlyings underlier underlyingsymbol underlyingticker | ticker symbol | stock asset",
    "strike": STRIKE_ALIASES,
    "expiry": EXPIRY_ALIASES,
    "multiplier": "multiplier mult contractsize contractmultiplier lotsize pointvalue",
    "barrier": "barrier barrierlevel",
    "start": "start startdate strikedate",
    "moneyness": "moneyness",
    "weights": "weights",
    "exercise_dates": "exercisedates exerciseschedule",
}
# The required and the optional keys of each kind, in addition to underlying, multiplier and expiry.
_KINDS = {
    **dict.fromkeys(("european", "american", "digital", "asian", "max"), ("right strike", "")),
    "bermudan": ("right strike exercise_dates", ""),
    "barrier": ("right strike barrier knock", ""),
    "lookback": ("right", "strike"),
    "forward_start": ("right start", "moneyness"),
    "variance_swap": ("", "strike"),
    "basket": ("right strike", "weights"),
    "stock": ("", ""),
}
_KIND_LIST = ", ".join(_KINDS)
_STYLES = ("european", "american", "bermudan")
_SIGNS = {
    **dict.fromkeys("buy b bought bot long l".split(), 1),
    **dict.fromkeys("sell s sold sld short written".split(), -1),
}
_KEYWORDS = {
    **{make_key(kind): ("style" if kind in _STYLES else "kind", kind) for kind in _KINDS},
    **{word: ("right", right) for right in ("call", "put") for word in (right, right + "s", right[0])},
    **{word: ("style", style) for style in _STYLES[:2] for word in (style[0], style[:2], style[:4])},
    **dict.fromkeys("stk equity share shares etf spot underlying".split(), ("kind", "stock")),
    **dict.fromkeys("option options opt vanilla equityoption stockoption indexoption".split(), ("class", "option")),
    **{
        spelling: ("knock", f"{direction}_and_{effect}")
        for direction in ("up", "down")
        for effect in ("in", "out")
        for spelling in (f"{direction}and{effect}", direction + effect, direction[0] + effect[0])
    },
    "straddle": ("right", "straddle"),
    "binary": ("kind", "digital"),
    "varswap": ("kind", "variance_swap"),
    "bestof": ("kind", "max"),
}
_KINDS_WITH_START = ("forward_start", *PATH_DEPENDENT_KINDS)
_CONTRACT_COUNTS = ("contracts", "lots")
# What follows the root in an option's symbol, as in "ABC   240621C00105000" or "ABC 06/21/2024 105.00 C".
_SYMBOL_TERMS = re.compile(r"\s*\d{6}[CP][\d.]+$|\s+\d+[/-]\d+[/-]\d+\s.*")
_MAX_DATE_INDEX = 5000


def read_positions(
    path: PathLike, *, style: str | None = None, as_of: datetime.date | None = None, **options: Unpack[ReadOptions]
) -> list[dict[str, Any]]:
    """Return each row as a `[[book]]` entry, or with the kind "stock", with its row number as `row`.

    A date is a `datetime.date` or an integer date index. `style` is the default for calls and puts whose row specifies
    none. A path-dependent position keeps a calendar date as its `start`, which a study accepts only if it is date 0.
    For other kinds a start is the trade date: it is ignored, unless it is after `as_of`, which is an error.
    """
    if style not in (None, *_STYLES[:2]):
        raise InvalidInputError("style", f"must be european or american, not {style!r}")
    table = load_table(path, [_QUANTITY, _SIDE, _DESCRIPTIONS, *_FIELDS.values()], options)
    quantity, side = table.require_column(_QUANTITY), table.find_column(_SIDE)
    descriptions = table.find_columns(_DESCRIPTIONS)
    columns = {field: table.find_column(names) for field, names in _FIELDS.items()}
    underlying = columns.pop("underlying")
    ticker_columns = [] if underlying is None else [*dict.fromkeys([underlying, *table.find_columns("ticker symbol")])]
    unread = table.find_unused([quantity, side, *descriptions, *ticker_columns, *columns.values()])
    _reject_misnamed(table, unread, _SIGNS if side is None else {})
    for description in descriptions:
        table.get_cells(description)  # Raises for an error cell.
    entries = [_parse_entry(table, index, descriptions, style) for index in range(len(table))]
    for entry, signed_quantity in zip(entries, _read_quantities(table, quantity, side), strict=True):
        entry["quantity"] = signed_quantity
    kinds = pl.Series([entry["kind"] for entry in entries])
    if columns["multiplier"] is None and make_key(table.headers[quantity]) in _CONTRACT_COUNTS:
        for index in (kinds != "stock").arg_true():
            message = "counts contracts, but no column gives their size; add a multiplier column, such as 100"
            table.raise_error(message, index, quantity)
    _add_underlyings(table, ticker_columns, entries)
    for field, column in columns.items():
        values = {} if column is None else _read_field(table, field, column, kinds)
        for index, entry in enumerate(entries):
            if entry["row"] in values:
                entry[field] = values[entry["row"]]
            elif field in _KINDS[entry["kind"]][0].split():
                table.raise_error(f"a position of the kind {entry['kind']} needs its {field}", index, column)
    reject_unsupported_terms(table, unread, entries)
    if (start := columns["start"]) is not None:
        ignored = table.clear_errors(start).filter_rows(~kinds.is_in(_KINDS_WITH_START))
        if as_of and len(dated := ignored.filter_rows(ignored.is_date(start))):
            message = f"is after {as_of}; only a forward start can begin later"
            dated.reject_cells(dated.parse_dates(start) > as_of, start, message)
        if ignored.get_cells(start).is_not_null().any():
            unread.append(start)
    for entry in entries:
        if entry["kind"] in ("basket", "max") and "underlying" in entry:
            entry["underlyings"] = [name.strip() for name in re.split("[;|,]", entry.pop("underlying"))]
    table.warn_unread(unread)
    return entries


def _add_underlyings(table: Table, columns: list[int], entries: list[dict[str, Any]]) -> None:
    """Set each `underlying` from the first of `columns` that is non-empty in its row.

    Brokers leave the underlying of a stock empty, and give its ticker as the symbol.
    """
    for column in columns:
        pending = [entry for entry in entries if "underlying" not in entry]
        names = table.filter_rows(pl.Series(["underlying" not in entry for entry in entries])).get_names(column)
        for entry, name in zip(pending, names, strict=True):
            if name and name not in ("-", "--"):
                entry["underlying"] = name if column == columns[0] else _SYMBOL_TERMS.sub("", name)
    named = [(index, entry) for index, entry in enumerate(entries) if "underlying" in entry]
    option_tickers = sorted({entry["underlying"] for _, entry in named if entry["kind"] != "stock"})
    for index, entry in named:
        if entry["kind"] == "stock" and (similar := find_similar_ticker(entry["underlying"], option_tickers)):
            message = f"holds {entry['underlying']!r}, which may be the options' {similar!r}; use one spelling"
            table.raise_error(message, index)


def _reject_misnamed(table: Table, unread: list[int], signs: dict[str, int]) -> None:
    """Reject an `unread` column that contains sides or kinds, because ignoring it would change the positions."""
    for column in unread:
        words = set(map(make_key, table.clear_errors(column).get_texts(column).drop_nulls().unique()))
        if words and words <= signs.keys():
            table.raise_error("appears to contain sides (buy or sell); name it side, or remove it", column=column)
        if words & {make_key(kind) for kind in _KINDS if kind != "stock"} and words <= _KEYWORDS.keys():
            table.raise_error("appears to contain position kinds; name it kind, or remove it", column=column)


def _parse_entry(table: Table, index: int, columns: list[int], style: str | None) -> dict[str, Any]:
    """Return the entry for row `index` with its kind, right and knock, parsed from words in one or more `columns`."""
    parsed: dict[str, str] = {}
    for column in columns:
        if (cell := table.frame[index, column]) is None or (text := str(cell)).lower() in NOT_APPLICABLE:
            continue
        words = [make_key(word) for word in re.split(r"[\W_]+", text) if word]
        while words:
            length = next((n for n in (3, 2, 1) if "".join(words[:n]) in _KEYWORDS), None)
            if length is None:
                table.raise_error(f"{text[:60]!r} is not call, put, straddle or one of {_KIND_LIST}", index, column)
            (field, value), words = _KEYWORDS["".join(words[:length])], words[length:]
            if parsed.setdefault(field, value) != value:
                table.raise_error(f"specifies both {parsed[field]} and {value}", index, column)
    vanilla_kind = parsed.get("style", style if "right" in parsed else None)
    kind = parsed.get("kind", "barrier" if "knock" in parsed else vanilla_kind)
    if kind is None and "right" in parsed:
        table.raise_error("has no style (european or american); add a style column, or set style", index)
    if kind is None:
        table.raise_error("has no kind; add a type column with call, put or stock", index)
    required = _KINDS[kind][0].split()
    compatible = {} if kind == "stock" else {"style": (kind, "european"), "class": ("option",)}
    for field, value in parsed.items():
        if field not in ("kind", *required) and value not in compatible.get(field, ()):
            table.raise_error(f"specifies both {kind} and {value}, which is not supported", index)
    for field, example in (("right", "call or put"), ("knock", "up and out")):
        if field in required and field not in parsed:
            table.raise_error(f"a position of the kind {kind} needs its {field}, such as {example}", index)
    entry = {"row": int(table.row_numbers[index]), "kind": kind}
    return entry | {field: parsed[field] for field in ("right", "knock") if field in parsed}


def _read_quantities(table: Table, quantity: int, side: int | None) -> pl.Series:
    """Return the quantities, negative for a short position."""
    amounts = table.parse_floats(quantity)
    if side is None:
        return amounts
    signs = pl.Series([_SIGNS.get(make_key(text or "")) for text in table.get_texts(side)], dtype=pl.Int8)
    table.reject_cells(signs.is_null(), side, "is not buy, sell, long or short")
    if (amounts < 0).any():
        message = "disagrees with its side; write every quantity unsigned, or every sold one negative"
        table.reject_cells(amounts * signs < 0, quantity, message)
    return amounts.abs() * signs


def _read_field(table: Table, field: str, column: int, kinds: pl.Series) -> dict[int, Any]:
    """Return the values of `field` by row number, for the rows that specify it."""
    is_required = field in ("multiplier", "expiry")  # An empty cell is more likely an omission than the default.
    if is_required:
        applies = kinds != "stock"
    elif field == "start":
        applies = kinds.is_in(_KINDS_WITH_START)
    else:
        applies = pl.Series([field in " ".join(_KINDS[kind]).split() for kind in kinds])
    table = table.clear_errors(column, kinds == "stock" if field == "barrier" else ~applies)
    has_value = table.has_value(column)
    if is_required:
        table.reject_cells(applies & ~has_value, column, "must be filled in for an option")
    if field in ("strike", "barrier") and "%" in table.headers[column]:
        table.reject_cells(has_value & applies, column, f"is a percentage, but the {field} must be an absolute level")
    if field not in ("start", "moneyness"):  # Sheets also use these names for the trade date and for a computed ratio.
        is_default = table.get_texts(column).str.contains(rf"^{int(field == 'multiplier')}([.,]0*)?$")
        table.reject_cells(has_value & ~applies & ~is_default, column, "does not apply to this kind; leave it empty")
    subset = table.filter_rows(has_value & applies)
    if field in ("weights", "exercise_dates"):
        subset, lists = subset.explode_lists(column, ";|" if field == "weights" else ";|,"), defaultdict(list)
        items = subset.parse_floats(column) if field == "weights" else _read_dates(subset, column)
        for row, item in zip(subset.row_numbers, items, strict=True):
            lists[row].append(item)
        return lists
    if field == "start":
        return _read_starts(subset, column, kinds.filter(has_value & applies))
    if field == "expiry":
        return dict(zip(subset.row_numbers, _read_dates(subset, column), strict=True))
    numbers = subset.parse_floats(column) if field == "strike" else subset.parse_positive(column, field == "moneyness")
    return dict(zip(subset.row_numbers, numbers, strict=True))


def _read_starts(table: Table, column: int, kinds: pl.Series) -> dict[int, Any]:
    """Return each `start` by row number. The date index 0 of a path-dependent position is omitted."""
    starts = {}
    for index, (row, kind, start) in enumerate(zip(table.row_numbers, kinds, _read_dates(table, column), strict=True)):
        if kind == "forward_start" or not isinstance(start, int):
            starts[row] = start
        elif start:
            table.raise_error(f"is date {start}, but the kind {kind} must start at date 0", index, column)
    return starts


def _read_dates(table: Table, column: int) -> list[Any]:
    """Parse each cell as an integer date index or as a calendar date."""
    is_index = table.get_texts(column).str.contains(r"^[0-9]{1,4}([.,]0{1,2})?$").fill_null(False)
    indexed = table.filter_rows(is_index)
    numbers = indexed.parse_floats(column)
    indexed.reject_cells(numbers > _MAX_DATE_INDEX, column, f"is past the last date number, {_MAX_DATE_INDEX}")
    sources = {True: iter(numbers.cast(pl.Int64)), False: iter(table.filter_rows(~is_index).parse_dates(column))}
    return [next(sources[flag]) for flag in is_index]
