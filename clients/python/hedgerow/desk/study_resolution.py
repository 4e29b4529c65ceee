"""Resolve a study's files and calendar dates to the fields that the worker accepts."""

import contextlib
import datetime
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hedgerow.desk import calendars, market_data, positions
from hedgerow.desk.input_files import format_location, get_reader_options, hash_file, validate_files
from hedgerow.desk.market_data import read_price_series
from hedgerow.errors import HedgerowError, InvalidInputError
from hedgerow.studies import FILE_ROLES
from hedgerow_protos.forms import Fields

if TYPE_CHECKING:
    from hedgerow.files import Prices


Calibrate = Callable[[Fields], Fields]
"""A function that calls the Calibrate RPC."""

_MIN_CORRELATION_PRICES = 20


@dataclass
class ResolvedStudy:
    """A study without references to files or calendar dates. `locations` maps its fields to their source rows."""

    study: Fields
    files: Fields = field(default_factory=dict)
    calibration: Fields | None = None
    locations: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Hash the files before they are read, so that a version saved during a long run is not recorded as used."""
        paths = {role: Path(self.files[role]) for role in FILE_ROLES if role in self.files}
        self.digests = {role: hash_file(path) for role, path in paths.items() if path.is_file()}

    @contextlib.contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Replace the field of a `HedgerowError` with the file and row that it came from, if any."""
        try:
            yield
        except HedgerowError as error:
            if (match := re.fullmatch(r"(?:\w+\.)?(\w+\[\d+\])\.?(.*)", error.field)) and match[1] in self.locations:
                error.field = ", ".join(filter(None, [self.locations[match[1]], match[2]]))
            raise

    @property
    def inline_position_count(self) -> int:
        """The number of positions that the study itself lists. They precede those of the positions file."""
        return len(self.study.get("book", ())) - sum(key.startswith("book[") for key in self.locations)


def resolve_study(study: Fields, calibrate: Calibrate) -> ResolvedStudy:
    """Read the files of `study`, fit its market with `calibrate` if needed, and convert its dates to indices."""
    fields = {key: value for key, value in study.items() if key not in ("files", "as_of", "calendar")}
    resolved = ResolvedStudy(fields, validate_files(study))
    if "scenarios" in resolved.files:
        raise InvalidInputError("files.scenarios", "has paths but no model of the market, so it can only be run")
    parts = [study.get(name) for name in ("book", "hedges")]
    if not (resolved.files or "as_of" in study or "calendar" in study or calendars.list_calendar_dates(parts)):
        return resolved
    for name, kind in (("market", dict), ("book", list), ("hedges", list)):
        part = resolved.study[name] = study.get(name) or kind()
        tables = part.get("underlyings", []) if isinstance(part, dict) else part
        if not (isinstance(part, kind) and isinstance(tables, list) and all(isinstance(item, dict) for item in tables)):
            raise InvalidInputError(name, "must be a table" if kind is dict else "must be a list of tables")
    with resolved.locate_errors():
        _Resolver(resolved, study.get("as_of"), study.get("calendar"), calibrate).run()
    resolved.study = {key: value for key, value in resolved.study.items() if value != []}
    return resolved


