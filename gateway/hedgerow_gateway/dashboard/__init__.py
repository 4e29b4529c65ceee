"""The dashboard: three static files, which contain no data and call the API like any other client."""

from importlib import resources

from aiohttp import web

_FILES = {
    "": ("index.html", "text/html"),
    "dashboard.js": ("dashboard.js", "text/javascript"),
    "dashboard.css": ("dashboard.css", "text/css"),
}
# A report is shown in a frame, which inherits this policy; its styles and plots are inline.
_CSP = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {"Content-Security-Policy": _CSP, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}


def serve_file(route: str) -> web.Response | None:
    """Return the static file at `route`, or None if there is none."""
    if route not in _FILES:
        return None
    name, content_type = _FILES[route]
    content = resources.files(__name__).joinpath(name).read_bytes()
    return web.Response(body=content, content_type=content_type, charset="utf-8", headers=_HEADERS)
