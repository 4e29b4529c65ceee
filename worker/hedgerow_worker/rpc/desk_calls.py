"""The RPC handlers for a desk's data and systems: calibration, backtests, orders, ledgers and export."""

import base64
import functools
import weakref
from typing import Annotated, Any

import orjson
import torch
from google.protobuf.message import Message
from grpc import ServicerContext
from pydantic import Field

from hedgerow_protos.forms import Fields, to_dict, to_message
from hedgerow_protos.v1 import desk_pb2 as pb
from hedgerow_worker.account.batch import reject_first, validate_array
from hedgerow_worker.calibration import history, option_quotes
from hedgerow_worker.calibration.live_volatility import OptionQuote, build_quotes
from hedgerow_worker.desk.ledger import build_ledger
from hedgerow_worker.desk.orders import DeskState, LiveHedger
from hedgerow_worker.errors import RequestError, prefix_error_field
from hedgerow_worker.hedging.sampling import SPLIT_RANGES, Sampler
from hedgerow_worker.learning.config import HOLDER
from hedgerow_worker.learning.rollout import ParameterizedPolicy
from hedgerow_worker.market.dynamics.base import Rate
from hedgerow_worker.memory import require_memory
from hedgerow_worker.progress import Monitor, Progress
from hedgerow_worker.rpc import calls, disclosure
from hedgerow_worker.rpc.calls import Stream
from hedgerow_worker.rpc.conversion import to_fields
from hedgerow_worker.spec import Count, Positive, Spec
from hedgerow_worker.store.registry import Registry
from hedgerow_worker.store.snapshot import Snapshot
from hedgerow_worker.store.study_snapshot import STUDY_DATASET, get_study_dataset
from hedgerow_worker.studies import backtest
from hedgerow_worker.studies.settings import Study


class _CalibrateRequest(Spec, frozen=True):
    quotes: tuple[OptionQuote, ...]
    spot: Positive | None = None
    rate: Rate = 0.0
    dividend_yield: Rate = 0.0
    histories: Annotated[tuple[dict[str, Any], ...], Field(max_length=64)]
    steps_per_year: Positive = 252.0


