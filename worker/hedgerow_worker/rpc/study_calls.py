"""The RPC handlers that sample, price, study and quote a scenario."""

import logging
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from grpc import ServicerContext

from hedgerow_protos.forms import Fields, to_dict
from hedgerow_protos.v1 import quote_pb2
from hedgerow_protos.v1 import service_pb2 as pb
from hedgerow_worker.desk import holdings
from hedgerow_worker.errors import Reason, RequestError, prefix_error_field
from hedgerow_worker.hedging import hedges
from hedgerow_worker.hedging.sampling import SPLIT_RANGES, Sampler
from hedgerow_worker.hedging.scenario import Scenario
from hedgerow_worker.memory import require_memory
from hedgerow_worker.pricing import valuation
from hedgerow_worker.pricing.valuation import Valuation
from hedgerow_worker.progress import Monitor, Progress
from hedgerow_worker.rpc import calls
from hedgerow_worker.rpc.calls import Stream
from hedgerow_worker.rpc.conversion import to_fields
from hedgerow_worker.spec import Count, PathCount, Seed, Spec
from hedgerow_worker.store import jobs, study_results
from hedgerow_worker.store.registry import Registry
from hedgerow_worker.store.snapshot import Snapshot
from hedgerow_worker.store.study_snapshot import build_study_snapshot, get_study_dataset, load_start_policy
from hedgerow_worker.studies import quoting
from hedgerow_worker.studies.scoring import Scoring
from hedgerow_worker.studies.settings import Study
from hedgerow_worker.studies.study import StudyFit, StudyResult, run_study

_MAX_MEMBERS = 10_000

_log = logging.getLogger(__name__)


class _SampleRequest(Spec, frozen=True):
    scenario: Scenario
    paths: Count
    seed: Seed = 1
    first_path: int = 0
    precision: Literal["f32", "f64"] = "f64"
    classical_hedges: bool = False


class _PriceRequest(Spec, frozen=True):
    scenario: Scenario
    paths: PathCount = valuation.DEFAULT_PATHS
    seed: Seed = 1


class StudyCalls:
    """Each public method serves the RPC of the same name, which service.proto documents."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry

    def sample(self, request: pb.SampleRequest, context: ServicerContext) -> Stream:
        options = _SampleRequest.parse(to_dict(request))

        def compute_reply(monitor: Monitor) -> Fields:
            with prefix_error_field("scenario"):
                valuation.check_units(options.scenario)
                sampler = Sampler(options.scenario, options.seed, monitor)
            names = hedges.list_hedges(options.scenario) if options.classical_hedges else []
            extras = (lambda classical: {name: classical.get_holdings(name) for name in names}) if names else None
            dtype = torch.float32 if options.precision == "f32" else torch.float64
            sample = sampler.sample_paths(options.first_path, options.paths, dtype, monitor, extras)
            arrays: Fields = {name: array.numpy() for name, array in sample.batch.arrays.items()}
            if (steps := arrays.pop("close_step", None)) is not None:
                amounts, arrays["payoffs"] = arrays["payoffs"], np.zeros_like(steps)
                arrays["exercise"] = {"settlement_step": steps.astype(np.int64), "settlement_amounts": amounts}
            return arrays | {
                "config": sampler.build_config_fields(),
                "instruments": sampler.labels,
                "feature_names": sampler.feature_names,
                "redrawn_paths": sample.redraw_count,
                "strategies": [{"name": name, "holdings": array.numpy()} for name, array in sample.extras.items()],
            }

        return calls.stream_job(pb.SampleResponse, context, compute_reply)

    def price(self, request: pb.PriceRequest, context: ServicerContext) -> Stream:
        options = _PriceRequest.parse(to_dict(request))
        if not options.scenario.book:
            raise RequestError("scenario.book", "must hold at least one position")

        def compute_reply(monitor: Monitor) -> Fields:
            with prefix_error_field("scenario"):
                options.scenario.check_fields(earliest_expiry=0)
                positions, book = valuation.value_book(options.scenario, options.paths, options.seed, True, monitor)
                hedge_value = holdings.value_holdings(options.scenario, options.paths, options.seed, monitor)
            return {
                "underlyings": options.scenario.market.names,
                "positions": [*map(_convert_valuation, positions)],
                "book": _convert_valuation(book),
                "holdings": _convert_valuation(hedge_value) if hedge_value else None,
                "net": _convert_valuation(holdings.add_valuations(book, hedge_value) if hedge_value else book),
            }

        return calls.stream_job(pb.PriceResponse, context, compute_reply)

    def run_study(self, request: pb.RunStudyRequest, context: ServicerContext) -> Stream:
        if not request.HasField("study"):
            raise RequestError("study", "is required")
        with prefix_error_field("study"):
            study = Study.parse(to_dict(request.study))
        start = self.registry.get(request.start_model_id).snapshot if request.HasField("start_model_id") else None

        def compute_reply(monitor: Monitor) -> Fields:
            fields: Fields = {}

            def build_snapshot() -> Snapshot:
                with prefix_error_field("start_model_id"):
                    start_policy = load_start_policy(start) if start else None
                with prefix_error_field("study"):
                    fitted, result = run_study(study, monitor, start_policy)
                fields.update(_convert_study(study, fitted, result))
                return build_study_snapshot(study.scenario, study.seed, fitted.policies[0], result.feature_names)

            model = self.registry.create(request.model_id, build_snapshot)
            result = {"status": model.get_status()} | fields
            try:
                study_results.save_study_result(model, result)
            except RequestError as error:  # The model exists by now, so the caller still gets the result.
                _log.warning("A study's result was not stored: %s", error)
            return result if request.retain_paths or not request.HasField("retain_paths") else _drop_paths(result)

        return calls.stream_job(pb.RunStudyResponse, context, compute_reply)

    def quote(self, request: quote_pb2.QuoteRequest, context: ServicerContext) -> Stream:
        snapshot, fields = self.registry.get(request.model_id).snapshot, to_dict(request)
        scenario, config = get_study_dataset(snapshot).scenario, snapshot.policy.rollout.config
        if not (scenario and scenario.family and config.family):
            raise RequestError("model_id", "names a policy that was trained for one book; give its study a family")
        scoring = Scoring.parse({name: fields[name] for name in ("paths", "level") if name in fields})
        if len(fields["members"]) > _MAX_MEMBERS:
            raise RequestError("members", f"must be at most {_MAX_MEMBERS:,}", Reason.LIMIT)
        member_arrays = (8 * request.compare + request.retain_pnl) * len(fields["members"])
        require_memory("paths", scoring.paths * 8 * 4 * (16 + member_arrays))
        members = []
        for index, member in enumerate(fields["members"] or [{"terms": {}}]):
            with prefix_error_field(f"members[{index}].terms"):
                members.append(scenario.resolve_terms(config.objective, member["terms"]))

        def compute_reply(monitor: Monitor) -> Fields:
            sampler, silent = get_study_dataset(snapshot).sampler, Monitor(cancelled=monitor.cancelled)
            quotes = []
            for index, terms in enumerate(members):
                monitor.report(Progress("quoting", index, len(members)))
                quote = quoting.quote_member(snapshot.policy, sampler, terms, scoring, request.compare, silent)
                quotes.append(to_fields(quote if request.retain_pnl else replace(quote, pnl=None)))
            return {"version": snapshot.version, "instruments": sampler.labels, "quotes": quotes}

        return calls.stream_job(quote_pb2.QuoteResponse, context, compute_reply)


def _convert_valuation(result: Valuation) -> Fields:
    numbers = {name: array.tolist() for name, array in result.numbers.items()}
    errors = {name: array.tolist() for name, array in result.standard_errors.items()}
    return {"method": result.method, "numbers": numbers, "standard_errors": errors or None}


def _drop_paths(result: Fields) -> Fields:
    strategies = [
        {key: value for key, value in strategy.items() if not key.startswith("path_")}
        for strategy in result["comparison"]["strategies"]
    ]
    return result | {"comparison": result["comparison"] | {"strategies": strategies}}


def _convert_study(study: Study, fitted: StudyFit, result: StudyResult) -> Fields:
    """Return the fields of a RunStudyResponse, except `status`. The study has its resolved defaults filled in."""
    market = study.market.to_dict() | {"substeps": study.market.grid.substeps}
    resolved = {"market": market, "premium": result.comparison.premium, "hedges": to_fields(study.instruments)}
    counts = fitted.path_counts | {"test": study.assessment.paths}
    paths = [
        {"split": split, "first_path": SPLIT_RANGES[split].start, "paths": count} for split, count in counts.items()
    ]
    trainings = [*map(jobs.summarize_training, fitted.trainings)]
    return {**to_fields(result), "study": study.to_dict() | resolved, "trainings": trainings, "paths": paths}
