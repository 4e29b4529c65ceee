"""The client of one worker, and the functions that create it."""

import os
from pathlib import Path
from typing import Self

from hedgerow.client.study_calls import StudyCalls
from hedgerow.client.verification import Check, verify_run
from hedgerow.connection import Connection, Credentials, OnProgress
from hedgerow.outputs import PathLike
from hedgerow.process import WorkerProcess
from hedgerow_protos.access import TOKEN_VARIABLE
from hedgerow_protos.settings import Settings


def local(state_dir: PathLike | None = None) -> Client:
    """Start a private worker, which ends when the client is closed or this process ends."""
    worker = WorkerProcess(Settings(state_dir=os.fspath(state_dir)) if state_dir else None)
    return Client(worker.await_address(), worker)


def connect(address: str, *, token: str | None = None, tls: bool | PathLike | None = None) -> Client:
    """Connect to the worker at `address`, "host:port". Raises UnavailableError if it does not respond.

    `token` defaults to HEDGEROW_TOKEN. `tls` is True, or the PEM file of the CA to trust, and defaults to
    HEDGEROW_TLS_CA.
    """
    tls = os.environ.get("HEDGEROW_TLS_CA", False) if tls is None else tls
    client = Client(address, credentials=Credentials(token or os.environ.get(TOKEN_VARIABLE), tls))
    client.describe()
    return client


class Client(StudyCalls):
    """A thread-safe client of one worker. Replies that are dicts have the fields of the gRPC schema."""

    def __init__(
        self, address: str, worker: WorkerProcess | None = None, credentials: Credentials | None = None
    ) -> None:
        self.address, self.worker = address, worker
        self.connection = Connection(address, credentials or Credentials())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the channel, and stop the worker if this client started it."""
        self.connection.channel.close()
        if self.worker:
            self.worker.stop()

    def verify(self, directory: PathLike, *, retrain: bool = False, progress: OnProgress | None = None) -> list[Check]:
        """Check the files that `StudyResult.write` wrote to `directory`, and recompute them from the manifest."""
        return verify_run(self, Path(directory), retrain, progress)
