"""The parts of `cosyvoice3.yaml` that omnirt reads. The field names are the file's."""

from typing import Annotated

from msgspec import Meta, Struct

from omnirt.loader.checkpoint import Checkpoint, NonNegativeFloat, NonNegativeInt, PositiveInt
from omnirt.models.common.token2wav.config import HiFTConfig, MelConfig, read_yaml
from omnirt.models.cosyvoice3 import CONFIG_FILE

FLOW_FILE, HIFT_FILE = "flow.pt", "hift.pt"


class RasConfig(Struct, frozen=True):
    """Repetition-aware sampling: resample a token that fills `tau_r` of the last `win_size` tokens."""

    top_p: Annotated[float, Meta(gt=0, le=1)]
    top_k: PositiveInt
    win_size: PositiveInt
    tau_r: NonNegativeFloat


class LlmConfig(Struct, frozen=True):
    speech_token_size: PositiveInt
    sampling: RasConfig


class LookaheadConfig(Struct, frozen=True):
    channels: PositiveInt
    pre_lookahead_len: PositiveInt


class DiTConfig(Struct, frozen=True):
    dim: Annotated[int, Meta(gt=0, multiple_of=16)]  # the groups of its convolutions
    depth: PositiveInt
    heads: PositiveInt
    dim_head: Annotated[int, Meta(gt=0, multiple_of=2)]
    ff_mult: PositiveInt
    static_chunk_size: PositiveInt  # frames in a block of the attention mask


class GuidanceConfig(Struct, frozen=True):
    inference_cfg_rate: NonNegativeFloat


class SolverConfig(Struct, frozen=True):
    content: GuidanceConfig


class FlowMatchingConfig(Struct, frozen=True):
    cfm_params: SolverConfig
    estimator: DiTConfig


class FlowConfig(Struct, frozen=True):
    output_size: PositiveInt  # mel bins
    spk_embed_dim: PositiveInt
    vocab_size: PositiveInt
    token_mel_ratio: PositiveInt
    pre_lookahead_layer: LookaheadConfig
    decoder: FlowMatchingConfig

    def __post_init__(self) -> None:
        if self.decoder.estimator.static_chunk_size % self.token_mel_ratio:
            raise ValueError("static_chunk_size must be a multiple of token_mel_ratio")


class CausalHiFTConfig(HiFTConfig, frozen=True):
    causal = True
    f0_kernels = (4, 3, 3, 3, 3)  # The first looks ahead, and the others back.

    conv_pre_look_right: NonNegativeInt

    @property
    def conv_pre_kernel(self) -> int:
        return self.conv_pre_look_right + 1


class CosyVoiceConfig(Struct, frozen=True):
    sample_rate: PositiveInt
    llm: LlmConfig
    flow: FlowConfig
    hift: CausalHiFTConfig
    feat_extractor: MelConfig

    def __post_init__(self) -> None:
        if not self.flow.output_size == self.hift.in_channels == self.feat_extractor.num_mels:
            raise ValueError("flow.output_size, hift.in_channels and feat_extractor.num_mels must be equal")


def read_config(checkpoint: Checkpoint) -> CosyVoiceConfig:
    return read_yaml(checkpoint, CONFIG_FILE, CosyVoiceConfig)
