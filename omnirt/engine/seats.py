"""Admits a live stream once it can be played in time, by what a second of speech has been costing."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from omnirt.errors import OverloadedError
from omnirt.runtime.pace import Toil

_BUSIEST = 0.9  # the share of a process's time that listeners may take
_EVIDENCE_S, _MEMORY_S = 3.0, 20.0  # of each stream's speech: before a cost is believed, and over which it fades
_RETRY_S = 300.0  # after which a number of streams that was too many is tried again


@dataclass(eq=False, slots=True)
class Seat:
    speed: float
    made: Callable[[], bool] = lambda: False  # then it is free, however slowly its caller reads
    granted: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(slots=True)
class _Cost:
    busy_s: dict[int, float] = field(default_factory=lambda: defaultdict(float))  # by device
    speech_s: float = 0.0
    noted_at: float = 0.0


class Seats:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._taken: list[Seat] = []
        self._waiting: list[Seat] = []
        # By the number of streams under way: they share steps, so each costs less when there are more.
        self._costs: dict[int, _Cost] = defaultdict(_Cost)

    @asynccontextmanager
    async def take(self, speed: float | None, patience_s: float, continues: bool = False) -> AsyncIterator[Seat]:
        """Without a `speed` nobody listens, and no seat is needed. Speech that `continues` other speech never waits."""
        seat = Seat(speed or 0)
        try:
            if speed and continues:
                self._taken.append(seat)
            elif speed:
                await self._wait(seat, patience_s)
            yield seat
        finally:
            if speed:
                self._taken = [other for other in self._taken if other is not seat]
                self._waiting = [other for other in self._waiting if other is not seat]
                self._grant()

    def note(self, device: int, toil: Toil | None) -> None:
        """A process has worked for listeners, or has ended some request."""
        if toil and self._taken:
            cost = self._costs[len(self._taken)]
            kept = math.exp(-toil.speech_s / (_MEMORY_S * len(self._taken)))
            for each in cost.busy_s:
                cost.busy_s[each] *= kept
            cost.busy_s[device] += toil.busy_s
            cost.speech_s, cost.noted_at = cost.speech_s * kept + toil.speech_s, self._clock()
        self._grant()

    async def _wait(self, seat: Seat, patience_s: float) -> None:
        self._waiting.append(seat)
        self._grant()
        try:
            async with asyncio.timeout(patience_s):
                await seat.granted.wait()
        except TimeoutError:
            raise OverloadedError(
                f"the server is speaking to as many listeners as it can in real time ({len(self._taken)}), and had no "
                f"room for {patience_s:g} s; try again shortly"
            ) from None

    def _grant(self) -> None:
        self._taken = [seat for seat in self._taken if not seat.made()]
        while self._waiting and self._has_room(self._waiting[0].speed):
            self._taken.append(self._waiting.pop(0))
            self._taken[-1].granted.set()

    def _has_room(self, speed: float) -> bool:
        count, playing = len(self._taken), sum(seat.speed for seat in self._taken)
        costs = {  # the busiest process's seconds for one of speech
            streams: max(cost.busy_s.values()) / cost.speech_s
            for streams, cost in self._costs.items()
            if cost.speech_s >= _EVIDENCE_S * streams
        }
        recent = {streams for streams in costs if self._clock() - self._costs[streams].noted_at < _RETRY_S}
        # Where even one stream has gaps, a wait would spare nobody any, and would give up the gain of a batch.
        if not count or not costs or (1 in recent and costs[1] > 1):
            return True
        if count in costs and playing * costs[count] > _BUSIEST:
            return False
        if count in costs and count + 1 not in recent:  # Only a trial can show what one more adds to shared steps.
            return True
        nearest = max((streams for streams in costs if streams <= count), default=min(costs))
        loads = [max(1, streams / (count + 1)) * cost for streams, cost in costs.items() if streams > count]
        return (playing + speed) * min([costs[nearest], *loads]) <= _BUSIEST
