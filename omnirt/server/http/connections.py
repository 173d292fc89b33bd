"""The bound on open connections, and which one is closed to make room for a new one."""

import asyncio
import logging
import resource
import time
from contextlib import suppress

from omnirt.config.schema import Limits

logger = logging.getLogger(__name__)

_WARNING_INTERVAL_S = 60.0


def request_limit(limits: Limits) -> int:
    """Of requests and WebSockets in progress. The other connections are for new callers to send their headers on."""
    return max(1, connection_limit(limits.max_connections) * 7 // 8)


class Connections:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._open: set[asyncio.Transport] = set()
        # Those with no request in progress, the oldest first.
        self._unused: dict[asyncio.Transport, None] = {}
        self._kept_alive: dict[asyncio.Transport, None] = {}
        self._next_warning = 0.0

    def add(self, transport: asyncio.Transport) -> None:
        most = connection_limit(self.limits.max_connections)
        # From the larger group, so that a flood of one kind does not cost the other its connections.
        while len(self._open) >= most and (idle := max(self._unused, self._kept_alive, key=len)):
            self._evict(next(iter(idle)), most)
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

    def _evict(self, transport: asyncio.Transport, most: int) -> None:
        self.remove(transport)
        transport.abort()
        if (now := time.monotonic()) >= self._next_warning:
            self._next_warning = now + _WARNING_INTERVAL_S
            logger.warning("The limit of %d connections is reached; idle ones are closed to make room", most)


_WANTED = 2**16  # Some libraries walk every possible descriptor when they start a process.
_RESERVED = 256  # for workers, decoders, the data folder and the log


def raise_soft_limit() -> None:
    """Call it before any worker is started, so that they inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):  # The bound on connections follows whatever limit there is.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def connection_limit(configured: int) -> int:
    """A connection may need a second descriptor: for a spooled upload, a media URL, or a file that it is sent."""
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return configured if soft == resource.RLIM_INFINITY else min(configured, max((soft - _RESERVED) // 2, soft // 4))
