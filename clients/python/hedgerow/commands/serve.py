"""The `serve` and `worker` commands, which replace this process with a service."""

import argparse
import math
import os
import ssl
import sys

from hedgerow import process
from hedgerow.commands.common import AddCommand, parse_positive_int
from hedgerow.errors import InvalidInputError
from hedgerow_protos.settings import Settings

_WORKER_OPTIONS = ("state_dir", "ephemeral", "max_memory", "jobs")


def add_commands(add: AddCommand) -> None:
    """Register this module's subcommands and their options."""
    serve = add("serve", _run_serve, "serve the HTTP API and the dashboard, with a worker that also answers gRPC")
    worker = add("worker", _run_worker, "serve the gRPC API alone")
    serve.add_argument("--port", type=_parse_port, default=8080, help="for HTTP (default: 8080)")
    for command in (serve, worker):
        option, storage = command.add_argument, command.add_mutually_exclusive_group().add_argument
        option("--host", default="127.0.0.1", help="bind address; beyond loopback needs a token (default: 127.0.0.1)")
        option("--grpc-port", type=_parse_port, default=50051, help="(default: 50051)")
        storage("--state-dir", metavar="DIR", help="where to keep everything (default: the user's state directory)")
        storage("--ephemeral", action="store_true", help="keep nothing across restarts")
        option("--token-file", metavar="FILE", help="the token that callers need; a missing file is made")
        option("--inference-token-file", metavar="FILE", help="a second token, which can neither change nor download")
        option("--tls-cert", metavar="FILE", help="serve over TLS, with this PEM certificate chain")
        option("--tls-key", metavar="FILE", help="its private key")
        option("--max-memory", metavar="GIB", type=_parse_gib, help="of the worker (default: 85%% of what there is)")
        option("--jobs", metavar="N", type=parse_positive_int, help="concurrent jobs (default: 2, or cores / 4)")
        option("--log-level", choices=("debug", "info", "warning", "error"), default="info", help="(default: info)")
    serve.add_argument("--worker", metavar="HOST:PORT", help="use that running worker instead of starting one")
    serve.add_argument("--worker-ca", metavar="FILE", help="reach it over TLS, trusting this PEM authority")


def _parse_port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"must be a number from 0 to 65535, not {text!r}")
    return int(text)


def _parse_gib(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not 0.5 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number of GiB, at least 0.5, not {text!r}")
    return float(text)


def _run_serve(options: argparse.Namespace) -> None:
    for name in _WORKER_OPTIONS if options.worker else ():
        if getattr(options, name):
            flag = f"--{name.replace('_', '-')}"
            raise InvalidInputError(flag, "belongs to the worker, so it cannot be given with --worker")
    if options.worker_ca and not options.worker:
        raise InvalidInputError("--worker-ca", "applies only with --worker")
    _exec_service("hedgerow_gateway", options)


def _run_worker(options: argparse.Namespace) -> None:
    _exec_service("hedgerow_worker", options)


def _exec_service(package: str, options: argparse.Namespace) -> None:
    if bool(options.tls_cert) != bool(options.tls_key):
        raise InvalidInputError("--tls-cert", "and --tls-key must be given together")
    if options.tls_cert:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(options.tls_cert, options.tls_key, password="")
        except OSError as error:
            cause = f"must be a PEM certificate, and --tls-key its key without a password: {error}"
            raise InvalidInputError("--tls-cert", cause) from None
    settings = Settings(**{name: value for name, value in vars(options).items() if name != "command"})
    os.execv(sys.executable, process.build_command(package, settings))
