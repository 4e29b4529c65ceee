"""Read a price history."""

from collections.abc import Sequence
from typing import NamedTuple, Unpack

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hedgerow.files.grid import Grid
from hedgerow.files.loading import PathLike, load_table
from hedgerow.files.parsing import make_key
from hedgerow.files.table import ReadOptions, Table

_DATE = "date tradedate pricedate asof asofdate observationdate datetime | timestamp day time | indexlevel0 index"
_NAME = "ticker symbol | name underlying asset instrument security"
_ADJUSTED_CLOSE, _CLOSE = "adjclose adjustedclose", "close closelast closeprice closingprice pxlast"
_OTHER_PRICE = "price last settle value level spot"
_PRICE = f"{_ADJUSTED_CLOSE} | {_CLOSE} | {_OTHER_PRICE}"
_TRADED_PRICE = f"{_CLOSE} | {_ADJUSTED_CLOSE} | {_OTHER_PRICE}"
_SPLIT = "stocksplits splits split splitratio splitfactor splitcoefficient"
_OHLC = f"open high low volume {_ADJUSTED_CLOSE} {_SPLIT}"
_UTC_AFTERNOON = r"[T ](1[2-9]|2[0-3]):[\d:.]+ ?(Z|UTC|\+00:?00)$"
_SATURDAY, _SUNDAY = 6, 7


class Prices(NamedTuple):
    """Ascending `dates`, and for each name in `series` a positive price on each of them, as [dates]."""

    dates: NDArray[np.datetime64]
    series: dict[str, NDArray[np.float64]]


def read_prices(
    path: PathLike, column: str | Sequence[str] | None = None, *, traded: bool = False, **options: Unpack[ReadOptions]
) -> Prices:
    """Read a price history in wide, long or OHLC format.

    `column` selects columns, or names in a long-format file. A single column such as Close is named after the file.
    Prices are adjusted for splits and dividends as far as the file allows; with `traded` they are each day's unadjusted
    close.
    """
    table = load_table(path, [_DATE], options)
    has_index = not table.headers[0] and table.find_column(_DATE) is None and table.is_date(0).any()
    date, name = 0 if has_index else table.require_column(_DATE), table.find_column(_NAME)
    selection = [column] if isinstance(column, str) else list(column or ())
    if name is not None:
        return _read_long_format(table, date, name, selection, traded)
    if selection:
        columns = [_require_named(table, index) for index in selection]
    elif table.find_columns(_OHLC) and table.find_column(_PRICE) is not None:
        columns = [table.require_column(_TRADED_PRICE if traded else _PRICE)]
        table.warn_unread(table.find_unused([date, *table.find_columns(f"{_PRICE} {_OHLC}")]))
    else:
        columns = [index for index in table.find_unused([date]) if table.get_texts(index).str.contains(r"\d").any()]
        if not columns:
            table.raise_error(f"has no column of prices; {table.describe_columns()}")
        table.warn_unread(table.find_unused([date, *columns]))
    names = [table.headers[index] for index in columns]
    if duplicates := [index for index in columns if names.count(table.headers[index]) > 1]:
        table.raise_error("appears twice", column=duplicates[0])
    if len(names) == 1 and make_key(names[0]) in f"{_PRICE} {_OHLC}".split():
        names = [table.path.stem]
    dates = _read_dates(table, date)
    if (is_duplicate := ~dates.is_first_distinct()).any():
        first_row = table.row_numbers[int((dates == dates.filter(is_duplicate)[0]).arg_true()[0])]
        table.reject_cells(is_duplicate, date, f"repeats the date of row {first_row}")
    order = np.argsort(dates.to_numpy())
    series = {name: table.parse_positive(index).to_numpy()[order] for name, index in zip(names, columns, strict=True)}
    if not traded and len(series) == 1 and (split := table.find_column(_SPLIT)) is not None:
        series[names[0]] = _adjust_for_splits(series[names[0]], _read_split_ratios(table, split).to_numpy()[order])
    return Prices(dates.to_numpy()[order], series)


def _require_named(table: Table, name: str) -> int:
    if name in table.headers:
        return table.headers.index(name)
    if (column := table.find_column(make_key(name))) is None:
        table.raise_error(f"has no column or name {name!r}; {table.describe_columns()}")
    return column


def _read_long_format(table: Table, date: int, name: int, selection: list[str], traded: bool) -> Prices:
    names = table.require_filled(name).get_names(name)
    spellings = {item.upper(): item for item in names.unique()}
    columns = [_require_named(table, item) for item in selection if item.upper() not in spellings]
    if len(columns) > 1:
        table.raise_error("is in long format, so `column` may select only one price column")
    if tickers := [spellings[item.upper()] for item in selection if item.upper() in spellings]:
        table, names = table.filter_rows(names.is_in(tickers)), names.filter(names.is_in(tickers))
    grid = Grid(table, names, _read_dates(table, date), "name")
    price = columns[0] if columns else table.require_column(_TRADED_PRICE if traded else _PRICE)
    prices = grid.build_array([table.parse_positive(price)], np.float64)[:, :, 0]
    if not traded and (split := table.find_column(_SPLIT)) is not None:
        prices = _adjust_for_splits(prices, grid.build_array([_read_split_ratios(table, split)], np.float64)[:, :, 0])
    series = dict(zip(grid.paths.labels, prices, strict=True))
    return Prices(grid.dates.labels.to_numpy(), {item: series[item] for item in tickers or series})


def _read_split_ratios(table: Table, column: int) -> pl.Series:
    """Return the new shares per old share. Vendors write 0, 1 or an empty cell on a day without a split."""
    ratios = table.parse_numbers(column).cast(pl.Float64).fill_null(0)
    table.reject_cells(ratios < 0, column, "must be the number of new shares for each old one")
    return ratios.replace(0, 1)


def _adjust_for_splits(prices: NDArray[np.float64], ratios: NDArray[np.float64]) -> NDArray[np.float64]:
    """Divide the prices before each split by its ratio, along the last axis.

    Vendors also declare splits in adjusted prices, so a ratio applies only if it reduces that day's move.
    """
    moves = prices[..., 1:] / prices[..., :-1]
    is_unadjusted = np.abs(np.log(moves * ratios[..., 1:])) < np.abs(np.log(moves))
    divisors = np.ones_like(prices)
    divisors[..., :-1] = np.where(is_unadjusted, ratios[..., 1:], 1)[..., ::-1].cumprod(-1)[..., ::-1]
    return prices / divisors


def _read_dates(table: Table, column: int) -> pl.Series:
    """Read `column`, and reject local midnights converted to UTC, which are a day early east of Greenwich."""
    dates = table.parse_dates(column)
    weekdays = dates.dt.weekday()
    if dates.n_unique() > 7 and not (weekdays == _SATURDAY).any():
        message = "is a Sunday in UTC, so the dates seem to be a day early; write the exchange's local dates"
        is_afternoon = table.get_texts(column).str.contains(_UTC_AFTERNOON)
        table.reject_cells((weekdays == _SUNDAY) & is_afternoon, column, message)
    return dates
