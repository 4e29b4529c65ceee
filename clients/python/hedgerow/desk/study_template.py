"""The commented study file that `hedgerow init` writes."""

import datetime
import json
import os
import warnings
from pathlib import Path

import jinja2
import numpy as np

from hedgerow.desk import calendars, market_data, positions
from hedgerow.studies import FILE_ROLES
from hedgerow_protos.forms import Fields

_EXCHANGES = ("XNYS", "XLON", "XETR", "XPAR", "XTKS", "XHKG")
_MAX_COMPARED_DAYS = 250


def render_study(files: Fields, study_directory: Path) -> str:
    """Return the TOML text of a study of `files`, with their paths relative to `study_directory`.

    The files are read now, so that an error in one is raised before anything is written.
    """
    names, calendar, strike = [], calendars.WEEKDAYS, 100.0
    if "positions" in files:
        options, stock = positions.read_options_and_stock(files)
        names = positions.list_tickers(options) or positions.list_tickers(stock)
    if "prices" in files:
        dates, series = market_data.read_price_series(files, names, None)
        recent, strike = dates[-_MAX_COMPARED_DAYS:].tolist(), float(f"{next(iter(series.values()))[-1]:.3g}")
        calendar = _find_closest_calendar(recent, Path(files["prices"]).name)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("hedgerow", "desk"), trim_blocks=True, keep_trailing_newline=True
    )
    templates.filters["toml"] = lambda text: json.dumps(text, ensure_ascii=False)  # JSON's escapes are TOML's too.
    relative = {
        key: os.path.relpath(value, study_directory) if key in FILE_ROLES else value for key, value in files.items()
    }
    today = np.busday_offset(datetime.date.today(), 0, "backward")
    template = templates.get_template("study.toml.jinja")
    return template.render(files=relative, names=names or [None], calendar=calendar, strike=strike, today=today)


def _find_closest_calendar(days: list[datetime.date], file_name: str) -> str:
    differences = {}
    for name in (calendars.WEEKDAYS, calendars.EVERY_DAY, *_EXCHANGES):
        differences[name] = sorted(set(calendars.list_trading_days(name, days[0], days[-1])) ^ set(days))
        if not differences[name]:
            return name
    name = min(differences, key=lambda name: len(differences[name]))
    examples = ", ".join(map(str, differences[name][:5]))
    warnings.warn(f"{file_name} is closest to the calendar {name}, but differs on {examples}; check both", stacklevel=2)
    return name
