"""Codes to samples: a transformer with a sliding window, then convolutions that raise the rate."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.errors import ConfigError
from omnirt.kernels.operands import Rotary
from omnirt.loader.weights import Weights
from omnirt.models.qwen3_omni.code2wav_layers import (
    TAPS,
    ConvNext,
    Convolution,
    Layer,
    Past,
    ResidualUnit,
    Signal,
    Snake,
    Upsampling,
)

_DILATIONS = (1, 3, 9)


@dataclass(frozen=True, slots=True)
class Sizes:
    codebooks: int
    codebook_size: int
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    window: int
    eps: float
    rope_theta: float
    ratios: tuple[int, ...]  # of the upsampling at the transformer's width
    strides: tuple[int, ...]  # of that which halves the channels
    channels: int

    @classmethod
    def of(cls, config: Any) -> Self:
        plain = config.hidden_act == "silu" and config.rope_parameters["rope_type"] == "default"
        if not plain or config.attention_bias or min(math.prod(config.upsampling_ratios), *config.upsample_rates) < 2:
            raise ConfigError("code2wav_config must have SiLU, plain RoPE, no attention bias and rates of 2 or more")
        return cls(
            config.num_quantizers,
            config.codebook_size,
            config.num_hidden_layers,
            config.hidden_size,
            config.intermediate_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            getattr(config, "head_dim", config.hidden_size // config.num_attention_heads),
            config.sliding_window,
            config.rms_norm_eps,
            config.rope_parameters["rope_theta"],
            tuple(config.upsampling_ratios),
            tuple(config.upsample_rates),
            config.decoder_dim,
        )

    def signals(self) -> list[Signal]:
        """Before each of `strides`, and after the last."""
        signals = [Signal(self.channels, math.prod(self.ratios))]
        for stride in self.strides:
            signals.append(signals[-1].upsampled(stride, signals[-1].channels // 2, looks_ahead=True))
        return signals

    def parameters(self) -> int:
        width, signals = self.width, self.signals()
        layer = width * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.inner + 4)
        count = width * (self.codebooks * self.codebook_size + 1) + self.layers * layer
        count += sum(width * ((ratio + 8) * width + TAPS + 10) for ratio in self.ratios)
        count += (TAPS * width + 1) * self.channels + (TAPS + 2) * signals[-1].channels + 1
        for stride, before, after in zip(self.strides, signals, signals[1:], strict=False):
            count += 2 * before.channels * (stride * after.channels + 1) + after.channels
            count += len(_DILATIONS) * after.channels * ((TAPS + 1) * after.channels + 6)
        return count

    def tails(self) -> int:
        """How many numbers a stream keeps between chunks."""
        channels = [signal.channels for signal in self.signals()]
        convolved = (len(self.ratios) + 1) * self.width + sum(_DILATIONS) * sum(channels[1:]) + channels[-1]
        attended = self.layers * (self.window - 1) * 2 * self.kv_heads * self.head_dim
        return attended + (TAPS - 1) * convolved + sum(channels[:-1])


class _TransformerLayer:
    def __init__(self, weights: Weights, name: str, sizes: Sizes) -> None:
        self._platform, self._sizes = weights.platform, sizes
        width, inner, attended = sizes.width, sizes.inner, sizes.heads * sizes.head_dim
        heads = {"q": sizes.heads, "k": sizes.kv_heads, "v": sizes.kv_heads}
        parts = [
            weights.tensor(f"{name}.self_attn.{k}_proj.weight", n * sizes.head_dim, width) for k, n in heads.items()
        ]
        self._qkv = weights.platform.linear(torch.cat(parts))
        self._out = weights.linear(f"{name}.self_attn.o_proj", shape=(width, attended))
        self._gate_up = weights.linear(f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj", shape=(inner, width))
        self._down = weights.linear(f"{name}.mlp.down_proj", shape=(width, inner))
        self._norms = [weights.tensor(f"{name}.{at}_layernorm.weight", width) for at in ("input", "post_attention")]
        self._scales = [weights.tensor(f"{name}.{of}_layer_scale.scale", width) for of in ("self_attn", "mlp")]

    def __call__(
        self,
        x: Tensor,  # [rows * frames, width]
        past: Past,
        cos: Tensor,
        sin: Tensor,
        visible: Tensor,  # [rows, 1, frames, window - 1 + frames]
    ) -> Tensor:
        platform, sizes, rows = self._platform, self._sizes, len(visible)
        heads, turned = sizes.heads, sizes.heads + sizes.kv_heads
        qkv = self._qkv(platform.rms_norm(x, self._norms[0], sizes.eps)).unflatten(1, (-1, sizes.head_dim))
        rotated = platform.rope(qkv[:, :turned], cos, sin)
        fresh = torch.cat([rotated[:, heads:], qkv[:, turned:]], dim=1).flatten(1).unflatten(0, (rows, -1))
        seen = past.extend(fresh, sizes.window - 1, Signal(fresh.shape[-1], 1)).unflatten(2, (-1, sizes.head_dim))
        if heads != sizes.kv_heads:
            seen = seen.repeat_interleave(heads // sizes.kv_heads, dim=2)
        keys, values = seen.transpose(1, 2).chunk(2, dim=1)
        queries = rotated[:, :heads].unflatten(0, (rows, -1)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(queries, keys, values, visible).transpose(1, 2).reshape(len(x), -1)
        x = torch.addcmul(x, self._out(attended), self._scales[0])
        inner = platform.swiglu(self._gate_up(platform.rms_norm(x, self._norms[1], sizes.eps)))
        return torch.addcmul(x, self._down(inner), self._scales[1])


class Network:
    def __init__(self, weights: Weights, sizes: Sizes) -> None:
        self._platform, self._sizes = weights.platform, sizes
        self._table = weights.tensor(
            "code2wav.code_embedding.weight", sizes.codebooks * sizes.codebook_size, sizes.width
        )
        self._offsets = self._platform.upload(torch.arange(sizes.codebooks) * sizes.codebook_size)
        frequencies = 1 / sizes.rope_theta ** (torch.arange(0, sizes.head_dim, 2) / sizes.head_dim)
        self._rotary = Rotary(self._platform.upload(frequencies), 1.0, weights.dtype)
        name = "code2wav.pre_transformer"
        self._layers = [_TransformerLayer(weights, f"{name}.layers.{index}", sizes) for index in range(sizes.layers)]
        self._norm = weights.tensor(f"{name}.norm.weight", sizes.width)
        self._upsampler = _upsampler(weights, sizes)

    def __call__(
        self,
        codes: Tensor,  # [rows, frames, codebooks]
        spans: Tensor,  # [rows, 2]: how many frames came before, and how many of these are not padding
        tails: Tensor,  # [rows, Sizes.tails]; zeros at the start of a stream
    ) -> Tensor:
        """Each row's new tails, and then its samples."""
        past = Past(tails, spans[:, 0], spans[:, 1])
        x = self._transform(F.embedding(codes + self._offsets, self._table).mean(2), past)
        for layer in self._upsampler:
            x = layer(x, past)
        return torch.cat([*past.kept, x[:, :, 0].clamp(-1, 1)], dim=1)

    def _transform(self, x: Tensor, past: Past) -> Tensor:
        rows, frames, width = x.shape
        reach = self._sizes.window - 1
        keys = past.starts[:, None] + torch.arange(-reach, frames, device=x.device)
        queries = keys[:, reach:]
        back = queries[:, :, None] - keys[:, None]
        visible = ((back >= 0) & (back <= reach) & (keys[:, None] >= 0))[:, None]
        cos, sin = self._platform.rope_table(queries.flatten(), self._rotary)
        x = x.flatten(0, 1)
        for layer in self._layers:
            x = layer(x, past, cos, sin, visible)
        return self._platform.rms_norm(x, self._norm, self._sizes.eps).view(rows, frames, width)


