"""Reject a positions file whose unread columns specify contract terms that would change a valuation."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

import polars as pl

from hedgerow.files.parsing import make_key
from hedgerow.files.table import Table

PATH_DEPENDENT_KINDS = ("asian", "barrier", "lookback", "variance_swap")
"""The kinds whose value depends on every price since their start."""

_ZERO, _NO = r"[$€£¥]?0([.,]0*)? ?%?", "no?|false|none"
_ONE = r"1([.,]0*)?|100([.,]0*)? ?%"


class _Term(NamedTuple):
    """An unsupported contract term.

    The pattern `header` matches a column's key, and `default` a lower-case cell that agrees with the contract as it is
    priced. The term affects the positions of `kinds`, or every option if that is empty.
    """

    description: str
    header: str
    default: str = f"{_NO}|{_ZERO}"
    kinds: Collection[str] = ()


_TERMS = (
    _Term(
        "a start or an observation schedule",
        r".*(start|begin|effective|inception|observ|monitor|schedule|frequency|window).*|from(date)?|(obs|freq).*",
        f"daily|{_NO}",
        (*PATH_DEPENDENT_KINDS, "forward_start"),
    ),
    _Term(
        "averaging or past fixings",
        r".*(averaging|fixing|asian|lookback|reset|sofar).*"
        r"|(avg|average)(start|end|from|to|begin|date|days|period|window|type|method|freq).*",
        f"arithmetic|daily|{_NO}|{_ZERO}",
    ),
    _Term(
        "the path so far",
        r".*(running|accrued|reali[sz]ed(var|vol)).*|(current|past)?(avg|average|mean)(todate)?|reali[sz]ed"
        r"|(current|observed)?(max(imum)?|min(imum)?|highest|lowest|extreme)(spot|price|level|todate)?",
        f"arithmetic|{_NO}|{_ZERO}",
        PATH_DEPENDENT_KINDS,
    ),
    _Term(
        "a barrier or a barrier event",
        r".*(knock|barrier|touch|breach|trigger|autocall).*|(ko|ki|hit|activated)(level|price|flag|date|event)?",
        f"daily|discrete|live|alive|active|(un|not )(touched|knocked|hit|breached|triggered)|{_NO}|{_ZERO}",
    ),
    _Term("a rebate or a coupon", r".*(rebate|coupon).*"),
    _Term("a notional", r".*(notional|nominal).*|(face|principal|vega|variance)(amount|value)|varianceunits"),
    _Term("a payout", r".*payout.*|(payoff|digital|binary)(amount|value)", f"{_ONE}|{_NO}"),
    _Term("a payout", r"cash(amount)?|payment|amount", _ONE, ("digital",)),
    _Term(
        "a cap or a floor",
        r"(vol|var|variance|payoff|price|local|global|upper|lower)?(cap(ped)?|floor(ed)?)(level|price|rate|multiple)?",
    ),
    _Term("a participation rate", r".*participation.*|leverage(factor)?|gearing|(conversion)?ratio", f"{_ONE}|{_NO}"),
    _Term("a second strike or underlying", r".*strike.*|k\d|(underlying|ticker|asset)\d|secondunderlying"),
    _Term("basket weights", r".*weight.*", kinds=("basket", "max")),
    _Term("a currency conversion", r".*quanto.*|compo(site)?|fixedfx(rate)?"),
    _Term(
        "a settlement other than at the close on expiry",
        r"(settlement|delivery)(type|style|method|time|lag|delay)?|settle(type|style|method|time)|ampm",
        # A number in a column named "Settlement" is a settlement price.
        rf"(cash|physical(ly)?|c|p|pm|close)([ -](settled|settlement|delivery))?|\d+[.,]\d+(e0)?|{_NO}|{_ZERO}",
    ),
    _Term("a deferred payment", r"pay(ment)?(date|lag|delay)"),
    _Term("a restriction on exercise", r"(first|earliest)exercise.*|exercise(date|start|from|window).*|lockout.*"),
    _Term("an exercise or a termination", r"exercised|assigned|terminated|cancell?ed|deliverables?"),
    _Term(
        "that the position has ended or was knocked",
        r"(trade|position|deal)?(status|state)",
        r"(?!knock|ko$|ki$|touched|triggered|closed|cancel|expired|exercised|assigned|terminated|matured|unwound).*",
    ),
)
# Computed values and trade economics, such as "Delta Notional" and "Distance to Barrier".
_INFORMATIONAL = re.compile(r"delta|gamma|theta|pnl|distance|prob|commission|fee|premium|market|moneyness")
_SIZE_HEADER = r".*(multiplier|percontract|perlot).*|(trading|contract|lot)?(size|units?)|shares|lots?"
_CONTRACT_SIZE = _Term("a contract size under a name other than multiplier", _SIZE_HEADER, _ONE)
_CURRENCY = re.compile(r"(?!base|account|report).*(currency|ccy).*|curr?|crncy")
_IDENTIFIER = re.compile(r"(instrument|security|company|stock)?(name|id|description|code)?|isin|cusip|sedol|ric|conid")


def reject_unsupported_terms(table: Table, unread_columns: list[int], entries: list[dict[str, Any]]) -> None:
    """Raise InvalidInputError for the first cell of `unread_columns` that would change one of `entries`."""
    headers = {column: make_key(table.headers[column]) for column in unread_columns}
    headers = {column: header for column, header in headers.items() if not _INFORMATIONAL.search(header)}
    options = [entry for entry in entries if entry["kind"] != "stock"]
    terms = _TERMS if any("multiplier" in entry for entry in options) else (*_TERMS, _CONTRACT_SIZE)
    for column, header in headers.items():
        for term in (term for term in terms if re.fullmatch(term.header, header)):
            kinds = term.kinds or {entry["kind"] for entry in options}
            rows = _select_filled(table, column, [entry["kind"] in kinds for entry in entries])
            differs = pl.Series([not re.fullmatch(term.default, text.lower()) for text in rows.get_texts(column)])
            message = f"specifies {term.description}, which is not supported; remove the column to ignore it"
            rows.reject_cells(differs.cast(pl.Boolean), column, message)
    _require_one_currency(table, [column for column in headers if _CURRENCY.fullmatch(headers[column])], entries)
    for column in (column for column in headers if _IDENTIFIER.fullmatch(headers[column])):
        is_unnamed_stock = [entry["kind"] == "stock" and "underlying" not in entry for entry in entries]
        if len(rows := _select_filled(table, column, is_unnamed_stock)):
            names = rows.get_names(column)
            rows.reject_cells(names != names[0], column, f"differs from row {rows.row_numbers[0]}; add a ticker column")


def _require_one_currency(table: Table, columns: list[int], entries: list[dict[str, Any]]) -> None:
    """Require one currency for the options and the shares of their underlyings; other shares are not added to them."""
    underlyings = {entry.get("underlying") for entry in entries if entry["kind"] != "stock"}
    first_currency = None
    for column in columns:
        if len(rows := _select_filled(table, column, [entry.get("underlying") in underlyings for entry in entries])):
            currencies = rows.get_texts(column).str.to_uppercase()
            first_currency = first_currency or currencies[0]
            message = f"is a second currency beside {first_currency}, which is not supported; use one for each file"
            rows.reject_cells(currencies != first_currency, column, message)


def _select_filled(table: Table, column: int, is_candidate: list[bool]) -> Table:
    rows = table.filter_rows(pl.Series(is_candidate))
    return rows.filter_rows(rows.has_value(column))
