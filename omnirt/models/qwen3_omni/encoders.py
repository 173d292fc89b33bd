"""The audio and vision encoders: transformers' modules, run on one window at a time with the platform's attention."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.loader.weights import Weights
from omnirt.models.common.qwen3_vision import VisionEncoder
from omnirt.runner.interfaces import EncoderSteps

_SLOWEST_PERIOD = 10000.0  # of the position signal


class AudioEncoder:
    def __init__(self, config: Any, weights: Weights) -> None:
        from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import Qwen3OmniMoeAudioEncoder

        self._tower: Any = weights.module(lambda: Qwen3OmniMoeAudioEncoder(config), "thinker.audio_tower.")
        self._platform, self._dtype, self._heads = weights.platform, weights.dtype, config.encoder_attention_heads
        half = config.d_model // 2
        angles = torch.arange(2 * config.n_window)[:, None] * _SLOWEST_PERIOD ** (-torch.arange(half) / (half - 1))
        self._positions = self._platform.upload(torch.cat([angles.sin(), angles.cos()], dim=1).to(self._dtype))

    def in_parts(self, mel: Tensor, chunk: int) -> EncoderSteps:
        """[bins, frames] to [rows, width]. The convolutions see `chunk` frames at a time."""
        tower, spare = self._tower, -mel.shape[1] % chunk
        chunks = F.pad(mel, (0, spare)).unflatten(1, (-1, chunk)).transpose(0, 1)[:, None]
        hidden = self._platform.upload(chunks.to(self._dtype).contiguous())
        for convolution in (tower.conv2d1, tower.conv2d2, tower.conv2d3):
            hidden = F.gelu(convolution(hidden))
        count, _, _, each = hidden.shape
        hidden = tower.conv_out(hidden.permute(0, 3, 1, 2).flatten(2)) + self._positions[:each]
        hidden = hidden.flatten(0, 1)[: (count - 1) * each + -(-(chunk - spare) // 8)]
        for layer in tower.layers:
            yield
            attention, normed = layer.self_attn, layer.self_attn_layer_norm(hidden)
            projections = (attention.q_proj, attention.k_proj, attention.v_proj)
            queries, keys, values = (project(normed).view(1, len(hidden), self._heads, -1) for project in projections)
            attended = self._platform.dense_attention(queries, keys, values, queries.shape[-1] ** -0.5)
            hidden = hidden + attention.out_proj(attended[0].flatten(1))
            hidden = hidden + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))
            if self._dtype is torch.float16:
                hidden = hidden.nan_to_num()
        embeddings: Tensor = tower.proj2(tower.act(tower.proj1(tower.ln_post(hidden))))
        return embeddings


def vision_encoder(config: Any, weights: Weights, preprocessing: Mapping[str, Any]) -> VisionEncoder:
    from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import Qwen3OmniMoeVisionEncoder

    tower = weights.module(lambda: Qwen3OmniMoeVisionEncoder(config), "thinker.visual.")
    return VisionEncoder(tower, tower.merger_list, weights.platform, weights.dtype, preprocessing)
