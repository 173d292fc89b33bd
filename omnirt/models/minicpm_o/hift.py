"""Mel frames to sound, a window at a time. Each starts with the last frames of the one before, and fades in over it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.loader.weights import Weights
from omnirt.models.common.token2wav.config import HiftConfig
from omnirt.models.common.token2wav.hift_layers import Layers
from omnirt.models.minicpm_o.code2wav_layout import hift_shapes
from omnirt.models.minicpm_o.hift_network import Filter, Source

OVERLAP = 8  # frames
_FRAME_MULTIPLE = 32  # Libraries plan each convolution anew for each length.


@dataclass(frozen=True, slots=True)
class Tail:
    mel: Tensor  # [OVERLAP, bins]
    source: Tensor  # [samples]
    sound: Tensor  # [samples] on the host; not yet sent


@dataclass(frozen=True, slots=True)
class Stretch:
    tail: Tail | None  # None at the start of a turn
    mel: Tensor  # [frames, bins]
    last: bool
    seed: Sequence[int]  # of its noise


class Hift:
    def __init__(self, config: HiftConfig, weights: Weights) -> None:
        self._platform, self._size = weights.platform, config.frame_samples
        self._held = OVERLAP * self._size
        layers, device = Layers(weights, hift_shapes(config), causal=False), weights.platform.device
        self._source, self._filter = Source(config, layers, device), Filter(config, layers, device)
        self._fade_in, self._fade_out = torch.hamming_window(2 * self._held, periodic=False).chunk(2)

    def __call__(self, rows: Sequence[Stretch]) -> list[tuple[Tensor, Tail]]:
        """The samples to send, on the host, and the next tails."""
        upload, size, held = self._platform.upload, self._size, self._held
        mels = [torch.cat([row.tail.mel, row.mel]) if row.tail else row.mel for row in rows]
        frames = -(-max(map(len, mels)) // _FRAME_MULTIPLE) * _FRAME_MULTIPLE
        padded = torch.stack([F.pad(mel.T, (0, frames - len(mel))) for mel in mels])
        noise = np.stack([source_noise(row.seed, frames * size) for row in rows])
        lengths = upload(torch.tensor([len(mel) for mel in mels]))
        sources = self._source(padded, lengths, upload(torch.from_numpy(noise)))
        for source, row in zip(sources, rows, strict=True):
            if row.tail:
                source[:held] = row.tail.source
        (sounds,) = self._platform.download(self._filter(padded, sources, lengths))()
        spoken = []
        for row, mel, source, sound in zip(rows, mels, sources, sounds, strict=True):
            source, sound = source[: len(mel) * size], sound[: len(mel) * size].clone()
            if row.tail:
                sound[:held] = sound[:held] * self._fade_in + row.tail.sound * self._fade_out
            tail = Tail(mel[-OVERLAP:].clone(), source[-held:].clone(), sound[-held:].clone())
            sound.clamp_(-1, 1)  # The two halves of the window add up to 1.08.
            if not row.last:  # The makers put silence before a turn's first chunk, to make up for what is held back.
                sound = F.pad(sound[:-held], (0 if row.tail else held, 0))
            spoken.append((sound, tail))
        return spoken


def source_noise(seed: Sequence[int], samples: int) -> np.ndarray:
    """A longer draw begins with a shorter one, so the batch's length does not matter."""
    return np.random.default_rng(seed).standard_normal(samples, np.float32)
