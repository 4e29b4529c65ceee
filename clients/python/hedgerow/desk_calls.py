"""The methods of `Model` that use the study that it was trained for."""

import base64
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hedgerow.connection import Connection, OnProgress
from hedgerow.desk import calendars, hedge_request, input_files
from hedgerow.errors import InvalidInputError
from hedgerow.results import ExerciseDecision, Ledger, Orders, Quote
from hedgerow_protos.arrays import to_numeric_array
from hedgerow_protos.atomic_write import write_atomic
from hedgerow_protos.forms import Fields


class DeskCalls:
    """Base class of `Model` with its quotes, exercise decisions, orders, ledger and ONNX export."""

    id: str
    _connection: Connection

    def _call(self, name: str, progress: OnProgress | None = None, /, **fields: Any) -> Fields:
        return self._connection.call(name, {"model_id": self.id, **fields}, progress)

    def quote(
        self,
        *members: Mapping[str, float],
        paths: int | None = None,
        compare: bool = False,
        level: float | None = None,
        retain_pnl: bool = False,
        progress: OnProgress | None = None,
    ) -> list[Quote]:
        """Price and hedge members of the policy's family, each given by its terms, such as `{"strike": 102}`."""
        options = {"paths": paths, "compare": compare, "level": level, "retain_pnl": retain_pnl}
        reply = self._call("Quote", progress, members=[{"terms": member} for member in members], **options)
        return [Quote.from_reply(quote, reply) for quote in reply["quotes"]]

    def decide_exercise(
        self, date: int, spots: ArrayLike, volatilities: ArrayLike | None = None, *, version_name: str | None = None
    ) -> ExerciseDecision:
        """Return whether this holder exercises at `spots`, of shape [paths, underlyings] or [underlyings].

        With the inference token, `payoff` and `continuation` are None.
        """
        with self._connection.errors:
            inputs = {"spots": spots, "volatilities": volatilities}
            inputs = {name: values for name, values in inputs.items() if values is not None}
            arrays = {name: np.atleast_1d(to_numeric_array(name, values)) for name, values in inputs.items()}
        path_count = len(arrays["spots"]) if "spots" in arrays and arrays["spots"].ndim > 1 else 1
        reply = self._call("DecideExercise", date=date, paths=path_count, version_name=version_name, **arrays)
        values: list[Any] = [reply.get(name) for name in ("payoff", "continuation", "holdings")]
        return ExerciseDecision(np.array(reply["exercise"]), *values)

    def hedge(
        self,
        *,
        as_of: Any = None,
        date: int | None = None,
        spot: float | Mapping[str, float] | None = None,
        fixings: Sequence[float] | Mapping[str, Sequence[float]] | None = None,
        volatility: float | Mapping[str, float] | None = None,
        quote: Mapping[str, Any] | None = None,
        quotes: Sequence[Mapping[str, Any]] | Mapping[str, Sequence[Mapping[str, Any]]] | None = None,
        holdings: Mapping[str, float] | None = None,
        files: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> Orders:
        """Return today's orders.

        With several underlyings, `spot`, `fixings`, `volatility` and `quotes` are dicts by name.
        `quotes` is an option chain, each with `right`, `strike`, `years`, and `price` or `volatility`.
        `files` may name today's `positions`, `prices` and `quotes`; explicit arguments override them, but `book` is
        prepended to the file's. Further `fields` are those of a HedgeRequest: `wealth`, `memory`, `book`,
        `exercised`, `terms` and `version_name`.
        """
        day, file_fields = as_of and calendars.parse_date("as_of", as_of), {}
        if files:
            arguments = {"as_of": day, "date": date, "spot": spot, "book": fields.get("book"), "holdings": holdings}
            scenario, files = self._scenario, input_files.validate_files({"files": dict(files)})
            file_fields = hedge_request.read_fields(scenario, files, arguments)
        observations: dict[str | None, Fields] = file_fields.pop("underlyings", {})
        default_name = next(iter(observations), None) if len(observations) < 2 else None
        if quote or volatility is not None:  # Either overrides the file's chain, which is of the only underlying.
            observations.get(default_name, {}).pop("quotes", None)
        for key, inputs in (("spot", spot), ("fixings", fixings), ("volatility", volatility), ("quotes", quotes)):
            for name, value in (inputs if isinstance(inputs, Mapping) else {default_name: inputs}).items():
                if value is not None:
                    entry = {"factors": {key: value}} if key == "volatility" else {key: value}
                    observations.setdefault(name, {}).update(entry)
        if quote:
            observations.setdefault(default_name or next(iter(observations), None), {})["quote"] = quote
        if date is None:
            day = file_fields.get("as_of") or day
        warnings = file_fields.pop("warnings", [])
        underlyings = [observation | {"name": name} for name, observation in observations.items()]
        request = fields | file_fields | {"underlyings": underlyings, "date": date}
        request["holdings"] = file_fields.get("holdings", {}) | dict(holdings or {})
        reply = self._call("Hedge", **request | {"as_of": day and day.isoformat()})
        return Orders(reply | {"warnings": [*warnings, *reply["warnings"]]})

    def ledger(self, paths: int | None = None, *, first_path: int | None = None, batch_id: str | None = None) -> Ledger:
        """Return the account by path and date, on the study's test paths or on the resident batch `batch_id`."""
        return Ledger(self._call("GetLedger", paths=paths, first_path=first_path, batch_id=batch_id), first_path or 0)

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write one date's decision as an ONNX model."""
        write_atomic(Path(path), base64.b64decode(self._call("Export")["onnx_base64"]))

    @functools.cached_property
    def _scenario(self) -> Fields:
        for dataset in self._call("GetCheckpoint")["checkpoint"]["datasets"]:
            if dataset["dataset_id"] == "study" and "scenario" in dataset:
                return dict(dataset["scenario"])
        raise InvalidInputError("model_id", "names a model that no study trained, so its market and book are unknown")
