"""The ranks that share one piece of work."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Protocol

import msgspec
import torch
import torch.distributed
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from omnirt.device.collectives import Collectives, TorchCollectives
from omnirt.device.platform import Platform
from omnirt.errors import ConfigError, first_line

_IDLE = timedelta(days=3650)  # A rank may wait this long for another. The server notices one that is stuck or gone.
_NOTE_BYTES = 256


class RankLost(BaseException):
    """A collective failed. No request is at fault and none can be served, so nothing that guards a step catches it."""


@dataclass(slots=True)
class Group:
    """Without collectives it can only tell sizes and shards. A group of one needs none."""

    rank: int = 0
    size: int = 1
    device: Collectives | None = None
    host: Collectives | None = None  # for messages, which must not wait for the device's queue
    reductions: int = 0  # so far
    in_shift: bool = False  # It stays so if the body of `shifting` raises.

    def share(self, count: int, what: str) -> int:
        if count % self.size:
            raise ConfigError(f"{count} {what} cannot be split over {self.size} ranks")
        return count // self.size

    def shard(self, weight: Tensor, dim: int) -> Tensor:
        width = self.share(weight.shape[dim], "channels")
        return weight.narrow(dim, self.rank * width, width)

    def over(self, count: int) -> "Group":
        """For sharding `count` things. Where they are fewer than the ranks, neighbours hold the same one."""
        return self if self.size % count else Group(self.rank * count // self.size, count)

    def all_reduce(self, partial: Tensor) -> Tensor:
        """In place, if it is contiguous."""
        if self.size > 1:
            partial = partial.contiguous()
            if partial.numel():
                with _reaching(self.device) as ranks:
                    ranks.all_reduce(partial)
            self.reductions += 1
        return partial

    def broadcast(self, tensor: Tensor) -> Tensor:
        """In place, if it is contiguous."""
        if self.size > 1 and tensor.numel():
            tensor = tensor.contiguous()
            with _reaching(self.device) as ranks:
                ranks.broadcast(tensor)
        return tensor

    def all_gather(self, own: Tensor) -> Tensor:
        """[ranks, ...] from a tensor that has one shape on every rank."""
        if self.size == 1:
            return own[None]
        own, gathered = own.contiguous(), own.new_empty(self.size, *own.shape)
        if own.numel():
            with _reaching(self.device) as ranks:
                ranks.all_gather(gathered.view(-1), own.view(-1))
        return gathered

    def all_to_all(self, sent: Tensor, sent_rows: Sequence[int], received_rows: Sequence[int]) -> Tensor:
        """Give each rank its run of `sent`'s rows, and return the runs that they gave to this one."""
        if self.size == 1:
            return sent
        row = sent.shape[1:]
        sent_sizes, received_sizes = ([count * row.numel() for count in rows] for rows in (sent_rows, received_rows))
        if sum(sent_sizes) and sum(received_sizes):
            received = self._exchange(sent.contiguous().view(-1), sent_sizes, received_sizes)
        else:  # Some releases of HCCL refuse an empty tensor, so this rank also sends itself one number.
            at, own = sum(sent_sizes[: self.rank]), sum(received_sizes[: self.rank])
            sent_sizes[self.rank] = received_sizes[self.rank] = 1
            flat = torch.cat([sent.flatten()[:at], sent.new_zeros(1), sent.flatten()[at:]])
            received = self._exchange(flat, sent_sizes, received_sizes)
            received = torch.cat([received[:own], received[own + 1 :]])
        return received.view(sum(received_rows), *row)

    def _exchange(self, sent: Tensor, sent_sizes: list[int], received_sizes: list[int]) -> Tensor:
        received = sent.new_empty(sum(received_sizes))
        with _reaching(self.device) as ranks:
            ranks.all_to_all(received, sent, received_sizes, sent_sizes)
        return received

    @contextmanager
    def shifting(self, sent: Tensor, received: Tensor) -> Iterator[None]:
        """While the body runs, and only reads `sent`, that goes to the next rank and `received` is filled."""
        with _reaching(self.device) as ranks:
            wait = ranks.shift(received, sent)
        self.in_shift = True
        yield
        self.in_shift = False
        with _reaching(self.device):
            wait()

    def announce(self, message: bytes = b"") -> bytes:
        """Rank 0's message, on every rank. What is large should go through `announce_buffers`."""
        if self.size == 1:
            return message
        with _reaching(self.host) as ranks:
            ranks.broadcast(length := torch.tensor([len(message)]))
            data = bytearray(int(length)) if self.rank else bytearray(message)
            if data:
                ranks.broadcast(torch.frombuffer(data, dtype=torch.uint8))
        return bytes(data) if self.rank else message

    def announce_buffers(self, buffers: Sequence[memoryview] = ()) -> list[memoryview]:
        """Rank 0's buffers, on every rank. Each is sent from where it lies, to where it stays."""
        sizes = msgspec.msgpack.decode(self.announce(msgspec.msgpack.encode([each.nbytes for each in buffers])))
        if self.rank:
            buffers = [torch.empty(size, dtype=torch.uint8).numpy().data for size in sizes]
        for buffer in buffers:
            if self.size > 1 and buffer.nbytes:
                data = torch.frombuffer(bytearray(buffer) if buffer.readonly else buffer, dtype=torch.uint8)
                with _reaching(self.host) as ranks:
                    ranks.broadcast(data)
        return list(buffers)

    def gather(self, note: str) -> list[str]:
        """Each rank's short note, on every rank."""
        notes = bytearray(self.size * _NOTE_BYTES)
        own = note.encode(errors="replace")[:_NOTE_BYTES]
        notes[self.rank * _NOTE_BYTES : self.rank * _NOTE_BYTES + len(own)] = own
        self.host_sum(torch.frombuffer(notes, dtype=torch.uint8))
        starts = range(0, len(notes), _NOTE_BYTES)
        return [notes[at : at + _NOTE_BYTES].rstrip(b"\0").decode(errors="ignore") for at in starts]

    def host_sum(self, terms: Tensor) -> Tensor:
        """`all_reduce` of a tensor on the host."""
        if self.size > 1:
            with _reaching(self.host) as ranks:
                ranks.all_reduce(terms)
        return terms


