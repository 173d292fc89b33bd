"""A tiny Qwen-Image, in diffusers' layout."""

from pathlib import Path
from typing import Any

from tokenizers import pre_tokenizers

from omnirt.testing.tiny.pipelines import LATENTS, Parts, write_pipeline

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
