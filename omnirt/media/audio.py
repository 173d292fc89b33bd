"""Decodes an audio file, or a video's audio track, to mono or stereo samples."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import accumulate, chain, groupby, repeat, takewhile
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import soxr
from numpy.typing import NDArray

from omnirt.errors import InvalidRequestError
from omnirt.media.container import Track, bounded_duration, open_track
from omnirt.media.protocol import DecodeAudio, DecodeStereo, Samples

# Lossy codecs pad a clip to whole frames, which must not push one of exactly the limit over it.
_PADDING_S = 0.15
_RATES = range(1_000, 768_001)
# Keep FFmpeg from decoding cover art or video, and from searching 16-bit WAV for hidden surround streams.
_OPTIONS = {"max_pixels": "1", "max_probe_packets": "1"}
_JITTER_S = 0.04  # A frame that is later than this follows a gap.
_FILTER_S = 0.1  # The resampler looks at most this far ahead.


class _Downmix:
    """Sums the channels of audio in one format. Their correlations then show which to invert and how to scale."""

    def __init__(self, layout: av.AudioLayout) -> None:
        names = [channel.name for channel in layout.channels]
        self.weights = np.array([len(names) == 1 or not name.startswith("LFE") for name in names], np.float32)
        self._products = np.zeros((len(names), len(names)))

    def add(self, block: Samples) -> Samples:  # [samples, channels]
        if len(self.weights) == 1:
            return block[:, 0]
        weighted = block * self.weights
        self._products += weighted.T @ weighted
        return block @ self.weights

    def inverted_channels(self) -> NDArray[np.bool_]:
        """Return which channels would cancel the loudest one."""
        energy = self._products.diagonal()
        loudest = energy.argmax()
        return np.asarray(self._products[loudest] < -0.5 * np.sqrt(energy * energy[loudest]))

    def active_channels(self) -> int:
        """Count the channels within 20 dB of the loudest: silent ones must not lower the level."""
        energy = self._products.diagonal()
        return int((energy >= energy.max() / 100).sum())


def open_audio(data: bytes | Path) -> AbstractContextManager[Track]:
    return open_track(data, "audio", **_OPTIONS)


def min_duration(data: bytes | Path, max_seconds: float) -> float:
    """Return a lower bound on the duration, without decoding. Reject audio longer than `max_seconds`."""
    with open_audio(data) as track:
        tick = float(track.stream.time_base)
        ticks = accumulate(packet.duration or 0 for packet in track.packets() if not packet.is_discard)
        return bounded_duration(
            "audio", (tick * count for count in ticks), max_seconds, _padding_allowance(track)
        ) - _padding_allowance(track)


def decode_audio(data: bytes | Path, command: DecodeAudio) -> Samples:
    """Decode to mono samples in [-1, 1] at the command's rate."""
    min_duration(data, command.max_seconds)
    samples, mixes = _decode_mono(data, command, repeat(np.False_))
    flips = [mix.inverted_channels() for mix in mixes]
    if any(flip.any() for flip in flips):  # Rare enough to decode twice, rather than hold every channel in memory.
        samples, _ = _decode_mono(data, command, iter(flips))
    if not samples.size:
        raise InvalidRequestError("the audio holds no samples", code="invalid_media")
    return samples.clip(-1, 1, out=samples)[: round(command.max_seconds * command.sample_rate)]


def _decode_mono(
    data: bytes | Path, command: DecodeAudio, flips: Iterator[NDArray[np.bool_] | np.bool_]
) -> tuple[Samples, list[_Downmix]]:
    pieces = [np.empty(0, np.float32)]
    mixes = []
    with open_audio(data) as track:
        frames = _frames_within(track, command.max_seconds)
        # Files that were joined end to end change format partway.
        for (rate, layout, _), run in groupby(frames, lambda frame: (frame.rate, frame.layout, frame.format.name)):
            mix = _Downmix(layout)
            mix.weights *= np.where(next(flips), -1, 1)
            mixed = (mix.add(block.clip(-1, 1)) for block in _float_blocks(run))
            stretch = list(_resample_blocks(mixed, rate, command.sample_rate))
            active_channels = mix.active_channels()
            pieces += [np.divide(piece, active_channels, out=piece) for piece in stretch]
            mixes.append(mix)
    return np.concatenate(pieces), mixes


