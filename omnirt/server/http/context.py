"""One HTTP request or WebSocket on the wire: its id, the client's deadlines, and how it ends when it cannot finish."""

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
from omnirt.server.http.bodies import event
from omnirt.server.http.errors import describe, error_response
from omnirt.server.http.websocket import encode_event, error_fields, server_event

logger = logging.getLogger("omnirt.request")

PARTING_S = 1.0  # for a client to take the news of its failure
STALLED_S = 0.25  # A client that keeps the server waiting longer may lose its place when there is no other.

_SAFE_ID = re.compile(r"[A-Za-z0-9._:/+=-]{1,128}")
_OPENINGS = ("http.response.start", "websocket.accept", "websocket.http.response.start")
_PIECE = 2**16
_SERVICE_RESTART, _TRY_LATER = 1012, 1013
_ERROR_EVENT_OF_PATH = {"/v1/audio/speech": {"type": "speech.audio.error"}}


class _StalledError(InvalidRequestError):
    def __init__(self, cause: str) -> None:
        super().__init__(cause, code="client_timeout")


def _never() -> bool:
    return False


def request_context(scope: Scope) -> "RequestContext":
    exchange: RequestContext = scope["state"]["exchange"]
    return exchange


class RequestContext:
    def __init__(self, scope: Scope, receive: Receive, send: Send, limits: Limits) -> None:
        self.scope, self.receive, self._send = scope, receive, send
        self.headers = headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        self.id = given if _SAFE_ID.fullmatch(given) else uuid.uuid4().hex
        self.origin = Origin({name: headers[name] for name in ("traceparent", "tracestate") if name in headers})
        self.keep_alive = True
        self.is_idle: Callable[[], bool] = _never  # A WebSocket's route says when a drain may close it.
        self._timeout_s, self._least_rate = limits.client_timeout_s, limits.min_upload_bytes_per_s
        self._behind_s = 0.0  # by how much the upload has fallen behind the least rate
        self._waiting_since: float | None = None
        self._opening: Message | None = None
        self._finished = False
        self._writing_since: float | None = None
        self._watch: asyncio.TimerHandle | None = None
        self._interruption: asyncio.Future[OmnirtError] = asyncio.get_running_loop().create_future()

    async def run(self, work: Coroutine[Any, Any, None]) -> None:
        """Until it ends or is interrupted. The client is told of any failure."""
        self.scope["state"]["exchange"] = self
        try:
            await self._run(work)
        finally:
            del self.scope["state"]["exchange"]  # Cycles would keep a session's audio until the next collection.
            self.is_idle = _never
            if self._watch:
                self._watch.cancel()

    async def _run(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        try:
            endings: list[asyncio.Future[Any]] = [task, self._interruption]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            await asyncio.wait([task])
        error = self._interruption.result() if task.cancelled() else task.exception()
        if error is None:
            return
        if not isinstance(error, Exception) or (self._opening and not isinstance(error, OmnirtError)):
            raise error  # uvicorn logs it, and cuts the connection.
        if not self._finished:
            await self._fail(error)

    def interrupt(self, error: OmnirtError) -> None:
        if not self._interruption.done():
            self._interruption.set_result(error)

    @property
    def stalled_s(self) -> float:
        """For how long it has been waiting for its client."""
        since = self._waiting_since or self._writing_since
        return time.monotonic() - since if since else 0.0

    @contextmanager
    def waiting_for_client(self) -> Iterator[None]:
        self._waiting_since = time.monotonic() - self._behind_s
        try:
            yield
        finally:
            self._waiting_since = None

    async def upload(self) -> Message:
        """Bytes make up for time that was lost, but buy none in advance: a fast start excuses no later trickle."""
        try:
            with self.waiting_for_client():
                async with asyncio.timeout(self._timeout_s - self._behind_s):
                    message = await self.receive()
                self._behind_s = max(0, self.stalled_s - len(message.get("body", b"")) / self._least_rate)
        except TimeoutError:
            rate = f"the least rate of {self._least_rate} bytes a second"
            raise _StalledError(f"the client's upload fell {self._timeout_s:g} s behind {rate}") from None
        return message

    async def send(self, message: Message) -> None:
        if message["type"] in _OPENINGS:
            own = [(b"x-request-id", self.id.encode())]
            if not self.keep_alive and self.scope["type"] == "http":
                own.append((b"connection", b"close"))
            await self._write({**message, "headers": [*message.get("headers", ()), *own]})
            self._opening = message
        elif message["type"] == "http.response.body" and not message.get("more_body"):
            # Written at once, a large body would lie in the transport's buffer, where no deadline reaches it.
            body = message.get("body", b"")
            for at in range(0, len(body) or 1, _PIECE):
                await self._write({**message, "body": body[at : at + _PIECE], "more_body": at + _PIECE < len(body)})
            self._finished = True
        else:
            await self._write(message)
            self._finished = message["type"] in ("websocket.close", "websocket.http.response.body")

    async def _write(self, message: Message) -> None:
        if self.scope["type"] == "websocket":  # Those routes have their own rules for slow readers.
            return await self._send(message)
        self._writing_since = time.monotonic()
        if self._watch is None:  # One timer for all writes: a stream has a write for each token.
            self._check_stall()
        try:
            await self._send(message)
        finally:
            self._writing_since = None

    def _check_stall(self) -> None:
        self._watch = None
        if self._writing_since is None:
            return
        if (left_s := self._writing_since + self._timeout_s - time.monotonic()) > 0:
            self._watch = asyncio.get_running_loop().call_later(left_s, self._check_stall)
        else:
            self.interrupt(_StalledError(f"the client took none of its response for {self._timeout_s:g} s"))

    async def _fail(self, error: Exception) -> None:
        if self._interruption.done() or not self.origin.traced:  # Otherwise its trace has given the cause.
            self._log(error)
        with suppress(TimeoutError, OSError, RuntimeError):  # The last two are how a closed WebSocket refuses.
            async with asyncio.timeout(PARTING_S):
                await self._tell(error)
        if not self._finished:  # Without its last chunk or close frame, a broken answer cannot pass for a whole one.
            self.scope["state"]["cut"]()
            await asyncio.sleep(0)  # uvicorn must hear of it first, or it reports an unfinished response.

    async def _tell(self, error: Exception) -> None:
        if self._opening is None:
            response = error_response(error)
            if isinstance(error, _StalledError):
                self.keep_alive = False
            await response(self.scope, self.receive, self.send)
        elif self.scope["type"] == "websocket":
            last = server_event("error", message=str(error), error=error_fields(error))  # in both routes' forms
            await self.send({"type": "websocket.send", "text": encode_event(last)})
            code = _TRY_LATER if isinstance(error, OverloadedError) else _SERVICE_RESTART
            await self.send({"type": "websocket.close", "code": code})
        elif self._sends_events() and not isinstance(error, _StalledError):
            last = _ERROR_EVENT_OF_PATH.get(self.scope["path"], {}) | describe(error)[1]
            await self.send({"type": "http.response.body", "body": event(last)})

    def _sends_events(self) -> bool:
        assert self._opening is not None
        return Headers(raw=self._opening["headers"]).get("content-type", "").startswith("text/event-stream")

    def _log(self, error: Exception) -> None:
        route = f"{self.scope.get('method', 'WebSocket')} {self.scope['path'][:100]}"
        outcome, cause = "cut" if self._interruption.done() else "refused", describe_error(error)
        fields = {"route": route, "outcome": outcome, "error": cause}
        logger.info("%s %s; %s", json.dumps(route), outcome, json.dumps(cause), extra={"fields": fields})
