"""Decodes a video clip at a fixed frame rate and size, choosing the same frames and pixels as diffusers."""

import os
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby, repeat

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from omnirt.errors import InvalidRequestError
from omnirt.media.image import SIDEWAYS
from omnirt.media.protocol import DecodeClip
from omnirt.media.video import (
    ROUNDING_S,
    FrameConverter,
    Timeline,
    display_transpose,
    frames_at,
    is_hdr,
    pixel_aspect,
    scan_video,
)

Pixels = NDArray[np.uint8]

_THREADS = min(8, os.cpu_count() or 1)
_MAX_PENDING_PIXELS = 2**26  # in frames that are being scaled or are queued for it


def display_times(timeline: Timeline) -> list[float]:
    return sorted(packet.time for packet in timeline.packets if packet.is_displayed)


def sample_times(timeline: Timeline, start_s: float, fps: float) -> list[float]:
    """Return the source time of each output frame. A source frame repeats until the slot nearest to the next one."""
    times = display_times(timeline)
    boundaries = np.append(np.subtract(times, timeline.start), timeline.duration)
    slots = boundaries * fps + 1e-4  # A frame that is halfway goes to the later slot, however its time was rounded.
    for rate in reversed(timeline.stated_rates):
        counts = np.arange(len(boundaries))
        if np.abs(counts / rate - boundaries).max() <= ROUNDING_S:  # constant rate: undo the container's rounding
            slots = counts * (fps / rate)
    repeats = np.diff(np.floor(slots - start_s * fps + 0.5).clip(0).astype(int))
    return list(np.repeat(times, repeats.clip(0)))


def decode_clip(data: bytes, command: DecodeClip) -> Iterator[Pixels]:
    """Yield each frame. Scaling costs several times as much as decoding, so it runs on a thread pool."""
    timeline = scan_video(data, command.max_seconds, command.max_pixels)
    times = sample_times(timeline, command.start_s, command.fps)[: command.frames]
    pending: deque[tuple[Future[Pixels], int]] = deque()
    scaler = None
    with (
        frames_at(data, timeline.packets, times, command.max_pixels) as (track, frames),
        ThreadPoolExecutor(_THREADS) as threads,
    ):
        for frame, repeats in groupby(frames):
            if max(frame.width, frame.height) > command.max_side:
                cause = f"a video frame is {frame.width}x{frame.height} and the limit of a side is {command.max_side}"
                raise InvalidRequestError(cause, code="limit_exceeded")
            # A frame whose side data was read is freed only by the garbage collector.
            scaler = scaler or _Scaler(command, display_transpose(frame))
            pending.append((threads.submit(scaler.scale, frame, pixel_aspect(track)), len(list(repeats))))
            while len(pending) > min(2 * _THREADS, _MAX_PENDING_PIXELS // (frame.width * frame.height)):
                scaled, count = pending.popleft()
                yield from repeat(scaled.result(), count)
        for scaled, count in pending:
            yield from repeat(scaled.result(), count)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.converter = FrameConverter("BILINEAR", threads=1)


class _Scaler:
    def __init__(self, command: DecodeClip, transpose: Image.Transpose | None) -> None:
        self._command, self._transpose = command, transpose
        self._local = _PerThread()
        # An HDR converter's tables take seconds to build, so the threads share one.
        self._hdr_converter, self._hdr_lock = FrameConverter("LANCZOS"), threading.Lock()

    def scale(self, frame: av.VideoFrame, aspect: float) -> Pixels:
        sideways, (width, height) = self._transpose in SIDEWAYS, self._command.size
        ratio = frame.width * aspect / frame.height
        wider = (1 / ratio if sideways else ratio) / self._command.ratio
        inner = max(1, round(width * min(1, wider))), max(1, round(height / max(1, wider)))
        if is_hdr(frame):  # Tone mapping costs too much at full size.
            with self._hdr_lock:
                image = self._hdr_converter.to_image(frame, inner[::-1] if sideways else inner, self._transpose)
        elif self._transpose is None and (frame.width, frame.height) == inner == self._command.size:
            return self._local.converter.to_pixels(frame, inner)
        else:
            image = self._local.converter.to_image(frame, (frame.width, frame.height), self._transpose)
            image = image.resize(inner, Image.Resampling.LANCZOS)
        if inner != self._command.size:  # The aspect ratio changed partway. Cropping outward pads with black.
            left, top = (inner[0] - width) // 2, (inner[1] - height) // 2
            image = image.crop((left, top, left + width, top + height))
        return np.asarray(image)
