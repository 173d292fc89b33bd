"""The flow's transformer: the velocity of noisy mel frames at each of a fixed list of times."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.loader.weights import Weights
from omnirt.models.common.token2wav.layout import TIME_FEATURES
from omnirt.models.cosyvoice3.config import DitConfig
from omnirt.models.cosyvoice3.vocoder_layout import DIT, POSITION_GROUPS

_EPS = 1e-6


@dataclass(frozen=True, slots=True)
class Sight:
    """Where frames lie and which they see; the same at every time."""

    mask: Tensor  # [batch, 1, frames, frames]
    cos: Tensor  # [frames, 1, head_dim / 2, 2]
    sin: Tensor  # negated for the first of each pair


class Dit:
    """Products are in the stage's dtype. The residual stream and its norms are in float32."""

    def __init__(self, config: DitConfig, weights: Weights, times: Sequence[float]) -> None:
        self._config, self._dtype, self._device = config, weights.dtype, weights.platform.device
        self._input = weights.linear(f"{DIT}input_embed.proj")
        convolutions = (f"{DIT}input_embed.conv_pos_embed.conv{index}.0" for index in (1, 2))
        self._position = [(weights[f"{name}.weight"], weights[f"{name}.bias"]) for name in convolutions]
        self._frequencies = _wide(weights, f"{DIT}rotary_embed.inv_freq")
        # The times never change, so the layers that turn them into modulations, 42% of the weights, run only here.
        time = _time_embedding(weights, times)
        self._blocks = [_Block(config, weights, f"{DIT}transformer_blocks.{i}", time) for i in range(config.depth)]
        scales, shifts = _project(weights, f"{DIT}norm_out.linear", time).chunk(2, 1)
        self._final = list(zip(1 + scales, shifts.clone(), strict=True))
        self._output = weights.linear(f"{DIT}proj_out")

    def sight(self, lengths: Tensor, frames: int) -> Sight:
        """A frame sees its own block and all earlier ones, short of its row's padding."""
        block, places = self._config.static_chunk_size, torch.arange(frames, device=self._device)
        ends = torch.minimum((places // block + 1) * block, lengths[:, None])
        angles = places[:, None, None] * self._frequencies
        cos, sin = angles.cos().to(self._dtype), angles.sin().to(self._dtype)
        return Sight(places < ends[:, None, :, None], torch.stack([cos, cos], -1), torch.stack([-sin, sin], -1))

    def __call__(self, inputs: Tensor, time: int, sight: Sight) -> Tensor:
        """From [batch, frames, 4 * bins] to [batch, frames, bins], both float32."""
        hidden = self._input(inputs)
        position = hidden.to(self._dtype).transpose(1, 2)
        for weight, bias in self._position:
            position = F.mish(F.conv1d(F.pad(position, (weight.shape[2] - 1, 0)), weight, bias, groups=POSITION_GROUPS))
        hidden += position.transpose(1, 2)
        for block in self._blocks:
            block.add_to(hidden, time, sight)
        return self._output(_norm(hidden, *self._final[time]))


class _Block:
    def __init__(self, config: DitConfig, weights: Weights, name: str, time: Tensor) -> None:
        self._heads, self._dtype = config.heads, weights.dtype
        modulations = _project(weights, f"{name}.attn_norm.linear", time).unflatten(1, (6, -1))
        modulations[:, 1::3] += 1
        self._modulations = [rows.unbind() for rows in modulations]
        self._qkv = weights.linear(*(f"{name}.attn.to_{part}" for part in "qkv"))
        self._out = weights.linear(f"{name}.attn.to_out.0")
        self._up = weights.linear(f"{name}.ff.ff.0.0")
        self._down = weights.linear(f"{name}.ff.ff.2")

    def add_to(self, hidden: Tensor, time: int, sight: Sight) -> None:
        shift, scale, gate, ff_shift, ff_scale, ff_gate = self._modulations[time]
        qkv = self._qkv(_norm(hidden, scale, shift).to(self._dtype)).unflatten(2, (3, self._heads, -1))
        # It was trained with only the first head rotated.
        pairs = qkv[:, :, :2, 0].unflatten(3, (-1, 2))
        swapped = pairs.flip(4)
        pairs.mul_(sight.cos).addcmul_(swapped, sight.sin)
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(queries, keys, values, sight.mask)
        hidden.addcmul_(self._out(attended.transpose(1, 2).flatten(2)), gate)
        inner = self._up(_norm(hidden, ff_scale, ff_shift).to(self._dtype))
        hidden.addcmul_(self._down(F.gelu(inner, approximate="tanh")), ff_gate)


def _norm(hidden: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(hidden, scale.shape, scale, shift, _EPS)


def _time_embedding(weights: Weights, times: Sequence[float]) -> Tensor:
    half = TIME_FEATURES // 2
    angles = 1000 * torch.tensor(times)[:, None] * torch.exp(torch.arange(half) * (-math.log(10_000) / (half - 1)))
    time = torch.cat([angles.sin(), angles.cos()], 1).to(weights.platform.device)
    for layer in (0, 2):
        time = F.silu(_project(weights, f"{DIT}time_embed.time_mlp.{layer}", time))
    return time


def _project(weights: Weights, name: str, x: Tensor) -> Tensor:
    return F.linear(x, _wide(weights, f"{name}.weight"), _wide(weights, f"{name}.bias"))


def _wide(weights: Weights, name: str) -> Tensor:
    return weights.stored(name).to(weights.platform.device, torch.float32, copy=True)
