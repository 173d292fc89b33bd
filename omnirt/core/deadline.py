"""How soon a request needs its next step. One `SchedulingState` is shared by a request's stages in one process."""

import math
import time

from omnirt.core.policy import Priority, PriorityLevel, SchedulingPolicy
from omnirt.protocol.stage import RequestClass
from omnirt.protocol.worker import StreamCost

# A request that nobody is listening to yet is due this long after its last step. So a listener goes first once less
# than this is buffered, which covers writing and voicing a sentence on a busy machine; all others take turns.
_PATIENCE_S = 2.0
_LONG_STEP_S = 1.0  # A step that has begun for somebody else cannot be stopped.
_FAR_AHEAD_S = 15.0  # Nearer than this, a row in a step that runs anyway is cheaper than a step of its own later.
# A request keeps its class's rank for this many generated tokens without sound. A prompt's tokens cost less, and count
# for less. Whoever asks for more than that is no longer waiting for a quick answer.
_ALLOWANCE, _PROMPT_WEIGHT = 128, 1 / 16
_HAS_ALLOWANCE = frozenset({PriorityLevel.LIVE, PriorityLevel.INTERACTIVE, PriorityLevel.STANDARD})
_RANKS = {  # within the allowance, and beyond it
    RequestClass.LIVE: (PriorityLevel.LIVE, PriorityLevel.BUFFERED),
    RequestClass.INTERACTIVE: (PriorityLevel.INTERACTIVE, PriorityLevel.BATCH),
    RequestClass.STANDARD: (PriorityLevel.STANDARD, PriorityLevel.BATCH),
    RequestClass.BATCH: (PriorityLevel.BATCH, PriorityLevel.BATCH),
}
_RECALL = 0.9  # of the cost of earlier chunks, at each new one


class SchedulingState:
    __slots__ = (
        *("_allowance", "_audience", "_begun_s", "_chunk_s", "_policy", "_speed"),
        *("deadline", "underrun_at", "live", "margin_s", "own_rank", "paused", "queued_s", "request_class"),
    )

    def __init__(
        self,
        audience: "StreamTracker | None" = None,
        speed: float = 1.0,
        request_class: RequestClass = RequestClass.BATCH,
        policy: SchedulingPolicy | None = None,
    ) -> None:
        self.request_class, self.live = request_class, request_class is RequestClass.LIVE
        self._policy = policy or SchedulingPolicy()
        self.own_rank: PriorityLevel = _RANKS[request_class][0]  # while none of its sound is playing
        self._allowance: float = _ALLOWANCE
        self.deadline = time.monotonic() + _PATIENCE_S
        self.underrun_at: float | None = None
        self.margin_s = _PATIENCE_S  # with less sound left, the listener goes first
        self.queued_s = 0.0  # about how much is written and waits to be voiced
        self.paused = False  # a later stage has all the input that it can hold
        self._audience, self._speed = audience, speed
        self._chunk_s = self._begun_s = 0.0  # the sound of the last chunk of input, and of the one under way

    def near_underrun(self, now: float) -> bool:
        return self.deadline == self.underrun_at and self.deadline < now + self.margin_s

    def far_ahead(self, now: float, writes: bool) -> bool:
        """For a stage that `writes`, what waits to be voiced is as good as heard."""
        return self.underrun_at is not None and self.underrun_at + writes * self.queued_s > now + _FAR_AHEAD_S

    def rank(self, now: float) -> PriorityLevel:
        if self.deadline != self.underrun_at:
            return self._policy.promoted.get(self.own_rank, self.own_rank)
        if self.near_underrun(now):
            return PriorityLevel.LIVE_AUDIO if self.live else PriorityLevel.AUDIO
        return PriorityLevel.BATCH if self.far_ahead(now, writes=False) else PriorityLevel.BUFFERED

    def priority(self, now: float) -> Priority:
        return self.rank(now), self.deadline

    def served(self, now: float, generated: int = 0, prefilled: int = 0, partial: bool = False) -> None:
        """A `partial` step did part of something that gives no output before its end; the request keeps its turn."""
        self._policy.served.add(self.own_rank)
        if self._audience is not None:
            self._audience.served(self)
        # A turn's prompt is never too long to wait for.
        if self.own_rank in _HAS_ALLOWANCE and not (self.live and prefilled > 1):
            self._allowance -= generated or prefilled * _PROMPT_WEIGHT
            if self._allowance <= 0:
                self.own_rank = _RANKS[self.request_class][1]
        # A listener whose steps have long given no sound takes turns like the rest.
        if not partial and (self.underrun_at is None or now - self.underrun_at > _PATIENCE_S):
            self.deadline = now + _PATIENCE_S

    def unserved_s(self, now: float) -> float:
        """Since its last step, or since its sound ran out."""
        return now - self.deadline + (0 if self.deadline == self.underrun_at else _PATIENCE_S)

    def reclassify(self, request_class: RequestClass) -> None:
        self.request_class, self.own_rank = request_class, max(self.own_rank, _RANKS[request_class][0])

    def take_turns(self, now: float) -> None:
        self.deadline = now + _PATIENCE_S

    def heard(self, seconds: float, now: float) -> None:
        """Sound went to a listener, who plays it as it comes."""
        self._begun_s += seconds / self._speed
        self._lasts_until(max(self.underrun_at or now, now) + seconds / self._speed, seconds)

    def queued(self, chunks: int, ended_one: bool) -> None:
        if ended_one and self._begun_s:
            self._chunk_s, self._begun_s = self._begun_s, 0.0
        self.queued_s = chunks * self._chunk_s

    def told(self, buffered_s: float, queued_s: float, now: float) -> None:
        """Another process says how much sound the listener has left."""
        self.queued_s = queued_s
        self._lasts_until(now + buffered_s, 0)

    def ended(self) -> None:
        """All of this answer has been made, though it may still be playing."""
        self._renew()
        if self._audience is not None:
            self._audience.leave(self)

    def interrupted(self, now: float) -> None:
        self.ended()
        self.underrun_at, self.queued_s, self._begun_s = None, 0.0, 0.0
        self.take_turns(now)

    def _renew(self) -> None:
        self.own_rank, self._allowance = _RANKS[self.request_class][0], _ALLOWANCE

    def _lasts_until(self, underrun_at: float, speech_s: float) -> None:
        self._renew()
        if (
            self._audience is not None and underrun_at > (self.underrun_at or 0) + 0.01
        ):  # Else it is old news, told again.
            self._audience.heard(self, speech_s)
        self.deadline = self.underrun_at = underrun_at


