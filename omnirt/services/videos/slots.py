"""Which video is made next."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager


class SlotQueue:
    """Slots go to the lowest id first, so a job that is resumed or retried keeps its position."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._queued: set[str] = set()
        self._running: dict[str, int] = {}  # with the slots that each holds
        self._change = asyncio.Event()

    @contextmanager
    def queued(self, id: str) -> Iterator[None]:
        """No later video starts while this one is queued and not running."""
        self._queued.add(id)
        try:
            yield
        finally:
            self._queued.remove(id)
            self._notify()

    @asynccontextmanager
    async def running(self, id: str, alone: bool = False) -> AsyncIterator[None]:
        """Use it inside `queued`."""
        slots = self._slots if alone else 1
        while id != min(self._queued - self._running.keys()) or sum(self._running.values()) + slots > self._slots:
            await self._change.wait()
        self._running[id] = slots
        self._notify()
        try:
            yield
        finally:
            del self._running[id]
            self._notify()

    def _notify(self) -> None:
        self._change.set()
        self._change = asyncio.Event()
