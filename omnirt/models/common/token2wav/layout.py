"""Names and shapes of weights, for files that have no header that could be fetched alone."""

import math
from collections.abc import Sequence

from omnirt.models.common.token2wav.config import HiftConfig

Shapes = dict[str, tuple[int, ...]]

GAIN, DIRECTION = "parametrizations.weight.original0", "parametrizations.weight.original1"
TIME_FEATURES = 256
HEAD_KERNEL = 7


def generator_shapes(config: HiftConfig, pitch_kernels: Sequence[int], first_kernel: int, transposed: bool) -> Shapes:
    """Of a HiFT that upsamples by `transposed` convolutions, or by repeating."""
    bins, width, spectrum = config.in_channels, config.base_channels, config.istft_params.n_fft + 2
    pitch = config.f0_predictor.cond_channels
    shapes = layer("m_source.l_linear", 1, config.nb_harmonics + 1) | layer("f0_predictor.classifier", 1, pitch)
    for index, kernel in enumerate(pitch_kernels):
        shapes |= _normed(f"f0_predictor.condnet.{2 * index}", pitch, pitch if index else bins, kernel)
    shapes |= _normed("conv_pre", width, bins, first_kernel)
    blocks = list(zip(config.resblock_kernel_sizes, config.resblock_dilation_sizes, strict=True))
    for stage, kernel in enumerate(config.upsample_kernel_sizes):
        channels = (width, width // 2) if transposed else (width // 2, width)
        shapes |= _normed(f"ups.{stage}", *channels, kernel) | {f"ups.{stage}.bias": (width // 2,)}
        width, stride = width // 2, source_stride(config, stage)
        shapes |= layer(f"source_downs.{stage}", width, spectrum, 2 * stride if stride > 1 else 1)
        kernel, dilations = config.source_resblock_kernel_sizes[stage], config.source_resblock_dilation_sizes[stage]
        shapes |= _residual(f"source_resblocks.{stage}", width, kernel, len(dilations))
        for index, (kernel, dilations) in enumerate(blocks, stage * len(blocks)):
            shapes |= _residual(f"resblocks.{index}", width, kernel, len(dilations))
    return shapes | _normed("conv_post", spectrum, width, HEAD_KERNEL)


def source_stride(config: HiftConfig, stage: int) -> int:
    """How many columns of the source's spectrum one step of a stage covers."""
    return math.prod(config.upsample_rates[stage + 1 :])


def layer(name: str, *shape: int) -> Shapes:
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _normed(name: str, *shape: int) -> Shapes:
    return {f"{name}.{GAIN}": (shape[0], 1, 1), f"{name}.{DIRECTION}": shape, f"{name}.bias": shape[:1]}


def _residual(name: str, width: int, kernel: int, layers: int) -> Shapes:
    shapes: Shapes = {}
    for index in range(layers):
        for half in (1, 2):
            shapes |= _normed(f"{name}.convs{half}.{index}", width, width, kernel)
            shapes[f"{name}.activations{half}.{index}.alpha"] = (width,)
    return shapes
