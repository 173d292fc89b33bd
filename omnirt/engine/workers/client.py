"""The sockets between the engine and one process of a worker."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, cast

import zmq

from omnirt.protocol.worker import Address, Host, WorkerCommand, WorkerEvent, WorkerReady
from omnirt.worker import sockets

logger = logging.getLogger(__name__)

_PING_MS, _SILENCE_MS = 500, 3000
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)


class WorkerClient:
    def __init__(self, host: Host, name: str, secret: str | None, hear: Callable[[WorkerEvent], None]) -> None:
        self.address: Address | None = None  # once the process is ready
        self.silent_ticks = 0
        self._context, self._secret, self._hear = zmq.Context(), secret, hear
        self._notices, self.endpoint = sockets.listen(self._context, host, name, secret)
        self._unpack = sockets.Unpacker[tuple[int, WorkerEvent]](tuple[int, WorkerEvent])
        self._commands: zmq.Socket[Any] | None = None
        self._losses: zmq.Socket[Any] | None = None
        self._heard, self._cut = 0, False
        # `zmq.asyncio` spends several futures and turns of the loop on each message, and every step sends one.
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._notices.fileno(), self._read)
        self._loop.call_soon(self._read)

    @property
    def cut(self) -> bool:
        """Whether a message may have been lost."""
        return self._cut or bool(self._losses and self._losses.poll(0))

    def send(self, command: WorkerCommand) -> None:
        if self._commands is not None and not self._commands.closed:
            try:
                sockets.send(self._commands, command)
            except zmq.Again:
                self._stop()

    def close(self) -> None:
        self._stop()
        self._context.destroy(0)

    def _stop(self) -> None:
        if not self._cut:
            self._cut = True
            self._loop.remove_reader(self._notices.fileno())

    def _read(self) -> None:
        """ZeroMQ signals its descriptor again only once it has been found to have nothing more."""
        try:
            while not self._cut and cast(int, self._notices.get(_EVENTS)) & _READABLE:
                (number, notice), self.silent_ticks = self._unpack(sockets.receive(self._notices)), 0
                if number != self._heard:  # The connection was reset and made again.
                    return self._stop()
                self._heard += 1
                if isinstance(notice, WorkerReady):
                    self._connect(notice.address)
                self._hear(notice)
        except Exception:
            logger.exception("a worker's message could not be handled")
            self._stop()

    def _connect(self, address: Address) -> None:
        self._commands = socket = sockets.sender(self._context, address.endpoint, self._secret)
        socket.sndtimeo = 0  # The event loop never waits for a connection that ZeroMQ has given up.
        if address.host.ip:
            # ZeroMQ's own thread answers pings, so silence means a lost host and never a busy interpreter.
            socket.heartbeat_ivl = _PING_MS
            socket.heartbeat_timeout = socket.connect_timeout = socket.tcp_maxrt = _SILENCE_MS
        self._losses = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
        socket.connect(address.endpoint)
        self.address = address
