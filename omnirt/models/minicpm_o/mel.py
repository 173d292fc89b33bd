"""Whisper's log-mel as the audio encoder takes it: of whole clips, and of a call, a second at a time."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnirt.models.common.mel import log_mel, normalize_mel

SAMPLE_RATE = 16000
HOP = 160
PIECE = 30 * SAMPLE_RATE  # the most that the encoder hears at once
FRAMES_PER_ROW = 10
UNIT_FRAMES, UNIT_ROWS = 100, 10  # of a second
MARGIN = 2  # frames on each side of a call's second, for the convolutions; the first has none before it
_FFT = 400
_RANGE = 8  # powers of ten below the peak
# A call starts with silence, and its newest samples wait for the next second.
_LEAD, _WAITING = 560, 80
_SETTLED, _SHED = 5 * SAMPLE_RATE, 10 * SAMPLE_RATE


def clip_rows(samples: int) -> int:
    return (math.ceil(samples / HOP) + 1) // FRAMES_PER_ROW


def clip_mel(samples: NDArray[np.float32], bins: int) -> Tensor:
    """[bins, frames] of at most `PIECE` samples, as if silence filled the rest of it."""
    mel = _log_mel(np.pad(samples, (0, min(2 * _FFT, PIECE - len(samples)))), bins)
    return _scaled(mel[:, : math.ceil(len(samples) / HOP)], float(mel.max()) - _RANGE)


class StreamingMel:
    """One call's features. Their floor follows the peak of the last 20 to 30 s, so they are not a whole clip's."""

    def __init__(self, bins: int) -> None:
        self._bins = bins
        self._samples: NDArray[np.float32] = np.zeros(_LEAD, np.float32)
        self._peak: float | None = None

    def push(self, second: NDArray[np.float32]) -> Tensor:
        """[bins, 104] for the next 16,000 samples; [bins, 102] for the first."""
        if len(second) != SAMPLE_RATE:
            raise ValueError(f"a unit has {SAMPLE_RATE} samples, and this one has {len(second)}")
        self._samples = np.concatenate([self._samples, second], dtype=np.float32)
        if len(self._samples) - _WAITING >= PIECE:
            self._samples, self._peak = self._samples[_SHED:], None
        heard = self._samples[:-_WAITING]
        frames = UNIT_FRAMES + 2 * MARGIN + 1  # The last sees past the end, and counts only for this second's floor.
        if self._peak is None:
            mel, self._peak = _log_mel(heard, self._bins), -math.inf
        else:
            mel = _log_mel(heard[-frames * HOP - 2 * HOP :], self._bins)[:, -frames:]
        self._peak = max(self._peak, float(mel[:, :-1].max()))
        floor = max(self._peak, float(mel[:, -1].max())) - _RANGE if len(heard) >= _SETTLED else -math.inf
        return _scaled(mel[:, -frames:-1], floor)


def _log_mel(samples: NDArray[np.float32], bins: int) -> Tensor:
    return log_mel(torch.tensor(samples), bins)


def _scaled(mel: Tensor, floor: float) -> Tensor:
    return normalize_mel(mel, floor)
