"""Layers that go on where the last chunk stopped. Signals are [rows, time, channels], which convolves fastest."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.loader.weights import Weights


@dataclass(frozen=True, slots=True)
class Signal:
    """What a layer takes."""

    channels: int
    rate: int  # steps a frame
    lead: int = 0  # steps at the start of a stream that stand for nothing, and count as padding

    def upsampled(self, stride: int, channels: int, looks_ahead: bool) -> "Signal":
        return Signal(channels, self.rate * stride, (self.lead + looks_ahead) * stride)


class Past:
    """One pass's view of what each layer kept of its input. The layers take their tails in the order they run."""

    def __init__(self, tails: Tensor, starts: Tensor, lengths: Tensor) -> None:
        self.kept: list[Tensor] = []  # the tails for the next chunk, flat
        self.starts = starts  # [rows] frames
        self._lengths = lengths  # [rows] frames; what follows them is padding
        self._tails, self._taken = tails, 0
        self._begun = (starts > 0).to(tails.dtype)[:, None, None]
        self._indices: dict[tuple[int, int], Tensor] = {}

    def extend(self, x: Tensor, reach: int, signal: Signal) -> Tensor:
        """`x` with the `reach` steps before it."""
        rows, _, channels = x.shape
        first, self._taken = self._taken, self._taken + reach * channels
        joined = torch.cat([self._tails[:, first : self._taken].unflatten(1, (reach, channels)), x], dim=1)
        if signal.lead:
            joined[:, reach : reach + signal.lead].mul_(self._begun)
        if (index := self._indices.get((reach, signal.rate))) is None:
            ends = torch.arange(rows, device=x.device) * joined.shape[1] + self._lengths * signal.rate
            index = self._indices[reach, signal.rate] = (ends[:, None] + torch.arange(reach, device=x.device)).flatten()
        self.kept.append(joined.flatten(0, 1).index_select(0, index).view(rows, -1))
        return joined


Layer = Callable[[Tensor, Past], Tensor]
TAPS = 7
_RUN = 32  # steps


class Convolution:
    def __init__(
        self, weights: Weights, name: str, signal: Signal, outputs: int, dilation: int = 1, groups: int = 1
    ) -> None:
        dtype = weights.platform.convolving_dtype(weights.dtype)
        weight = weights.tensor(f"{name}.conv.weight", outputs, signal.channels // groups, TAPS).to(dtype)
        self._weight = weight.transpose(1, 2).contiguous()[:, None].permute(0, 3, 1, 2)
        self._bias = weights.tensor(f"{name}.conv.bias", outputs).to(dtype)
        self._signal, self._dilation, self._groups = signal, dilation, groups

    def __call__(self, x: Tensor, past: Past) -> Tensor:
        joined = past.extend(x, (TAPS - 1) * self._dilation, self._signal).to(self._weight.dtype)
        # As a picture one step high, since only those are convolved with their channels last.
        picture = joined[:, None].permute(0, 3, 1, 2)
        y = F.conv2d(picture, self._weight, self._bias, dilation=(1, self._dilation), groups=self._groups)
        return y[:, :, 0].transpose(1, 2).to(x.dtype)


class Upsampling:
    """A transposed convolution, as a product that gives `stride` steps for each one.

    One that `looks_ahead` makes them from a step and the next. Here they come a step late, and the first are void.
    """

    def __init__(
        self, weights: Weights, name: str, signal: Signal, outputs: int, stride: int, looks_ahead: bool
    ) -> None:
        taps = 1 + looks_ahead
        weight = weights.tensor(f"{name}.conv.weight", signal.channels, outputs, taps * stride)
        weight = weight.unflatten(2, (taps, stride)).flip(2).permute(3, 1, 2, 0).reshape(stride * outputs, -1)
        bias = weights.tensor(f"{name}.conv.bias", outputs).repeat(stride)
        self._linear = weights.platform.linear(weight.contiguous(), bias)
        self._signal, self._outputs, self._looks_ahead = signal, outputs, looks_ahead

    def __call__(self, x: Tensor, past: Past) -> Tensor:
        if self._looks_ahead:
            joined = past.extend(x, 1, self._signal)
            x = torch.cat([joined[:, :-1], joined[:, 1:]], dim=2)
        return self._linear(x).reshape(len(x), -1, self._outputs)


class Snake:
    def __init__(self, weights: Weights, name: str, signal: Signal) -> None:
        # Several steps are taken as one row: a row of few channels is too short for the host's vector loops.
        parts = (weights.tensor(f"{name}.{part}", signal.channels) for part in ("alpha", "beta"))
        alpha, beta = (part.float().exp().repeat(math.gcd(signal.rate, _RUN)) for part in parts)
        self._frequency, self._depth = alpha.to(weights.dtype), (1 / (beta + 1e-9)).to(weights.dtype)

    def __call__(self, x: Tensor, past: Past) -> Tensor:
        runs = x.reshape(-1, len(self._depth))
        wave = (runs * self._frequency).sin_()
        return torch.addcmul(runs, wave.mul_(wave), self._depth).view(x.shape)


class ResidualUnit:
    def __init__(self, weights: Weights, name: str, signal: Signal, dilation: int) -> None:
        channels = signal.channels
        self._before, self._after = (Snake(weights, f"{name}.act{index}", signal) for index in (1, 2))
        self._convolution = Convolution(weights, f"{name}.conv1", signal, channels, dilation)
        weight = weights.tensor(f"{name}.conv2.conv.weight", channels, channels, 1)[:, :, 0]
        self._mix = weights.platform.linear(weight, weights.tensor(f"{name}.conv2.conv.bias", channels))

    def __call__(self, x: Tensor, past: Past) -> Tensor:
        return self._mix(self._after(self._convolution(self._before(x, past), past), past)).add_(x)


class ConvNext:
    def __init__(self, weights: Weights, name: str, signal: Signal) -> None:
        width = signal.channels
        self._convolution = Convolution(weights, f"{name}.dwconv", signal, width, groups=width)
        self._norm = [weights.tensor(f"{name}.norm.{part}", width) for part in ("weight", "bias")]
        self._up = weights.linear(f"{name}.pwconv1", shape=(4 * width, width))
        self._down = weights.linear(f"{name}.pwconv2", shape=(width, 4 * width))
        self._scale = weights.tensor(f"{name}.gamma", width)

    def __call__(self, x: Tensor, past: Past) -> Tensor:
        weight, bias = self._norm
        y = F.layer_norm(self._convolution(x, past), x.shape[-1:], weight, bias, 1e-6)
        return torch.addcmul(x, self._down(F.gelu(self._up(y))), self._scale)
