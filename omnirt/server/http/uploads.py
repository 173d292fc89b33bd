"""Receives each request body whole, into a temporary file if it is large, before its route sees any of it.

A slow upload therefore holds little memory, and no slot in any queue.
"""

import asyncio
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import IO, Literal

from starlette.types import Message

from omnirt.config.schema import Limits
from omnirt.errors import InvalidRequestError, OverloadedError, StorageError
from omnirt.server.http.connections import ByteQuota
from omnirt.server.http.context import STALLED_S, RequestContext
from omnirt.shielding import to_thread_shielded

_SMALL_BODY_BYTES = 2**20  # It need not touch the disk, and never waits for memory.
_MAX_BUFFERED_BYTES = 32 * 2**20  # by unfinished uploads together
_CHUNK_BYTES = 2**18

BodyKind = Literal["request", "recording", "video"]
_LIMIT_KEYS: dict[BodyKind, str] = {
    "request": "max_request_bytes",
    "recording": "max_recording_bytes",
    "video": "max_video_request_bytes",
}


class UploadBudget:
    """The memory and disk space that all request bodies share."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.buffered = 0
        self.disk_quotas: dict[BodyKind, ByteQuota] = {
            "request": ByteQuota(max(limits.max_upload_bytes, limits.max_request_bytes)),
            "recording": ByteQuota(max(limits.max_queued_recording_bytes, limits.max_recording_bytes)),
            "video": ByteQuota(max(limits.max_queued_reference_bytes, limits.max_video_request_bytes)),
        }
        self._loaded = 0
        self._unloaded = asyncio.Event()

    @asynccontextmanager
    async def reserve_memory(self, size: int) -> AsyncIterator[None]:
        """Wait until a body may be loaded. Each leaves as much room as it takes, so a smaller one need not wait."""
        size = size if size > _SMALL_BODY_BYTES else 0
        while size and self._loaded and self._loaded + 2 * size > self.limits.max_upload_bytes:
            self._unloaded.clear()
            await self._unloaded.wait()
        self._loaded += size
        try:
            yield
        finally:
            self._loaded -= size
            if size:
                self._unloaded.set()


class Upload:
    """One request's body."""

    def __init__(self, budget: UploadBudget, context: RequestContext, kind: BodyKind) -> None:
        self.size = 0
        self._budget, self._context, self._kind = budget, context, kind
        self._quota = budget.disk_quotas[kind]
        self._file: IO[bytes] | None = None  # the body's beginning
        self._chunks: deque[bytes] = deque()  # the rest
        self._buffered = 0

    async def receive(self) -> bool:
        """Receive the whole body. Returns False if the client disconnected."""
        self._check_size(int(self._context.headers.get("content-length", 0)))
        while (message := await self._context.receive_body())["type"] == "http.request":
            self._chunks.append(chunk := message.pop("body"))
            self.size += len(chunk)
            self._check_size(self.size)
            if not message["more_body"]:
                self._set_buffered(0)
                self._quota.pin(self)
                if self._file:
                    self._file.seek(0)
                return True
            self._set_buffered(self._buffered + len(chunk))
            if self._buffered > _SMALL_BODY_BYTES or self._budget.buffered > _MAX_BUFFERED_BYTES:
                await self._spool()
        return False

    async def replay(self) -> Message:
        """Serve as ASGI's `receive` for the route."""
        if not self._chunks:
            await asyncio.Future()
        chunk = b""
        if self._file:
            with _temporary_files():
                chunk = await to_thread_shielded(self._file.read, _CHUNK_BYTES)
            if not chunk:
                # A recording's route keeps a copy on disk, which goes on counting until the request ends.
                await (self._close_file() if self._kind == "recording" else self.aclose())
        else:
            await asyncio.sleep(0)  # A form is parsed chunk by chunk, with other requests in between.
        chunk = chunk or self._chunks.popleft()
        return {"type": "http.request", "body": chunk, "more_body": bool(self._chunks)}

    async def aclose(self) -> None:
        self._set_buffered(0)
        self._quota.release(self)
        await self._close_file()

    async def _close_file(self) -> None:
        file, self._file = self._file, None
        if file:
            await to_thread_shielded(_discard, file)

    @property
    def stalled(self) -> bool:
        return self._context.stalled_s > STALLED_S

    def evict(self) -> None:
        self._context.interrupt(self._overloaded())

    async def _spool(self) -> None:
        def write() -> None:
            with _temporary_files():
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                self._file.writelines(self._chunks)
                self._file.flush()

        if not self._quota.hold(self, self.size):
            raise self._overloaded()
        await to_thread_shielded(write)
        self._chunks.clear()
        self._set_buffered(0)

    def _set_buffered(self, size: int) -> None:
        self._budget.buffered += size - self._buffered
        self._buffered = size

    def _check_size(self, size: int) -> None:
        key = _LIMIT_KEYS[self._kind]
        if size > (limit := getattr(self._budget.limits, key)):
            cause = f"the request body exceeds the limit of {limit} bytes (limits.{key})"
            raise InvalidRequestError(cause, code="too_large")

    def _overloaded(self) -> OverloadedError:
        return OverloadedError(f"uploads together exceed the limit of {self._quota.limit} bytes; try again shortly")


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # After a failed write, closing tries it again.
        file.close()


@contextmanager
def _temporary_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"the server's temporary folder cannot be written: {error.strerror or error}"
        raise StorageError(f"{cause}; fix that, or set TMPDIR") from error
