"""The sockets between the engine and one process of a worker."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from typing import Any

import zmq
import zmq.asyncio

from omnirt.worker import sockets
from omnirt.worker.protocol import Address, Command, Host, Notice, Ready

logger = logging.getLogger(__name__)

_PING_MS, _SILENCE_MS = 500, 3000


class Line:
    def __init__(self, host: Host, name: str, secret: str | None, hear: Callable[[Notice], None]) -> None:
        self.address: Address | None = None  # once the process is ready
        self.silent_ticks = 0
        self._context, self._secret = zmq.asyncio.Context(), secret
        self._notices, self.endpoint = sockets.listen(self._context, host, name, secret)
        self._commands: zmq.Socket[Any] | None = None
        self._tasks: list[asyncio.Future[Any]] = [asyncio.create_task(self._read(hear))]

    @property
    def cut(self) -> bool:
        """Whether a message may have been lost."""
        return any(task.done() for task in self._tasks)

    def send(self, command: Command) -> None:
        if self._commands is not None and not self._commands.closed:
            self._commands.send_multipart(sockets.pack(command), copy=False)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._context.destroy(0)

    async def _read(self, hear: Callable[[Notice], None]) -> None:
        unpack = sockets.Unpacker[tuple[int, Notice]](tuple[int, Notice])
        assert isinstance(self._notices, zmq.asyncio.Socket)
        try:
            for expected in itertools.count():
                (number, notice), self.silent_ticks = unpack(await self._notices.recv_multipart(copy=False)), 0
                if number != expected:  # The connection was reset and made again.
                    return
                if isinstance(notice, Ready):
                    self._connect(notice.address)
                hear(notice)
        except Exception:
            logger.exception("a worker's message could not be handled")

    def _connect(self, address: Address) -> None:
        self._commands = socket = sockets.sender(self._context, address.endpoint, self._secret)
        if address.host.ip:
            # ZeroMQ's own thread answers pings, so silence means a lost host and never a busy interpreter.
            socket.heartbeat_ivl = _PING_MS
            socket.heartbeat_timeout = socket.connect_timeout = socket.tcp_maxrt = _SILENCE_MS
        lost: Any = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
        self._tasks.append(asyncio.ensure_future(lost.recv_multipart()))
        socket.connect(address.endpoint)
        self.address = address
