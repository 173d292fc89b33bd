"""Video jobs on disk, a folder each: a JSON record, and the MP4. Every call blocks.

Later releases must open what this writes; docs/operations.md defines it. A folder comes and goes by a rename. The
server that runs a job locks a file in it, which the kernel unlocks however that server ends: so anyone can tell a live
job from an abandoned one, without a clock and without writing.
"""

import fcntl
import math
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from omnirt.config.schema import Limits
from omnirt.engine.shelf import Shelf, Versioned, sync, write_whole
from omnirt.errors import InvalidRequestError, StorageError

VERSION = 1
ID = re.compile("video_[0-9a-f]{32}")
_RECORD, _RECORD_PART, _VIDEO, _LOCK = "job.json", "job.part", "video.mp4", "lock"
_LONGEST_RECORD = 2**26


class Failure(msgspec.Struct, frozen=True):
    code: str
    message: str


class Job(Versioned, frozen=True):
    id: str
    created_at: int
    model: str
    prompt: str
    seed: int
    size: str
    seconds: str
    num_frames: int
    fps: float
    num_inference_steps: int
    status: Literal["queued", "in_progress", "completed", "failed"] = "queued"
    progress: int = 0
    completed_at: int | None = None
    expires_at: int | None = None
    file_size: int | None = None
    error: Failure | None = None

    @property
    def ended(self) -> bool:
        return self.status in ("completed", "failed")

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()


ABANDONED = Failure("interrupted", "the server stopped before this job had ended; send it again")


def new_id() -> str:
    """Ids sort by age, so a list can go on after a job that is gone."""
    return f"video_{time.time_ns():016x}{secrets.token_hex(8)}"


