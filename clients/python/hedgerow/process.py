"""A worker as a child process that cannot outlive this one."""

import contextlib
import importlib.util
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace

from hedgerow.errors import UnavailableError
from hedgerow_protos.access import INFERENCE_TOKEN_VARIABLE, TOKEN_VARIABLE
from hedgerow_protos.settings import DRAIN_SECONDS, Settings

_SAVE_TIMEOUT_SECONDS = 10


def build_command(package: str, settings: Settings) -> list[str]:
    """Return the argv that starts `package`. Raises UnavailableError in a client-only installation, which lacks it."""
    if importlib.util.find_spec(package) is None:
        cause = "only hedgerow-client is installed; install hedgerow, or connect to a running worker"
        raise UnavailableError("", cause, "unavailable")
    # Without -P, a file in the current directory could shadow a module that the child imports.
    return [sys.executable, "-P", "-m", package, settings.to_json()]


class WorkerProcess:
    """A worker subprocess. It exits when its standard input closes, which happens however this process ends."""

    def __init__(self, settings: Settings | None = None, environment: Mapping[str, str] | None = None) -> None:
        """Start the worker, by default ephemeral. It does not inherit this process's tokens, which are for others."""
        settings = replace(settings or Settings(ephemeral=True), child=True)
        self._is_durable = not settings.ephemeral
        empty_tokens = dict.fromkeys((TOKEN_VARIABLE, INFERENCE_TOKEN_VARIABLE), "")
        # In its own session it does not see Ctrl-C, so the caller can still cancel a job and keep its progress.
        self.process = subprocess.Popen(
            build_command("hedgerow_worker", settings),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            env={**os.environ, **empty_tokens, **(environment or {})},
        )

    def await_address(self) -> str:
        """Block until the worker is ready, and return the address that this process connects to."""
        return self.await_addresses()[-1]

    def await_addresses(self) -> list[str]:
        """Block until the worker is ready, and return all its listening addresses."""
        from hedgerow_protos.transport import READY_PREFIX

        try:
            for line in self.process.stdout or ():
                if line.startswith(READY_PREFIX.encode()):
                    return line.decode().removeprefix(READY_PREFIX).split()
            cause = f"the worker exited with status {self.process.wait()} before it was ready"
            raise UnavailableError("", cause, "unavailable")
        except BaseException:
            self.stop()
            raise

    def stop(self, drain: bool = False) -> None:
        """Kill the worker, after a graceful shutdown if `drain`.

        A worker with a state directory always drains, so that its next start has no journal to replay.
        """
        if drain or self._is_durable:
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(DRAIN_SECONDS + _SAVE_TIMEOUT_SECONDS)
        # A forked copy of this process may hold the pipe open, so closing it is not enough.
        self.process.kill()
        self.process.wait()
        for pipe in filter(None, (self.process.stdin, self.process.stdout)):
            pipe.close()
