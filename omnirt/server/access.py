"""Who may call: the key, and for a WebSocket, which browsers do not guard, the page's origin."""

import base64
import secrets

from starlette.datastructures import Headers
from starlette.types import Scope

from omnirt.errors import InvalidRequestError
from omnirt.server.health import PROBES
from omnirt.server.options import ServerOptions

_OPEN = ("/", "/metrics", *PROBES)
_OPEN_FOLDER = "/playground/"


def check_access(scope: Scope, options: ServerOptions) -> None:
    headers = Headers(scope=scope)
    if scope["type"] == "websocket":
        _check_origin(headers, options.allowed_origins)
    elif scope["path"] in _OPEN or scope["path"].startswith(_OPEN_FOLDER):
        return
    if options.api_key and not _has_key(headers, scope.get("subprotocols", []), options.api_key.encode()):
        raise InvalidRequestError("send the server's key as `Authorization: Bearer KEY`", code="invalid_api_key")


def _has_key(headers: Headers, subprotocols: list[str], key: bytes) -> bool:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and secrets.compare_digest(bearer.strip().encode("latin-1"), key):
        return True
    # A browser can set no header on a WebSocket. The second form takes a key that is not a valid subprotocol.
    forms = b"openai-insecure-api-key." + key, b"omnirt-key." + base64.urlsafe_b64encode(key).rstrip(b"=")
    return any(secrets.compare_digest(name.encode(errors="replace"), form) for name in subprotocols for form in forms)


def _check_origin(headers: Headers, allowed: tuple[str, ...]) -> None:
    origin = headers.get("origin", "").lower()
    listed = [name.lower().rstrip("/") for name in allowed]
    if origin and origin.partition("://")[2] != headers.get("host", "").lower() and not {origin, "*"} & {*listed}:
        cause = f"pages of {origin[:200]} may not open a WebSocket here; allow them with --allowed-origin"
        raise InvalidRequestError(cause, code="origin_not_allowed")
