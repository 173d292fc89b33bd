"""Temporary folders that are cleaned up after a crash: the owner holds a lock, and `sweep` removes unlocked ones."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")
_PREFIX = "omnirt-run-"
_MAX_TEMP_DIR_BYTES = 44  # A socket's whole path may have about 100 bytes, and vLLM names its own by a UUID.


class Scratch:
    """A locked temporary folder, removed on `close`."""

    def __init__(self, parent: Path | None = None) -> None:
        while True:
            self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent or _temp_dir()))
            with contextlib.suppress(FileNotFoundError):  # Another server swept it before it was locked.
                self._lock = os.open(self.path, os.O_RDONLY)
                fcntl.flock(self._lock, fcntl.LOCK_EX)
                if self.path.exists():
                    return
                os.close(self._lock)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


def sweep() -> None:
    """Remove this user's temporary folders whose owner has died."""
    for folder in (*_temp_dir().glob(f"{_PREFIX}*"), *SHARED_MEMORY.glob(f"{_PREFIX}*")):
        with contextlib.suppress(OSError):  # It is in use, gone, or another user's.
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if os.fstat(lock).st_uid == os.getuid():
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
            finally:
                os.close(lock)


def _temp_dir() -> Path:
    default = tempfile.gettempdir()
    return Path(default if len(os.fsencode(default)) <= _MAX_TEMP_DIR_BYTES else "/tmp")
