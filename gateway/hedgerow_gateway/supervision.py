"""Supervision of a worker that runs as the gateway's child process."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import replace

from hedgerow.connection import Credentials
from hedgerow.errors import HedgerowError
from hedgerow.process import WorkerProcess
from hedgerow_gateway.telemetry import Telemetry
from hedgerow_gateway.worker_connection import WorkerConnection
from hedgerow_protos.access import INFERENCE_TOKEN_VARIABLE, TOKEN_VARIABLE, Tokens
from hedgerow_protos.settings import Settings

_POLL_SECONDS, _MAX_BACKOFF_SECONDS = 0.1, 10.0

_log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def supervise_worker(
    settings: Settings, tokens: Tokens, telemetry: Telemetry
) -> AsyncIterator[tuple[WorkerConnection, str]]:
    """Start a worker, and restart it with exponential backoff whenever it exits.

    Yields the connection and the worker's public address, which stays the same across restarts.
    """
    environment = {TOKEN_VARIABLE: tokens.full or "", INFERENCE_TOKEN_VARIABLE: tokens.inference or ""}
    child = WorkerProcess(settings, environment)

    async def restart_on_exit(worker: WorkerConnection, restart_settings: Settings) -> None:
        nonlocal child
        delay = _POLL_SECONDS
        while True:
            await asyncio.sleep(delay)
            if (status := child.process.poll()) is None:
                continue
            _log.error("The worker exited; restarting it", extra={"facts": {"status": status}})
            telemetry.restarts.inc()
            try:
                child.stop()
                child = WorkerProcess(restart_settings, environment)
                await worker.reconnect(await asyncio.to_thread(child.await_address))
                delay = _POLL_SECONDS
            except HedgerowError, OSError:
                delay = min(2 * delay, _MAX_BACKOFF_SECONDS)

    try:
        addresses = await asyncio.to_thread(child.await_addresses)
        worker = WorkerConnection(addresses[-1], Credentials(tokens.full))
        port = int(addresses[0].rpartition(":")[2])
        monitor = asyncio.create_task(restart_on_exit(worker, replace(settings, grpc_port=port)))
        try:
            yield worker, addresses[0]
        finally:
            monitor.cancel()
    finally:
        child.stop(drain=True)
