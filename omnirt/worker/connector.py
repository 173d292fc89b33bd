"""Flow control on an edge between two processes. Output arrives complete and in order, or its request fails."""

import time
from collections import deque
from typing import Any

import zmq
from msgspec.structs import astuple
from torch import Tensor

from omnirt.core.deadline import SchedulingState
from omnirt.errors import EngineError
from omnirt.protocol.outputs import StageOutput
from omnirt.protocol.worker import Ack, Address, ChunkBatch, Host, Peer, StageChunk
from omnirt.worker import sockets

WINDOW_BYTES = 8 * 2**20  # of one request's output that is sent and not yet consumed; beyond it, the request pauses
_ITEM_BYTES = 256
_SOCKET_IDLE_S = 60.0  # A restarted worker has a new address, and ZeroMQ would retry the old one forever.


def estimate_size(output: StageOutput) -> int:
    tensors = (value for item in output.items for value in astuple(item) if isinstance(value, Tensor))
    return _ITEM_BYTES * (1 + len(output.items)) + sum(tensor.nbytes for tensor in tensors)


class Sender:
    """The sending end for one sub-request. It numbers the chunks, and pauses the request while the window is full."""

    def __init__(self, sink: Peer, serial: int, scheduling: SchedulingState) -> None:
        self.sink = sink
        self._serial = serial
        self._scheduling = scheduling
        self._num_sent = self._num_received = self._backlog = 0
        self._unconsumed_sizes: deque[int] = deque()
        self._unconsumed_bytes = 0
        self._last_progress_at = 0.0
        self._epoch = 0
        self._epoch_start = 0  # `_num_sent` after the epoch's first chunk; earlier acks describe dropped audio

    @property
    def delivered(self) -> bool:
        return self._num_received == self._num_sent

    def make_chunk(self, output: StageOutput, size: int) -> StageChunk:
        if self.delivered:
            self._last_progress_at = time.monotonic()
        self._unconsumed_sizes.append(size)
        self._unconsumed_bytes += size
        self._scheduling.paused = self._unconsumed_bytes > WINDOW_BYTES
        self._num_sent += 1
        if output.epoch > self._epoch:
            self._epoch, self._epoch_start = output.epoch, self._num_sent
        return StageChunk(self.sink.sub_request_id, self._serial, self._num_sent - 1, output)

    def handle_ack(self, ack: Ack) -> None:
        now = time.monotonic()
        if ack.received > self._num_received or ack.backlog < self._backlog:
            self._last_progress_at = now
        self._num_received, self._backlog = ack.received, ack.backlog
        while self._num_sent - len(self._unconsumed_sizes) < ack.consumed:
            self._unconsumed_bytes -= self._unconsumed_sizes.popleft()
        self._scheduling.paused = self._unconsumed_bytes > WINDOW_BYTES
        if ack.buffered_s is not None and ack.received >= self._epoch_start:
            self._scheduling.sync_playback(ack.buffered_s, ack.queued_s, now)
            if ack.backlog and self._scheduling.near_underrun(now):  # More input would not prevent the underrun.
                self._scheduling.reset_deadline(now)

    def check_timeout(self, timeout_s: float) -> None:
        if (self._scheduling.paused or not self.delivered) and time.monotonic() - self._last_progress_at > timeout_s:
            cause = "took no input" if self.delivered else "could not be reached by the stage before it"
            raise EngineError(f"it {cause} for {timeout_s:g} s")


class Receiver:
    """The receiving end for one sub-request. It checks the order of the chunks, and acknowledges them."""

    def __init__(self, source: Peer, scheduling: SchedulingState) -> None:
        self.source = source
        self._scheduling = scheduling
        self._num_received = self._num_consumed = self._epoch = 0
        self._acked_received = 0
        self._acked_playback: tuple[int, float | None] = (0, None)  # backlog and underrun time

    def receive(self, chunk: StageChunk) -> None:
        if chunk.index != self._num_received:
            raise EngineError("some of its input was lost on the way")
        self._num_received += 1
        if chunk.output.epoch > self._epoch:
            self._epoch = chunk.output.epoch
            self._scheduling.interrupt(time.monotonic())

    def make_ack(self, backlog: int) -> Ack | None:
        """Return an ack if anything has changed since the last one."""
        if not backlog:
            self._num_consumed = self._num_received
        underrun_at, queued_s = self._scheduling.underrun_at, self._scheduling.queued_s
        playback_changed = (backlog, underrun_at) != self._acked_playback
        if not playback_changed and self._num_received == self._acked_received:
            return None
        self._acked_received, self._acked_playback = self._num_received, (backlog, underrun_at)
        buffered_s = underrun_at - time.monotonic() if underrun_at is not None and playback_changed else None
        return Ack(self.source.sub_request_id, self._num_received, self._num_consumed, backlog, buffered_s, queued_s)


class PeerSender:
    """Sends batches of messages to other worker processes, with one socket per peer."""

    def __init__(self, context: zmq.Context[Any], host: Host, secret: str | None) -> None:
        self._context, self._host, self._secret = context, host, secret
        self._sockets: dict[Address, tuple[zmq.Socket[Any], float]] = {}  # with the time of last use

    def __call__(self, address: Address, messages: list[StageChunk | Ack]) -> None:
        now = time.monotonic()
        if address in self._sockets:
            socket = self._sockets[address][0]
        else:
            for idle in [other for other, (_, used_at) in self._sockets.items() if now - used_at > _SOCKET_IDLE_S]:
                self._sockets.pop(idle)[0].close()
            socket = sockets.connect(self._context, address.endpoint, self._secret)
        self._sockets[address] = socket, now
        folder = address.host.shared_folder if address.host.name == self._host.name else None
        sockets.send(socket, ChunkBatch(messages), folder)
