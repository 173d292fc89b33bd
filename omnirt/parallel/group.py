"""The ranks that share one tensor-parallel layer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed
from torch import Tensor

from omnirt.errors import ConfigError, first_line

_IDLE = timedelta(days=3650)  # A rank may wait this long for work. The server notices one that is stuck or gone.
_NOTE_BYTES = 256


class RankLost(BaseException):
    """A collective failed. No request is at fault and none can be served, so nothing that guards a step catches it."""


class Collectives(Protocol):
    """In place, and from rank 0."""

    def all_reduce(self, tensor: Tensor) -> None: ...

    def broadcast(self, tensor: Tensor) -> None: ...


@dataclass(slots=True)
class Group:
    """Without collectives it can only tell sizes and shards."""

    rank: int = 0
    size: int = 1
    device: Collectives | None = None
    host: Collectives | None = None  # for messages, which must not wait for the device's queue
    reductions: int = 0  # so far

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
        if self.size > 1:
            with _reached(self.device) as ranks:
                ranks.all_reduce(partial)
            self.reductions += 1
        return partial

    def broadcast(self, tensor: Tensor) -> Tensor:
        with _reached(self.device) as ranks:
            ranks.broadcast(tensor)
        return tensor

    def announce(self, message: bytes = b"") -> bytes:
        """Rank 0's message, on every rank."""
        with _reached(self.host) as ranks:
            ranks.broadcast(length := torch.tensor([len(message)]))
            ranks.broadcast(torch.frombuffer(data := bytearray(message.ljust(int(length))), dtype=torch.uint8))
        return bytes(data)

    def gather(self, note: str) -> list[str]:
        """Each rank's short note, on every rank."""
        notes = bytearray(self.size * _NOTE_BYTES)
        own = note.encode(errors="replace")[:_NOTE_BYTES]
        notes[self.rank * _NOTE_BYTES : self.rank * _NOTE_BYTES + len(own)] = own
        with _reached(self.host) as ranks:
            ranks.all_reduce(torch.frombuffer(notes, dtype=torch.uint8))
        starts = range(0, len(notes), _NOTE_BYTES)
        return [notes[at : at + _NOTE_BYTES].rstrip(b"\0").decode(errors="ignore") for at in starts]


@contextmanager
def _reached(ranks: Collectives | None) -> Iterator[Collectives]:
    assert ranks is not None
    try:
        yield ranks
    except RuntimeError as error:
        raise RankLost(first_line(error)) from error


@dataclass(frozen=True, slots=True)
class _Processes:
    group: Any
    first: int

    def all_reduce(self, tensor: Tensor) -> None:
        torch.distributed.all_reduce(tensor, group=self.group)

    def broadcast(self, tensor: Tensor) -> None:
        torch.distributed.broadcast(tensor, self.first, group=self.group)


def join(store: str, process: int, count: int, backend: str) -> Callable[[Sequence[int]], Group | None]:
    """Meet the other processes through a file. Each must then ask for the same groups, in the same order."""
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=process, world_size=count)

    def group(members: Sequence[int]) -> Group | None:
        device = torch.distributed.new_group(members, backend=backend)
        host = torch.distributed.new_group(members, _IDLE, backend="gloo")
        if process not in members:
            return None
        return Group(members.index(process), len(members), _Processes(device, members[0]), _Processes(host, members[0]))

    return group
