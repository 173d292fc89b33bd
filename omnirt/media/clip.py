"""A stretch of video at a fixed rate and size. Which frames are kept, and their pixels, are as in diffusers."""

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
from omnirt.media.protocol import FootageJob
from omnirt.media.video import ROUNDING_S, FrameConverter, Timeline, frames_at, is_hdr, pixel_aspect, scan, turn_of

Pixels = NDArray[np.uint8]

_THREADS = min(8, os.cpu_count() or 1)
_PIXELS_IN_HAND = 2**26  # of the frames that are being scaled or wait for it


def shown_times(timeline: Timeline) -> list[float]:
    return sorted(packet.time for packet in timeline.packets if packet.is_shown)


def kept_times(timeline: Timeline, start_s: float, fps: float) -> list[float]:
    """For each frame at `fps`, the time of the stored one. Each of those is held up to the nearest slot of the next."""
    times = shown_times(timeline)
    edges = np.append(np.subtract(times, timeline.start), timeline.duration)
    slots = edges * fps + 1e-4  # A frame that is halfway goes to the later slot, however its time was rounded.
    for rate in reversed(timeline.stated_rates):
        counts = np.arange(len(edges))
        if np.abs(counts / rate - edges).max() <= ROUNDING_S:  # A steady rate, so the container's rounding is undone.
            slots = counts * (fps / rate)
    held = np.diff(np.floor(slots - start_s * fps + 0.5).clip(0).astype(int))
    return list(np.repeat(times, held.clip(0)))


def decode_footage(data: bytes, job: FootageJob) -> Iterator[Pixels]:
    """Scaling costs several times what decoding does, so it is shared between threads."""
    timeline = scan(data, job.max_seconds, job.max_pixels)
    times = kept_times(timeline, job.start_s, job.fps)[: job.frames]
    pending: deque[tuple[Future[Pixels], int]] = deque()
    scaler = None
    with (
        frames_at(data, timeline.packets, times, job.max_pixels) as (track, frames),
        ThreadPoolExecutor(_THREADS) as threads,
    ):
        for frame, repeats in groupby(frames):
            if max(frame.width, frame.height) > job.max_side:
                cause = f"a video frame is {frame.width}x{frame.height} and the limit of a side is {job.max_side}"
                raise InvalidRequestError(cause, code="limit_exceeded")
            # A frame whose side data was read is freed only by the garbage collector.
            scaler = scaler or _Scaler(job, turn_of(frame))
            pending.append((threads.submit(scaler.scale, frame, pixel_aspect(track)), len(list(repeats))))
            while len(pending) > min(2 * _THREADS, _PIXELS_IN_HAND // (frame.width * frame.height)):
                scaled, count = pending.popleft()
                yield from repeat(scaled.result(), count)
        for scaled, count in pending:
            yield from repeat(scaled.result(), count)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.developer = FrameConverter("BILINEAR", threads=1)


class _Scaler:
    def __init__(self, job: FootageJob, turn: Image.Transpose | None) -> None:
        self._job, self._turn = job, turn
        self._own = _PerThread()
        # Its tables take seconds to make, so the threads share one.
        self._hdr_developer, self._hdr_lock = FrameConverter("LANCZOS"), threading.Lock()

    def scale(self, frame: av.VideoFrame, aspect: float) -> Pixels:
        sideways, (width, height) = self._turn in SIDEWAYS, self._job.size
        ratio = frame.width * aspect / frame.height
        wider = (1 / ratio if sideways else ratio) / self._job.ratio
        inner = max(1, round(width * min(1, wider))), max(1, round(height / max(1, wider)))
        if is_hdr(frame):  # Mapping its tones costs too much at full size.
            with self._hdr_lock:
                picture = self._hdr_developer.picture(frame, inner[::-1] if sideways else inner, self._turn)
        elif self._turn is None and (frame.width, frame.height) == inner == self._job.size:
            return self._own.developer.pixels(frame, inner)
        else:
            picture = self._own.developer.picture(frame, (frame.width, frame.height), self._turn)
            picture = picture.resize(inner, Image.Resampling.LANCZOS)
        if inner != self._job.size:  # The video changed its shape on the way. What is cropped from outside is black.
            left, top = (inner[0] - width) // 2, (inner[1] - height) // 2
            picture = picture.crop((left, top, left + width, top + height))
        return np.asarray(picture)
