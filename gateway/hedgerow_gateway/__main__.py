"""Entry point of the gateway process, which `hedgerow serve` executes."""

import asyncio
import contextlib
import logging
import signal
import ssl
import sys
from collections.abc import AsyncIterator

from aiohttp import web

from hedgerow.connection import Credentials
from hedgerow.errors import HedgerowError
from hedgerow_gateway import app
from hedgerow_gateway.draining import Drain
from hedgerow_gateway.supervision import supervise_worker
from hedgerow_gateway.telemetry import Telemetry
from hedgerow_gateway.worker_connection import WorkerConnection
from hedgerow_protos import logs
from hedgerow_protos.access import Tokens
from hedgerow_protos.errors import SchemaError
from hedgerow_protos.settings import Settings
from hedgerow_protos.transport import format_address

_log = logging.getLogger("hedgerow_gateway")


def main() -> None:
    """Serve HTTP until SIGINT or SIGTERM. The only argument is `Settings` as JSON."""
    settings = Settings.from_json(sys.argv[1])
    logs.configure("gateway", settings.log_level)
    try:
        asyncio.run(_serve(settings, Tokens.from_settings(settings)))
    except (HedgerowError, SchemaError, OSError) as error:
        sys.exit(f"error: {error}")
    except asyncio.CancelledError:
        pass


async def _serve(settings: Settings, tokens: Tokens) -> None:
    task, telemetry, tls = asyncio.current_task(), Telemetry(), None
    assert task is not None
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)
    if settings.tls_cert:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(settings.tls_cert, settings.tls_key)
    context = _attach_worker(settings, tokens) if settings.worker else supervise_worker(settings, tokens, telemetry)
    async with context as (worker, grpc_address):
        application, drain = app.create_app(worker, settings.host, tokens, telemetry), Drain()
        application.middlewares.append(drain.track_request)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1, handler_cancellation=True)
        await runner.setup()
        try:
            await web.TCPSite(runner, settings.host, settings.port, backlog=1024, ssl_context=tls).start()
            url = f"{'https' if tls else 'http'}://{format_address(settings.host, runner.addresses[0][1])}"
            print(f"Hedgerow serves {url} and gRPC on {grpc_address}", flush=True)
            await asyncio.Event().wait()
        finally:
            _log.info("Draining")
            await drain.shut_down(runner)
            await worker.channel.close()


@contextlib.asynccontextmanager
async def _attach_worker(settings: Settings, tokens: Tokens) -> AsyncIterator[tuple[WorkerConnection, str]]:
    worker = WorkerConnection(settings.worker or "", Credentials(tokens.full, settings.worker_ca or False))
    yield worker, worker.address


if __name__ == "__main__":
    main()
