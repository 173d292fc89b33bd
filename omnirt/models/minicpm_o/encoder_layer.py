"""The layer that both encoders are made of. They differ in what a row attends to."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.device.platform import Linear
from omnirt.loader.weights import Weights

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Queries, keys and values to what the queries see; all are [batch, rows, heads, head_dim]."""


def layer_norm(weights: Weights, name: str, width: int, eps: float) -> Linear:
    weight, bias = weights.tensor(f"{name}.weight", width), weights.tensor(f"{name}.bias", width)
    return lambda x: F.layer_norm(x, (width,), weight, bias, eps)


def biased(weights: Weights, name: str, outputs: int, inputs: int) -> Linear:
    weight, bias = weights.tensor(f"{name}.weight", outputs, inputs), weights.tensor(f"{name}.bias", outputs)
    return weights.platform.linear(weight, bias)


class EncoderLayer:
    def __init__(
        self,
        weights: Weights,
        prefix: str,
        names: tuple[str, str, str],
        sizes: tuple[int, int, int],
        eps: float,
        gelu: str,
    ) -> None:
        """`names` are its two norms' and what stands before its MLP's; `sizes` are its width, heads and channels."""
        (first, second, mlp), (width, self._heads, channels), self._gelu = names, sizes, gelu
        self._norms = [layer_norm(weights, prefix + name, width, eps) for name in (first, second)]
        for name in "qv":  # A key's bias changes nothing, and Whisper has none.
            weights.stored(f"{prefix}self_attn.{name}_proj.bias")
        self._qkv = weights.linear(*(f"{prefix}self_attn.{name}_proj" for name in "qkv"), shape=(width, width))
        self._out = biased(weights, f"{prefix}self_attn.out_proj", width, width)
        self._up = biased(weights, f"{prefix}{mlp}fc1", channels, width)
        self._down = biased(weights, f"{prefix}{mlp}fc2", width, channels)

    def __call__(self, hidden: Tensor, attend: Attend) -> Tensor:
        """[batch, rows, width]."""
        queries, keys, values = self._qkv(self._norms[0](hidden)).unflatten(2, (3, self._heads, -1)).unbind(2)
        hidden = hidden + self._out(attend(queries, keys, values).flatten(2))
        hidden = hidden + self._down(F.gelu(self._up(self._norms[1](hidden)), approximate=self._gelu))
        return hidden.nan_to_num() if hidden.dtype is torch.float16 else hidden
