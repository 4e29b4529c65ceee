"""Typed views of the worker's replies."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import orjson
from numpy.typing import NDArray

from hedgerow import tables
from hedgerow_protos.forms import Fields

Floats = NDArray[np.floating]


class Comparison:
    """Statistics of several strategies on common paths. `fields` is the Comparison message.

    `comparison["delta"]["cvar"]` has `value`, `standard_error`, and the `difference` (policy minus strategy) with its
    confidence interval `low` to `high`.
    """

    def __init__(self, fields: Fields) -> None:
        self.fields = fields
        self.strategies: dict[str, Fields] = {strategy["name"]: strategy for strategy in fields["strategies"]}

    def __getitem__(self, name: str) -> Fields:
        return self.strategies[name]

    def __str__(self) -> str:
        return tables.format_comparison(self.fields)

    def render_report(self, study: Fields | None = None) -> str:
        """Render a self-contained HTML report. `study` is the RunStudyResponse of this comparison, if any."""
        from hedgerow.report import render_report  # Matplotlib is slow to load.

        return render_report(self.fields, study)

    def write_report(self, path: str | os.PathLike[str]) -> None:
        """Write the HTML report to `path`."""
        Path(path).write_text(self.render_report(), encoding="utf-8")


@dataclass(frozen=True)
class Evaluation:
    """A policy's scores on one batch.

    `loss` is the objective. `pnl` and `costs` are [paths]; `holdings`, if retained, is [paths, dates, instruments].
    """

    version: int
    loss: float
    pnl: Floats
    costs: Floats
    holdings: Floats | None
    comparison: Comparison | None
    fields: Fields

    @classmethod
    def from_reply(cls, reply: Fields) -> Self:
        """Convert an EvaluateResponse."""
        comparison = Comparison(reply["comparison"]) if "comparison" in reply else None
        return cls(
            reply["version"], reply["loss"], reply["pnl"], reply["costs"], reply.get("holdings"), comparison, reply
        )


@dataclass(frozen=True)
class Sample:
    """Simulated paths, ready for `client.fit(**sample.arrays, config=sample.config)`."""

    arrays: dict[str, Any]
    config: Fields
    instruments: list[str]
    feature_names: list[str]
    holdings: dict[str, Floats]
    redrawn_paths: int

    @classmethod
    def from_reply(cls, reply: Fields) -> Self:
        """Convert a SampleResponse."""
        arrays = {name: value for name, value in reply.items() if isinstance(value, np.ndarray) or name == "exercise"}
        holdings = {strategy["name"]: strategy["holdings"] for strategy in reply["strategies"]}
        return cls(
            arrays, reply["config"], reply["instruments"], reply["feature_names"], holdings, reply["redrawn_paths"]
        )


@dataclass(frozen=True)
class Quote:
    """A family member's price with the policy's hedge, and its holdings at date 0. `fields` is the MemberQuote."""

    terms: dict[str, float]
    price: float
    standard_error: float
    risk_neutral_price: float | None
    holdings: dict[str, float]
    comparison: Comparison | None
    version: int
    fields: Fields

    @classmethod
    def from_reply(cls, quote: Fields, reply: Fields) -> Self:
        """Convert `quote`, an entry of the QuoteResponse `reply`."""
        return cls(
            quote["terms"],
            quote["price"]["value"],
            quote["price"]["standard_error"],
            quote.get("risk_neutral_price", {}).get("value"),
            dict(zip(reply["instruments"], quote["holdings"], strict=True)),
            Comparison(quote["comparison"]) if "comparison" in quote else None,
            reply["version"],
            quote,
        )


class ExerciseDecision(NamedTuple):
    """A holder's decisions, each [paths]. `holdings`, the interval hedge of one sold unit, is [paths, underlyings]."""

    exercise: NDArray[np.bool_]
    payoff: Floats | None
    continuation: Floats | None
    holdings: Floats | None


@dataclass(frozen=True)
class Orders:
    """The orders that rebalance a hedge. `fields` is the HedgeResponse message."""

    fields: Fields

    @property
    def quantities(self) -> dict[str, float]:
        """The order quantity of each instrument: positive buys, negative sells."""
        return {order["instrument"]: order["quantity"] for order in self.fields["orders"]}

    def __str__(self) -> str:
        return tables.format_orders(self.fields)


@dataclass(frozen=True)
class Ledger:
    """The hedging account by path and date. `fields` is the GetLedgerResponse message."""

    fields: Fields
    first_path: int

    def to_columns(self, instruments: Sequence[str] = ()) -> dict[str, Any]:
        """Return the columns of a table with one row for each path and date."""
        fields, (paths, dates, count) = self.fields, self.fields["marks"].shape
        path_indices = self.first_path + np.arange(paths)
        columns = {"path": np.repeat(path_indices, dates), "date": np.tile(np.arange(dates), paths)}
        if fields["trading_days"]:
            columns["day"] = np.tile(np.array(fields["trading_days"], "datetime64[D]"), paths)
        for index, name in enumerate(instruments or fields["instruments"] or map(str, range(count))):
            for kind in ("mark", "trade", "holding"):
                columns[f"{kind} {name}"] = fields[f"{kind}s"][:, :, index].ravel()
        return columns | {name: fields[name].ravel() for name in ("fees", "interest", "income", "settlement", "wealth")}

    def write(self, path: str | os.PathLike[str], instruments: Sequence[str] = ()) -> None:
        """Write the table as Parquet or CSV, by the extension of `path`."""
        from hedgerow.files import write_table

        write_table(path, self.to_columns(instruments))


def strip_arrays(data: Any) -> Any:
    """Return a copy of the nested `data` without the dict entries that are NumPy arrays."""
    if isinstance(data, dict):
        return {key: strip_arrays(value) for key, value in data.items() if not isinstance(value, np.ndarray)}
    return [strip_arrays(item) for item in data] if isinstance(data, list) else data


def write_json(path: Path, fields: Fields) -> None:
    """Write `fields`, less its arrays, to `path` as indented JSON."""
    path.write_bytes(orjson.dumps(strip_arrays(fields), option=orjson.OPT_INDENT_2))
