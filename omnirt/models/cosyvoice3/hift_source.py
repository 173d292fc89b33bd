"""What HiFT filters: harmonics of the pitch, and noise.

It runs on the host in float64, which not every device has: the phase sums the pitch of all earlier frames.
"""

import math
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.models.common.token2wav.config import HiftConfig
from omnirt.models.common.token2wav.hift_layers import Layers
from omnirt.models.cosyvoice3.vocoder_layout import PITCH_KERNELS

_NOISE_SEED = 1
_DRAW_FRAMES = 100


class Source:
    def __init__(self, config: HiftConfig, layers: Layers, most_frames: int) -> None:
        self._config, self._most_frames = config, most_frames
        self._convolutions = [
            layers.convolution(f"f0_predictor.condnet.{2 * index}", ahead=not index)
            for index in range(len(PITCH_KERNELS))
        ]
        self._classifier = layers["f0_predictor.classifier.weight"], layers["f0_predictor.classifier.bias"]
        self._mix, self._bias = layers["m_source.l_linear.weight"][0], layers["m_source.l_linear.bias"]

    def pitch(self, mel: Tensor) -> Tensor:
        """In hertz, [frames], from [frames, bins]."""
        hidden = mel.double().T
        for convolution in self._convolutions:
            hidden = F.elu(convolution(hidden))
        return F.linear(hidden.T, *self._classifier)[:, 0].abs()

    def turns(self, pitch: Tensor) -> Tensor:
        """How often the fundamental has gone round by the end of each frame."""
        return pitch.cumsum(0) * (self._config.frame_samples / self._config.sampling_rate)

    def samples(self, pitch: Tensor, turns: Tensor, first_frame: int) -> Tensor:
        """[samples] float32. The model was trained with a phase that stands still within each frame."""
        config, voiced = self._config, pitch > self._config.nsf_voiced_threshold
        harmonics = torch.sin(2 * math.pi * turns[:, None] * torch.arange(1, len(self._mix) + 1))
        tone = config.nsf_alpha * (harmonics @ self._mix) * voiced + self._bias
        level = torch.where(voiced, config.nsf_sigma, config.nsf_alpha / 3)
        noise = self._noise[first_frame : first_frame + len(pitch)]
        return torch.addcmul(tone.float()[:, None], level[:, None], noise).tanh_().flatten()

    @cached_property
    def _noise(self) -> Tensor:
        """[frames, samples]: a uniform draw for each harmonic, already mixed. The checkpoint does not hold it."""
        generator, mix = torch.Generator().manual_seed(_NOISE_SEED), self._mix.float()
        noise = torch.empty(self._most_frames, self._config.frame_samples)
        for part in noise.split(_DRAW_FRAMES):
            part.copy_(torch.rand(*part.shape, len(mix), generator=generator) @ mix)
        return noise
