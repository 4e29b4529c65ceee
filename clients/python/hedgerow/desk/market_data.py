"""Price histories and option quotes from a study's files."""

import datetime
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hedgerow.desk.input_files import get_reader_options
from hedgerow.errors import InvalidInputError
from hedgerow_protos.forms import Fields

if TYPE_CHECKING:
    from hedgerow.files import Prices, Quotes

_MAX_GAP_DAYS = 12


def read_price_series(
    files: Fields, names: Sequence[str], last_date: datetime.date | None, *, traded: bool = False
) -> Prices:
    """Read the series `names` of `files["prices"]` up to `last_date`. One unnamed series serves one underlying.

    Spots and fixings need `traded` prices; returns need the adjusted ones.
    """
    from hedgerow.files import Prices, read_prices

    path, options = Path(files["prices"]), get_reader_options(files) | {"traded": traded}
    try:
        # The tickers LOW and OPEN are also columns of one stock's daily bars.
        is_column = len(names) == 1 and names[0].casefold() in ("open", "high", "low")
        dates, series = read_prices(path, None if is_column else list(names) or None, **options)
        if is_column and list(series) != [path.stem]:
            dates, series = read_prices(path, list(names), **options)
    except InvalidInputError:
        if len(names) != 1 or list((unnamed := read_prices(path, **options)).series) != [path.stem]:
            raise
        dates, series = unnamed
        if re.fullmatch(r"[A-Z.^-]{1,6}", path.stem) and path.stem.casefold() != names[0].casefold():
            warnings.warn(f"{path.name} is taken as the prices of {names[0]}, despite its name", stacklevel=2)
    if len(series) < len(names):
        cause = f"has only the prices of {', '.join(series):.200}, but needs {', '.join(names)}"
        raise InvalidInputError(path.name, cause)
    if not names and len(series) > 1:
        raise InvalidInputError(path.name, f"has the prices of {', '.join(series):.200}; name the underlying")
    row_count = len(dates) if last_date is None else int(np.searchsorted(dates, np.datetime64(last_date), "right"))
    if row_count == 0 or (last_date is not None and dates[row_count - 1] != last_date):
        cause = f"has no price for {last_date}; its dates run from {dates[0]} to {dates[-1]}"
        raise InvalidInputError(path.name, cause)
    named_series = zip(names or series, series.values(), strict=True)
    return Prices(dates[:row_count], {name: values[:row_count] for name, values in named_series})


def infer_days_per_year(name: str, dates: np.ndarray) -> float:
    """Return 365 if `dates` include weekends, or else 252. Raise InvalidInputError on `name` unless they are daily."""
    gaps = np.diff(dates).astype(int)
    if len(gaps) and (np.median(gaps) > 1 or gaps.max() > _MAX_GAP_DAYS):
        gap = f"{gaps.max()} days after {dates[gaps.argmax()]}"
        raise InvalidInputError(name, f"must have a price for each trading day, but has none for {gap}")
    if (~np.is_busday(dates)).mean() <= 0.2:
        return 252.0
    if len(dates) > 7 and not np.is_busday(dates, weekmask="Sat").any():
        cause = "has prices on Sundays but none on Saturdays; if its dates are in UTC, write the exchange's local dates"
        raise InvalidInputError(name, cause)
    return 365.0


def convert_quotes(quotes: Quotes) -> list[Fields]:
    """Return `quotes` as the `quotes` field of a request, with volatilities if it has them, or else prices."""
    key, values = ("price", quotes.prices) if quotes.volatilities is None else ("volatility", quotes.volatilities)
    assert values is not None
    rows = zip(quotes.rights, quotes.strikes.tolist(), quotes.years.tolist(), values.tolist(), strict=True)
    return [{"right": right, "strike": strike, "years": years, key: value} for right, strike, years, value in rows]
