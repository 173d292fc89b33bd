"""Video jobs on disk. Each is a folder with a JSON record, the references and the MP4.

Later releases must read this layout, which docs/reference/storage.md defines. A folder is created and removed by a
rename. Only the server that owns a job (see `locks.py`) writes its record.
"""

import logging
import math
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from omnirt.config.schema import Limits
from omnirt.errors import StorageError
from omnirt.services.storage import DamagedError, FileStore, checksum, sync, write_record
from omnirt.services.videos.job import MAX_ATTEMPTS, VERSION, JobFailure, VideoJob, placeholder
from omnirt.services.videos.locks import LOCK_FILE, JobLocks

logger = logging.getLogger(__name__)

JOB_ID = re.compile("video_[0-9a-f]{32}")
_RECORD, _RECORD_PART = "job.json", "job.part"
_VIDEO, _REFERENCE = "video.mp4", "reference-"
_STAGING = ".video-new"  # the suffix of a folder that is being filled
_MAX_RECORD_BYTES = 2**26
_STOPPED = JobFailure("interrupted", "the server stopped before this job had ended; send it again")


class JobStore:
    """The stored jobs. Every method blocks. Those that return a bool return False if the job has been deleted."""

    def __init__(self, data_dir: Path, limits: Limits) -> None:
        self.file_store = FileStore(data_dir, "video", VERSION)
        self._limits = limits
        self._locks = JobLocks(self.file_store)
        self._unwritten: dict[str, VideoJob] = {}  # failed jobs whose record could not be written; they stay locked
        self._ended_ids: set[str] = set()  # ended and unlocked jobs, which `claim` need not read again

    def video_path(self, id: str) -> Path:
        return self._folder(id) / _VIDEO

    def reference_path(self, id: str, index: int) -> Path:
        return self._folder(id) / f"{_REFERENCE}{index}"

    def find(self, id: str, reread: bool = False) -> VideoJob | None:
        """A damaged job is returned as failed. `reread` verifies the video even if it looks unchanged."""
        job = None
        try:
            job = self._read_current(id) if JOB_ID.fullmatch(id) else None
            if job is None or job.expired:
                return None
            if job.status == "completed":
                self._verify(self.video_path(id), job.file_size, job.sha256, reread)
        except DamagedError as error:
            if not self._exists(id):  # It was deleted just now.
                return None
            return replace(job or placeholder(id), status="failed", error=JobFailure("damaged", error.cause))
        return job

    def listing(self, after: str | None = None, newest_first: bool = False) -> Iterator[VideoJob]:
        for id in sorted(self._ids(), reverse=newest_first):
            if after is None or (id < after if newest_first else id > after):
                with self.file_store.skip_unusable():
                    if job := self.find(id):
                        yield job

    def create(self, job: VideoJob, references: Sequence[Path] = ()) -> None:
        """Store a job and move `references` into it. This store owns it until `complete`, `fail` or `release`."""
        folder = self._folder(job.id)
        staging = folder.with_suffix(_STAGING)
        if self._limit_reached(new_job=True):
            self.sweep()
        try:
            with self.file_store.locked():
                self.check_capacity(new_job=True)
                staging.mkdir()
                self._locks.acquire(job.id, staging)
            with self.file_store.translate_errors():  # Outside the lock, since a copy can take long.
                for index, path in enumerate(references):
                    stored = staging / f"{_REFERENCE}{index}"
                    shutil.move(path, stored, shutil.copyfile)
                    sync(stored)
                _write(staging, job)
                staging.rename(folder)
                sync(folder.parent)
        except BaseException:
            with suppress(OSError):  # The client gets an error, so no server may resume the job.
                folder.rename(staging)
            shutil.rmtree(staging, ignore_errors=True)
            self._unlock(job.id)
            raise

    def check_capacity(self, new_job: bool = False) -> None:
        if cause := self._limit_reached(new_job):
            raise StorageError(f"{cause}; delete some jobs, or wait until they expire")

    def check_references(self, job: VideoJob) -> bool:
        try:
            for index, reference in enumerate(job.request.references if job.request else ()):
                self._verify(self.reference_path(job.id, index), reference.file_size, reference.sha256, reread=True)
        except DamagedError:
            if self._exists(job.id):
                raise
        return self._exists(job.id)

    def claim(self, can_run: Callable[[VideoJob], bool]) -> list[VideoJob]:
        """Take ownership of the orphaned jobs that can run again and pass `can_run`, oldest first."""

        def due(job: VideoJob) -> bool:
            return not job.ended and not _unrecoverable(job) and can_run(job)

        found = [job.id for job in self._orphans() if due(job)]
        claimed: list[VideoJob] = []
        try:
            if found:
                with self.file_store.locked():
                    for id in found:
                        with self.file_store.skip_unusable():
                            if job := self._acquire_orphan(id, due):
                                claimed.append(job)
        except BaseException:
            for job in claimed:
                self._unlock(job.id)
            raise
        return claimed

    def update(self, job: VideoJob) -> bool:
        with self.file_store.translate_errors(), suppress(FileNotFoundError):
            _write(self._folder(job.id), job)
            return True
        return False

    def requeue(self, job: VideoJob) -> bool:
        """Discard an attempt's work, as far as the disk allows."""
        with suppress(OSError):
            self.video_path(job.id).unlink(missing_ok=True)
        with suppress(StorageError):
            return self.update(_as_queued(job))
        return True

    def release(self, job: VideoJob) -> bool:
        """Give up ownership, and leave an unfinished job to the next server."""
        if job.id not in self._locks.held or job.id in self._unwritten:
            return True
        try:
            self._locks.touch(job.id)
            return self.requeue(job)
        finally:
            self._unlock(job.id)

    def complete(self, job: VideoJob) -> bool:
        """Mark a job as completed, once its video has been written."""
        with self.file_store.translate_errors(), suppress(FileNotFoundError):
            video = self.video_path(job.id)
            sync(video)
            sync(video.parent)
            size, sha256 = video.stat().st_size, checksum(video)
            self._write_final(replace(job, status="completed", progress=100, file_size=size, sha256=sha256))
            return True
        return False

    def fail(self, job: VideoJob, failure: JobFailure) -> bool:
        """Mark a job as failed. If the record cannot be written, `sweep` tries again."""
        job = replace(job, status="failed", error=failure)
        try:
            self.video_path(job.id).unlink(missing_ok=True)
            self._write_final(job)
        except FileNotFoundError:
            self._unlock(job.id)
            return False
        except OSError:
            self._unwritten[job.id] = job
        return True

    def delete(self, id: str) -> bool:
        """A server that is running the job finds out at its next `update`."""
        with suppress(DamagedError):  # Taking the lock would create the folder.
            if not JOB_ID.fullmatch(id) or (job := self._read(id)) is None or job.expired:
                return False
        with self.file_store.locked():
            self.file_store.remove(self._folder(id))
        return True

    def sweep(self, can_run: Callable[[VideoJob], bool] = lambda _: True) -> None:
        """Apply retention: remove expired jobs and the debris of killed servers, and fail orphans that cannot run.

        An orphan that only this server cannot run is failed once it has had no owner for its whole TTL.
        """

        def due(job: VideoJob) -> bool:
            if job.ended:
                return (self._folder(job.id) / LOCK_FILE).exists()
            if job.request is None or _unrecoverable(job):
                return True
            return not can_run(job) and self._locks.seconds_orphaned(self._folder(job.id)) > job.request.ttl_s

        for id in list(self._locks.held):
            self._locks.touch(id)
        expired, orphans = [], []
        for id in self._ids():
            with self.file_store.skip_unusable(), self.file_store.reading(self._folder(id)):
                if (job := self._read(id)) and job.expired:
                    expired.append(id)
                elif job and due(job) and not self._locks.has_owner(self._folder(id)):
                    orphans.append(id)
        debris = [name for name in self.file_store.names() if name.endswith((self.file_store.part, _STAGING))]
        if expired or orphans or debris or self._unwritten:
            with self.file_store.locked():
                for id in expired:
                    self.file_store.remove(self._folder(id))
                for name in debris:
                    if name.endswith(_STAGING) and not self._locks.has_owner(self.file_store.folder / name):
                        self.file_store.remove(self.file_store.folder / name)
                for job in list(self._unwritten.values()):
                    self.fail(job, job.error or _STOPPED)
                for id in orphans:
                    with self.file_store.skip_unusable():
                        if (job := self._acquire_orphan(id, due)) and job.ended:
                            self._clean_up(id)
                        elif job:
                            failure = _unrecoverable(job) or _unclaimed_failure(job)
                            self.fail(job, failure)
                            logger.warning("The job %s failed: %r", id, failure.message)

    def _folder(self, id: str) -> Path:
        if not JOB_ID.fullmatch(id):
            raise ValueError(f"{id!r} is not a job's id")
        return self.file_store.folder / id

    def _ids(self) -> list[str]:
        return [name for name in self.file_store.names() if JOB_ID.fullmatch(name)]

    def _exists(self, id: str) -> bool:
        with self.file_store.reading(folder := self._folder(id)):
            return bool(folder.lstat())
        return False

    def _read(self, id: str) -> VideoJob | None:
        folder = self._folder(id)
        for _ in range(2):  # The folder may have been renamed into place just now.
            with self.file_store.reading(folder), (folder / _RECORD).open("rb") as file:
                job = self.file_store.decode(folder, file.read(_MAX_RECORD_BYTES), VideoJob, _RECORD)
                if job.id != id:
                    raise self.file_store.damaged(folder, f"it holds the job {job.id[:64]!r}, and must have that name")
                return job
            if not self._exists(id):
                return None
        raise self.file_store.damaged(folder, f"it has no {_RECORD}")

    def _read_current(self, id: str) -> VideoJob | None:
        """Read a record, and correct it for what its last owner could not write."""
        job = self._read(id)
        if job and not job.ended and not self._locks.has_owner(self._folder(id)):
            job = self._read(id)  # It may have ended in between.
            if job and not job.ended:
                failure = _unrecoverable(job)
                return replace(job, status="failed", error=failure) if failure else _as_queued(job)
        return job and self._unwritten.get(id, job)

    def _verify(self, path: Path, size: int | None, sha256: str | None, reread: bool) -> None:
        with self.file_store.reading(folder := path.parent), path.open("rb") as file:
            self.file_store.verify(folder, file, path.name, size, sha256, reread)
            return
        if self._exists(folder.name):
            raise self.file_store.damaged(folder, f"it has no {path.name}")
        raise DamagedError(f"{folder.name} has been deleted")

    def _orphans(self) -> Iterator[VideoJob]:
        ids = set(self._ids())
        self._ended_ids &= ids
        for id in sorted(ids - self._ended_ids - set(self._locks.held)):
            with self.file_store.skip_unusable():
                if not self._locks.has_owner(self._folder(id)) and (job := self._read(id)):
                    if job.ended:
                        self._ended_ids.add(id)
                    else:
                        yield job

    def _acquire_orphan(self, id: str, due: Callable[[VideoJob], bool]) -> VideoJob | None:
        """Lock a job if it is still an orphan and `due`. The caller holds the store's lock, which makes this atomic."""
        with self.file_store.translate_errors(), suppress(FileNotFoundError):
            if not self._locks.has_owner(folder := self._folder(id)) and (job := self._read(id)) and due(job):
                self._locks.acquire(id, folder)
                return job
        return None

    def _unlock(self, id: str) -> None:
        self._unwritten.pop(id, None)
        self._locks.release(id)

    def _write_final(self, job: VideoJob) -> None:
        now = time.time()
        expires_at = math.ceil(now + (job.request.ttl_s if job.request else self._limits.stored_video_ttl_s))
        _write(self._folder(job.id), replace(job, completed_at=int(now), expires_at=expires_at, request=None))
        self._clean_up(job.id)

    def _clean_up(self, id: str) -> None:
        """Remove an ended job's references, and last its lock file, by which `sweep` finds an unfinished cleanup."""
        with suppress(OSError):
            for path in (*self._folder(id).glob(f"{_REFERENCE}*"), self._folder(id) / LOCK_FILE):
                path.unlink()
        self._unlock(id)

    def _limit_reached(self, new_job: bool) -> str | None:
        """Name the limit that is reached. References count only against a new job, or they could block their own."""
        max_jobs, max_bytes = self._limits.max_stored_videos, self._limits.max_stored_video_bytes
        names = (name for name in self.file_store.names() if JOB_ID.fullmatch(name.removesuffix(_STAGING)))
        folders = [self.file_store.folder / name for name in names]
        if new_job and len(folders) >= max_jobs:
            return f"{len(folders)} video jobs are stored, and limits.max_stored_videos is {max_jobs}"
        size = sum(_file_size(folder / _VIDEO) or 0 for folder in folders)
        size += sum(map(_reference_bytes, folders)) if new_job else 0
        if size >= max_bytes:
            return f"the stored video jobs take {size} bytes, and limits.max_stored_video_bytes is {max_bytes}"
        return None


def _as_queued(job: VideoJob) -> VideoJob:
    return replace(job, status="queued", progress=0)


def _unrecoverable(job: VideoJob) -> JobFailure | None:
    """The reason why an orphaned job cannot run again, if there is one."""
    if job.request is None:
        return _STOPPED
    if job.attempts >= MAX_ATTEMPTS:
        cause = f"the job was started {job.attempts} times, and its server or worker was lost each time"
        return JobFailure("interrupted", f"{cause}; it may need more memory than there is")
    return None


def _unclaimed_failure(job: VideoJob) -> JobFailure:
    assert job.request is not None
    cause = f"no server that can run this job, with {job.request.checkpoint}, came back for it"
    return JobFailure("interrupted", f"{cause} in {job.request.ttl_s:g} s; send it again")


def _write(folder: Path, job: VideoJob) -> None:
    write_record(folder / _RECORD, folder / _RECORD_PART, job)
    sync(folder)


def _reference_bytes(folder: Path) -> int:
    total = index = 0
    while (size := _file_size(folder / f"{_REFERENCE}{index}")) is not None:
        total, index = total + size, index + 1
    return total


def _file_size(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_size
    return None
