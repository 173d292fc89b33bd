"""The vision encoder: SigLIP on a picture of any shape, and the resampler that makes a fixed count of rows of it."""

import torch
from torch import Tensor

from omnirt.loader.weights import Weights
from omnirt.models.minicpm_o.config import Config
from omnirt.models.minicpm_o.encoder_layer import EncoderLayer, biased, layer_norm
from omnirt.models.minicpm_o.slicing import Preprocessing

_RESAMPLER_HEAD, _RESAMPLER_EPS, _SLOWEST_PERIOD = 128, 1e-6, 10000.0


def buckets(patches: int, side: int) -> Tensor:
    """Where each patch along a side falls in the table of positions. The model was trained with float32's rounding."""
    fractions = torch.arange(0, 1 - 1e-6, float(1 / torch.tensor(patches)))
    return torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True)


class Sight:
    def __init__(self, config: Config, weights: Weights, preprocessing: Preprocessing) -> None:
        vision, self._platform, self._dtype = config.vision_config, weights.platform, weights.dtype
        width, eps = vision.hidden_size, vision.layer_norm_eps
        self._patch, self._side = vision.patch_size, vision.image_size // vision.patch_size
        self._mean, self._std = self._platform.upload(torch.tensor([preprocessing.norm_mean, preprocessing.norm_std]))
        kernel = weights.tensor("vpm.embeddings.patch_embedding.weight", width, 3, self._patch, self._patch)
        bias = weights.tensor("vpm.embeddings.patch_embedding.bias", width)
        self._embed = self._platform.linear(kernel.flatten(1), bias)
        self._positions = weights.tensor("vpm.embeddings.position_embedding.weight", self._side**2, width)
        names, sizes = (
            ("layer_norm1", "layer_norm2", "mlp."),
            (width, vision.num_attention_heads, vision.intermediate_size),
        )
        self._layers = [
            EncoderLayer(weights, f"vpm.encoder.layers.{n}.", names, sizes, eps, "tanh")
            for n in range(vision.num_hidden_layers - config.drop_vision_last_layer)
        ]
        self._norm = layer_norm(weights, "vpm.post_layernorm", width, eps)
        self._resample = _Resampler(config, weights)

    def __call__(self, pixels: Tensor) -> Tensor:
        """[pictures, height, width, 3] uint8 to [pictures, rows, width]."""
        upload, patch = self._platform.upload, self._patch
        height, width = (size // patch for size in pixels.shape[1:3])
        patches = pixels.unflatten(2, (width, patch)).unflatten(1, (height, patch)).permute(0, 1, 3, 5, 2, 4)
        scaled = (upload(patches.reshape(len(pixels), -1, 3, patch**2)) / 255 - self._mean[:, None]) / self._std[
            :, None
        ]
        places = buckets(height, self._side)[:, None] * self._side + buckets(width, self._side)
        hidden = self._embed(scaled.flatten(2).to(self._dtype)) + self._positions.index_select(
            0, upload(places.flatten())
        )
        for layer in self._layers:
            hidden = layer(hidden, self._attend)
        return self._resample(self._norm(hidden), height, width)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return self._platform.dense_attention(queries, keys, values, queries.shape[-1] ** -0.5)


class _Resampler:
    def __init__(self, config: Config, weights: Weights) -> None:
        self._platform = platform = weights.platform
        width = config.hidden_size
        matrices = weights.tensor("resampler.attn.in_proj_weight", 3 * width, width).chunk(3)
        biases = weights.tensor("resampler.attn.in_proj_bias", 3 * width).chunk(3)
        ask, self._key, self._value = (
            platform.linear(m.clone(), b.clone()) for m, b in zip(matrices, biases, strict=True)
        )
        query_norm, self._norm, self._last_norm = (
            layer_norm(weights, f"resampler.ln_{name}", width, _RESAMPLER_EPS) for name in ("q", "kv", "post")
        )
        self._queries = _heads(ask(query_norm(weights.tensor("resampler.query", config.query_num, width)))[None])
        self._widen = weights.linear("resampler.kv_proj", shape=(width, config.vision_config.hidden_size))
        self._out = biased(weights, "resampler.attn.out_proj", width, width)
        self._project = platform.linear(weights.tensor("resampler.proj", width, width).T.contiguous())
        self._frequencies = platform.upload(1 / _SLOWEST_PERIOD ** (torch.arange(width // 4) / (width // 4)))

    def __call__(self, patches: Tensor, height: int, width: int) -> Tensor:
        angles = self._platform.upload(torch.arange(max(height, width)).float())[:, None] * self._frequencies
        waves = torch.cat([angles.sin(), angles.cos()], dim=1).to(patches.dtype)
        places = torch.cat([waves[:width].expand(height, -1, -1), waves[:height, None].expand(-1, width, -1)], dim=2)
        patches = self._norm(self._widen(patches))
        keys, values = _heads(self._key(patches + places.flatten(0, 1))), _heads(self._value(patches))
        queries = self._queries.repeat(len(patches), 1, 1, 1)
        attended = self._platform.dense_attention(queries, keys, values, _RESAMPLER_HEAD**-0.5)
        return self._project(self._last_norm(self._out(attended.flatten(2))))


def _heads(rows: Tensor) -> Tensor:
    return torch.unflatten(rows, 2, (-1, _RESAMPLER_HEAD))
