"""The names and shapes in `hift.pt`, and its reader.

Shapes are derived from the config because a `.pt` file has no header that a memory plan could download alone.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from omnirt.loader.weights import Weights
from omnirt.models.common.token2wav.config import HiFTConfig

Shapes = dict[str, tuple[int, ...]]

GAIN, DIRECTION = "parametrizations.weight.original0", "parametrizations.weight.original1"  # of a weight norm
CONV_POST_KERNEL = 7
_TRAINING_PREFIX = "generator."


def layer_shapes(name: str, *shape: int) -> Shapes:
    """A layer's weight and bias."""
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def check_shapes(weights: Weights, shapes: Shapes) -> None:
    """Raise `ConfigError` for the first weight that is missing or has another shape."""
    for name, shape in shapes.items():
        weights.stored(name, *shape)


def hift_shapes(config: HiFTConfig) -> Shapes:
    bins, width, spectrum = config.in_channels, config.base_channels, config.istft_params.n_fft + 2
    f0_width = config.f0_predictor.cond_channels
    shapes = layer_shapes("m_source.l_linear", 1, config.nb_harmonics + 1)
    shapes |= layer_shapes("f0_predictor.classifier", 1, f0_width)
    for index, kernel in enumerate(config.f0_kernels):
        shapes |= _weight_norm_shapes(
            f"f0_predictor.condnet.{2 * index}", f0_width, f0_width if index else bins, kernel
        )
    shapes |= _weight_norm_shapes("conv_pre", width, bins, config.conv_pre_kernel)
    blocks = list(zip(config.resblock_kernel_sizes, config.resblock_dilation_sizes, strict=True))
    for stage, kernel in enumerate(config.upsample_kernel_sizes):
        channels = (width // 2, width) if config.causal else (width, width // 2)  # a transposed convolution's
        shapes |= _weight_norm_shapes(f"ups.{stage}", *channels, kernel) | {f"ups.{stage}.bias": (width // 2,)}
        width, stride = width // 2, source_stride(config, stage)
        shapes |= layer_shapes(f"source_downs.{stage}", width, spectrum, 2 * stride if stride > 1 else 1)
        kernel, dilations = config.source_resblock_kernel_sizes[stage], config.source_resblock_dilation_sizes[stage]
        shapes |= _resblock_shapes(f"source_resblocks.{stage}", width, kernel, dilations)
        for index, (kernel, dilations) in enumerate(blocks, stage * len(blocks)):
            shapes |= _resblock_shapes(f"resblocks.{index}", width, kernel, dilations)
    return shapes | _weight_norm_shapes("conv_post", spectrum, width, CONV_POST_KERNEL)


def source_stride(config: HiFTConfig, stage: int) -> int:
    """How many columns of the source's spectrum one step of an upsampling stage covers."""
    return math.prod(config.upsample_rates[stage + 1 :])


def _weight_norm_shapes(name: str, *shape: int) -> Shapes:
    return {f"{name}.{GAIN}": (shape[0], 1, 1), f"{name}.{DIRECTION}": shape, f"{name}.bias": shape[:1]}


def _resblock_shapes(name: str, width: int, kernel: int, dilations: Sequence[int]) -> Shapes:
    shapes: Shapes = {}
    for index in range(len(dilations)):
        for half in (1, 2):
            shapes |= _weight_norm_shapes(f"{name}.convs{half}.{index}", width, width, kernel)
            shapes[f"{name}.activations{half}.{index}.alpha"] = (width,)
    return shapes


class HiFTWeights:
    """Reads `hift.pt`, as published or as training saves it: in float32 on the device, or in float64 `on_host`."""

    def __init__(self, config: HiFTConfig, weights: Weights, on_host: bool = False) -> None:
        self.config, self.device = config, weights.platform.device
        self._weights, self._shapes, self._on_host = weights, hift_shapes(config), on_host
        self._prefix = _TRAINING_PREFIX if f"{_TRAINING_PREFIX}conv_pre.bias" in weights else ""

    def __getitem__(self, name: str) -> Tensor:
        return self._place(self._read(name))

    def layer(self, name: str) -> tuple[Tensor, Tensor]:
        """A layer's weight, with any weight norm folded in, and its bias."""
        if f"{name}.weight" in self._shapes:
            return self[f"{name}.weight"], self[f"{name}.bias"]
        gain, direction = (self._read(f"{name}.{part}").double() for part in (GAIN, DIRECTION))
        return self._place(direction * (gain / direction.norm(dim=(1, 2), keepdim=True))), self[f"{name}.bias"]

    def _read(self, name: str) -> Tensor:
        key = self._prefix + name
        legacy_key = key.replace(GAIN, "weight_g").replace(DIRECTION, "weight_v")
        return self._weights.stored(legacy_key if legacy_key in self._weights else key, *self._shapes[name])

    def _place(self, tensor: Tensor) -> Tensor:
        if self._on_host:
            return tensor.to(torch.float64, copy=True)
        return tensor.float().to(self.device, copy=True)
