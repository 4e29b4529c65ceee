"""The HTTP operations: each one's RPC, and the handlers of those whose JSON differs from the RPC's messages."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import numpy as np
import orjson

from hedgerow.errors import HedgerowError
from hedgerow.results import Comparison
from hedgerow_gateway.bodies import LARGE_BYTES, MAX_BODY_BYTES
from hedgerow_gateway.failures import HttpError
from hedgerow_gateway.worker_connection import WorkerConnection, offload_if
from hedgerow_protos import checkpoint_json
from hedgerow_protos.arrays import to_numeric_array
from hedgerow_protos.errors import SchemaError, suggest_name
from hedgerow_protos.forms import Fields, get_key_fields
from hedgerow_protos.v1 import service_pb2

BACKEND = "volt_burn"
ORIGINAL_OPERATIONS = "checkpoint drop_batch evaluate infer register_dataset status update upload".split()
MODEL_ROUTE = "/v2/native/models/{model_id}"

# An update stores a row index, a loss, a gradient and a seed for each path, in addition to the batch.
_WORKING_BYTES_PER_PATH = 64

Handler = Callable[[WorkerConnection, Fields], Awaitable[Fields]]


@dataclass(frozen=True)
class Operation:
    """An HTTP route and its RPC.

    `handler` receives the body, with `model_id` from the route; without a handler the body is passed to `rpc`
    unchanged. `reply_field` selects one field of the RPC's reply as the response. `hidden_fields` are request fields
    that HTTP callers may not set.
    """

    name: str
    method: str
    route: str
    summary: str
    rpc: str
    handler: Handler | None = None
    reply_field: str | None = None
    hidden_fields: tuple[str, ...] = ()

    async def run(self, worker: WorkerConnection, fields: Fields) -> Fields:
        """Execute the operation with the request's `fields` and return the response's fields."""
        for name in self.hidden_fields:
            if name in fields:
                raise SchemaError(name, "unknown field")
        if self.handler:
            return await self.handler(worker, fields)
        reply = await worker.call(self.rpc, fields)
        return reply[self.reply_field] if self.reply_field else reply


async def _check_health(worker: WorkerConnection, _: Fields) -> Fields:
    await worker.call("Describe", {})
    return {"service": "jormungandr", "ts": time.time()}


async def _list_backends(worker: WorkerConnection, _: Fields) -> Fields:
    description = await worker.call("Describe", {})
    return {
        "backends": [{"name": BACKEND, "protocol": checkpoint_json.SCHEMA}],
        "operations": ORIGINAL_OPERATIONS,
        "added_operations": sorted(MODEL_OPERATIONS.keys() - ORIGINAL_OPERATIONS),
        "max_models": description["max_models"],
        "max_message_bytes": MAX_BODY_BYTES,
        "engines": description["engines"],
        "devices": description["devices"],
    }


async def _create_model(worker: WorkerConnection, body: Fields) -> Fields:
    valid_keys = ("model_id", "backend", "config", "checkpoint", "request_id")
    for key in body.keys() - valid_keys:
        hint = suggest_name(key, valid_keys)
        raise HttpError(400, f"unsupported native model fields: {key:.100}: unknown field; {hint}")
    fields = {key: value for key, value in body.items() if value is not None}
    if not isinstance(fields.get("model_id", ""), str):
        raise HttpError(400, "invalid native model_id: model_id: must be text")
    if fields.pop("backend", BACKEND) != BACKEND:
        prefix = "native backend is not configured by the service administrator"
        raise HttpError(400, f"{prefix}: backend: must be {BACKEND!r}")
    if "checkpoint" not in fields:
        reply = await worker.call("CreateModel", fields | {"config": _normalize_objective(fields.get("config"))})
    elif "config" in fields:
        raise HttpError(400, "supply config or checkpoint, rather than both")
    else:
        try:
            checkpoint = await asyncio.to_thread(checkpoint_json.parse_checkpoint, fields["checkpoint"])
            reply = await worker.call("RestoreModel", fields | {"checkpoint": checkpoint})
        except SchemaError as error:
            raise HttpError(400, f"invalid input: incompatible native checkpoint: {error}") from None
        except HedgerowError as error:
            error.field = checkpoint_json.to_json_path(error.field, checkpoint)
            raise
    return {"model_id": reply["status"]["model_id"]} | _format_status(reply["status"])


def _normalize_objective(config: object) -> object:
    """Drop the extra keys of an objective that has no parameter, since the HTTP API ignores them."""
    if not isinstance(config, dict) or not isinstance(objective := config.get("objective"), dict):
        return config
    kind = objective.get("kind")
    return config | {"objective": {"kind": kind}} if kind in ("squared_loss", "semi_squared_loss") else config


async def _get_status(worker: WorkerConnection, body: Fields) -> Fields:
    return _format_status((await worker.call("GetModel", {"model_id": body["model_id"]}))["status"])


def _format_status(status: Fields) -> Fields:
    config = checkpoint_json.export_config(status["config"])
    return {
        "schema": checkpoint_json.SCHEMA,
        "backend": "burn",
        **{name: config[name] for name in ("policy_engine", "target", "precision")},
        **dict.fromkeys(("fusion_compiled", "fusion_active"), status["fused"]),
        **{name: status[name] for name in ("version", "resident_batches", "dataset_count", "provenance_bytes")},
        **{name: status[name] for name in ("plain_reason", "memory_width", "named_versions") if status.get(name)},
        "config": config,
    }


async def _get_checkpoint(worker: WorkerConnection, body: Fields) -> Fields:
    reply = await worker.call("GetCheckpoint", {"model_id": body["model_id"]})
    return await asyncio.to_thread(checkpoint_json.export_checkpoint, reply["checkpoint"])


async def _upload_batch(worker: WorkerConnection, body: Fields) -> Fields:
    if isinstance(batch := body.get("batch"), dict):
        is_large = isinstance(batch.get("marks"), list) and 16 * len(batch["marks"]) > LARGE_BYTES
        body = body | await offload_if(is_large, _parse_and_hash, batch)
    resident = (await worker.call("UploadBatch", body))["batch"]
    size = resident.pop("resident_bytes")
    sizes = {"resident": size, "estimated_working": size + _WORKING_BYTES_PER_PATH * resident["paths"]}
    resident |= {f"{kind}_{memory}_bytes": size for kind, size in sizes.items() for memory in ("compute", "host")}
    return dict(resident)


def _parse_and_hash(raw_batch: Fields) -> Fields:
    """Return the batch with lists converted to arrays, and the SHA-256 of its compact JSON in field order."""

    def to_floats(name: str, values: object) -> object:
        return to_numeric_array(name, values).astype(np.float64, copy=False) if isinstance(values, list) else values

    order = [*get_key_fields(service_pb2.Batch.DESCRIPTOR), *raw_batch]
    batch = {name: to_floats(f"batch.{name}", raw_batch[name]) for name in order if raw_batch.get(name) is not None}
    canonical = dict(batch)
    if isinstance(source := batch.get("provenance"), dict):
        first_path = str(source.get("first_path")).lstrip("0") or "0"
        canonical["provenance"] = {"dataset_id": source.get("dataset_id"), "first_path": first_path}
    if isinstance(exercise := batch.get("exercise"), dict):
        steps = exercise.get("settlement_step")
        amounts = to_floats("batch.exercise.settlement_amounts", exercise.get("settlement_amounts"))
        if isinstance(steps, list) and float in map(type, steps):
            raise SchemaError("batch.exercise.settlement_step", "invalid type: expected whole numbers")
        batch["exercise"] = exercise | {"settlement_amounts": amounts}
        canonical["exercise"] = {"settlement_step": steps, "settlement_amounts": amounts}
    try:
        digest = hashlib.sha256(orjson.dumps(canonical, option=orjson.OPT_SERIALIZE_NUMPY)).hexdigest()
    except orjson.JSONEncodeError:
        raise SchemaError("batch", "is nested too deeply") from None
    return {"batch": batch, "label_sha256": digest}


async def _evaluate_batch(worker: WorkerConnection, body: Fields) -> Fields:
    if not isinstance(needs_report := body.pop("report", None), bool | None):
        raise SchemaError("report", "invalid type: expected true or false")
    reply = await worker.call("Evaluate", body | {"compare": True} if needs_report else body)
    reply["holdings"] = list(reply["holdings"].swapaxes(0, 1)) if "holdings" in reply else []
    if "exercise" in reply:
        reply["pnl_reference"] = "common_terminal_bank_account_after_settlement"
    if needs_report:
        reply["report_html"] = await asyncio.to_thread(Comparison(reply["comparison"]).render_report)
    return reply


async def _render_report(worker: WorkerConnection, body: Fields) -> Fields:
    result = (await worker.call("GetStudy", body))["result"]
    return {"report_html": await asyncio.to_thread(Comparison(result["comparison"]).render_report, result)}


def _define_post(name: str, summary: str, rpc: str, handler: Handler | None = None, **options: object) -> Operation:
    """Return the operation `POST /v2/native/models/{model_id}/{name}`."""
    return Operation(name, "POST", f"{MODEL_ROUTE}/{name}", summary, rpc, handler, **options)  # type: ignore[arg-type]


MODEL_OPERATIONS = {
    operation.name: operation
    for operation in (
        _define_post("status", "A model's status", "GetModel", _get_status),
        _define_post("register_dataset", "Assign ranges of paths to splits", "RegisterDataset"),
        _define_post("upload", "Upload a batch", "UploadBatch", _upload_batch, hidden_fields=("label_sha256",)),
        _define_post("simulate", "Simulate a batch from a dataset's scenario", "Simulate", reply_field="batch"),
        _define_post("drop_batch", "Delete a batch", "DropBatch"),
        _define_post("update", "One update on a whole batch", "Update"),
        _define_post("train", "Many updates, as a job", "Train", reply_field="job"),
        _define_post("get_job", "A job's state", "GetJob", reply_field="job"),
        _define_post("cancel_job", "Stop a job and keep its updates", "CancelJob", reply_field="job"),
        _define_post("name_version", "Save the current version under a name", "NameVersion"),
        _define_post("drop_version", "Delete a named version", "DropVersion"),
        _define_post("roll_back", "Create a version with a named version's weights", "RollBack"),
        _define_post("report", "The report of the study that made the model", "GetStudy", _render_report),
        _define_post("evaluate", "Evaluate the policy and any given holdings", "Evaluate", _evaluate_batch),
        _define_post("infer", "Target holdings at one date", "Infer"),
        _define_post("quote", "Prices and hedges for members of the policy's family", "Quote"),
        _define_post("decide_exercise", "Whether a holder exercises now", "DecideExercise"),
        _define_post("hedge", "Orders from today's market and holdings", "Hedge"),
        _define_post("get_ledger", "The policy's account on test paths, date by date", "GetLedger"),
        _define_post("export", "One date's decision as an ONNX model", "Export"),
        _define_post("checkpoint", "The model's complete training state", "GetCheckpoint", _get_checkpoint),
    )
}

OPERATIONS = [
    Operation("health", "GET", "/health", "Whether the service is ready", "Describe", _check_health),
    Operation("backends", "GET", "/v2/native/backends", "What the service offers", "Describe", _list_backends),
    Operation("list", "GET", "/v2/native/models", "The models' ids", "ListModels"),
    Operation("overview", "GET", "/v2/native/overview", "Each model, and all running work", "GetOverview"),
    Operation("cancel", "POST", "/v2/native/cancel_job", "Stop any running work", "CancelJob", reply_field="job"),
    Operation("create", "POST", "/v2/native/models", "Create or restore a model", "CreateModel", _create_model),
    Operation("get", "GET", MODEL_ROUTE, "A model's status", "GetModel", _get_status),
    Operation("delete", "DELETE", MODEL_ROUTE, "Delete a model", "DeleteModel"),
    Operation("metrics", "GET", f"{MODEL_ROUTE}/metrics", "Recent updates and evaluations", "GetMetrics"),
    *MODEL_OPERATIONS.values(),
    Operation("sample", "POST", "/v2/native/sample", "A scenario's paths", "Sample"),
    Operation("price", "POST", "/v2/native/price", "A book's value and Greeks", "Price"),
    Operation("run_study", "POST", "/v2/native/run_study", "Train and assess a study", "RunStudy"),
    Operation("value_exercise", "POST", "/v2/native/value_exercise", "Bound an early-exercise price", "ValueExercise"),
    Operation("calibrate", "POST", "/v2/native/calibrate", "Fit a market to quotes or a history", "Calibrate"),
    Operation("backtest", "POST", "/v2/native/backtest", "Walk a study forward through a history", "Backtest"),
]
