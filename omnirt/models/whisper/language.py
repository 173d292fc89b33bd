"""Language detection, including switches of language within a window."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from omnirt.models.common.mel import SAMPLE_RATE
from omnirt.models.whisper.pauses import quietest_point
from omnirt.models.whisper.vad import Span

LogProbs = NDArray[np.float32]

PADDING_SAMPLES = 2 * SAMPLE_RATE  # Detecting the language of a part needs this much padding in the window.
_MIN_PART, _MAX_PART = SAMPLE_RATE // 2, 5 * SAMPLE_RATE
_FULL_WEIGHT_SAMPLES = 3 * SAMPLE_RATE // 2  # Speech is weighted by its length in these units, up to 2.
_CONFIDENT_LOGPROB = np.log(0.6)
# The cost in nats of a switch of language within a window, and between two windows.
_SWITCH_PENALTY, _WINDOW_SWITCH_PENALTY = 1.75, 2.5


def split_spans(samples: Tensor, spans: Sequence[Span]) -> list[Span]:
    """Make the parts whose language is detected: merge a short span with its nearer neighbour, and split a long one."""
    parts = list(spans)
    while len(parts) > 1:
        pauses = [
            (after[0] - before[1], index)
            for index, (before, after) in enumerate(pairwise(parts))
            if min(before[1] - before[0], after[1] - after[0]) < _MIN_PART
        ]
        if not pauses:
            break
        index = min(pauses)[1]
        parts[index : index + 2] = [(parts[index][0], parts[index + 1][1])]
    return [piece for start, end in parts for piece in _split_long_span(samples, start, end)]


def _split_long_span(samples: Tensor, start: int, end: int) -> list[Span]:
    if end - start <= _MAX_PART:
        return [(start, end)]
    cut = start + SAMPLE_RATE + quietest_point(samples[start + SAMPLE_RATE : end - SAMPLE_RATE])
    return _split_long_span(samples, start, cut) + _split_long_span(samples, cut, end)


def find_switches(parts: Sequence[Span], logprobs: LogProbs) -> list[int]:
    """The middle of each pause at which the language changes, by Viterbi's algorithm over [parts, languages]."""
    scores = logprobs * np.array([[_weight(end - start)] for start, end in parts])
    totals = [scores[0]]
    for row in scores[1:]:
        totals.append(row + np.maximum(totals[-1], totals[-1].max() - _SWITCH_PENALTY))
    path = [int(totals[-1].argmax())]
    for total in totals[-2::-1]:
        path.insert(0, int(total.argmax()) if total[path[0]] < total.max() - _SWITCH_PENALTY else path[0])
    # Speech that Whisper can hardly follow gets random languages, and is better transcribed in one piece.
    confident = {language for language, row in zip(path, logprobs, strict=True) if row[language] >= _CONFIDENT_LOGPROB}
    return [
        (before[1] + after[0]) // 2
        for (before, after), (old, new) in zip(pairwise(parts), pairwise(path), strict=True)
        if old != new and confident & {old, new}
    ]


def choose_language(logprobs: LogProbs, previous: int | None, speech_samples: int) -> int:
    """The index of a window's language: the previous window's, unless another is clearly more likely."""
    best = int(logprobs.argmax())
    if previous is None or _weight(speech_samples) * (logprobs[best] - logprobs[previous]) > _WINDOW_SWITCH_PENALTY:
        return best
    return previous


def _weight(samples: int) -> float:
    return min(2, max(samples, _MIN_PART) / _FULL_WEIGHT_SAMPLES)
