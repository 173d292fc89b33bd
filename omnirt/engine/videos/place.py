"""A request's place among the videos that are waiting, and the references that it holds on disk meanwhile."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from omnirt.config.schema import Limits
from omnirt.engine.conversation import about
from omnirt.errors import InvalidRequestError, OverloadedError, StorageError
from omnirt.media.fetch import UrlPolicy, fetch
from omnirt.scratch import Scratch
from omnirt.unbroken import in_thread


class Place:
    """It is taken by `async with`, before an upload is read, and given up once all who entered it have left."""

    def __init__(self, taken: set["Place"], limits: Limits, policy: UrlPolicy) -> None:
        self.held = 0  # bytes
        self._taken, self._limits, self._policy = taken, limits, policy
        self._sizes: dict[Path, int] = {}
        self._scratch: Scratch | None = None
        self._entered = 0

    async def __aenter__(self) -> Self:
        if self not in self._taken and len(self._taken) >= (most := self._limits.max_queued_videos):
            raise OverloadedError(f"the server already holds its limit of {most} videos to make; try again later")
        self._taken.add(self)
        self._entered += 1
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._entered -= 1
        if not self._entered:
            try:
                if self._scratch:
                    await in_thread(self._scratch.close)
            finally:
                self._taken.discard(self)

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

        limits, others = self._limits, sum(place.held for place in self._taken) - self.held
        self._sizes[path] += len(data)
        self.held += len(data)
        if self._sizes[path] > (most := limits.max_reference_bytes):
            raise InvalidRequestError(f"the file is larger than the limit of {most} bytes", param, "too_large")
        if self.held > (most := min(limits.max_video_request_bytes, limits.max_queued_reference_bytes)):
            raise InvalidRequestError(f"the references together exceed the limit of {most} bytes", param, "too_large")
        if others + self.held > (most := limits.max_queued_reference_bytes):
            raise OverloadedError(f"other videos' references take {others} of the {most} bytes; try again later")
        await in_thread(append)

    async def fetch(self, param: str, url: str) -> Path:
        path, limits = await self.new_reference(param), self._limits
        with about(param):
            data = await fetch(
                url, policy=self._policy, max_bytes=limits.max_reference_bytes, timeout_s=limits.fetch_timeout_s
            )
        await self.extend(path, param, data)
        return path


@contextmanager
def temporary_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"the server's temporary folder cannot be written: {error.strerror or error}"
        raise StorageError(f"{cause}; mend that, or set TMPDIR") from error
