"""MiniCPM-o 4.5's configs and tokenizer, read without running the checkpoint's own code."""

from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta, Struct

from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint, PositiveFloat, PositiveInt

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerFast

MODEL_TYPE, VERSION = "minicpmo", "4.5"


class Token:
    """The thinker's special tokens."""

    PLACEHOLDER = 128244  # its embedding is replaced by one of an image or of audio
    END_OF_TEXT, IM_END = 151643, 151645
    THINK, END_THINK = 151667, 151668
    IMAGE, END_IMAGE = 151669, 151670
    SLICE, END_SLICE = 151679, 151680
    IMAGE_ID, END_IMAGE_ID = 151681, 151682
    UNIT, END_UNIT = 151683, 151684
    AUDIO_START, AUDIO_END = 151697, 151699
    TTS_BOS, TTS_EOS, TTS_PAD = 151703, 151704, 151722
    LISTEN, SPEAK, TURN_EOS = 151705, 151706, 151717
    CHUNK_EOS, CHUNK_TTS_EOS = 151718, 151721


class DecoderConfig(Struct, frozen=True, kw_only=True):
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    max_position_embeddings: PositiveInt


class TtsConfig(DecoderConfig, frozen=True, kw_only=True):
    """The talker's part of `config.json`."""

    llm_dim: PositiveInt
    num_text_tokens: PositiveInt
    num_audio_tokens: PositiveInt  # The last one ends the speech.
    audio_bos_token_id: PositiveInt  # This and the next are text ids.
    text_eos_token_id: PositiveInt
    normalize_projected_hidden: bool = False
    num_vq: Literal[1] = 1
    backbone_model: Literal["llama"] = "llama"
    projector_type: Literal["mlp"] = "mlp"

    def decoder(self) -> "PreTrainedConfig":
        """The reference code passes on only the sizes, and leaves the rest to Llama's defaults."""
        sizes = {name: getattr(self, name) for name in DecoderConfig.__struct_fields__}
        return _transformers_config("llama", **sizes, rms_norm_eps=1e-6, rope_theta=1e4)


class VisionConfig(Struct, frozen=True):
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    patch_size: PositiveInt
    image_size: PositiveInt  # that the position table covers
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: PositiveFloat = 1e-6


class AudioConfig(Struct, frozen=True):
    d_model: PositiveInt
    encoder_layers: PositiveInt
    encoder_attention_heads: PositiveInt
    encoder_ffn_dim: PositiveInt
    num_mel_bins: PositiveInt = 80
    max_source_positions: Literal[1500] = 1500
    activation_function: Literal["gelu"] = "gelu"


class MiniCpmOConfig(DecoderConfig, frozen=True, kw_only=True):
    """`config.json`. The top-level sizes are the thinker's, and the defaults are the reference code's."""

    hidden_size: Annotated[int, Meta(gt=0, multiple_of=128)]  # the resampler's heads are that wide
    vocab_size: Annotated[int, Meta(gt=Token.TTS_PAD)]
    vision_config: VisionConfig
    audio_config: AudioConfig
    tts_config: TtsConfig
    head_dim: PositiveInt = 128
    hidden_act: str = "silu"
    attention_bias: bool = False
    use_sliding_window: bool = False
    tie_word_embeddings: bool = False
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 1e4
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None  # how transformers 5 saves the two above
    query_num: PositiveInt = 64  # tokens for an image, or for a slice of one
    drop_vision_last_layer: bool = True
    audio_pool_step: Literal[5] = 5
    audio_chunk_length: PositiveFloat = 1.0  # seconds in a block of the audio encoder's mask

    def thinker(self) -> "PreTrainedConfig":
        names = (*DecoderConfig.__struct_fields__, "vocab_size", "head_dim", "hidden_act", "attention_bias")
        names += ("use_sliding_window", "tie_word_embeddings", "rms_norm_eps")
        rope = {"rope_theta": self.rope_theta} | (self.rope_parameters or self.rope_scaling or {})
        rope.setdefault("rope_type", rope.get("type", "default"))
        return _transformers_config("qwen3", **{name: getattr(self, name) for name in names}, rope_parameters=rope)


class ImageProcessorConfig(Struct, frozen=True):
    """`preprocessor_config.json`."""

    max_slice_nums: Annotated[int, Meta(gt=0, le=64)] = 9
    scale_resolution: Annotated[int, Meta(ge=64, le=4096)] = 448
    patch_size: PositiveInt = 14
    slice_mode: bool = True
    use_image_id: bool = False
    norm_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    norm_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)


class TokenizerConfig(Struct, frozen=True):
    bad_token_ids: list[int] = []  # which the thinker may not sample in a duplex session


class MiniCpmCheckpoint(Checkpoint):
    """Loads the tokenizer as Qwen2's: the class that the files name is in the checkpoint's code, and adds nothing."""

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerFast":
        return self.tokenizer_in("", "Qwen2Tokenizer")


def read_config(checkpoint: Checkpoint) -> MiniCpmOConfig:
    content = checkpoint.json("config.json")
    if (version := str(content.get("version"))) != VERSION:
        found = f"MiniCPM-o {version}" if "version" in content else "a MiniCPM-o whose config.json names no version"
        raise ConfigError(f"{checkpoint.source} is {found}; omnirt serves MiniCPM-o {VERSION}")
    return checkpoint.struct("config.json", MiniCpmOConfig)


def _transformers_config(model_type: str, **fields: Any) -> "PreTrainedConfig":
    from transformers import AutoConfig

    config: PreTrainedConfig = AutoConfig.for_model(model_type, **fields)
    return config
