"""Finds a file's kind, size and duration from its packets and first frame. The header's duration is not trusted."""

from collections.abc import Iterator

import numpy as np

from omnirt.media.audio import open_audio
from omnirt.media.clip import display_times, sample_times
from omnirt.media.container import Track, bounded_duration, track_kinds
from omnirt.media.image import SIDEWAYS, display_size, is_image
from omnirt.media.protocol import MediaInfo, ProbeFile
from omnirt.media.video import display_transpose, frames_at, pixel_aspect, scan_video


def probe(data: bytes, command: ProbeFile) -> MediaInfo:
    if command.kind == "image" or (command.kind is None and is_image(data)):
        return MediaInfo("image", *display_size(data, command.max_pixels))
    kinds = track_kinds(data, command.kind or "an image, video or audio")
    if command.kind == "video" or (command.kind is None and "video" in kinds):
        return _probe_video(data, command, "audio" in kinds)
    with open_audio(data) as track:
        seconds = bounded_duration("audio", _audio_durations(track), command.max_seconds, 0)
    return MediaInfo("audio", seconds=seconds - command.start_s, has_audio=True)


def _probe_video(data: bytes, command: ProbeFile, has_audio: bool) -> MediaInfo:
    timeline = scan_video(data, command.max_seconds, command.max_pixels)
    with frames_at(data, timeline.packets, [timeline.start], command.max_pixels) as (track, frames):
        first = next(frames)
        width, height = first.width * pixel_aspect(track), float(first.height)
        if display_transpose(first) in SIDEWAYS:
            width, height = height, width
    times = display_times(timeline)
    gaps = np.diff(np.unique(times))
    mean_fps = len(times) / max(timeline.duration, 1e-6)
    peak_fps = 1 / float(gaps.min()) if gaps.size else mean_fps
    seconds = timeline.duration - command.start_s
    count = len(sample_times(timeline, command.start_s, command.fps)) if seconds > 0 else 0
    return MediaInfo("video", width, height, seconds, count, mean_fps, peak_fps, timeline.start, has_audio)


def _audio_durations(track: Track) -> Iterator[float]:
    """Yield the seconds after each packet. Matroska rounds down or omits durations, so timestamps correct them."""
    stream, ticks, end, stated = track.stream, 0, None, 0
    for packet in track.packets():
        if packet.is_discard:
            continue
        if packet.pts is not None:
            if end is None:  # What comes before the stream's start is the codec's delay.
                ticks -= max(0, (stream.start_time or 0) - packet.pts)
            elif not stated or abs(packet.pts - end) <= 1:
                ticks += packet.pts - end
            end = packet.pts + (packet.duration or 0)
        stated = packet.duration or 0
        ticks += stated
        yield float(ticks * stream.time_base)
