"""The sizes of Code2Wav: those in `flow.yaml`, and those that the makers' code fixes."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.common.token2wav.config import (
    Amount,
    HiftConfig,
    MelConfig,
    PitchConfig,
    Size,
    StftConfig,
    read_yaml,
)

FOLDER = "assets/token2wav/"
CONFIG_FILE, FLOW_FILE, HIFT_FILE = (FOLDER + name for name in ("flow.yaml", "flow.pt", "hift.pt"))
# With their published sizes.
NETWORKS = {f"{FOLDER}speech_tokenizer_v2_25hz.onnx": 496_082_973, f"{FOLDER}campplus.onnx": 28_303_423}
VOICE_FILES = {name: f"assets/{name}.wav" for name in ("HT_ref_audio", "system_ref_audio")}

SAMPLE_RATE = 24_000
MEL = MelConfig(n_fft=1920, num_mels=80, sampling_rate=SAMPLE_RATE, hop_size=480, win_size=1920, fmin=0, fmax=8000)
SILENCE = 4218
CODE_FRAMES = 2
LOOK_AHEAD = 3  # codes at the end of a window, which the next one speaks
WINDOW = 25 + LOOK_AHEAD
VOICE_CODES = 150  # The flow continues at most 6 s of a recording, since its caches grow with that.
EXTRA_FRAMES = 100  # that the caches keep, beyond the voice's length
VOICE_FRAMES, WINDOW_FRAMES = CODE_FRAMES * VOICE_CODES, CODE_FRAMES * WINDOW
MOST_FRAMES = VOICE_FRAMES + EXTRA_FRAMES + WINDOW_FRAMES  # that attention ever sees

_PUBLISHED_HIFT = HiftConfig(
    in_channels=MEL.num_mels,
    base_channels=512,
    nb_harmonics=8,
    sampling_rate=SAMPLE_RATE,
    nsf_alpha=0.1,
    nsf_sigma=0.003,
    nsf_voiced_threshold=10,
    upsample_rates=(8, 5, 3),
    upsample_kernel_sizes=(16, 11, 7),
    istft_params=StftConfig(n_fft=16, hop_len=4),
    resblock_kernel_sizes=(3, 7, 11),
    resblock_dilation_sizes=((1, 3, 5),) * 3,
    source_resblock_kernel_sizes=(7, 7, 11),
    source_resblock_dilation_sizes=((1, 3, 5),) * 3,
    lrelu_slope=0.1,
    audio_limit=0.99,
    f0_predictor=PitchConfig(cond_channels=512),
)


class EncoderConfig(Struct, frozen=True):
    output_size: Annotated[int, Meta(gt=0, multiple_of=2)]
    num_blocks: Size
    num_up_blocks: Size
    attention_heads: Size
    linear_units: Size
    # Other values would make another network.
    pre_lookahead_len: Literal[3] = 3
    up_stride: Literal[2] = 2
    pos_enc_layer_type: Literal["rel_pos_espnet"] = "rel_pos_espnet"
    activation_type: Literal["swish"] = "swish"
    normalize_before: bool = True

    def __post_init__(self) -> None:
        if self.output_size % self.attention_heads:
            raise ValueError("output_size must be a multiple of attention_heads")
        if not self.normalize_before:
            raise ValueError("normalize_before must be true")


class DitConfig(Struct, frozen=True):
    hidden_size: Size
    depth: Size
    num_heads: Size
    head_dim: Size
    mlp_ratio: Amount


class SolverConfig(Struct, frozen=True):
    inference_cfg_rate: Amount
    estimator: DitConfig


class FlowConfig(Struct, frozen=True):
    output_size: Literal[80]  # mel bins
    spk_embed_dim: Size
    vocab_size: Annotated[int, Meta(gt=SILENCE)]
    encoder: EncoderConfig
    decoder: SolverConfig


class Code2WavConfig(Struct, frozen=True):
    flow: FlowConfig
    hift: HiftConfig = _PUBLISHED_HIFT  # Only a tiny checkpoint states it.


def read_config(checkpoint: Checkpoint) -> Code2WavConfig:
    return read_yaml(checkpoint, CONFIG_FILE, Code2WavConfig)
