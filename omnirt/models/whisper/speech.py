"""Where a recording has speech, by Silero's detector.

The detector misses some whispering and singing, and takes some music for speech. So it only cuts the recording into
passages and says how sure it is of each; Whisper has the last word on the doubtful ones.
"""

from enum import IntEnum
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from omnirt.media.encode import Samples
from omnirt.media.vad import FRAME, SequenceVad

Stretch = tuple[int, int]  # its first sample, and the one after its last

# Lengths are in the detector's frames, of 32 ms.
_BLOCK, _RUN_IN = 512, 32  # Its state drifts until it misses speech, so each block starts afresh, a little early.
_RUN_OUT = 4  # It answers a frame or two late.
_LEVEL, _FAINTEST = 0.07, 1e-4  # It misses quiet speech, so the loudest frame nearby is brought to this level.
ONSET, _OFFSET = 0.5, 0.25
_SHORTEST_PAUSE = 4
_CERTAIN, _CERTAIN_FRAMES = 0.98, 3
_LIKELY, _LIKELY_FRAMES = 0.85, 30
_MARGIN, _NEARBY = 10, 16
_LONG_PAUSE, _LONG_NOISE = 94, 47  # A passage ends at so long a silence, or so much other sound.
_QUIET = 0.1  # of the speech around it

_detector = cache(SequenceVad)


class Evidence(IntEnum):
    NONE = 0
    WEAK = 1
    FAIR = 2  # Most of the sound may be speech, as with a single word.
    STRONG = 3


def speech_probabilities(samples: Samples) -> Samples:
    """One for each `FRAME` samples."""
    count, blocks = -(-len(samples) // FRAME), [np.zeros(0, np.float32)]
    for first in range(0, count, _BLOCK):
        start, end = max(0, first - _RUN_IN), min(first + _BLOCK, count) + _RUN_OUT
        block = samples[start * FRAME : end * FRAME]
        frames = np.pad(block, (0, (end - start) * FRAME - len(block))).reshape(-1, FRAME)
        loudest = sliding_window_view(np.pad(frames.std(1), _RUN_IN), 2 * _RUN_IN + 1).max(1)
        levelled = frames * (_LEVEL / np.maximum(loudest, _FAINTEST))[:, None]
        blocks.append(_detector().speech(levelled)[first - start : -_RUN_OUT])
    return np.concatenate(blocks)


def stretches(probabilities: Samples) -> list[Stretch]:
    """Of what may be speech, from one pause to the next."""
    return [(start * FRAME, end * FRAME) for start, end in _stretches(probabilities)]


def evidence(probabilities: Samples, samples_of_sound: int) -> Evidence:
    runs = [probabilities[start:end] for start, end in _stretches(probabilities)]
    if any(map(_strong, runs)):
        return Evidence.STRONG
    if not runs:
        return Evidence.NONE
    covers = 2 * FRAME * sum(map(len, runs)) >= samples_of_sound
    return Evidence.FAIR if covers and probabilities.max() >= _LIKELY else Evidence.WEAK


def passage_ends(samples: Samples, probabilities: Samples) -> list[int]:
    """Where to cut the recording so that sure speech, with its short pauses, is apart from all other sound."""

    def level(start: int, end: int) -> float:
        return float(samples[start * FRAME : end * FRAME].std())

    phrases: list[tuple[int, int, bool]] = []  # Stretches that are close together are sure if one of them is.
    for start, end in _stretches(probabilities):
        first, _, sure = phrases.pop() if phrases and start - phrases[-1][1] <= _NEARBY else (start, end, False)
        phrases.append((first, end, sure or _strong(probabilities[start:end])))
    passages: list[list[int]] = []
    for start, end in [(start, end) for start, end, sure in phrases if sure]:
        last = passages[-1][1] if passages else -_LONG_PAUSE
        pause = start - last
        if pause < _LONG_NOISE or (pause < _LONG_PAUSE and level(last, start) < _QUIET * level(start, end)):
            passages[-1][1] = end
        else:
            passages.append([start, end])
    cuts = [cut for start, end in passages for cut in (start - _MARGIN, end + _MARGIN)]
    return [*(cut * FRAME for cut in cuts if _NEARBY < cut < len(probabilities) - _NEARBY), len(samples)]


def _stretches(probabilities: Samples) -> list[tuple[int, int]]:
    edges: NDArray[np.intp] = np.flatnonzero(np.diff(probabilities >= _OFFSET, prepend=False, append=False))
    runs: list[tuple[int, int]] = []
    for start, end in edges.reshape(-1, 2).tolist():
        runs.append((runs.pop()[0] if runs and start - runs[-1][1] < _SHORTEST_PAUSE else start, end))
    return [(start, end) for start, end in runs if probabilities[start:end].max() >= ONSET]


def _strong(run: Samples) -> bool:
    return bool((run >= _CERTAIN).sum() >= _CERTAIN_FRAMES or (run >= _LIKELY).sum() >= _LIKELY_FRAMES)
