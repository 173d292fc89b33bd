"""The audio encoder: Whisper's, in which a second sees only itself and what came before."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.loader.weights import Weights
from omnirt.models.minicpm_o.config import AudioConfig, Config
from omnirt.models.minicpm_o.encoder_layer import EncoderLayer, biased, layer_norm
from omnirt.models.minicpm_o.mel import MARGIN, UNIT_FRAMES

_EPS = 1e-5
_UNIT = UNIT_FRAMES // 2  # positions in a second


def cache_bytes(config: AudioConfig, dtype: torch.dtype) -> int:
    """The most that one call's cache holds. While a second is encoded, the old one and the new both exist."""
    return 2 * config.encoder_layers * config.max_source_positions * config.d_model * dtype.itemsize


class Hearing:
    def __init__(self, config: Config, weights: Weights) -> None:
        audio, width, out = config.audio_config, config.audio_config.d_model, config.hidden_size
        self._platform, self._dtype, self._heads = weights.platform, weights.dtype, audio.encoder_attention_heads
        self._block, self._pool = max(1, int(config.audio_chunk_length * _UNIT)), config.audio_pool_step
        self._convolutions = [
            (weights.tensor(f"apm.conv{n}.weight", width, inputs, 3), weights.tensor(f"apm.conv{n}.bias", width))
            for n, inputs in ((1, audio.num_mel_bins), (2, width))
        ]
        self._positions = weights.tensor("apm.embed_positions.weight", audio.max_source_positions, width)
        names, sizes = ("self_attn_layer_norm", "final_layer_norm", ""), (width, self._heads, audio.encoder_ffn_dim)
        self._layers = [
            EncoderLayer(weights, f"apm.layers.{n}.", names, sizes, _EPS, "none") for n in range(audio.encoder_layers)
        ]
        self._norm = layer_norm(weights, "apm.layer_norm", width, _EPS)
        self._up = biased(weights, "audio_projection_layer.linear1", out, width)
        self._out = biased(weights, "audio_projection_layer.linear2", out, out)

    def __call__(self, mel: Tensor) -> Tensor:
        """[bins, frames] of at most 30 s to [rows, width]."""
        hidden = self._convolved(mel)
        blocks = self._platform.upload(torch.arange(len(hidden)) // self._block)
        visible = blocks[:, None] >= blocks

        def attend(*parts: Tensor) -> Tensor:
            queries, keys, values = (part.transpose(1, 2) for part in parts)
            return F.scaled_dot_product_attention(queries, keys, values, visible).transpose(1, 2)

        hidden = (hidden + self._positions[: len(hidden)])[None]
        for layer in self._layers:
            hidden = layer(hidden, attend)
        return self._rows(hidden)[0]

    def stream(self, units: Sequence[tuple[Tensor, Tensor | None]]) -> tuple[Tensor, list[Tensor]]:
        """The next second of several calls: each one's features from `StreamingMel`, and its cache, at first None.

        It gives [calls, 10, width] and new caches, each [layers, 2, positions, heads, head_dim]. The old are unchanged.
        """
        inputs, caches = [], []
        for mel, old in units:
            past = 0 if old is None else old.shape[2]
            if past + mel.shape[1] // 2 >= len(self._positions):  # The makers count the margins here.
                past = 0
            fresh = self._convolved(mel)[: -MARGIN // 2][-_UNIT:]
            inputs.append(fresh + self._positions[past : past + _UNIT])
            caches.append(
                fresh.new_empty(len(self._layers), 2, past + _UNIT, self._heads, fresh.shape[1] // self._heads)
            )
            if old is not None and past:
                caches[-1][:, :, :past].copy_(old)
        hidden = torch.stack(inputs)
        for index, layer in enumerate(self._layers):
            hidden = layer(hidden, partial(self._attend_cached, [cache[index] for cache in caches]))
        return self._rows(hidden), caches

    def _attend_cached(self, caches: Sequence[Tensor], queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        seen, scale = [], queries.shape[-1] ** -0.5
        for cache, asking, fresh in zip(caches, queries.split(1), torch.stack([keys, values], 1), strict=True):
            cache[:, -_UNIT:].copy_(fresh)
            seen.append(self._platform.dense_attention(asking, cache[:1], cache[1:], scale))
        return torch.cat(seen)

    def _convolved(self, mel: Tensor) -> Tensor:
        hidden = self._platform.upload(mel.to(self._dtype).contiguous())[None]
        for stride, (weight, bias) in enumerate(self._convolutions, 1):
            hidden = F.gelu(F.conv1d(hidden, weight, bias, stride, padding=1))
        return hidden[0].T.contiguous()

    def _rows(self, hidden: Tensor) -> Tensor:
        hidden = F.relu(self._up(self._norm(hidden[:, : hidden.shape[1] // self._pool * self._pool])))
        # The mean comes before the last linear layer, where it gives the same for a fifth of the work.
        return self._out(hidden.unflatten(1, (-1, self._pool)).mean(2))
