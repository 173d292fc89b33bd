"""The config, flow and HiFT of a tiny CosyVoice3."""

import math
from pathlib import Path

import torch
from torch import Tensor

from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.common.token2wav.flow import DIT
from omnirt.models.common.token2wav.tiny import tune_hift, write_yaml
from omnirt.models.common.token2wav.weights import GAIN, Shapes, hift_shapes
from omnirt.models.cosyvoice3 import CONFIG_FILE
from omnirt.models.cosyvoice3.config import FLOW_FILE, HIFT_FILE, read_config
from omnirt.models.cosyvoice3.vocoder.flow import flow_shapes

_SIZES = {
    "llm_width": 32,
    "speech_tokens": 6561,
    "block_tokens": 25,
    "lookahead_channels": 16,
    "dim": 32,
    "depth": 2,
    "heads": 2,
    "dim_head": 16,
    "hift_channels": 16,
    "pitch_channels": 16,
    "kernels": [3, 7],
    "source_kernels": [3, 3, 5],
    "dilations": [3],
}
_CONFIG = """\
sample_rate: 24000
llm_input_size: {llm_width}
llm_output_size: {llm_width}
spk_embed_dim: 192
token_frame_rate: 25
token_mel_ratio: 2
chunk_size: {block_tokens}

llm: !new:cosyvoice.llm.llm.CosyVoice3LM
  llm_input_size: !ref <llm_input_size>
  llm_output_size: !ref <llm_output_size>
  speech_token_size: {speech_tokens}
  sampling: !name:cosyvoice.utils.common.ras_sampling {{top_p: 0.8, top_k: 25, win_size: 10, tau_r: 0.1}}

flow: !new:cosyvoice.flow.flow.CausalMaskedDiffWithDiT
  output_size: 80
  spk_embed_dim: !ref <spk_embed_dim>
  vocab_size: {speech_tokens}
  token_mel_ratio: !ref <token_mel_ratio>
  pre_lookahead_layer: !new:cosyvoice.transformer.upsample_encoder.PreLookaheadLayer
    channels: {lookahead_channels}
    pre_lookahead_len: 3
  decoder: !new:cosyvoice.flow.flow_matching.CausalConditionalCFM
    cfm_params: !new:omegaconf.DictConfig
      content: {{inference_cfg_rate: 0.7}}
    estimator: !new:cosyvoice.flow.DiT.dit.DiT
      dim: {dim}
      depth: {depth}
      heads: {heads}
      dim_head: {dim_head}
      ff_mult: 2
      static_chunk_size: !ref <chunk_size> * <token_mel_ratio>

hift: !new:cosyvoice.hifigan.generator.CausalHiFTGenerator
{hift}  sampling_rate: !ref <sample_rate>
  conv_pre_look_right: 4
  f0_predictor: !new:cosyvoice.hifigan.f0_predictor.CausalConvRNNF0Predictor
    cond_channels: {pitch_channels}

feat_extractor: !name:matcha.utils.audio.mel_spectrogram
  n_fft: 1920
  num_mels: 80
  sampling_rate: !ref <sample_rate>
  hop_size: 480
  win_size: 1920
  fmin: 0
  fmax: null
"""


def write_config(folder: Path, **changes: int | list[int]) -> Path:
    write_yaml(folder / CONFIG_FILE, _CONFIG, _SIZES | changes)
    return folder


def write_vocoder(folder: Path, seed: int = 0, **changes: int | list[int]) -> Path:
    """Write `cosyvoice3.yaml`, `flow.pt` and `hift.pt`."""
    config = read_config(Checkpoint(str(write_config(folder, **changes))))
    generator = torch.Generator().manual_seed(seed)
    flow = _random_weights(flow_shapes(config.flow), generator)
    hift = _random_weights(hift_shapes(config.hift), generator)
    flow["input_embedding.weight"] *= math.sqrt(config.flow.output_size)
    flow["spk_embed_affine_layer.weight"] *= math.sqrt(config.flow.spk_embed_dim)  # Its input is a unit vector.
    head = config.flow.decoder.estimator.dim_head
    flow[f"{DIT}rotary_embed.inv_freq"] = 10_000 ** -(torch.arange(0, head, 2) / head)
    for name in hift:
        if name.startswith("f0_predictor.condnet") and name.endswith("bias"):
            hift[name] *= 0.2
    tune_hift(hift, f0_gain=40, output_gain=0.15)
    torch.save(flow, folder / FLOW_FILE)
    torch.save(hift, folder / HIFT_FILE)
    return folder


def _random_weights(shapes: Shapes, generator: torch.Generator) -> dict[str, Tensor]:
    def sample(name: str, shape: tuple[int, ...]) -> Tensor:
        if name.endswith((GAIN, "alpha")):
            return 0.6 + 0.6 * torch.rand(shape, generator=generator)
        return torch.randn(shape, generator=generator) * (math.prod(shape[1:]) ** -0.5 if shape[1:] else 0.2)

    return {name: sample(name, shape) for name, shape in shapes.items()}
