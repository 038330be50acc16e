"""Serves the live page's files. They hold no data, so they need no key."""

import hashlib
from functools import partial
from importlib.resources import files
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

# Not `mimetypes`: a host's own table can call a module plain text, and a browser then refuses it.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = [
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
]
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def routes() -> list[BaseRoute]:
    """Returns a route for each file, which is read now, so no request names a path on disk."""
    file_routes: list[BaseRoute] = []
    for file in (files("spectune.tuner.server") / "page").iterdir():
        media_type = _TYPES.get(PurePath(file.name).suffix)
        if not media_type:
            continue
        path = "/" if file.name == "index.html" else f"/page/{file.name}"
        file_routes.append(Route(path, partial(_send, file.read_bytes(), media_type)))
    return file_routes


async def _send(content: bytes, media_type: str, http: Request) -> Response:
    digest = hashlib.sha256(content).hexdigest()[:16]
    headers = _HEADERS | {"ETag": f'"{digest}"'}
    if http.headers.get("if-none-match") == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=media_type)
