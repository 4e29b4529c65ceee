"""The gRPC server, with standard health and reflection. It authorizes, measures and redacts every call."""

import functools
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from hedgerow_protos import transport
from hedgerow_protos.access import INFERENCE_ONLY_HEADER, Tokens
from hedgerow_protos.settings import DRAIN_SECONDS, Settings
from hedgerow_worker import memory, metal
from hedgerow_worker.errors import Reason, RequestError
from hedgerow_worker.rpc import calls, disclosure
from hedgerow_worker.rpc.desk_calls import DeskCalls
from hedgerow_worker.rpc.exercise_calls import ExerciseCalls
from hedgerow_worker.rpc.model_calls import ModelCalls
from hedgerow_worker.rpc.service_calls import ServiceCalls
from hedgerow_worker.rpc.study_calls import StudyCalls
from hedgerow_worker.rpc.telemetry import Telemetry
from hedgerow_worker.store.registry import Registry

# Threads are created on demand, and most are blocked on a job, a write lock or a stream.
_MAX_CONCURRENT_CALLS = 2048


class Server:
    """A gRPC server that starts on construction. `addresses[0]` is public; a parent process uses `addresses[-1]`."""

    def __init__(self, registry: Registry, settings: Settings, tokens: Tokens) -> None:
        self._registry, self._tokens, self._telemetry = registry, tokens, Telemetry(registry)
        # By default a second worker could bind the same port, and callers would reach different models.
        options = [*transport.CHANNEL_OPTIONS, ("grpc.so_reuseport", 0)]
        self._server = server = grpc.server(ThreadPoolExecutor(_MAX_CONCURRENT_CALLS), options=options)
        groups: list[object] = [group(registry) for group in (ModelCalls, StudyCalls, ExerciseCalls, DeskCalls)]
        groups.append(ServiceCalls(registry, self._telemetry))
        service, handlers = transport.SERVICE, {}
        for method in service.methods:
            name = re.sub("(?<=.)(?=[A-Z])", "_", method.name).lower()
            serve = next(getattr(group, name) for group in groups if hasattr(group, name))
            handlers[method.name] = self._make_handler(method, serve)
        server.add_registered_method_handlers(service.full_name, handlers)

        self._health = health.HealthServicer()
        self._health.set(service.full_name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection([service.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        self.addresses = self._listen(settings)
        server.start()

    def drain(self) -> None:
        """Reject new calls, and wait up to `DRAIN_SECONDS` for those in progress."""
        self._health.enter_graceful_shutdown()
        self._server.stop(DRAIN_SECONDS).wait()

    def _listen(self, settings: Settings) -> list[str]:
        address = transport.format_address(settings.host, settings.grpc_port)
        try:
            if not (settings.tls_key and settings.tls_cert):
                return [transport.format_address(settings.host, self._server.add_insecure_port(address))]
            key_pair = Path(settings.tls_key).read_bytes(), Path(settings.tls_cert).read_bytes()
            port = self._server.add_secure_port(address, grpc.ssl_server_credentials([key_pair]))
            # The certificate is not for loopback, so a gateway reaches its own child without it.
            private = [f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"] if settings.child else []
            return [transport.format_address(settings.host, port), *private]
        except RuntimeError:
            cause = f"cannot listen on {settings.host} port {settings.grpc_port}; is another worker using it?"
            raise OSError(cause) from None

    def _make_handler(self, method: MethodDescriptor, serve: Callable[[Any, grpc.ServicerContext], Any]) -> Any:
        name, parse = method.name, functools.partial(_parse_request, transport.make_parser(method.input_type))
        is_stream, is_unary_reply = method.client_streaming, not method.server_streaming

        def stream_replies(content: Any, context: grpc.ServicerContext) -> Iterator[Any]:
            started, call, outcome, cause = time.perf_counter(), calls.Call(name), "cancelled", None
            try:
                self._authorize(call, context)
                calls.current.set(call)
                request = call.record_stream(map(parse, content)) if is_stream else call.record_request(parse(content))
                with memory.budget, metal.guard_thread():
                    reply = serve(request, context)
                    if call.is_inference_only:
                        disclosure.redact_reply(reply, self._registry)
                    yield from [reply] if is_unary_reply else reply
                outcome = "ok"
            except Exception as error:
                failure = calls.convert_exception(context, error)
                outcome, cause = failure.reason.name.lower(), str(failure)
                calls.abort(context, disclosure.redact_failure(failure) if call.is_inference_only else failure)
            finally:
                self._telemetry.record_call(name, call.model_id, outcome, time.perf_counter() - started, cause)

        def get_reply(content: Any, context: grpc.ServicerContext) -> Any:
            [response] = stream_replies(content, context)
            return response

        make_handler = getattr(grpc, f"{transport.get_call_type(method)}_rpc_method_handler")
        return make_handler(get_reply if is_unary_reply else stream_replies, None, transport.serialize_message)

    def _authorize(self, call: calls.Call, context: grpc.ServicerContext) -> None:
        """Reject a token that does not allow `call`, and set `call.is_inference_only`."""
        authorization = calls.get_header(context, "authorization")
        if denial := self._tokens.check_access(authorization, call.name):
            raise RequestError("authorization", denial[1], Reason[denial[0].upper()])
        is_forwarded = bool(calls.get_header(context, INFERENCE_ONLY_HEADER))
        call.is_inference_only = is_forwarded or self._tokens.is_inference(authorization)


def _parse_request(parse: Callable[[bytes], Any], content: bytes) -> Any:
    """Parse a request here, because gRPC would report a malformed message as an internal error."""
    try:
        return parse(content)
    except DecodeError as error:
        raise RequestError("", f"the request is not a valid message: {error}") from None
