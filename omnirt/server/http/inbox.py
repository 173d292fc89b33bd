"""Reads a WebSocket's messages ahead of its route."""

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
from omnirt.server.http.websocket import receive_message
from omnirt.shielding import run_shielded, to_thread_shielded

_BATCH_BYTES = 2**18
_MESSAGE_OVERHEAD = 64
# Reading takes event loop time from other clients, so it is rate limited.
_MESSAGES_PER_S, _BYTES_PER_S, _BURST_S = 5000, 32 * 2**20, 1.0
_RETRY_S = 0.25


@dataclass(slots=True)
class InboxSpace:
    """Bytes of temporary files that all inboxes together may still take."""

    free: int


class Inbox:
    """A queue of messages that overflows into temporary files.

    Pings and pongs share the connection with audio, so they are seen only if everything before them has been read.
    """

    def __init__(self, space: InboxSpace) -> None:
        self._space = space
        # The messages, in order.
        self._oldest: deque[str | bytes] = deque()
        self._batches: deque[tuple[Path, int]] = deque()
        self._newest: list[str | bytes] = []
        self._newest_bytes = self._spooled_bytes = self._unhandled = 0
        self._scratch: Scratch | None = None
        self._io_lock = asyncio.Lock()
        self._arrived, self._emptied = asyncio.Event(), asyncio.Event()

    @property
    def empty(self) -> bool:
        """Whether no message is waiting or being handled."""
        return not self._unhandled

    async def fill(self, socket: WebSocket) -> None:
        """Read messages until the client disconnects, which raises `WebSocketDisconnect`."""
        next_read_at = 0.0
        while True:
            size = len(message := await receive_message(socket))
            self._newest.append(message)
            del message  # It may be large, and the next may be long in coming.
            self._newest_bytes += size + _MESSAGE_OVERHEAD
            self._unhandled += 1
            self._arrived.set()
            now = time.monotonic()
            next_read_at = max(next_read_at, now - _BURST_S) + 1 / _MESSAGES_PER_S + size / _BYTES_PER_S
            await asyncio.sleep(max(0, next_read_at - now))  # A route that is waiting takes the message meanwhile.
            while self._newest_bytes > _BATCH_BYTES:
                if not await self._spool():
                    await asyncio.sleep(_RETRY_S)  # Nothing is lost: TCP backpressure slows the client.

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
        if self._scratch or self._io_lock.locked():
            await run_shielded(self._remove_files())

    async def _remove_files(self) -> None:
        async with self._io_lock:
            if self._scratch:
                await asyncio.to_thread(self._scratch.close)

    async def _spool(self) -> bool:
        """Write the newest messages to a file. Returns False if the limit or the disk leaves no room."""

        def write() -> Path:
            self._scratch = self._scratch or Scratch()
            path = self._scratch.path / uuid.uuid4().hex
            try:
                path.write_bytes(msgspec.msgpack.encode(self._newest))
            except OSError:
                path.unlink(missing_ok=True)
                raise
            return path

        async with self._io_lock:
            if not (size := self._newest_bytes):
                return True
            if self._spooled_bytes + 2 * size > self._space.free:  # Leave others as much as this one takes.
                return False
            self._add_spooled(size)
            with suppress(OSError):
                self._batches.append((await to_thread_shielded(write), size))
                self._newest, self._newest_bytes = [], 0
                return True
            self._add_spooled(-size)
            return False

    async def _refill(self) -> None:
        def read(path: Path) -> list[str | bytes]:
            messages: list[str | bytes] = msgspec.msgpack.decode(path.read_bytes())
            path.unlink()
            return messages

        async with self._io_lock:
            self._arrived.clear()
            if self._batches:
                path, size = self._batches.popleft()
                self._oldest += await to_thread_shielded(read, path)
                self._add_spooled(-size)
            else:
                self._oldest += self._newest
                self._newest, self._newest_bytes = [], 0
        if not self._oldest:
            await self._arrived.wait()

    def _add_spooled(self, size: int) -> None:
        self._spooled_bytes += size
        self._space.free -= size
