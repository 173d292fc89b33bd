"""The two ends of an edge between processes. Output arrives whole and in order, or its request fails."""

import time
from collections import deque
from typing import Any

import zmq
from msgspec.structs import astuple
from torch import Tensor

from omnirt.core.deadline import SchedulingState
from omnirt.errors import EngineError
from omnirt.protocol.stage import StageOutput
from omnirt.protocol.worker import Ack, Address, ChunkBatch, Host, Peer, StageChunk
from omnirt.worker import sockets

WINDOW_BYTES = 8 * 2**20  # of one request's output, sent and not yet taken
_ITEM_BYTES = 256


def size_of(output: StageOutput) -> int:
    tensors = (value for item in output.items for value in astuple(item) if isinstance(value, Tensor))
    return _ITEM_BYTES * (1 + len(output.items)) + sum(tensor.nbytes for tensor in tensors)


class Sender:
    def __init__(self, sink: Peer, serial: int, scheduling: SchedulingState) -> None:
        self.sink, self._serial, self._pace = sink, serial, scheduling
        self._sent = self._received = self._untaken_bytes = self._backlog = 0
        self._untaken: deque[int] = deque()  # their sizes
        self._moved_at = 0.0
        self._epoch = self._epoch_began = 0  # the latter counts outputs

    @property
    def delivered(self) -> bool:
        return self._received == self._sent

    def send(self, output: StageOutput, size: int) -> StageChunk:
        if self.delivered:
            self._moved_at = time.monotonic()
        self._untaken.append(size)
        self._untaken_bytes += size
        self._pace.paused = self._untaken_bytes > WINDOW_BYTES
        self._sent += 1
        if output.epoch > self._epoch:
            self._epoch, self._epoch_began = output.epoch, self._sent
        return StageChunk(self.sink.sub_request_id, self._serial, self._sent - 1, output)

    def note(self, receipt: Ack) -> None:
        now = time.monotonic()
        if receipt.received > self._received or receipt.backlog < self._backlog:
            self._moved_at = now
        self._received, self._backlog = receipt.received, receipt.backlog
        while self._sent - len(self._untaken) < receipt.taken:
            self._untaken_bytes -= self._untaken.popleft()
        self._pace.paused = self._untaken_bytes > WINDOW_BYTES
        if receipt.buffered_s is not None and receipt.received >= self._epoch_began:
            self._pace.told(receipt.buffered_s, receipt.queued_s, now)
            if receipt.backlog and self._pace.near_underrun(now):  # More input would not help the listener.
                self._pace.take_turns(now)

    def check(self, timeout_s: float) -> None:
        if (self._pace.paused or not self.delivered) and time.monotonic() - self._moved_at > timeout_s:
            cause = "took no input" if self.delivered else "could not be reached by the stage before it"
            raise EngineError(f"it {cause} for {timeout_s:g} s")


class Receiver:
    def __init__(self, source: Peer, scheduling: SchedulingState) -> None:
        self.source, self._pace = source, scheduling
        self._received = self._taken = self._epoch = 0
        self._told: tuple[int, int, float | None] = (0, 0, None)

    def receive(self, carry: StageChunk) -> None:
        if carry.index != self._received:
            raise EngineError("some of its input was lost on the way")
        self._received += 1
        if carry.output.epoch > self._epoch:
            self._epoch = carry.output.epoch
            self._pace.interrupted(time.monotonic())

    def receipt(self, backlog: int) -> Ack | None:
        """If there is news."""
        self._taken, underrun_at = self._taken if backlog else self._received, self._pace.underrun_at
        if (news := (self._received, backlog, underrun_at)) == self._told:
            return None
        buffered_s = None if underrun_at is None or news[1:] == self._told[1:] else underrun_at - time.monotonic()
        self._told = news
        return Ack(self.source.sub_request_id, self._received, self._taken, backlog, buffered_s, self._pace.queued_s)


_IDLE_S = 60.0  # A restarted worker has a new address, and its old one would be tried for ever.


class PeerSender:
    def __init__(self, context: zmq.Context[Any], host: Host, secret: str | None) -> None:
        self._context, self._host, self._secret = context, host, secret
        self._sockets: dict[Address, tuple[zmq.Socket[Any], float]] = {}

    def __call__(self, address: Address, messages: list[StageChunk | Ack]) -> None:
        now = time.monotonic()
        if address in self._sockets:
            socket = self._sockets[address][0]
        else:
            for idle in [other for other, (_, used) in self._sockets.items() if now - used > _IDLE_S]:
                self._sockets.pop(idle)[0].close()
            socket = sockets.connect(self._context, address.endpoint, self._secret)
        self._sockets[address] = socket, now
        folder = address.host.shared_folder if address.host.name == self._host.name else None
        sockets.send(socket, ChunkBatch(messages), folder)
