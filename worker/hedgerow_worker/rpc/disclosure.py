"""Redaction for the inference token. Each table is an allowlist, so a new field or message is withheld by default."""

import contextlib
import re
from collections.abc import Iterator

from google.protobuf.message import Message

from hedgerow_protos.v1 import desk_pb2, exercise_pb2, service_pb2
from hedgerow_worker.errors import Reason, RequestError
from hedgerow_worker.rpc import calls
from hedgerow_worker.store.registry import Registry

_ADVICE = "the full token gets the details"

# By request field, without indices or map keys. No text depends on the study or on the value that was sent.
_PUBLIC_CAUSES = {
    "as_of": "must be a trading day on which the policy decides; give either as_of or date",
    "date": "must be a date on which the policy decides",
    "model_id": "names a model that cannot serve this call",
    "underlyings": "must give each of the study's underlyings, with the state that the policy observes",
    "underlyings.name": "must name each of the study's underlyings once",
    "underlyings.spot": "is required: today's price",
    "underlyings.fixings": "must have the spot on each trading date before today",
    "underlyings.factors": "must give the model's stochastic factors, such as a volatility from 0 to 5",
    "underlyings.quote": "must have a price or a volatility that the model can give, and replaces factors",
    "holdings": "must give each of the policy's instruments, and no other",
    "wealth": "is required: the premium plus the hedge's profit so far, less fees",
    "memory": "must be the memory of the previous date's reply",
    "book": "must have all the unexpired positions that the policy was trained for, and no other",
    "terms": "must be terms of the policy's family, within their ranges",
    "spots": "must have a positive spot for each path and underlying",
    "volatilities": "must have a value for each path and stochastic volatility, and is otherwise left out",
}
_PUBLIC_FIELDS = {
    "HedgeResponse": {"version", "date", "as_of", "orders", "memory", "outside_training"},
    "DecideExerciseResponse": {"version", "exercise", "holdings"},
    "ModelStatus": {
        *("model_id", "version", "config", "fused", "plain_reason"),
        *("resident_batches", "dataset_count", "memory_width", "named_versions"),
    },
    "Config": {"target", "precision", "policy_engine", "policy"},
    "PolicyConfig": {
        *("time_steps", "feature_count", "hedge_count", "max_batch_rows"),
        *("include_previous_holdings", "include_wealth", "memory_cells"),
    },
}


def forbid_per_position_fields(request: desk_pb2.HedgeRequest) -> None:
    """For the inference token, reject the fields whose effect on the orders would reveal single positions."""
    if not calls.current.get().is_inference_only:
        return
    if request.exercised:
        raise RequestError("exercised", "needs the full token, as it selects positions of the book", Reason.FORBIDDEN)
    for index, observed in enumerate(request.underlyings):
        if observed.quotes:
            cause = "needs the full token, as the book selects among them; give factors or one quote"
            raise RequestError(f"underlyings[{index}].quotes", cause, Reason.FORBIDDEN)


@contextlib.contextmanager
def redact_errors() -> Iterator[None]:
    """Around code that reads a study, replace each error's cause by a fixed text for the inference token."""
    try:
        yield
    except RequestError as error:
        if not calls.current.get().is_inference_only:
            raise
        parts = error.field.split(".")
        for field in (".".join(parts[:2]), parts[0]):
            if cause := _PUBLIC_CAUSES.get(re.sub(r"(?<=^underlyings)\[\d+\]", "", field)):
                raise RequestError(field, f"{cause}; {_ADVICE}", error.reason) from None
        raise RequestError("", f"the policy cannot answer this request; {_ADVICE}", error.reason) from None


def redact_failure(error: RequestError) -> RequestError:
    """Withhold the text of an unexpected exception or a failed load, which can quote any stored value."""
    if error.reason is Reason.INTERNAL:
        return RequestError("", "the call failed; the worker's log has the details", error.reason)
    if error.reason is Reason.UNKNOWN_MODEL:
        return RequestError(error.field, f"names no model that is available; {_ADVICE}", error.reason)
    return error


def redact_reply(reply: Message, registry: Registry) -> None:
    """Clear the fields of `reply` that hold the terms, values or settings of a book or a study."""
    if isinstance(reply, desk_pb2.HedgeResponse):
        _clear_private_fields(reply)
        if reply.outside_training:
            reply.warnings.append(f"Today's state is outside the range of the training paths; {_ADVICE}.")
    elif isinstance(reply, exercise_pb2.DecideExerciseResponse):
        _clear_private_fields(reply)
    elif isinstance(reply, service_pb2.GetModelResponse):
        status = reply.status
        if any(dataset.scenario for dataset in registry.get(status.model_id).snapshot.datasets.by_id.values()):
            for message in (status, status.config, status.config.policy):
                _clear_private_fields(message)


def _clear_private_fields(message: Message) -> None:
    public_fields = _PUBLIC_FIELDS[message.DESCRIPTOR.name]
    for field, _ in message.ListFields():
        if field.name not in public_fields:
            message.ClearField(field.name)
