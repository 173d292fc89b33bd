"""MiniMax-H3 at its real size, without weights."""

import json
from functools import cache

import torch

from omnirt.models.common.diffusion.tiny import build_component
from omnirt.models.minimax_h3.tiny import CLASSES, write_metadata
from tests.support.sparse_checkpoints import write_sparse_safetensors

# Qwen3-VL-32B. The defaults of diffusers' classes are the other components' real shapes.
TEXT_ENCODER = {
    "text_config": {
        "vocab_size": 151936,
        "hidden_size": 5120,
        "intermediate_size": 25600,
        "num_hidden_layers": 64,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]},
    },
    "vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 5120},
}
AUDIO_VAE = {"latents_mean": [0.0] * 32, "latents_std": [1.0] * 32}
CONFIGS = {"transformer": {}, "transformer_ref": {}, "vae": {}, "audio_vae": AUDIO_VAE, "text_encoder": TEXT_ENCODER}


def build(name, config):
    return build_component(".".join(CLASSES[name]), config)


@cache
def meta_module(name):
    if name == "transformer_ref":
        return meta_module("transformer")
    with torch.device("meta"):
        return build(name, CONFIGS[name])


def write_real_h3(folder):
    """Write only the configs, which are all that a memory plan reads."""
    for name in CONFIGS:
        module = meta_module(name)
        if name == "text_encoder":
            config = module.config.to_dict() | {"architectures": [type(module).__name__]}
        else:
            config = json.loads(module.to_json_string())
        (folder / name).mkdir(parents=True)
        (folder / name / "config.json").write_text(json.dumps(config))
    write_metadata(folder, {}, image_pixels=(2**16, 2**24), video_pixels=(2**12, 3 * 2**23))
    return folder


def shapes(name):
    return {key: list(weight.shape) for key, weight in meta_module(name).state_dict().items()}


def write_hollow_weights(folder):
    """Write sparse weights in many shards, since one file of 66 GB could not be mapped."""
    for name in CONFIGS:
        stem, own = "model" if name == "text_encoder" else "diffusion_pytorch_model", shapes(name)
        files = {key: f"{stem}-{index // 40}.safetensors" for index, key in enumerate(own)}
        for file in set(files.values()):
            write_sparse_safetensors(folder / name / file, {key: own[key] for key in own if files[key] == file})
        (folder / name / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder
