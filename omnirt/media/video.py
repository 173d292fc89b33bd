"""Decodes a video to the frames that a player would show at evenly spaced times."""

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
from omnirt.media.container import Track, bounded_duration, open_track
from omnirt.media.image import check_pixels, composite_on_white, fit_size
from omnirt.media.protocol import DecodeVideo, Size

# Containers round timestamps to as little as a millisecond.
ROUNDING_S = 0.002
# The key is (axes swapped, x reversed, y reversed).
_TRANSPOSES = {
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
    """The sampled frames of a video."""

    frames: list[NDArray[np.uint8]]  # each [height, width, 3], all of one size
    times: list[float]  # seconds from the first frame
    duration: float


class PacketInfo(NamedTuple):
    time: float
    is_keyframe: bool
    is_displayed: bool  # A trimmed clip keeps the packets before its start, since later ones depend on them.


class Timeline(NamedTuple):
    """A video track's packets and timing."""

    packets: list[PacketInfo]
    start: float
    duration: float
    stated_rates: list[float]


def decode_video(data: bytes, command: DecodeVideo) -> VideoFrames:
    packets, start, duration, _ = scan_video(data, command.max_seconds, command.max_pixels)
    count = max(1, math.ceil((duration - ROUNDING_S) * command.fps))
    times = (
        np.arange(count) / command.fps if count <= command.max_frames else np.linspace(0, duration, command.max_frames)
    )
    with frames_at(data, packets, (times + start).tolist(), command.max_pixels) as (track, frames):
        images = list(_to_images(frames, track, command.longest_edge))
    return VideoFrames(images, times.tolist(), duration)


@contextmanager
def frames_at(
    data: bytes, packets: list[PacketInfo], times: list[float], max_pixels: int
) -> Iterator[tuple[Track, Iterator[av.VideoFrame]]]:
    """Yield the track and the frame displayed at each time. Only the packets that those depend on are decoded."""
    moments = [time + ROUNDING_S for time in times]
    # Decoders count their padding as pixels; the exact limit is checked on each frame.
    options = {"max_pixels": str(min(2 * max_pixels + 2**16, 2**31 - 1))}
    with open_track(data, "video", **options) as track:
        track.stream.codec_context.options = options
        needed = _packets_needed(packets, moments)
        if _lacks_display_times(track, packets):
            yield track, _frames_displayed_at(moments, _decode_renumbered(track, packets, needed, max_pixels))
        else:
            yield track, _frames_displayed_at(moments, _decode_needed(track, needed, max_pixels))


def scan_video(data: bytes, max_seconds: float, max_pixels: int) -> Timeline:
    """Read the timeline from the packets, without decoding. Headers often omit the duration or give the audio's."""
    packets = []
    start, end = math.inf, -math.inf

    def lengths(track: Track) -> Iterator[float]:
        nonlocal start, end
        tick, default_duration = float(track.stream.time_base), 1 / float(track.stream.guessed_rate or 25)
        for packet in track.packets():
            time = tick * ((packet.dts or 0) if packet.pts is None else packet.pts)
            packets.append(PacketInfo(time, packet.is_keyframe, not packet.is_discard))
            if not packet.is_discard:
                start, end = min(start, time), max(end, time + (tick * (packet.duration or 0) or default_duration))
                yield end - start

    with open_track(data, "video", codec_whitelist="none") as track:
        check_pixels("each video frame", track.stream.width, track.stream.height, max_pixels)
        duration = bounded_duration("video", lengths(track), max_seconds, ROUNDING_S)
        rates = [float(rate) for rate in (track.stream.average_rate, track.stream.guessed_rate) if rate]
    if start > end:
        raise InvalidRequestError("the video holds no frames", code="invalid_media")
    return Timeline(packets, start, round(duration, 6), rates)


def _packets_needed(packets: list[PacketInfo], moments: list[float]) -> list[bool]:
    """Mark the packets from a keyframe up to each wanted frame."""
    displayed = sorted((packet.time, index) for index, packet in enumerate(packets) if packet.is_displayed)
    needed = [False] * len(packets)
    for moment in moments:
        time, index = displayed[bisect_right(displayed, (moment, len(packets))) - 1]
        for earlier in range(index, -1, -1):
            needed[earlier] = True
            if packets[earlier].is_keyframe and packets[earlier].time <= time:
                break
    return needed


def _decode_needed(track: Track, needed: list[bool], max_pixels: int) -> Iterator[av.VideoFrame]:
    for wanted, run in groupby(zip(needed, track.packets(), strict=False), lambda pair: pair[0]):
        if wanted:
            for frame in track.frames(packet for _, packet in run):
                check_pixels("a video frame", frame.width, frame.height, max_pixels)
                frame.time_base = track.stream.time_base
                yield frame


def _lacks_display_times(track: Track, packets: list[PacketInfo]) -> bool:
    """AVI numbers frames in decoding order, which FFmpeg corrects for only some codecs."""
    may_reorder = track.stream.container.format.name == "avi" and track.stream.codec_context.has_b_frames
    return may_reorder and all(one.time <= other.time for one, other in pairwise(packets))


def _decode_renumbered(
    track: Track, packets: list[PacketInfo], needed: list[bool], max_pixels: int
) -> Iterator[av.VideoFrame]:
    """Decode whole GOPs, and give the frames their packets' times in the order in which they come out."""
    whole = needed.copy()
    for index in range(1, len(packets)):
        whole[index] |= whole[index - 1] and not packets[index].is_keyframe
    times = (packet.time for packet in compress(packets, whole))
    for frame in _decode_needed(track, whole, max_pixels):
        frame.pts = round(next(times, packets[-1].time) / track.stream.time_base)
        yield frame


def _frames_displayed_at(moments: list[float], frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """Yield, for each moment, the last frame that started by then."""
    current, done = None, 0
    for frame in frames:
        stamp = frame.dts if frame.pts is None else frame.pts
        time = -math.inf if stamp is None else float(stamp * (frame.time_base or 0))
        while current is not None and done < len(moments) and moments[done] < time:
            yield current
            done += 1
        current = frame
    if current is None:
        raise InvalidRequestError("no frame of the video could be decoded", code="invalid_media")
    yield from [current] * (len(moments) - done)


def _to_images(frames: Iterable[av.VideoFrame], track: Track, longest_edge: int) -> Iterator[NDArray[np.uint8]]:
    converter = FrameConverter("BICUBIC")
    first_size = None
    for frame in frames:
        size = fit_size(frame.width * pixel_aspect(track), frame.height, longest_edge)
        image = converter.to_image(frame, size, display_transpose(frame))
        first_size = first_size or image.size
        # A browser's recording changes size when the window is resized or the phone is rotated.
        yield np.asarray(image if image.size == first_size else ImageOps.pad(image, first_size))


class FrameConverter:
    """Converts decoded frames to RGB, reusing FFmpeg's scaler between them. Use it from one thread."""

    def __init__(self, interpolation: str, threads: int = 0) -> None:
        self._scale = partial(VideoReformatter().reformat, interpolation=interpolation, threads=threads)
        self._tone_map = partial(VideoReformatter().reformat, threads=threads)

    def to_image(self, frame: av.VideoFrame, size: Size, transpose: Image.Transpose | None) -> Image.Image:
        """Scale to `size`, then transpose."""
        image = Image.fromarray(self.to_pixels(frame, size))
        return image if transpose is None else image.transpose(transpose)

    def to_pixels(self, frame: av.VideoFrame, size: Size) -> NDArray[np.uint8]:
        layout = "rgba" if any(component.is_alpha for component in frame.format.components) else "rgb24"
        if is_hdr(frame):
            small, trc, primaries = self._scale(frame, *size), ColorTrc.BT709, ColorPrimaries.BT709
            rgb = self._tone_map(small, format=layout, dst_color_trc=trc, dst_color_primaries=primaries)
        else:
            rgb = self._scale(frame, *size, layout)
        pixels = np.asarray(rgb.to_ndarray(), np.uint8)
        if layout == "rgb24":
            return pixels
        return np.asarray(composite_on_white(Image.fromarray(pixels[..., :3]), Image.fromarray(pixels[..., 3])))


def is_hdr(frame: av.VideoFrame) -> bool:
    """Whether the frame is PQ or HLG, as phones record by default."""
    return frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)


def pixel_aspect(track: Track) -> float:
    return float(track.stream.sample_aspect_ratio or track.stream.codec_context.sample_aspect_ratio or 1)


def display_transpose(frame: av.VideoFrame) -> Image.Transpose | None:
    """Return the rotation or flip in the frame's display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    # A stored point (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return _TRANSPOSES.get((True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0))
