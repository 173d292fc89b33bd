"""Admits an audio stream once it can be played in time, by what a second of speech has been costing."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field

from omnirt.errors import OverloadedError
from omnirt.protocol.worker import StreamCost

_BUSIEST = 0.9  # the share of a process's time that listeners may take
_EVIDENCE_S, _MEMORY_S = 3.0, 20.0  # of each stream's speech: before a cost is believed, and over which it fades
_RETRY_S = 300.0  # after which a number of streams that was too many is tried again
_COLD_S = 2.0  # While no cost is known, streams begin this far apart.


@dataclass(eq=False, slots=True)
class StreamPermit:
    speed: float
    made: Callable[[], bool] = lambda: False  # then it is free, however slowly its caller reads
    granted: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(slots=True)
class _Cost:
    busy_s: dict[int, float] = field(default_factory=lambda: defaultdict(float))  # by device
    speech_s: float = 0.0
    noted_at: float = 0.0


class StreamAdmission:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._taken: list[StreamPermit] = []
        self._waiting: list[StreamPermit] = []
        self._granted_at = -math.inf
        # By the number of streams under way: they share steps, so each costs less when there are more.
        self._costs: dict[int, _Cost] = defaultdict(_Cost)

    @asynccontextmanager
    async def admit(self, speed: float, patience_s: float | None) -> AsyncIterator[StreamPermit]:
        """Without `patience_s` it never waits, and only counts against the streams that follow."""
        with self.hold(speed, waits=patience_s is not None) as permit:
            if patience_s is not None:
                await self._wait(permit, patience_s)
            yield permit

    @contextmanager
    def hold(self, speed: float, waits: bool = False) -> Iterator[StreamPermit]:
        (self._waiting if waits else self._taken).append(permit := StreamPermit(speed))
        self._granted_at = self._granted_at if waits else self._clock()
        try:
            yield permit
        finally:
            self._taken = [other for other in self._taken if other is not permit]
            self._waiting = [other for other in self._waiting if other is not permit]
            self._grant()

    def note(self, device: int, stream_cost: StreamCost | None) -> None:
        """A process has worked for listeners, or has ended some request."""
        if stream_cost and self._taken:
            cost = self._costs[len(self._taken)]
            kept = math.exp(-stream_cost.speech_s / (_MEMORY_S * len(self._taken)))
            for each in cost.busy_s:
                cost.busy_s[each] *= kept
            cost.busy_s[device] += stream_cost.busy_s
            cost.speech_s, cost.noted_at = cost.speech_s * kept + stream_cost.speech_s, self._clock()
        self._grant()

    async def _wait(self, permit: StreamPermit, patience_s: float) -> None:
        try:
            async with asyncio.timeout(patience_s):
                self._grant()
                while not permit.granted.is_set():
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_COLD_S):
                            await permit.granted.wait()
                    self._grant()
        except TimeoutError:
            raise OverloadedError(
                f"the server is speaking to as many listeners as it can in real time ({len(self._taken)}), and had no "
                f"room for {patience_s:g} s; try again shortly"
            ) from None

    def _grant(self) -> None:
        self._taken = [permit for permit in self._taken if not permit.made()]
        while self._waiting and self._has_room(self._waiting[0].speed):
            self._taken.append(self._waiting.pop(0))
            self._taken[-1].granted.set()
            self._granted_at = self._clock()

    def _has_room(self, speed: float) -> bool:
        count, playing = len(self._taken), sum(permit.speed for permit in self._taken)
        costs = {  # the busiest process's seconds for one of speech
            streams: max(cost.busy_s.values()) / cost.speech_s
            for streams, cost in self._costs.items()
            if cost.speech_s >= _EVIDENCE_S * streams
        }
        recent = {streams for streams in costs if self._clock() - self._costs[streams].noted_at < _RETRY_S}
        # Where even one stream has gaps, a wait would spare nobody any, and would give up the gain of a batch.
        if not count or (1 in recent and costs[1] > 1):
            return True
        if not costs:
            return self._clock() - self._granted_at >= _COLD_S
        if count in costs and playing * costs[count] > _BUSIEST:
            return False
        if count in costs and count + 1 not in recent:  # Only a trial can show what one more adds to shared steps.
            return True
        nearest = max((streams for streams in costs if streams <= count), default=min(costs))
        loads = [max(1, streams / (count + 1)) * cost for streams, cost in costs.items() if streams > count]
        return (playing + speed) * min([costs[nearest], *loads]) <= _BUSIEST
