"""The HTTP gateway, which exposes the worker's RPCs as the JSON API `/v2/native/models`."""