@contextmanager
def _reaching(ranks: Collectives | None) -> Iterator[Collectives]:
    assert ranks is not None
    try:
        yield ranks
    except RuntimeError as error:
        raise RankLost(first_line(error)) from error


class GroupOf(Protocol):
    def __call__(self, members: Sequence[int], messages: bool = True, tensors: bool = True) -> Group | None:
        """A new group of these processes, which ascend; None in any other.

        Without `messages` it has no `host`, and without `tensors` no `device`.
        """


def join(store: str, process: int, count: int, platform: Platform) -> GroupOf:
    """Meet the other processes through a file. Each must then ask for the same groups, in the same order."""
    torch.distributed.init_process_group("gloo", f"file://{store}", _IDLE, rank=process, world_size=count)

    def connect(
        members: Sequence[int], backend: str, device_type: str, over: Callable[[DeviceMesh], Collectives]
    ) -> Collectives | None:
        # A mesh that made its own groups would give them the backend's deadline.
        group = torch.distributed.new_group(members, _IDLE, backend=backend)
        return over(DeviceMesh.from_group(group, device_type)) if process in members else None

    def group_of(members: Sequence[int], messages: bool = True, tensors: bool = True) -> Group | None:
        device = host = None
        if len(members) > 1 and tensors:
            device = connect(members, platform.collective_backend, platform.device.type, platform.collectives)
        if len(members) > 1 and messages:
            host = connect(members, "gloo", "cpu", TorchCollectives)
        return Group(members.index(process), len(members), device, host) if process in members else None

    return group_of