class _LedgerRequest(Spec, frozen=True):
    first_path: Annotated[int, Field(lt=len(SPLIT_RANGES["test"]) // 2)] = 0
    paths: Count = 1000
    batch_id: str | None = None


class DeskCalls:
    """Each public method serves the RPC of the same name, which service.proto documents."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self._hedgers: weakref.WeakKeyDictionary[ParameterizedPolicy, LiveHedger] = weakref.WeakKeyDictionary()

    def calibrate(self, request: pb.CalibrateRequest, context: ServicerContext) -> Stream:
        options = _CalibrateRequest.parse(to_dict(request))
        if bool(options.quotes) == bool(options.histories):
            raise RequestError("quotes", "or else histories is required, but not both")
        fit = _calibrate_to_quotes if options.quotes else _calibrate_to_histories
        return calls.stream_job(pb.CalibrateResponse, context, functools.partial(fit, options))

    def backtest(self, requests: Any, context: ServicerContext) -> Stream:
        request, inbox = calls.open_stream(requests)
        fields = to_dict(request, inbox)
        for name in ("study", "prices"):
            if name not in fields:
                raise RequestError(name, "is required")
        with prefix_error_field("study"):
            study = Study.parse(fields.pop("study"))
        prices, implied = _validate_positive("prices", fields.pop("prices")), fields.pop("implied_volatilities", None)
        if implied is not None:
            implied = _validate_positive("implied_volatilities", implied)
            reject_first("implied_volatilities", implied, implied > 5, "must be at most 5, such as 0.2 for 20%")
            if len(implied) > len(prices):
                raise RequestError("implied_volatilities", f"must be at most as many as the prices, {len(prices)}")
        series, schedule = backtest.History(prices, implied), backtest.WalkForwardSchedule.parse(fields)
        run = functools.partial(backtest.run_backtest, study, series, schedule)
        return calls.stream_job(pb.BacktestResponse, context, lambda monitor: to_fields(run(monitor)))

    def hedge(self, request: pb.HedgeRequest, context: ServicerContext) -> Message:
        disclosure.forbid_per_position_fields(request)
        fields = to_dict(request)
        snapshot = self.registry.get(fields.pop("model_id")).get_snapshot(fields.pop("version_name", None))
        today = DeskState.parse(fields)
        with disclosure.redact_errors():
            if (hedger := self._hedgers.get(policy := snapshot.policy)) is None:
                # The value references a copy of the weak key, because the key itself would never be collected.
                hedger = self._hedgers[policy] = LiveHedger(policy.with_weights(policy.weights), _get_sampler(snapshot))
            decision = hedger.compute_orders(today, infer_exercise=not calls.current.get().is_inference_only)
        return to_message(pb.HedgeResponse, to_fields(decision) | {"version": snapshot.version})

    def get_ledger(self, request: pb.GetLedgerRequest, context: ServicerContext) -> Stream:
        fields = to_dict(request)
        model = self.registry.get(fields.pop("model_id"))
        options, snapshot, config = _LedgerRequest.parse(fields), model.snapshot, model.config
        dimensions = config.dimensions
        require_memory("paths", 32 * options.paths * (dimensions.dates + 1) * (3 * dimensions.instruments + 5))

        def compute_reply(monitor: Monitor) -> Fields:
            reply: Fields = {"version": snapshot.version}
            if options.batch_id is not None:
                resident = model.get_batch(options.batch_id).batch
                batch = resident.slice_paths(options.first_path, options.first_path + options.paths)
                if not batch.paths:
                    raise RequestError("first_path", "is past the batch's last path")
            else:
                sampler, first_path = _get_sampler(snapshot), SPLIT_RANGES["test"].start + options.first_path
                terms, device = sampler.scenario.resolve_terms(config.objective, {}), config.get_device()
                sampler = sampler.with_member(terms).to_device(device)
                batch = sampler.sample_paths(first_path, options.paths, config.dtype, monitor).batch.to(device)
                reply |= {"instruments": sampler.labels, "trading_days": sampler.market.trading_days}
            return {**reply, **to_fields(build_ledger(snapshot.policy, batch))}

        return calls.stream_job(pb.GetLedgerResponse, context, compute_reply)

    def export(self, request: pb.ExportRequest, context: ServicerContext) -> Stream:
        from hedgerow_worker.learning.export import export_onnx  # Most workers never need to load ONNX.

        snapshot = self.registry.get(request.model_id).snapshot
        config, metadata = snapshot.policy.rollout.config, {"version": str(snapshot.version)}
        if config.policy_engine != HOLDER and getattr(snapshot.datasets.by_id.get(STUDY_DATASET), "scenario", None):
            names = {"features": _get_sampler(snapshot).feature_names, "instruments": _get_sampler(snapshot).labels}
            metadata |= {key: orjson.dumps(values).decode() for key, values in names.items()}
        content = base64.b64encode(export_onnx(snapshot.policy, config.should_sharpen(None), metadata)).decode()
        return calls.stream_reply(pb.ExportResponse, {"version": snapshot.version, "onnx_base64": content})


def _get_sampler(snapshot: Snapshot) -> Sampler:
    if (config := snapshot.policy.rollout.config).policy_engine == HOLDER:
        raise RequestError("model_id", "names a holder, not a hedge; ask it with decide_exercise")
    (dataset := get_study_dataset(snapshot)).require_compatible(config)
    return dataset.sampler


def _validate_positive(field: str, values: Any) -> Any:
    if values is None or not values.size:
        raise RequestError(field, "is required")
    array = validate_array(field, values, (values.size,), torch.float64)
    reject_first(field, array, array <= 0, "must be greater than 0")
    return array


def _calibrate_to_quotes(options: _CalibrateRequest, monitor: Monitor) -> Fields:
    if options.spot is None:
        raise RequestError("spot", "is required")
    quotes = build_quotes(options.quotes, **options.model_dump(include={"spot", "rate", "dividend_yield"}))
    monitor.report(Progress("calibrating", 0, 1))
    fit = option_quotes.calibrate_heston(quotes)
    names = ("market_price", "market_volatility", "model_price", "model_volatility")
    columns = fit.market_prices, fit.market_volatilities, fit.model_prices, fit.model_volatilities
    underlying = {"kind": "heston", "spot": options.spot, "dividend_yield": options.dividend_yield}
    return {
        "underlyings": [underlying | fit.fields],
        "fits": [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)],
        "volatility_error": fit.error,
        "warnings": fit.warnings,
    }


def _calibrate_to_histories(options: _CalibrateRequest, monitor: Monitor) -> Fields:
    fits: list[history.HistoryFit] = []
    for index, series in enumerate(options.histories):
        monitor.report(Progress("calibrating", index, len(options.histories)))
        with prefix_error_field(f"histories[{index}]"):
            prices = _validate_positive("prices", series.get("prices"))
            if fits and len(prices) != (date_count := len(fits[0].variances)):
                raise RequestError("prices", f"must be on the same {date_count} dates as the first history's")
            with prefix_error_field("prices"):
                fits.append(history.fit_garch(prices, options.steps_per_year))
    names = [series.get("name") for series in options.histories]
    return {
        "underlyings": [fit.fields | {"name": name} for fit, name in zip(fits, names, strict=True)],
        "correlation": history.estimate_correlations(fits) if len(fits) > 1 else None,
        "removed_drifts": [fit.drift for fit in fits],
    }
