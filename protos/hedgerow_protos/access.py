"""Bearer-token authorization, shared by the gateway and the worker."""

import hmac
import ipaddress
import os
import re
import secrets
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from hedgerow_protos.atomic_write import sync_descriptor
from hedgerow_protos.errors import SchemaError
from hedgerow_protos.settings import Settings

TOKEN_VARIABLE, INFERENCE_TOKEN_VARIABLE = "HEDGEROW_TOKEN", "HEDGEROW_INFERENCE_TOKEN"
INFERENCE_ONLY_HEADER = "hedgerow-inference-only"
"""A gateway sends its worker the full token, and adds this header if its caller sent the inference token."""

# Every other RPC, including any added later, requires the full token.
_INFERENCE_RPCS = {"Describe", "ListModels", "GetModel", "GetTelemetry", "Infer", "Hedge", "DecideExercise"}


@dataclass(frozen=True)
class Tokens:
    """The bearer tokens that a service accepts. If `full` is None, every RPC is allowed without a token."""

    full: str | None = field(repr=False)
    inference: str | None = field(repr=False)

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Load the tokens from the environment or the files in `settings`, and reject an unsafe combination."""
        full = _load_token(TOKEN_VARIABLE, settings.token_file)
        inference = _load_token(INFERENCE_TOKEN_VARIABLE, settings.inference_token_file)
        hint = f"set {TOKEN_VARIABLE}, or give --token-file"
        if full is None and not is_loopback(settings.host):
            raise SchemaError("--host", f"{settings.host!r} is beyond loopback, which needs a token: {hint}")
        if inference and full in (None, inference):
            raise SchemaError("", f"an inference token needs a different, full token beside it: {hint}")
        return cls(full, inference)

    def check_access(self, authorization: str, rpc: str) -> tuple[str, str] | None:
        """Return None if the header `authorization` permits `rpc`, and otherwise the reason code and a message."""
        if self.full is None:
            return None
        if hmac.compare_digest(token := _parse_bearer_token(authorization), self.full.encode()):
            return None
        if self.is_inference(authorization):
            return None if rpc in _INFERENCE_RPCS else ("forbidden", "this token is for inference only")
        return "unauthenticated", "the token is wrong" if token else "a token is needed, as `Bearer TOKEN`"

    def is_inference(self, authorization: str) -> bool:
        """Return whether the header `authorization` holds the inference token."""
        if self.inference is None:
            return False
        return hmac.compare_digest(_parse_bearer_token(authorization), self.inference.encode())


def _parse_bearer_token(authorization: str) -> bytes:
    scheme, _, token = authorization.partition(" ")
    return token.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def validate_token(source: str, token: str) -> str:
    """Return `token`, or raise `SchemaError` naming `source` if its length or characters are invalid."""
    if not re.fullmatch("[!-~]{16,256}", token):
        raise SchemaError(source, "a token must be 16 to 256 ASCII characters, without spaces")
    return token


def _load_token(variable: str, file: str | None) -> str | None:
    """Return the token in the environment `variable`, or else in `file`.

    If `file` does not exist, create it with a random token, readable only by its owner.
    """
    if token := os.environ.get(variable):
        return validate_token(variable, token)
    if file is None:
        return None
    if not (path := Path(file)).exists():
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary:
            print(secrets.token_urlsafe(32), file=temporary, flush=True)
            sync_descriptor(temporary.fileno())
            path.hardlink_to(temporary.name)
    return validate_token(file, path.read_text("utf-8-sig", "replace").strip())
