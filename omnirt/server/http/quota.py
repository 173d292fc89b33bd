"""A bound on the bytes that unfinished uploads hold together."""

import time
from typing import Protocol


class Holder(Protocol):
    @property
    def stalled(self) -> bool: ...

    def evict(self) -> None: ...


class Quota:
    """At the limit no holder waits for another, who may never finish. The one that is most in the way is evicted."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self._sizes: dict[Holder, int] = {}
        self._since: dict[Holder, float] = {}  # of those that can be evicted

    def hold(self, holder: Holder, size: int) -> bool:
        """Set what it holds. False if it has itself been evicted."""
        now = time.monotonic()
        self.used += size - self._sizes.get(holder, 0)
        self._sizes[holder] = size
        self._since.setdefault(holder, now)
        while self.used > self.limit and holder in self._since:
            worst = max(self._since, key=lambda each: (each.stalled, self._sizes[each] * (now - self._since[each])))
            self.release(worst)
            worst.evict()
        return holder in self._since

    def pin(self, holder: Holder) -> None:
        """It has finished, so it is not evicted. Its bytes count until it is released."""
        self._since.pop(holder, None)

    def release(self, holder: Holder) -> None:
        self.pin(holder)
        self.used -= self._sizes.pop(holder, 0)
