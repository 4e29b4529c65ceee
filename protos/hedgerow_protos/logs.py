"""Structured logging: one JSON object per line on stderr. A record's `extra={"facts": {...}}` adds keys."""

import logging
from datetime import UTC, datetime

import orjson

LATENCY_BUCKETS = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
"""Upper bounds in seconds of the latency histograms of both services."""


class _Formatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": record.getMessage().encode(errors="replace").decode(),
            **getattr(record, "facts", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info).encode(errors="replace").decode()
        return orjson.dumps(entry).decode()


def configure(service: str, level: str) -> None:
    """Log the records of `service` from `level` up, and those of libraries from WARNING up."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(service))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger(f"hedgerow_{service}").setLevel(level.upper())


def get_log_level(rpc: str, outcome: str) -> int:
    """Return DEBUG for a high-frequency RPC that succeeded or had a stale version, and otherwise INFO."""
    is_frequent = rpc.startswith(("Get", "List", "Describe", "Infer", "Update", "Watch", "Hedge", "Decide"))
    return logging.DEBUG if is_frequent and outcome in ("ok", "stale_version") else logging.INFO
