"""`cosyvoice3.yaml`."""

from typing import Annotated

from msgspec import Meta, Struct

from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.common.token2wav.config import Amount, Count, HiftConfig, MelConfig, Size, read_yaml

CONFIG_FILE = "cosyvoice3.yaml"


class RepetitionSampling(Struct, frozen=True):
    top_p: Annotated[float, Meta(gt=0, le=1)]
    top_k: Size
    win_size: Size
    tau_r: Amount


class LlmConfig(Struct, frozen=True):
    speech_token_size: Size
    sampling: RepetitionSampling


class LookaheadConfig(Struct, frozen=True):
    channels: Size
    pre_lookahead_len: Size


class DitConfig(Struct, frozen=True):
    dim: Annotated[int, Meta(gt=0, multiple_of=16)]  # the groups of its convolutions
    depth: Size
    heads: Size
    dim_head: Annotated[int, Meta(gt=0, multiple_of=2)]
    ff_mult: Size
    static_chunk_size: Size  # frames in a block of its mask


class Guidance(Struct, frozen=True):
    inference_cfg_rate: Amount


class SolverConfig(Struct, frozen=True):
    content: Guidance


class MatchingConfig(Struct, frozen=True):
    cfm_params: SolverConfig
    estimator: DitConfig


class FlowConfig(Struct, frozen=True):
    output_size: Size  # mel bins
    spk_embed_dim: Size
    vocab_size: Size
    token_mel_ratio: Size
    pre_lookahead_layer: LookaheadConfig
    decoder: MatchingConfig

    def __post_init__(self) -> None:
        if self.decoder.estimator.static_chunk_size % self.token_mel_ratio:
            raise ValueError("static_chunk_size must be a multiple of token_mel_ratio")


class CausalHiftConfig(HiftConfig, frozen=True):
    conv_pre_look_right: Count


class CosyVoiceConfig(Struct, frozen=True):
    sample_rate: Size
    llm: LlmConfig
    flow: FlowConfig
    hift: CausalHiftConfig
    feat_extractor: MelConfig

    def __post_init__(self) -> None:
        if not self.flow.output_size == self.hift.in_channels == self.feat_extractor.num_mels:
            raise ValueError("flow.output_size, hift.in_channels and feat_extractor.num_mels must be equal")


def read_config(checkpoint: Checkpoint) -> CosyVoiceConfig:
    return read_yaml(checkpoint, CONFIG_FILE, CosyVoiceConfig)
