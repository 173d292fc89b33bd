"""Mel frames to sound, a chunk at a time. Each chunk reruns just the earlier frames that can reach it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.loader.weights import Weights
from omnirt.models.common.token2wav.hift_layers import Layers
from omnirt.models.common.token2wav.layout import HEAD_KERNEL
from omnirt.models.cosyvoice3.config import CausalHiftConfig
from omnirt.models.cosyvoice3.hift_filter import Filter
from omnirt.models.cosyvoice3.hift_source import Source
from omnirt.models.cosyvoice3.vocoder_layout import PITCH_KERNELS, hift_shapes

_FRAME_MULTIPLE = 8  # Libraries plan each convolution anew for each length.


@dataclass(frozen=True, slots=True)
class Tail:
    """What the next chunk needs of those before it."""

    mel: Tensor  # [frames, bins]: the context, and then the frames that are not spoken yet
    first: int = 0  # the place of its first frame
    spoken: int = 0  # frames
    turns: float = 0.0  # the fundamental's phase at the end of those

    @property
    def frames(self) -> int:
        return self.first + len(self.mel)


class Hift:
    """In float32, whatever the stage's dtype."""

    def __init__(self, config: CausalHiftConfig, weights: Weights, most_frames: int) -> None:
        self._config, self._platform = config, weights.platform
        self._context, self._held = context_frames(config), held_frames(config)
        shapes = hift_shapes(config)
        self.source = Source(config, Layers(weights, shapes, on_host=True), most_frames)
        self._filter = Filter(config, Layers(weights, shapes), weights.platform.device)

    def start(self) -> Tail:
        return Tail(torch.zeros(0, self._config.in_channels))

    def __call__(self, rows: Sequence[tuple[Tail, Tensor, bool]]) -> list[tuple[Tensor, Tail]]:
        """For each tail, new mel and whether that is the last: the new samples, on the host, and the next tail."""
        size, window = self._config.frame_samples, self._config.istft_params.n_fft
        lengths = [len(tail.mel) + len(new) for tail, new, _ in rows]
        frames = -(-max(lengths) // _FRAME_MULTIPLE) * _FRAME_MULTIPLE
        mels = torch.zeros(len(rows), self._config.in_channels, frames)
        sources = torch.zeros(len(rows), 1, frames * size + window)
        spans = []
        for row, (tail, new, last) in enumerate(rows):
            mel, start = torch.cat([tail.mel, new]), tail.spoken - tail.first
            end = len(mel) if last else max(start, len(mel) - self._held)
            pitch = self.source.pitch(mel)
            turns = F.pad(self.source.turns(pitch), (1, 0))
            turns += tail.turns - turns[start].item()
            source = F.pad(self.source.samples(pitch, turns[1:], tail.first)[None], (window // 2,) * 2, "reflect")
            mels[row, :, : len(mel)], sources[row, :, : source.shape[1]] = mel.T, source
            kept = max(0, end - self._context)
            after = Tail(mel[kept:].clone(), tail.first + kept, tail.first + end, turns[end].item() % 1)
            spans.append((slice(start * size, end * size), after))
        inputs = map(self._platform.upload, (mels, sources, torch.tensor(lengths) * size))
        (sounds,) = self._platform.download(self._filter(*inputs))()
        return [(sound[span].clone(), after) for sound, (span, after) in zip(sounds, spans, strict=True)]


def held_frames(config: CausalHiftConfig) -> int:
    """How many later frames can reach a sample: the longest look ahead, and one for the windows that overlap."""
    return max(config.conv_pre_look_right, PITCH_KERNELS[0] - 1) + 1


def context_frames(config: CausalHiftConfig) -> int:
    """How many earlier frames can."""

    def block(kernel: int, dilations: Sequence[int]) -> int:
        return (kernel - 1) * (sum(dilations) + len(dilations))

    reach, rate, window = 0.0, 1, config.istft_params.n_fft / config.frame_samples
    source = sum(kernel - 1 for kernel in PITCH_KERNELS[1:]) + window
    widest = max(map(block, config.resblock_kernel_sizes, config.resblock_dilation_sizes))
    for stage, kernel in enumerate(config.upsample_kernel_sizes):
        rate *= config.upsample_rates[stage]
        branch = 1 + block(config.source_resblock_kernel_sizes[stage], config.source_resblock_dilation_sizes[stage])
        reach = max(reach + kernel / rate, source + branch / rate) + widest / rate
    return math.ceil(reach + HEAD_KERNEL / rate + window)
