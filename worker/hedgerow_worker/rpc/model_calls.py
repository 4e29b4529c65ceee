"""The RPC handlers for resident models."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from google.protobuf.message import Message
from grpc import ServicerContext

from hedgerow_protos.arrays import ArrayPacker, ArrayUnpacker
from hedgerow_protos.forms import Fields, to_dict, to_message
from hedgerow_protos.v1 import service_pb2 as pb
from hedgerow_worker import memory
from hedgerow_worker.errors import Reason, RequestError, prefix_error_field
from hedgerow_worker.learning.config import Config
from hedgerow_worker.rpc import calls
from hedgerow_worker.rpc.calls import Stream
from hedgerow_worker.rpc.conversion import to_fields
from hedgerow_worker.store import jobs, named_versions, queries, training_jobs
from hedgerow_worker.store.batches import Placement, StoredBatch
from hedgerow_worker.store.datasets import Dataset
from hedgerow_worker.store.jobs import Job
from hedgerow_worker.store.model import Model, UpdateRequest
from hedgerow_worker.store.registry import Registry
from hedgerow_worker.store.snapshot import Snapshot
from hedgerow_worker.store.study_results import load_study_result

_MAX_INLINE_HASH_BYTES, _TRIM_THRESHOLD_BYTES = 1 << 18, 16 << 20
_FIELD_PREFIXES = {"paths": "batch.", "dataset_id": "batch.provenance.", "first_path": "batch.provenance."}


class _Hasher:
    """A SHA-256 that moves to a thread at the first large chunk, because hashing takes as long as receiving."""

    def __init__(self) -> None:
        self.thread, self._digest = ThreadPoolExecutor(1), hashlib.sha256()
        self._pending: Future[None] | None = None

    def update(self, content: Any) -> None:
        if self._pending or content.nbytes > _MAX_INLINE_HASH_BYTES:
            self._pending = self.thread.submit(self._digest.update, content)
        else:
            self._digest.update(content)

    def hexdigest(self) -> str:
        if self._pending:
            self._pending.result()
        return self._digest.hexdigest()


class ModelCalls:
    """Each public method serves the RPC of the same name, which service.proto documents."""

    def __init__(self, registry: Registry) -> None:
        self.registry, self._dropped_bytes = registry, 0

    def _resolve(self, request: Any, inbox: ArrayUnpacker | None = None) -> tuple[Model, Fields]:
        """Return the model that `request` names, and the request's other fields."""
        model, fields = self.registry.get(request.model_id), to_dict(request, inbox)
        del fields["model_id"]
        return model, fields

    def create_model(self, request: pb.CreateModelRequest, context: ServicerContext) -> Message:
        fields = to_dict(request)

        def build() -> Snapshot:
            with prefix_error_field("config"):
                return Snapshot.from_config(Config.from_fields(fields.get("config", {})).with_new_model_defaults())

        digest = hashlib.sha256(request.SerializeToString(deterministic=True)).hexdigest()
        model = self.registry.create(request.model_id, build, fields.get("request_id"), digest)
        return to_message(pb.CreateModelResponse, {"status": model.get_status()})

    def restore_model(self, requests: Iterator[pb.RestoreModelRequest], context: ServicerContext) -> Message:
        digest = hashlib.sha256()  # Only distinguishes a retry from a reuse of `request_id`.
        request, inbox = calls.open_stream(
            requests, lambda content: digest.update(content if request.request_id else b"")
        )
        fields = to_dict(request, inbox)
        inbox.require_end()
        if "checkpoint" not in fields:
            raise RequestError("checkpoint", "is required")

        def build() -> Snapshot:
            with prefix_error_field("checkpoint"):
                return Snapshot.from_checkpoint(fields["checkpoint"])

        digest.update(request.SerializeToString(deterministic=True))
        model = self.registry.create(request.model_id, build, fields.get("request_id"), digest.hexdigest())
        return to_message(pb.RestoreModelResponse, {"status": model.get_status()})

    def get_model(self, request: pb.GetModelRequest, context: ServicerContext) -> Message:
        return to_message(pb.GetModelResponse, {"status": self.registry.get(request.model_id).get_status()})

    def delete_model(self, request: pb.DeleteModelRequest, context: ServicerContext) -> Message:
        self.registry.delete(request.model_id)
        memory.release_freed_blocks()
        return pb.DeleteModelResponse(deleted=request.model_id)

    def get_metrics(self, request: pb.GetMetricsRequest, context: ServicerContext) -> Message:
        model = self.registry.get(request.model_id)
        return to_message(pb.GetMetricsResponse, {"model_id": model.id, "history": list(model.history)})

    def get_checkpoint(self, request: pb.GetCheckpointRequest, context: ServicerContext) -> Stream:
        checkpoint = self.registry.get(request.model_id).snapshot.to_checkpoint()
        return calls.stream_reply(pb.GetCheckpointResponse, {"checkpoint": checkpoint})

    def register_dataset(self, request: pb.RegisterDatasetRequest, context: ServicerContext) -> Message:
        model, fields = self._resolve(request)
        dataset = Dataset.from_fields(fields)
        reply = dataset.model_dump(include={"dataset_id", "partitions"})
        if model.register_dataset(dataset):
            reply["provenance_bytes"] = model.snapshot.datasets.provenance_bytes
        else:
            reply["already_registered"] = True
        return to_message(pb.RegisterDatasetResponse, reply)

    def upload_batch(self, requests: Iterator[pb.UploadBatchRequest], context: ServicerContext) -> Message:
        request, inbox = calls.open_stream(requests, (hasher := _Hasher()).update)
        model, fields = self.registry.get(request.model_id), to_dict(request.batch.provenance)
        if not request.HasField("batch"):
            raise RequestError("batch", "is required")
        fields |= to_dict(request, only=("batch_id", "split")) | to_dict(request.batch, only=("paths",))
        try:
            placement = Placement.parse(fields)
        except RequestError as error:
            raise RequestError(_FIELD_PREFIXES.get(error.field, "") + error.field, error.cause) from None

        def receive() -> tuple[Fields, Callable[[], str]]:
            arrays = to_dict(request.batch, inbox, "batch")
            inbox.require_end()
            return arrays, hasher.hexdigest

        with hasher.thread:
            stored_batch = model.upload_batch(placement, receive, request.label_sha256)
        return to_message(pb.UploadBatchResponse, _describe_batch(stored_batch))

    def simulate(self, request: pb.SimulateRequest, context: ServicerContext) -> Stream:
        model, fields = self._resolve(request)
        simulate = functools.partial(model.simulate_batch, Placement.parse(fields))
        return calls.stream_job(pb.SimulateResponse, context, lambda monitor: _describe_batch(simulate(monitor)))

    def drop_batch(self, request: pb.DropBatchRequest, context: ServicerContext) -> Message:
        model, fields = self._resolve(request)
        dropped, size = model.drop_batch(fields.get("batch_id"))
        self._dropped_bytes += size
        if self._dropped_bytes > _TRIM_THRESHOLD_BYTES:
            self._dropped_bytes = 0
            memory.release_freed_blocks()
        return pb.DropBatchResponse(dropped=dropped)

    def update(self, request: pb.UpdateRequest, context: ServicerContext) -> Message:
        model, fields = self._resolve(request)
        return pb.UpdateResponse(**model.apply_update(UpdateRequest.parse(fields), context.is_active))

    def train(self, request: pb.TrainRequest, context: ServicerContext) -> Message:
        model, fields = self._resolve(request)
        wait = fields.pop("wait", True)
        job = training_jobs.start_job(model, training_jobs.TrainRequest.parse(fields), wait, context.is_active)
        if wait:
            calls.require_success(_wait_for_job(job, context).get_status())
        return to_message(pb.TrainResponse, {"job": job.get_status()})

    def _find_job(self, request: Any) -> Job:
        model, fields = self._resolve(request)
        return model.get_job(fields.get("job_id"))

    def get_job(self, request: pb.GetJobRequest, context: ServicerContext) -> Message:
        return to_message(pb.GetJobResponse, {"job": self._find_job(request).get_status()})

    def watch_job(self, request: pb.WatchJobRequest, context: ServicerContext) -> Stream:
        job, state = self._find_job(request), "running"
        while state == "running" and context.is_active():
            job.ended.wait(calls.REPORT_INTERVAL_SECONDS)
            state = (status := job.get_status())["state"]
            yield to_message(pb.WatchJobResponse, {"job": status})

    def cancel_job(self, request: pb.CancelJobRequest, context: ServicerContext) -> Message:
        job = self._find_job(request) if request.model_id else _find_active_job(request.job_id)
        job.cancel()
        return to_message(pb.CancelJobResponse, {"job": _wait_for_job(job, context).get_status()})

    def name_version(self, request: pb.NameVersionRequest, context: ServicerContext) -> Message:
        model, fields = self._resolve(request)
        return pb.NameVersionResponse(**named_versions.name_version(model, named_versions.NameRequest.parse(fields)))

    def drop_version(self, request: pb.DropVersionRequest, context: ServicerContext) -> Message:
        model, fields = self._resolve(request)
        return pb.DropVersionResponse(**named_versions.drop_version(model, named_versions.DropRequest.parse(fields)))

    def roll_back(self, request: pb.RollBackRequest, context: ServicerContext) -> Message:
        model, fields = self._resolve(request)
        reply = named_versions.roll_back(model, named_versions.RollBackRequest.parse(fields), context.is_active)
        return pb.RollBackResponse(**reply)

    def get_study(self, request: pb.GetStudyRequest, context: ServicerContext) -> Stream:
        result = load_study_result(self.registry.get(request.model_id))
        return calls.stream_reply(pb.GetStudyResponse, {"result": result})

    def evaluate(self, requests: Iterator[pb.EvaluateRequest], context: ServicerContext) -> Stream:
        request, inbox = calls.open_stream(requests)
        model, fields = self._resolve(request, inbox)
        strategies = fields.pop("strategies")
        reply = queries.evaluate_batch(model, queries.EvaluateRequest.parse(fields), strategies)
        return calls.stream_reply(pb.EvaluateResponse, to_fields(reply))

    def infer(self, request: pb.InferRequest, context: ServicerContext) -> Message:
        """Serve Infer without the generic message conversion, to minimize latency."""
        model, inbox, reply = self.registry.get(request.model_id), ArrayUnpacker(), pb.InferResponse()
        fields = {field.name: value for field, value in request.ListFields()}
        del fields["model_id"]
        scalars = fields.pop("step", None), fields.pop("paths", None), fields.pop("sharpen_gate", None)
        version_name = fields.pop("version_name", None)
        arrays = {name: inbox.unpack(name, array) for name, array in fields.items()}
        reply.version, results = queries.infer(model, *scalars, arrays, version_name)
        for name, values in results.items():
            ArrayPacker(streams=False).pack(values, getattr(reply, name))
        return reply


def _find_active_job(job_id: str) -> Job:
    if (job := next((job for job in jobs.list_active_jobs() if job.id == job_id), None)) is None:
        raise RequestError("job_id", f"{job_id!r} is neither running nor queued", Reason.NOT_FOUND)
    return job


def _wait_for_job(job: Job, context: ServicerContext) -> Job:
    while not job.ended.wait(calls.REPORT_INTERVAL_SECONDS) and context.is_active():
        pass
    return job


def _describe_batch(stored_batch: StoredBatch) -> Fields:
    batch = stored_batch.placement.model_dump(include={"batch_id", "paths", "split"})
    sizes = {"resident_bytes": stored_batch.batch.size_bytes, "redrawn_paths": stored_batch.redrawn_paths}
    return {"batch": batch | sizes | {"batch_sha256": stored_batch.sha256}}
