"""A tiny speech tokenizer and speaker encoder, with the inputs and outputs of the published ones."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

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


def write_front_end(tokenizer: Path, encoder: Path, seed: int) -> None:
    random = np.random.default_rng(seed)
    _write_network(tokenizer, _SPEECH_TOKENIZER, kernel=random.normal(0, 0.2, (8, 128, 5)))
    inner, outer = random.normal(0, 0.05, (80, 32)), random.normal(0, 1, (32, 192))
    _write_network(encoder, _SPEAKER_ENCODER, inner=inner, outer=outer - outer.mean(0))


def _write_network(path: Path, graph: str, **weights: np.ndarray) -> None:
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]>{graph}')
    model.graph.initializer.extend(numpy_helper.from_array(w.astype(np.float32), name) for name, w in weights.items())
    onnx.save(model, path)
