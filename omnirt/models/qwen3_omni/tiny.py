"""Writes a tiny random Qwen3-Omni. Special tokens, codes and speakers have the real ids; other tokens are syllables."""

import itertools
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from omnirt.models.common.tiny import CHATML_TEMPLATE, FIRST_ADDED_TOKEN, write_json_files, write_qwen_tokenizer

_TTS_EOS = 151673
_CODES, _CODEC_EOS = 2048, 2150
_SPECIAL = """endoftext im_start im_end object_ref_start object_ref_end box_start box_end quad_start quad_end
vision_start vision_end vision_pad image_pad video_pad"""
_MORE_SPECIAL = {151669: "<|audio_start|>", 151670: "<|audio_end|>", 151671: "<tts_pad>", 151675: "<|audio_pad|>"}
_PREPROCESSING = {
    "feature_extractor_type": "WhisperFeatureExtractor",
    "feature_size": 128,
    "image_processor_type": "Qwen2VLImageProcessor",
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "min_pixels": 3136,
    "max_pixels": 48 * 32 * 32,
    "patch_size": 16,
    "merge_size": 2,
    "temporal_patch_size": 2,
}
_MEDIA_CONFIG = {
    "audio_start_token_id": 151669,
    "audio_token_id": 151675,
    "vision_start_token_id": 151652,
    "image_token_id": 151655,
    "video_token_id": 151656,
    "position_id_per_seconds": 13,
}


def tiny_config() -> dict[str, Any]:
    """Return the tiny config. Its head_dim is 64, which every platform's attention kernel supports."""

    def decoder(width: int, layers: int, vocabulary: int, **rope: object) -> dict[str, Any]:
        sizes = {"hidden_size": width, "intermediate_size": 32, "num_hidden_layers": layers, "vocab_size": vocabulary}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "max_position_embeddings": 8192}
        return sizes | heads | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, **rope}}

    axes = {"mrope_section": [12, 10, 10], "interleaved": True}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True}
    audio = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}
    audio |= {"downsample_hidden_size": 8, "n_window": 50, "n_window_infer": 800, "output_dim": 32}
    vision: dict[str, Any] = {"hidden_size": 32, "depth": 3, "num_heads": 2, "intermediate_size": 32}
    vision |= {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16, "out_hidden_size": 32}
    codec = {"pad": 2148, "bos": 2149, "eos_token": 2150, "nothink": 2155, "think_bos": 2156, "think_eos": 2157}
    vocoder = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "decoder_dim": 32}
    return {
        "model_type": "qwen3_omni_moe",
        "architectures": ["Qwen3OmniMoeForConditionalGeneration"],
        "thinker_config": _MEDIA_CONFIG
        | {"text_config": decoder(32, 4, 152064, **axes) | experts, "audio_config": audio, "vision_config": vision},
        "talker_config": _MEDIA_CONFIG
        | {f"codec_{name}_id": code for name, code in codec.items()}
        | {
            "text_config": decoder(24, 2, 3072, **axes) | experts | {"shared_expert_intermediate_size": 32},
            "code_predictor_config": decoder(24, 1, 2048) | {"num_code_groups": 16},
            "num_code_groups": 16,
            "accept_hidden_layer": 3,
            "thinker_hidden_size": 32,
            "spatial_merge_size": 2,
            "speaker_id": {"chelsie": 2301, "ethan": 2302, "aiden": 2303},
        },
        "code2wav_config": vocoder | {"num_attention_heads": 2, "num_key_value_heads": 2},
    }


def write_qwen3_omni(folder: Path, seed: int = 0) -> Path:
    """Write a checkpoint. transformers' own initialization leaves some weights zero and the audio silent."""
    config = tiny_config()
    write_config_files(folder, config)
    generator = torch.Generator().manual_seed(seed)
    tensors = {name: random_weight(name, shape, generator) for name, shape in stored_shapes(config).items()}
    for name, tensor in tensors.items():
        if name.startswith("talker.model.") and name.endswith(("q_norm.weight", "o_proj.weight")):
            tensor *= 2  # Lets a single prompt position, such as the speaker's, change the codes.
    _make_talker_stop(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _make_talker_stop(tensors: dict[str, Tensor]) -> None:
    """Make the talker stop where its text ends, which a random one never would.

    Channel 0 of the residual stream selects the codec EOS, and only the TTS EOS token writes to that channel.
    """
    for name, tensor in tensors.items():
        if name.startswith("talker.") and "codec_embedding" in name:
            tensor[:, 0] = 0
        elif name.startswith("talker.") and name.split(".")[-2] in ("o_proj", "down_proj", "linear_fc2"):
            tensor[0] = 0
    end, projection = tensors["thinker.model.embed_tokens.weight"][_TTS_EOS], "talker.text_projection.linear_fc"
    tensors[f"{projection}1.weight"][0], tensors[f"{projection}1.bias"][0] = end / end.norm(), -20
    tensors[f"{projection}2.weight"][0, 0] = 20
    end *= 40 / end.norm()
    tensors["talker.codec_head.weight"][_CODEC_EOS] = 0
    tensors["talker.codec_head.weight"][_CODEC_EOS, 0] = 10


def write_config_files(folder: Path, config: dict[str, Any]) -> None:
    """Write everything but the weights."""
    special = {FIRST_ADDED_TOKEN + n: f"<|{name}|>" for n, name in enumerate(_SPECIAL.split())} | _MORE_SPECIAL
    write_qwen_tokenizer(folder, special, max(special) + 1, {"tokenizer_class": "Qwen2Tokenizer"})
    files = {
        "config.json": config,
        "preprocessor_config.json": _PREPROCESSING,
        "chat_template.json": {"chat_template": CHATML_TEMPLATE},
    }
    write_json_files(folder, files)


def stored_shapes(config: dict[str, Any]) -> dict[str, torch.Size]:
    """Return each weight's shape by its name on disk, where every expert has matrices of its own."""
    from transformers import Qwen3OmniMoeConfig, Qwen3OmniMoeForConditionalGeneration

    with torch.device("meta"):
        model = Qwen3OmniMoeForConditionalGeneration(Qwen3OmniMoeConfig(**json.loads(json.dumps(config))))
    shapes = {}
    for name, tensor in model.state_dict().items():
        for nested, stored in (("model.audio_tower", "audio_tower"), ("model.visual", "visual")):
            name = name.replace(f"thinker.{nested}.", f"thinker.{stored}.")
        name = name.replace("thinker.model.language_model.", "thinker.model.")
        experts, _, matrices = name.rpartition(".experts.")
        if not experts:
            shapes[name] = tensor.shape
            continue
        names = matrices.removesuffix("_proj").split("_")
        for (index, one), matrix in itertools.product(enumerate(tensor), names):
            shapes[f"{experts}.experts.{index}.{matrix}_proj.weight"] = one.chunk(len(names))[0].shape
    return shapes


def random_weight(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    noise = torch.randn(shape, generator=generator, device=generator.device)
    if len(shape) == 1:
        return 0.1 * noise + (0.5 if name.endswith(("gamma", "scale")) else 1 if name.endswith("weight") else 0)
    if "embed" in name and "patch" not in name:
        if "codec_embedding" in name:
            noise[:_CODES] /= 4  # A frame's 16 together must not drown the context.
        return noise
    return noise.mul_((0.8 if name.startswith("code2wav") else 1) / noise[0].numel() ** 0.5)
