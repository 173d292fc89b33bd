"""The checks made before a body is read: access, the server's phase, and the limits on connections and uploads.

The request itself is admitted later, by `AdmissionController.admit` in the engine.
"""

import asyncio
from collections.abc import Coroutine
from contextlib import aclosing
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from omnirt import logs
from omnirt.engine.observability import trace
from omnirt.errors import OverloadedError, UnavailableError
from omnirt.server.http.access import PROBES, check_access, cors_middleware, is_preflight
from omnirt.server.http.connections import request_limit
from omnirt.server.http.context import STALLED_S, RequestContext
from omnirt.server.http.uploads import BodyKind, Upload, Uploads
from omnirt.server.lifecycle import Lifecycle
from omnirt.server.options import ServerOptions
from omnirt.server.playground import is_playground
from omnirt.server.routes.transcription import TRANSCRIPTIONS, TRANSLATIONS
from omnirt.server.routes.videos import SYNC, VIDEOS
from omnirt.services.runtime import Runtime


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp, runtime: Runtime, options: ServerOptions, lifecycle: Lifecycle) -> None:
        self._app = app
        self._engine, self._videos = runtime.engine, runtime.videos
        self._options = options
        self._lifecycle = lifecycle
        self._cors = cors_middleware(self._serve, options)  # Outermost, so that a page can read a refusal too.
        self._uploads = Uploads(self._engine.limits)
        self._in_progress: set[RequestContext] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A preflight has the same checks and deadlines as any request.
        with_cors = self._options.allowed_origins and not is_preflight(scope)
        await (self._cors if with_cors else self._serve)(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # Without one, Starlette answers unknown routes and bad forms in its own words.
        exchange = RequestContext(scope, receive, send, self._engine.limits)
        # A client that keeps its connection would send its retry to this server again.
        exchange.keep_alive = self._lifecycle.phase != "draining"
        logs.request_id.set(exchange.id)
        trace.origin.set(exchange.origin)
        with self._lifecycle.running(exchange):
            try:
                await exchange.run(self._answer(exchange))
            finally:
                self._in_progress.discard(exchange)

    async def _answer(self, exchange: RequestContext) -> None:
        scope = exchange.scope
        check_access(scope, self._options)
        self._take_connection(exchange)
        if is_preflight(scope):
            return await self._cors.preflight_response(exchange.headers)(scope, exchange.receive, exchange.send)
        draining = self._lifecycle.phase == "draining"
        # Whoever polls a job that the drain is waiting for may still see how it goes, or cancel it.
        watching = scope["path"] == "/metrics" or (scope["path"].startswith(VIDEOS) and scope.get("method") != "POST")
        always_served = scope["path"] in PROBES or is_playground(scope["path"])
        if self._lifecycle.problem and not (always_served or (draining and watching)):
            raise UnavailableError(self._lifecycle.problem)
        if scope["type"] == "websocket":
            return await self._app(scope, exchange.receive, exchange.send)
        if scope["method"] == "POST":
            self._engine.check_capacity()
        if (kind := self._body_kind(scope)) == "video":
            async with self._videos.reserve():  # A full queue is better told before the upload than after.
                pass
        async with aclosing(Upload(self._uploads, exchange, kind)) as upload:
            if await upload.receive():
                # Recordings and a video's references go from one file to another, and never through memory.
                loaded_bytes = upload.size if kind == "request" else 0
                await _until_disconnect(exchange, self._route(exchange, upload, loaded_bytes))

    def _body_kind(self, scope: Scope) -> BodyKind:
        path = scope["path"] if scope["method"] == "POST" else None
        if path in (TRANSCRIPTIONS, TRANSLATIONS) and "transcription" in self._engine.info.tasks:
            return "recording"
        return "video" if path in (VIDEOS, SYNC) else "request"

    def _take_connection(self, exchange: RequestContext) -> None:
        """At the limit, a request takes the place of the one that has waited longest for its client."""
        if len(self._in_progress) >= (most := request_limit(self._engine.limits)):
            error = OverloadedError(f"all {most} connections for requests are in use; try again shortly")
            if stalled := [each for each in self._in_progress if each.stalled_s > STALLED_S]:
                # A WebSocket may have good reason to be quiet.
                slowest = max(stalled, key=lambda each: (each.scope["type"] == "http", each.stalled_s))
                self._in_progress.remove(slowest)
                slowest.interrupt(error)
            elif not (_is_probe(exchange) or is_preflight(exchange.scope)):
                raise error
        self._in_progress.add(exchange)

    async def _route(self, exchange: RequestContext, upload: Upload, loaded_bytes: int) -> None:
        async with self._uploads.memory(loaded_bytes):
            await self._app(exchange.scope, upload.replay, exchange.send)


def _is_probe(exchange: RequestContext) -> bool:
    has_body = "transfer-encoding" in exchange.headers or int(exchange.headers.get("content-length", 0))
    return exchange.scope["path"] in (*PROBES, "/metrics") and not has_body


async def _until_disconnect(exchange: RequestContext, work: Coroutine[Any, Any, None]) -> None:
    answer, gone = asyncio.create_task(work), asyncio.ensure_future(exchange.receive())
    try:
        endings: list[asyncio.Future[Any]] = [answer, gone]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    finally:
        gone.cancel()
        answer.cancel()
        await asyncio.wait([answer])
    if not answer.cancelled():
        answer.result()
