"""Parsing of request bodies and serialization of responses, as strict JSON."""

import asyncio
import gzip
import io
import zlib
from typing import Any

import numpy as np
import orjson
import psutil
from aiohttp import web

from hedgerow_gateway.failures import HttpError
from hedgerow_gateway.worker_connection import offload_if
from hedgerow_protos.forms import Fields

MAX_BODY_BYTES = 1 << 30
MAX_DEPTH = 1024  # The nesting limit of orjson.
LARGE_BYTES = 1 << 18
# Memory for the Python objects and then the arrays, as a multiple of the size of JSON with long numbers.
_PARSE_OVERHEAD = 8
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


async def read_json(request: web.Request) -> Fields:
    """Return the JSON object in the body, which may be gzipped. An empty or null body gives an empty dict."""
    encoding = request.headers.get("Content-Encoding", "identity").strip().lower()
    if encoding not in ("", "identity", "gzip"):
        raise HttpError(400, f"unsupported Content-Encoding: {encoding!a}")
    size_error = HttpError(413, f"request body exceeds {MAX_BODY_BYTES} compressed bytes")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise size_error
    try:
        content = await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise size_error from None
    except web.RequestPayloadError as error:
        raise HttpError(400, f"invalid request body: {error!a:.200}") from None
    if encoding == "gzip":
        content = await asyncio.to_thread(_decompress, content)
    if len(content) > LARGE_BYTES and _PARSE_OVERHEAD * len(content) > (free := psutil.virtual_memory().available):
        raise HttpError(413, f"request body exceeds {free // _PARSE_OVERHEAD} bytes, the most that free memory allows")
    try:
        body = await offload_if(len(content) > LARGE_BYTES, orjson.loads, content) if content.strip() else None
    except orjson.JSONDecodeError as error:
        limit = f"; it may be nested {MAX_DEPTH} deep" if "depth" in error.msg else ""
        raise HttpError(400, f"invalid JSON: {error}{limit}") from None
    if not isinstance(body, dict | None):
        raise HttpError(400, "request body must be a JSON object")
    return body or {}


def _decompress(content: bytes) -> bytes:
    try:
        decompressed = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise HttpError(400, f"invalid gzip request body: {error}") from None
    if len(decompressed) > MAX_BODY_BYTES:
        raise HttpError(413, f"decompressed request body exceeds {MAX_BODY_BYTES} bytes")
    return decompressed


def make_response(body: Fields, status: int = 200) -> web.Response:
    """Return a JSON response. `body` may contain NumPy arrays."""
    content, headers = orjson.dumps(body, _serialize_array), _HEADERS.get(status)
    return web.Response(body=content, status=status, headers=headers, content_type="application/json")


def _serialize_array(array: Any) -> orjson.Fragment:
    """Serialize `array` as one row-major list. float32 is widened to float64, so its exact value is written."""
    widened = np.ascontiguousarray(array, np.float64 if array.dtype.kind == "f" else None)
    return orjson.Fragment(orjson.dumps(widened.ravel(), option=orjson.OPT_SERIALIZE_NUMPY))
