"""Entry point of the worker process, started by `hedgerow worker`, the gateway or the client."""

import gc
import logging
import os
import signal
import sys
import threading
from pathlib import Path

import platformdirs

from hedgerow_protos import logs
from hedgerow_protos.access import Tokens
from hedgerow_protos.errors import SchemaError
from hedgerow_protos.settings import Settings

# With the default switch interval, a short call could wait 5 ms each time that it reacquires the GIL.
_SWITCH_INTERVAL_SECONDS = 0.0005

_log = logging.getLogger("hedgerow_worker")


def main() -> None:
    """Serve with the settings in `sys.argv[1]` until SIGINT or SIGTERM, then drain calls and save the models."""
    settings = Settings.from_json(sys.argv[1])
    logs.configure("worker", settings.log_level)
    if settings.child:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
    # The worker has its own thread pool; the spin-waiting pools of OpenMP and BLAS would compete with it for cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        _serve(settings, Tokens.from_settings(settings))
    except (SchemaError, OSError) as error:
        sys.exit(f"error: {error}")
    os._exit(0)  # A job may still be running compiled code, which interpreter shutdown would unload.


def _serve(settings: Settings, tokens: Tokens) -> None:
    gc.disable()  # Imports create no garbage, but collections during them take a fifth of the import time.
    from hedgerow_protos.transport import READY_PREFIX
    from hedgerow_worker import memory
    from hedgerow_worker.errors import RequestError
    from hedgerow_worker.rpc.server import Server
    from hedgerow_worker.store import jobs
    from hedgerow_worker.store.registry import Registry
    from hedgerow_worker.store.state_directory import StateDirectory

    memory.reuse_freed_blocks()
    memory.budget.limit = int(settings.max_memory * 2**30) if settings.max_memory else memory.budget.limit
    jobs.scheduler.slots = settings.jobs or jobs.scheduler.slots
    root = Path(settings.state_dir or os.environ.get("HEDGEROW_STATE_DIR") or platformdirs.user_state_dir("hedgerow"))
    try:
        registry = Registry(None if settings.ephemeral else StateDirectory(root))
    except RequestError as error:
        raise OSError(str(error)) from None
    server = Server(registry, settings, tokens)
    gc.freeze()
    gc.enable()
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    stop_event = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_event.set())
    threading.Thread(target=registry.load_all, daemon=True).start()
    log_fields = {"address": server.addresses[0], "durable": registry.is_durable}
    location = f"in {root}" if registry.is_durable else "in memory"
    _log.info("Serving, with models kept %s", location, extra={"facts": log_fields})
    print(READY_PREFIX + " ".join(server.addresses), flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The parent stops reading stdout, and a plug-in may print.
    stop_event.wait()
    _log.info("Draining")
    server.drain()
    registry.save_all()


def _exit_with_parent() -> None:
    """Exit at end of file on stdin. The pipe closes whenever the parent exits, even if it is killed."""
    while os.read(sys.stdin.fileno(), 1024):
        pass
    os._exit(0)


if __name__ == "__main__":
    main()
