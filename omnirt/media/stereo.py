"""A stretch of any audio file, or of the sound track of a video, as two channels."""

from collections.abc import Iterator
from itertools import groupby, takewhile
from typing import NamedTuple

import av
import numpy as np

from omnirt.media.audio import Samples, float_blocks, open_sound, resampled
from omnirt.media.container import Track
from omnirt.media.protocol import StereoJob

_JITTER_S = 0.04  # A frame that is later than this follows a gap.
_FILTER_S = 0.1  # The resampler looks this far ahead, at most.


class _Run(NamedTuple):
    """Sound of one format, without a gap."""

    start_s: float
    rate: int
    layout: av.AudioLayout
    format: str


def decode_stereo(data: bytes, job: StereoJob) -> Samples:
    sound, end = np.zeros((2, job.samples), np.float32), 0
    surround = False
    with open_sound(data) as track:
        for run, pairs in groupby(_timed(track, job), lambda pair: pair[0]):
            channels = min(2, run.layout.nb_channels)
            mixed = run.layout.nb_channels > 2
            surround |= mixed
            blocks = float_blocks((frame for _, frame in pairs), "stereo" if mixed else None)
            if not mixed:
                blocks = (block.clip(-1, 1) if channels == 2 else block[:, 0].clip(-1, 1) for block in blocks)
            at = round((run.start_s - job.start_s) * job.sample_rate)
            for block in resampled(blocks, run.rate, job.sample_rate, channels):
                first, last = max(at, 0), min(at + len(block), job.samples)
                if first < last:
                    sound[:, first:last], end = block[first - at : last - at].T, last
                at += len(block)
    if surround:  # Its channels were summed, and may together pass full scale.
        sound /= np.abs(sound).max(initial=1)
    return sound[:, :end].clip(-1, 1)


def _timed(track: Track, job: StereoJob) -> Iterator[tuple[_Run, av.AudioFrame]]:
    """The frames up to the end of the stretch, each with its run."""
    stop_s = job.start_s + job.samples / job.sample_rate + _FILTER_S
    run, now = None, 0.0
    # It is the packets that are cut short, so that the track still tells whether too many of them were bad.
    for frame in track.frames(takewhile(lambda _: now < stop_s, track.packets())):  # noqa: B023
        form, moved = (frame.rate, frame.layout, frame.format.name), False
        if job.origin_s is not None and frame.pts is not None:
            due = float(frame.pts * track.stream.time_base) - job.origin_s
            if moved := run is None or due > now + _JITTER_S:
                now = due
        if run is None or moved or run[1:] != form:
            run = _Run(now, *form)
        now += frame.samples / frame.rate
        frame.pts = None
        yield run, frame
