"""The file handling that the voice store and the job store share: locking, atomic writes, checksums and I/O errors."""

import errno
import hashlib
import logging
import os
import shutil
from collections.abc import Iterator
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
_DATA_DIR_HINT = "fix that, or give another --data-dir"
NO_SPACE = frozenset({errno.ENOSPC, errno.EDQUOT, errno.EFBIG})
EXHAUSTED = frozenset({errno.EMFILE, errno.ENFILE, errno.ENOMEM})  # These say nothing about the file at hand.
_PERMANENT = NO_SPACE | {errno.EROFS, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.ELOOP, errno.ENAMETOOLONG}


class DamagedError(InvalidRequestError):
    """Stored data is not what was written. A read that fails raises a `StorageError` instead."""


class TransientIOError(StorageError, UnavailableError):
    """The same call may succeed later."""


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
    """A folder of versioned entries under `--data-dir`, which several servers may share. Every method blocks."""

    def __init__(self, data_dir: Path, noun: str, version: int) -> None:
        self.folder = data_dir.absolute() / f"{noun}s"
        self.part = f".{noun}-part"  # marks an entry that is being written or removed
        self._noun, self._version = noun, version
        self._logged: set[str] = set()
        self._checksums: dict[str, tuple[tuple[int, ...], str]] = {}  # each with the stat fields it is valid for

    def names(self) -> list[str]:
        with self.translate_errors("read"):
            try:
                return os.listdir(self.folder)  # noqa: PTH208
            except FileNotFoundError:
                return []

    def decode(self, path: Path, text: bytes, kind: type[RecordT], where: str) -> RecordT:
        """Parse a record, unless it has a newer version. `where` names its location in the entry, for errors."""
        try:
            if (version := msgspec.json.decode(text, type=Versioned).version) > self._version:
                cause = f"has version {version}, which needs a newer omnirt; it is left as it is"
                self._log_once(f"{path} {cause}")
                raise InvalidRequestError(f"{self._display_name(path)} {cause}", self._noun, f"unreadable_{self._noun}")
            return msgspec.json.decode(text, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise self.damaged(path, f"its {where} is not a {self._noun}'s ({error})") from None

    def damaged(self, path: Path, cause: str) -> DamagedError:
        """Log that an entry is damaged, and return the error to raise."""
        self._log_once(f"{path} is damaged: {cause}")
        hint = "restore it from a backup, or delete it and send it again"
        message = f"{self._display_name(path)} is damaged: {cause}; {hint}"
        return DamagedError(message, self._noun, f"unreadable_{self._noun}")

    def verify(self, path: Path, file: BinaryIO, name: str, size: int | None, sha256: str | None, reread: bool) -> None:
        """Raise unless the rest of `file` has this size and, if one is given, this checksum.

        The checksum of a file that looks unchanged is cached, so that listing is cheap. `reread` bypasses the cache.
        """
        stat = os.fstat(file.fileno())
        if (actual := stat.st_size - file.tell()) != size:
            raise self.damaged(path, f"its {name} has {actual} bytes of {size}")
        if sha256 is None:
            return
        state = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        cached = self._checksums.get(file.name)
        if reread or cached is None or cached[0] != state:
            if len(self._checksums) >= _MAX_CHECKSUMS:
                self._checksums.clear()
            cached = self._checksums[file.name] = state, _sha256(file)
        if cached[1] != sha256:
            raise self.damaged(path, f"its {name} does not match its checksum")

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Translate the I/O errors of reading an entry. A missing file leaves the block without an error."""
        with io_errors(f"{self._display_name(path)} cannot be read", _DATA_DIR_HINT):
            try:
                yield
            except (FileNotFoundError, NotADirectoryError):
                pass
            except IsADirectoryError:
                raise self.damaged(path, "a folder stands in the place of a file") from None

    @contextmanager
    def skip_unusable(self) -> Iterator[None]:
        """Skip an unusable entry, so that it hides no other. Running out of descriptors or memory still raises."""
        try:
            yield
        except InvalidRequestError:  # It has been logged.
            pass
        except StorageError as error:
            if errno_of(error) in EXHAUSTED:
                raise
            self._log_once(str(error))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock, which all servers share, and sync the folder afterwards."""
        with self.translate_errors():
            _make_folder(self.folder)
            with FileLock(self.folder / ".lock", _LOCK_WAIT_S):
                for part in self.folder.glob(f"*{self.part}"):  # Its writer was killed: a live one would hold the lock.
                    _discard(part)
                yield
                sync(self.folder)

    def remove(self, path: Path) -> None:
        """Remove a file or a folder atomically. Call it inside `locked`."""
        with suppress(FileNotFoundError):
            part = path.rename(path.with_suffix(self.part))
            sync(self.folder)  # Otherwise a power cut could bring a folder back without its files.
            _discard(part)

    @contextmanager
    def translate_errors(self, verb: str = "written") -> Iterator[None]:
        with io_errors(f"the {self.folder.name} in {self.folder} cannot be {verb}", _DATA_DIR_HINT):
            try:
                yield
            except Timeout:
                cause = f"another server has kept the {self.folder.name} locked for {_LOCK_WAIT_S:g} s"
                raise UnavailableError(cause) from None

    def _display_name(self, path: Path) -> str:
        return f"{self.folder.name}/{path.name}".encode(errors="replace").decode()

    def _log_once(self, problem: str) -> None:
        if problem not in self._logged:
            self._logged.add(problem)
            logger.warning("%s", problem)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return _sha256(file)


def write_record(path: Path, part: Path, record: Versioned, payload: bytes = b"") -> None:
    """Atomically write one line of JSON and then `payload`, by way of `part`. The caller syncs the folder."""
    try:
        with part.open("wb") as file:
            file.writelines([msgspec.json.encode(record), b"\n", payload])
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


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(0o700, exist_ok=True)
        sync(folder.parent)


@contextmanager
def io_errors(what: str, hint: str = "fix that") -> Iterator[None]:
    """Turn an I/O error into a `StorageError` whose message starts with `what`."""
    try:
        yield
    except (OSError, MemoryError) as error:
        cause = (error.strerror or error) if isinstance(error, OSError) else os.strerror(errno.ENOMEM)
        if errno_of(error) in _PERMANENT:
            raise StorageError(f"{what}: {cause}; {hint}") from error
        raise TransientIOError(f"{what}: {cause}; try again shortly") from error


def errno_of(error: BaseException | None) -> int | None:
    """The errno of the I/O error that `error` is, or was raised from."""
    while error is not None:
        if isinstance(error, MemoryError):
            return errno.ENOMEM
        if isinstance(error, OSError):
            return error.errno or errno.EIO
        error = error.__cause__
    return None
