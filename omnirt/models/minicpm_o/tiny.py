"""A tiny MiniCPM-o 4.5. Its special tokens and codes have the real ids; its other tokens are short syllables."""

import json
import math
import zlib
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from omnirt.models.common.token2wav.weights import Shapes, layer_shapes
from omnirt.models.minicpm_o.code2wav.tiny import write_code2wav
from omnirt.models.minicpm_o.config import MODEL_TYPE, VERSION, DecoderConfig, MiniCpmOConfig, Token
from omnirt.models.qwen3_omni.tiny import write_vocabulary

_SHARDS = 4
_SPECIAL = {
    Token.END_OF_TEXT: "<|endoftext|> <|im_start|> <|im_end|>",
    Token.IMAGE: "<image> </image>",
    Token.SLICE: "<slice> </slice> <image_id> </image_id> <unit> </unit>",
    Token.AUDIO_START: "<|audio_start|> <|audio|> <|audio_end|> <|spk_bos|> <|spk|> <|spk_eos|>",
    Token.TTS_BOS: "<|tts_bos|> <|tts_eos|> <|listen|> <|speak|> <|interrupt|>",
    Token.TURN_EOS: "<|turn_eos|> <|chunk_eos|> <|chunk_bos|> <|chunk_tts_bos|> <|chunk_tts_eos|> <|tts_pad|>",
}
_TAGS = {151657: "<tool_call>", 151658: "</tool_call>", Token.THINK: "<think>", Token.END_THINK: "</think>"}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    "{% if use_tts_template %}<|tts_bos|>{% endif %}{% endif %}"
)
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


