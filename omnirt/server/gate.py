"""What every request passes through: access, the queue and size limits, and the watch for a client that has gone."""

import asyncio
from collections import deque

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omnirt.engine.core import Engine
from omnirt.errors import InvalidRequestError
from omnirt.server.access import check_access
from omnirt.server.errors import error_response
from omnirt.server.options import ServerOptions


class Gate:
    def __init__(self, app: ASGIApp, engine: Engine, options: ServerOptions) -> None:
        self._app = app
        self._engine = engine
        self._options = options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False
        scope["app"] = self  # Without one, Starlette answers unknown routes and bad forms in its own words.

        async def note_start(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            headers = Headers(scope=scope)
            check_access(scope, self._options)
            if scope["type"] == "websocket":
                await self._app(scope, receive, note_start)
                return
            if scope["method"] == "POST":
                self._engine.check_room()
            if (body := await self._read_body(headers, receive)) is not None:
                await self._until_disconnect(scope, body, receive, note_start)
        except Exception as error:
            if started:
                raise  # The connection is then cut, so that a broken body cannot pass for a whole one.
            await error_response(error)(scope, receive, send)

    async def _read_body(self, headers: Headers, receive: Receive) -> deque[Message] | None:
        limit = self._engine.deployment.limits.max_request_bytes
        declared, received = int(headers.get("content-length", 0)), 0
        body: deque[Message] = deque()
        while max(declared, received) <= limit:
            if body and not body[-1].get("more_body"):
                return body
            body.append(await receive())
            if body[-1]["type"] == "http.disconnect":
                return None
            received += len(body[-1].get("body", b""))
        raise InvalidRequestError(f"the request body exceeds the limit of {limit} bytes", code="too_large")

    async def _until_disconnect(self, scope: Scope, body: deque[Message], receive: Receive, send: Send) -> None:
        async def replay() -> Message:
            await asyncio.sleep(0)  # A large upload is parsed piece by piece, with other requests in between.
            return body.popleft() if body else await asyncio.Future()

        answer = asyncio.ensure_future(self._app(scope, replay, send))
        gone = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            answer.cancel()
            await asyncio.wait([answer])
        if not answer.cancelled():
            answer.result()
