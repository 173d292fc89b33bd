"""Finds the speech in a recording with Silero's voice activity detector.

The detector misses some whispering and singing, and takes some music for speech. So it only cuts the recording into
passages and rates the evidence for each. Whisper decides the uncertain ones.
"""

from enum import IntEnum
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from omnirt.media.protocol import Samples
from omnirt.media.vad import VAD_FRAME_SAMPLES, SequenceVad

Span = tuple[int, int]  # start and end in samples; the end is exclusive

# Lengths are in the detector's frames, of 32 ms.
_BLOCK, _LEAD_IN = 512, 32  # Its state drifts until it misses speech, so it is reset a little before each block.
_LEAD_OUT = 4  # Its output lags by a frame or two.
_TARGET_LEVEL, _MIN_LEVEL = 0.07, 1e-4  # It misses quiet speech, so the audio is normalised locally.
ONSET, _OFFSET = 0.5, 0.25
_MIN_PAUSE = 4
_CERTAIN, _CERTAIN_FRAMES = 0.98, 3
_LIKELY, _LIKELY_FRAMES = 0.85, 30
_MARGIN, _NEARBY = 10, 16
_LONG_PAUSE, _LONG_NOISE = 94, 47  # A passage ends after this much silence, or this much noise.
_QUIET = 0.1  # of the speech around it

_detector = cache(SequenceVad)


class SpeechEvidence(IntEnum):
    """How sure the detector is that a window has speech."""

    NONE = 0
    WEAK = 1
    FAIR = 2  # Most of the audio may be speech, as with a single word.
    STRONG = 3


def speech_probabilities(samples: Samples) -> Samples:
    """The probability of speech in each frame of `VAD_FRAME_SAMPLES` samples."""
    count, blocks = -(-len(samples) // VAD_FRAME_SAMPLES), [np.zeros(0, np.float32)]
    for first in range(0, count, _BLOCK):
        start, end = max(0, first - _LEAD_IN), min(first + _BLOCK, count) + _LEAD_OUT
        block = samples[start * VAD_FRAME_SAMPLES : end * VAD_FRAME_SAMPLES]
        frames = np.pad(block, (0, (end - start) * VAD_FRAME_SAMPLES - len(block))).reshape(-1, VAD_FRAME_SAMPLES)
        loudest = sliding_window_view(np.pad(frames.std(1), _LEAD_IN), 2 * _LEAD_IN + 1).max(1)
        levelled = frames * (_TARGET_LEVEL / np.maximum(loudest, _MIN_LEVEL))[:, None]
        blocks.append(_detector().speech(levelled)[first - start : -_LEAD_OUT])
    return np.concatenate(blocks)


def speech_spans(probabilities: Samples) -> list[Span]:
    """The spans that may be speech, each from one pause to the next."""
    return [(start * VAD_FRAME_SAMPLES, end * VAD_FRAME_SAMPLES) for start, end in _frame_spans(probabilities)]


def rate_evidence(probabilities: Samples, audible_samples: int) -> SpeechEvidence:
    runs = [probabilities[start:end] for start, end in _frame_spans(probabilities)]
    if any(map(_is_strong, runs)):
        return SpeechEvidence.STRONG
    if not runs:
        return SpeechEvidence.NONE
    covers = 2 * VAD_FRAME_SAMPLES * sum(map(len, runs)) >= audible_samples
    return SpeechEvidence.FAIR if covers and probabilities.max() >= _LIKELY else SpeechEvidence.WEAK


def passage_ends(samples: Samples, probabilities: Samples) -> list[int]:
    """Where to cut the recording to separate certain speech, with its short pauses, from all other audio."""

    def level(start: int, end: int) -> float:
        return float(samples[start * VAD_FRAME_SAMPLES : end * VAD_FRAME_SAMPLES].std())

    phrases: list[tuple[int, int, bool]] = []  # Spans that are close together are strong if any of them is.
    for start, end in _frame_spans(probabilities):
        strong = _is_strong(probabilities[start:end])
        if phrases and start - phrases[-1][1] <= _NEARBY:
            phrases[-1] = (phrases[-1][0], end, phrases[-1][2] or strong)
        else:
            phrases.append((start, end, strong))
    passages: list[list[int]] = []
    for start, end in [(start, end) for start, end, strong in phrases if strong]:
        last = passages[-1][1] if passages else -_LONG_PAUSE
        pause = start - last
        if pause < _LONG_NOISE or (pause < _LONG_PAUSE and level(last, start) < _QUIET * level(start, end)):
            passages[-1][1] = end
        else:
            passages.append([start, end])
    cuts = [cut for start, end in passages for cut in (start - _MARGIN, end + _MARGIN)]
    return [*(cut * VAD_FRAME_SAMPLES for cut in cuts if _NEARBY < cut < len(probabilities) - _NEARBY), len(samples)]


def _frame_spans(probabilities: Samples) -> list[tuple[int, int]]:
    boundaries: NDArray[np.intp] = np.flatnonzero(np.diff(probabilities >= _OFFSET, prepend=False, append=False))
    runs: list[tuple[int, int]] = []
    for start, end in boundaries.reshape(-1, 2).tolist():
        runs.append((runs.pop()[0] if runs and start - runs[-1][1] < _MIN_PAUSE else start, end))
    return [(start, end) for start, end in runs if probabilities[start:end].max() >= ONSET]


def _is_strong(run: Samples) -> bool:
    return bool((run >= _CERTAIN).sum() >= _CERTAIN_FRAMES or (run >= _LIKELY).sum() >= _LIKELY_FRAMES)
