"""Tiny random Qwen-Image, Flux and Wan checkpoints in diffusers' layout, with single-character tokenizers."""

import json
import math
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from tokenizers import pre_tokenizers
from torch import Tensor

from omnirt.models.common.diffusion.tiny import ComponentConfigs, make_qwen_tokenizer, write_components

_CAUSAL_VAE: dict[str, Any] = {"base_dim": 4, "num_res_blocks": 1, "z_dim": 4}
_CAUSAL_VAE |= {"latents_mean": [-0.25, 0.0, 0.125, 0.25], "latents_std": [0.75, 1.0, 1.25, 1.5]}
_T5: dict[str, Any] = {"vocab_size": 104, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
_T5 |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}


def write_flux(folder: Path, seed: int = 0, schnell: bool = False) -> Path:
    from transformers import CLIPTokenizer

    dit: dict[str, Any] = {"num_layers": 1, "num_single_layers": 2, "num_attention_heads": 4, "attention_head_dim": 8}
    dit |= {"in_channels": 16, "joint_attention_dim": 32, "pooled_projection_dim": 16, "axes_dims_rope": [2, 2, 4]}
    vae: dict[str, Any] = {"block_out_channels": [4] * 4, "norm_num_groups": 2, "latent_channels": 4}
    vae |= {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae |= {"sample_size": 256, "scaling_factor": 0.3611, "shift_factor": 0.1159}
    vae |= {"use_quant_conv": False, "use_post_quant_conv": False}
    clip = {"vocab_size": 514, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    clip |= {"num_attention_heads": 2, "bos_token_id": 512, "eos_token_id": 513, "pad_token_id": 513}
    scheduler = {} if schnell else {"shift": 3.0, "use_dynamic_shifting": True}
    configs: ComponentConfigs = {
        "scheduler": ("diffusers.FlowMatchEulerDiscreteScheduler", scheduler),
        "text_encoder": ("transformers.CLIPTextModel", clip),
        "text_encoder_2": ("transformers.T5EncoderModel", _T5),
        "transformer": ("diffusers.FluxTransformer2DModel", dit | {"guidance_embeds": not schnell}),
        "vae": ("diffusers.AutoencoderKL", vae),
    }
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)
    index = {"_class_name": "FluxPipeline", "_usual": {"width": 64, "height": 64}}
    return _write_pipeline(folder, seed, index, configs, {"tokenizer": tokenizer, "tokenizer_2": _make_t5_tokenizer()})


def write_wan(folder: Path, seed: int = 0, variant: Literal["2.1", "2.2-a14b", "2.2-5b"] = "2.1") -> Path:
    dit = {"num_layers": 3, "num_attention_heads": 4, "attention_head_dim": 8, "ffn_dim": 64}
    dit |= {"in_channels": 4, "out_channels": 4, "text_dim": 32, "freq_dim": 16}
    vae = dict(_CAUSAL_VAE)
    scheduler = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
    configs: ComponentConfigs = {
        "scheduler": ("diffusers.UniPCMultistepScheduler", scheduler),
        "text_encoder": ("transformers.UMT5EncoderModel", _T5),
        "transformer": ("diffusers.WanTransformer3DModel", dit),
        "vae": ("diffusers.AutoencoderKLWan", vae),
    }
    index: dict[str, Any] = {"_class_name": "WanPipeline", "_usual": {"width": 96, "height": 64, "frames": 9}}
    if variant == "2.2-a14b":
        configs["transformer_2"] = configs["transformer"]
        index |= {"boundary_ratio": 0.875}
    elif variant == "2.2-5b":
        vae |= {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
        index |= {"boundary_ratio": None, "expand_timesteps": True, "transformer_2": [None, None]}
    return _write_pipeline(folder, seed, index, configs, {"tokenizer": _make_t5_tokenizer()})


def write_qwen_image(folder: Path, seed: int = 0) -> Path:
    dit: dict[str, Any] = {"num_layers": 3, "num_attention_heads": 4, "attention_head_dim": 8}
    dit |= {"in_channels": 16, "out_channels": 4, "joint_attention_dim": 32, "axes_dims_rope": [2, 2, 4]}
    text: dict[str, Any] = {"vocab_size": 264, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 256, "eos_token_id": 258}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 1, 1]}}
    vision: dict[str, Any] = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "fullatt_block_indexes": [0]}
    encoder = {"text_config": text, "vision_config": vision}
    scheduler = {"use_dynamic_shifting": True, "max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02}
    configs: ComponentConfigs = {
        "scheduler": ("diffusers.FlowMatchEulerDiscreteScheduler", scheduler),
        "text_encoder": ("transformers.Qwen2_5_VLForConditionalGeneration", encoder),
        "transformer": ("diffusers.QwenImageTransformer2DModel", dit),
        "vae": ("diffusers.AutoencoderKLQwenImage", _CAUSAL_VAE),
    }
    tokenizer = make_qwen_tokenizer(["<|im_start|>", "<|im_end|>"])
    index = {"_class_name": "QwenImagePipeline", "_usual": {"width": 64, "height": 64}}
    return _write_pipeline(folder, seed, index, configs, {"tokenizer": tokenizer})


def _write_pipeline(
    folder: Path, seed: int, index: Mapping[str, Any], configs: ComponentConfigs, tokenizers: Mapping[str, Any]
) -> Path:
    """`index` is model_index.json without the entries for the components and tokenizers."""
    write_components(folder, configs, seed, _init_weight)
    entries = {name: class_path.split(".") for name, (class_path, _) in configs.items()}
    for name, tokenizer in tokenizers.items():
        tokenizer.save_pretrained(folder / name)
        entries[name] = ["transformers", type(tokenizer).__name__]
    (folder / "model_index.json").write_text(json.dumps({**index, **entries}, indent=2))
    return folder


def _init_weight(name: str, noise: Tensor) -> Tensor:
    """Scale weights so that the prompt affects the image, rounding errors stay small, and few pixels clip."""
    if noise.ndim == 1 or name.endswith("gamma"):
        return 0.1 * noise + (0 if name.endswith("bias") else 1)
    if name.endswith(("shared.weight", "embed_tokens.weight", "token_embedding.weight")):
        return noise
    gain = 0.3 if name.endswith(("SelfAttention.q.weight", "proj_out.weight")) else 0.7
    return noise * gain / math.sqrt(noise[0].numel())


def _make_t5_tokenizer() -> Any:
    from transformers import T5Tokenizer

    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.digits, *string.punctuation]
    return T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0, model_max_length=512)
