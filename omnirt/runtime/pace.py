"""How soon a request needs its next step. One `Pace` is shared by a request's stages in one process."""

import time

# A request that nobody is listening to yet is due this long after its last step. So a listener goes first once less
# than this is buffered, which covers writing and voicing a sentence on a busy machine; all others take turns.
_PATIENCE_S = 2.0
_HEAD_START_S = 1e6  # more than any request is overdue


class Pace:
    __slots__ = ("deadline", "dry_at", "paused")

    def __init__(self) -> None:
        self.deadline = time.monotonic() + _PATIENCE_S
        self.dry_at: float | None = None
        self.paused = False  # a later stage has all the input that it can hold

    def running_dry(self, now: float) -> bool:
        return self.deadline == self.dry_at and self.deadline < now + _PATIENCE_S

    def due(self, now: float) -> float:
        """The order of service. Under overload it is the newcomers who wait, however long they have already."""
        return self.deadline - _HEAD_START_S if self.running_dry(now) else self.deadline

    def served(self, now: float) -> None:
        # A listener whose steps have long given no sound takes turns like the rest.
        if self.dry_at is None or now - self.dry_at > _PATIENCE_S:
            self.deadline = now + _PATIENCE_S

    def heard(self, seconds: float, now: float) -> None:
        """Sound went to a listener, who plays it as it comes."""
        self.deadline = self.dry_at = max(self.dry_at or now, now) + seconds

    def told(self, buffered_s: float, now: float) -> None:
        """Another process says how much sound the listener has left."""
        self.deadline = self.dry_at = now + buffered_s

    def interrupted(self, now: float) -> None:
        self.dry_at = None
        self.served(now)