def _padding_allowance(track: Track) -> float:
    return 1e-6 if track.stream.codec_context.codec.lossless else _PADDING_S


def _frames_within(track: Track, max_seconds: float) -> Iterator[av.AudioFrame]:
    """Enforce the limit again while decoding, since packets may omit or misstate their duration."""
    allowed = max_seconds + _padding_allowance(track)
    seconds = 0.0
    for frame in track.frames(track.packets()):
        seconds += frame.samples / frame.rate
        if seconds > allowed:
            message = f"the audio lasts longer than the limit of {max_seconds:g} s"
            raise InvalidRequestError(message, code="limit_exceeded")
        frame.pts = None
        yield frame


def _float_blocks(frames: Iterable[av.AudioFrame], layout: str | None = None) -> Iterator[Samples]:
    """Convert frames to float32 blocks of [samples, channels]."""
    to_float = av.AudioResampler("flt", layout, frame_size=16_384)
    for frame in chain(frames, [None]):
        for converted in to_float.resample(frame):
            block = np.asarray(converted.to_ndarray(), np.float32).reshape(converted.samples, -1)
            if not np.isfinite(block).all():
                raise InvalidRequestError("the audio holds samples that are NaN or infinite", code="invalid_media")
            yield block


def _resample_blocks(
    blocks: Iterable[Samples], input_rate: int, output_rate: int, channels: int = 1
) -> Iterator[Samples]:
    """Resample blocks of [samples, channels], or of [samples] for one channel."""
    if input_rate not in _RATES:
        message = f"the audio's sample rate of {input_rate} Hz is outside {_RATES[0]} to {_RATES[-1]} Hz"
        raise InvalidRequestError(message, code="invalid_media")
    if input_rate == output_rate:
        yield from blocks
        return
    resampler = soxr.ResampleStream(input_rate, output_rate, channels)
    yield from map(resampler.resample_chunk, blocks)
    yield resampler.resample_chunk(np.empty(0 if channels == 1 else (0, channels), np.float32), last=True)


class _AudioRun(NamedTuple):
    """Audio of one format, without a gap."""

    start_s: float
    rate: int
    layout: av.AudioLayout
    format: str


def decode_stereo(data: bytes, command: DecodeStereo) -> Samples:
    """Decode a time range to [2, samples], with silence in the gaps of the track."""
    stereo, end = np.zeros((2, command.samples), np.float32), 0
    surround = False
    with open_audio(data) as track:
        for run, pairs in groupby(_frames_with_runs(track, command), lambda pair: pair[0]):
            channels = min(2, run.layout.nb_channels)
            mixed = run.layout.nb_channels > 2
            surround |= mixed
            blocks = _float_blocks((frame for _, frame in pairs), "stereo" if mixed else None)
            if not mixed:
                blocks = (block.clip(-1, 1) if channels == 2 else block[:, 0].clip(-1, 1) for block in blocks)
            at = round((run.start_s - command.start_s) * command.sample_rate)
            for block in _resample_blocks(blocks, run.rate, command.sample_rate, channels):
                first, last = max(at, 0), min(at + len(block), command.samples)
                if first < last:
                    stereo[:, first:last] = block[first - at : last - at].T
                    end = last
                at += len(block)
    if surround:  # Its channels were summed, and may together pass full scale.
        stereo /= np.abs(stereo).max(initial=1)
    return stereo[:, :end].clip(-1, 1)


def _frames_with_runs(track: Track, command: DecodeStereo) -> Iterator[tuple[_AudioRun, av.AudioFrame]]:
    """Yield each frame up to the end of the range, with the run that it belongs to."""
    stop_s = command.start_s + command.samples / command.sample_rate + _FILTER_S
    run, position_s = None, 0.0
    # Stop the packets and not the frames, so that `Track.frames` still checks how many packets were bad.
    for frame in track.frames(takewhile(lambda _: position_s < stop_s, track.packets())):  # noqa: B023
        frame_format = frame.rate, frame.layout, frame.format.name
        moved = False
        if command.origin_s is not None and frame.pts is not None:
            frame_s = float(frame.pts * track.stream.time_base) - command.origin_s
            moved = run is None or frame_s > position_s + _JITTER_S
            if moved:
                position_s = frame_s
        if run is None or moved or run[1:] != frame_format:
            run = _AudioRun(position_s, *frame_format)
        position_s += frame.samples / frame.rate
        frame.pts = None
        yield run, frame
