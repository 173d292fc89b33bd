"""Decodes callers' files in child processes, where a slow or crashing decoder can harm nothing else."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Self, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from omnirt.errors import EngineError, InvalidRequestError
from omnirt.media.protocol import (
    LENGTHS,
    AudioJob,
    Decoded,
    FileJob,
    FootageJob,
    ImageJob,
    Job,
    LengthJob,
    Piece,
    Probed,
    ProbeJob,
    Refused,
    Reply,
    StereoJob,
    StillJob,
    VideoJob,
    pack_header,
)
from omnirt.media.video import VideoFrames
from omnirt.shielding import run_shielded

ReplyT = TypeVar("ReplyT", Decoded, Probed)

_REPLIES: msgspec.msgpack.Decoder[Reply | Piece] = msgspec.msgpack.Decoder(Reply | Piece)
_NOWHERE = memoryview(b"")
_START_TIMEOUT_S = 60.0


def _path(source: bytes | Path) -> bytes | None:
    return os.fsencode(source) if isinstance(source, Path) else None


class _Child:
    """One process and the socket to it."""

    def __init__(self, nice: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            # Popen uses vfork. uvloop's own subprocesses fork, which stalls a parent that holds a model.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "omnirt.media.child", str(os.getpid())],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C must leave it alive while the server drains.
            )
        if nice:
            with suppress(ProcessLookupError):  # `ready` will say so.
                os.setpriority(os.PRIO_PROCESS, self.process.pid, os.getpriority(os.PRIO_PROCESS, 0) + nice)

    async def ready(self) -> None:
        try:
            async with asyncio.timeout(_START_TIMEOUT_S):
                await self._receive(1)
        except OSError as error:
            raise EngineError("a media decoder process did not start; its error is in the server's log") from error

    async def ask(self, job: Job, data: bytes, pieces: memoryview) -> tuple[Reply, NDArray[np.uint8]]:
        await self._loop.sock_sendall(self._socket, pack_header(job, len(data)))
        await self._loop.sock_sendall(self._socket, data)
        while True:
            header_size, body_size = LENGTHS.unpack((await self._receive(LENGTHS.size)).data)
            reply = _REPLIES.decode((await self._receive(header_size)).data)
            if not isinstance(reply, Piece):
                if pieces and not isinstance(reply, Refused):  # What was not filled holds other callers' memory.
                    raise ConnectionResetError
                return reply, await self._receive(body_size)
            await self._fill(pieces[:body_size])
            pieces = pieces[body_size:]
            await asyncio.sleep(0)  # A socket that always has more would never let the loop run.

    def kill(self) -> asyncio.Future[int]:
        self.process.kill()
        self._socket.close()
        return self._loop.run_in_executor(None, self.process.wait)

    async def _receive(self, size: int) -> NDArray[np.uint8]:
        buffer = np.empty(size, np.uint8)
        await self._fill(buffer.data)
        return buffer

    async def _fill(self, rest: memoryview) -> None:
        while rest:
            count = await self._loop.sock_recv_into(self._socket, rest)
            if not count:
                raise ConnectionResetError
            rest = rest[count:]


class MediaDecoder:
    """A pool of children, started as they are needed. Use it from one event loop.

    `timeout_s` bounds the decoding of one file; waiting for a free child does not count against the caller.
    """

    def __init__(self, *, max_children: int, timeout_s: float, nice: int = 0) -> None:
        self._timeout_s, self._nice = timeout_s, nice
        self._slots = asyncio.Semaphore(max_children)
        self._idle: list[_Child] = []
        self._busy: set[_Child] = set()
        self._dying: set[asyncio.Future[int]] = set()
        self._closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        """However often the caller is cancelled, it goes on only when no child is left."""
        await run_shielded(self.aclose())

    async def start(self) -> None:
        """Start one child, so that the first request does not wait for its imports."""
        async with self._borrow():
            pass

    async def audio(self, data: bytes | Path, *, sample_rate: int, max_seconds: float) -> NDArray[np.float32]:
        """Mono samples in [-1, 1] at `sample_rate`."""
        _, body = await self._decode(Decoded, AudioJob(sample_rate, max_seconds, _path(data)), data)
        return body.view(np.float32)

    async def least_seconds(self, data: bytes | Path, *, max_seconds: float) -> float:
        """A lower bound on the length of `audio`, at a small part of its cost."""
        reply, _ = await self._decode(Decoded, LengthJob(max_seconds, _path(data)), data)
        return reply.duration

    async def image(self, data: bytes, *, max_pixels: int, longest_edge: int) -> NDArray[np.uint8]:
        """Upright sRGB pixels, [height, width, 3], scaled down to `longest_edge` if they exceed it."""
        reply, body = await self._decode(Decoded, ImageJob(max_pixels, longest_edge), data)
        return body.reshape(reply.shape)

    async def video(
        self, data: bytes, *, max_seconds: float, max_pixels: int, fps: float, max_frames: int, longest_edge: int
    ) -> VideoFrames:
        """Frames at `fps`, or `max_frames` of them spread from the first to the last if that gives fewer."""
        job = VideoJob(max_seconds, max_pixels, fps, max_frames, longest_edge)
        reply, body = await self._decode(Decoded, job, data)
        return VideoFrames(list(body.reshape(reply.shape)), reply.times, reply.duration)

    async def probe(self, job: ProbeJob) -> Probed:
        reply, _ = await self._decode(Probed, job)
        return reply

    async def still(self, job: StillJob) -> NDArray[np.uint8]:
        """Upright sRGB pixels of exactly the job's size, [height, width, 3]."""
        reply, body = await self._decode(Decoded, job)
        return body.reshape(reply.shape)

    async def footage(self, job: FootageJob) -> NDArray[np.uint8]:
        """[frames, height, width, 3]. Each frame goes to its place as it is decoded."""
        frames = np.empty((job.frames, job.size[1], job.size[0], 3), np.uint8)
        await self._decode(Decoded, job, pieces=frames.reshape(-1).data)
        return frames

    async def stereo(self, job: StereoJob) -> NDArray[np.float32]:
        """[2, samples] in [-1, 1]. A track that ends early gives fewer samples, or none."""
        reply, body = await self._decode(Decoded, job)
        return body.view(np.float32).reshape(reply.shape)

    async def aclose(self) -> None:
        """End every child. Calls in progress, and later ones, raise `EngineError`."""
        self._closed = True
        while self._idle:
            self._discard(self._idle.pop())
        for child in self._busy:
            child.process.kill()  # Its borrower sees the socket end, and discards it.
        await asyncio.gather(*self._dying, *(asyncio.to_thread(child.process.wait) for child in self._busy))

    async def _decode(
        self, expected: type[ReplyT], job: Job, source: bytes | Path = b"", pieces: memoryview = _NOWHERE
    ) -> tuple[ReplyT, NDArray[np.uint8]]:
        data = source if isinstance(source, bytes) else b""
        if not source and not isinstance(job, FileJob):
            raise InvalidRequestError("the file is empty (0 bytes)", code="invalid_media")
        try:
            async with self._borrow() as child, asyncio.timeout(self._timeout_s):
                reply, body = await child.ask(job, data, pieces)
        except TimeoutError:
            message = f"decoding took longer than the limit of {self._timeout_s:g} s; send a shorter or smaller file"
            raise InvalidRequestError(message, code="limit_exceeded") from None
        except ConnectionError:
            self._check_open()
            size = f" ({len(data)} bytes)" if data else ""
            message = f"the decoder crashed on this file{size}; it may be damaged"
            raise InvalidRequestError(message, code="invalid_media") from None
        if isinstance(reply, Refused):
            if reply.code == "io_error":  # It says nothing about the file's content.
                raise OSError(reply.message)
            raise InvalidRequestError(reply.message, code=reply.code)
        assert isinstance(reply, expected)
        return reply, body

    @asynccontextmanager
    async def _borrow(self) -> AsyncIterator[_Child]:
        async with self._slots:
            self._check_open()
            while self._idle and self._idle[-1].process.poll() is not None:
                self._discard(self._idle.pop())
            warm = bool(self._idle)
            child = self._idle.pop() if warm else _Child(self._nice)
            self._busy.add(child)
            try:
                if not warm:
                    await child.ready()
                yield child
                self._check_open()
            except BaseException:
                self._discard(child)
                raise
            else:
                self._idle.append(child)
            finally:
                self._busy.remove(child)

    def _discard(self, child: _Child) -> None:
        exited = child.kill()
        self._dying.add(exited)
        exited.add_done_callback(self._dying.discard)

    def _check_open(self) -> None:
        if self._closed:
            raise EngineError("the media decoder has been closed")
