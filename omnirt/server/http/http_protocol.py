"""uvicorn's HTTP connection, with deadlines and bounds for the time when it has no request in progress."""

import asyncio
from collections import deque
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from omnirt.errors import InvalidRequestError
from omnirt.server.http.connections import Connections
from omnirt.server.http.errors import error_response

_HEADER_S = 10.0
_LONGEST_HEADERS = 2**16
_MOST_PIPELINED = 128  # uvicorn reads on after each response, however many requests are waiting.


class HttpProtocol(HttpToolsProtocol):
    def __init__(self, registry: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._registry = registry
        self._header_s = min(_HEADER_S, registry.limits.client_timeout_s)
        self._timer: asyncio.TimerHandle | None = None  # It runs whenever no request is in progress.
        self._deadline = 0.0
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._used = self._in_headers = self._in_body = False
        self._held: int | None = 0  # bytes that the parser has taken since it last gave anything out

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # ASGI has no way to drop a connection, and uvicorn's own close waits until the client has read everything.
        self.app_state = {"cut": transport.abort}
        self._registry.add(transport)
        self._expire_in(self._header_s)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._registry.remove(self.transport)
        if self._unanswered:  # uvicorn tells only the last of several pipelined requests, not the one that is running.
            self._unanswered[0].disconnected = True
            self._unanswered[0].message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """httptools keeps a URL, headers and trailers of any length."""
        self._held = (self._held or 0) + len(data)
        super().data_received(data)
        if self._held and self._held > _LONGEST_HEADERS:
            cause = f"a request's headers may have {_LONGEST_HEADERS} bytes"
            self._drop(InvalidRequestError(cause, code="headers_too_large"))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_headers = True
        if self._timer and self._used:
            self._expire_in(self._header_s)

    def on_headers_complete(self) -> None:
        before = self.cycle
        super().on_headers_complete()
        if self.cycle is not before:  # A WebSocket has none.
            self._unanswered.append(self.cycle)
        self._used, self._in_headers, self._in_body, self._held = True, False, True, None
        self._stop_timer()
        self._registry.mark_busy(self.transport)
        if len(self.pipeline) > _MOST_PIPELINED:
            self._unanswered[0].disconnected = True
            self.transport.abort()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._held = None
        if self._timer:  # The request was refused, but many clients read nothing until they have sent it all.
            earned_s = len(body) / self._registry.limits.min_upload_bytes_per_s
            self._expire_in(min(self._header_s, self._deadline - self.loop.time() + earned_s))

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._in_body, self._held = False, None
        if self._timer:
            self._expire_in(self.timeout_keep_alive)

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        if not self.pipeline or self.transport.is_closing():
            self._registry.mark_idle(self.transport)
            self._expire_in(self._header_s if self._in_headers or self._in_body else self.timeout_keep_alive)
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
        cause = f"the client did not finish its headers within {self._header_s:g} s"
        self._drop(InvalidRequestError(cause, code="client_timeout"))

    def _drop(self, error: InvalidRequestError) -> None:
        """Only a request that has begun, and whose turn it is, is told why."""
        if self._in_headers and self._timer and not self.transport.is_closing():
            response = error_response(error)
            status = f"HTTP/1.1 {response.status_code} {HTTPStatus(response.status_code).phrase}".encode()
            headers = [b"%s: %s" % header for header in response.raw_headers]
            self.transport.write(b"\r\n".join([status, *headers, b"connection: close", b"", bytes(response.body)]))
        self.transport.abort()
