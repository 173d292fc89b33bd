"""The audio and vision encoders: transformers' modules, run on one item at a time with the platform's attention."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from omnirt.loader.weights import Weights
from omnirt.models.common.multimodal import is_image
from omnirt.models.common.qwen3_vision import Qwen3VisionEncoder
from omnirt.models.qwen3_omni.mrope import MediaMetadata
from omnirt.models.qwen3_omni.thinker.processing import MEL_FRAMES_PER_TOKEN
from omnirt.protocol.payload import from_payload
from omnirt.protocol.stage import MultiModalItem
from omnirt.runner.interfaces import EncoderSteps

_MAX_TIMESCALE = 10000.0  # of the sinusoidal position embedding


class MultiModalEncoder:
    """Encodes a window of audio, an image or a group of video frames, yielding between layers."""

    def __init__(self, thinker_config: Any, weights: Weights, preprocessing: Mapping[str, Any]) -> None:
        from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

        audio, vision = thinker_config.audio_config, thinker_config.vision_config
        self._platform, self._dtype, self._heads = weights.platform, weights.dtype, audio.encoder_attention_heads
        self._audio: Any = weights.module(lambda: modeling.Qwen3OmniMoeAudioEncoder(audio), "thinker.audio_tower.")
        half = audio.d_model // 2
        angles = torch.arange(2 * audio.n_window)[:, None] * _MAX_TIMESCALE ** (-torch.arange(half) / (half - 1))
        self._audio_positions = self._platform.upload(torch.cat([angles.sin(), angles.cos()], dim=1).to(self._dtype))
        visual = weights.module(lambda: modeling.Qwen3OmniMoeVisionEncoder(vision), "thinker.visual.")
        self._vision = Qwen3VisionEncoder(visual, visual.merger_list, self._platform, self._dtype, preprocessing)

    def __call__(self, item: MultiModalItem) -> EncoderSteps:
        if is_image(item):
            return (yield from self._vision.encode_stepwise(item.data))
        metadata = from_payload(item.metadata, MediaMetadata)
        embeddings = yield from self._encode_audio(item.data, metadata.chunk_frames)
        return embeddings.narrow(0, metadata.skip_tokens, item.length)

    def _encode_audio(self, mel: Tensor, chunk_frames: int) -> EncoderSteps:
        """Map [bins, frames] to [tokens, width]."""
        tower, padding = self._audio, -mel.shape[1] % chunk_frames
        chunks = rearrange(F.pad(mel, (0, padding)), "bins (chunks time) -> chunks 1 bins time", time=chunk_frames)
        hidden = self._platform.upload(chunks.to(self._dtype).contiguous())
        for convolution in (tower.conv2d1, tower.conv2d2, tower.conv2d3):
            hidden = F.gelu(convolution(hidden))
        hidden = tower.conv_out(rearrange(hidden, "chunks channels bins time -> chunks time (channels bins)"))
        num_chunks, chunk_tokens, _ = hidden.shape
        last_chunk_tokens = -(-(chunk_frames - padding) // MEL_FRAMES_PER_TOKEN)
        hidden = hidden + self._audio_positions[:chunk_tokens]
        hidden = hidden.flatten(0, 1)[: (num_chunks - 1) * chunk_tokens + last_chunk_tokens]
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
