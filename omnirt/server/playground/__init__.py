"""Serves the playground at `/`. Its files hold no secret and so need no key. The page starts at `static/main.js`."""

from functools import partial
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

# Not left to `mimetypes`, which follows the host's settings: a browser refuses a module of any other type.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data: blob:",
    "media-src blob:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser throws when a script turns any string into markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def is_playground(path: str) -> bool:
    return path == "/" or path.startswith("/playground/")


def playground_routes() -> list[Route]:
    """Return one route for each file, so that no path from a request reaches the file system."""
    return [
        Route(
            "/" if file.name == "index.html" else f"/playground/{file.name}",
            partial(_send, file.read_bytes(), _TYPES[file.suffix]),
        )
        for file in Path(__file__).with_name("static").iterdir()
        if file.suffix in _TYPES
    ]


async def _send(content: bytes, media_type: str, request: Request) -> Response:
    return Response(content, headers=_HEADERS, media_type=media_type)
