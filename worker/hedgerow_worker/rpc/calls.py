"""What all RPC handlers share: streamed requests and replies, progress, cancellation and errors."""

import contextvars
import logging
import queue
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, NoReturn

import grpc
from google.protobuf.message import Message

from hedgerow_protos import forms
from hedgerow_protos.arrays import ArrayPacker, ArrayUnpacker
from hedgerow_protos.errors import SchemaError
from hedgerow_protos.transport import CALLER_HEADER, FAILURE_TRAILER
from hedgerow_protos.v1.common_pb2 import Failure
from hedgerow_worker.errors import Reason, RequestError, to_request_error
from hedgerow_worker.memory import budget
from hedgerow_worker.progress import Monitor, Progress
from hedgerow_worker.store import jobs

REPORT_INTERVAL_SECONDS = 0.1

Stream = Iterator[Message | bytes]

_CODES = {
    Reason.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.UNKNOWN_MODEL: grpc.StatusCode.NOT_FOUND,
    Reason.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.ALREADY_EXISTS: grpc.StatusCode.ALREADY_EXISTS,
    Reason.STALE_VERSION: grpc.StatusCode.ABORTED,
    Reason.WRONG_SPLIT: grpc.StatusCode.FAILED_PRECONDITION,
    Reason.NOT_FINITE: grpc.StatusCode.OUT_OF_RANGE,
    Reason.LIMIT: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.NO_DEVICE: grpc.StatusCode.FAILED_PRECONDITION,
    Reason.CANCELLED: grpc.StatusCode.CANCELLED,
    Reason.ENGINE_FAILED: grpc.StatusCode.FAILED_PRECONDITION,
    Reason.BUSY: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.INTERNAL: grpc.StatusCode.INTERNAL,
    Reason.STORAGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Reason.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
}
# Trailers are limited to 8 KiB, and a cause can quote a caller's text.
_MAX_TEXT_BYTES = 600

_log = logging.getLogger(__name__)


@dataclass
class Call:
    """The RPC that a thread is serving, as identified in logs and in the list of jobs."""

    name: str
    model_id: str = ""
    title: str = ""
    is_inference_only: bool = False

    def record_request(self, request: Any) -> Any:
        """Record the model id and the study name of `request`, and return it."""
        self.model_id = getattr(request, "model_id", "")[:100]
        self.title = getattr(getattr(request, "study", None), "name", "")[:200]
        return request

    def record_stream(self, requests: Iterator[Any]) -> Iterator[Any]:
        """Yield `requests`, applying `record_request` to the first."""
        if (first := next(requests, None)) is not None:
            yield self.record_request(first)
            yield from requests


current: contextvars.ContextVar[Call] = contextvars.ContextVar("call")


def get_header(context: grpc.ServicerContext, name: str) -> str:
    """Return the value of the request metadata key `name`, or an empty string."""
    return next((str(value) for key, value in context.invocation_metadata() if key == name), "")


def convert_exception(context: grpc.ServicerContext, error: Exception) -> RequestError:
    """Return the error to send to the caller for `error`, with its text truncated. Log an unexpected exception."""
    if isinstance(error, SchemaError):
        error = RequestError(error.field, error.cause)
    if not isinstance(error, RequestError) and not context.is_active():
        error = RequestError("", "the call was cancelled", Reason.CANCELLED)
    if (failure := to_request_error(error)).reason is Reason.INTERNAL and not isinstance(error, RequestError):
        _log.error("A call failed", exc_info=error)
    failure.field, failure.cause = (
        text.encode(errors="replace")[:_MAX_TEXT_BYTES].decode(errors="ignore")
        for text in (failure.field, failure.cause)
    )
    return failure


def abort(context: grpc.ServicerContext, failure: RequestError) -> NoReturn:
    """End the RPC with the status code of `failure`, and a Failure message in the trailers."""
    trailer = forms.to_message(Failure, failure.to_dict()).SerializeToString()
    context.set_trailing_metadata(((FAILURE_TRAILER, trailer),))
    context.abort(_CODES[failure.reason], str(failure))


def open_stream(
    requests: Iterator[Any], observe: Callable[[Any], object] = lambda content: None
) -> tuple[Any, ArrayUnpacker]:
    """Return the first message of a stream, and an inbox for its arrays that passes their content to `observe`."""
    if (first := next(requests, None)) is None:
        raise RequestError("", "the stream has no message")
    if first.chunk:
        raise RequestError("chunk", "must not be in the first message")
    return first, ArrayUnpacker((request.chunk for request in requests), budget.require, observe)


def stream_reply(kind: type[Message], fields: forms.Fields) -> Stream:
    """Yield `fields` as a message of type `kind`, then the chunks of its arrays."""
    outbox = ArrayPacker()
    yield forms.to_message(kind, fields, outbox)
    yield from outbox.iter_chunks()


def stream_job(kind: type[Message], context: grpc.ServicerContext, work: Callable[[Monitor], forms.Fields]) -> Stream:
    """Run `work` as a job, and yield its progress and then its reply. The job is cancelled if the call ends."""
    call, events = current.get(), queue.SimpleQueue[Progress | forms.Fields]()
    caller = get_header(context, CALLER_HEADER) or context.peer()
    job = jobs.Job(call.name, (caller, call.name), call.model_id, call.title)
    job.on_progress, replies = events.put, []

    def run(monitor: Monitor) -> forms.Fields:
        try:
            replies.append(work(monitor))
        except SchemaError as error:
            raise RequestError(error.field, error.cause) from None
        return {"state": "done"}

    jobs.require_capacity()
    if not context.add_callback(job.cancel):
        return
    job.start(run, events.put)
    if job.is_queued:
        yield forms.to_message(kind, {"progress": job.get_status()["progress"]})
    stage, last_report = None, time.monotonic()
    while isinstance(event := events.get(), Progress):
        if time.monotonic() - last_report > REPORT_INTERVAL_SECONDS or stage not in (None, event.stage):
            stage, last_report = event.stage, time.monotonic()
            yield forms.to_message(kind, {"progress": asdict(event)})
    if event["state"] == "cancelled":
        raise RequestError("", "the call was cancelled", Reason.CANCELLED)
    require_success(event)
    yield from stream_reply(kind, replies.pop())


def require_success(status: forms.Fields) -> None:
    """Raise the failure in a job's `status`, if it has one."""
    if failure := status.get("failure"):
        raise RequestError(**failure | {"reason": Reason[failure["reason"].upper()]})
