"""The client's calls that take a study. Its files and calendar dates are resolved before the request is sent."""

from typing import Any

import numpy as np

from hedgerow.backtest_result import BacktestResult
from hedgerow.client import scenario_file_study
from hedgerow.client.model_calls import ModelCalls
from hedgerow.connection import OnProgress
from hedgerow.desk import backtests, calendars, input_files
from hedgerow.desk.backtests import History
from hedgerow.desk.study_resolution import ResolvedStudy, resolve_study
from hedgerow.errors import InvalidInputError
from hedgerow.model import Model
from hedgerow.outputs import PathLike
from hedgerow.results import Sample
from hedgerow.studies import StudyLike, build_scenario_fields, load_study
from hedgerow.study_results import ExerciseResult, StudyResult
from hedgerow_protos.forms import Fields


class StudyCalls(ModelCalls):
    """Base class of `Client` with the methods that take a study."""

    def run(
        self,
        study: StudyLike,
        *,
        model_id: str | None = None,
        start_from: Model | None = None,
        progress: OnProgress | None = None,
    ) -> StudyResult:
        """Train and assess a study: a built-in name, a TOML file or a dict. Its policy stays resident.

        `start_from`, if given, provides the initial weights and is not modified.
        """
        if "scenarios" in input_files.validate_files(spec := load_study(study)):
            if start_from:
                raise InvalidInputError("start_from", "does not apply with files.scenarios; use Model.train")
            return scenario_file_study.run_study(self, spec, model_id, None, progress)
        worker = self.describe()
        start = start_from.checkpoint() if start_from else None
        with (resolved := self._resolve_study(spec)).locate_errors():
            fields = {"study": resolved.study, "model_id": model_id, "start_model_id": start_from and start_from.id}
            reply = self.connection.call("RunStudy", fields, progress)
        reply |= {"calibration": resolved.calibration} if resolved.calibration else {}
        return StudyResult(self._wrap_model(reply), reply, resolved, worker, start)

    def sample(
        self,
        study: StudyLike,
        paths: int,
        *,
        seed: int | None = None,
        first_path: int = 0,
        precision: str = "f64",
        classical_hedges: bool = False,
        progress: OnProgress | None = None,
    ) -> Sample:
        """Simulate `paths` paths of `study` as arrays. `seed` defaults to the study's, whose test paths start at 0."""
        fields = {"paths": paths, "first_path": first_path, "precision": precision}
        fields["classical_hedges"] = classical_hedges
        return Sample.from_reply(self._call_with_scenario("Sample", study, seed, fields, progress)[0])

    def price(
        self, study: StudyLike, *, paths: int | None = None, seed: int | None = None, progress: OnProgress | None = None
    ) -> Fields:
        """Return the risk-neutral value and Greeks of a study's book and of each position (described in `terms`).

        `net` is the `book` plus the `holdings` of the hedges, such as the stock rows of a positions file.
        """
        reply, book = self._call_with_scenario("Price", study, seed, {"paths": paths}, progress)
        return reply | {"terms": book}

    def value_exercise(
        self,
        study: StudyLike,
        *,
        position: int | None = None,
        seed: int | None = None,
        model_id: str | None = None,
        progress: OnProgress | None = None,
    ) -> ExerciseResult:
        """Learn when to exercise a position of a study's book, and bound its value. The holder stays resident."""
        fields = {"position": position, "model_id": model_id}
        reply, book = self._call_with_scenario("ValueExercise", study, seed, fields, progress)
        holder = self.model(reply["model_id"]) if "model_id" in reply else None
        return ExerciseResult(holder, reply["valuation"], book[reply["valuation"]["position"]])

    def calibrate(
        self,
        *,
        spot: float | None = None,
        rate: float | None = None,
        dividend_yield: float | None = None,
        as_of: Any = None,
        **files: Any,
    ) -> Fields:
        """Fit Heston to the file `quotes=`, or else GARCH to the file `prices=`. Return the CalibrateResponse."""
        if not {"quotes", "prices"} & files.keys():
            raise InvalidInputError("quotes", "or else prices is required")
        overrides = {"spot": spot, "dividend_yield": dividend_yield}
        underlying: Fields = {key: value for key, value in overrides.items() if value is not None}
        names: list[str] = []
        if "quotes" not in files:
            from hedgerow.files import read_prices

            names = list(read_prices(files["prices"], **input_files.get_reader_options(files)).series)
        market = {"rate": rate, "underlyings": [underlying | {"name": name} for name in names] or [underlying]}
        study = {"files": files, "as_of": as_of, "market": market, "calendar": calendars.EVERY_DAY}
        resolved = self._resolve_study(study)
        return (resolved.calibration or {}) | {"underlyings": resolved.study["market"]["underlyings"]}

    def backtest(
        self,
        study: StudyLike | None = None,
        history: History | PathLike | None = None,
        *,
        implied: PathLike | None = None,
        first: Any = None,
        every: int | None = None,
        retrain_every: int | None = None,
        progress: OnProgress | None = None,
    ) -> BacktestResult:
        """Run a walk-forward backtest on `history`, which defaults to the study's `files.prices`, then the S&P 500."""
        spec = load_study(study or backtests.EXAMPLE_STUDY)
        file = None if isinstance(history, History) else history or input_files.validate_files(spec).get("prices")
        if file and not study:
            raise InvalidInputError("study", "is required when a file of prices is given")
        if file and not backtests.has_market(spec):
            spec["files"] = {**spec.get("files", {}), "prices": str(file)}
        resolved = self._resolve_study(spec)
        if file:
            names = [model["name"] for model in resolved.study["market"]["underlyings"] if "name" in model]
            history = backtests.read_history(resolved.files | {"prices": file}, names, implied)
        elif implied:
            raise InvalidInputError("implied", "applies only with a file of prices")
        history = history if isinstance(history, History) else backtests.load_example_history()
        fields: Fields = {"study": backtests.set_daily_substeps(resolved.study, history), "prices": history.prices}
        fields |= {"implied_volatilities": history.implied, "every": every, "retrain_every": retrain_every}
        if first is not None:
            fields["first"] = int(np.searchsorted(history.dates, np.datetime64(calendars.parse_date("first", first))))
        with resolved.locate_errors(), backtests.convert_error_dates(history):
            reply = self.connection.call("Backtest", fields, progress)
        return BacktestResult(reply, history, resolved.study.get("name", "study"))

    def _resolve_study(self, study: Fields) -> ResolvedStudy:
        return resolve_study(study, lambda request: self.connection.call("Calibrate", request))

    def _call_with_scenario(
        self, name: str, study: StudyLike, seed: int | None, fields: Fields, progress: OnProgress | None
    ) -> tuple[Fields, list[Fields]]:
        """Call the RPC `name` with the study's scenario. Return the reply and the book's positions."""
        with (resolved := self._resolve_study(load_study(study))).locate_errors():
            reply = self.connection.call(name, build_scenario_fields(resolved.study, seed) | fields, progress)
        return reply, resolved.study.get("book", [])
