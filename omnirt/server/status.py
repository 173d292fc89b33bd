"""Whether the server is loading, serving or draining, and the routes that report on it: health, models, metrics."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response

from omnirt.engine.engine import Engine
from omnirt.errors import UnavailableError
from omnirt.server.http.context import RequestContext
from omnirt.server.http.responses import json_response

logger = logging.getLogger(__name__)

_PROBLEMS = {"loading": "the server is loading its models", "draining": "the server is shutting down"}
_IDLE_CHECK_S = 0.1


class Lifecycle:
    """The server's phase, and the requests that a drain waits for."""

    def __init__(self) -> None:
        self.phase: Literal["loading", "serving", "draining"] = "loading"
        self._running: set[RequestContext] = set()
        self._emptied = asyncio.Event()

    @property
    def problem(self) -> str | None:
        """The reason that new work is refused, if it is."""
        return _PROBLEMS.get(self.phase)

    @contextmanager
    def track(self, context: RequestContext) -> Iterator[None]:
        if self.phase == "serving":  # A request that arrives during a drain must not prolong it.
            self._running.add(context)
        try:
            yield
        finally:
            self._running.discard(context)
            if not self._running:
                self._emptied.set()

    async def drain(self, seconds: float, forced: asyncio.Future[None]) -> None:
        """Refuse new work, and fail what is still running after `seconds`, or once `forced` is done."""
        self.phase = "draining"
        logger.info("Shutting down; requests and sessions in progress (%d) get %g s", len(self._running), seconds)
        if not self._running:
            return
        self._emptied.clear()
        emptied = asyncio.create_task(self._emptied.wait())
        futures: list[asyncio.Future[Any]] = [emptied, forced]
        closer = asyncio.create_task(self._close_idle())
        await asyncio.wait(futures, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        closer.cancel()
        for context in self._running:
            context.interrupt(UnavailableError(self.problem))
        await emptied

    async def _close_idle(self) -> None:
        """Close WebSockets that are idle on two checks in a row. One check could fall between two events of a turn."""
        previously_idle: set[RequestContext] = set()
        while True:
            idle = {context for context in self._running if context.is_idle()}
            for context in idle & previously_idle:
                context.interrupt(UnavailableError(self.problem))
            previously_idle = idle
            await asyncio.sleep(_IDLE_CHECK_S)


class StatusHandlers:
    def __init__(self, engine: Engine, lifecycle: Lifecycle, session_usage: Callable[[], object]) -> None:
        self._engine, self._lifecycle, self._session_usage = engine, lifecycle, session_usage
        self._model = {"id": engine.info.name, "object": "model", "created": int(time.time()), "owned_by": "omnirt"}
        self._model["tasks"] = sorted(engine.info.tasks)

    async def list_models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._model]})

    async def retrieve_model(self, request: Request) -> Response:
        return json_response(self._model)

    async def metrics(self, request: Request) -> Response:
        return Response(self._engine.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def health(self, request: Request) -> Response:
        replicas = self._engine.health()
        status = "healthy" if all(replica["status"] == "up" for replica in replicas) else "degraded"
        return self._probe_response(status, "unhealthy", sessions=self._session_usage(), replicas=replicas)

    async def live(self, request: Request) -> Response:
        return json_response({"status": "alive"})

    async def ready(self, request: Request) -> Response:
        return self._probe_response("ready", "unready")

    def _probe_response(self, ok_status: str, failed_status: str, **details: object) -> Response:
        if problem := self._lifecycle.problem or self._engine.problem:
            return json_response({"status": failed_status, "reason": problem, **details}, {"Retry-After": "1"}, 503)
        return json_response({"status": ok_status, **details})
