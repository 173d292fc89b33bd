"""Video jobs on disk, a folder each: a JSON record, the references, and the MP4. Every call blocks.

Later releases must open what this writes; docs/reference/storage.md defines it. A folder comes and goes by a rename. The server
that owns a job locks a file in it, which the kernel unlocks however that server ends: so anyone can tell an owned job
from an orphaned one, without a clock and without writing. Only a job's owner writes its record.
"""

import fcntl
import logging
import math
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from omnirt.config.schema import Limits
from omnirt.errors import StorageError
from omnirt.services.storage import DamagedError, FileStore, checksum, sync, write_atomically
from omnirt.services.videos.record import MAX_ATTEMPTS, VERSION, Failure, Job, placeholder

logger = logging.getLogger(__name__)

ID = re.compile("video_[0-9a-f]{32}")
_RECORD, _RECORD_PART, _VIDEO, _LOCK, _REFERENCE = "job.json", "job.part", "video.mp4", "lock", "reference-"
_NEW = ".video-new"  # the suffix of a folder that is being filled
_LONGEST_RECORD = 2**26
_STOPPED = Failure("interrupted", "the server stopped before this job had ended; send it again")


class JobStore:
    def __init__(self, data_dir: Path, limits: Limits) -> None:
        self.file_store = FileStore(data_dir, "video", VERSION)
        self._limits = limits
        self._locks: dict[str, int] = {}  # of the jobs that this store owns
        self._unwritten: dict[str, Job] = {}  # failures that the disk would not take; their jobs stay owned
        self._settled: set[str] = set()  # ended and unowned, so they can never be orphaned

    def video(self, id: str) -> Path:
        return self._folder(id) / _VIDEO

    def reference(self, id: str, index: int) -> Path:
        return self._folder(id) / f"{_REFERENCE}{index}"

    def find(self, id: str, reread: bool = False) -> Job | None:
        """A damaged job has failed. An unchanged video's checksum is computed once, unless it is to be `reread`."""
        job = None
        try:
            job = self._current(id) if ID.fullmatch(id) else None
            if job is None or job.expired:
                return None
            if job.status == "completed":
                self._verify(self.video(id), job.file_size, job.sha256, reread)
        except DamagedError as error:
            if not self._exists(id):  # It was deleted just now.
                return None
            return replace(job or placeholder(id), status="failed", error=Failure("damaged", error.cause))
        return job

    def listing(self, after: str | None = None, newest_first: bool = False) -> Iterator[Job]:
        for id in sorted(self._ids(), reverse=newest_first):
            if after is None or (id < after if newest_first else id > after):
                with self.file_store.skipping():
                    if job := self.find(id):
                        yield job

    def create(self, job: Job, references: Sequence[Path] = ()) -> None:
        """It moves `references` in. This store owns the job until `complete`, `fail` or `release`."""
        folder = self._folder(job.id)
        new = folder.with_suffix(_NEW)
        if self._lack(new_job=True):
            self.sweep()
        try:
            with self.file_store.changing():
                self.check_room(new_job=True)
                new.mkdir()
                self._lock(job.id, new)
            with self.file_store.failing("written"):  # A long copy must not keep other servers waiting for the lock.
                for index, path in enumerate(references):
                    shutil.move(path, stored := new / self.reference(job.id, index).name, shutil.copyfile)
                    sync(stored)
                _write(new, job)
                new.rename(folder)
                sync(folder.parent)
        except BaseException:
            with suppress(OSError):  # Its sender is told that it was refused, so nobody may resume it.
                folder.rename(new)
            shutil.rmtree(new, ignore_errors=True)
            self._unlock(job.id)
            raise

    def check_room(self, new_job: bool = False) -> None:
        if lack := self._lack(new_job):
            raise StorageError(f"{lack}; delete some jobs, or wait until they expire")

    def check_references(self, job: Job) -> bool:
        """False if it has been deleted."""
        try:
            for index, reference in enumerate(job.request.references if job.request else ()):
                self._verify(self.reference(job.id, index), reference.file_size, reference.sha256, reread=True)
        except DamagedError:
            if self._exists(job.id):
                raise
        return self._exists(job.id)

    def claim(self, wanted: Callable[[Job], bool]) -> list[Job]:
        """Become the owner of the orphaned jobs that can run again and are `wanted`, oldest first."""

        def due(job: Job) -> bool:
            return not job.ended and not _exhausted(job) and wanted(job)

        found = [job.id for job in self._orphans() if due(job)]
        claimed: list[Job] = []
        try:
            if found:
                with self.file_store.changing():
                    for id in found:
                        with self.file_store.skipping():
                            claimed += filter(None, [self._take(id, due)])
        except BaseException:
            for job in claimed:
                self._unlock(job.id)
            raise
        return claimed

    def update(self, job: Job) -> bool:
        """False if it has been deleted."""
        with self.file_store.failing("written"), suppress(FileNotFoundError):
            _write(self._folder(job.id), job)
            return True
        return False

    def requeue(self, job: Job) -> bool:
        """Discard an attempt's work, as far as the disk allows. False if it has been deleted."""
        with suppress(OSError):
            self.video(job.id).unlink(missing_ok=True)
        with suppress(StorageError):
            return self.update(_queued(job))
        return True

    def release(self, job: Job) -> bool:
        """Leave it to the next server, unless it has ended. False if it has been deleted."""
        if job.id not in self._locks or job.id in self._unwritten:
            return True
        try:
            self._touch(job.id)
            return self.requeue(job)
        finally:
            self._unlock(job.id)

    def complete(self, job: Job) -> bool:
        """Its `video` is written. False if it has been deleted."""
        with self.file_store.failing("written"), suppress(FileNotFoundError):
            sync(video := self.video(job.id))
            sync(video.parent)
            size, sha256 = video.stat().st_size, checksum(video)
            self._end(replace(job, status="completed", progress=100, file_size=size, sha256=sha256))
            return True
        return False

    def fail(self, job: Job, failure: Failure) -> bool:
        """False if it has been deleted. A disk that takes no more is no error here: `sweep` tries again."""
        job = replace(job, status="failed", error=failure)
        try:
            self.video(job.id).unlink(missing_ok=True)
            self._end(job)
        except FileNotFoundError:
            self._unlock(job.id)
            return False
        except OSError:
            self._unwritten[job.id] = job
        return True

    def delete(self, id: str) -> bool:
        """The server that runs it finds out at its next `update`."""
        with suppress(DamagedError):  # Taking the lock would create the folder.
            if not ID.fullmatch(id) or (job := self._read(id)) is None or job.expired:
                return False
        with self.file_store.changing():
            self.file_store.remove(self._folder(id))
        return True

    def sweep(self, runs_here: Callable[[Job], bool] = lambda _: True) -> None:
        """Remove what has expired and what a kill has left, and fail the orphans that will not run again.

        One that this server cannot run fails only when it has had no owner for as long as results are kept.
        """

        def due(job: Job) -> bool:
            if job.ended:
                return (self._folder(job.id) / _LOCK).exists()
            if job.request is None or _exhausted(job):
                return True
            return not runs_here(job) and self._orphaned_s(job.id) > job.request.ttl_s

        for id in list(self._locks):
            self._touch(id)
        expired, orphans = [], []
        for id in self._ids():
            with self.file_store.skipping(), self.file_store.reading(self._folder(id)):
                if (job := self._read(id)) and job.expired:
                    expired.append(id)
                elif job and due(job) and not self._owned(self._folder(id)):
                    orphans.append(id)
        left = [name for name in self.file_store.names() if name.endswith((self.file_store.part, _NEW))]
        if expired or orphans or left or self._unwritten:
            with self.file_store.changing():
                for id in expired:
                    self.file_store.remove(self._folder(id))
                for name in left:
                    if name.endswith(_NEW) and not self._owned(self.file_store.folder / name):
                        self.file_store.remove(self.file_store.folder / name)
                for job in list(self._unwritten.values()):
                    self.fail(job, job.error or _STOPPED)
                for id in orphans:
                    with self.file_store.skipping():
                        if (job := self._take(id, due)) and job.ended:
                            self._tidy(id)
                        elif job:
                            self.fail(job, cause := _exhausted(job) or _unclaimed(job))
                            logger.warning("The job %s failed: %r", id, cause.message)

    def _folder(self, id: str) -> Path:
        if not ID.fullmatch(id):
            raise ValueError(f"{id!r} is not a job's id")
        return self.file_store.folder / id

    def _ids(self) -> list[str]:
        return [name for name in self.file_store.names() if ID.fullmatch(name)]

    def _exists(self, id: str) -> bool:
        with self.file_store.reading(folder := self._folder(id)):
            return bool(folder.lstat())
        return False

    def _read(self, id: str) -> Job | None:
        folder = self._folder(id)
        for _ in range(2):  # The folder may have been renamed into place just now.
            with self.file_store.reading(folder), (folder / _RECORD).open("rb") as file:
                job = self.file_store.decode(folder, file.read(_LONGEST_RECORD), Job, _RECORD)
                if job.id != id:
                    raise self.file_store.damaged(folder, f"it holds the job {job.id[:64]!r}, and must have that name")
                return job
            if not self._exists(id):
                return None
        raise self.file_store.damaged(folder, f"it has no {_RECORD}")

    def _current(self, id: str) -> Job | None:
        """Its record, corrected for what its last owner could not write."""
        job = self._read(id)
        if job and not job.ended and not self._owned(self._folder(id)):
            job = self._read(id)  # It may have ended in between.
            if job and not job.ended:
                failure = _exhausted(job)
                return replace(job, status="failed", error=failure) if failure else _queued(job)
        return job and self._unwritten.get(id, job)

    def _verify(self, path: Path, size: int | None, sha256: str | None, reread: bool) -> None:
        with self.file_store.reading(folder := path.parent), path.open("rb") as file:
            if (found := os.fstat(file.fileno()).st_size) != size:
                raise self.file_store.damaged(folder, f"its {path.name} has {found} bytes of {size}")
            if sha256 is not None and self.file_store.checksum(path, file, reread) != sha256:
                raise self.file_store.damaged(folder, f"its {path.name} does not match its checksum")
            return
        if self._exists(folder.name):
            raise self.file_store.damaged(folder, f"it has no {path.name}")
        raise DamagedError(f"{folder.name} has been deleted")

    def _orphans(self) -> Iterator[Job]:
        ids = set(self._ids())
        self._settled &= ids
        for id in sorted(ids - self._settled - set(self._locks)):
            with self.file_store.skipping():
                if not self._owned(self._folder(id)) and (job := self._read(id)):
                    if job.ended:
                        self._settled.add(id)
                    else:
                        yield job

    def _take(self, id: str, due: Callable[[Job], bool]) -> Job | None:
        """The caller holds the shelf's lock, so no other server can become the owner meanwhile."""
        with self.file_store.failing("written"), suppress(FileNotFoundError):
            if not self._owned(folder := self._folder(id)) and (job := self._read(id)) and due(job):
                self._lock(id, folder)
                return job
        return None

    def _owned(self, folder: Path) -> bool:
        with self.file_store.reading(folder), (folder / _LOCK).open("rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _lock(self, id: str, folder: Path) -> None:
        self._locks[id] = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(self._locks[id], fcntl.LOCK_EX)  # It waits only for a glance by `_owned`.
        except OSError:
            self._unlock(id)
            raise

    def _unlock(self, id: str) -> None:
        self._unwritten.pop(id, None)
        if (lock := self._locks.pop(id, None)) is not None:
            os.close(lock)

    def _touch(self, id: str) -> None:
        with suppress(OSError):
            os.utime(self._folder(id) / _LOCK)

    def _orphaned_s(self, id: str) -> float:
        with self.file_store.reading(folder := self._folder(id)):
            return time.time() - (folder / _LOCK if (folder / _LOCK).exists() else folder).stat().st_mtime
        return 0.0

    def _end(self, job: Job) -> None:
        now = time.time()
        expires_at = math.ceil(now + (job.request.ttl_s if job.request else self._limits.stored_video_ttl_s))
        _write(self._folder(job.id), replace(job, completed_at=int(now), expires_at=expires_at, request=None))
        self._tidy(job.id)

    def _tidy(self, id: str) -> None:
        """The lock file goes last: while it is there, `sweep` knows that this did not get to its end."""
        with suppress(OSError):
            for path in (*self._folder(id).glob(f"{_REFERENCE}*"), self._folder(id) / _LOCK):
                path.unlink()
        self._unlock(id)

    def _lack(self, new_job: bool) -> str | None:
        """References count only against a new job. Otherwise they could keep their own job from ever freeing them."""
        most, most_bytes = self._limits.max_stored_videos, self._limits.max_stored_video_bytes
        folders = [
            self.file_store.folder / name for name in self.file_store.names() if ID.fullmatch(name.removesuffix(_NEW))
        ]
        if new_job and len(folders) >= most:
            return f"{len(folders)} video jobs are stored, and limits.max_stored_videos is {most}"
        size = sum(_size(folder / _VIDEO) or 0 for folder in folders)
        size += sum(map(_reference_bytes, folders)) if new_job else 0
        if size >= most_bytes:
            return f"the stored video jobs take {size} bytes, and limits.max_stored_video_bytes is {most_bytes}"
        return None


def _queued(job: Job) -> Job:
    return replace(job, status="queued", progress=0)


def _exhausted(job: Job) -> Failure | None:
    """Why an orphaned job cannot run again."""
    if job.request is None:
        return _STOPPED
    if job.attempts >= MAX_ATTEMPTS:
        cause = f"the job was begun {job.attempts} times, and its server or worker was lost each time"
        return Failure("interrupted", f"{cause}; it may need more memory than there is")
    return None


def _unclaimed(job: Job) -> Failure:
    assert job.request is not None
    cause = f"no server that can run this job, with {job.request.checkpoint}, came back for it"
    return Failure("interrupted", f"{cause} in {job.request.ttl_s:g} s; send it again")


def _write(folder: Path, job: Job) -> None:
    write_atomically(folder / _RECORD, folder / _RECORD_PART, [msgspec.json.encode(job), b"\n"])
    sync(folder)


def _reference_bytes(folder: Path) -> int:
    total = index = 0
    while (size := _size(folder / f"{_REFERENCE}{index}")) is not None:
        total, index = total + size, index + 1
    return total


def _size(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_size
    return None
