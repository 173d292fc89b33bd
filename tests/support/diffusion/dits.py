"""A tiny DiT of each class, and inputs for it whose lengths no number of ranks divides."""

from dataclasses import dataclass
from pathlib import Path

import torch

from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.common.diffusion.component import Component
from omnirt.models.common.diffusion.denoiser import Denoiser
from omnirt.models.common.diffusion.first_block_cache import FirstBlockCache
from omnirt.parallel.mesh import Mesh
from omnirt.pipelines.diffusion import DiffusionConfig, LoadContext
from omnirt.platforms.cpu.platform import CpuPlatform

_SHAPE = {"num_attention_heads": 4, "attention_head_dim": 8, "num_layers": 4}
_JOINT = _SHAPE | {"in_channels": 16, "joint_attention_dim": 24, "axes_dims_rope": [2, 2, 4]}
_H3 = {"hidden_size": 24, "num_refiner_layers": 1, "ffn_dim": 40, "in_channels": 4, "audio_in_channels": 8}
_H3 |= {"text_dim": 24, "freq_dim": 16, "time_embed_hidden_dim": 32, "time_embed_dim": 16, "rope_freq_dim": 1}
_WAN = {"in_channels": 4, "out_channels": 4, "text_dim": 24, "freq_dim": 16, "ffn_dim": 40, "rope_max_seq_len": 16}
_FLUX = {"num_layers": 2, "num_single_layers": 2, "pooled_projection_dim": 8}
DIT_CONFIGS = {
    "h3": ("MiniMaxH3Transformer3DModel", _SHAPE | _H3),
    "qwen": ("QwenImageTransformer2DModel", _JOINT | {"out_channels": 4}),
    "flux": ("FluxTransformer2DModel", _JOINT | _FLUX),
    "wan": ("WanTransformer3DModel", _SHAPE | _WAN),
}
WAN_PLAN = {f"blocks.*.*.to_{name}": "colwise" for name in "qkv"} | {"blocks.*.*.to_out.0": "rowwise"}
WAN_PLAN |= {f"blocks.*.*.norm_{name}": "across_heads" for name in "qk"}
WAN_PLAN |= {"blocks.*.ffn.net.0.proj": "colwise", "blocks.*.ffn.net.2": "rowwise"}
MODULATION = ["transformer_blocks.*.adaln_proj"]


@dataclass
class Dit:
    name: str
    folder: Path
    original: torch.nn.Module

    def component(self):
        return Component(Checkpoint(str(self.folder)), self.name, tp_plan=WAN_PLAN if self.name == "wan" else None)

    def denoiser(self, mesh=None, dtype=torch.float32, offload=False, platform=None, precomputed=()):
        context = LoadContext(platform or CpuPlatform(), dtype, DiffusionConfig(offload=offload), mesh or Mesh())
        return Denoiser(self.component(), context, precomputed)

    def inputs(self, time=0.5, text=5, batch=1, seed=0, dtype=torch.float32):
        generator = torch.Generator().manual_seed(seed)

        def randn(*shape):
            return torch.randn(shape, generator=generator).to(dtype)

        inputs = {"encoder_hidden_states": randn(batch, text, 24), "timestep": torch.full([batch], time)}
        inputs |= {"hidden_states": randn(batch, 15, 16), "return_dict": False}
        if self.name == "wan":
            return inputs | {"hidden_states": randn(batch, 4, 3, 6, 2)}
        if self.name == "qwen":
            return inputs | {"img_shapes": [[(1, 3, 5)]] * batch}
        if self.name == "flux":
            return inputs | {"pooled_projections": randn(batch, 8), "img_ids": randn(15, 3), "txt_ids": randn(text, 3)}
        positions, tags = torch.arange(text + 18), torch.tensor([1] * text + [2] * 3 + [0] * 15)
        inputs |= dict(
            zip(["text_indices", "audio_indices", "video_indices"], positions.split([text, 3, 15]), strict=True)
        )
        inputs |= {
            "audio_hidden_states": randn(batch, 3, 8),
            "position_ids": randn(len(positions), 3),
            "token_tags": tags,
        }
        return inputs | {"timestep": torch.tensor([time, time / 2]), "timestep_indices": tags // 2}


def twice_with_cache(dit, inputs, mesh):
    denoiser, cache = dit.denoiser(mesh, offload=True), FirstBlockCache(warmup_steps=1)
    for _ in range(2):
        with denoiser.step(cache):
            output = denoiser(**inputs)
    return output, cache.skips


def uploaded(inputs, platform):
    return {name: platform.upload(value) if torch.is_tensor(value) else value for name, value in inputs.items()}


def write_dit(name, folder):
    import diffusers

    kind, arguments = DIT_CONFIGS[name]
    generator, module = torch.Generator().manual_seed(0), getattr(diffusers, kind)(**arguments)
    for key, weight in module.requires_grad_(False).named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.copy_(noise / noise[0].numel() ** 0.5 if weight.ndim > 1 else 0.2 * noise + key.endswith("weight"))
    module.save_pretrained(folder / name)
    return Dit(name, folder, module.eval())


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
