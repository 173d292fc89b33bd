"""A tiny FLUX.1-dev, in diffusers' layout."""

from pathlib import Path
from typing import Any

from tokenizers import pre_tokenizers

from omnirt.testing.tiny.pipelines import T5, T5_ACTIVATION, Parts, t5_tokenizer, write_pipeline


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
