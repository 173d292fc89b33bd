"""Who runs next in one process. Nothing here touches a tensor, a platform or a clock."""

import math
from collections import defaultdict
from collections.abc import Container, Mapping
from enum import IntEnum


class PriorityLevel(IntEnum):
    """The order of service. It follows from a request's class and from how much audio its client has left to play."""

    STARVED = 0  # kept waiting so long that it gets a step before anything else
    LIVE_AUDIO = 1  # a session's audio is about to run out
    LIVE = 2  # a turn before its first sound
    AUDIO = 3  # any other audio stream is about to run out
    OVERDUE = 4  # what interactive work has kept waiting
    INTERACTIVE = 5
    BUFFERED = 6  # audio with time to spare, and a turn that writes at length without sound
    STANDARD = 7
    BATCH = 8


Priority = tuple[PriorityLevel, float]
"""A rank, and a deadline within it. The least goes first."""

_LEAST_SHARE = 0.1  # of a busy process's time, for a class that others would keep waiting for ever
_OWED_PER_SECOND = _LEAST_SHARE / (1 - _LEAST_SHARE)
_OVERDUE_S, _STARVED_S = 2 * _OWED_PER_SECOND, 10 * _OWED_PER_SECOND  # what is owed after so many seconds of waiting
_CREDIT_S = 0.25  # the most that a stage saves up while it is idle
_BY_DEADLINE = (PriorityLevel.LIVE_AUDIO, PriorityLevel.LIVE, PriorityLevel.AUDIO, PriorityLevel.BUFFERED)


class SchedulingPolicy:
    """Orders a process's stages, and keeps a share of its time for the ranks that the others could starve."""

    def __init__(self) -> None:
        self.promoted: dict[PriorityLevel, PriorityLevel] = {}  # for the next step
        self.served: set[PriorityLevel] = set()  # by the step under way, before promotion
        self._owed_s = dict.fromkeys(
            (PriorityLevel.INTERACTIVE, PriorityLevel.BUFFERED, PriorityLevel.STANDARD, PriorityLevel.BATCH), 0.0
        )
        self._lead_s: dict[int, float] = defaultdict(float)  # by stage: its time in steps, beyond the least of any

    def order(self, priorities: Mapping[int, Priority]) -> list[int]:
        """The stages, given the priority of each one's most urgent request.

        Within a rank that has no playback deadline they share time, since their steps differ in length and in how many
        requests they serve. Of two stages that one request is waiting for, the later is nearer to its client.
        """

        def key(stage: int) -> tuple[PriorityLevel, float, float, int]:
            rank, deadline = priority = priorities[stage]
            alike = (other for other, theirs in priorities.items() if other >= stage and theirs == priority)
            return rank, 0 if rank in _BY_DEADLINE else max(self._lead_s[other] for other in alike), deadline, -stage

        return sorted(priorities, key=key)

    def charge(self, stage: int, seconds: float, present: Container[PriorityLevel]) -> None:
        """Account for a step. `present` has the ranks of all the process's requests."""
        self._lead_s[stage] += seconds
        if (excess_s := self._lead_s[stage] - _CREDIT_S) > 0:
            for other, lead_s in self._lead_s.items():
                self._lead_s[other] = max(0, lead_s - excess_s)
        self.promoted.clear()
        for rank, owed_s in self._owed_s.items():
            owed_s += -seconds if rank in self.served else seconds * _OWED_PER_SECOND
            self._owed_s[rank] = owed_s = min(max(owed_s, 0), _STARVED_S + seconds) if rank in present else 0
            if owed_s >= _STARVED_S:
                self.promoted[rank] = PriorityLevel.STARVED
            elif owed_s >= _OVERDUE_S and rank is not PriorityLevel.INTERACTIVE:
                self.promoted[rank] = PriorityLevel.OVERDUE
        self.served.clear()


class TokenBudget:
    """How many tokens fit in a step of about `step_s`, by what earlier steps took."""

    _FEWEST = 32
    _FIRST = 64
    _AMORTISED = 6  # times the shortest step, which is the cost of reading the weights

    def __init__(self, step_s: float) -> None:
        self.tokens = self._FIRST
        self._step_s = step_s
        self._shortest_s = math.inf
        self._token_s: float | None = None

    def record(self, tokens: int, seconds: float) -> None:
        self._shortest_s = min(self._shortest_s, seconds)
        if 2 * tokens >= self.tokens and seconds:  # A smaller step's time is mostly its fixed cost.
            self._token_s = 0.7 * (self._token_s or seconds / tokens) + 0.3 * seconds / tokens
            allowed_s = max(self._step_s, self._AMORTISED * self._shortest_s)
            self.tokens = max(self._FEWEST, int(allowed_s / self._token_s))