class StreamTracker:
    """The listeners of one process, from their first sound until their answer is made."""

    def __init__(self) -> None:
        self._listeners: set[SchedulingState] = set()
        self._served = self._moved = False
        self._speech_s = 0.0
        self._busy_s = self._chunks = 0.0  # both fade

    def served(self, scheduling: SchedulingState) -> None:
        self._served = self._served or scheduling in self._listeners

    def heard(self, scheduling: SchedulingState, speech_s: float) -> None:
        if scheduling in self._listeners:
            self._speech_s += speech_s
            self._busy_s, self._chunks = self._busy_s * _RECALL, self._chunks * _RECALL + 1
        self._listeners.add(scheduling)
        self._moved = True

    def leave(self, scheduling: SchedulingState) -> None:
        self._listeners.discard(scheduling)
        self._moved = True

    def review(self, step_s: float | None) -> StreamCost | None:
        """Call it once the output of a step, or of none, has been passed on."""
        busy_s = 0.0
        if step_s is not None and self._served:
            busy_s, self._served = step_s, False
            self._busy_s += busy_s
        if self._moved and self._chunks:
            self._moved = False
            self._leave_time(self._busy_s / self._chunks)
        speech_s, self._speech_s = self._speech_s, 0.0
        return StreamCost(busy_s, speech_s) if busy_s or speech_s else None

    def _leave_time(self, chunk_cost_s: float) -> None:
        """Listeners who will run dry together are served one after another, so the first must begin sooner."""
        begin_by = math.inf
        for scheduling in sorted(self._listeners, key=lambda scheduling: scheduling.underrun_at or 0, reverse=True):
            assert scheduling.underrun_at is not None
            begin_by = min(begin_by, scheduling.underrun_at) - chunk_cost_s
            scheduling.margin_s = max(_PATIENCE_S, scheduling.underrun_at - begin_by + _LONG_STEP_S)