def write_minicpm_o(folder: Path, seed: int = 0, config: dict[str, Any] | None = None) -> Path:
    config = config or tiny_config()
    _write_configs(folder, config)
    shapes = stored_shapes(config)
    files = {
        name: f"model-{1 + n * _SHARDS // len(shapes):05}-of-{_SHARDS:05}.safetensors" for n, name in enumerate(shapes)
    }
    for file in set(files.values()):
        tensors = {name: _random_weight(name, shape, seed) for name, shape in shapes.items() if files[name] == file}
        save_file(tensors, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    write_code2wav(folder, seed)
    return folder


def _write_configs(folder: Path, config: dict[str, Any]) -> None:
    """Write the configs and the tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    named = {first + n: text for first, texts in _SPECIAL.items() for n, text in enumerate(texts.split())} | _TAGS
    added = {at: named.get(at, f"<|unused_{at}|>") for at in range(Token.END_OF_TEXT, config["vocab_size"])}
    added[Token.PLACEHOLDER] = "<unk>"
    write_vocabulary(folder, {Token.PLACEHOLDER: "<unk>"})
    files = {
        "config.json": config,
        "preprocessor_config.json": _PREPROCESSING,
        "generation_config.json": _GENERATION,
        "tokenizer_config.json": {
            "tokenizer_class": "MiniCPMOTokenizerFast",
            "auto_map": {"AutoTokenizer": ["tokenization_minicpmo_fast.MiniCPMOTokenizerFast", None]},
            "bos_token": "<|im_start|>",
            "eos_token": "<|im_end|>",
            "unk_token": "<unk>",
            "chat_template": _TEMPLATE,
            "bad_token_ids": list(range(7, Token.END_OF_TEXT, 22)),
            "added_tokens_decoder": {at: {"content": text, "special": at not in _TAGS} for at, text in added.items()},
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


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
    config = msgspec.convert(content, MiniCpmOConfig)
    width, tts = config.hidden_size, config.tts_config
    shapes = _decoder_shapes("llm.model.", config, config.head_dim, config.vocab_size)
    for layer in range(config.num_hidden_layers):
        shapes |= {f"llm.model.layers.{layer}.self_attn.{name}_norm.weight": (config.head_dim,) for name in "qk"}
    shapes["llm.lm_head.weight"] = config.vocab_size, width
    shapes |= _vision_shapes(config) | _audio_shapes(config)
    shapes |= _decoder_shapes("tts.model.", tts, tts.hidden_size // tts.num_attention_heads, 32000)
    shapes |= _projector_shapes("tts.projector_spk", width, tts.hidden_size)
    shapes |= _projector_shapes("tts.projector_semantic", width, tts.hidden_size)
    return shapes | {
        "tts.emb_text.weight": (tts.num_text_tokens, tts.hidden_size),
        "tts.emb_code.0.weight": (tts.num_audio_tokens, tts.hidden_size),
        "tts.head_code.0.parametrizations.weight.original0": (tts.num_audio_tokens, 1),
        "tts.head_code.0.parametrizations.weight.original1": (tts.num_audio_tokens, tts.hidden_size),
    }


def _decoder_shapes(prefix: str, config: DecoderConfig, head_dim: int, vocabulary: int) -> Shapes:
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
    attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
    layer: Shapes = {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes = {f"layers.{n}.{name}": shape for n in range(config.num_hidden_layers) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (vocabulary, width), "norm": (width,)}
    return {f"{prefix}{name}.weight": shape for name, shape in shapes.items()}


def _vision_shapes(config: MiniCpmOConfig) -> Shapes:
    vision, out = config.vision_config, config.hidden_size
    width, patch = vision.hidden_size, vision.patch_size
    shapes = layer_shapes("vpm.embeddings.patch_embedding", width, 3, patch, patch) | layer_shapes(
        "vpm.post_layernorm", width
    )
    shapes["vpm.embeddings.position_embedding.weight"] = (vision.image_size // patch) ** 2, width
    for n in range(vision.num_hidden_layers):
        layer = f"vpm.encoder.layers.{n}."
        shapes |= _encoder_layer_shapes(layer, "mlp.", ("layer_norm1", "layer_norm2"), width, vision.intermediate_size)
    for name in ("ln_q", "ln_kv", "ln_post"):
        shapes |= layer_shapes(f"resampler.{name}", out)
    resampler = {"query": (config.query_num, out), "proj": (out, out), "kv_proj.weight": (out, width)}
    attention = {"attn.in_proj_weight": (3 * out, out), "attn.in_proj_bias": (3 * out,)}
    shapes |= {f"resampler.{name}": shape for name, shape in (resampler | attention).items()}
    return shapes | layer_shapes("resampler.attn.out_proj", out, out)


def _audio_shapes(config: MiniCpmOConfig) -> Shapes:
    audio, width = config.audio_config, config.audio_config.d_model
    shapes = layer_shapes("apm.conv1", width, audio.num_mel_bins, 3) | layer_shapes("apm.conv2", width, width, 3)
    shapes["apm.embed_positions.weight"] = audio.max_source_positions, width
    for n in range(audio.encoder_layers):
        norms = "self_attn_layer_norm", "final_layer_norm"
        shapes |= _encoder_layer_shapes(f"apm.layers.{n}.", "", norms, width, audio.encoder_ffn_dim)
        del shapes[f"apm.layers.{n}.self_attn.k_proj.bias"]
    return (
        shapes
        | layer_shapes("apm.layer_norm", width)
        | _projector_shapes("audio_projection_layer", width, config.hidden_size)
    )


def _encoder_layer_shapes(prefix: str, mlp: str, norms: tuple[str, str], width: int, inner: int) -> Shapes:
    shapes = layer_shapes(f"{prefix}{mlp}fc1", inner, width) | layer_shapes(f"{prefix}{mlp}fc2", width, inner)
    for name in ("q", "k", "v", "out"):
        shapes |= layer_shapes(f"{prefix}self_attn.{name}_proj", width, width)
    return shapes | layer_shapes(prefix + norms[0], width) | layer_shapes(prefix + norms[1], width)


def _projector_shapes(name: str, width: int, out: int) -> Shapes:
    return layer_shapes(f"{name}.linear1", out, width) | layer_shapes(f"{name}.linear2", out, out)
