"""MiniCPM-o 4.5's `config.json` and tokenizer, read without the code that comes with them."""

from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerFast

MODEL_TYPE, VERSION = "minicpmo", "4.5"

Size = Annotated[int, Meta(gt=0)]
Amount = Annotated[float, Meta(gt=0)]


class Token:
    """The thinker's special tokens."""

    SLOT = 128244  # stands where a row of media goes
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
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    max_position_embeddings: Size


class TtsConfig(DecoderConfig, frozen=True, kw_only=True):
    llm_dim: Size
    num_text_tokens: Size
    num_audio_tokens: Size  # The last one ends the speech.
    audio_bos_token_id: Size  # a row of `emb_text`, as is the next
    text_eos_token_id: Size
    normalize_projected_hidden: bool = False
    num_vq: Literal[1] = 1
    backbone_model: Literal["llama"] = "llama"
    projector_type: Literal["mlp"] = "mlp"

    def decoder(self) -> "PreTrainedConfig":
        """The makers pass on the sizes alone, and leave the rest to Llama's defaults."""
        sizes = {name: getattr(self, name) for name in DecoderConfig.__struct_fields__}
        return _of_type("llama", **sizes, rms_norm_eps=1e-6, rope_theta=1e4)


class VisionConfig(Struct, frozen=True):
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    patch_size: Size
    image_size: Size  # that its table of positions covers
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: Amount = 1e-6


class AudioConfig(Struct, frozen=True):
    d_model: Size
    encoder_layers: Size
    encoder_attention_heads: Size
    encoder_ffn_dim: Size
    num_mel_bins: Size = 80
    max_source_positions: Literal[1500] = 1500
    activation_function: Literal["gelu"] = "gelu"


class Config(DecoderConfig, frozen=True, kw_only=True):
    """Its own sizes are the thinker's. What a file leaves out has the makers' default."""

    hidden_size: Annotated[int, Meta(gt=0, multiple_of=128)]  # the resampler's heads are that wide
    vocab_size: Annotated[int, Meta(gt=Token.TTS_PAD)]
    vision_config: VisionConfig
    audio_config: AudioConfig
    tts_config: TtsConfig
    head_dim: Size = 128
    hidden_act: str = "silu"
    attention_bias: bool = False
    use_sliding_window: bool = False
    tie_word_embeddings: bool = False
    rms_norm_eps: Amount = 1e-6
    rope_theta: Amount = 1e4
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None  # how transformers 5 saves the two above
    query_num: Size = 64  # rows for a picture, or a slice of one
    drop_vision_last_layer: bool = True
    audio_pool_step: Literal[5] = 5
    audio_chunk_length: Amount = 1.0  # seconds in a block of the audio encoder's mask

    def thinker(self) -> "PreTrainedConfig":
        names = (*DecoderConfig.__struct_fields__, "vocab_size", "head_dim", "hidden_act", "attention_bias")
        names += ("use_sliding_window", "tie_word_embeddings", "rms_norm_eps")
        rope = {"rope_theta": self.rope_theta} | (self.rope_parameters or self.rope_scaling or {})
        rope.setdefault("rope_type", rope.get("type", "default"))
        return _of_type("qwen3", **{name: getattr(self, name) for name in names}, rope_parameters=rope)

    def talker(self) -> "PreTrainedConfig":
        return self.tts_config.decoder()


class MiniCpmCheckpoint(Checkpoint):
    """Its files name classes that only their own code defines. The tokenizer's adds nothing to Qwen2's."""

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerFast":
        return self.tokenizer_in("", "Qwen2Tokenizer")


def read_config(checkpoint: Checkpoint) -> Config:
    content = checkpoint.json("config.json")
    if (version := str(content.get("version"))) != VERSION:
        found = f"MiniCPM-o {version}" if "version" in content else "a MiniCPM-o whose config.json names no version"
        raise ConfigError(f"{checkpoint.source} is {found}; omnirt serves MiniCPM-o {VERSION}")
    try:
        return msgspec.convert(content, Config)
    except msgspec.ValidationError as error:
        raise ConfigError(f"config.json of {checkpoint.source}: {error}") from error


def bad_tokens(checkpoint: Checkpoint) -> list[int]:
    """Those that the thinker may not draw in a duplex call."""
    try:
        return msgspec.convert(checkpoint.json("tokenizer_config.json").get("bad_token_ids", []), list[int])
    except msgspec.ValidationError as error:
        raise ConfigError(f"bad_token_ids in tokenizer_config.json of {checkpoint.source}: {error}") from error


def _of_type(model_type: str, **fields: Any) -> "PreTrainedConfig":
    from transformers import AutoConfig

    config: PreTrainedConfig = AutoConfig.for_model(model_type, **fields)
    return config
