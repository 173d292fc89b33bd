"""Any video to the pictures that a player would show at evenly spaced times."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress, groupby, pairwise
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from numpy.typing import NDArray
from PIL import Image, ImageOps

from omnirt.errors import InvalidRequestError
from omnirt.media.container import Track, length_within, open_track
from omnirt.media.geometry import check_pixels, fit
from omnirt.media.image import over_white
from omnirt.media.protocol import Size, VideoJob

# Containers round timestamps to as little as a millisecond.
ROUNDING_S = 0.002
# By whether the axes are swapped, and whether x and y then run backwards.
_TURNS = {
    (False, True, False): Image.Transpose.FLIP_LEFT_RIGHT,
    (False, False, True): Image.Transpose.FLIP_TOP_BOTTOM,
    (False, True, True): Image.Transpose.ROTATE_180,
    (True, False, False): Image.Transpose.TRANSPOSE,
    (True, True, False): Image.Transpose.ROTATE_270,
    (True, False, True): Image.Transpose.ROTATE_90,
    (True, True, True): Image.Transpose.TRANSVERSE,
}


@dataclass(frozen=True)
class VideoFrames:
    frames: list[NDArray[np.uint8]]  # each [height, width, 3], all of one size
    times: list[float]  # seconds from the first picture
    duration: float


class Packet(NamedTuple):
    time: float
    is_keyframe: bool
    is_shown: bool  # A trimmed clip keeps the packets before its start, for later ones depend on them.


class Timeline(NamedTuple):
    packets: list[Packet]
    start: float
    duration: float
    stated_rates: list[float]


def decode_video(data: bytes, job: VideoJob) -> VideoFrames:
    packets, start, duration, _ = scan(data, job.max_seconds, job.max_pixels)
    count = max(1, math.ceil((duration - ROUNDING_S) * job.fps))
    times = np.arange(count) / job.fps if count <= job.max_frames else np.linspace(0, duration, job.max_frames)
    with frames_at(data, packets, (times + start).tolist(), job.max_pixels) as (track, frames):
        pictures = list(_pictures(frames, track, job.longest_edge))
    return VideoFrames(pictures, times.tolist(), duration)


@contextmanager
def frames_at(
    data: bytes, packets: list[Packet], times: list[float], max_pixels: int
) -> Iterator[tuple[Track, Iterator[av.VideoFrame]]]:
    """The track, and the frame that is shown at each time. Only what those depend on is decoded."""
    moments = [time + ROUNDING_S for time in times]
    # Decoders count their padding as pixels; the exact limit is checked on each frame.
    options = {"max_pixels": str(min(2 * max_pixels + 2**16, 2**31 - 1))}
    with open_track(data, "video", **options) as track:
        track.stream.codec_context.options = options
        needed = _needed(packets, moments)
        if _lacks_display_times(track, packets):
            yield track, _shown_at(moments, _counted_frames(track, packets, needed, max_pixels))
        else:
            yield track, _shown_at(moments, _frames(track, needed, max_pixels))


def scan(data: bytes, max_seconds: float, max_pixels: int) -> Timeline:
    """From the packets, without decoding them. Headers often lack the duration or give the audio's."""
    packets = []
    start, end = math.inf, -math.inf

    def lengths(track: Track) -> Iterator[float]:
        nonlocal start, end
        tick, usual = float(track.stream.time_base), 1 / float(track.stream.guessed_rate or 25)
        for packet in track.packets():
            time = tick * ((packet.dts or 0) if packet.pts is None else packet.pts)
            packets.append(Packet(time, packet.is_keyframe, not packet.is_discard))
            if not packet.is_discard:
                start, end = min(start, time), max(end, time + (tick * (packet.duration or 0) or usual))
                yield end - start

    with open_track(data, "video", codec_whitelist="none") as track:
        check_pixels("each video frame", track.stream.width, track.stream.height, max_pixels)
        duration = length_within("video", lengths(track), max_seconds, ROUNDING_S)
        rates = [float(rate) for rate in (track.stream.average_rate, track.stream.guessed_rate) if rate]
    if start > end:
        raise InvalidRequestError("the video holds no frames", code="invalid_media")
    return Timeline(packets, start, round(duration, 6), rates)


def _needed(packets: list[Packet], moments: list[float]) -> list[bool]:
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


def _lacks_display_times(track: Track, packets: list[Packet]) -> bool:
    """AVI numbers pictures in the order of their decoding, which FFmpeg puts right for only some codecs."""
    may_reorder = track.stream.container.format.name == "avi" and track.stream.codec_context.has_b_frames
    return may_reorder and all(one.time <= other.time for one, other in pairwise(packets))


def _counted_frames(
    track: Track, packets: list[Packet], needed: list[bool], max_pixels: int
) -> Iterator[av.VideoFrame]:
    """Whole groups of pictures are decoded, and take their packets' times in the order in which they come out."""
    whole = needed.copy()
    for index in range(1, len(packets)):
        whole[index] |= whole[index - 1] and not packets[index].is_keyframe
    times = (packet.time for packet in compress(packets, whole))
    for frame in _frames(track, whole, max_pixels):
        frame.pts = round(next(times, packets[-1].time) / track.stream.time_base)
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
    developer = FrameConverter("BICUBIC")
    first_size = None
    for frame in frames:
        size = fit(frame.width * pixel_aspect(track), frame.height, longest_edge)
        picture = developer.picture(frame, size, turn_of(frame))
        first_size = first_size or picture.size
        # A browser's recording changes size when the window does or the phone is turned.
        yield np.asarray(picture if picture.size == first_size else ImageOps.pad(picture, first_size))


class FrameConverter:
    """Makes RGB pictures of decoded frames, on one thread. What a conversion needs is kept for the next."""

    def __init__(self, interpolation: str, threads: int = 0) -> None:
        self._scale = partial(VideoReformatter().reformat, interpolation=interpolation, threads=threads)
        self._tone_map = partial(VideoReformatter().reformat, threads=threads)

    def picture(self, frame: av.VideoFrame, size: Size, turn: Image.Transpose | None) -> Image.Image:
        """It is scaled to `size`, and then turned."""
        picture = Image.fromarray(self.pixels(frame, size))
        return picture if turn is None else picture.transpose(turn)

    def pixels(self, frame: av.VideoFrame, size: Size) -> NDArray[np.uint8]:
        layout = "rgba" if any(component.is_alpha for component in frame.format.components) else "rgb24"
        if is_hdr(frame):
            small, trc, primaries = self._scale(frame, *size), ColorTrc.BT709, ColorPrimaries.BT709
            rgb = self._tone_map(small, format=layout, dst_color_trc=trc, dst_color_primaries=primaries)
        else:
            rgb = self._scale(frame, *size, layout)
        pixels = np.asarray(rgb.to_ndarray(), np.uint8)
        if layout == "rgb24":
            return pixels
        return np.asarray(over_white(Image.fromarray(pixels[..., :3]), Image.fromarray(pixels[..., 3])))


def is_hdr(frame: av.VideoFrame) -> bool:
    """Phones record it by default."""
    return frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)


def pixel_aspect(track: Track) -> float:
    return float(track.stream.sample_aspect_ratio or track.stream.codec_context.sample_aspect_ratio or 1)


def turn_of(frame: av.VideoFrame) -> Image.Transpose | None:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    # A stored point (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return _TURNS.get((True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0))