def _upsampler(weights: Weights, sizes: Sizes) -> list[Layer]:
    layers: list[Layer] = []
    signal = Signal(sizes.width, 1)
    for index, ratio in enumerate(sizes.ratios):
        name = f"code2wav.upsample.{index}"
        layers.append(Upsampling(weights, f"{name}.0", signal, sizes.width, ratio, looks_ahead=False))
        signal = signal.upsampled(ratio, sizes.width, looks_ahead=False)
        layers.append(ConvNext(weights, f"{name}.1", signal))
    layers.append(Convolution(weights, "code2wav.decoder.0", signal, sizes.channels))
    signals = sizes.signals()
    for index, (stride, before, after) in enumerate(zip(sizes.strides, signals, signals[1:], strict=False), 1):
        name = f"code2wav.decoder.{index}.block"
        layers.append(Snake(weights, f"{name}.0", before))
        layers.append(Upsampling(weights, f"{name}.1", before, after.channels, stride, looks_ahead=True))
        layers += [ResidualUnit(weights, f"{name}.{at}", after, dilation) for at, dilation in enumerate(_DILATIONS, 2)]
    layers.append(Snake(weights, f"code2wav.decoder.{len(signals)}", signals[-1]))
    layers.append(Convolution(weights, f"code2wav.decoder.{len(signals) + 1}", signals[-1], 1))
    return layers
