"""Any video to the pictures that a player would show at evenly spaced times."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from numpy.typing import NDArray
from PIL import Image, ImageOps

from omnirt.errors import InvalidRequestError
from omnirt.media.container import Track, length_within, open_track
from omnirt.media.geometry import check_pixels, fit
from omnirt.media.protocol import VideoJob

# Containers round timestamps to as little as a millisecond.
_ROUNDING_S = 0.002


@dataclass(frozen=True)
class VideoFrames:
    frames: list[NDArray[np.uint8]]  # each [height, width, 3], all of one size
    times: list[float]  # seconds from the first picture
    duration: float


class _Packet(NamedTuple):
    time: float
    is_keyframe: bool
    is_shown: bool  # A trimmed clip keeps the packets before its start, for later ones depend on them.


def decode_video(data: bytes, job: VideoJob) -> VideoFrames:
    packets, start, duration = _scan(data, job)
    count = max(1, math.ceil((duration - _ROUNDING_S) * job.fps))
    times = np.arange(count) / job.fps if count <= job.max_frames else np.linspace(0, duration, job.max_frames)
    moments = (times + start + _ROUNDING_S).tolist()
    # Decoders count their padding as pixels; the exact limit is checked on each frame.
    options = {"max_pixels": str(min(2 * job.max_pixels + 2**16, 2**31 - 1))}
    with open_track(data, "video", **options) as track:
        track.stream.codec_context.options = options
        frames = _frames(track, _needed(packets, moments), job.max_pixels)
        pictures = list(_pictures(_shown_at(moments, frames), track, job.longest_edge))
    return VideoFrames(pictures, times.tolist(), duration)


def _scan(data: bytes, job: VideoJob) -> tuple[list[_Packet], float, float]:
    """The packets, start and duration, without decoding. Headers often lack the duration or give the audio's."""
    packets = []
    start, end = math.inf, -math.inf

    def lengths(track: Track) -> Iterator[float]:
        nonlocal start, end
        tick, usual = float(track.stream.time_base), 1 / float(track.stream.guessed_rate or 25)
        for packet in track.packets():
            time = tick * ((packet.dts or 0) if packet.pts is None else packet.pts)
            packets.append(_Packet(time, packet.is_keyframe, not packet.is_discard))
            if not packet.is_discard:
                start, end = min(start, time), max(end, time + (tick * (packet.duration or 0) or usual))
                yield end - start

    with open_track(data, "video", codec_whitelist="none") as track:
        check_pixels("each video frame", track.stream.width, track.stream.height, job.max_pixels)
        duration = length_within("video", lengths(track), job.max_seconds, _ROUNDING_S)
    if start > end:
        raise InvalidRequestError("the video holds no frames", code="invalid_media")
    return packets, start, round(duration, 6)


def _needed(packets: list[_Packet], moments: list[float]) -> list[bool]:
    """Which packets to decode: those from a keyframe up to each wanted picture."""
    shown = sorted((packet.time, index) for index, packet in enumerate(packets) if packet.is_shown)
    needed = [False] * len(packets)
    for moment in moments:
        time, index = shown[bisect_right(shown, (moment, len(packets))) - 1]
        for earlier in range(index, -1, -1):
            needed[earlier] = True
            if packets[earlier].is_keyframe and packets[earlier].time <= time:
                break
    return needed


def _frames(track: Track, needed: list[bool], max_pixels: int) -> Iterator[av.VideoFrame]:
    for wanted, run in groupby(zip(needed, track.packets(), strict=False), lambda pair: pair[0]):
        if wanted:
            for frame in track.frames(packet for _, packet in run):
                check_pixels("a video frame", frame.width, frame.height, max_pixels)
                frame.time_base = track.stream.time_base
                yield frame


def _shown_at(moments: list[float], frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """For each moment, the last frame that began by then."""
    held, done = None, 0
    for frame in frames:
        stamp = frame.dts if frame.pts is None else frame.pts
        time = -math.inf if stamp is None else float(stamp * (frame.time_base or 0))
        while held is not None and done < len(moments) and moments[done] < time:
            yield held
            done += 1
        held = frame
    if held is None:
        raise InvalidRequestError("no frame of the video could be decoded", code="invalid_media")
    yield from [held] * (len(moments) - done)


def _pictures(frames: Iterable[av.VideoFrame], track: Track, longest_edge: int) -> Iterator[NDArray[np.uint8]]:
    scaler, tone_mapper = VideoReformatter(), VideoReformatter()
    first_size = None
    for frame in frames:
        aspect = track.stream.sample_aspect_ratio or track.stream.codec_context.sample_aspect_ratio or 1
        width, height = fit(frame.width * float(aspect), frame.height, longest_edge)
        if frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67):  # HDR, which phones record by default.
            small = scaler.reformat(frame, width, height, interpolation="BICUBIC")
            rgb = tone_mapper.reformat(
                small, format="rgb24", dst_color_trc=ColorTrc.BT709, dst_color_primaries=ColorPrimaries.BT709
            )
        else:
            rgb = scaler.reformat(frame, width, height, "rgb24", interpolation="BICUBIC")
        picture = Image.fromarray(_upright(np.asarray(rgb.to_ndarray(), np.uint8), frame))
        first_size = first_size or picture.size
        # A browser's recording changes size when the window does or the phone is turned.
        yield np.asarray(picture if picture.size == first_size else ImageOps.pad(picture, first_size))


def _upright(pixels: NDArray[np.uint8], frame: av.VideoFrame) -> NDArray[np.uint8]:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    # A stored point (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
