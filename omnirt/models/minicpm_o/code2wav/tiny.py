"""The flow, HiFT, voice encoder and voices of a tiny MiniCPM-o."""

import math
import wave
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.common.token2wav.tiny import tune_hift, write_voice_encoder, write_yaml
from omnirt.models.common.token2wav.weights import GAIN, Shapes, hift_shapes
from omnirt.models.minicpm_o.code2wav.config import (
    CONFIG_FILE,
    FLOW_FILE,
    HIFT_FILE,
    VOICE_ENCODER_FILES,
    VOICE_FILES,
    flow_shapes,
    read_config,
)

_VOICE_RATE = 16_000
_SIZES = {
    "encoder_width": 16,
    "blocks": 1,
    "up_blocks": 1,
    "encoder_ff": 32,
    "width": 24,
    "depth": 1,
    "heads": 2,
    "head_dim": 8,
    "mlp_ratio": 2,
    "hift_channels": 16,
    "kernels": [3],
    "source_kernels": [3, 3, 3],
    "dilations": [3],
}
_CONFIG = """\
flow: !new:cosyvoice2.flow.flow.CausalMaskedDiffWithXvec
  input_size: {encoder_width}
  output_size: 80
  spk_embed_dim: 192
  vocab_size: 6561
  encoder: !new:cosyvoice2.transformer.upsample_encoder_v2.UpsampleConformerEncoderV2
    input_size: {encoder_width}
    output_size: {encoder_width}
    num_blocks: {blocks}
    num_up_blocks: {up_blocks}
    attention_heads: {heads}
    linear_units: {encoder_ff}
  decoder: !new:cosyvoice2.flow.flow_matching.CausalConditionalCFM
    inference_cfg_rate: 0.7
    estimator: !new:cosyvoice2.flow.decoder_dit.DiT
      in_channels: 320
      out_channels: 80
      mlp_ratio: {mlp_ratio}
      depth: {depth}
      num_heads: {heads}
      head_dim: {head_dim}
      hidden_size: {width}
hift:
{hift}  sampling_rate: 24000
  f0_predictor: {{cond_channels: {hift_channels}}}
"""


def write_code2wav(folder: Path, seed: int = 0, **changes: int | list[int]) -> Path:
    """Write all of `assets/`."""
    sizes: dict[str, Any] = _SIZES | changes
    write_yaml(folder / CONFIG_FILE, _CONFIG, sizes)
    config = read_config(Checkpoint(str(folder)))
    flow, hift = _random_weights(flow_shapes(config.flow), seed), _random_weights(hift_shapes(config.hift), seed)
    flow["spk_embed_affine_layer.weight"] *= math.sqrt(config.flow.spk_embed_dim)  # Its input is a unit vector.
    tune_hift(hift, f0_gain=50, output_gain=0.3 / len(sizes["dilations"]) ** 2)
    torch.save(flow, folder / FLOW_FILE)
    torch.save(hift, folder / HIFT_FILE)
    tokenizer, encoder = (folder / name for name in VOICE_ENCODER_FILES)
    write_voice_encoder(tokenizer, encoder, seed)
    for name, pitch, seconds in zip(VOICE_FILES.values(), (210, 120), (1.2, 2.2), strict=True):
        _write_hum(folder / name, pitch, seconds)
    return folder


def _random_weights(shapes: Shapes, seed: int) -> dict[str, Tensor]:
    def sample(name: str, shape: tuple[int, ...]) -> np.ndarray:
        random = np.random.default_rng([seed, zlib.crc32(name.encode())])
        if name.endswith((GAIN, "alpha")) or (name.endswith("weight") and len(shape) == 1):
            return random.uniform(0.6, 1.2, shape)
        return random.normal(0, math.prod(shape[1:]) ** -0.5 if shape[1:] else 0.1, shape)

    return {name: torch.from_numpy(sample(name, shape)).float() for name, shape in shapes.items()}


def _write_hum(path: Path, pitch: float, seconds: float) -> None:
    time = np.arange(round(seconds * _VOICE_RATE)) / _VOICE_RATE
    phase = 2 * np.pi * pitch * time + 8 * np.sin(9 * time)
    hum = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 20)) * (0.2 + 0.1 * np.sin(23 * time))
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, _VOICE_RATE, 0, "NONE", ""))
        file.writeframes((32767 * hum).astype("<i2").tobytes())
