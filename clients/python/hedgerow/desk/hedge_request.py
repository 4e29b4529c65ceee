"""Build the fields of a Hedge request from today's files."""

import datetime
from pathlib import Path

from hedgerow.desk import calendars, input_files, market_data, positions
from hedgerow.errors import InvalidInputError
from hedgerow_protos.forms import Fields

_SPOT_TOLERANCE = 0.02  # A file with adjusted closes alone is revised after each dividend.


def list_underlyings(scenario: Fields) -> list[str]:
    """Return the names of the scenario's underlyings, by default "stock", or "stock1", "stock2" and so on."""
    models = scenario["market"]["underlyings"]
    return [model.get("name") or f"stock{index + 1 if len(models) > 1 else ''}" for index, model in enumerate(models)]


def read_fields(scenario: Fields, files: Fields, arguments: Fields) -> Fields:
    """Read from `files` the fields `as_of`, `book`, `holdings`, and each underlying's `spot`, `fixings` and `quotes`.

    `arguments` has the caller's `as_of`, `date`, `spot`, `book` and `holdings`. The result also has `warnings`.
    """
    days = [datetime.date.fromisoformat(day) for day in scenario["market"].get("trading_days", ())]
    names, as_of = list_underlyings(scenario), arguments["as_of"]
    if as_of is None and arguments["date"] in range(len(days)):
        as_of = days[arguments["date"]]
    if as_of is None and days and arguments["spot"] is not None:
        raise InvalidInputError("as_of", "is required with a spot argument, as the files may be of an earlier day")
    fields: Fields = {"as_of": as_of, "underlyings": {name: {} for name in names}, "warnings": []}
    if "prices" in files:
        _add_prices(fields, scenario, files, days)
    if "quotes" in files:
        _add_quotes(fields, files, days)
    if "positions" in files:
        options, stock = _read_positions(scenario, files, fields["warnings"])
        fields["book"] = [*(arguments["book"] or ()), *_build_book(scenario, files, options, days, fields["as_of"])]
        if not fields["book"]:
            raise InvalidInputError(Path(files["positions"]).name, "has no option left to hedge")
        _add_holdings(fields, scenario, stock, arguments["holdings"] or {})
    return fields


def _add_prices(fields: Fields, scenario: Fields, files: Fields, days: list[datetime.date]) -> None:
    if not days:
        raise InvalidInputError("prices", "needs a policy whose study has a calendar; give the spots themselves")
    prices = market_data.read_price_series(files, list_underlyings(scenario), None, traded=True)
    file_name = Path(files["prices"]).name
    rows = {day: row for row, day in enumerate(prices.dates.tolist())}
    today = fields["as_of"] = fields["as_of"] or max(rows)
    fixing_days = [day for day in days if day < today < days[-1]]
    for day in (day for day in fixing_days if day not in rows):
        raise InvalidInputError(file_name, f"has no price for the trading day {day}")
    for (name, values), model in zip(prices.series.items(), scenario["market"]["underlyings"], strict=True):
        spot = float(values[rows[today]]) if today in rows else None  # If None, the caller must pass `spot`.
        fields["underlyings"][name] = {"spot": spot, "fixings": [float(values[rows[day]]) for day in fixing_days]}
        if days[0] in rows and abs((price := values[rows[days[0]]]) / model.get("spot", price) - 1) > _SPOT_TOLERANCE:
            text = f"{file_name} has {name} at {price:g} on {days[0]}, but training started from {model['spot']:g}."
            fields["warnings"].append(text)


def _read_positions(scenario: Fields, files: Fields, warnings: list[str]) -> tuple[list[Fields], list[Fields]]:
    """Return the option rows and the rows of the policy's underlyings, with tickers in the policy's letter case.

    Each row of another stock adds to `warnings`. An unnamed underlying takes the options' ticker, or the only one.
    """
    names, (options, stock) = list_underlyings(scenario), positions.read_options_and_stock(files)
    file_name, option_tickers = Path(files["positions"]).name, positions.list_tickers(options)
    tickers = names
    if len(names) == 1 and not scenario["market"]["underlyings"][0].get("name"):
        tickers = option_tickers[:1] or positions.list_tickers(stock)
        if len(tickers) > 1:
            cause = f"holds {', '.join(tickers):.200}, but neither the options nor the study name the underlying"
            raise InvalidInputError(file_name, cause)
    folded_tickers = set(map(str.casefold, tickers))
    for ticker in (ticker for ticker in option_tickers if ticker.casefold() not in folded_tickers):
        cause = f"has positions in {ticker}, but the policy hedges only {', '.join(tickers)}"
        raise InvalidInputError(file_name, cause)
    modelled_stock, messages = positions.select_modelled_stock(files, stock, tickers)
    warnings += messages
    return [positions.match_ticker_case(row, names) for row in options], modelled_stock


def _build_book(
    scenario: Fields, files: Fields, options: list[Fields], days: list[datetime.date], as_of: datetime.date | None
) -> list[Fields]:
    book = []
    for row in options:
        location = input_files.format_location(files["positions"], row.pop("row"))
        dates = calendars.list_calendar_dates(row)
        if dates and not days:
            raise InvalidInputError(location, "has calendar days, but the policy's study has no calendar")
        if dates and max(dates) > days[-1] + datetime.timedelta(2):
            raise InvalidInputError(location, f"expires after the policy's last date, {days[-1]}; train again")
        if len(scenario["market"]["underlyings"]) == 1:
            row.pop("underlying", None)
        if not (dates and as_of and max(dates) <= as_of):
            book.append(calendars.index_dates(row, days, location))
    return book


def _add_holdings(fields: Fields, scenario: Fields, stock: list[Fields], explicit: Fields) -> None:
    """Add the `stock` rows to `holdings`. A stock without a row is 0, or the study's `holding` if that is nonzero."""
    names, holdings = list_underlyings(scenario), fields.setdefault("holdings", {})
    for row in stock:
        name = row.get("underlying", names[0]) if len(names) > 1 else names[0]
        holdings[name] = holdings.get(name, 0) + row["quantity"]
    for item in scenario.get("hedges") or [{"kind": "stock", "underlying": name} for name in names]:
        if item["kind"] == "stock" and (name := item.get("underlying", names[0])) not in {*holdings, *explicit}:
            if item.get("holding"):
                warning = f"No position is in {name} itself, so the study's {item['holding']:g} is taken."
                fields["warnings"].append(warning)
            else:
                holdings[name] = 0.0


def _add_quotes(fields: Fields, files: Fields, days: list[datetime.date]) -> None:
    """Add the whole chain. The worker selects the quotes at the book's expiries and strikes."""
    from hedgerow.files import read_quotes

    observation, *others = fields["underlyings"].values()
    if others:
        raise InvalidInputError("quotes", "applies only to a market of one underlying")
    quotes = read_quotes(files["quotes"], as_of=fields["as_of"], **input_files.get_reader_options(files))
    fields["as_of"] = quotes.date if days else None
    observation["spot"] = observation.get("spot") or quotes.spot
    observation["quotes"] = market_data.convert_quotes(quotes)
