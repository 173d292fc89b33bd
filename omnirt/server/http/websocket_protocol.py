"""Extends uvicorn's WebSocket protocol with a keepalive that tolerates slow clients, and limits on buffered data."""

import asyncio
import socket
from contextlib import suppress
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import CloseCode, Frame

from omnirt.server.http.connections import ByteQuota, Connections
from omnirt.server.http.context import STALLED_S

_SMALL_MESSAGE_BYTES = 2**16  # An unfinished message counts against the quota only above this size.
_FRAGMENT_OVERHEAD = 64
_MAX_UNSENT = 2**16  # bytes in the kernel, where pings and pongs wait behind it
_MAX_UNREAD_PONGS = 1000
# A client's own buffers hold up to this much, which a player reads no faster than it plays.
_CLIENT_BUFFER_BYTES, _PLAYED_BYTES_PER_S = 8 * 2**20, 48_000


class WebSocketProtocol(WebSocketsSansIOProtocol):
    def __init__(self, registry: Connections, quota: ByteQuota, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._registry, self._quota = registry, quota
        self._fragment_bytes = self._unread_pongs = 0
        self._sent = self._sent_at_ping = self._confirmed = 0  # bytes; a pong confirms all before its ping
        self._active_at = self.loop.time()  # when the client last sent something, or read some of a backlog
        self._abort_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        with suppress(OSError, AttributeError):  # Not every system has it.
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT)

    def connection_lost(self, exc: Exception | None) -> None:
        self._registry.remove(self.transport)
        self._quota.release(self)
        if self._abort_timer:
            self._abort_timer.cancel()
        super().connection_lost(exc)

    def on_task_complete(self, task: asyncio.Task[None]) -> None:
        """Closing waits until the client has read everything, which it may never do."""
        super().on_task_complete(task)
        if not self.disconnected:
            self._registry.mark_idle(self.transport)
            self._abort_timer = self.loop.call_later(self._registry.limits.client_timeout_s, self.transport.abort)

    def data_received(self, data: bytes) -> None:
        self._active_at = self.loop.time()
        super().data_received(data)
        if (size := len(self.conn.reader.buffer) + self._fragment_bytes) > _SMALL_MESSAGE_BYTES:
            self._quota.hold(self, size)
        else:
            self._quota.release(self)

    def handle_cont(self, event: Frame) -> None:
        self._fragment_bytes += len(event.data) + _FRAGMENT_OVERHEAD
        super().handle_cont(event)

    def handle_text(self, event: Frame) -> None:
        self._fragment_bytes = len(event.data)
        super().handle_text(event)

    def handle_bytes(self, event: Frame) -> None:
        self._fragment_bytes = len(event.data)
        super().handle_bytes(event)

    def send_receive_event_to_app(self) -> None:
        self._fragment_bytes = 0
        self._quota.release(self)
        super().send_receive_event_to_app()

    @property
    def stalled(self) -> bool:
        return self.loop.time() - self._active_at > STALLED_S

    def evict(self) -> None:
        self.conn.fail(CloseCode.TRY_AGAIN_LATER, "the server holds too many unfinished messages; send smaller ones")
        self.transport.write(b"".join(self.conn.data_to_send()))
        self.transport.abort()
        # Free the buffers at once, since this object is in a cycle that only the garbage collector frees.
        self.frames = []
        self.conn.reader.discard()

    def handle_ping(self) -> None:
        self._unread_pongs = 0 if self.writable.is_set() else self._unread_pongs + 1
        if self._unread_pongs > _MAX_UNREAD_PONGS:
            self.transport.abort()
        else:
            super().handle_ping()

    def resume_writing(self) -> None:
        self._active_at, self._unread_pongs = self.loop.time(), 0
        super().resume_writing()

    async def send(self, message: Any) -> None:
        await super().send(message)
        self._sent += len(message.get("bytes") or message.get("text") or "")

    def send_keepalive_ping(self) -> None:
        self._confirmed, self._sent_at_ping = self._sent_at_ping, self._sent  # The previous ping has had its pong.
        super().send_keepalive_ping()

    def keepalive_timeout(self) -> None:
        """Drop only an inactive client, since a ping or its pong can be stuck behind buffered audio."""
        assert self.ping_timeout is not None
        playing_s = min(self._sent - self._confirmed, _CLIENT_BUFFER_BYTES) / _PLAYED_BYTES_PER_S
        quiet_s = 0 if self.read_paused else self.loop.time() - self._active_at
        if (left_s := self.ping_timeout + playing_s - quiet_s) > 0:
            self.pong_timer = self.loop.call_later(left_s, self.keepalive_timeout)
        else:
            super().keepalive_timeout()
            self.transport.abort()
