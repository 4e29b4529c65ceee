"""The gateway's connection to its worker."""

import asyncio
import contextvars
from collections.abc import Callable
from typing import Any

import grpc

from hedgerow import connection
from hedgerow_protos import transport
from hedgerow_protos.access import INFERENCE_ONLY_HEADER
from hedgerow_protos.arrays import ArrayUnpacker
from hedgerow_protos.forms import Fields, to_dict

caller_address = contextvars.ContextVar("caller", default="gateway")
"""The client address of the current request."""
is_inference_only = contextvars.ContextVar("is_inference_only", default=False)
"""Whether the current request has the inference token, so that the worker must redact its reply."""


async def offload_if[Result](is_large: bool, function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function`, in a thread if `is_large`, so that a large conversion does not block the event loop."""
    return await asyncio.to_thread(function, *arguments) if is_large else function(*arguments)


class WorkerConnection:
    """An asynchronous gRPC channel to the worker, with requests and replies as dicts."""

    def __init__(self, address: str, credentials: connection.Credentials) -> None:
        self._credentials, self._metadata = credentials, credentials.metadata
        self._connect(address)

    async def reconnect(self, address: str) -> None:
        """Switch to a restarted worker at `address`, unless the address is unchanged."""
        if address != self.address:
            old_channel = self.channel
            self._connect(address)
            await old_channel.close()

    def _connect(self, address: str) -> None:
        self.address, self.channel = address, self._credentials.open_channel(grpc.aio, address)
        self._stubs = connection.create_stubs(self.channel)

    async def call(self, name: str, fields: Fields) -> Fields:
        """Call the RPC `name` and return its reply, skipping progress messages.

        Raises `SchemaError` if `fields` do not match the schema, and `HedgerowError` if the worker rejects them.
        """
        is_streaming = transport.SERVICE.methods_by_name[name].server_streaming
        metadata = self._metadata
        if is_streaming:
            metadata = (*metadata, (transport.CALLER_HEADER, caller_address.get()))
        if is_inference_only.get():
            metadata = (*metadata, (INFERENCE_ONLY_HEADER, "true"))
        call = self._stubs[name](connection.build_request(name, fields), metadata=metadata)
        try:
            if not is_streaming:
                return dict(to_dict(await call))
            first, *remaining = [reply async for reply in call if not connection.is_progress(reply)]
        except grpc.RpcError as error:
            raise connection.convert_rpc_error(error, self.address) from None
        finally:
            call.cancel()
        unpacker = ArrayUnpacker(reply.chunk for reply in remaining)
        return dict(await offload_if(bool(remaining), to_dict, first, unpacker))
