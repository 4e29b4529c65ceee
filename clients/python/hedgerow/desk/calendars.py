"""Trading calendars, and the conversion of calendar dates to a study's date indices."""

import bisect
import datetime
from collections.abc import Sequence
from typing import Any

import numpy as np

from hedgerow.errors import InvalidInputError
from hedgerow_protos.errors import suggest_name
from hedgerow_protos.forms import Fields

WEEKDAYS, EVERY_DAY = "weekdays", "24/7"

_DATE_KEYS = ("expiry", "start", "date", "exercise_dates", "dividends")


def parse_date(field: str, value: Any) -> datetime.date:
    """Convert a date, a datetime or an ISO 8601 string to a date. Errors name `field`."""
    if isinstance(value, datetime.date):
        return value.date() if isinstance(value, datetime.datetime) else value
    try:
        return datetime.date.fromisoformat(value)
    except TypeError, ValueError:
        raise InvalidInputError(field, f"must be a date such as 2024-06-03, not {value!r:.40}") from None


def list_trading_days(calendar: Any, first: datetime.date, last: datetime.date) -> list[datetime.date]:
    """Return the trading days of `calendar` from `first` to `last`, inclusive."""
    if calendar in (WEEKDAYS, EVERY_DAY):
        days = np.arange(np.datetime64(first), np.datetime64(last) + np.timedelta64(1, "D"))
        return list(days[np.is_busday(days) | (calendar == EVERY_DAY)].tolist())
    import exchange_calendars  # It loads pandas.

    if (name := str(calendar).upper()) not in (codes := exchange_calendars.get_calendar_names()):
        hint = suggest_name(name, map(str.lower, codes))
        raise InvalidInputError("calendar", f"must be {WEEKDAYS} or an exchange's code, such as XNYS; {hint}")
    try:
        week = datetime.timedelta(7)
        trading_days = exchange_calendars.get_calendar(name, start=first - week, end=last + week).sessions.date
    except ValueError as error:
        raise InvalidInputError("calendar", str(error)) from None
    return [day for day in trading_days if first <= day <= last]


def get_days_per_year(calendar: Any) -> int:
    """Return the nominal number of trading days in a year of `calendar`."""
    return 365 if calendar == EVERY_DAY else 261 if calendar == WEEKDAYS else 252


def list_calendar_dates(items: Any) -> list[datetime.date]:
    """Return every calendar date in the positions, instruments or underlyings `items`."""
    if isinstance(items, dict):
        return [day for key in _DATE_KEYS for day in list_calendar_dates(items.get(key))]
    if isinstance(items, list):
        return [day for item in items for day in list_calendar_dates(item)]
    return [parse_date("", items)] if isinstance(items, datetime.date) else []


def index_dates(item: Fields, days: Sequence[datetime.date], field: str) -> Fields:
    """Return `item` with each calendar date replaced by its index in `days`. Errors are prefixed with `field`.

    A non-trading day maps to the preceding trading day, as an option's Saturday expiry does.
    """

    def convert(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return index_dates(value, days, name)
        if isinstance(value, list):
            return [convert(f"{name}[{index}]", element) for index, element in enumerate(value)]
        if not isinstance(value, datetime.date):
            return value
        if (day := parse_date(name, value)) < days[0] or (day == days[0] and not name.endswith(".start")):
            cause = f"is {day}, which is not after the first date, {days[0]}; leave out what is past"
            raise InvalidInputError(name, cause)
        return bisect.bisect_right(days, day) - 1

    if not isinstance(item, dict):
        return item  # Schema validation reports the error.
    if isinstance(start := item.get("start"), datetime.date) and item.get("kind") != "forward_start":
        if parse_date(field, start) != days[0]:
            cause = f"is {start}, but a position of the kind {item.get('kind')} can start only on date 0, {days[0]}"
            raise InvalidInputError(f"{field}.start", f"{cause}; past fixings and a later start are not supported")
        item = {key: value for key, value in item.items() if key != "start"}
    if isinstance(dates := item.get("exercise_dates"), list):  # Drop past exercise dates.
        remaining = [day for day in dates if not (isinstance(day, datetime.date) and parse_date(field, day) <= days[0])]
        item = item | {"exercise_dates": remaining or [item.get("expiry")]}
    return {key: convert(f"{field}.{key}", value) if key in _DATE_KEYS else value for key, value in item.items()}
