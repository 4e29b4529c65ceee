"""Reply caches keyed by `request_id`, so that a retry gets the first reply and has no effect."""

import cachetools
import orjson

from hedgerow_protos.forms import Fields
from hedgerow_worker.errors import Reason, RequestError

MAX_CACHED_REPLIES = 4096


class IdempotencyCache[Reply]:
    """The last `MAX_CACHED_REPLIES` replies, evicted first in, first out. Hold a lock between `get` and `put`."""

    def __init__(self) -> None:
        self._entries = cachetools.FIFOCache[str | None, tuple[object, Reply]](MAX_CACHED_REPLIES)

    def get(self, request_id: str | None, request: object) -> Reply | None:
        """Return the cached reply or None. Raise `RequestError` if `request_id` was used for a different request."""
        try:  # Unlike `FIFOCache.get`, a subscript is safe while another thread evicts the entry.
            original_request, reply = self._entries[request_id]
        except KeyError:
            return None
        if original_request != request:
            cause = f"{request_id!r} was already used for another request"
            raise RequestError("request_id", cause, Reason.ALREADY_EXISTS)
        return reply

    def put(self, request_id: str | None, request: object, reply: Reply) -> Reply:
        """Cache `reply` unless `request_id` is None, and return it."""
        if request_id is not None:
            self._entries[request_id] = request, reply
        return reply


class JsonReplyCache:
    """An `IdempotencyCache` of dicts, encoded as JSON to save memory, since a busy model has thousands."""

    def __init__(self) -> None:
        self._replies: IdempotencyCache[bytes] = IdempotencyCache()

    def get(self, request: Fields) -> Fields | None:
        """Return the cached reply for `request["request_id"]`, or None."""
        encoded = self._replies.get(request.get("request_id"), _hash_request(request))
        return dict(orjson.loads(encoded)) if encoded else None

    def put(self, request: Fields, reply: Fields) -> Fields:
        """Cache `reply` if `request` has a `request_id`, and return it."""
        if "request_id" in request:
            # Copying frees the excess capacity of orjson's output buffer.
            self._replies.put(request["request_id"], _hash_request(request), bytes(memoryview(orjson.dumps(reply))))
        return reply


def _hash_request(request: Fields) -> int:
    return hash(frozenset(request.items()))
