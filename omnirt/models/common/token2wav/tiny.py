"""The parts of a tiny checkpoint that both families share: the voice encoder's ONNX models, and HiFT's config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper, parser
from torch import Tensor

from omnirt.models.common.token2wav.weights import GAIN

_HIFT_YAML = """\
  in_channels: 80
  base_channels: {hift_channels}
  nb_harmonics: 8
  nsf_alpha: 0.1
  nsf_sigma: 0.003
  nsf_voiced_threshold: 10
  upsample_rates: [8, 5, 3]
  upsample_kernel_sizes: [16, 11, 7]
  istft_params: {{n_fft: 16, hop_len: 4}}
  resblock_kernel_sizes: {kernels}
  resblock_dilation_sizes: {block_dilations}
  source_resblock_kernel_sizes: {source_kernels}
  source_resblock_dilation_sizes: [{dilations}, {dilations}, {dilations}]
  lrelu_slope: 0.1
  audio_limit: 0.99
"""

# A token is 8 digits in base 3, for every 4 frames.
_SPEECH_TOKENIZER = """
tokenizer (float[1, 128, F] feats, int32[1] feats_length) => (int32[1, T] indices)
<int32[1] zero = {0}, int32[1] time = {2}, float one = {1}, float[8] places = {1, 3, 9, 27, 81, 243, 729, 2187}>
{
    given = Slice(feats, zero, feats_length, time)
    mixed = Conv<strides = [4], pads = [2, 2]>(given, kernel)
    bounded = Sin(mixed)
    rounded = Round(bounded)
    digits = Add(rounded, one)
    number = MatMul(places, digits)
    indices = Cast<to = 6>(number)
}
"""
_SPEAKER_ENCODER = """
encoder (float[1, F, 80] input) => (float[1, 192] output)
{
    mixed = MatMul(input, inner)
    bent = Cos(mixed)
    pooled = ReduceMean<axes = [1], keepdims = 0>(bent)
    output = MatMul(pooled, outer)
}
"""


def write_yaml(path: Path, template: str, sizes: Mapping[str, Any]) -> None:
    """Write `template` with `sizes` in its braces, and HiFT's entries in place of `{hift}`."""
    hift = _HIFT_YAML.format(block_dilations=[sizes["dilations"]] * len(sizes["kernels"]), **sizes)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(template.format(hift=hift, **sizes))


def tune_hift(weights: dict[str, Tensor], f0_gain: float, output_gain: float) -> None:
    """Scale random weights so that frames are both voiced and unvoiced, and the audio is neither silent nor clipped."""
    classifier = weights["f0_predictor.classifier.weight"]
    classifier.copy_(f0_gain * torch.nn.functional.normalize(classifier - classifier.mean()))
    weights[f"conv_post.{GAIN}"] *= output_gain
    for name, weight in weights.items():
        if name.startswith("source_downs.") and name.endswith(".weight"):
            weight *= 3


def write_voice_encoder(tokenizer: Path, encoder: Path, seed: int) -> None:
    """Write a speech tokenizer and a speaker encoder with the inputs and outputs of the published ones."""
    random = np.random.default_rng(seed)
    _write_onnx(tokenizer, _SPEECH_TOKENIZER, kernel=random.normal(0, 0.2, (8, 128, 5)))
    inner, outer = random.normal(0, 0.05, (80, 32)), random.normal(0, 1, (32, 192))
    _write_onnx(encoder, _SPEAKER_ENCODER, inner=inner, outer=outer - outer.mean(0))


def _write_onnx(path: Path, graph: str, **weights: np.ndarray) -> None:
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]>{graph}')
    model.graph.initializer.extend(numpy_helper.from_array(w.astype(np.float32), name) for name, w in weights.items())
    onnx.save(model, path)
