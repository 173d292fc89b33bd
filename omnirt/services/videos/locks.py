"""Which server owns a video job.

The owner holds a lock on a file in the job's folder, and the kernel releases it however that server ends. So any
server can tell an owned job from an orphaned one, without a clock and without writing. This calls `flock` directly,
since `filelock` opens its file for writing, and a probe must not.
"""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

from omnirt.services.storage import FileStore

LOCK_FILE = "lock"


class JobLocks:
    """The locks that this server holds, and probes of any job's lock. Every method blocks."""

    def __init__(self, file_store: FileStore) -> None:
        self.held: dict[str, int] = {}  # the file descriptor, by job id
        self._file_store = file_store

    def acquire(self, id: str, folder: Path) -> None:
        """The caller holds the store's lock, and has seen that the job has no owner."""
        self.held[id] = os.open(folder / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(self.held[id], fcntl.LOCK_EX)  # At most, this waits for a `has_owner` probe.
        except OSError:
            self.release(id)
            raise

    def release(self, id: str) -> None:
        if (descriptor := self.held.pop(id, None)) is not None:
            os.close(descriptor)

    def has_owner(self, folder: Path) -> bool:
        with self._file_store.reading(folder), (folder / LOCK_FILE).open("rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def touch(self, id: str) -> None:
        """Record that the job has an owner at this moment."""
        with suppress(OSError):
            os.utime(self._file_store.folder / id / LOCK_FILE)

    def seconds_orphaned(self, folder: Path) -> float:
        lock = folder / LOCK_FILE
        with self._file_store.reading(folder):
            return time.time() - (lock if lock.exists() else folder).stat().st_mtime
        return 0.0
