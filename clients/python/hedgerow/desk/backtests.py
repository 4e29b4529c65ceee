"""The inputs of a backtest: its price history and its time step."""

import contextlib
import importlib.util
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hedgerow.desk import input_files, market_data
from hedgerow.errors import InvalidInputError
from hedgerow_protos.forms import Fields

EXAMPLE_STUDY = {
    "name": "A sold one-month call on the S&P 500",
    "market": {"dates": 21, "underlyings": [{"kind": "gbm", "name": "S&P 500", "volatility": 0.2}]},
    "book": [{"kind": "european", "right": "call", "strike": 100, "quantity": -1}],
    "hedges": [{"kind": "stock", "trading_cost": 0.0005, "liquidation_cost": 0.0005}],
    "objective": {"kind": "entropic", "risk_aversion": 1},
}
_ATTRIBUTION = "The S&P 500 and the Cboe's VIX are the series that ship in Kevin Sheppard's `arch` package."


class History(NamedTuple):
    """Daily `prices` [dates], and optional `implied` volatilities (fractions) for the last `len(implied)` dates."""

    dates: NDArray[np.datetime64]
    prices: NDArray[np.float64]
    implied: NDArray[np.float64] | None = None
    credit: str = ""


def load_example_history() -> History:
    """Return the S&P 500's adjusted closes and the VIX, from the `arch` package."""
    if importlib.util.find_spec("arch") is None:
        raise InvalidInputError("prices", "is required, unless the package arch is installed for its example data")
    from arch.data import sp500, vix

    index, volatility = sp500.load()["Adj Close"], vix.load()["vix"].dropna()
    implied = volatility.reindex(index.index, method="ffill").dropna().to_numpy(float) / 100
    return History(index.index.to_numpy().astype("datetime64[D]"), index.to_numpy(float), implied, _ATTRIBUTION)


def has_market(study: Fields) -> bool:
    """Return whether `study` specifies its market, by a model or a file, without the backtest's history."""
    models = market.get("underlyings") if isinstance(market := study.get("market"), dict) else None
    has_dynamics = isinstance(models, list) and any(isinstance(model, dict) and "kind" in model for model in models)
    return has_dynamics or bool({"prices", "quotes"} & input_files.validate_files(study).keys())


def set_daily_substeps(study: Fields, history: History) -> Fields:
    """Return `study` with one substep for each day of `history`, as the worker takes one price for each step."""
    market, days = study.get("market"), market_data.infer_days_per_year("prices", history.dates)
    if not isinstance(market, dict) or not isinstance(dates := market.get("dates_per_year", 252), int | float):
        return study  # Schema validation reports the error.
    substeps = max(1, round(days / max(dates, 1)))
    if abs(dates * substeps / days - 1) > 0.05:
        cause = f"must divide the history's {days:g} days a year, to within 5%"
        raise InvalidInputError("market.dates_per_year", cause)
    return study | {"market": market | {"substeps": substeps}}


@contextlib.contextmanager
def convert_error_dates(history: History) -> Iterator[None]:
    """Replace the price index in the worker's errors about `first` with its date in `history`."""
    try:
        yield
    except InvalidInputError as error:
        if error.field == "first":
            last = len(history.dates) - 1
            error.cause = re.sub(
                r"at least (\d+)", lambda match: f"{history.dates[min(int(match[1]), last)]} or later", error.cause
            )
        raise


def read_history(files: Fields, names: list[str], implied_file: str | os.PathLike[str] | None) -> History:
    """Read `files["prices"]` and, if given, `implied_file`. The history ends with the last implied volatility."""
    dates, series = market_data.read_price_series(files, names, None)
    market_data.infer_days_per_year(Path(files["prices"]).name, dates)
    prices = next(iter(series.values()))
    if implied_file is None:
        return History(dates, prices)
    implied_dates, implied_series = market_data.read_price_series(files | {"prices": implied_file}, [], None)
    [implied], overlap = implied_series.values(), (dates >= implied_dates[0]) & (dates <= implied_dates[-1])
    if not overlap.any():
        raise InvalidInputError(Path(implied_file).name, "has no date in common with the prices")
    if implied.min() < 5 < implied.max() or not (implied.min() >= 0.01 and implied.max() <= 500):
        cause = "must have all volatilities as fractions such as 0.2, or all as points such as 20"
        raise InvalidInputError(Path(implied_file).name, cause)
    latest = implied[np.searchsorted(implied_dates, dates[overlap], "right") - 1]  # Forward-fill missing days.
    row_count = np.flatnonzero(overlap)[-1] + 1
    return History(dates[:row_count], prices[:row_count], latest / (100 if implied.min() >= 5 else 1))
