"""Routing, authorization and the `{"ok": ...}` envelope of HTTP requests."""

import logging
import re
import time

from aiohttp import web

from hedgerow.errors import HedgerowError
from hedgerow_gateway import bodies, dashboard, failures, openapi
from hedgerow_gateway.failures import HttpError
from hedgerow_gateway.operations import MODEL_OPERATIONS, MODEL_ROUTE, OPERATIONS, Operation
from hedgerow_gateway.telemetry import Telemetry
from hedgerow_gateway.worker_connection import WorkerConnection, caller_address, is_inference_only, offload_if
from hedgerow_protos.access import Tokens, is_loopback
from hedgerow_protos.errors import SchemaError, suggest_name
from hedgerow_protos.forms import Fields

_ROUTES = {(operation.method, operation.route): operation for operation in OPERATIONS}
_LARGE_REPLIES = ("checkpoint", "evaluate", "sample", "run_study", "quote", "get_ledger", "export", "backtest")
_MODELS_SEGMENTS = ["v2", "native", "models"]

_log = logging.getLogger(__name__)


def create_app(worker: WorkerConnection, host: str, tokens: Tokens, telemetry: Telemetry) -> web.Application:
    """Return the aiohttp application that forwards requests to `worker`. `host` is the listening address."""

    def authorize(request: web.Request, rpc: str) -> None:
        if denial := tokens.check_access(request.headers.get("Authorization", ""), rpc):
            raise failures.convert_worker_error("", None, HedgerowError("Authorization", denial[1], denial[0]))

    async def serve_resource(request: web.Request, name: str) -> web.Response | None:
        """Return the metrics, the OpenAPI document or a dashboard file, or None if `name` is none of these."""
        if name == "metrics":
            authorize(request, "GetTelemetry")
            return await telemetry.collect_metrics(worker)
        return bodies.make_response(openapi.build_document()) if name == "openapi.json" else dashboard.serve_file(name)

    async def handle_request(request: web.Request) -> web.Response:
        start_time, operation = time.perf_counter(), None
        try:
            _reject_cross_origin(request, host)
            # Doubled and trailing slashes are ignored, and segments are not percent-decoded.
            segments = [segment for segment in request.raw_path.partition("?")[0].split("/") if segment]
            is_top_level_get = request.method == "GET" and len(segments) < 2
            if is_top_level_get and (resource := await serve_resource(request, "".join(segments))) is not None:
                return resource
            operation, model_id = _match_route(request.method, segments)
            if operation.name != "health":
                authorize(request, operation.rpc)
            caller_address.set(request.remote or "gateway")
            is_inference_only.set(tokens.is_inference(request.headers.get("Authorization", "")))
            body = await bodies.read_json(request) if request.method == "POST" else {}
            reply = {"ok": True} | await _run_operation(worker, operation, model_id, body)
            response = await offload_if(operation.name in _LARGE_REPLIES, bodies.make_response, reply)
        except HttpError as error:
            response = bodies.make_response(error.body, error.status)
        except MemoryError:
            body = {"ok": False, "error": "the gateway has too little memory for this request"}
            response = bodies.make_response(body, 413)
        except ConnectionError:
            raise
        except Exception as error:
            _log.exception("A request failed")
            detail = f"{type(error).__name__}: {error}"
            response = bodies.make_response({"ok": False, "error": "internal error", "detail": detail}, 500)
        telemetry.record_request(request, operation, response.status, time.perf_counter() - start_time)
        return response

    app = web.Application(client_max_size=bodies.MAX_BODY_BYTES + 1, handler_args={"auto_decompress": False})
    app.router.add_route("*", r"/{path:[\s\S]*}", handle_request)
    return app


def _match_route(method: str, segments: list[str]) -> tuple[Operation, str | None]:
    route, model_id = "/" + "/".join(segments), None
    if segments[:3] == _MODELS_SEGMENTS and len(segments) > 3:
        route, model_id = "/".join([MODEL_ROUTE, *segments[4:]]), segments[3].encode(errors="replace").decode()[:200]
    if operation := _ROUTES.get((method, route)):
        return operation, model_id
    if method == "POST" and model_id and len(segments) == 5:
        hint = suggest_name(segments[4], MODEL_OPERATIONS)
        raise HttpError(400, f"unsupported native operation: {segments[4]!a:.100}; {hint}")
    raise HttpError(404, "not found")


async def _run_operation(worker: WorkerConnection, operation: Operation, model_id: str | None, body: Fields) -> Fields:
    try:
        if model_id is None:
            return await operation.run(worker, body)
        if "id" in body or "op" in body:
            raise HttpError(400, "native transport identity and operation are service-owned: leave out id and op")
        try:
            if "model_id" in body and operation.name not in ("status", "checkpoint"):
                raise SchemaError("model_id", "unknown field; the route names the model")
            return await operation.run(worker, body | {"model_id": model_id})
        except SchemaError:
            await worker.call("GetModel", {"model_id": model_id})  # Report an unknown model before a bad body.
            raise
    except SchemaError as error:
        raise failures.convert_schema_error(operation.name, error) from None
    except RecursionError:
        raise HttpError(400, "invalid type: a value is nested too deeply; an array may have 8 axes") from None
    except HedgerowError as error:
        raise failures.convert_worker_error(operation.name, model_id, error) from None


def _reject_cross_origin(request: web.Request, listening_host: str) -> None:
    """Raise a 403 error for a browser request from another origin (CSRF protection).

    The API requires no Content-Type, so without this check any web page could call a gateway on the browser's machine.
    A page that resolves its own name to loopback (DNS rebinding) is same-origin, so a gateway on loopback also requires
    browsers to use a loopback host name.
    """
    origin = request.headers.get("Origin")
    if origin is None and not request.headers.get("User-Agent", "").startswith("Mozilla/"):
        return
    is_cross_origin = origin is not None and origin.partition("://")[2] != request.host
    requested_host = re.sub(r":\d+$", "", request.host).strip("[]").lower()
    if is_cross_origin or (is_loopback(listening_host) and not is_loopback(requested_host)):
        raise HttpError(403, "requests from web pages of other origins are refused")
