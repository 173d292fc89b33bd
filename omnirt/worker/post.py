"""Sends to other workers' processes: one message to each for all that a step gave."""

import time
from typing import Any

import zmq

from omnirt.worker import sockets
from omnirt.worker.protocol import Address, Carry, Host, Parcel, Receipt

_IDLE_S = 60.0  # A restarted worker has a new address, and its old one would be tried for ever.


class Post:
    def __init__(self, context: zmq.Context[Any], host: Host, secret: str | None) -> None:
        self._context, self._host, self._secret = context, host, secret
        self._sockets: dict[Address, tuple[zmq.Socket[Any], float]] = {}

    def __call__(self, address: Address, messages: list[Carry | Receipt]) -> None:
        now = time.monotonic()
        if address in self._sockets:
            socket = self._sockets[address][0]
        else:
            for idle in [other for other, (_, used) in self._sockets.items() if now - used > _IDLE_S]:
                self._sockets.pop(idle)[0].close()
            socket = sockets.connect(self._context, address.endpoint, self._secret)
        self._sockets[address] = socket, now
        folder = address.host.shared_folder if address.host.name == self._host.name else None
        sockets.send(socket, Parcel(messages), folder)
