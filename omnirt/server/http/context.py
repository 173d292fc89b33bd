"""The context of one HTTP request or WebSocket: its id, the client's deadlines, and how a failure is reported."""

import asyncio
import json
import logging
import re
import time
import uuid
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from omnirt.config.schema import Limits
from omnirt.engine.observability.trace import Origin, describe_error
from omnirt.errors import InvalidRequestError, OmnirtError, OverloadedError
from omnirt.server.http.responses import SSE, error_response, sse_event, status_and_body
from omnirt.server.http.websocket import encode_event, error_fields, server_event

logger = logging.getLogger("omnirt.request")

ERROR_DELIVERY_S = 1.0  # how long a client gets to read its error
STALLED_S = 0.25  # A client that keeps the server waiting longer may be evicted when a limit is reached.

_SAFE_ID = re.compile(r"[A-Za-z0-9._:/+=-]{1,128}")
_START_MESSAGES = ("http.response.start", "websocket.accept", "websocket.http.response.start")
_CHUNK_BYTES = 2**16
_SERVICE_RESTART, _TRY_LATER = 1012, 1013
_ERROR_EVENT_OF_PATH = {"/v1/audio/speech": {"type": "speech.audio.error"}}


class _StalledError(InvalidRequestError):
    def __init__(self, cause: str) -> None:
        super().__init__(cause, code="client_timeout")


def _never() -> bool:
    return False


async def run_until(work: Coroutine[Any, Any, None], stop: asyncio.Future[Any]) -> asyncio.Task[None]:
    """Run `work`, and cancel it if `stop` completes first. Returns its task once that has ended."""
    task = asyncio.create_task(work)
    try:
        await asyncio.wait([task, stop], return_when=asyncio.FIRST_COMPLETED)
    finally:
        task.cancel()
        await asyncio.wait([task])
    return task


def request_context(scope: Scope) -> "RequestContext":
    context: RequestContext = scope["state"]["context"]
    return context


