"""HiFT's network: mel frames and a source to samples."""

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.models.common.token2wav.config import HiftConfig
from omnirt.models.common.token2wav.fourier import Fourier
from omnirt.models.common.token2wav.hift_layers import Layers, Residual
from omnirt.models.common.token2wav.layout import source_stride


class Filter:
    def __init__(self, config: HiftConfig, layers: Layers, device: torch.device) -> None:
        self._config = config
        self._first = layers.convolution("conv_pre", ahead=True)
        self._stages = [_Stage(config, layers, stage) for stage in range(len(config.upsample_rates))]
        self._head = layers.convolution("conv_post")
        self._fourier = Fourier(config, device)

    def __call__(
        self,
        mel: Tensor,  # [batch, bins, frames], zeros after a row's end
        source: Tensor,  # [batch, 1, samples + n_fft], each row reflected by half a window at both of its ends
        lengths: Tensor,  # [batch], in samples
    ) -> Tensor:
        """[batch, samples]; what follows a row's end means nothing."""
        spectrum, hidden = self._fourier.spectrum(source), self._first(mel)
        for stage in self._stages:
            hidden = stage(F.leaky_relu(hidden, self._config.lrelu_slope), spectrum)
        return self._fourier.samples(self._head(F.leaky_relu(hidden)), lengths)


class _Stage:
    def __init__(self, config: HiftConfig, layers: Layers, stage: int) -> None:
        self._rate, self._last = config.upsample_rates[stage], stage == len(config.upsample_rates) - 1
        self._up = layers.convolution(f"ups.{stage}")
        self._down = layers.convolution(f"source_downs.{stage}", stride=source_stride(config, stage))
        self._source = Residual(layers, f"source_resblocks.{stage}", config.source_resblock_dilation_sizes[stage])
        blocks = enumerate(config.resblock_dilation_sizes, stage * len(config.resblock_dilation_sizes))
        self._blocks = [Residual(layers, f"resblocks.{index}", dilations) for index, dilations in blocks]

    def __call__(self, hidden: Tensor, spectrum: Tensor) -> Tensor:
        hidden = self._up(hidden.repeat_interleave(self._rate, 2))
        if self._last:  # A centred spectrum has one column more than it has hops.
            hidden = torch.cat([hidden[:, :, 1:2], hidden], 2)
        hidden += self._source(self._down(spectrum))
        total = self._blocks[0](hidden)
        for block in self._blocks[1:]:
            total += block(hidden)
        return total.div_(len(self._blocks))
