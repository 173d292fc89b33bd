"""A folder under `--data-dir` that several servers may share, and whose versioned records outlast a power cut."""

import errno
import hashlib
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO, TypeVar, cast

import msgspec
from filelock import FileLock, Timeout

from omnirt.errors import ConfigError, InvalidRequestError, StorageError, UnavailableError

logger = logging.getLogger(__name__)

_LOCK_WAIT_S = 20.0
_MAX_CHECKSUMS = 2**14


class DamagedError(InvalidRequestError):
    """What was read is not what was written. A read that fails is a `StorageError` instead."""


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


class FileStore:
    """Every call blocks."""

    def __init__(self, data_dir: Path, noun: str, version: int) -> None:
        self.folder = data_dir.absolute() / f"{noun}s"
        self.part = f".{noun}-part"  # the suffix of what is half made or half removed
        self._noun, self._version = noun, version
        self._way_out = "mend that, or give another --data-dir"
        self._reported: set[str] = set()
        self._checksums: dict[Path, tuple[tuple[int, ...], str]] = {}  # with the state of the file that was read

    def names(self) -> list[str]:
        with self.failing("read"):
            try:
                return os.listdir(self.folder)  # noqa: PTH208
            except FileNotFoundError:
                return []

    def decode(self, path: Path, text: bytes, kind: type[RecordT], where: str) -> RecordT:
        try:
            if (version := msgspec.json.decode(text, type=Versioned).version) > self._version:
                cause = f"has version {version}, which needs a newer omnirt; it is left as it is"
                self._report(f"{path} {cause}")
                raise InvalidRequestError(f"{self._title(path)} {cause}", self._noun, f"unreadable_{self._noun}")
            return msgspec.json.decode(text, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise self.damaged(path, f"its {where} is not a {self._noun}'s ({error})") from None

    def damaged(self, path: Path, cause: str) -> DamagedError:
        self._report(f"{path} is damaged: {cause}")
        message = f"{self._title(path)} is damaged: {cause}; restore it from a backup, or delete it and send it again"
        return DamagedError(message, self._noun, f"unreadable_{self._noun}")

    def checksum(self, path: Path, file: BinaryIO, reread: bool) -> str:
        """Of the rest of `file`. A list reads only files that have changed, but a disk can change one unseen."""
        stat = os.fstat(file.fileno())
        state, known = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns), self._checksums.get(path)
        if reread or known is None or known[0] != state:
            if len(self._checksums) >= _MAX_CHECKSUMS:
                self._checksums.clear()
            known = self._checksums[path] = state, _sha256(file)
        return known[1]

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """A file that is not there ends the block."""
        with io_errors(f"{self._title(path)} cannot be read", self._way_out):
            try:
                yield
            except (FileNotFoundError, NotADirectoryError):
                pass
            except IsADirectoryError:
                raise self.damaged(path, "a folder stands in the place of a file") from None

    @contextmanager
    def skipping(self) -> Iterator[None]:
        """One entry that cannot be used must not hide the others. A lack of descriptors or memory concerns them all."""
        try:
            yield
        except InvalidRequestError:  # It has been reported.
            pass
        except StorageError as error:
            if errno_of(error) in EXHAUSTED:
                raise
            self._report(str(error))

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self.failing("written"):
            _make(self.folder)
            with FileLock(self.folder / ".lock", _LOCK_WAIT_S):
                for part in self.folder.glob(f"*{self.part}"):  # Its writer was killed, or it would hold the lock.
                    _discard(part)
                yield
                sync(self.folder)

    def remove(self, path: Path) -> None:
        """A file or a folder, all at once. Use it inside `changing`."""
        with suppress(FileNotFoundError):
            part = path.rename(path.with_suffix(self.part))
            sync(self.folder)  # Or a power cut could bring a folder back without its files.
            _discard(part)

    @contextmanager
    def failing(self, verb: str) -> Iterator[None]:
        with io_errors(f"the {self.folder.name} in {self.folder} cannot be {verb}", self._way_out):
            try:
                yield
            except Timeout:
                cause = f"another server has kept the {self.folder.name} locked for {_LOCK_WAIT_S:g} s"
                raise UnavailableError(cause) from None

    def _title(self, path: Path) -> str:
        return f"{self.folder.name}/{path.name}".encode(errors="replace").decode()

    def _report(self, problem: str) -> None:
        if problem not in self._reported:
            self._reported.add(problem)
            logger.warning("%s", problem)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return _sha256(file)


def write_atomically(path: Path, part: Path, pieces: Iterable[bytes]) -> None:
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


def _sha256(file: BinaryIO) -> str:
    return hashlib.file_digest(cast(BufferedReader, file), "sha256").hexdigest()


def _discard(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink()


def _make(folder: Path) -> None:
    if not folder.is_dir():
        _make(folder.parent)
        folder.mkdir(0o700, exist_ok=True)
        sync(folder.parent)


NO_SPACE = frozenset({errno.ENOSPC, errno.EDQUOT, errno.EFBIG})
EXHAUSTED = frozenset({errno.EMFILE, errno.ENFILE, errno.ENOMEM})  # These say nothing about the file at hand.
_LASTING = NO_SPACE | {errno.EROFS, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.ELOOP, errno.ENAMETOOLONG}


class TransientIOError(StorageError, UnavailableError):
    """The same call may succeed later."""


@contextmanager
def io_errors(what: str, way_out: str = "mend that") -> Iterator[None]:
    """Raise a `StorageError` that says `what` went wrong, and why."""
    try:
        yield
    except (OSError, MemoryError) as error:
        cause = (error.strerror or error) if isinstance(error, OSError) else os.strerror(errno.ENOMEM)
        if errno_of(error) in _LASTING:
            raise StorageError(f"{what}: {cause}; {way_out}") from error
        raise TransientIOError(f"{what}: {cause}; try again shortly") from error


def errno_of(error: BaseException | None) -> int | None:
    """Of the I/O error that `error` is, or was raised from."""
    while error is not None:
        if isinstance(error, MemoryError):
            return errno.ENOMEM
        if isinstance(error, OSError):
            return error.errno or errno.EIO
        error = error.__cause__
    return None
