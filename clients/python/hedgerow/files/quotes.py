"""Read option quotes on one underlying."""

import datetime
from typing import Any, NamedTuple, Unpack

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hedgerow.files.loading import PathLike, load_table
from hedgerow.files.parsing import make_key
from hedgerow.files.positions import EXPIRY_ALIASES, STRIKE_ALIASES
from hedgerow.files.table import ReadOptions, Table

_YEARS = "years t tau yearstoexpiry yearstomaturity expiryyears maturityyears tenoryears"
_DAYS = "days dte daystoexpiry daystoexpiration daystomaturity expirydays maturitydays tenordays"
_EXPIRY = f"{EXPIRY_ALIASES} | {_YEARS} | {_DAYS} | tenor ttm timetoexpiry timetomaturity"
_RIGHT = "right cp pc callput putcall cpflag optiontype | type"
_PRICE = "price premium optionprice | mid midprice mark"
_VOLATILITY = "impliedvolatility impliedvol implvol iv ivol | volatility vol"
_BID, _ASK, _LAST = "bid bidprice bestbid", "ask askprice offer bestask bestoffer", "last lastprice close settle"
_SPOT = "spot spotprice underlyingprice underlyinglast stockprice"
_DATE = "quotedate asof asofdate valuationdate | date tradedate"
_RIGHTS = {"c": "call", "call": "call", "calls": "call", "p": "put", "put": "put", "puts": "put"}
_DAYS_PER_YEAR, _MAX_YEARS, _MAX_VOLATILITY = 365, 30, 5


class Quotes(NamedTuple):
    """Option quotes in file order, as [quotes]. One of `prices` and `volatilities` (fractions) is None.

    `years` is the time to expiry, and `rows` holds the row numbers in the file.
    """

    years: NDArray[np.float64]
    strikes: NDArray[np.float64]
    rights: list[str]
    prices: NDArray[np.float64] | None
    volatilities: NDArray[np.float64] | None
    spot: float | None
    date: datetime.date | None
    rows: list[int]


def read_quotes(path: PathLike, *, as_of: datetime.date | None = None, **options: Unpack[ReadOptions]) -> Quotes:
    """Read option quotes. `years` is ACT/365 from the file's quote date, or from `as_of` if it has none."""
    table = load_table(path, [_EXPIRY, STRIKE_ALIASES, _RIGHT, f"{_PRICE} {_BID} {_VOLATILITY} {_LAST}"], options)
    expiry, strike, right = (table.require_column(names) for names in (_EXPIRY, STRIKE_ALIASES, _RIGHT))
    rights = pl.Series([_RIGHTS.get(make_key(text or "")) for text in table.get_texts(right)], dtype=pl.String)
    table.reject_cells(rights.is_null(), right, "is not call or put")
    spot: Any = None
    if (column := table.find_column(_SPOT)) is not None:
        filled = table.filter_rows(table.get_cells(column).is_not_null())
        spot = _require_constant(filled, column, filled.parse_positive(column)).first()
    if (column := table.find_column(_DATE)) is not None:
        filled = table.filter_rows(table.get_cells(column).is_not_null())
        dates = _require_constant(filled, column, filled.parse_dates(column))
        if as_of:
            filled.reject_cells(dates != as_of, column, f"differs from as_of, {as_of}")
        as_of = dates[0] if len(dates) else as_of
    if (column := table.find_column("underlying underlyingsymbol")) is not None:
        _require_constant(table, column, table.get_names(column))
    prices, volatilities = (None if values is None else values.to_numpy() for values in _read_values(table))
    years, strikes = _read_years(table, expiry, as_of).to_numpy(), table.parse_positive(strike).to_numpy()
    return Quotes(years, strikes, rights.to_list(), prices, volatilities, spot, as_of, [*map(int, table.row_numbers)])


def _require_constant(table: Table, column: int, values: pl.Series) -> pl.Series:
    if len(values):
        message = f"differs from row {table.row_numbers[0]}, but all rows must agree"
        table.reject_cells(values.ne_missing(values[0]), column, message)
    return values


def _read_years(table: Table, column: int, as_of: datetime.date | None) -> pl.Series:
    name = make_key(table.headers[column])
    if name in _DAYS.split():
        return table.parse_positive(column) / _DAYS_PER_YEAR
    if name in _YEARS.split():
        years = table.parse_positive(column)
        table.reject_cells(years > _MAX_YEARS, column, f"exceeds {_MAX_YEARS} years; is it in days?")
        return years
    if not table.is_date(column).any():
        years = table.parse_positive(column)
        if (years == years.round()).all() or (years > _MAX_YEARS).any():
            table.raise_error("may be in years or in days; name it years or days, or write dates", column=column)
        return years
    dates = table.parse_dates(column)
    if as_of is None:
        table.raise_error("has dates, but the quote date is unknown; add its column, or set as_of", column=column)
    table.reject_cells(dates <= as_of, column, f"is not after the quote date, {as_of}")
    return (dates - as_of).dt.total_days() / _DAYS_PER_YEAR


def _read_values(table: Table) -> tuple[pl.Series | None, pl.Series | None]:
    """Return (prices, volatilities), one of them None. The last trade has the lowest priority: it may be stale."""
    if (price := table.find_column(_PRICE)) is not None:
        return table.parse_positive(price), None
    if table.find_column(_BID) is not None or table.find_column(_ASK) is not None:
        bid, ask = table.require_column(_BID), table.require_column(_ASK)
        bids, asks = table.parse_floats(bid), table.parse_positive(ask)
        table.reject_cells((bids < 0) | (bids > asks), bid, "must be from zero up to the ask")
        return (bids + asks) / 2, None
    if (column := table.find_column(_VOLATILITY)) is not None:
        if make_key(table.headers[column]) == "vol" and table.find_columns(_LAST):
            table.raise_error("may be the volume or the volatility; name it volume or iv", column=column)
        return None, _read_volatilities(table, column)
    if (price := table.find_column(_LAST)) is None:
        table.raise_error(f"has no column named price, bid and ask, or implied volatility; {table.describe_columns()}")
    return table.parse_positive(price), None


def _read_volatilities(table: Table, column: int) -> pl.Series:
    values, is_percent = table.parse_positive(column, percent=True), table.get_texts(column).str.ends_with("%")
    if not is_percent.any() and (values > _MAX_VOLATILITY).all():
        return values / 100
    limit = 1 if "%" in table.headers[column] or is_percent.any() else _MAX_VOLATILITY
    table.reject_cells(~is_percent & (values > limit), column, "may be a percentage or a fraction; write 20% or 0.2")
    return values
