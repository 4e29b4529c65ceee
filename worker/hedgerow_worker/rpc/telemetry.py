"""The worker's Prometheus metrics, and the log line of each call."""

import logging
from collections.abc import Callable

import prometheus_client as prometheus

from hedgerow_protos import logs
from hedgerow_worker import memory
from hedgerow_worker.store.jobs import list_active_jobs
from hedgerow_worker.store.registry import Registry

_PREFIX = "hedgerow_worker"

_log = logging.getLogger(__name__)


class Telemetry:
    """The metrics of one worker. No label contains a caller's text, so the number of series is bounded."""

    def __init__(self, models: Registry) -> None:
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(_PREFIX, registry=self._registry)
        self._calls = prometheus.Histogram(
            "call_seconds", "Calls", ["call", "outcome"], _PREFIX, registry=self._registry, buckets=logs.LATENCY_BUCKETS
        )
        list_loaded = models.list_loaded
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "models": ("Models that are loaded", lambda: len(list_loaded())),
            "models_not_loaded": ("Stored models that are not", lambda: len(models.list_ids()) - len(list_loaded())),
            "batch_bytes": ("Resident batches", lambda: sum(m.get_summary()["resident_bytes"] for m in list_loaded())),
            "jobs_running": ("Jobs that are computing", lambda: sum(not job.is_queued for job in list_active_jobs())),
            "jobs_queued": ("Jobs that are waiting", lambda: sum(job.is_queued for job in list_active_jobs())),
            "memory_limit_bytes": ("The setting --max-memory", lambda: memory.budget.limit),
        }
        for name, (description, function) in gauges.items():
            prometheus.Gauge(name, description, namespace=_PREFIX, registry=self._registry).set_function(function)

    def record_call(self, call: str, model_id: str, outcome: str, seconds: float, cause: str | None) -> None:
        """Record the duration and the outcome of a call, and log it."""
        self._calls.labels(call, outcome).observe(seconds)
        if _log.isEnabledFor(level := logs.get_log_level(call, outcome)):
            log_fields = {"call": call, "model_id": model_id, "outcome": outcome, "seconds": round(seconds, 6)}
            _log.log(level, cause or "A call ended", extra={"facts": log_fields})

    def render_metrics(self) -> str:
        """Return the metrics in the Prometheus text format."""
        return prometheus.generate_latest(self._registry).decode()
