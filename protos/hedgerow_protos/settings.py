"""Settings of a gateway or worker process. They are passed as its only argument, so they contain no secret."""

import json
from dataclasses import asdict, dataclass
from typing import Self

DRAIN_SECONDS = 10
"""The time that in-flight calls have to finish after SIGTERM."""


@dataclass(frozen=True)
class Settings:
    """The options of `hedgerow serve`. If `child` is true, the process exits when its standard input closes."""

    host: str = "127.0.0.1"
    port: int = 0
    grpc_port: int = 0
    state_dir: str | None = None
    ephemeral: bool = False
    worker: str | None = None
    worker_ca: str | None = None
    token_file: str | None = None
    inference_token_file: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    max_memory: float | None = None
    jobs: int | None = None
    log_level: str = "warning"
    child: bool = False

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Parse the output of `to_json`."""
        return cls(**json.loads(text))

    def to_json(self) -> str:
        """Serialize the settings as one command-line argument."""
        return json.dumps(asdict(self))
