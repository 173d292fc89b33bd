"""The sizes of the published Qwen-Image, Flux and Wan, as folders without weights or tokenizers."""

import json

from omnirt.models.diffusers_adapter.architectures import ARCHITECTURES

_T5 = {"d_model": 4096, "d_ff": 10240, "d_kv": 64, "num_heads": 64, "num_layers": 24, "tie_word_embeddings": False}
_T5 |= {"feed_forward_proj": "gated-gelu"}
_CLIP = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 12}
_QWEN = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
_QWEN |= {"num_attention_heads": 28, "num_key_value_heads": 4}
_QWEN |= {"rope_theta": 1e6, "rope_scaling": {"type": "default", "mrope_section": [16, 24, 24]}}
_FLUX_VAE = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "latent_channels": 16}
_FLUX_VAE |= {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
_FLUX_VAE |= {"sample_size": 1024, "use_quant_conv": False, "use_post_quant_conv": False}
_FLUX = {
    "text_encoder": {"model_type": "clip_text_model", **_CLIP},
    "text_encoder_2": {"model_type": "t5", "vocab_size": 32128, **_T5},
    "vae": _FLUX_VAE,
}
_WAN = {"text_encoder": {"model_type": "umt5", "vocab_size": 256384, **_T5}, "vae": {"z_dim": 16}, "transformer": {}}
_SMALL = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}
_5B = {"num_attention_heads": 24, "ffn_dim": 14336, "num_layers": 30, "in_channels": 48, "out_channels": 48}
_5B_VAE = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}
_5B_VAE |= {"in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
_5B_VAE |= {"latents_mean": [0.0] * 48, "latents_std": [1.0] * 48}

# The pipeline's class, the rest of model_index.json, and how each component differs from its class's defaults.
REAL = {
    "Qwen-Image": (
        "QwenImagePipeline",
        {},
        {"text_encoder": {"model_type": "qwen2_5_vl", **_QWEN}, "vae": {"z_dim": 16}, "transformer": {}},
    ),
    "FLUX.1-dev": ("FluxPipeline", {}, _FLUX | {"transformer": {"guidance_embeds": True}}),
    "FLUX.1-schnell": ("FluxPipeline", {}, _FLUX | {"transformer": {}}),
    "Wan2.1-T2V-1.3B": ("WanPipeline", {}, _WAN | {"transformer": _SMALL}),
    "Wan2.1-T2V-14B": ("WanPipeline", {}, _WAN),
    "Wan2.2-T2V-A14B": ("WanPipeline", {"boundary_ratio": 0.875}, _WAN | {"transformer_2": {}}),
    "Wan2.2-TI2V-5B": ("WanPipeline", {"expand_timesteps": True}, _WAN | {"transformer": _5B, "vae": _5B_VAE}),
}


def write_real(name, folder):
    pipeline, index, parts = REAL[name]
    arch = ARCHITECTURES[pipeline]
    index = {"_class_name": pipeline, "scheduler": ["diffusers", arch.schedulers[0]], **index}
    files = {"scheduler/scheduler_config.json": {}}
    encoders = {encoder.subfolder: encoder.class_name for encoder in arch.text_encoders}
    for part, config in parts.items():
        kind = encoders.get(part) or (arch.vae_class if part == "vae" else arch.dit_class)
        index[part] = ["transformers" if part in encoders else "diffusers", kind]
        files[f"{part}/config.json"] = config if part in encoders else {"_class_name": kind, **config}
    for path, content in (files | {"model_index.json": index}).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(json.dumps(content))
    return folder
