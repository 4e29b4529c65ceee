"""The RPC handlers for the worker as a whole."""

from importlib import metadata

import torch
from google.protobuf.message import Message
from grpc import ServicerContext

from hedgerow_protos.build import compute_build_id
from hedgerow_protos.forms import to_message
from hedgerow_protos.v1 import service_pb2 as pb
from hedgerow_worker import memory, parallel
from hedgerow_worker.learning.policies import list_engines
from hedgerow_worker.rpc.telemetry import Telemetry
from hedgerow_worker.store import jobs
from hedgerow_worker.store.registry import MAX_MODELS, Registry


class ServiceCalls:
    """Each method serves the RPC of the same name, which service.proto documents."""

    def __init__(self, registry: Registry, telemetry: Telemetry) -> None:
        self.registry, self.telemetry = registry, telemetry
        self._build_id = compute_build_id()  # Before an upgrade can replace the files of this running process.

    def describe(self, request: pb.DescribeRequest, context: ServicerContext) -> Message:
        availability = {"cpu": True, "cuda": torch.cuda.is_available(), "metal": torch.backends.mps.is_available()}
        return pb.DescribeResponse(
            version=metadata.version("hedgerow"),
            build=self._build_id,
            engines=list_engines(),
            devices=[name for name, is_available in availability.items() if is_available],
            threads=parallel.THREAD_COUNT,
            max_models=MAX_MODELS,
            durable=self.registry.is_durable,
            max_memory_bytes=memory.budget.limit,
        )

    def list_models(self, request: pb.ListModelsRequest, context: ServicerContext) -> Message:
        return pb.ListModelsResponse(models=self.registry.list_ids())

    def get_overview(self, request: pb.GetOverviewRequest, context: ServicerContext) -> Message:
        overviews = [job.get_overview() for job in jobs.list_active_jobs()]
        return to_message(pb.GetOverviewResponse, {"models": self.registry.list_summaries(), "jobs": overviews})

    def get_telemetry(self, request: pb.GetTelemetryRequest, context: ServicerContext) -> Message:
        return pb.GetTelemetryResponse(text=self.telemetry.render_metrics())
