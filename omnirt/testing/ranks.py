"""Ranks as threads on one device, so that a split model can be tested on any platform. Only one runs at a time."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from omnirt.parallel.group import Group, RankLost


class _Meeting:
    def __init__(self, size: int) -> None:
        self.turn = threading.Condition()  # held by the rank that runs
        self.over = False
        self._size = size
        self._given: dict[int, Tensor] = {}

    def attend(self, rank: int, tensor: Tensor, combine: Callable[[Sequence[Tensor]], Tensor]) -> None:
        with self.turn, torch.inference_mode():
            given = self._given
            given[rank] = tensor
            if len(given) == self._size:
                result, self._given = combine([given[each] for each in sorted(given)]).clone(), {}
                for each in given.values():
                    each.copy_(result)
                self.turn.notify_all()
            self.turn.wait_for(lambda: self.over or self._given is not given)
            if self._given is given:
                raise RuntimeError("another rank has gone")

    def leave(self) -> None:
        with self.turn:
            self.over = True
            self.turn.notify_all()


class _Rank:
    def __init__(self, meeting: _Meeting, rank: int) -> None:
        self._meeting, self._rank = meeting, rank

    def all_reduce(self, tensor: Tensor) -> None:
        self._meeting.attend(self._rank, tensor, lambda parts: sum(parts[1:], parts[0]))

    def broadcast(self, tensor: Tensor) -> None:
        self._meeting.attend(self._rank, tensor, lambda parts: parts[0])


@contextlib.contextmanager
def ranks(size: int, follow: Callable[[Group], None]) -> Iterator[Group]:
    """Rank 0's group, while each of the others runs `follow`."""
    meeting = _Meeting(size)
    first, *others = (Group(rank, size, own := _Rank(meeting, rank), own) for rank in range(size))

    def run(group: Group) -> None:
        with meeting.turn, contextlib.suppress(RankLost):
            try:
                follow(group)
            finally:
                meeting.leave()

    threads = [threading.Thread(target=run, args=[group], daemon=True) for group in others]
    try:
        with meeting.turn:
            for thread in threads:
                thread.start()
            yield first
    finally:
        meeting.leave()
        for thread in threads:
            thread.join()
