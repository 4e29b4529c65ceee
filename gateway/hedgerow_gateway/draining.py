"""Graceful shutdown. aiohttp's own shutdown would stop reading the bodies of in-flight requests."""

import asyncio
import contextlib

from aiohttp import web
from aiohttp.typedefs import Handler

from hedgerow.errors import UnavailableError
from hedgerow_gateway import bodies, failures
from hedgerow_protos.settings import DRAIN_SECONDS


class Drain:
    """Counts in-flight requests, so that shutdown can wait for them."""

    def __init__(self) -> None:
        self._active_count, self._is_draining = 0, False

    @web.middleware
    async def track_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Count the request while it runs, or respond with 503 once draining has started."""
        if self._is_draining:
            cause = UnavailableError("", "the gateway is stopping; a retry is safe", "unavailable")
            error = failures.convert_worker_error("", None, cause)
            return bodies.make_response(error.body, error.status)
        self._active_count += 1
        try:
            return await handler(request)
        finally:
            self._active_count -= 1

    async def shut_down(self, runner: web.AppRunner) -> None:
        """Stop listening, wait up to `DRAIN_SECONDS` for in-flight requests and clean up `runner`."""
        self._is_draining = True
        for site in runner.sites:
            await site.stop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                while self._active_count:
                    await asyncio.sleep(0.02)
        await runner.cleanup()
