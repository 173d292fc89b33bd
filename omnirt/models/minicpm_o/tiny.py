"""A tiny MiniCPM-o 4.5. Its special tokens and codes have the real ids; its other tokens are short syllables."""

import math
import zlib
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from msgspec.structs import asdict
from safetensors.torch import save_file
from torch import Tensor

from omnirt.models.common.tiny import CHATML_TEMPLATE, write_json_files, write_qwen_tokenizer
from omnirt.models.common.token2wav.weights import Shapes, layer_shapes
from omnirt.models.minicpm_o.code2wav.tiny import write_code2wav
from omnirt.models.minicpm_o.config import MODEL_TYPE, VERSION, MiniCpmOConfig, Token

_SHARDS = 4
_SPECIAL = {
    Token.PLACEHOLDER: "<unk>",
    Token.END_OF_TEXT: "<|endoftext|> <|im_start|> <|im_end|>",
    Token.IMAGE: "<image> </image>",
    Token.SLICE: "<slice> </slice> <image_id> </image_id> <unit> </unit>",
    Token.AUDIO_START: "<|audio_start|> <|audio|> <|audio_end|> <|spk_bos|> <|spk|> <|spk_eos|>",
    Token.TTS_BOS: "<|tts_bos|> <|tts_eos|> <|listen|> <|speak|> <|interrupt|>",
    Token.TURN_EOS: "<|turn_eos|> <|chunk_eos|> <|chunk_bos|> <|chunk_tts_bos|> <|chunk_tts_eos|> <|tts_pad|>",
}
_TAGS = {151657: "<tool_call>", 151658: "</tool_call>", Token.THINK: "<think>", Token.END_THINK: "</think>"}
_TEMPLATE = CHATML_TEMPLATE + (
    "{% if add_generation_prompt %}{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    "{% if use_tts_template %}<|tts_bos|>{% endif %}{% endif %}"
)
_TOKENIZER = {
    "tokenizer_class": "MiniCPMOTokenizerFast",
    "auto_map": {"AutoTokenizer": ["tokenization_minicpmo_fast.MiniCPMOTokenizerFast", None]},
    "bos_token": "<|im_start|>",
    "unk_token": "<unk>",
    "chat_template": _TEMPLATE,
    "bad_token_ids": list(range(7, Token.END_OF_TEXT, 22)),
}
_PREPROCESSING = {
    "image_processor_type": "MiniCPMVImageProcessor",
    "feature_extractor_type": "MiniCPMAAudioProcessor",
    "max_slice_nums": 9,
    "scale_resolution": 448,
    "patch_size": 14,
    "use_image_id": True,
    "image_feature_size": 64,
    "slice_mode": True,
    "norm_mean": [0.5] * 3,
    "norm_std": [0.5] * 3,
    "version": 4.5,
}
_GENERATION = {"eos_token_id": [Token.IM_END, Token.END_OF_TEXT], "temperature": 0.6, "top_k": 20, "top_p": 0.95}
# Among so many tokens, those that steer a conversation would never be sampled without larger weights in the head.
_STEERING = {Token.LISTEN: 4, Token.SPEAK: 2, Token.CHUNK_EOS: 4, Token.TURN_EOS: 6, Token.IM_END: 2.5}


def tiny_config() -> dict[str, Any]:
    """Its heads are 64 wide, so that every platform's own attention takes them."""

    def decoder(heads: int, context: int) -> dict[str, Any]:
        sizes = {"hidden_size": 64 * heads, "intermediate_size": 64, "num_hidden_layers": 2}
        return sizes | {"num_attention_heads": heads, "num_key_value_heads": 1, "max_position_embeddings": context}

    vision = {"hidden_size": 192, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3}
    talker = {"llm_dim": 128, "num_text_tokens": 152064, "num_audio_tokens": 6562, "normalize_projected_hidden": True}
    talker |= {"audio_bos_token_id": 151687, "text_eos_token_id": 151692}
    modes = {"condition_type": "hidden_text_merge", "attention_type": "full_attention"}
    return decoder(2, 40960) | {
        "model_type": MODEL_TYPE,
        "version": VERSION,
        "architectures": ["MiniCPMO"],
        "auto_map": {"AutoConfig": "configuration_minicpmo.MiniCPMOConfig"},
        "torch_dtype": "bfloat16",
        "head_dim": 64,
        "vocab_size": 151748,
        "rope_theta": 1000000,
        "drop_vision_last_layer": False,
        "vision_config": vision | {"patch_size": 14, "image_size": 980},
        "audio_config": {"d_model": 128, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 512},
        "tts_config": decoder(1, 4096) | talker | modes,
    }


