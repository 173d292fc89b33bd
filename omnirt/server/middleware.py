"""The checks made before a body is read: access, the server's phase, and the limits on connections and uploads.

The request itself is admitted later, by `AdmissionController.admit` in the engine.
"""

import asyncio
from contextlib import aclosing

from starlette.types import ASGIApp, Receive, Scope, Send

from omnirt import logs
from omnirt.engine.observability import trace
from omnirt.errors import OverloadedError, UnavailableError
from omnirt.server.http.access import PROBES, check_access, cors_middleware, is_preflight
from omnirt.server.http.connections import request_limit
from omnirt.server.http.context import STALLED_S, RequestContext, run_until
from omnirt.server.http.uploads import BodyKind, Upload, UploadBudget
from omnirt.server.options import ServerOptions
from omnirt.server.playground import is_playground
from omnirt.server.routes.transcription import TRANSCRIPTIONS, TRANSLATIONS
from omnirt.server.routes.videos import VIDEOS, VIDEOS_SYNC
from omnirt.server.status import Lifecycle
from omnirt.services.runtime import Runtime


class RequestGuardMiddleware:
    def __init__(self, app: ASGIApp, runtime: Runtime, options: ServerOptions, lifecycle: Lifecycle) -> None:
        self._app = app
        self._engine, self._videos = runtime.engine, runtime.videos
        self._options = options
        self._lifecycle = lifecycle
        self._cors = cors_middleware(self._serve, options)  # Outermost, so that a page can read an error too.
        self._upload_budget = UploadBudget(self._engine.limits)
        self._in_progress: set[RequestContext] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A preflight has the same checks and deadlines as any request.
        with_cors = self._options.allowed_origins and not is_preflight(scope)
        await (self._cors if with_cors else self._serve)(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # Without one, Starlette answers unknown routes in plain text.
        context = RequestContext(scope, receive, send, self._engine.limits)
        # A client that keeps its connection would send its retry to this server again.
        context.keep_alive = self._lifecycle.phase != "draining"
        logs.request_id.set(context.id)
        trace.origin.set(context.origin)
        with self._lifecycle.track(context):
            try:
                await context.run(self._handle(context))
            finally:
                self._in_progress.discard(context)

    async def _handle(self, context: RequestContext) -> None:
        scope = context.scope
        check_access(scope, self._options)
        self._take_connection(context)
        if is_preflight(scope):
            return await self._cors.preflight_response(context.headers)(scope, context.receive, context.send)
        draining = self._lifecycle.phase == "draining"
        # A client may still poll or cancel a job that the drain is waiting for.
        is_poll = scope["path"] == "/metrics" or (scope["path"].startswith(VIDEOS) and scope.get("method") != "POST")
        always_served = scope["path"] in PROBES or is_playground(scope["path"])
        if self._lifecycle.problem and not (always_served or (draining and is_poll)):
            raise UnavailableError(self._lifecycle.problem)
        if scope["type"] == "websocket":
            return await self._app(scope, context.receive, context.send)
        if scope["method"] == "POST":
            self._engine.check_capacity()
        if (kind := self._body_kind(scope)) == "video":
            async with self._videos.reserve():  # Report a full queue before the upload, not after it.
                pass
        async with aclosing(Upload(self._upload_budget, context, kind)) as upload:
            if await upload.receive():
                disconnect = asyncio.ensure_future(context.receive())
                try:
                    task = await run_until(self._route(context, upload, kind), disconnect)
                finally:
                    disconnect.cancel()
                if not task.cancelled():
                    task.result()

    def _body_kind(self, scope: Scope) -> BodyKind:
        path = scope["path"] if scope["method"] == "POST" else None
        if path in (TRANSCRIPTIONS, TRANSLATIONS) and "transcription" in self._engine.info.tasks:
            return "recording"
        return "video" if path in (VIDEOS, VIDEOS_SYNC) else "request"

    def _take_connection(self, context: RequestContext) -> None:
        """Count the request. At the limit, it evicts the one that has waited longest for its client."""
        if len(self._in_progress) >= (limit := request_limit(self._engine.limits)):
            error = OverloadedError(f"all {limit} connections for requests are in use; try again shortly")
            if stalled := [each for each in self._in_progress if each.stalled_s > STALLED_S]:
                # A WebSocket may have good reason to be quiet.
                slowest = max(stalled, key=lambda each: (each.scope["type"] == "http", each.stalled_s))
                self._in_progress.remove(slowest)
                slowest.interrupt(error)
            elif not (_is_probe(context) or is_preflight(context.scope)):
                raise error
        self._in_progress.add(context)

    async def _route(self, context: RequestContext, upload: Upload, kind: BodyKind) -> None:
        # Recordings and a video's references go from one file to another, and are never whole in memory.
        async with self._upload_budget.reserve_memory(upload.size if kind == "request" else 0):
            await self._app(context.scope, upload.replay, context.send)


def _is_probe(context: RequestContext) -> bool:
    has_body = "transfer-encoding" in context.headers or int(context.headers.get("content-length", 0))
    return context.scope["path"] in (*PROBES, "/metrics") and not has_body
