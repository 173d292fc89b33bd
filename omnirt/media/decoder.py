"""Decodes clients' files in child processes, so that a slow or crashing codec affects nothing else."""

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
    MESSAGE_LENGTHS,
    DecodeAudio,
    DecodeClip,
    DecodeFailure,
    DecodeImage,
    DecoderCommand,
    DecodeResizedImage,
    DecodeResult,
    DecoderReply,
    DecodeStereo,
    DecodeVideo,
    FileCommand,
    MeasureAudio,
    MediaInfo,
    PartialResult,
    ProbeFile,
    pack_header,
)
from omnirt.media.video import VideoFrames
from omnirt.shielding import run_shielded

ReplyT = TypeVar("ReplyT", DecodeResult, MediaInfo)

_REPLIES: msgspec.msgpack.Decoder[DecoderReply | PartialResult] = msgspec.msgpack.Decoder(DecoderReply | PartialResult)
_NO_DESTINATION = memoryview(b"")
_START_TIMEOUT_S = 60.0


def _path(source: bytes | Path) -> bytes | None:
    return os.fsencode(source) if isinstance(source, Path) else None


class _ChildProcess:
    """One process and the socket to it."""

    def __init__(self, nice: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._socket, child_socket = socket.socketpair()
        self._socket.setblocking(False)
        with child_socket:
            # Popen uses vfork. uvloop's own subprocesses fork, which stalls a parent that holds a model.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "omnirt.media.child", str(os.getpid())],
                stdin=child_socket.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C must leave it alive while the server drains.
            )
        if nice:
            with suppress(ProcessLookupError):  # `wait_ready` reports it.
                os.setpriority(os.PRIO_PROCESS, self.process.pid, os.getpriority(os.PRIO_PROCESS, 0) + nice)

    async def wait_ready(self) -> None:
        try:
            async with asyncio.timeout(_START_TIMEOUT_S):
                await self._receive(1)
        except OSError as error:
            raise EngineError("a media decoder process did not start; its error is in the server's log") from error

    async def call(
        self, command: DecoderCommand, data: bytes, destination: memoryview
    ) -> tuple[DecoderReply, NDArray[np.uint8]]:
        """Send a command and return its reply and body. Partial results are written to `destination`."""
        await self._loop.sock_sendall(self._socket, pack_header(command, len(data)))
        await self._loop.sock_sendall(self._socket, data)
        while True:
            header_size, body_size = MESSAGE_LENGTHS.unpack((await self._receive(MESSAGE_LENGTHS.size)).data)
            reply = _REPLIES.decode((await self._receive(header_size)).data)
            if not isinstance(reply, PartialResult):
                # An unfilled part of the destination would leak whatever that memory held before.
                if destination and not isinstance(reply, DecodeFailure):
                    raise ConnectionResetError
                return reply, await self._receive(body_size)
            await self._fill(destination[:body_size])
            destination = destination[body_size:]
            await asyncio.sleep(0)  # A socket that always has data would starve the event loop.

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
    """A pool of decoder processes, started on demand. Use it from one event loop.

    `timeout_s` bounds the decoding of one file, and does not include the wait for a free process.
    """

    def __init__(self, *, max_children: int, timeout_s: float, nice: int = 0) -> None:
        self._timeout_s, self._nice = timeout_s, nice
        self._slots = asyncio.Semaphore(max_children)
        self._idle: list[_ChildProcess] = []
        self._busy: set[_ChildProcess] = set()
        self._exiting: set[asyncio.Future[int]] = set()
        self._closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        """Return only when every child has exited, however often the caller is cancelled."""
        await run_shielded(self.aclose())

    async def start(self) -> None:
        """Start one child, so that the first request does not wait for its imports."""
        async with self._acquire():
            pass

    async def audio(self, data: bytes | Path, *, sample_rate: int, max_seconds: float) -> NDArray[np.float32]:
        """Decode to mono samples in [-1, 1] at `sample_rate`."""
        _, body = await self._decode(DecodeResult, DecodeAudio(sample_rate, max_seconds, _path(data)), data)
        return body.view(np.float32)

    async def min_duration(self, data: bytes | Path, *, max_seconds: float) -> float:
        """Return a lower bound on the audio's duration, at a small part of the cost of decoding it."""
        reply, _ = await self._decode(DecodeResult, MeasureAudio(max_seconds, _path(data)), data)
        return reply.duration

    async def image(self, data: bytes, *, max_pixels: int, longest_edge: int) -> NDArray[np.uint8]:
        """Decode to upright sRGB pixels, [height, width, 3], scaled down to at most `longest_edge`."""
        reply, body = await self._decode(DecodeResult, DecodeImage(max_pixels, longest_edge), data)
        return body.reshape(reply.shape)

    async def video(
        self, data: bytes, *, max_seconds: float, max_pixels: int, fps: float, max_frames: int, longest_edge: int
    ) -> VideoFrames:
        """Sample frames at `fps`, or `max_frames` of them from the first to the last if that gives fewer."""
        command = DecodeVideo(max_seconds, max_pixels, fps, max_frames, longest_edge)
        reply, body = await self._decode(DecodeResult, command, data)
        return VideoFrames(list(body.reshape(reply.shape)), reply.times, reply.duration)

    async def probe(self, command: ProbeFile) -> MediaInfo:
        reply, _ = await self._decode(MediaInfo, command)
        return reply

    async def resized_image(self, command: DecodeResizedImage) -> NDArray[np.uint8]:
        """Decode to upright sRGB pixels of exactly the command's size, [height, width, 3]."""
        reply, body = await self._decode(DecodeResult, command)
        return body.reshape(reply.shape)

    async def clip(self, command: DecodeClip) -> NDArray[np.uint8]:
        """Decode to [frames, height, width, 3]. Each frame is received straight into that array."""
        frames = np.empty((command.frames, command.size[1], command.size[0], 3), np.uint8)
        await self._decode(DecodeResult, command, destination=frames.reshape(-1).data)
        return frames

    async def stereo(self, command: DecodeStereo) -> NDArray[np.float32]:
        """Decode to [2, samples] in [-1, 1]. A track that ends early gives fewer samples, or none."""
        reply, body = await self._decode(DecodeResult, command)
        return body.view(np.float32).reshape(reply.shape)

    async def aclose(self) -> None:
        """End every child. Calls in progress, and later ones, raise `EngineError`."""
        self._closed = True
        while self._idle:
            self._discard(self._idle.pop())
        for child in self._busy:
            child.process.kill()  # The call that holds it sees the socket close, and discards it.
        await asyncio.gather(*self._exiting, *(asyncio.to_thread(child.process.wait) for child in self._busy))

    async def _decode(
        self,
        expected: type[ReplyT],
        command: DecoderCommand,
        source: bytes | Path = b"",
        destination: memoryview = _NO_DESTINATION,
    ) -> tuple[ReplyT, NDArray[np.uint8]]:
        data = source if isinstance(source, bytes) else b""
        if not source and not isinstance(command, FileCommand):
            raise InvalidRequestError("the file is empty (0 bytes)", code="invalid_media")
        try:
            async with self._acquire() as child, asyncio.timeout(self._timeout_s):
                reply, body = await child.call(command, data, destination)
        except TimeoutError:
            message = f"decoding took longer than the limit of {self._timeout_s:g} s; send a shorter or smaller file"
            raise InvalidRequestError(message, code="limit_exceeded") from None
        except ConnectionError:
            self._check_open()
            size = f" ({len(data)} bytes)" if data else ""
            message = f"the decoder crashed on this file{size}; it may be damaged"
            raise InvalidRequestError(message, code="invalid_media") from None
        if isinstance(reply, DecodeFailure):
            if reply.code == "io_error":  # The file could not be read, which is not the client's fault.
                raise OSError(reply.message)
            raise InvalidRequestError(reply.message, code=reply.code)
        assert isinstance(reply, expected)
        return reply, body

    @asynccontextmanager
    async def _acquire(self) -> AsyncIterator[_ChildProcess]:
        async with self._slots:
            self._check_open()
            while self._idle and self._idle[-1].process.poll() is not None:
                self._discard(self._idle.pop())
            warm = bool(self._idle)
            child = self._idle.pop() if warm else _ChildProcess(self._nice)
            self._busy.add(child)
            try:
                if not warm:
                    await child.wait_ready()
                yield child
                self._check_open()
            except BaseException:
                self._discard(child)
                raise
            else:
                self._idle.append(child)
            finally:
                self._busy.remove(child)

    def _discard(self, child: _ChildProcess) -> None:
        exited = child.kill()
        self._exiting.add(exited)
        exited.add_done_callback(self._exiting.discard)

    def _check_open(self) -> None:
        if self._closed:
            raise EngineError("the media decoder has been closed")
