"""HiFT's convolutions, with their weight norm folded in."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.loader.weights import Weights
from omnirt.models.common.token2wav.layout import DIRECTION, GAIN, Shapes

_TRAINING_PREFIX = "generator."


@dataclass(frozen=True, slots=True)
class Convolution:
    weight: Tensor
    bias: Tensor
    padding: tuple[int, int]
    stride: int
    dilation: int

    def __call__(self, x: Tensor) -> Tensor:
        if self.padding[0] == self.padding[1]:
            return F.conv1d(x, self.weight, self.bias, self.stride, self.padding[0], self.dilation)
        return F.conv1d(F.pad(x, self.padding), self.weight, self.bias, self.stride, dilation=self.dilation)


class Layers:
    """Reads `hift.pt`, as it is published or as training leaves it."""

    def __init__(self, weights: Weights, shapes: Shapes, on_host: bool = False, causal: bool = True) -> None:
        """In float32 on the device, or in float64 `on_host`."""
        self._weights, self._shapes, self._on_host, self._causal = weights, shapes, on_host, causal
        self._prefix = _TRAINING_PREFIX if f"{_TRAINING_PREFIX}conv_pre.bias" in weights else ""

    def __getitem__(self, name: str) -> Tensor:
        return self._place(self._stored(name))

    def weight(self, name: str) -> Tensor:
        if f"{name}.weight" in self._shapes:
            return self[f"{name}.weight"]
        gain, direction = (self._stored(f"{name}.{part}").double() for part in (GAIN, DIRECTION))
        return self._place(direction * (gain / direction.norm(dim=(1, 2), keepdim=True)))

    def convolution(self, name: str, *, ahead: bool = False, stride: int = 1, dilation: int = 1) -> Convolution:
        """A causal one looks only back, or only `ahead`; with a stride, it looks one stride back and one ahead."""
        weight = self.weight(name)
        reach = stride - 1 if stride > 1 else (weight.shape[2] - 1) * dilation
        causal = (0, reach) if ahead else (reach, 0)
        padding = causal if self._causal else ((stride if stride > 1 else reach) // 2,) * 2
        return Convolution(weight, self[f"{name}.bias"], padding, stride, dilation)

    def _stored(self, name: str) -> Tensor:
        stored = self._prefix + name
        older = stored.replace(GAIN, "weight_g").replace(DIRECTION, "weight_v")
        return self._weights.stored(older if older in self._weights else stored, *self._shapes[name])

    def _place(self, tensor: Tensor) -> Tensor:
        if self._on_host:
            return tensor.to(torch.float64, copy=True)
        return tensor.float().to(self._weights.platform.device, copy=True)


class Residual:
    def __init__(self, layers: Layers, name: str, dilations: Sequence[int]) -> None:
        self._pairs = [
            [
                (
                    _Snake(layers[f"{name}.activations{half}.{index}.alpha"]),
                    layers.convolution(f"{name}.convs{half}.{index}", dilation=dilation if half == 1 else 1),
                )
                for half in (1, 2)
            ]
            for index, dilation in enumerate(dilations)
        ]

    def __call__(self, x: Tensor, present: Tensor | None = None) -> Tensor:
        """Convolutions that look ahead need `present`, which is 0 after each row's end and 1 before."""
        for pair in self._pairs:
            change = x
            for snake, convolution in pair:
                change = convolution(snake(change if present is None else change * present))
            x = change.add_(x)
        return x


class _Snake:
    def __init__(self, alpha: Tensor) -> None:
        self._alpha = alpha[:, None]
        self._inverse = 1 / (self._alpha + 1e-9)

    def __call__(self, x: Tensor) -> Tensor:
        wave = (x * self._alpha).sin_()
        return torch.addcmul(x, wave.mul_(wave), self._inverse)