class RequestContext:
    """Wraps ASGI's `receive` and `send` with deadlines for a slow client, which uvicorn does not have."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, limits: Limits) -> None:
        self.scope, self.receive, self._send = scope, receive, send
        self.headers = headers = Headers(scope=scope)
        client_id = headers.get("x-request-id", "")
        self.id = client_id if _SAFE_ID.fullmatch(client_id) else uuid.uuid4().hex
        self.origin = Origin({name: headers[name] for name in ("traceparent", "tracestate") if name in headers})
        self.keep_alive = True
        self.is_idle: Callable[[], bool] = _never  # A WebSocket's route says when a drain may close it.
        self._timeout_s, self._min_rate = limits.client_timeout_s, limits.min_upload_bytes_per_s
        self._upload_lag_s = 0.0  # how far the upload has fallen behind the minimum rate
        self._waiting_since: float | None = None
        self._start_message: Message | None = None
        self._finished = False
        self._writing_since: float | None = None
        self._stall_timer: asyncio.TimerHandle | None = None
        self._interruption: asyncio.Future[OmnirtError] = asyncio.get_running_loop().create_future()

    async def run(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` until it ends or is interrupted, and report any failure to the client."""
        self.scope["state"]["context"] = self
        try:
            await self._run(work)
        finally:
            del self.scope["state"]["context"]  # Cycles would keep a session's audio until the next collection.
            self.is_idle = _never
            if self._stall_timer:
                self._stall_timer.cancel()

    async def _run(self, work: Coroutine[Any, Any, None]) -> None:
        task = await run_until(work, self._interruption)
        error = self._interruption.result() if task.cancelled() else task.exception()
        if error is None:
            return
        if not isinstance(error, Exception) or (self._start_message and not isinstance(error, OmnirtError)):
            raise error  # uvicorn logs it, and cuts the connection.
        if not self._finished:
            await self._fail(error)

    def interrupt(self, error: OmnirtError) -> None:
        if not self._interruption.done():
            self._interruption.set_result(error)

    @property
    def stalled_s(self) -> float:
        """How long the request has been waiting for its client."""
        since = self._waiting_since or self._writing_since
        return time.monotonic() - since if since else 0.0

    @contextmanager
    def waiting_for_client(self) -> Iterator[None]:
        self._waiting_since = time.monotonic() - self._upload_lag_s
        try:
            yield
        finally:
            self._waiting_since = None

    async def receive_body(self) -> Message:
        """Receive the next chunk. Speed repays earlier lag but earns no credit, so a fast start excuses no trickle."""
        try:
            with self.waiting_for_client():
                async with asyncio.timeout(self._timeout_s - self._upload_lag_s):
                    message = await self.receive()
                self._upload_lag_s = max(0, self.stalled_s - len(message.get("body", b"")) / self._min_rate)
        except TimeoutError:
            rate = f"the minimum rate of {self._min_rate} bytes a second"
            raise _StalledError(f"the client's upload fell {self._timeout_s:g} s behind {rate}") from None
        return message

    async def send(self, message: Message) -> None:
        if message["type"] in _START_MESSAGES:
            extra = [(b"x-request-id", self.id.encode())]
            if not self.keep_alive and self.scope["type"] == "http":
                extra.append((b"connection", b"close"))
            await self._write({**message, "headers": [*message.get("headers", ()), *extra]})
            self._start_message = message
        elif message["type"] == "http.response.body" and not message.get("more_body"):
            # Written at once, a large body would sit in the transport's buffer, where no deadline applies.
            body = message.get("body", b"")
            for start in range(0, len(body) or 1, _CHUNK_BYTES):
                end = start + _CHUNK_BYTES
                await self._write({**message, "body": body[start:end], "more_body": end < len(body)})
            self._finished = True
        else:
            await self._write(message)
            self._finished = message["type"] in ("websocket.close", "websocket.http.response.body")

    async def _write(self, message: Message) -> None:
        if self.scope["type"] == "websocket":  # Those routes have their own rules for slow readers.
            return await self._send(message)
        self._writing_since = time.monotonic()
        if self._stall_timer is None:  # One timer for all writes: a stream has a write for each token.
            self._check_stall()
        try:
            await self._send(message)
        finally:
            self._writing_since = None

    def _check_stall(self) -> None:
        self._stall_timer = None
        if self._writing_since is None:
            return
        if (left_s := self._writing_since + self._timeout_s - time.monotonic()) > 0:
            self._stall_timer = asyncio.get_running_loop().call_later(left_s, self._check_stall)
        else:
            self.interrupt(_StalledError(f"the client read none of its response for {self._timeout_s:g} s"))

    async def _fail(self, error: Exception) -> None:
        if self._interruption.done() or not self.origin.traced:  # Otherwise its trace has logged the cause.
            self._log(error)
        with suppress(TimeoutError, OSError, RuntimeError):  # A closed WebSocket raises the last two.
            async with asyncio.timeout(ERROR_DELIVERY_S):
                await self._send_error(error)
        if not self._finished:  # With no last chunk or close frame, the client can tell that the response is broken.
            self.scope["state"]["abort_connection"]()
            await asyncio.sleep(0)  # uvicorn must see the abort first, or it logs an unfinished response.

    async def _send_error(self, error: Exception) -> None:
        if self._start_message is None:
            response = error_response(error)
            if isinstance(error, _StalledError):
                self.keep_alive = False
            await response(self.scope, self.receive, self.send)
        elif self.scope["type"] == "websocket":
            last = server_event("error", message=str(error), error=error_fields(error))  # fits both routes' forms
            await self.send({"type": "websocket.send", "text": encode_event(last)})
            code = _TRY_LATER if isinstance(error, OverloadedError) else _SERVICE_RESTART
            await self.send({"type": "websocket.close", "code": code})
        elif not isinstance(error, _StalledError):
            if not Headers(raw=self._start_message["headers"]).get("content-type", "").startswith(SSE):
                return
            last = _ERROR_EVENT_OF_PATH.get(self.scope["path"], {}) | status_and_body(error)[1]
            await self.send({"type": "http.response.body", "body": sse_event(last)})

    def _log(self, error: Exception) -> None:
        route = f"{self.scope.get('method', 'WebSocket')} {self.scope['path'][:100]}"
        outcome, cause = "cut" if self._interruption.done() else "refused", describe_error(error)
        fields = {"route": route, "outcome": outcome, "error": cause}
        logger.info("%s %s; %s", json.dumps(route), outcome, json.dumps(cause), extra={"fields": fields})
