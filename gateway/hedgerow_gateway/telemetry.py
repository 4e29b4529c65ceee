"""The gateway's Prometheus metrics, served with the worker's, and the log line of each request."""

import contextlib
import logging

import prometheus_client as prometheus
from aiohttp import web

from hedgerow.errors import HedgerowError
from hedgerow_gateway.operations import Operation
from hedgerow_gateway.worker_connection import WorkerConnection
from hedgerow_protos import logs

_PREFIX = "hedgerow_gateway"

_log = logging.getLogger(__name__)


class Telemetry:
    """The gateway's Prometheus registry: request latencies, worker restarts and process metrics."""

    def __init__(self) -> None:
        registry = self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(_PREFIX, registry=registry)
        self.restarts = prometheus.Counter(f"{_PREFIX}_worker_restarts", "Worker restarts", registry=registry)
        self._worker_up = prometheus.Gauge(f"{_PREFIX}_worker_up", "Whether the worker answered", registry=registry)
        name, labels = f"{_PREFIX}_request_seconds", ["operation", "status"]
        self._requests = prometheus.Histogram(name, "Requests", labels, registry=registry, buckets=logs.LATENCY_BUCKETS)

    def record_request(self, request: web.Request, operation: Operation | None, status: int, seconds: float) -> None:
        """Add a finished request to the latency histogram and log it. `operation` is None if no route matched."""
        name = operation.name if operation else "none"
        self._requests.labels(name, status).observe(seconds)
        if _log.isEnabledFor(level := logs.get_log_level(operation.rpc if operation else "", "ok" * (status == 200))):
            fields = {"operation": name, "status": status, "seconds": round(seconds, 6), "caller": request.remote}
            _log.log(level, "%s %.200s", request.method, request.raw_path.partition("?")[0], extra={"facts": fields})

    async def collect_metrics(self, worker: WorkerConnection) -> web.Response:
        """Return the gateway's metrics in Prometheus text format, followed by the worker's if it responds."""
        worker_metrics = ""
        with contextlib.suppress(HedgerowError):
            worker_metrics = (await worker.call("GetTelemetry", {}))["text"]
        self._worker_up.set(bool(worker_metrics))
        content = prometheus.generate_latest(self._registry) + worker_metrics.encode()
        return web.Response(body=content, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})