class JobStore:
    def __init__(self, data_dir: Path, limits: Limits) -> None:
        self.shelf = Shelf(data_dir, "video", VERSION)
        self._limits = limits
        self._locks: dict[str, int] = {}  # of the jobs that this store has created and not ended
        self._unwritten: dict[str, Failure] = {}  # causes that the disk would not take

    def video(self, id: str) -> Path:
        return self._folder(id) / _VIDEO

    def find(self, id: str) -> Job | None:
        job = self._read(id) if ID.fullmatch(id) else None
        if job and not job.ended and not self._owned(id):
            job = self._read(id)  # It may have ended in between.
            if job and not job.ended:
                return replace(job, status="failed", error=self._unwritten.get(id, ABANDONED))
        return None if job is None or job.expired else job

    def listing(self, after: str | None = None, newest_first: bool = False) -> Iterator[Job]:
        """Those that can be read."""
        for id in sorted(self._ids(), reverse=newest_first):
            if after is None or (id < after if newest_first else id > after):
                with suppress(InvalidRequestError):
                    if job := self.find(id):
                        yield job

    def create(self, job: Job) -> None:
        """It is live until `complete` or `fail`, or until this process ends."""
        folder = self._folder(job.id)
        part = folder.with_suffix(self.shelf.part)
        if self._lack(1):
            self.sweep()
        try:
            with self.shelf.changing():
                self.check_room(1)
                part.mkdir()
                self._locks[job.id] = os.open(part / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
                fcntl.flock(self._locks[job.id], fcntl.LOCK_EX)
                _write(part, job)
                part.rename(folder)
        except BaseException:
            shutil.rmtree(part, ignore_errors=True)
            self._release(job.id)
            raise

    def check_room(self, more: int = 0) -> None:
        if lack := self._lack(more):
            raise StorageError(f"{lack}; delete some jobs, or wait until they expire")

    def update(self, job: Job) -> bool:
        """False if it has been deleted."""
        with self.shelf.failing("written"), suppress(FileNotFoundError):
            _write(self._folder(job.id), job)
            return True
        return False

    def complete(self, job: Job) -> bool:
        """Its `video` is written. False if it has been deleted."""
        with self.shelf.failing("written"), suppress(FileNotFoundError):
            sync(video := self.video(job.id))
            sync(video.parent)
            _write(video.parent, self._ended(replace(job, status="completed", progress=100, file_size=_size(video))))
            self._release(job.id)
            return True
        return False

    def fail(self, job: Job, failure: Failure) -> bool:
        """False if it has been deleted. A disk that takes no more is no error here: `sweep` tries again."""
        try:
            if (found := self._read(job.id)) and found.ended:  # A cancel or a sweep came too late.
                return True
            self.video(job.id).unlink(missing_ok=True)
            _write(self._folder(job.id), self._ended(replace(job, status="failed", error=failure)))
            self._unwritten.pop(job.id, None)
        except FileNotFoundError:
            return False
        except OSError:
            self._unwritten[job.id] = failure
        except InvalidRequestError:  # It is logged, and left as it is.
            pass
        finally:
            self._release(job.id)
        return True

    def delete(self, id: str) -> bool:
        """The server that runs it finds out at its next `update`."""
        if self.find(id) is None:  # Taking the lock would create the folder.
            return False
        with self.shelf.changing():
            self._remove(id)
        return True

    def sweep(self) -> None:
        """Remove what has expired and what a kill has left, and record that abandoned jobs have failed."""
        due = []
        for id in self._ids():
            with suppress(InvalidRequestError):
                if (job := self._read(id)) and (job.expired or not (job.ended or self._owned(id))):
                    due.append(job)
        if due or any(name.endswith(self.shelf.part) for name in self.shelf.names()):
            with self.shelf.changing():
                for job in due:
                    if job.expired:
                        self._remove(job.id)
                    else:
                        self.fail(job, self._unwritten.get(job.id, ABANDONED))

    def _folder(self, id: str) -> Path:
        if not ID.fullmatch(id):
            raise ValueError(f"{id!r} is not a job's id")
        return self.shelf.folder / id

    def _ids(self) -> list[str]:
        return [name for name in self.shelf.names() if ID.fullmatch(name)]

    def _read(self, id: str) -> Job | None:
        folder, wanted = self._folder(id), _RECORD
        with self.shelf.reading(folder), (folder / _RECORD).open("rb") as file:
            job, wanted = self.shelf.decode(folder, file.read(_LONGEST_RECORD), Job, _RECORD), _VIDEO
            if job.id != id:
                raise self.shelf.unreadable(folder, f"holds the job {job.id[:64]!r}, and must have that name")
            if job.status == "completed" and (size := (folder / _VIDEO).stat().st_size) != job.file_size:
                raise self.shelf.unreadable(folder, f"is damaged: its video has {size} bytes of {job.file_size}")
            return job
        if folder.exists():
            raise self.shelf.unreadable(folder, f"is damaged: it has no {wanted}")
        return None

    def _owned(self, id: str) -> bool:
        with self.shelf.reading(folder := self._folder(id)), (folder / _LOCK).open("rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _release(self, id: str) -> None:
        with suppress(OSError):
            (self._folder(id) / _LOCK).unlink()
        if id in self._locks:
            os.close(self._locks.pop(id))

    def _remove(self, id: str) -> None:
        folder = self._folder(id)
        with suppress(FileNotFoundError):
            part = folder.rename(folder.with_suffix(self.shelf.part))
            sync(folder.parent)  # Or a power cut could bring the job back without its files.
            shutil.rmtree(part, ignore_errors=True)
        self._unwritten.pop(id, None)

    def _ended(self, job: Job) -> Job:
        now = time.time()
        return replace(job, completed_at=int(now), expires_at=math.ceil(now + self._limits.stored_video_ttl_s))

    def _lack(self, more: int) -> str | None:
        ids, most, most_bytes = self._ids(), self._limits.max_stored_videos, self._limits.max_stored_video_bytes
        if more and len(ids) + more > most:
            return f"{len(ids)} video jobs are stored, and limits.max_stored_videos is {most}"
        if (size := sum(_size(self.video(id)) for id in ids)) >= most_bytes:
            return f"the stored videos take {size} bytes, and limits.max_stored_video_bytes is {most_bytes}"
        return None


def _write(folder: Path, job: Job) -> None:
    write_whole(folder / _RECORD, folder / _RECORD_PART, [msgspec.json.encode(job), b"\n"])
    sync(folder)


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0
