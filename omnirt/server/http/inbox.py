"""A WebSocket's messages, read ahead of their route.

Pings and pongs come down the same connection as audio, so they are seen only if all before them has been read. What the
route is not ready for waits in temporary files.
"""

import asyncio
import time
import uuid
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from starlette.websockets import WebSocket

from omnirt.scratch import Scratch
from omnirt.server.http.websocket import receive_text
from omnirt.shielding import run_shielded, to_thread_shielded

_BATCH_BYTES = 2**18
_MESSAGE_OVERHEAD = 64
# Reading takes the event loop from other callers, so even reading ahead has a top speed.
_MESSAGES_PER_S, _BYTES_PER_S, _BURST_S = 5000, 32 * 2**20, 1.0
_RETRY_S = 0.25


@dataclass(slots=True)
class InboxSpace:
    """Bytes of temporary files that all inboxes together may still take."""

    free: int


class Inbox:
    def __init__(self, space: InboxSpace) -> None:
        self._space = space
        # The messages, in order.
        self._oldest: deque[str | bytes] = deque()
        self._batches: deque[tuple[Path, int]] = deque()
        self._newest: list[str | bytes] = []
        self._newest_bytes = self._spooled_bytes = self._unhandled = 0
        self._scratch: Scratch | None = None
        self._moving = asyncio.Lock()
        self._arrived, self._emptied = asyncio.Event(), asyncio.Event()

    @property
    def empty(self) -> bool:
        """No message is waiting, or being handled."""
        return not self._unhandled

    async def fill(self, socket: WebSocket) -> None:
        """It raises `WebSocketDisconnect` once the client has gone."""
        due = 0.0
        while True:
            size = len(message := await receive_text(socket))
            self._newest.append(message)
            del message  # It may be large, and the next may be long in coming.
            self._newest_bytes += size + _MESSAGE_OVERHEAD
            self._unhandled += 1
            self._arrived.set()
            now = time.monotonic()
            due = max(due, now - _BURST_S) + 1 / _MESSAGES_PER_S + size / _BYTES_PER_S
            await asyncio.sleep(max(0, due - now))  # A route that is waiting takes the message meanwhile.
            while self._newest_bytes > _BATCH_BYTES:
                if not await self._spool():
                    await asyncio.sleep(_RETRY_S)  # Nothing is lost: the client is slowed by its own connection.

    async def handle_next(self, handle: Callable[[str | bytes], Awaitable[None]]) -> None:
        while not self._oldest:
            await self._refill()
        await handle(self._oldest.popleft())
        self._unhandled -= 1
        if self.empty:
            self._emptied.set()

    async def join(self) -> None:
        while not self.empty:
            self._emptied.clear()
            await self._emptied.wait()

    async def aclose(self) -> None:
        """Call it once the tasks that use this inbox have been cancelled."""
        self._space.free += self._spooled_bytes
        self._spooled_bytes = 0
        if self._scratch or self._moving.locked():
            await run_shielded(self._remove_files())

    async def _remove_files(self) -> None:
        async with self._moving:
            if self._scratch:
                await asyncio.to_thread(self._scratch.close)

    async def _spool(self) -> bool:
        """False if there is no room, within the limit or on the disk."""

        def write() -> Path:
            self._scratch = self._scratch or Scratch()
            path = self._scratch.path / uuid.uuid4().hex
            try:
                path.write_bytes(msgspec.msgpack.encode(self._newest))
            except OSError:
                path.unlink(missing_ok=True)
                raise
            return path

        async with self._moving:
            if not (size := self._newest_bytes):
                return True
            if self._spooled_bytes + 2 * size > self._space.free:  # It leaves others as much as it takes.
                return False
            self._count(size)
            with suppress(OSError):
                self._batches.append((await to_thread_shielded(write), size))
                self._newest, self._newest_bytes = [], 0
                return True
            self._count(-size)
            return False

    async def _refill(self) -> None:
        def read(path: Path) -> list[str | bytes]:
            messages: list[str | bytes] = msgspec.msgpack.decode(path.read_bytes())
            path.unlink()
            return messages

        async with self._moving:
            self._arrived.clear()
            if self._batches:
                path, size = self._batches.popleft()
                self._oldest += await to_thread_shielded(read, path)
                self._count(-size)
            else:
                self._oldest += self._newest
                self._newest, self._newest_bytes = [], 0
        if not self._oldest:
            await self._arrived.wait()

    def _count(self, size: int) -> None:
        self._spooled_bytes += size
        self._space.free -= size
