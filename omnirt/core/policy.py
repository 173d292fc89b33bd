"""Priority levels, and the order in which the stages of one process run."""

from collections import defaultdict
from collections.abc import Container, Mapping
from enum import IntEnum


class PriorityLevel(IntEnum):
    """Lower values run first. A request's level follows from its class and its client's buffered audio."""

    STARVED = 0  # has waited so long that it gets a step before anything else
    LIVE_AUDIO = 1  # a session's audio is near an underrun
    LIVE = 2  # a session's turn before its first audio
    AUDIO = 3  # any other audio stream near an underrun
    OVERDUE = 4  # has been kept waiting by interactive work
    INTERACTIVE = 5
    BUFFERED = 6  # an audio stream with time to spare, or a turn that generates much text and no audio
    STANDARD = 7
    BATCH = 8


Priority = tuple[PriorityLevel, float]  # a level and a deadline; the smallest runs first

_MIN_SHARE = 0.1  # of a busy process's time, guaranteed to a level that would otherwise starve
_DEFICIT_PER_SECOND = _MIN_SHARE / (1 - _MIN_SHARE)
_OVERDUE_DEFICIT_S = 2 * _DEFICIT_PER_SECOND  # the deficit after 2 s of waiting
_STARVED_DEFICIT_S = 10 * _DEFICIT_PER_SECOND
_MAX_LEAD_S = 0.25  # bounds the credit that a stage saves up while it is idle
_DEADLINE_LEVELS = (PriorityLevel.LIVE_AUDIO, PriorityLevel.LIVE, PriorityLevel.AUDIO, PriorityLevel.BUFFERED)
_PROTECTED_LEVELS = (PriorityLevel.INTERACTIVE, PriorityLevel.BUFFERED, PriorityLevel.STANDARD, PriorityLevel.BATCH)


class SchedulingPolicy:
    """Orders a process's stages, and reserves a share of its time for levels that could starve."""

    def __init__(self) -> None:
        self.promotions: dict[PriorityLevel, PriorityLevel] = {}  # apply to the next step
        self.served_levels: set[PriorityLevel] = set()  # base levels of the current step's requests
        self._deficit_s = dict.fromkeys(_PROTECTED_LEVELS, 0.0)
        self._lead_s: dict[int, float] = defaultdict(float)  # by stage: run time beyond that of the least served

    def order_stages(self, priorities: Mapping[int, Priority]) -> list[int]:
        """Sort the stages, given the priority of each one's most urgent request.

        Levels with a playback deadline run earliest deadline first. In the others, stages get equal time rather than
        equal steps, since steps differ in length. Of two stages that one request waits for, the later goes first.
        """

        def key(stage: int) -> tuple[PriorityLevel, float, float, int]:
            level, deadline = priorities[stage]
            tied = (other for other in priorities if other >= stage and priorities[other] == priorities[stage])
            lead_s = 0 if level in _DEADLINE_LEVELS else max(self._lead_s[other] for other in tied)
            return level, lead_s, deadline, -stage

        return sorted(priorities, key=key)

    def record_step(self, stage: int, seconds: float, active_levels: Container[PriorityLevel]) -> None:
        """Charge a step to its stage, and promote the `active_levels` that have waited too long."""
        self._lead_s[stage] += seconds
        if (excess_s := self._lead_s[stage] - _MAX_LEAD_S) > 0:
            for other, lead_s in self._lead_s.items():
                self._lead_s[other] = max(0, lead_s - excess_s)
        self.promotions.clear()
        for level, deficit_s in self._deficit_s.items():
            deficit_s += -seconds if level in self.served_levels else seconds * _DEFICIT_PER_SECOND
            deficit_s = min(max(deficit_s, 0), _STARVED_DEFICIT_S + seconds) if level in active_levels else 0
            self._deficit_s[level] = deficit_s
            if deficit_s >= _STARVED_DEFICIT_S:
                self.promotions[level] = PriorityLevel.STARVED
            elif deficit_s >= _OVERDUE_DEFICIT_S and level is not PriorityLevel.INTERACTIVE:
                self.promotions[level] = PriorityLevel.OVERDUE
        self.served_levels.clear()


class TokenBudget:
    """Estimates from earlier steps how many tokens fit in a step of about `step_s` seconds."""

    _MIN_TOKENS = 32
    _INITIAL_TOKENS = 64
    _AMORTIZATION = 6  # A step may always take this many times the shortest, which is the cost of reading the weights.

    def __init__(self, step_s: float) -> None:
        self.tokens = self._INITIAL_TOKENS
        self._step_s = step_s
        self._shortest_s = float("inf")
        self._token_s: float | None = None

    def record(self, tokens: int, seconds: float) -> None:
        self._shortest_s = min(self._shortest_s, seconds)
        if 2 * tokens >= self.tokens and seconds:  # A smaller step's time is mostly its fixed cost.
            self._token_s = 0.7 * (self._token_s or seconds / tokens) + 0.3 * seconds / tokens
            allowed_s = max(self._step_s, self._AMORTIZATION * self._shortest_s)
            self.tokens = max(self._MIN_TOKENS, int(allowed_s / self._token_s))
