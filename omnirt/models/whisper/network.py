"""Whisper's network on the platform's ops: an encoder for any length up to 30 s, and a decoder on paged KV."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.device.platform import Linear
from omnirt.loader.weights import Weights
from omnirt.models.common.mel import log_mel, normalize_mel
from omnirt.runner.interfaces import EncoderSteps, ForwardBatch, RequestSlice

SAMPLE_RATE = 16000
FRAME_SAMPLES = 320  # one encoder row, and one step of a timestamp


def _norm(weights: Weights, name: str) -> Linear:
    weight = weights[f"{name}.weight"]
    return partial(F.layer_norm, normalized_shape=weight.shape, weight=weight, bias=weights[f"{name}.bias"])


class _Layer:
    def __init__(self, weights: Weights, prefix: str) -> None:
        self.attention_norm = _norm(weights, f"{prefix}.self_attn_layer_norm")
        self.qkv = weights.linear(*(f"{prefix}.self_attn.{name}_proj" for name in "qkv"))
        self.output = weights.linear(f"{prefix}.self_attn.out_proj")
        self._mlp_norm = _norm(weights, f"{prefix}.final_layer_norm")
        self._up, self._down = weights.linear(f"{prefix}.fc1"), weights.linear(f"{prefix}.fc2")

    def mlp(self, hidden: Tensor) -> Tensor:
        return hidden + self._down(F.gelu(self._up(self._mlp_norm(hidden))))


class _DecoderLayer(_Layer):
    def __init__(self, weights: Weights, prefix: str) -> None:
        super().__init__(weights, prefix)
        self.cross_norm = _norm(weights, f"{prefix}.encoder_attn_layer_norm")
        self.cross_query = weights.linear(f"{prefix}.encoder_attn.q_proj")
        self.cross_kv = weights.linear(f"{prefix}.encoder_attn.k_proj", f"{prefix}.encoder_attn.v_proj")
        self.cross_output = weights.linear(f"{prefix}.encoder_attn.out_proj")


class WhisperNetwork:
    def __init__(self, config: Any, weights: Weights) -> None:
        self._platform, self._dtype = weights.platform, weights.dtype
        self._head_dim: int = config.d_model // config.decoder_attention_heads
        self._scale: float = self._head_dim**-0.5
        self._mel_bins: int = config.num_mel_bins
        # A convolution of width 3 is a linear layer over three neighbouring rows, which the platform does faster.
        self._convolutions = [
            self._platform.linear(weights[f"{name}.weight"].flatten(1), weights[f"{name}.bias"])
            for name in ("model.encoder.conv1", "model.encoder.conv2")
        ]
        self._audio_positions = weights["model.encoder.embed_positions.weight"]
        self._encoder = [_Layer(weights, f"model.encoder.layers.{n}") for n in range(config.encoder_layers)]
        self._encoder_norm = _norm(weights, "model.encoder.layer_norm")
        self._tokens = weights["model.decoder.embed_tokens.weight"]
        self._text_positions = weights["model.decoder.embed_positions.weight"]
        self._decoder = [_DecoderLayer(weights, f"model.decoder.layers.{n}") for n in range(config.decoder_layers)]
        self._decoder_norm = _norm(weights, "model.decoder.layer_norm")
        self._head = self._platform.linear(self._tokens)

    def encode(self, samples: Tensor, frames_at_once: int) -> EncoderSteps:
        """From [clips, samples] to what the decoder attends to: [clips, layers, 2, heads, frames, head_dim].

        It yields after each part of each layer.
        """
        mel = normalize_mel(log_mel(samples, self._mel_bins, "squares")).mT.contiguous()
        hidden = self._platform.upload(mel.to(self._dtype))
        for stride, convolution in enumerate(self._convolutions, 1):
            hidden = F.gelu(convolution(F.pad(hidden, (0, 0, 1, 1)).unfold(1, 3, stride).flatten(2)))
        hidden = hidden + self._audio_positions[: hidden.shape[1]]
        for layer in self._encoder:
            yield
            queries, keys, values = (
                layer.qkv(layer.attention_norm(hidden)).unflatten(2, (3, -1, self._head_dim)).unbind(2)
            )
            for part, own in zip(hidden.split(frames_at_once, 1), queries.split(frames_at_once, 1), strict=True):
                yield
                attended = self._platform.dense_attention(own, keys, values, self._scale)
                part.copy_(layer.mlp(part + layer.output(attended.flatten(2))))
        hidden, per_layer = self._encoder_norm(hidden), []
        for decoder_layer in self._decoder:
            yield
            per_layer.append(decoder_layer.cross_kv(hidden).unflatten(2, (2, -1, self._head_dim)))
        return torch.stack([pair.permute(0, 2, 3, 1, 4) for pair in per_layer], dim=1)

    def decode(self, batch: ForwardBatch, watch: Callable[[int, RequestSlice, Tensor, Tensor], None]) -> Tensor:
        """`watch` sees each layer's cross-attention queries and keys, [1, rows or frames, heads, head_dim]."""
        ops = self._platform
        hidden = F.embedding(batch.token_ids, self._tokens) + F.embedding(batch.positions, self._text_positions)
        contexts = [span.context.transpose(2, 3)[:, :, None] for span in batch.slices if span.context is not None]
        for index, (layer, cache) in enumerate(zip(self._decoder, batch.cache, strict=True)):
            queries, keys, values = (
                layer.qkv(layer.attention_norm(hidden)).unflatten(1, (3, -1, self._head_dim)).unbind(1)
            )
            ops.write_kv(keys, values, cache, batch.attention)
            hidden = hidden + layer.output(ops.paged_attention(queries, cache, batch.attention, self._scale).flatten(1))
            queries = layer.cross_query(layer.cross_norm(hidden)).unflatten(1, (-1, self._head_dim))[None]
            heard = []
            for span, context in zip(batch.slices, contexts, strict=True):
                own, (keys, values) = queries[:, span.tokens], context[index]
                heard.append(ops.dense_attention(own, keys, values, self._scale))
                watch(index, span, own, keys)
            hidden = layer.mlp(hidden + layer.cross_output(torch.cat(heard, dim=1)[0].flatten(1)))
        return hidden

    def first_logits(self, start_token: int, context: Tensor, parts: Sequence[slice], padding: slice) -> Tensor:
        """What follows the start token, with no prompt, for a decoder that attends to only one part of the frames.

        One pass of the encoder so gives the language of every part. Each also attends to the frames of the `padding`,
        without which the answers are noise. The result is [parts, vocabulary].
        """
        hidden = (self._tokens[start_token] + self._text_positions[0]).repeat(len(parts), 1)
        for layer, pair in zip(self._decoder, context, strict=True):
            # The first row attends to itself alone, and so gets its own value.
            hidden = hidden + layer.output(layer.qkv(layer.attention_norm(hidden)).chunk(3, 1)[2].contiguous())
            queries = layer.cross_query(layer.cross_norm(hidden)).unflatten(1, (-1, self._head_dim))[None]
            heard = []
            for query, part in zip(queries.split(1, 1), parts, strict=True):
                keys, values = torch.cat([pair[:, :, part], pair[:, :, padding]], dim=2).transpose(1, 2)[:, None]
                heard.append(self._platform.dense_attention(query, keys, values, self._scale))
            hidden = layer.mlp(hidden + layer.cross_output(torch.cat(heard, dim=1)[0].flatten(1)))
        return self.logits(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._decoder_norm(hidden).float())
