"""Whisper's network on the platform's ops: an encoder for any length up to 30 s, and a decoder on paged KV."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.loader.weights import Weights
from omnirt.models.common.mel import log_mel, normalize_mel
from omnirt.runner.interfaces import EncoderSteps, ForwardBatch, RequestSlice

FRAME_SAMPLES = 320  # one encoder frame, and one step of a timestamp


class _SelfAttnLayer:
    def __init__(self, weights: Weights, prefix: str) -> None:
        self.attention_norm = weights.layer_norm(f"{prefix}.self_attn_layer_norm")
        self.qkv = weights.linear(*(f"{prefix}.self_attn.{name}_proj" for name in "qkv"))
        self.output = weights.linear(f"{prefix}.self_attn.out_proj")
        self._mlp_norm = weights.layer_norm(f"{prefix}.final_layer_norm")
        self._up, self._down = weights.linear(f"{prefix}.fc1"), weights.linear(f"{prefix}.fc2")

    def project_qkv(self, hidden: Tensor, head_dim: int) -> tuple[Tensor, ...]:
        qkv: Tensor = self.qkv(self.attention_norm(hidden)).unflatten(-1, (3, -1, head_dim))
        return qkv.unbind(-3)

    def mlp(self, hidden: Tensor) -> Tensor:
        return hidden + self._down(F.gelu(self._up(self._mlp_norm(hidden))))


class _CrossAttnLayer(_SelfAttnLayer):
    def __init__(self, weights: Weights, prefix: str) -> None:
        super().__init__(weights, prefix)
        self.cross_norm = weights.layer_norm(f"{prefix}.encoder_attn_layer_norm")
        self.cross_query = weights.linear(f"{prefix}.encoder_attn.q_proj")
        self.cross_kv = weights.linear(f"{prefix}.encoder_attn.k_proj", f"{prefix}.encoder_attn.v_proj")
        self.cross_output = weights.linear(f"{prefix}.encoder_attn.out_proj")


class WhisperNetwork:
    """The weights and forward passes of the encoder and the decoder."""

    def __init__(self, config: Any, weights: Weights) -> None:
        self._platform, self._dtype = weights.platform, weights.dtype
        self._head_dim: int = config.d_model // config.decoder_attention_heads
        self._scale: float = self._head_dim**-0.5
        self._mel_bins: int = config.num_mel_bins
        # A convolution of width 3 is a linear layer over three neighbouring frames, which the platform does faster.
        self._convolutions = [
            self._platform.linear(weights[f"{name}.weight"].flatten(1), weights[f"{name}.bias"])
            for name in ("model.encoder.conv1", "model.encoder.conv2")
        ]
        self._audio_positions = weights["model.encoder.embed_positions.weight"]
        self._encoder = [_SelfAttnLayer(weights, f"model.encoder.layers.{n}") for n in range(config.encoder_layers)]
        self._encoder_norm = weights.layer_norm("model.encoder.layer_norm")
        self._tokens = weights["model.decoder.embed_tokens.weight"]
        self._text_positions = weights["model.decoder.embed_positions.weight"]
        self._decoder = [_CrossAttnLayer(weights, f"model.decoder.layers.{n}") for n in range(config.decoder_layers)]
        self._decoder_norm = weights.layer_norm("model.decoder.layer_norm")
        self._head = self._platform.linear(self._tokens)

    def encode(self, samples: Tensor, frames_per_step: int) -> EncoderSteps:
        """Encode [clips, samples] into cross-attention KV: [clips, layers, 2, heads, frames, head_dim].

        It yields after each part of each layer.
        """
        mel = normalize_mel(log_mel(samples, self._mel_bins, "squares")).mT.contiguous()
        hidden = self._platform.upload(mel.to(self._dtype))
        for stride, convolution in enumerate(self._convolutions, 1):
            hidden = F.gelu(convolution(F.pad(hidden, (0, 0, 1, 1)).unfold(1, 3, stride).flatten(2)))
        hidden = hidden + self._audio_positions[: hidden.shape[1]]
        for layer in self._encoder:
            yield
            queries, keys, values = layer.project_qkv(hidden, self._head_dim)
            parts = zip(hidden.split(frames_per_step, 1), queries.split(frames_per_step, 1), strict=True)
            for part, part_queries in parts:
                yield
                attended = self._platform.dense_attention(part_queries, keys, values, self._scale)
                part.copy_(layer.mlp(part + layer.output(attended.flatten(2))))
        hidden, per_layer = self._encoder_norm(hidden), []
        for decoder_layer in self._decoder:
            yield
            per_layer.append(decoder_layer.cross_kv(hidden).unflatten(2, (2, -1, self._head_dim)))
        return torch.stack([kv.permute(0, 2, 3, 1, 4) for kv in per_layer], dim=1)

    def decode(
        self, batch: ForwardBatch, on_cross_attention: Callable[[int, RequestSlice, Tensor, Tensor], None]
    ) -> Tensor:
        """Run the decoder. The callback gets each layer's queries and keys: [1, tokens or frames, heads, head_dim]."""
        ops = self._platform
        hidden = F.embedding(batch.token_ids, self._tokens) + F.embedding(batch.positions, self._text_positions)
        contexts = [
            request.context.transpose(2, 3)[:, :, None] for request in batch.slices if request.context is not None
        ]
        for index, (layer, cache) in enumerate(zip(self._decoder, batch.cache, strict=True)):
            queries, keys, values = layer.project_qkv(hidden, self._head_dim)
            ops.write_kv(keys, values, cache, batch.attention)
            hidden = hidden + layer.output(ops.paged_attention(queries, cache, batch.attention, self._scale).flatten(1))
            queries = layer.cross_query(layer.cross_norm(hidden)).unflatten(1, (-1, self._head_dim))[None]
            attended = []
            for request, context in zip(batch.slices, contexts, strict=True):
                part_queries, (keys, values) = queries[:, request.tokens], context[index]
                attended.append(ops.dense_attention(part_queries, keys, values, self._scale))
                on_cross_attention(index, request, part_queries, keys)
            hidden = layer.mlp(hidden + layer.cross_output(torch.cat(attended, dim=1)[0].flatten(1)))
        return hidden

    def span_logits(self, start_token: int, context: Tensor, parts: Sequence[slice], padding: slice) -> Tensor:
        """The logits after the start token, [parts, vocabulary], with cross-attention limited to each part's frames.

        This detects the language of every part from one encoder pass. Each part also attends to the `padding` frames,
        without which the logits are noise.
        """
        hidden = (self._tokens[start_token] + self._text_positions[0]).repeat(len(parts), 1)
        for layer, kv in zip(self._decoder, context, strict=True):
            # The first token attends only to itself, and so gets its own value.
            hidden = hidden + layer.output(layer.qkv(layer.attention_norm(hidden)).chunk(3, 1)[2].contiguous())
            queries = layer.cross_query(layer.cross_norm(hidden)).unflatten(1, (-1, self._head_dim))[None]
            attended = []
            for query, part in zip(queries.split(1, 1), parts, strict=True):
                keys, values = torch.cat([kv[:, :, part], kv[:, :, padding]], dim=2).transpose(1, 2)[:, None]
                attended.append(self._platform.dense_attention(query, keys, values, self._scale))
            hidden = layer.mlp(hidden + layer.cross_output(torch.cat(attended, dim=1)[0].flatten(1)))
        return self.logits(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._decoder_norm(hidden).float())
