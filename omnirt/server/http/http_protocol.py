"""Extends uvicorn's HTTP protocol with the limits that it lacks: on header size and time, and on pipelining."""

import asyncio
from collections import deque
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from omnirt.errors import InvalidRequestError
from omnirt.server.http.connections import Connections
from omnirt.server.http.responses import error_response

_HEADER_TIMEOUT_S = 10.0
_MAX_HEADER_BYTES = 2**16
_MAX_PIPELINED = 128  # uvicorn reads on after each response, however many requests are waiting.


class HttpProtocol(HttpToolsProtocol):
    def __init__(self, registry: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._registry = registry
        self._header_timeout_s = min(_HEADER_TIMEOUT_S, registry.limits.client_timeout_s)
        self._timer: asyncio.TimerHandle | None = None  # It runs whenever no request is in progress.
        self._deadline = 0.0
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._reused = self._in_headers = self._in_body = False
        self._buffered_bytes: int | None = 0  # fed to the parser since its last output

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # ASGI has no way to drop a connection, and uvicorn's own close waits until the client has read everything.
        self.app_state = {"abort_connection": transport.abort}
        self._registry.add(transport)
        self._expire_in(self._header_timeout_s)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._registry.remove(self.transport)
        if self._unanswered:  # uvicorn notifies only the last pipelined request, not the one that is running.
            self._unanswered[0].disconnected = True
            self._unanswered[0].message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """httptools buffers a URL, headers and trailers of any length."""
        self._buffered_bytes = (self._buffered_bytes or 0) + len(data)
        super().data_received(data)
        if self._buffered_bytes and self._buffered_bytes > _MAX_HEADER_BYTES:
            cause = f"a request's headers may have {_MAX_HEADER_BYTES} bytes"
            self._drop(InvalidRequestError(cause, code="headers_too_large"))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_headers = True
        if self._timer and self._reused:
            self._expire_in(self._header_timeout_s)

    def on_headers_complete(self) -> None:
        previous = self.cycle
        super().on_headers_complete()
        if self.cycle is not previous:  # A WebSocket has none.
            self._unanswered.append(self.cycle)
        self._reused, self._in_headers, self._in_body, self._buffered_bytes = True, False, True, None
        self._stop_timer()
        self._registry.mark_busy(self.transport)
        if len(self.pipeline) > _MAX_PIPELINED:
            self._unanswered[0].disconnected = True
            self.transport.abort()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._buffered_bytes = None
        if self._timer:  # The request was refused, but many clients read nothing until they have sent it all.
            credit_s = len(body) / self._registry.limits.min_upload_bytes_per_s
            self._expire_in(min(self._header_timeout_s, self._deadline - self.loop.time() + credit_s))

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._in_body, self._buffered_bytes = False, None
        if self._timer:
            self._expire_in(self.timeout_keep_alive)

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        if not self.pipeline or self.transport.is_closing():
            self._registry.mark_idle(self.transport)
            mid_request = self._in_headers or self._in_body
            self._expire_in(self._header_timeout_s if mid_request else self.timeout_keep_alive)
        super().on_response_complete()

    def _expire_in(self, seconds: float) -> None:
        self._stop_timer()
        self._deadline = self.loop.time() + seconds
        self._timer = self.loop.call_later(max(0, seconds), self._expire)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _expire(self) -> None:
        cause = f"the client did not finish its headers within {self._header_timeout_s:g} s"
        self._drop(InvalidRequestError(cause, code="client_timeout"))

    def _drop(self, error: InvalidRequestError) -> None:
        """Abort the connection. `error` is sent only if a request has begun and no other response is in progress."""
        if self._in_headers and self._timer and not self.transport.is_closing():
            response = error_response(error)
            status = f"HTTP/1.1 {response.status_code} {HTTPStatus(response.status_code).phrase}".encode()
            headers = [b"%s: %s" % header for header in response.raw_headers]
            self.transport.write(b"\r\n".join([status, *headers, b"connection: close", b"", bytes(response.body)]))
        self.transport.abort()
