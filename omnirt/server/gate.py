"""What every request passes through: access, the server's state, its limits, and the watch for a client that goes."""

import asyncio
from collections import deque

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omnirt import logs
from omnirt.engine import trace
from omnirt.engine.core import Engine
from omnirt.errors import InvalidRequestError, UnavailableError
from omnirt.server.access import check_access
from omnirt.server.exchange import Exchange
from omnirt.server.health import PROBES
from omnirt.server.lifecycle import Lifecycle
from omnirt.server.options import ServerOptions


class Gate:
    def __init__(self, app: ASGIApp, engine: Engine, options: ServerOptions, lifecycle: Lifecycle) -> None:
        self._app = app
        self._engine = engine
        self._options = options
        self._lifecycle = lifecycle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # Without one, Starlette answers unknown routes and bad forms in its own words.
        exchange = Exchange(scope, receive, send, self._engine.deployment.limits.client_timeout_s)
        # A client that keeps its connection would send its retry to this server again.
        exchange.keep_alive = self._lifecycle.phase != "draining"
        logs.request_id.set(exchange.id)
        trace.origin.set(exchange.origin)
        with self._lifecycle.running(exchange):
            await exchange.run(self._answer(exchange))

    async def _answer(self, exchange: Exchange) -> None:
        scope = exchange.scope
        check_access(scope, self._options)
        watching = scope["path"] in PROBES or (scope["path"] == "/metrics" and self._lifecycle.phase == "draining")
        if self._lifecycle.problem and not watching:
            raise UnavailableError(self._lifecycle.problem)
        if scope["type"] == "websocket":
            return await self._app(scope, exchange.receive, exchange.send)
        if scope["method"] == "POST":
            self._engine.traffic.check_room()
        if (body := await self._read_body(exchange)) is not None:
            await self._until_disconnect(scope, body, exchange.receive, exchange.send)

    async def _read_body(self, exchange: Exchange) -> deque[Message] | None:
        limit = self._engine.deployment.limits.max_request_bytes
        declared, received = int(exchange.headers.get("content-length", 0)), 0
        body: deque[Message] = deque()
        while max(declared, received) <= limit:
            if body and not body[-1].get("more_body"):
                return body
            body.append(await exchange.upload())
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
