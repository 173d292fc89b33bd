"""Temporary folders that no crash leaves behind for long: each is locked by its owner, and the unlocked are swept."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")
_PREFIX = "omnirt-run-"
_LONGEST_TEMP_DIR = 44  # A socket's whole path may have about 100 bytes, and vLLM names its own by a UUID.


class Scratch:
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
    usual = tempfile.gettempdir()
    return Path(usual if len(os.fsencode(usual)) <= _LONGEST_TEMP_DIR else "/tmp")
