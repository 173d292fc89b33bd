"""A tiny random MiniMax-H3 in diffusers' layout. Its tokens are single bytes, and its head counts divide by 8."""

from pathlib import Path
from typing import Any

from torch import Tensor

from omnirt.models.common.diffusion.tiny import make_qwen_tokenizer, write_components
from omnirt.models.common.tiny import write_json_files

_SPECIAL_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
CLASSES = {
    "text_encoder": ("transformers", "Qwen3VLForConditionalGeneration"),
    "tokenizer": ("transformers", "Qwen2TokenizerFast"),
    "processor": ("transformers", "Qwen3VLProcessor"),
    "vae": ("diffusers", "AutoencoderKLMiniMaxH3"),
    "audio_vae": ("diffusers", "AutoencoderKLMiniMaxH3Audio"),
    "transformer": ("diffusers", "MiniMaxH3Transformer3DModel"),
    "transformer_ref": ("diffusers", "MiniMaxH3Transformer3DModel"),
    "scheduler": ("diffusers", "MiniMaxH3Scheduler"),
    "audio_scheduler": ("diffusers", "MiniMaxH3Scheduler"),
}
# At 16:9 that is 160x96. The VAE's tiles are 256 pixels a side, so a video of 288x96 to 384x96 has two.
_CANVAS = {"canvas_short_edge": 96, "canvas_max_pixels": 96 * 384, "reference_image_short_edge": 64}


def tiny_configs() -> dict[str, dict[str, Any]]:
    """Return the constructor arguments of each component that has weights."""
    dit: dict[str, Any] = {"num_attention_heads": 8, "attention_head_dim": 16, "hidden_size": 32, "ffn_dim": 64}
    dit |= {"num_layers": 3, "num_refiner_layers": 1, "in_channels": 4, "audio_in_channels": 8, "text_dim": 32}
    dit |= {"freq_dim": 16, "time_embed_hidden_dim": 32, "time_embed_dim": 16, "rope_freq_dim": 2}
    vae: dict[str, Any] = {"block_out_channels": [4] * 4, "layers_per_block": 1, "norm_num_groups": 2}
    vae |= {"spatial_downsample_factors": [2] * 4, "temporal_downsample_factors": [1, 2, 2, 1]}
    vae |= {"decoder_num_layers": 1, "decoder_num_attention_heads": 2, "decoder_attention_head_dim": 8}
    vae |= {"decoder_num_register_tokens": 2, "decoder_ffn_mult": 2}
    audio: dict[str, Any] = {"encoder_dim": 2, "latent_dim": 32, "num_attention_heads": 2, "decoder_dim": 16}
    audio |= {"decoder_rates": [10, 10, 8], "decoder_kernel_sizes": [20, 20, 16]}
    audio |= {"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1]]}
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text: dict[str, Any] = {"vocab_size": 264, "hidden_size": 32, "intermediate_size": 32, "rope_parameters": rope}
    text |= {"num_hidden_layers": 51, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 8}
    vision: dict[str, Any] = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    token_ids = {f"{name}_token_id": 257 + n for n, name in enumerate(("vision_start", "vision_end", "image", "video"))}
    return {
        "transformer": dit,
        "transformer_ref": dict(dit),
        "vae": vae | _latents(4),
        "audio_vae": audio | _latents(8),
        "text_encoder": {"text_config": text, "vision_config": vision, **token_ids},
    }


def _latents(channels: int) -> dict[str, Any]:
    mean, std = [(n - 2) / 8 for n in range(channels)], [(n + 6) / 8 for n in range(channels)]
    return {"latent_channels": channels, "latents_mean": mean, "latents_std": std}


def write_minimax_h3(folder: Path, seed: int = 0, configs: dict[str, dict[str, Any]] | None = None) -> Path:
    components = {name: (".".join(CLASSES[name]), config) for name, config in (configs or tiny_configs()).items()}
    write_components(folder, components, seed, _init_weight)
    write_metadata(folder, _CANVAS, image_pixels=(32 * 32, 128 * 128), video_pixels=(32 * 32, 16 * 32 * 64))
    return folder


def _init_weight(name: str, noise: Tensor) -> Tensor:
    """With the libraries' own initialisation, the VAE's layers would be no-ops and the prompt would barely matter."""
    if name.endswith("weight_g"):
        return 0.05 * noise + (1.5 if ".ups." in name else 0.6)
    if name.endswith(("scale1", "scale2")):
        return 0.05 * noise + 0.5
    if noise.ndim == 1 or name.endswith("alpha"):
        return 0.1 * noise + (1 if name.endswith(("weight", "alpha")) else 0)
    if name.endswith(("embed_tokens.weight", "pos_embed.weight")):
        return noise
    # Fifty layers at full gain would drown out the prompt and magnify rounding errors.
    gain = 0.2 if name.endswith(("o_proj.weight", "down_proj.weight")) else 0.5 if "adaln" in name else 1
    return noise.mul_(gain).div_(noise[0].numel() ** 0.5)


def write_metadata(
    folder: Path, canvas: dict[str, int], image_pixels: tuple[int, int], video_pixels: tuple[int, int]
) -> None:
    """Write everything except the components that have weights."""
    tokenizer = make_qwen_tokenizer(_SPECIAL_TOKENS)
    for name in ("tokenizer", "processor"):
        tokenizer.save_pretrained(folder / name)

    def preprocessing(min_pixels: int, max_pixels: int) -> dict[str, Any]:
        patches = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2, "processor_class": "Qwen3VLProcessor"}
        size = {"shortest_edge": min_pixels, "longest_edge": max_pixels}
        return patches | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": size}

    index = {"_class_name": "MiniMaxH3ModularPipeline", "_blocks_class_name": "MiniMaxH3Blocks", **canvas} | {
        name: [*hint, {"type_hint": hint, "pretrained_model_name_or_path": str(folder), "subfolder": name}]
        for name, hint in CLASSES.items()
    }
    files = {
        "modular_model_index.json": index,
        "scheduler/scheduler_config.json": {"_class_name": "MiniMaxH3Scheduler", "shift": 12.0},
        "audio_scheduler/scheduler_config.json": {"_class_name": "MiniMaxH3Scheduler", "shift": 3.0},
        "processor/preprocessor_config.json": preprocessing(*image_pixels)
        | {"image_processor_type": "Qwen2VLImageProcessor"},
        "processor/video_preprocessor_config.json": preprocessing(*video_pixels)
        | {"video_processor_type": "Qwen3VLVideoProcessor"},
    }
    write_json_files(folder, files)