def write_minicpm_o(folder: Path, seed: int = 0) -> Path:
    config = tiny_config()
    special = {first + n: text for first, texts in _SPECIAL.items() for n, text in enumerate(texts.split())}
    write_qwen_tokenizer(folder, special | _TAGS, config["vocab_size"], _TOKENIZER, not_special=_TAGS)
    shapes = stored_shapes(config)
    shards = {
        name: f"model-{1 + n * _SHARDS // len(shapes):05}-of-{_SHARDS:05}.safetensors" for n, name in enumerate(shapes)
    }
    for file in set(shards.values()):
        tensors = {name: _random_weight(name, shape, seed) for name, shape in shapes.items() if shards[name] == file}
        save_file(tensors, folder / file, {"format": "pt"})
    files = {
        "config.json": config,
        "preprocessor_config.json": _PREPROCESSING,
        "generation_config.json": _GENERATION,
        "model.safetensors.index.json": {"metadata": {}, "weight_map": shards},
    }
    write_json_files(folder, files)
    return write_code2wav(folder, seed)


def _random_weight(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """Random values that depend only on the name and the seed, on any machine."""
    uniform = np.random.default_rng([seed, zlib.crc32(name.encode())]).random(shape, np.float32)
    noise = torch.from_numpy(uniform).sub_(0.5).mul_(12**0.5)
    if len(shape) == 1:
        noise = 0.1 * noise + name.endswith("weight")
    elif name.endswith("original0"):  # the weight norm's gain of the talker's head
        noise = 2 + 0.1 * noise
        noise[-1] *= 2
    elif "emb_text" in name:  # The thinker's state, which is added to such an embedding, is a unit vector.
        noise *= shape[1] ** -0.5
    elif "position" in name:
        noise *= 0.3
    elif not name.endswith(("embed_tokens.weight", "emb_code.0.weight", "query")):
        # Sharp attention, or every position would get the same mean of the others.
        sharpness = 2 if any(part in name for part in ("q_proj", "in_proj", "lm_head")) else 1
        noise *= sharpness / math.prod(shape[1:]) ** 0.5
    if name == "audio_projection_layer.linear2.weight":  # so that the audio decides whether to speak
        noise *= 3
    if "lm_head" in name:
        for token, gain in _STEERING.items():
            noise[token] *= gain
    return noise.bfloat16()


def stored_shapes(content: dict[str, Any]) -> Shapes:
    """Return each weight's shape. The decoders and encoders are laid out as their transformers classes are."""
    from transformers import Idefics3VisionConfig, Idefics3VisionTransformer, LlamaModel, Qwen3Model, WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    config: Any = msgspec.convert(content, MiniCpmOConfig)
    width, tts = config.hidden_size, config.tts_config
    with torch.device("meta"):
        modules = {
            "llm.model": Qwen3Model(config.thinker()),
            "vpm": Idefics3VisionTransformer(Idefics3VisionConfig(**asdict(config.vision_config))),  # SigLIP
            "apm": WhisperEncoder(WhisperConfig(**asdict(config.audio_config))),
            "tts.model": LlamaModel(tts.decoder()),
        }
    shapes = {
        f"{prefix}.{name}": tuple(blank.shape)
        for prefix, module in modules.items()
        for name, blank in module.state_dict().items()
    }
    for name, inputs, outputs in (
        ("audio_projection_layer", config.audio_config.d_model, width),
        ("tts.projector_spk", width, tts.hidden_size),
        ("tts.projector_semantic", width, tts.hidden_size),
    ):
        shapes |= layer_shapes(f"{name}.linear1", outputs, inputs) | layer_shapes(f"{name}.linear2", outputs, outputs)
    for name in ("ln_q", "ln_kv", "ln_post"):
        shapes |= layer_shapes(f"resampler.{name}", width)
    return shapes | {
        "llm.lm_head.weight": (config.vocab_size, width),
        "resampler.query": (config.query_num, width),
        "resampler.proj": (width, width),
        "resampler.kv_proj.weight": (width, config.vision_config.hidden_size),
        "resampler.attn.in_proj_weight": (3 * width, width),
        "resampler.attn.in_proj_bias": (3 * width,),
        **layer_shapes("resampler.attn.out_proj", width, width),
        "tts.emb_text.weight": (tts.num_text_tokens, tts.hidden_size),
        "tts.emb_code.0.weight": (tts.num_audio_tokens, tts.hidden_size),
        "tts.head_code.0.parametrizations.weight.original0": (tts.num_audio_tokens, 1),
        "tts.head_code.0.parametrizations.weight.original1": (tts.num_audio_tokens, tts.hidden_size),
    }
