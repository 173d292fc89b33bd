"""What the tiny Qwen-Image, Flux and Wan share: diffusers' layout, and tokenizers of single characters."""

import json
import math
import string
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import torch
from tokenizers import pre_tokenizers
from torch import Tensor

from omnirt.errors import ConfigError

Parts = dict[str, tuple[str, dict[str, Any]]]  # by subfolder: "library.Class", and its arguments

LATENTS = {"z_dim": 4, "latents_mean": [-0.25, 0.0, 0.125, 0.25], "latents_std": [0.75, 1.0, 1.25, 1.5]}
T5 = {"vocab_size": 104, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
T5_ACTIVATION = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}


def write_pipeline(
    folder: Path, seed: int, index: Mapping[str, Any], parts: Parts, tokenizers: Mapping[str, Any]
) -> Path:
    """`index` is model_index.json without the parts."""
    try:
        import_module("diffusers")
    except ImportError as error:
        raise ConfigError("this family needs diffusers: pip install '.[diffusion]' in a clone") from error
    generator = torch.Generator().manual_seed(seed)
    for name, (kind, arguments) in parts.items():
        with torch.random.fork_rng([]), torch.no_grad():
            part = build(kind, arguments)
            for key, parameter in part.named_parameters() if isinstance(part, torch.nn.Module) else ():
                parameter.copy_(_drawn(key, parameter.shape, generator))
        part.save_pretrained(folder / name)
    for name, tokenizer in tokenizers.items():
        tokenizer.save_pretrained(folder / name)
    listed = {name: kind.split(".") for name, (kind, _) in parts.items()}
    listed |= {name: ["transformers", type(tokenizer).__name__] for name, tokenizer in tokenizers.items()}
    (folder / "model_index.json").write_text(json.dumps({**index, **listed}, indent=2))
    return folder


def build(kind: str, arguments: dict[str, Any]) -> Any:
    library, name = kind.split(".")
    made = getattr(import_module(library), name)
    arguments = json.loads(json.dumps(arguments))  # transformers changes what it is given.
    return made(made.config_class(**arguments)) if library == "transformers" else made(**arguments)


def _drawn(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Such that the prompt shows in the result, rounding is not magnified, and few pixels are out of range."""
    noise = torch.randn(shape, generator=generator)
    if len(shape) == 1 or name.endswith("gamma"):
        return 0.1 * noise + (0 if name.endswith("bias") else 1)
    if name.endswith(("shared.weight", "embed_tokens.weight", "token_embedding.weight")):
        return noise
    gain = 0.3 if name.endswith(("SelfAttention.q.weight", "proj_out.weight")) else 0.7
    return noise * gain / math.sqrt(noise[0].numel())


def t5_tokenizer() -> Any:
    from transformers import T5Tokenizer

    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.digits, *string.punctuation]
    return T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0, model_max_length=512)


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
    schedule = {} if schnell else {"shift": 3.0, "use_dynamic_shifting": True}
    parts: Parts = {
        "scheduler": ("diffusers.FlowMatchEulerDiscreteScheduler", schedule),
        "text_encoder": ("transformers.CLIPTextModel", clip),
        "text_encoder_2": ("transformers.T5EncoderModel", T5 | T5_ACTIVATION),
        "transformer": ("diffusers.FluxTransformer2DModel", dit | {"guidance_embeds": not schnell}),
        "vae": ("diffusers.AutoencoderKL", vae),
    }
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)
    index = {"_class_name": "FluxPipeline", "_usual": {"width": 64, "height": 64}}
    return write_pipeline(folder, seed, index, parts, {"tokenizer": tokenizer, "tokenizer_2": t5_tokenizer()})


def write_wan(folder: Path, seed: int = 0, variant: Literal["2.1", "2.2-a14b", "2.2-5b"] = "2.1") -> Path:
    dit = {"num_layers": 3, "num_attention_heads": 4, "attention_head_dim": 8, "ffn_dim": 64}
    dit |= {"in_channels": 4, "out_channels": 4, "text_dim": 32, "freq_dim": 16}
    vae: dict[str, Any] = {"base_dim": 4, "num_res_blocks": 1} | LATENTS
    schedule = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
    parts: Parts = {
        "scheduler": ("diffusers.UniPCMultistepScheduler", schedule),
        "text_encoder": ("transformers.UMT5EncoderModel", T5 | T5_ACTIVATION),
        "transformer": ("diffusers.WanTransformer3DModel", dit),
        "vae": ("diffusers.AutoencoderKLWan", vae),
    }
    index: dict[str, Any] = {"_class_name": "WanPipeline", "_usual": {"width": 96, "height": 64, "frames": 9}}
    if variant == "2.2-a14b":
        parts["transformer_2"] = parts["transformer"]
        index |= {"boundary_ratio": 0.875}
    elif variant == "2.2-5b":
        vae |= {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
        index |= {"boundary_ratio": None, "expand_timesteps": True, "transformer_2": [None, None]}
    return write_pipeline(folder, seed, index, parts, {"tokenizer": t5_tokenizer()})


_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def write_qwen_image(folder: Path, seed: int = 0) -> Path:
    from transformers import Qwen2Tokenizer

    dit: dict[str, Any] = {"num_layers": 3, "num_attention_heads": 4, "attention_head_dim": 8}
    dit |= {"in_channels": 16, "out_channels": 4, "joint_attention_dim": 32, "axes_dims_rope": [2, 2, 4]}
    text: dict[str, Any] = {"vocab_size": 264, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 256, "eos_token_id": 258}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 1, 1]}}
    vision: dict[str, Any] = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "fullatt_block_indexes": [0]}
    encoder = {"text_config": text, "vision_config": vision}
    schedule = {"use_dynamic_shifting": True, "max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02}
    parts: Parts = {
        "scheduler": ("diffusers.FlowMatchEulerDiscreteScheduler", schedule),
        "text_encoder": ("transformers.Qwen2_5_VLForConditionalGeneration", encoder),
        "transformer": ("diffusers.QwenImageTransformer2DModel", dit),
        "vae": ("diffusers.AutoencoderKLQwenImage", {"base_dim": 4, "num_res_blocks": 1} | LATENTS),
    }
    vocabulary = {piece: index for index, piece in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), *_SPECIAL])}
    tokenizer = Qwen2Tokenizer(vocab=vocabulary, merges=[], additional_special_tokens=_SPECIAL[1:])
    index = {"_class_name": "QwenImagePipeline", "_usual": {"width": 64, "height": 64}}
    return write_pipeline(folder, seed, index, parts, {"tokenizer": tokenizer})
