"""HiFT's two halves. Their convolutions look both ways, so what follows a row's end is zeroed before each."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.models.common.token2wav.config import HiftConfig
from omnirt.models.common.token2wav.fourier import Fourier
from omnirt.models.common.token2wav.hift_layers import Layers, Residual
from omnirt.models.common.token2wav.layout import source_stride
from omnirt.models.minicpm_o.code2wav_layout import PITCH_KERNELS


class Source:
    """Harmonics of the pitch, and noise.

    The makers also draw a phase for each overtone. They add it to the first sample, which their resampling never reads.
    """

    def __init__(self, config: HiftConfig, layers: Layers, device: torch.device) -> None:
        self._config, size = config, config.frame_samples
        self._convolutions = [layers.convolution(f"f0_predictor.condnet.{2 * n}") for n in range(len(PITCH_KERNELS))]
        self._classifier = layers["f0_predictor.classifier.weight"], layers["f0_predictor.classifier.bias"]
        self._mix, self._bias = layers["m_source.l_linear.weight"][0], layers["m_source.l_linear.bias"]
        self._spread = self._mix.norm()  # One draw, scaled by this, stands for the mix of a draw for each harmonic.
        self._harmonics = torch.arange(1.0, len(self._mix) + 1).to(device)
        self._offsets = ((torch.arange(size) + 0.5) / size - 0.5).view(2, -1).to(device)  # from a frame's middle

    def __call__(self, mel: Tensor, lengths: Tensor, noise: Tensor) -> Tensor:
        """[rows, samples], from [rows, bins, frames], each row's frames, and normal noise for each sample."""
        config, present, hidden = self._config, _present(lengths, mel.shape[2]), mel
        for convolution in self._convolutions:
            hidden = F.elu(convolution(hidden)) * present
        pitch = F.linear(hidden.transpose(1, 2), *self._classifier).abs() * present.transpose(1, 2)
        # The phase, in turns, runs straight from the middle of one frame to the next, and stands still at both ends.
        rates = pitch * self._harmonics / config.sampling_rate % 1 * config.frame_samples
        middles, between = (rates % 1).cumsum(1) % 1, F.pad(rates[:, 1:], (0, 0, 1, 1))
        slopes = torch.stack([between[:, :-1], between[:, 1:]], 3)
        turns = torch.addcmul(middles[..., None, None], slopes[..., None], self._offsets).flatten(3)
        tone = (turns.mul_(2 * math.pi).sin_().mul_(self._mix[:, None])).sum(2)
        voiced = pitch > config.nsf_voiced_threshold
        level = torch.where(voiced, config.nsf_sigma, config.nsf_alpha / 3) * self._spread
        return torch.tanh(config.nsf_alpha * voiced * tone + level * noise.view_as(tone) + self._bias).flatten(1)


class Filter:
    def __init__(self, config: HiftConfig, layers: Layers, device: torch.device) -> None:
        self._config, self._fourier = config, Fourier(config, device)
        self._first, self._head = layers.convolution("conv_pre"), layers.convolution("conv_post")
        self._stages = [_Stage(config, layers, stage) for stage in range(len(config.upsample_rates))]

    def __call__(self, mel: Tensor, source: Tensor, lengths: Tensor) -> Tensor:
        """[rows, samples]; what follows a row's end means nothing."""
        config, edge = self._config, self._config.istft_params.n_fft // 2
        samples = lengths * config.frame_samples
        places = torch.arange(-edge, source.shape[1] + edge, device=source.device).abs()
        reflected = torch.minimum(places, 2 * (samples[:, None] - 1) - places).clamp(min=0)
        spectrum = self._fourier.spectrum(source.gather(1, reflected)[:, None])
        spectrum *= _present(samples // config.istft_params.hop_len + 1, spectrum.shape[2])
        hidden = self._first(mel) * _present(lengths, mel.shape[2])
        for stage in self._stages:
            hidden, lengths = stage(F.leaky_relu(hidden, config.lrelu_slope), spectrum, lengths)
        return self._fourier.samples(self._head(F.leaky_relu(hidden)), samples)


class _Stage:
    def __init__(self, config: HiftConfig, layers: Layers, stage: int) -> None:
        self._rate, self._last = config.upsample_rates[stage], stage == len(config.upsample_rates) - 1
        self._up = layers.weight(f"ups.{stage}"), layers[f"ups.{stage}.bias"]
        self._padding = (config.upsample_kernel_sizes[stage] - self._rate) // 2
        self._down = layers.convolution(f"source_downs.{stage}", stride=source_stride(config, stage))
        self._source = Residual(layers, f"source_resblocks.{stage}", config.source_resblock_dilation_sizes[stage])
        blocks = enumerate(config.resblock_dilation_sizes, stage * len(config.resblock_dilation_sizes))
        self._blocks = [Residual(layers, f"resblocks.{index}", dilations) for index, dilations in blocks]

    def __call__(self, hidden: Tensor, spectrum: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        hidden, lengths = F.conv_transpose1d(hidden, *self._up, self._rate, self._padding), lengths * self._rate
        if self._last:  # A centred spectrum has one column more than it has hops.
            hidden, lengths = torch.cat([hidden[:, :, 1:2], hidden], 2), lengths + 1
        present = _present(lengths, hidden.shape[2])
        hidden += self._source(self._down(spectrum), present)
        total = self._blocks[0](hidden, present)
        for block in self._blocks[1:]:
            total += block(hidden, present)
        return total.mul_(present / len(self._blocks)), lengths


def _present(lengths: Tensor, steps: int) -> Tensor:
    """[rows, 1, steps]: 1 up to each row's length, then 0."""
    return (torch.arange(steps, device=lengths.device) < lengths[:, None, None]).float()
