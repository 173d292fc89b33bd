"""The flow's transformer: the velocity of noisy mel frames at each of the solver's times.

Each frame is there twice, on the third axis: with its conditions and without. Attention takes the two as more heads.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.loader.weights import Weights
from omnirt.models.common.token2wav.layout import TIME_FEATURES
from omnirt.models.common.token2wav.solver import TIMES
from omnirt.models.minicpm_o.code2wav_config import DitConfig
from omnirt.models.minicpm_o.code2wav_layout import DIT
from omnirt.models.minicpm_o.flow_layers import Convolution, Norm

_EPS = 1e-6


class Dit:
    def __init__(self, config: DitConfig, weights: Weights) -> None:
        # The times never change, so the layers that turn them into modulations run only here.
        time = _time_embedding(weights)
        self._input, self._output = weights.linear(f"{DIT}in_proj"), weights.linear(f"{DIT}final_layer.linear")
        self._blocks = [_Block(config, weights, f"{DIT}blocks.{index}", time) for index in range(config.depth)]
        self._final = _modulations(weights, f"{DIT}final_layer", time, parts=2)

    def __call__(
        self,
        inputs: Tensor,  # [rows, frames, 2, 4 * bins]
        time: int,
        entries: Tensor,  # [2 * depth, rows, keys, 2, heads, head_dim]; these frames' are written to its start
        mask: Tensor,  # [rows, 1, frames, keys]
        tails: Tensor,  # [2 * depth, rows, TAIL, 2, width]
    ) -> tuple[Tensor, Tensor]:
        """Velocities, [rows, frames, 2, bins]; and `tails` followed by these frames' inputs to the convolutions."""
        hidden, convolved = self._input(inputs), []
        for block, own, own_tails in zip(self._blocks, entries.split(2), tails.split(2), strict=True):
            convolved += block.add_to(hidden, time, own, mask, own_tails)
        return self._output(_norm(hidden, *self._final[time])), torch.stack(convolved)


class _Block:
    def __init__(self, config: DitConfig, weights: Weights, name: str, time: Tensor) -> None:
        self._heads = config.num_heads
        self._modulations = _modulations(weights, name, time, parts=9)
        self._qkv = weights.linear(*(f"{name}.attn.to_{part}" for part in "qkv"))
        self._query_norm, self._key_norm = (Norm(weights, f"{name}.attn.{part}_norm") for part in "qk")
        self._out = weights.linear(f"{name}.attn.proj")
        self._first, self._second = (Convolution(weights, f"{name}.conv.block.{index}") for index in (1, 6))
        self._between = Norm(weights, f"{name}.conv.block.3")
        self._up, self._down = (weights.linear(f"{name}.mlp.fc{index}") for index in (1, 2))

    def add_to(self, hidden: Tensor, time: int, entries: Tensor, mask: Tensor, tails: Tensor) -> list[Tensor]:
        shift, scale, gate, ff_shift, ff_scale, ff_gate, conv_shift, conv_scale, conv_gate = self._modulations[time]
        rows, frames = hidden.shape[:2]
        queries, keys, values = self._qkv(_norm(hidden, shift, scale)).unflatten(3, (3, self._heads, -1)).unbind(3)
        entries[0, :, :frames], entries[1, :, :frames] = self._key_norm(keys), values
        queries = self._query_norm(queries).flatten(2, 3).transpose(1, 2)
        keys, values = entries.flatten(3, 4).transpose(2, 3).unbind()
        attended = F.scaled_dot_product_attention(queries, keys, values, mask)
        hidden.addcmul_(self._out(attended.transpose(1, 2).reshape(rows, frames, 2, -1)), gate)
        first = torch.cat([tails[0], _norm(hidden, conv_shift, conv_scale)], 1)
        second = torch.cat([tails[1], F.mish(self._between(self._first(first)))], 1)
        hidden.addcmul_(self._second(second), conv_gate)
        inner = self._up(_norm(hidden, ff_shift, ff_scale))
        hidden.addcmul_(self._down(F.gelu(inner, approximate="tanh")), ff_gate)
        return [first, second]


def _norm(hidden: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(hidden, scale.shape, scale, shift, _EPS)


def _modulations(weights: Weights, name: str, time: Tensor, parts: int) -> list[tuple[Tensor, ...]]:
    """For each time: shift, scale and gate, in turn."""
    modulations = _project(weights, f"{name}.adaLN_modulation.1", time).unflatten(1, (parts, -1))
    modulations[:, 1::3] += 1
    return [rows.unbind() for rows in modulations]


def _time_embedding(weights: Weights) -> Tensor:
    half = TIME_FEATURES // 2
    angles = 1000 * torch.tensor(TIMES[:-1])[:, None] * torch.exp(-math.log(10_000) * torch.arange(half) / half)
    time = torch.cat([angles.cos(), angles.sin()], 1).to(weights.platform.device)
    for index in (0, 2):
        time = F.silu(_project(weights, f"{DIT}t_embedder.mlp.{index}", time))
    return time


def _project(weights: Weights, name: str, x: Tensor) -> Tensor:
    return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])
