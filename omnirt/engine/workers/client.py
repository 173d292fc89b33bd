"""The engine's ZeroMQ connection to one process of a worker."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, cast

import zmq

from omnirt.protocol.worker import Address, Host, WorkerCommand, WorkerEvent, WorkerReady
from omnirt.worker import sockets

logger = logging.getLogger(__name__)

_PING_MS, _TIMEOUT_MS = 500, 3000
_SOCKET_STATE, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)


class WorkerClient:
    """Sends commands to one process, and calls `on_event` for each event from it, in order."""

    def __init__(self, host: Host, name: str, secret: str | None, on_event: Callable[[WorkerEvent], None]) -> None:
        self.address: Address | None = None  # set once the process is ready
        self.silent_ticks = 0  # The supervisor counts it up, and every event resets it.
        self._context, self._secret, self._on_event = zmq.Context(), secret, on_event
        self._events, self.endpoint = sockets.listen(self._context, host, name, secret)
        self._unpack = sockets.Unpacker[tuple[int, WorkerEvent]](tuple[int, WorkerEvent])
        self._commands: zmq.Socket[Any] | None = None
        self._monitor: zmq.Socket[Any] | None = None
        self._next_sequence, self._stopped = 0, False
        # `zmq.asyncio` spends several futures and turns of the loop on each message, and every step sends one.
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._events.fileno(), self._read)
        self._loop.call_soon(self._read)

    @property
    def disconnected(self) -> bool:
        """Whether the connection has broken, so that a message may have been lost."""
        return self._stopped or bool(self._monitor and self._monitor.poll(0))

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
        if not self._stopped:
            self._stopped = True
            self._loop.remove_reader(self._events.fileno())

    def _read(self) -> None:
        """Drain the socket. ZeroMQ's descriptor is edge-triggered: it fires again only after that."""
        try:
            while not self._stopped and cast(int, self._events.get(_SOCKET_STATE)) & _READABLE:
                sequence, event = self._unpack(sockets.receive(self._events))
                self.silent_ticks = 0
                if sequence != self._next_sequence:  # Events were lost in a reconnection.
                    return self._stop()
                self._next_sequence += 1
                if isinstance(event, WorkerReady):
                    self._connect(event.address)
                self._on_event(event)
        except Exception:
            logger.exception("a worker's message could not be handled")
            self._stop()

    def _connect(self, address: Address) -> None:
        self._commands = socket = sockets.make_sender(self._context, address.endpoint, self._secret)
        socket.sndtimeo = 0  # The event loop never waits for a connection that ZeroMQ has given up.
        if address.host.ip:
            # ZeroMQ's own thread answers pings, so silence means a lost host and never a busy interpreter.
            socket.heartbeat_ivl = _PING_MS
            socket.heartbeat_timeout = socket.connect_timeout = socket.tcp_maxrt = _TIMEOUT_MS
        self._monitor = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
        socket.connect(address.endpoint)
        self.address = address
