"""The video queue: `JobReservation` limits what may wait in it, and `SlotQueue` decides what runs next."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Self

from omnirt.config.schema import Limits
from omnirt.engine.requests.validation import error_param
from omnirt.errors import InvalidRequestError, OverloadedError
from omnirt.media.fetch import UrlPolicy, fetch
from omnirt.scratch import Scratch
from omnirt.services.storage import io_errors
from omnirt.shielding import to_thread_shielded


class JobReservation:
    """A request's place in the queue, and its reference files on disk.

    Inside `async with`, uploaded bytes count against the limits at once. The request counts against the queue's length
    only once it is enqueued, so a slow upload keeps nobody out.
    """

    def __init__(
        self, reservations: set["JobReservation"], limits: Limits, policy: UrlPolicy, num_bytes: int = 0
    ) -> None:
        self.num_bytes = num_bytes
        self._reservations, self._limits, self._policy = reservations, limits, policy
        self._sizes: dict[Path, int] = {}
        self._scratch: Scratch | None = None
        self._queued = False

    async def __aenter__(self) -> Self:
        self._check_capacity()  # Reject before the upload, if the queue is full already.
        self._reservations.add(self)
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            if self._scratch:
                await to_thread_shielded(self._scratch.close)
        finally:
            self.release()

    def enqueue(self) -> None:
        """Join the queue, or raise if it is full."""
        if not self._queued:
            self._check_capacity()
            self.force_enqueue()

    def force_enqueue(self) -> None:
        """Join the queue even if it is full. This is for a job that has been accepted before."""
        self._queued = True
        self._reservations.add(self)

    def release(self) -> None:
        self._queued = False
        self._reservations.discard(self)

    def _check_capacity(self) -> None:
        if sum(other._queued for other in self._reservations) >= (limit := self._limits.max_queued_videos):
            raise OverloadedError(f"the server already holds its limit of {limit} videos to generate; try again later")

    def new_path(self) -> Path:
        with temp_file_errors():
            self._scratch = self._scratch or Scratch()
        return self._scratch.path / uuid.uuid4().hex

    async def new_reference(self, param: str, data: bytes = b"") -> Path:
        if len(self._sizes) >= (limit := self._limits.max_media_items):
            raise InvalidRequestError(f"a request may have {limit} references", param, "limit_exceeded")
        path = self.new_path()
        self._sizes[path] = 0
        await self.extend(path, param, data)
        return path

    async def extend(self, path: Path, param: str, data: bytes) -> None:
        """Append to a reference file, within the size limits."""

        def append() -> None:
            with temp_file_errors(), path.open("ab") as file:
                file.write(data)

        limits, other_bytes = self._limits, sum(other.num_bytes for other in self._reservations) - self.num_bytes
        self._sizes[path] += len(data)
        self.num_bytes += len(data)
        if self._sizes[path] > (limit := limits.max_reference_bytes):
            cause = f"the file is larger than the limit of {limit} bytes (limits.max_reference_bytes)"
            raise InvalidRequestError(cause, param, "too_large")
        for key in ("max_video_request_bytes", "max_queued_reference_bytes"):
            if self.num_bytes > (limit := getattr(limits, key)):
                cause = f"the references together exceed the limit of {limit} bytes (limits.{key})"
                raise InvalidRequestError(cause, param, "too_large")
        if other_bytes + self.num_bytes > (limit := limits.max_queued_reference_bytes):
            raise OverloadedError(f"other videos' references take {other_bytes} of the {limit} bytes; try again later")
        await to_thread_shielded(append)

    async def fetch(self, param: str, url: str) -> Path:
        """Download a reference file."""
        path, limits = await self.new_reference(param), self._limits
        with error_param(param):
            data = await fetch(
                url,
                policy=self._policy,
                max_bytes=limits.max_reference_bytes,
                timeout_s=limits.fetch_timeout_s,
                limit_key="max_reference_bytes",
            )
        await self.extend(path, param, data)
        return path


def temp_file_errors() -> AbstractContextManager[None]:
    return io_errors("the server's temporary folder cannot be written", "fix that, or set TMPDIR")


class SlotQueue:
    """Gives the stage's slots to the lowest id first, so that a resumed or retried job keeps its position."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._queued: set[str] = set()
        self._running: dict[str, int] = {}  # the slots that each job holds
        self._changed = asyncio.Event()

    @contextmanager
    def queued(self, id: str) -> Iterator[None]:
        """No later video starts while this one is queued and not running."""
        self._queued.add(id)
        try:
            yield
        finally:
            self._queued.remove(id)
            self._notify()

    @asynccontextmanager
    async def running(self, id: str, exclusive: bool = False) -> AsyncIterator[None]:
        """Wait for a slot, or for all of them if `exclusive`. Call it inside `queued`."""
        slots = self._slots if exclusive else 1
        while id != min(self._queued - self._running.keys()) or sum(self._running.values()) + slots > self._slots:
            await self._changed.wait()
        self._running[id] = slots
        self._notify()
        try:
            yield
        finally:
            del self._running[id]
            self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
