"""gRPC constants and serializers shared by clients and the server."""

from collections.abc import Callable
from typing import Any

from google.protobuf.descriptor import Descriptor, MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from hedgerow_protos.arrays import parse_chunk
from hedgerow_protos.v1 import service_pb2

SERVICE = service_pb2.DESCRIPTOR.services_by_name["HedgerowService"]
FAILURE_TRAILER = "hedgerow-failure-bin"
CALLER_HEADER = "hedgerow-caller"
"""The address of a gateway's client, so that the worker schedules such clients round-robin, like direct ones."""
MAX_MESSAGE_BYTES = 64 << 20

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
]

READY_PREFIX = "Hedgerow worker listening on "
"""A worker prints this prefix and its addresses once it accepts calls."""


def format_address(host: str, port: int) -> str:
    """Return "host:port", with an IPv6 host in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def get_call_type(method: MethodDescriptor) -> str:
    """Return the method's type as gRPC names its stubs and handlers, such as "stream_unary"."""
    return "_".join("stream" if streams else "unary" for streams in (method.client_streaming, method.server_streaming))


def make_parser(descriptor: Descriptor) -> Callable[[bytes], Any]:
    """Return a deserializer for the message type `descriptor`. It returns a `Chunk` for a chunk-only message."""
    parse = GetMessageClass(descriptor).FromString
    return (lambda content: parse_chunk(content) or parse(content)) if "chunk" in descriptor.fields_by_name else parse


def serialize_message(message: Message | bytes) -> bytes:
    """Serialize `message`. Chunks are already bytes and pass through."""
    return message if isinstance(message, bytes) else message.SerializeToString()
