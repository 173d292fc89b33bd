"""Ranks as threads on one device, so that a split model can be tested on any platform. Only one runs at a time."""

import contextlib
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from omnirt.parallel.group import Group, GroupOf, RankLost
from omnirt.parallel.mesh import Mesh, ParallelConfig, make_mesh

T = TypeVar("T")
_Key = tuple[object, ...]


class _Room:
    """Where the ranks leave tensors for each other."""

    def __init__(self, size: int) -> None:
        self.turn = threading.Condition()  # held by the rank that runs
        self.left: defaultdict[_Key, dict[int, Tensor]] = defaultdict(dict)
        self._present = size
        self._waiting: list[Callable[[], bool]] = []

    def wait_for(self, ready: Callable[[], bool]) -> None:
        with self.turn:
            self._waiting.append(ready)
            self.turn.notify_all()
            self.turn.wait_for(lambda: ready() or self._stuck())
            self._waiting.remove(ready)
        if not ready():
            raise RuntimeError("another rank has gone, or is in another collective")

    def _stuck(self) -> bool:
        return len(self._waiting) == self._present and not any(ready() for ready in self._waiting)

    def leave(self) -> None:
        with self.turn:
            self._present -= 1
            self.turn.notify_all()

    def groups(self, thread: int) -> GroupOf:
        made: Counter[_Key] = Counter()

        def group_of(members: Sequence[int], messages: bool = True, tensors: bool = True) -> Group | None:
            if thread not in members:
                return None
            made[key := tuple(members)] += 1
            rank, size = members.index(thread), len(members)
            device, host = (_Rank(self, (key, made[key], line), rank, size) for line in ("device", "host"))
            return Group(rank, size, device if tensors else None, host if messages else None)

        return group_of


class _Rank:
    """Every collective is an exchange of parts."""

    def __init__(self, room: _Room, line: _Key, rank: int, size: int) -> None:
        self._room, self._line, self._rank, self._size, self._begun = room, line, rank, size, 0

    def _post(self, kind: str, parts: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        self._begun += 1
        room, key = self._room, (self._line, self._begun, kind)
        for rank, part in enumerate(parts):
            room.left[*key, rank][self._rank] = part.clone()

        def take() -> list[Tensor]:
            room.wait_for(lambda: len(room.left[*key, self._rank]) == self._size)
            given = room.left.pop((*key, self._rank))
            return [given[rank] for rank in range(self._size)]

        return take

    @torch.inference_mode()
    def all_reduce(self, tensor: Tensor) -> None:
        first, *others = self._post("all_reduce", [tensor] * self._size)()
        tensor.copy_(sum(others, first))

    @torch.inference_mode()
    def broadcast(self, tensor: Tensor) -> None:
        tensor.copy_(self._post("broadcast", [tensor] * self._size)()[0])

    @torch.inference_mode()
    def all_gather(self, gathered: Tensor, own: Tensor) -> None:
        gathered.copy_(torch.cat(self._post("all_gather", [own] * self._size)()))

    @torch.inference_mode()
    def all_to_all(self, received: Tensor, sent: Tensor, received_sizes: list[int], sent_sizes: list[int]) -> None:
        parts = self._post("all_to_all", sent.split(sent_sizes))()
        assert [len(part) for part in parts] == received_sizes
        received.copy_(torch.cat(parts))

    def shift(self, received: Tensor, sent: Tensor) -> Callable[[], None]:
        take = self._post("shift", [sent] * self._size)
        received.fill_(torch.nan)  # as a transfer that is under way may leave it

        def wait() -> None:
            received.copy_(take()[self._rank - 1])

        return wait


@contextlib.contextmanager
def _others(room: _Room, size: int, run: Callable[[int], None]) -> Iterator[None]:
    """The body is rank 0."""

    def attend(rank: int) -> None:
        with room.turn:
            try:
                run(rank)
            finally:
                room.leave()

    threads = [threading.Thread(target=attend, args=[rank], daemon=True) for rank in range(1, size)]
    try:
        with room.turn:
            for thread in threads:
                thread.start()
            yield
    finally:
        room.leave()
        for thread in threads:
            thread.join()


@contextlib.contextmanager
def ranks(size: int, follow: Callable[[Group], None]) -> Iterator[Group]:
    """Rank 0's group, while each of the others runs `follow`."""
    room = _Room(size)
    groups = [group for rank in range(size) if (group := room.groups(rank)(range(size)))]

    def run(rank: int) -> None:
        with contextlib.suppress(RankLost):
            follow(groups[rank])

    with _others(room, size, run):
        yield groups[0]


def on_mesh(parallel_config: ParallelConfig, work: Callable[[Mesh], T]) -> list[T]:
    """What `work` returns on each rank, in inference mode. Ranks that wait for each other in vain raise `RankLost`."""
    room, members = _Room(parallel_config.ranks), range(parallel_config.ranks)
    results: dict[int, T] = {}
    errors: list[BaseException] = []

    def run(rank: int) -> None:
        try:
            mesh = make_mesh(parallel_config, members, room.groups(rank))
            assert mesh is not None
            with torch.inference_mode():
                results[rank] = work(mesh)
        except BaseException as error:
            errors.append(error)

    with _others(room, parallel_config.ranks, run):
        run(0)
    if errors:
        raise errors[0]
    return [results[rank] for rank in members]
