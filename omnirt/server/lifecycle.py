"""Whether the server is loading, serving or draining, and the work that a drain waits for."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from omnirt.errors import UnavailableError
from omnirt.server.http.context import RequestContext

logger = logging.getLogger(__name__)

_PROBLEMS = {"loading": "the server is loading its models", "draining": "the server is shutting down"}
_IDLE_CHECK_S = 0.1


class Lifecycle:
    def __init__(self) -> None:
        self.phase: Literal["loading", "serving", "draining"] = "loading"
        self._running: set[RequestContext] = set()
        self._emptied = asyncio.Event()

    @property
    def problem(self) -> str | None:
        """Why new work is refused."""
        return _PROBLEMS.get(self.phase)

    @contextmanager
    def running(self, exchange: RequestContext) -> Iterator[None]:
        if self.phase == "serving":  # What comes during a drain must not prolong it.
            self._running.add(exchange)
        try:
            yield
        finally:
            self._running.discard(exchange)
            if not self._running:
                self._emptied.set()

    async def drain(self, seconds: float, hurried: asyncio.Future[None]) -> None:
        """Refuse new work, and fail what is still running after `seconds`, or once `hurried` is done."""
        self.phase = "draining"
        logger.info("Shutting down; requests and sessions in progress (%d) get %g s", len(self._running), seconds)
        if not self._running:
            return
        self._emptied.clear()
        emptied = asyncio.create_task(self._emptied.wait())
        endings: list[asyncio.Future[Any]] = [emptied, hurried]
        closing = asyncio.create_task(self._close_idle())
        await asyncio.wait(endings, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        closing.cancel()
        for exchange in self._running:
            exchange.interrupt(UnavailableError(self.problem))
        await emptied

    async def _close_idle(self) -> None:
        """Only those found idle twice in a row, since one turn may be several events that follow each other at once."""
        before: set[RequestContext] = set()
        while True:
            idle = {exchange for exchange in self._running if exchange.is_idle()}
            for exchange in idle & before:
                exchange.interrupt(UnavailableError(self.problem))
            before = idle
            await asyncio.sleep(_IDLE_CHECK_S)
