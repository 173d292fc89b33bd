"""Whisper's log-mel for the audio encoder: of whole clips, and of a duplex session a second at a time."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnirt.models.common.mel import DYNAMIC_RANGE, HOP_LENGTH, N_FFT, SAMPLE_RATE, log_mel, normalize_mel

SEGMENT_SAMPLES = 30 * SAMPLE_RATE  # the most that the encoder takes at once
FRAMES_PER_TOKEN = 10
UNIT_FRAMES, UNIT_AUDIO_TOKENS = 100, 10  # of a second
MARGIN = 2  # frames on each side of a session's unit, for the convolutions; the first has none before it
# In samples: a session starts with silence, and its newest samples wait for the next unit.
_LEADING_SILENCE, _HELD_BACK = 560, 80
_FLOOR_AFTER, _DROPPED_AT_ONCE = 5 * SAMPLE_RATE, 10 * SAMPLE_RATE


def clip_tokens(samples: int) -> int:
    return (math.ceil(samples / HOP_LENGTH) + 1) // FRAMES_PER_TOKEN


def clip_mel(samples: NDArray[np.float32], bins: int) -> Tensor:
    """[bins, frames] of at most `SEGMENT_SAMPLES` samples, as if padded with silence to that length."""
    mel = log_mel(torch.tensor(np.pad(samples, (0, min(2 * N_FFT, SEGMENT_SAMPLES - len(samples))))), bins)
    return normalize_mel(mel[:, : math.ceil(len(samples) / HOP_LENGTH)], float(mel.max()) - DYNAMIC_RANGE)


class StreamingMel:
    """One session's features. They differ from a whole clip's: their floor follows the peak of the last 20 to 30 s."""

    def __init__(self, bins: int) -> None:
        self._bins = bins
        self._samples: NDArray[np.float32] = np.zeros(_LEADING_SILENCE, np.float32)
        self._peak: float | None = None

    def push(self, second: NDArray[np.float32]) -> Tensor:
        """[bins, 104] for the next 16,000 samples; [bins, 102] for the first."""
        if len(second) != SAMPLE_RATE:
            raise ValueError(f"a unit has {SAMPLE_RATE} samples, and this one has {len(second)}")
        self._samples = np.concatenate([self._samples, second], dtype=np.float32)
        if len(self._samples) - _HELD_BACK >= SEGMENT_SAMPLES:
            self._samples, self._peak = self._samples[_DROPPED_AT_ONCE:], None
        samples = self._samples[:-_HELD_BACK]
        frames = UNIT_FRAMES + 2 * MARGIN + 1  # The last sees past the end, and counts only for this second's floor.
        if self._peak is None:
            mel, self._peak = log_mel(torch.tensor(samples), self._bins), -math.inf
        else:
            mel = log_mel(torch.tensor(samples[-(frames + 2) * HOP_LENGTH :]), self._bins)[:, -frames:]
        self._peak = max(self._peak, float(mel[:, :-1].max()))
        floor = max(self._peak, float(mel[:, -1].max())) - DYNAMIC_RANGE if len(samples) >= _FLOOR_AFTER else -math.inf
        return normalize_mel(mel[:, -frames:-1], floor)
