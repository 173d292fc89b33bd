"""A request's place among the videos that are waiting, and the references that it holds on disk meanwhile."""

import uuid
from contextlib import AbstractContextManager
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
    """`async with` opens it for an upload, whose bytes count at once. It joins the queue only by `take` or `hold`.

    So a client that is slow to send its request keeps nobody out of the queue.
    """

    def __init__(self, places: set["JobReservation"], limits: Limits, policy: UrlPolicy, held: int = 0) -> None:
        self.held = held  # bytes
        self._places, self._limits, self._policy = places, limits, policy
        self._sizes: dict[Path, int] = {}
        self._scratch: Scratch | None = None
        self._queued = False

    async def __aenter__(self) -> Self:
        self._check_room()  # Nobody should upload in vain.
        self._places.add(self)
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            if self._scratch:
                await to_thread_shielded(self._scratch.close)
        finally:
            self.leave()

    def take(self) -> None:
        """Join the queue, if it has room."""
        if not self._queued:
            self._check_room()
            self.hold()

    def hold(self) -> None:
        """Join the queue even if it is full, as a job does that was accepted before."""
        self._queued = True
        self._places.add(self)

    def leave(self) -> None:
        self._queued = False
        self._places.discard(self)

    def _check_room(self) -> None:
        if sum(place._queued for place in self._places) >= (most := self._limits.max_queued_videos):
            raise OverloadedError(f"the server already holds its limit of {most} videos to make; try again later")

    def new_path(self) -> Path:
        with temporary_files():
            self._scratch = self._scratch or Scratch()
        return self._scratch.path / uuid.uuid4().hex

    async def new_reference(self, param: str, data: bytes = b"") -> Path:
        if len(self._sizes) >= (most := self._limits.max_media_items):
            raise InvalidRequestError(f"a request may have {most} references", param, "limit_exceeded")
        self._sizes[path := self.new_path()] = 0
        await self.extend(path, param, data)
        return path

    async def extend(self, path: Path, param: str, data: bytes) -> None:
        def append() -> None:
            with temporary_files(), path.open("ab") as file:
                file.write(data)

        limits, others = self._limits, sum(place.held for place in self._places) - self.held
        self._sizes[path] += len(data)
        self.held += len(data)
        if self._sizes[path] > (most := limits.max_reference_bytes):
            cause = f"the file is larger than the limit of {most} bytes (limits.max_reference_bytes)"
            raise InvalidRequestError(cause, param, "too_large")
        for key in ("max_video_request_bytes", "max_queued_reference_bytes"):
            if self.held > (most := getattr(limits, key)):
                cause = f"the references together exceed the limit of {most} bytes (limits.{key})"
                raise InvalidRequestError(cause, param, "too_large")
        if others + self.held > (most := limits.max_queued_reference_bytes):
            raise OverloadedError(f"other videos' references take {others} of the {most} bytes; try again later")
        await to_thread_shielded(append)

    async def fetch(self, param: str, url: str) -> Path:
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


def temporary_files() -> AbstractContextManager[None]:
    return io_errors("the server's temporary folder cannot be written", "mend that, or set TMPDIR")
