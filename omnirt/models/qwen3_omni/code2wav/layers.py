"""Causal layers that continue from the previous chunk. Inputs are [batch, time, channels], which convolves fastest."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from omnirt.loader.weights import Weights


@dataclass(frozen=True, slots=True)
class SignalShape:
    """The channels and time resolution of a layer's input."""

    channels: int
    rate: int  # time steps in a codec frame
    delay: int = 0  # time steps at the start of a stream that hold no signal and count as padding

    def upsampled(self, stride: int, channels: int, lookahead: bool) -> "SignalShape":
        return SignalShape(channels, self.rate * stride, (self.delay + lookahead) * stride)


class StreamingCache:
    """The end of each layer's input from the previous chunk. Layers read their parts in the order in which they run."""

    def __init__(self, previous: Tensor, starts: Tensor, lengths: Tensor) -> None:
        self.updated: list[Tensor] = []  # each layer's part of the next chunk's cache, flat
        self.starts = starts  # [batch]: frames before this chunk
        self._lengths = lengths  # [batch]: frames in this chunk, without its padding
        self._previous, self._offset = previous, 0
        self._has_history = (starts > 0).to(previous.dtype)[:, None, None]
        self._indices: dict[tuple[int, int], Tensor] = {}

    def prepend_context(self, x: Tensor, context: int, signal: SignalShape) -> Tensor:
        """Return `x` preceded by `context` cached time steps, and save its last ones for the next chunk."""
        batch, _, channels = x.shape
        first = self._offset
        self._offset += context * channels
        joined = torch.cat([self._previous[:, first : self._offset].unflatten(1, (context, channels)), x], dim=1)
        if signal.delay:
            joined[:, context : context + signal.delay].mul_(self._has_history)
        key = context, signal.rate
        if key not in self._indices:
            ends = torch.arange(batch, device=x.device) * joined.shape[1] + self._lengths * signal.rate
            self._indices[key] = (ends[:, None] + torch.arange(context, device=x.device)).flatten()
        self.updated.append(joined.flatten(0, 1).index_select(0, self._indices[key]).view(batch, -1))
        return joined


StreamingLayer = Callable[[Tensor, StreamingCache], Tensor]
KERNEL_SIZE = 7
_SNAKE_GROUP = 32  # time steps


class CausalConv:
    """A 1-D convolution that is padded on the left with the previous chunk."""

    def __init__(
        self, weights: Weights, name: str, signal: SignalShape, outputs: int, dilation: int = 1, groups: int = 1
    ) -> None:
        dtype = weights.platform.convolving_dtype(weights.dtype)
        weight = weights.tensor(f"{name}.conv.weight", outputs, signal.channels // groups, KERNEL_SIZE).to(dtype)
        self._weight = weight.transpose(1, 2).contiguous()[:, None].permute(0, 3, 1, 2)  # channels-last
        self._bias = weights.tensor(f"{name}.conv.bias", outputs).to(dtype)
        self._signal, self._dilation, self._groups = signal, dilation, groups

    def __call__(self, x: Tensor, cache: StreamingCache) -> Tensor:
        joined = cache.prepend_context(x, (KERNEL_SIZE - 1) * self._dilation, self._signal).to(self._weight.dtype)
        # Only conv2d has a channels-last kernel, so treat the signal as an image of height 1.
        image = joined[:, None].permute(0, 3, 1, 2)
        y = F.conv2d(image, self._weight, self._bias, dilation=(1, self._dilation), groups=self._groups)
        return y[:, :, 0].transpose(1, 2).to(x.dtype)


class CausalTransConv:
    """A transposed convolution, as a matmul that gives `stride` time steps for each input step.

    With `lookahead` the outputs need the next input step too, so they come one step late and the first are padding.
    """

    def __init__(
        self, weights: Weights, name: str, signal: SignalShape, outputs: int, stride: int, lookahead: bool
    ) -> None:
        taps = 1 + lookahead
        weight = weights.tensor(f"{name}.conv.weight", signal.channels, outputs, taps * stride)
        weight = rearrange(weight.unflatten(2, (taps, stride)).flip(2), "inp out tap step -> (step out) (tap inp)")
        bias = weights.tensor(f"{name}.conv.bias", outputs).repeat(stride)
        self._linear = weights.platform.linear(weight.contiguous(), bias)
        self._signal, self._outputs, self._lookahead = signal, outputs, lookahead

    def __call__(self, x: Tensor, cache: StreamingCache) -> Tensor:
        if self._lookahead:
            joined = cache.prepend_context(x, 1, self._signal)
            x = torch.cat([joined[:, :-1], joined[:, 1:]], dim=2)
        return self._linear(x).reshape(len(x), -1, self._outputs)


class SnakeBeta:
    """The activation x + sin(x * alpha)^2 / beta."""

    def __init__(self, weights: Weights, name: str, signal: SignalShape) -> None:
        # Group several time steps into one row: a few channels alone are too short for the host's vector loops.
        parts = (weights.tensor(f"{name}.{part}", signal.channels) for part in ("alpha", "beta"))
        alpha, beta = (part.float().exp().repeat(math.gcd(signal.rate, _SNAKE_GROUP)) for part in parts)
        self._frequency, self._amplitude = alpha.to(weights.dtype), (1 / (beta + 1e-9)).to(weights.dtype)

    def __call__(self, x: Tensor, cache: StreamingCache) -> Tensor:
        groups = x.reshape(-1, len(self._amplitude))
        wave = (groups * self._frequency).sin_()
        return torch.addcmul(groups, wave.mul_(wave), self._amplitude).view(x.shape)


class ResidualUnit:
    def __init__(self, weights: Weights, name: str, signal: SignalShape, dilation: int) -> None:
        channels = signal.channels
        self._act1, self._act2 = (SnakeBeta(weights, f"{name}.act{index}", signal) for index in (1, 2))
        self._convolution = CausalConv(weights, f"{name}.conv1", signal, channels, dilation)
        weight, bias = weights.weight_and_bias(f"{name}.conv2.conv", channels, channels, 1)
        self._pointwise = weights.platform.linear(weight[:, :, 0], bias)

    def __call__(self, x: Tensor, cache: StreamingCache) -> Tensor:
        return self._pointwise(self._act2(self._convolution(self._act1(x, cache), cache), cache)).add_(x)


class ConvNeXtBlock:
    def __init__(self, weights: Weights, name: str, signal: SignalShape) -> None:
        width = signal.channels
        self._convolution = CausalConv(weights, f"{name}.dwconv", signal, width, groups=width)
        self._norm = weights.layer_norm(f"{name}.norm", width, eps=1e-6)
        self._up = weights.linear(f"{name}.pwconv1", shape=(4 * width, width))
        self._down = weights.linear(f"{name}.pwconv2", shape=(width, 4 * width))
        self._scale = weights.tensor(f"{name}.gamma", width)

    def __call__(self, x: Tensor, cache: StreamingCache) -> Tensor:
        y = self._norm(self._convolution(x, cache))
        return torch.addcmul(x, self._down(F.gelu(self._up(y))), self._scale)
