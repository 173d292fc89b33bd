"""code2wav's network: a transformer with a sliding window, then convolutions that upsample to audio."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.errors import ConfigError
from omnirt.kernels.operands import Rotary
from omnirt.loader.weights import Weights
from omnirt.models.qwen3_omni.code2wav.layers import (
    KERNEL_SIZE,
    CausalConv,
    CausalTransConv,
    ConvNeXtBlock,
    ResidualUnit,
    SignalShape,
    SnakeBeta,
    StreamingCache,
    StreamingLayer,
)

_DILATIONS = (1, 3, 9)


class Code2WavConfig:
    """The network's sizes, from which its working memory is planned without loading it."""

    def __init__(self, config: Any) -> None:
        plain = config.hidden_act == "silu" and config.rope_parameters["rope_type"] == "default"
        if not plain or config.attention_bias or min(math.prod(config.upsampling_ratios), *config.upsample_rates) < 2:
            raise ConfigError("code2wav_config must have SiLU, plain RoPE, no attention bias and rates of 2 or more")
        self.num_codebooks: int = config.num_quantizers
        self.codebook_size: int = config.codebook_size
        self.num_layers: int = config.num_hidden_layers
        self.hidden_size: int = config.hidden_size
        self.intermediate_size: int = config.intermediate_size
        self.heads: int = config.num_attention_heads
        self.kv_heads: int = config.num_key_value_heads
        self.head_dim: int = getattr(config, "head_dim", self.hidden_size // self.heads)
        self.sliding_window: int = config.sliding_window
        self.eps: float = config.rms_norm_eps
        self.rope_theta: float = config.rope_parameters["rope_theta"]
        self.upsampling_ratios: list[int] = config.upsampling_ratios  # each keeps the hidden size
        self.upsample_rates: list[int] = config.upsample_rates  # each halves the channels
        self.decoder_dim: int = config.decoder_dim

    def decoder_signals(self) -> list[SignalShape]:
        """Return the shape before each of `upsample_rates`, and after the last."""
        signals = [SignalShape(self.decoder_dim, math.prod(self.upsampling_ratios))]
        for stride in self.upsample_rates:
            signals.append(signals[-1].upsampled(stride, signals[-1].channels // 2, lookahead=True))
        return signals

    def cache_size(self) -> int:
        """Count the elements that a stream keeps between chunks."""
        channels = [signal.channels for signal in self.decoder_signals()]
        convolved = (len(self.upsampling_ratios) + 1) * self.hidden_size
        convolved += sum(_DILATIONS) * sum(channels[1:]) + channels[-1]
        attended = self.num_layers * (self.sliding_window - 1) * 2 * self.kv_heads * self.head_dim
        return attended + (KERNEL_SIZE - 1) * convolved + sum(channels[:-1])


class _TransformerLayer:
    def __init__(self, weights: Weights, name: str, config: Code2WavConfig) -> None:
        self._platform, self._config = weights.platform, config
        width, inner, attended = config.hidden_size, config.intermediate_size, config.heads * config.head_dim
        heads = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
        parts = [
            weights.tensor(f"{name}.self_attn.{k}_proj.weight", n * config.head_dim, width) for k, n in heads.items()
        ]
        self._qkv = weights.platform.linear(torch.cat(parts))
        self._out = weights.linear(f"{name}.self_attn.o_proj", shape=(width, attended))
        self._gate_up = weights.linear(f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj", shape=(inner, width))
        self._down = weights.linear(f"{name}.mlp.down_proj", shape=(width, inner))
        self._norms = [weights.tensor(f"{name}.{at}_layernorm.weight", width) for at in ("input", "post_attention")]
        self._scales = [weights.tensor(f"{name}.{of}_layer_scale.scale", width) for of in ("self_attn", "mlp")]

    def __call__(
        self,
        x: Tensor,  # [batch * frames, width]
        cache: StreamingCache,
        cos: Tensor,
        sin: Tensor,
        mask: Tensor,  # [batch, 1, frames, window - 1 + frames]
    ) -> Tensor:
        platform, config, batch = self._platform, self._config, len(mask)
        heads, rotary_heads = config.heads, config.heads + config.kv_heads
        qkv = self._qkv(platform.rms_norm(x, self._norms[0], config.eps)).unflatten(1, (-1, config.head_dim))
        rotated = platform.rope(qkv[:, :rotary_heads], cos, sin)
        new_kv = torch.cat([rotated[:, heads:], qkv[:, rotary_heads:]], dim=1).flatten(1).unflatten(0, (batch, -1))
        kv = cache.prepend_context(new_kv, config.sliding_window - 1, SignalShape(new_kv.shape[-1], 1))
        kv = kv.unflatten(2, (-1, config.head_dim))
        if heads != config.kv_heads:
            kv = kv.repeat_interleave(heads // config.kv_heads, dim=2)
        keys, values = kv.transpose(1, 2).chunk(2, dim=1)
        queries = rotated[:, :heads].unflatten(0, (batch, -1)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2).reshape(len(x), -1)
        x = torch.addcmul(x, self._out(attended), self._scales[0])
        gated = platform.swiglu(self._gate_up(platform.rms_norm(x, self._norms[1], config.eps)))
        return torch.addcmul(x, self._down(gated), self._scales[1])


class Code2WavNetwork:
    """Maps a batch of equally long chunks of codes to samples, with no state of its own."""

    def __init__(self, weights: Weights, config: Code2WavConfig) -> None:
        self._platform, self._config = weights.platform, config
        self._embedding = weights.tensor(
            "code2wav.code_embedding.weight", config.num_codebooks * config.codebook_size, config.hidden_size
        )
        self._offsets = self._platform.upload(torch.arange(config.num_codebooks) * config.codebook_size)
        frequencies = 1 / config.rope_theta ** (torch.arange(0, config.head_dim, 2) / config.head_dim)
        self._rotary = Rotary(self._platform.upload(frequencies), 1.0, weights.dtype)
        name = "code2wav.pre_transformer"
        self._layers = [
            _TransformerLayer(weights, f"{name}.layers.{index}", config) for index in range(config.num_layers)
        ]
        self._norm = weights.tensor(f"{name}.norm.weight", config.hidden_size)
        self._upsampler = _load_upsampler(weights, config)

    def __call__(
        self,
        codes: Tensor,  # [batch, frames, codebooks]
        spans: Tensor,  # [batch, 2]: the frames before this chunk, and the frames in it without padding
        previous: Tensor,  # [batch, cache_size]; zeros at the start of a stream
    ) -> Tensor:
        """Return each stream's new cache followed by its samples, as the one tensor that a graph can output."""
        cache = StreamingCache(previous, spans[:, 0], spans[:, 1])
        x = self._transform(F.embedding(codes + self._offsets, self._embedding).mean(2), cache)
        for layer in self._upsampler:
            x = layer(x, cache)
        return torch.cat([*cache.updated, x[:, :, 0].clamp(-1, 1)], dim=1)

    def _transform(self, x: Tensor, cache: StreamingCache) -> Tensor:
        batch, frames, width = x.shape
        context = self._config.sliding_window - 1
        key_positions = cache.starts[:, None] + torch.arange(-context, frames, device=x.device)
        positions = key_positions[:, context:]
        distance = positions[:, :, None] - key_positions[:, None]
        mask = ((distance >= 0) & (distance <= context) & (key_positions[:, None] >= 0))[:, None]
        cos, sin = self._platform.rope_table(positions.flatten(), self._rotary)
        x = x.flatten(0, 1)
        for layer in self._layers:
            x = layer(x, cache, cos, sin, mask)
        return self._platform.rms_norm(x, self._norm, self._config.eps).view(batch, frames, width)


def _load_upsampler(weights: Weights, config: Code2WavConfig) -> list[StreamingLayer]:
    layers: list[StreamingLayer] = []
    signal = SignalShape(config.hidden_size, 1)
    for index, ratio in enumerate(config.upsampling_ratios):
        name = f"code2wav.upsample.{index}"
        layers.append(CausalTransConv(weights, f"{name}.0", signal, config.hidden_size, ratio, lookahead=False))
        signal = signal.upsampled(ratio, config.hidden_size, lookahead=False)
        layers.append(ConvNeXtBlock(weights, f"{name}.1", signal))
    layers.append(CausalConv(weights, "code2wav.decoder.0", signal, config.decoder_dim))
    signals = config.decoder_signals()
    for index, (stride, before, after) in enumerate(zip(config.upsample_rates, signals, signals[1:], strict=False), 1):
        name = f"code2wav.decoder.{index}.block"
        layers.append(SnakeBeta(weights, f"{name}.0", before))
        layers.append(CausalTransConv(weights, f"{name}.1", before, after.channels, stride, lookahead=True))
        layers += [ResidualUnit(weights, f"{name}.{at}", after, dilation) for at, dilation in enumerate(_DILATIONS, 2)]
    layers.append(SnakeBeta(weights, f"code2wav.decoder.{len(signals)}", signals[-1]))
    layers.append(CausalConv(weights, f"code2wav.decoder.{len(signals) + 1}", signals[-1], 1))
    return layers