class _Resolver:
    def __init__(self, resolved: ResolvedStudy, as_of: Any, calendar: Any, calibrate: Calibrate) -> None:
        self.resolved, self.study, self.files = resolved, resolved.study, resolved.files
        self.market, self.calendar, self.calibrate = self.study["market"], calendar, calibrate
        self.as_of = None if as_of is None else calendars.parse_date("as_of", as_of)
        self.stock: list[Fields] = []

    def run(self) -> None:
        study = self.study
        if "positions" in self.files:
            options, self.stock = positions.read_options_and_stock(self.files, self.as_of)
            for row in options:
                location = format_location(self.files["positions"], row.pop("row"))
                self.resolved.locations[f"book[{len(study['book'])}]"] = location
                study["book"].append(row)
        names = self._assign_underlying_names()
        for part in ("book", "hedges"):
            study[part] = [positions.match_ticker_case(item, names) for item in study[part]]
        self._fill_market(names)
        self._fill_holdings(names)
        self.calendar = self.calendar or calendars.WEEKDAYS
        self._index_dates()

    def _assign_underlying_names(self) -> list[str]:
        """Return the underlyings' names. Tables without `kind` only override a fit, so the book may add others."""
        models = self.market.get("underlyings", [])
        items = [*self.study["book"], *self.study["hedges"]]
        tickers = positions.list_tickers(items) or self._infer_names_from_stock(models)
        for index, model in enumerate(models):
            if not isinstance(model.get("name", ""), str):
                raise InvalidInputError(f"market.underlyings[{index}].name", "must be text; put it in quotes")
        if len(models) == len(tickers) == 1:
            models[0].setdefault("name", tickers[0])
        names = [model["name"] for model in models if "name" in model]
        if not models or any("kind" in model for model in models):
            return names if models and len(names) == len(models) else tickers
        if len(names) < len(models) and len(models) + len(tickers) > 1:
            raise InvalidInputError("market.underlyings", "must each have a name, as there are several")
        if len(tickers) > 1:
            models += [{"name": name} for name in tickers if name.casefold() not in map(str.casefold, names)]
        return [model["name"] for model in models if "name" in model]

    @property
    def _has_multi_asset_position(self) -> bool:
        return any(item.get("kind") in ("basket", "max") for item in self.study["book"])

    def _infer_names_from_stock(self, models: list[Fields]) -> list[str]:
        """Return the tickers of the stock rows that name the underlyings, for a book and hedges that name none."""
        tickers = positions.list_tickers(self.stock)
        if len(tickers) < 2 or len(models) > 1 or self._has_multi_asset_position:
            return tickers
        if models and "name" in models[0]:
            return []
        cause = f"holds {', '.join(tickers):.200}, but the study does not name its underlying"
        raise InvalidInputError(Path(self.files["positions"]).name, f"{cause}; set market.underlyings[0].name")

    def _fill_market(self, names: list[str]) -> None:
        prices = read_price_series(self.files, names, self.as_of) if "prices" in self.files else None
        spots = self._read_spots(names) if prices else []
        self.as_of = prices.dates[-1].item() if prices else self.as_of
        models = self.market.get("underlyings", [])
        if "quotes" in self.files:
            if len(names) > 1 or len(models) > 1 or (models and "kind" in models[0]):
                cause = "fits one Heston underlying, so the study must not set its kind, or have several"
                raise InvalidInputError("files.quotes", cause)
            self._fit_to_quotes((models or [{}])[0] | ({"name": names[0]} if names else {}), spots)
        elif prices and not any("kind" in model for model in models):
            self._fit_to_history(prices, spots, models or [{}] * len(spots))
        elif len(spots) == len(models):
            self.market["underlyings"] = [{"spot": spot} | model for spot, model in zip(spots, models, strict=True)]
            if prices and len(spots) > 1 and self.market.get("correlation") is None:
                self._estimate_correlation(prices)
        if not self.market.get("underlyings"):
            cause = "is required, unless files.prices or files.quotes gives a market"
            raise InvalidInputError("market.underlyings", cause)

    def _read_spots(self, names: list[str]) -> list[float]:
        with warnings.catch_warnings(action="ignore"):  # Reading the adjusted prices has given the same warnings.
            prices = read_price_series(self.files, names, self.as_of, traded=True)
        return [float(values[-1]) for values in prices.series.values()]

    def _estimate_correlation(self, prices: Prices) -> None:
        """Set `market.correlation` to the sample correlation of the histories' log returns."""
        returns = np.diff(np.log(list(prices.series.values())))
        if len(prices.dates) >= _MIN_CORRELATION_PRICES and returns.std(axis=1).all():
            matrix = np.corrcoef(returns)
            np.fill_diagonal(matrix, 1)
            self.market["correlation"] = matrix.ravel().tolist()
            return
        cause = f"{Path(self.files['prices']).name} needs {_MIN_CORRELATION_PRICES} varying prices of each underlying"
        if self._has_multi_asset_position:
            raise InvalidInputError("market.correlation", f"is required, as {cause} to estimate it")
        warnings.warn(f"market.correlation is taken as 0, as {cause} to estimate it", stacklevel=2)

    def _fit_to_quotes(self, overrides: Fields, spots: list[float]) -> None:
        from hedgerow.files import read_quotes

        quotes = read_quotes(self.files["quotes"], as_of=self.as_of, **get_reader_options(self.files))
        self.as_of = self.as_of or quotes.date
        for index, row in enumerate(quotes.rows):
            self.resolved.locations[f"quotes[{index}]"] = format_location(self.files["quotes"], row)
        spot = overrides.get("spot") or quotes.spot or next(iter(spots), None)
        request: Fields = {"quotes": market_data.convert_quotes(quotes), "spot": spot}
        request |= {"rate": self.market.get("rate"), "dividend_yield": overrides.get("dividend_yield")}
        reply = self.calibrate(request)
        self.resolved.calibration = reply | {"quotes": request["quotes"]}
        self.market["underlyings"] = [reply["underlyings"][0] | overrides]

    def _fit_to_history(self, prices: Prices, spots: list[float], models: list[Fields]) -> None:
        name = Path(self.files["prices"]).name
        self.market.setdefault("dates_per_year", steps := market_data.infer_days_per_year(name, prices.dates))
        self.calendar = self.calendar or (calendars.EVERY_DAY if steps == 365 else None)
        self.resolved.locations |= {f"histories[{index}]": f"{name}, {key}" for index, key in enumerate(prices.series)}
        histories = [{"name": key, "prices": values} for key, values in prices.series.items()]
        reply = self.resolved.calibration = self.calibrate({"histories": histories, "steps_per_year": steps})
        reply["underlyings"] = [fit | {"spot": spot} for fit, spot in zip(reply["underlyings"], spots, strict=True)]
        self.market["underlyings"] = [fit | model for fit, model in zip(reply["underlyings"], models, strict=True)]
        if reply["correlation"]:
            self.market.setdefault("correlation", reply["correlation"])

    def _fill_holdings(self, names: list[str]) -> None:
        hedges, (stock, messages) = self.study["hedges"], positions.select_modelled_stock(self.files, self.stock, names)
        for message in messages:
            warnings.warn(message, stacklevel=2)
        if stock and not hedges:
            hedges += [{"kind": "stock", "underlying": name} for name in names] or [{"kind": "stock"}]
        with_holding = [item for item in hedges if item.get("holding")]
        stock_hedges = [item for item in hedges if item.get("kind") == "stock"]
        default_name = names[0] if len(names) == 1 else None
        for row in stock:
            ticker, location = row.get("underlying", default_name), format_location(self.files["positions"], row["row"])
            matches = [item for item in stock_hedges if item.get("underlying", default_name) == ticker]
            if not matches:
                raise InvalidInputError(location, f"holds {ticker or 'a stock'}, which is not among the hedges")
            if any(item is matches[0] for item in with_holding):
                cause = "is a holding, but so is `holding` among the study's hedges; keep one of them"
                raise InvalidInputError(location, cause)
            matches[0]["holding"] = matches[0].get("holding", 0) + row["quantity"]

    def _index_dates(self) -> None:
        study, market = self.study, self.market
        dates = calendars.list_calendar_dates([study["book"], study["hedges"], market["underlyings"]])
        if self.as_of is None:
            if dates:
                raise InvalidInputError("as_of", "is required where dates are calendar days")
            return self._fill_horizon()
        nominal = calendars.get_days_per_year(self.calendar)
        actual = market.setdefault("dates_per_year", nominal if dates or self.calendar == calendars.EVERY_DAY else 252)
        if study["book"] and isinstance(actual, int | float) and abs(actual / nominal - 1) > 0.05:
            cause = f"{self.calendar} has about {nominal} days a year, but the market has {actual:g} dates_per_year"
            raise InvalidInputError("calendar", cause)
        indices = [item.get("expiry") for item in study["book"]] + [market.get("dates")]
        horizon_days = 2 * min(max((index for index in indices if isinstance(index, int)), default=0), 5000) + 30
        last_day = max([self.as_of + datetime.timedelta(horizon_days), *dates])
        days = calendars.list_trading_days(self.calendar, self.as_of, last_day)
        if days[0] != self.as_of:
            raise InvalidInputError("as_of", f"{self.as_of} is not a trading day of the calendar {self.calendar}")
        for table, part, prefix in ((study, "book", ""), (study, "hedges", ""), (market, "underlyings", "market.")):
            items = enumerate(table[part])
            table[part] = [calendars.index_dates(item, days, f"{prefix}{part}[{index}]") for index, item in items]
        self._fill_horizon()
        if isinstance(market.get("dates"), int):
            market["trading_days"] = [day.isoformat() for day in days[: market["dates"] + 1]]

    def _fill_horizon(self) -> None:
        if expiries := [item["expiry"] for item in self.study["book"] if isinstance(item.get("expiry"), int)]:
            self.market.setdefault("dates", max(expiries))
