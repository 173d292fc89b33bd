"""What a file holds, from its packets and its first picture. A header's word on the length counts for nothing."""

from collections.abc import Iterator

import numpy as np

from omnirt.media.audio import open_sound
from omnirt.media.clip import kept_times, shown_times
from omnirt.media.container import Track, kinds_of_track, length_within
from omnirt.media.image import SIDEWAYS, is_image, shown_size
from omnirt.media.protocol import Probed, ProbeJob
from omnirt.media.video import frames_at, pixel_aspect, scan, turn_of


def probe(data: bytes, job: ProbeJob) -> Probed:
    if job.kind == "image" or (job.kind is None and is_image(data)):
        return Probed("image", *shown_size(data, job.max_pixels))
    kinds = kinds_of_track(data, job.kind or "an image, video or audio")
    if job.kind == "video" or (job.kind is None and "video" in kinds):
        return _video(data, job, "audio" in kinds)
    with open_sound(data) as track:
        seconds = length_within("audio", _lengths(track), job.max_seconds, 0)
    return Probed("audio", seconds=seconds - job.start_s, has_sound=True)


def _video(data: bytes, job: ProbeJob, has_sound: bool) -> Probed:
    timeline = scan(data, job.max_seconds, job.max_pixels)
    with frames_at(data, timeline.packets, [timeline.start], job.max_pixels) as (track, frames):
        first = next(frames)
        width, height = first.width * pixel_aspect(track), float(first.height)
        if turn_of(first) in SIDEWAYS:
            width, height = height, width
    times = shown_times(timeline)
    gaps = np.diff(np.unique(times))
    mean_fps = len(times) / max(timeline.duration, 1e-6)
    peak_fps = 1 / float(gaps.min()) if gaps.size else mean_fps
    seconds = timeline.duration - job.start_s
    count = len(kept_times(timeline, job.start_s, job.fps)) if seconds > 0 else 0
    return Probed("video", width, height, seconds, count, mean_fps, peak_fps, timeline.start, has_sound)


def _lengths(track: Track) -> Iterator[float]:
    """The seconds after each packet. Matroska rounds a packet's duration down or omits it; the next time tells it."""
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
