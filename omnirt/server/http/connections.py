"""The limits that clients share, on connections and on unfinished uploads, and who is evicted at each limit."""

import asyncio
import logging
import resource
import time
from contextlib import suppress
from typing import Protocol

from omnirt.config.schema import Limits

logger = logging.getLogger(__name__)

_WARNING_INTERVAL_S = 60.0
_TARGET_DESCRIPTORS = 2**16  # Some libraries walk every possible descriptor when they start a process.
_RESERVED_DESCRIPTORS = 256  # for workers, decoders, the data folder and the log


def raise_soft_limit() -> None:
    """Raise the soft limit on open files. Call it before starting workers, so that they inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    target = _TARGET_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _TARGET_DESCRIPTORS)
    if soft != resource.RLIM_INFINITY and soft < target:
        with suppress(ValueError, OSError):  # `connection_limit` adapts to a lower one.
            resource.setrlimit(resource.RLIMIT_NOFILE, (target, hard))


def connection_limit(configured: int) -> int:
    """A connection may need a second descriptor: for a spooled upload, a media URL, or a file that it is sent."""
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return (
        configured
        if soft == resource.RLIM_INFINITY
        else min(configured, max((soft - _RESERVED_DESCRIPTORS) // 2, soft // 4))
    )


def request_limit(limits: Limits) -> int:
    """The limit on requests and WebSockets in progress. The remaining connections let new clients send headers."""
    return max(1, connection_limit(limits.max_connections) * 7 // 8)


class Connections:
    """Tracks open connections. At the limit it closes an idle one, where uvicorn would turn the new client away."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._open: set[asyncio.Transport] = set()
        # Idle connections, oldest first: before their first request, and between requests.
        self._unused: dict[asyncio.Transport, None] = {}
        self._kept_alive: dict[asyncio.Transport, None] = {}
        self._next_warning = 0.0

    def add(self, transport: asyncio.Transport) -> None:
        limit = connection_limit(self.limits.max_connections)
        # Evict from the larger group, so that a flood of one kind does not cost the other its connections.
        while len(self._open) >= limit and (idle := max(self._unused, self._kept_alive, key=len)):
            self._evict(next(iter(idle)), limit)
        self._open.add(transport)
        self._unused[transport] = None

    def mark_busy(self, transport: asyncio.Transport) -> None:
        self._unused.pop(transport, None)
        self._kept_alive.pop(transport, None)

    def mark_idle(self, transport: asyncio.Transport) -> None:
        if transport in self._open:
            self._kept_alive[transport] = None

    def remove(self, transport: asyncio.Transport) -> None:
        self.mark_busy(transport)
        self._open.discard(transport)

    def _evict(self, transport: asyncio.Transport, limit: int) -> None:
        self.remove(transport)
        transport.abort()
        if (now := time.monotonic()) >= self._next_warning:
            self._next_warning = now + _WARNING_INTERVAL_S
            logger.warning("The limit of %d connections is reached; idle ones are closed to make room", limit)


class QuotaHolder(Protocol):
    @property
    def stalled(self) -> bool: ...

    def evict(self) -> None: ...


class ByteQuota:
    """Limits the bytes of unfinished uploads. It evicts, since a holder that waited for another might wait forever."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self._sizes: dict[QuotaHolder, int] = {}
        self._evictable_since: dict[QuotaHolder, float] = {}

    def hold(self, holder: QuotaHolder, size: int) -> bool:
        """Set `holder`'s size, and return False if that evicts it. Stalled holders go first, then by size times age."""
        now = time.monotonic()
        self.used += size - self._sizes.get(holder, 0)
        self._sizes[holder] = size
        self._evictable_since.setdefault(holder, now)
        while self.used > self.limit and holder in self._evictable_since:
            since = self._evictable_since
            victim = max(since, key=lambda each: (each.stalled, self._sizes[each] * (now - since[each])))
            self.release(victim)
            victim.evict()
        return holder in self._evictable_since

    def pin(self, holder: QuotaHolder) -> None:
        """Protect a finished upload from eviction. Its bytes count until it is released."""
        self._evictable_since.pop(holder, None)

    def release(self, holder: QuotaHolder) -> None:
        self.pin(holder)
        self.used -= self._sizes.pop(holder, 0)
