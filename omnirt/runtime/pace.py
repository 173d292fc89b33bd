"""How soon a request needs its next step. One `Pace` is shared by all of a request's stages."""

import time

# A request that nobody is listening to yet is due this long after its last step. So a listener goes first once less
# than this is buffered, which covers writing and voicing a sentence on a busy machine; all others take turns.
_PATIENCE_S = 2.0


class Pace:
    __slots__ = ("_dry_at", "deadline")

    def __init__(self) -> None:
        self.deadline = time.monotonic() + _PATIENCE_S
        self._dry_at: float | None = None

    def served(self, now: float) -> None:
        # A listener whose steps have long given no sound takes turns like the rest.
        if self._dry_at is None or now - self._dry_at > _PATIENCE_S:
            self.deadline = now + _PATIENCE_S

    def heard(self, seconds: float, now: float) -> None:
        """Sound went to a listener, who plays it as it comes."""
        self.deadline = self._dry_at = max(self._dry_at or now, now) + seconds

    def interrupted(self, now: float) -> None:
        self._dry_at = None
        self.served(now)
