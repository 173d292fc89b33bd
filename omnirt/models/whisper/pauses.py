"""Audio levels: where a window should end, and whether it is silent.

Whisper invents or loses words at a cut in mid-word, and mistimes the words after a long pause.
"""

from itertools import groupby

import torch.nn.functional as F
from torch import Tensor

from omnirt.models.common.mel import SAMPLE_RATE

WINDOW_SAMPLES = 30 * SAMPLE_RATE
_TENTH = SAMPLE_RATE // 10
_LONG_PAUSE, _MARGIN, _EARLIEST_CUT = 30, 3, 200  # in tenths of a second
_QUIET = 0.05  # of the loudest tenth
_FAINT = 0.02  # RMS
_INAUDIBLE = 1e-4  # three steps of 16-bit audio


def _levels(samples: Tensor) -> Tensor:
    """The RMS of each tenth of a second."""
    return samples.unfold(0, _TENTH, _TENTH).std(1) if len(samples) >= _TENTH else samples.new_zeros(0)


def next_window(remaining: Tensor, max_samples: int) -> Tensor:
    """Take a window from the start of `remaining`. Nothing is skipped: a long pause becomes a window of its own."""
    samples = remaining[:max_samples]
    levels, start = _levels(samples), 0
    for quiet, run in groupby((levels < _QUIET * levels.max()).tolist() if len(levels) else []):
        end = start + len(list(run))
        if quiet and end - start >= _LONG_PAUSE and end < len(levels):
            return samples[: _TENTH * (start + _MARGIN if start else end - _MARGIN)]
        start = end
    if len(remaining) <= max_samples:
        return samples
    # Reversed, so that of equally quiet places the last wins.
    latest_first = levels[_EARLIEST_CUT:].unfold(0, _MARGIN, 1).sum(1).flip(0)
    return samples[: len(samples) - _TENTH * int(latest_first.argmin()) - _MARGIN * _TENTH // 2]


def quietest_point(samples: Tensor) -> int:
    """The middle of the quietest tenth of a second."""
    return int(_levels(samples).argmin()) * _TENTH + _TENTH // 2


def is_inaudible(samples: Tensor) -> bool:
    """Whether it is silence or faint, even room noise. The model would hallucinate words for either."""
    if len(samples) < _TENTH // 2 or samples.max() - samples.min() <= 2 * _INAUDIBLE:
        return True
    return len(samples) >= SAMPLE_RATE and is_steady(samples, max_ratio=1.5) and bool(samples.std() < _FAINT)


def is_steady(samples: Tensor, max_ratio: float = 2) -> bool:
    """Whether the level stays constant, as it does for hiss and hum but not for speech."""
    levels = _levels(samples)
    return len(levels) >= _MARGIN and bool(levels.max() <= max_ratio * levels.quantile(0.2))


def audible_seconds(samples: Tensor, start: int = 0) -> float:
    levels = _levels(samples)
    return int((levels[start // _TENTH :] >= _QUIET * levels.max()).sum()) / 10 if len(levels) else 0


def audible_spans(samples: Tensor) -> list[tuple[int, int]]:
    """The start and end, in samples, of each span that is not quiet."""
    levels = _levels(samples)
    loud = F.pad(levels >= _QUIET * levels.max(), (1, 1)) if len(levels) else levels
    return [(start, end) for start, end in (loud.diff().nonzero() * _TENTH).view(-1, 2).tolist()]
