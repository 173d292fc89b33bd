"""When the host may count on the device's work. Ops run at once here, but only a wait delivers their results."""

import threading
from collections import Counter, deque
from collections.abc import Callable

from omnirt.testing.emulation.npu.limits import require
from omnirt.testing.emulation.tape import CaptureError, active_tape

waits: Counter[str] = Counter()
"""By kind: item, tolist, shape, upload, download, event and synchronize."""


class Stream:
    def __init__(self) -> None:
        self.issued = 0
        self.stalled_by: object = None  # a graph that waits for its update
        self._pending: deque[tuple[int, Callable[[], object]]] = deque()
        self._lock = threading.RLock()

    def when_done(self, action: Callable[[], object]) -> None:
        """Hold `action` back until the host has waited for the work so far."""
        with self._lock:
            self.issued += 1
            self._pending.append((self.issued, action))

    def require_running(self) -> None:
        require(self.stalled_by is None, "the device hangs: a graph was replayed and waits for its `update`")

    def wait(self, kind: str, until: int | None = None) -> None:
        if active_tape() is not None:
            raise CaptureError(f"the host cannot wait for the device ({kind}) during a capture")
        self.require_running()
        with self._lock:
            waits[kind] += 1
            while self._pending and (until is None or self._pending[0][0] <= until):
                self._pending.popleft()[1]()


stream = Stream()


class Event:
    def __init__(self) -> None:
        self._position = 0

    def record(self) -> None:
        self._position = stream.issued

    def synchronize(self) -> None:
        stream.wait("event", self._position)
