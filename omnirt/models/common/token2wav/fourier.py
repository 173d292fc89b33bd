"""HiFT's Fourier transforms, as convolutions, for any device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.models.common.token2wav.config import HiftConfig

_LARGEST_MAGNITUDE = 100


class Fourier:
    def __init__(self, config: HiftConfig, device: torch.device) -> None:
        self._hop, self._edge = config.istft_params.hop_len, config.istft_params.n_fft // 2
        self._limit = config.audio_limit
        self._analysis, self._synthesis, self._overlap = (
            basis[:, None].float().to(device) for basis in _bases(config.istft_params.n_fft)
        )

    def spectrum(self, source: Tensor) -> Tensor:
        """From [batch, 1, samples + n_fft], each row reflected by half a window at both of its ends."""
        return F.conv1d(source, self._analysis, stride=self._hop)

    def samples(self, predicted: Tensor, lengths: Tensor) -> Tensor:
        """[batch, samples], from the network's output and each row's length in samples."""
        hop, (magnitude, phase) = self._hop, predicted.chunk(2, 1)
        present = (hop * torch.arange(phase.shape[2], device=phase.device) <= lengths[:, None, None]).float()
        magnitude, phase = magnitude.exp().clamp(max=_LARGEST_MAGNITUDE) * present, phase.sin()
        parts = torch.cat([magnitude * phase.cos(), magnitude * phase.sin()], 1)
        samples = F.conv_transpose1d(parts, self._synthesis, stride=hop)
        samples /= F.conv_transpose1d(present, self._overlap, stride=hop)
        return samples[:, 0, self._edge : -self._edge].clamp(-self._limit, self._limit)


def _bases(size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Windowed waves, real then imaginary, to and from a one-sided spectrum; and the window squared."""
    window, bins = torch.hann_window(size, dtype=torch.float64), torch.arange(size // 2 + 1, dtype=torch.float64)
    angles = bins[:, None] * torch.arange(size) * (2 * math.pi / size)
    waves = torch.cat([angles.cos(), -angles.sin()]) * window
    mirrored = torch.where((bins > 0) & (bins < size // 2), 2.0, 1.0).repeat(2)
    return waves, waves * mirrored[:, None] / size, window[None] ** 2
