"""A minimal HTTP client that records a response as timed pieces.

It often shares its cores with the server, so it does less than a library's client: a piece costs one C parser call
and an append. The pieces are parsed after the run.
"""

import asyncio
import os
import ssl
import time
from dataclasses import dataclass, field
from functools import cache
from urllib.parse import quote, urlsplit

import httptools
from websockets.asyncio.client import connect

from omnirt.errors import ConfigError


@dataclass
class HttpResponse:
    """A recorded HTTP response. Times are seconds since the request began."""

    status: int = 0
    headers: dict[str, str] = field(default_factory=dict)
    pieces: list[tuple[float, bytes]] = field(default_factory=list)
    failure: str | None = None  # why the body did not arrive whole

    @property
    def body(self) -> bytes:
        return b"".join(piece for _, piece in self.pieces)


class Endpoint:
    """A server's address, with or without the scheme and the final /v1."""

    def __init__(self, url: str, api_key: str | None = None, timeout_s: float = 600.0) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("it needs http or https and a host")
            self._port = parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError as error:
            raise ConfigError(f"--url: {url!r} is not a server's address: {error}") from None
        self.url = url
        self._host, self._secure, self.timeout_s = parts.hostname, parts.scheme == "https", timeout_s
        self._root = quote(parts.path.rstrip("/").removesuffix("/v1"), safe="/%")
        self._headers = f"Host: {parts.netloc}\r\nConnection: close\r\nContent-Type: application/json\r\n"
        self._key = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        self._headers += "".join(f"{name}: {value}\r\n" for name, value in self._key.items())
        self._socket_root = f"{'wss' if self._secure else 'ws'}://{parts.netloc}{self._root}"

    def realtime(self, model: str) -> connect:
        url = f"{self._socket_root}/v1/realtime?model={quote(model)}"
        return connect(
            url, additional_headers=self._key, open_timeout=self.timeout_s, compression=None, max_size=None, proxy=None
        )

    async def exchange(self, route: str, body: bytes = b"") -> HttpResponse:
        """POST `body`, or GET without one. A network failure is recorded in the reply, not raised."""
        method, length = ("POST", f"Content-Length: {len(body)}\r\n") if body else ("GET", "")
        recorder = _Recorder(f"{method} {self._root}{route} HTTP/1.1\r\n{self._headers}{length}\r\n".encode() + body)
        try:
            async with asyncio.timeout(self.timeout_s):
                transport, _ = await asyncio.get_running_loop().create_connection(
                    lambda: recorder, self._host, self._port, ssl=_tls() if self._secure else None
                )
                try:
                    await recorder.ended.wait()
                finally:
                    transport.abort()
        except TimeoutError:
            recorder.end(f"no complete reply within {self.timeout_s:g} s")
        except OSError as error:
            errno = isinstance(error, ConnectionError) and error.errno
            recorder.end(f"cannot connect: {os.strerror(errno) if errno else error}")
        return recorder.reply


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


class _Recorder(asyncio.Protocol):
    def __init__(self, request: bytes) -> None:
        self.reply = HttpResponse()
        self.ended = asyncio.Event()
        self._request = request
        self._parser = httptools.HttpResponseParser(self)
        self._started_at = time.perf_counter()

    def end(self, failure: str | None) -> None:
        if not self.ended.is_set():
            self.reply.failure = failure
            self.ended.set()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            self.end(f"the reply is not valid HTTP: {error}")

    def connection_lost(self, exc: Exception | None) -> None:
        framed = self.reply.headers.keys() & {"content-length", "transfer-encoding"}
        ends_at_close = self.reply.status and not framed and exc is None
        self.end(None if ends_at_close else "the connection closed before the reply was complete")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.reply.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self.reply.status = self._parser.get_status_code()

    def on_body(self, piece: bytes) -> None:
        self.reply.pieces.append((time.perf_counter() - self._started_at, piece))

    def on_message_complete(self) -> None:
        self.end(None)
