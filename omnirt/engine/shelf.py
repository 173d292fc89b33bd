"""A folder under `--data-dir` that several servers may share, and whose versioned records outlast a power cut."""

import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec
from filelock import FileLock, Timeout

from omnirt.errors import ConfigError, InvalidRequestError, StorageError, UnavailableError

logger = logging.getLogger(__name__)

_LOCK_WAIT_S = 20.0


class Versioned(msgspec.Struct, frozen=True):
    version: int


RecordT = TypeVar("RecordT", bound=Versioned)


def default_data_dir() -> Path:
    if (base := Path(os.environ.get("XDG_DATA_HOME", ""))).is_absolute():
        return base / "omnirt"
    try:
        return Path.home() / ".local/share/omnirt"
    except RuntimeError:
        raise ConfigError("this user has no home folder to keep voices and videos in; give --data-dir") from None


class Shelf:
    """Every call blocks."""

    def __init__(self, data_dir: Path, noun: str, version: int) -> None:
        self.folder = data_dir.absolute() / f"{noun}s"
        self.part = f".{noun}-part"  # the suffix of what is half made or half removed
        self._noun, self._version = noun, version
        self._reported: set[tuple[str, str]] = set()

    def names(self) -> list[str]:
        with self.failing("read"):
            try:
                return os.listdir(self.folder)  # noqa: PTH208
            except FileNotFoundError:
                return []

    def decode(self, path: Path, text: bytes, kind: type[RecordT], where: str) -> RecordT:
        try:
            if (version := msgspec.json.decode(text, type=Versioned).version) > self._version:
                raise self.unreadable(path, f"has version {version}, which needs a newer omnirt")
            return msgspec.json.decode(text, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise self.unreadable(path, f"is damaged: its {where} is not a {self._noun}'s ({error})") from None

    def unreadable(self, path: Path, cause: str) -> InvalidRequestError:
        if (path.name, cause) not in self._reported:
            self._reported.add((path.name, cause))
            logger.warning("Left as it is, and not served: %s %s", path, cause)
        message = f"{self.folder.name}/{path.name} {cause}; it is left as it is, so restore it or move it away"
        return InvalidRequestError(message, self._noun, f"unreadable_{self._noun}")

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """A file that is not there ends the block."""
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            raise self.unreadable(path, f"cannot be read: {error.strerror}") from error

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self.failing("written"):
            _make(self.folder)
            with FileLock(self.folder / ".lock", _LOCK_WAIT_S):
                for part in self.folder.glob(f"*{self.part}"):  # Its writer was killed, or it would hold the lock.
                    if part.is_dir():
                        shutil.rmtree(part, ignore_errors=True)
                    else:
                        part.unlink()
                yield
                sync(self.folder)

    @contextmanager
    def failing(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Timeout:
            cause = f"another server has kept the {self.folder.name} locked for {_LOCK_WAIT_S:g} s"
            raise UnavailableError(cause) from None
        except OSError as error:
            cause = f"the {self.folder.name} in {self.folder} cannot be {verb}: {error.strerror or error}"
            raise StorageError(f"{cause}; mend that, or give another --data-dir") from error


def write_whole(path: Path, part: Path, pieces: Iterable[bytes]) -> None:
    """A reader sees the old content or the new. Syncing the folder is left to the caller."""
    try:
        with part.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _make(folder: Path) -> None:
    if not folder.is_dir():
        _make(folder.parent)
        folder.mkdir(0o700, exist_ok=True)
        sync(folder.parent)
