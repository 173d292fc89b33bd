"""Access control: the `Host` header, the calling page's origin, and the API key."""

import base64
import ipaddress
import secrets
import socket
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Scope

from omnirt.errors import InvalidRequestError
from omnirt.server.options import ServerOptions, host_name, normal_origin
from omnirt.server.playground import is_playground

PROBES = ("/health", "/health/live", "/health/ready")

_ANY_HOST_PATHS = ("/health/live", "/health/ready")  # A sidecar passes probes on under the pod's address.
_EXPOSED_HEADERS = (
    "X-Request-Id",
    "X-Omnirt-Ignored",
    "X-Omnirt-Seed",
    "X-Omnirt-Finish-Reason",
    "Retry-After",
    "Content-Disposition",
    "Content-Range",
    "Accept-Ranges",
    "ETag",
)


def check_access(scope: Scope, options: ServerOptions) -> None:
    headers, path = Headers(scope=scope), scope["path"] if scope["type"] == "http" else ""
    if path not in _ANY_HOST_PATHS:
        _check_host(headers, scope["server"] and scope["server"][0], options)
    if path in ("/metrics", *PROBES) or is_playground(path):
        return
    _check_origin(headers, options)
    if not options.api_key or is_preflight(scope):
        return
    if not _has_key(headers, scope.get("subprotocols", []), options.api_key.encode()):
        raise InvalidRequestError("send the server's key as `Authorization: Bearer KEY`", code="invalid_api_key")


def is_preflight(scope: Scope) -> bool:
    """Whether this is a CORS preflight, which carries no key and reaches no route."""
    headers = Headers(scope=scope)
    return scope.get("method") == "OPTIONS" and "origin" in headers and "access-control-request-method" in headers


def cors_middleware(app: ASGIApp, options: ServerOptions) -> CORSMiddleware:
    return CORSMiddleware(
        app,
        allow_origins=options.allowed_origins,
        allow_methods=("GET", "HEAD", "POST", "DELETE"),
        allow_headers=("*",),
        allow_private_network=True,
        expose_headers=_EXPOSED_HEADERS,
    )


def _has_key(headers: Headers, subprotocols: list[str], key: bytes) -> bool:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and secrets.compare_digest(bearer.strip().encode("latin-1"), key):
        return True
    # A browser can set no header on a WebSocket. The second form takes a key that is not a valid subprotocol.
    forms = b"openai-insecure-api-key." + key, b"omnirt-key." + base64.urlsafe_b64encode(key).rstrip(b"=")
    return any(secrets.compare_digest(name.encode(errors="replace"), each) for name in subprotocols for each in forms)


def _check_host(headers: Headers, own_address: str | None, options: ServerOptions) -> None:
    """Block DNS rebinding: a page whose name resolves to this machine passes the origin check, but not this one."""
    if options.allowed_hosts is None or "*" in options.allowed_hosts:
        return
    for host in headers.getlist("host"):
        name = host_name(host)
        if name is None or not (name == own_address or name in options.allowed_hosts or _is_local(name)):
            cause = f"this server does not answer to the host {host[:200]!r}; allow the name with --allowed-host"
            raise InvalidRequestError(cause, code="host_not_allowed")


def _is_local(name: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(name)
        return address.is_loopback or address.is_unspecified
    return name == "localhost" or name.endswith(".localhost") or name == socket.gethostname().lower()


def _check_origin(headers: Headers, options: ServerOptions) -> None:
    # No page can set this header, and it stays true behind a proxy that rewrites `Host`.
    if "*" in options.allowed_origins or headers.get("sec-fetch-site") == "same-origin":
        return
    for header in headers.getlist("origin"):
        own_origin = normal_origin(f"{header.partition('://')[0]}://{headers.get('host', '')}")
        origin = normal_origin(header)
        if header and (origin is None or origin not in (own_origin, *options.allowed_origins)):
            cause = f"pages of {header[:200]} may not call this server; allow them with --allowed-origin"
            raise InvalidRequestError(cause, code="origin_not_allowed")
