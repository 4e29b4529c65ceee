"""gRPC calls to the worker, with dicts as requests and replies."""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from hedgerow.errors import HedgerowError, InvalidInputError, create_error
from hedgerow_protos import transport
from hedgerow_protos.access import validate_token
from hedgerow_protos.arrays import ArrayPacker, ArrayUnpacker, Chunk
from hedgerow_protos.errors import SchemaError
from hedgerow_protos.forms import Fields, to_dict, to_message
from hedgerow_protos.v1.common_pb2 import Failure

OnProgress = Callable[[Fields], None]
"""Callback that receives a dict of `stage`, `done`, `total` and, in training, `loss`."""

CHANNEL_OPTIONS = [*transport.CHANNEL_OPTIONS, ("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 500)]


@dataclass(frozen=True)
class Credentials:
    """A bearer `token`, and `tls`: True to trust the default root certificates, or the PEM file of a CA."""

    token: str | None = field(default=None, repr=False)
    tls: bool | str | os.PathLike[str] = False

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {validate_token('token', self.token)}"),) if self.token else ()

    def open_channel(self, library: Any, address: str) -> Any:
        """Open a channel to `address` with `library`, which is `grpc` or `grpc.aio`."""
        if not self.tls:
            return library.insecure_channel(address, CHANNEL_OPTIONS)
        root_certificates = None if self.tls is True else Path(self.tls).read_bytes()
        return library.secure_channel(address, grpc.ssl_channel_credentials(root_certificates), CHANNEL_OPTIONS)


def create_stubs(channel: Any) -> dict[str, Any]:
    """Return a callable for each RPC by name, on a blocking or an asyncio `channel`."""
    return {
        method.name: getattr(channel, transport.get_call_type(method))(
            f"/{transport.SERVICE.full_name}/{method.name}",
            transport.serialize_message,
            transport.make_parser(method.output_type),
        )
        for method in transport.SERVICE.methods
    }


def build_request(name: str, fields: Fields) -> Any:
    """Return `fields` as the RPC `name`'s request: a message, or an iterator if it streams. Raises SchemaError."""
    method = transport.SERVICE.methods_by_name[name]
    outbox = ArrayPacker(streams=method.client_streaming)
    message = to_message(GetMessageClass(method.input_type), fields, outbox)
    return itertools.chain([message], outbox.iter_chunks()) if method.client_streaming else message


def is_progress(reply: Any) -> bool:
    """Return whether a streamed `reply` is a progress report."""
    return not isinstance(reply, Chunk) and "progress" in reply.DESCRIPTOR.fields_by_name and reply.HasField("progress")


def convert_rpc_error(error: grpc.RpcError, address: str) -> HedgerowError:
    """Convert a gRPC error from the worker at `address`, using its Failure trailer if it has one."""
    trailers: Any = error.trailing_metadata() or ()
    for key, value in trailers:
        if key == transport.FAILURE_TRAILER:
            return create_error(**to_dict(Failure.FromString(value)))
    if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
        return create_error("limit", "", f"{error.details()}; a message may have {transport.MAX_MESSAGE_BYTES} bytes")
    if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        if re.search("handshake|certificate|hostname", details := error.details() or "", re.IGNORECASE):
            return create_error("unavailable", "", f"the worker at {address} cannot be reached over TLS: {details}")
        hint = "a retry is safe, as no change is applied twice (give a new model its model_id or a request_id)"
        return create_error("unavailable", "", f"the worker at {address} cannot be reached; {hint}")
    return create_error("internal", "", f"{error.code().name}: {error.details()}")


class _ErrorConverter:
    """Context manager that converts `SchemaError` and `grpc.RpcError` to `HedgerowError`."""

    def __init__(self, address: str) -> None:
        self.address = address

    def __enter__(self) -> None:
        return

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, SchemaError):
            raise InvalidInputError(error.field, error.cause) from None
        if isinstance(error, grpc.RpcError):
            raise convert_rpc_error(error, self.address) from None


class Connection:
    """A blocking gRPC channel to one worker, with a stub for each RPC."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        self.address, self.errors = address, _ErrorConverter(address)
        with self.errors:
            metadata = credentials.metadata
        self.channel = credentials.open_channel(grpc, address)
        stubs = create_stubs(self.channel)
        self.stubs = {name: functools.partial(stub, metadata=metadata) for name, stub in stubs.items()}

    def call(self, name: str, fields: Fields, progress: OnProgress | None = None) -> Fields:
        """Call the RPC `name` and return its reply as a dict. Progress reports are passed to `progress`."""
        method = transport.SERVICE.methods_by_name[name]
        with self.errors:
            if not method.server_streaming:
                return dict(to_dict(self.stubs[name](build_request(name, fields))))
            with self.stream(name, fields) as replies:
                while is_progress(reply := next(replies)):
                    if progress:
                        progress(to_dict(reply.progress))
                return dict(to_dict(reply, ArrayUnpacker(message.chunk for message in replies)))

    @contextlib.contextmanager
    def stream(self, name: str, fields: Fields) -> Iterator[Iterator[Any]]:
        """Yield the replies of the streaming RPC `name`. Leaving the context, also by Ctrl-C, cancels the call."""
        with self.errors:
            replies = self.stubs[name](build_request(name, fields))
            try:
                yield replies
            finally:
                replies.cancel()
