"""A tiny Wan, in diffusers' layout."""

from pathlib import Path
from typing import Any, Literal

from omnirt.testing.tiny.pipelines import LATENTS, T5, T5_ACTIVATION, Parts, t5_tokenizer, write_pipeline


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
