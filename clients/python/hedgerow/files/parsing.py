"""Parse column names, localized numbers and dates."""

import contextlib
import datetime
import re
import unicodedata
from collections.abc import Collection
from typing import Literal

import polars as pl

DecimalMark = Literal[".", ","]
DateOrder = Literal["dmy", "mdy"]
_MonthDay = tuple[int, int]

AMBIGUOUS_NUMBER = r"^-?[1-9][0-9]{0,2}[.,][0-9]{3}%?$"
NOT_APPLICABLE = ["-", "--", "n/a", "na"]
ERROR_TEXT = r"^(#(N/[AD].*|NV|\S+[!?]|#+|GETTING_DATA)|Err:\d+)$"
"""A spreadsheet's error values in any language, such as #REF! and #NV, and Bloomberg's "#N/A Field Not Applicable"."""
UNCALCULATED = "#UNCALCULATED!"
"""The error text that replaces the placeholder result of a formula that was never calculated."""

_CURRENCY_SUFFIX = re.compile(r"[(\[]\s*(usd|eur|gbp|chf|jpy|cad|aud|[$€£¥])\s*[)\]]")
_TIME = re.compile(r"[T ]\d{1,2}:\d\d(:\d\d(\.\d+)?)? ?([AP]M)? ?(Z|UTC|[+-]\d\d:?\d\d)?$", re.IGNORECASE)
_MONTHS = "january february march april may june july august september october november december".split()


def make_key(text: str) -> str:
    """Return `text` in lower case, without whitespace, punctuation or a bracketed currency."""
    return re.sub(r"[\W_]", "", _CURRENCY_SUFFIX.sub("", unicodedata.normalize("NFKC", text).casefold()))


def find_similar_ticker(ticker: str, known: Collection[str]) -> str | None:
    """Return a ticker of `known` that differs from `ticker` only in punctuation or an affix, as ABC from ABC US."""

    def get_keys(text: str) -> set[str]:
        return {make_key(text), *map(make_key, re.split(r"[\s.:]+", text.rpartition(":")[2])[:1])}

    if ticker.casefold() in map(str.casefold, known):
        return None
    return next((n for n in known if make_key(n) in get_keys(ticker) or make_key(ticker) in get_keys(n)), None)


def is_error_text(text: str) -> bool:
    """Return whether `text` is a spreadsheet error value."""
    return re.match(ERROR_TEXT, text) is not None


def format_cell_reference(row: int, column: int) -> str:
    """Format zero-based indices in A1 notation."""
    letters = ""
    while column >= 0:
        letters, column = chr(ord("A") + column % 26) + letters, column // 26 - 1
    return f"{letters}{row + 1}"


def strip_currency(cells: pl.Series) -> pl.Series:
    """Remove currency symbols, and rewrite each negative notation as a leading hyphen."""
    cells = cells.str.normalize("NFKC").str.replace("\u2212", "-", literal=True)
    cells = cells.str.replace(r"^([-+(]?)[$€£¥] ?| ?[$€£¥]$", "${1}").str.strip_prefix("+")
    return cells.str.replace(r"^\((.*)\)$|^(.+)-$", "-${1}${2}")


def parse_numbers(stripped: pl.Series, decimal: DecimalMark) -> pl.Series:
    """Parse the output of `strip_currency` with the mark `decimal`. Invalid cells are null; "%" is dropped."""
    group = r"[, '\u2019]" if decimal == "." else r"[. '\u2019]"
    integer_part = rf"([0-9]*|[1-9][0-9]{{0,2}}({group}[0-9]{{3}})+)"
    is_valid = stripped.str.contains(rf"^-?{integer_part}([{decimal}][0-9]*)?([eE][-+]?[0-9]+)? ?%?$")
    digits = stripped.str.replace_all(f"{group}|%", "").str.replace(",", ".", literal=True)
    return digits.cast(pl.Float64, strict=False).set(~is_valid.fill_null(False), None)


def detect_decimals(stripped: pl.Series) -> set[DecimalMark]:
    """Return each decimal mark for which some cell is a number with that mark but not with the other."""
    stripped = stripped.filter(~stripped.str.ends_with("e0"))  # Numeric workbook cells have no locale.
    point, comma = (parse_numbers(stripped, mark).is_not_null() for mark in (".", ","))
    evidence: dict[DecimalMark, pl.Series] = {".": point & ~comma, ",": comma & ~point}
    return {mark for mark, is_exclusive in evidence.items() if is_exclusive.any()}


def parse_date(text: str) -> dict[DateOrder, datetime.date]:
    """Return the date for each day and month order in which `text` is valid. A time of day is dropped."""
    text = _TIME.sub("", unicodedata.normalize("NFKC", text)).strip().casefold()
    if match := re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)|((?:19|20)\d\d)(\d\d)(\d\d)", text):
        year, month, day = filter(None, match.groups())
        return _build_dates(year, (int(month), int(day)))
    # Hyphens require a four-digit year, because a two-digit year could also be the first field.
    if match := re.fullmatch(r"(\d\d?)([/.]|-(?=\d+-\d{4}))(\d\d?)\2(\d{4}|\d\d)", text):
        first, second = int(match[1]), int(match[3])
        return _build_dates(match[4], (second, first), None if match[2] == "." else (first, second))
    for pattern in (
        r"(?P<day>\d\d?)[-/. ]*(?P<month>[a-z]{3,})[-/., ]*(?P<year>\d{4}|\d\d)",
        r"(?P<month>[a-z]{3,})[-/. ]*(?P<day>\d\d?)[-/, ]+(?P<year>\d{4}|\d\d)",
        r"(?P<year>\d{4})[-/ ](?P<month>[a-z]{3,})[-/ ](?P<day>\d\d?)",
    ):
        if match := re.fullmatch(pattern, text):
            month = next((n for n, name in enumerate(_MONTHS, 1) if name.startswith(match["month"])), 0)
            return _build_dates(match["year"], (month, int(match["day"])))
    return {}


def _build_dates(digits: str, dmy: _MonthDay, mdy: _MonthDay | None = None) -> dict[DateOrder, datetime.date]:
    """Return the valid dates in the year `digits`, given each order's (month, day). `mdy` defaults to `dmy`."""
    year = int(digits) if len(digits) == 4 else datetime.datetime.strptime(digits, "%y").year
    dates: dict[DateOrder, datetime.date] = {}
    candidates: dict[DateOrder, _MonthDay] = {"dmy": dmy, "mdy": mdy or dmy}
    for order, (month, day) in candidates.items():
        with contextlib.suppress(ValueError):
            dates[order] = datetime.date(year, month, day)
    return dates
