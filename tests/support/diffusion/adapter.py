"""Runs the adapter's pipeline, and diffusers' classic pipelines as its reference."""

import asyncio
import shutil
from dataclasses import dataclass
from functools import cache
from unittest.mock import patch

import torch
import torch.nn.functional as F

from omnirt.config.schema import Limits
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.diffusers_adapter.request import AdapterInputs
from omnirt.models.diffusers_adapter.spec import AdapterSpec
from omnirt.models.diffusers_adapter.tiny import write_flux, write_qwen_image, write_wan
from omnirt.parallel.mesh import Mesh
from omnirt.pipelines.diffusion import DiffusionConfig, LoadContext
from omnirt.platforms.cpu.platform import CpuPlatform
from omnirt.protocol.diffusion import DiffusionParams
from omnirt.protocol.outputs import Frames
from omnirt.protocol.payload import from_payload

SEED = 7
MODELS = ("qwen-image", "flux", "wan")
_WRITERS = {
    "qwen-image": write_qwen_image,
    "flux": write_flux,
    "schnell": lambda folder: write_flux(folder, schnell=True),
    "wan": write_wan,
    "wan-a14b": lambda folder: write_wan(folder, variant="2.2-a14b"),
    "wan-5b": lambda folder: write_wan(folder, variant="2.2-5b"),
}


def checkpoint_factory(tmp_path_factory):
    return cache(lambda name: _WRITERS[name](tmp_path_factory.mktemp(name)))


def make_params(name, guided=False, **changes):
    """Return arguments for both `DiffusionParams` and diffusers: 15 tokens a latent frame, and 3 latent frames."""
    scale = 2 if name == "wan-5b" else 1
    params = {"prompt": "A red fox", "width": 80 * scale, "height": 48 * scale, "num_inference_steps": 3}
    if name.startswith("wan"):
        params |= {"num_frames": 9, "guidance_scale": 3.0 if guided else 1.0}
    elif guided:
        params |= {"true_cfg_scale": 3.0}
    return params | ({"negative_prompt": "blurry, dull"} if guided else {}) | changes


@cache
def load_spec(folder):
    return AdapterSpec(Checkpoint(str(folder)))


def validate(folder, params):
    return asyncio.run(load_spec(folder).validate(DiffusionParams(**{"prompt": "A red fox"} | params), Limits()))


def make_inputs(folder, params):
    return from_payload(asyncio.run(validate(folder, params).prepare_inputs()), AdapterInputs)


def load(folder, mesh=None, dtype=torch.float32, platform=None, **diffusion_config):
    context = LoadContext(platform or CpuPlatform(), dtype, DiffusionConfig(**diffusion_config), mesh or Mesh())
    return load_spec(folder).load_pipeline(context)


@dataclass
class Generation:
    latents: torch.Tensor  # [1, channels, frames, height, width]
    pixels: torch.Tensor | None  # [frames, height, width, 3], from 0 to 255; None on a rank that does not decode


def pixels_of(items):
    frames = [item.data for item in items if isinstance(item, Frames)]
    return torch.cat(frames) if frames else None


@torch.inference_mode()
def generate(pipeline, inputs, seed=SEED):
    latents, denoise = [], pipeline.denoise

    def record_latents(*arguments):
        latents.append((yield from denoise(*arguments)))
        return latents[0]

    pipeline.denoise = record_latents
    try:
        items = [item for step in pipeline.generate(inputs, seed) for item in step]
    finally:
        del pipeline.denoise
    return Generation(latents[0], pixels_of(items))


def generate_on_rank(jobs, diffusion_config, mesh):
    """Return the results of each checkpoint's requests."""
    pipelines = {folder: load(folder, mesh, **diffusion_config) for folder in jobs}
    return {folder: [generate(pipelines[folder], inputs) for inputs in requests] for folder, requests in jobs.items()}


def classic_pipeline(folder, dtype=torch.float32):
    return _classic_pipeline(folder, dtype)


@cache
def _classic_pipeline(folder, dtype):
    import diffusers

    # Without accelerate, diffusers refuses to load a class that keeps some weights in float32, though all are here.
    with patch.object(diffusers.WanTransformer3DModel, "_keep_in_fp32_modules", None):
        pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype, low_cpu_mem_usage=False)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def run_diffusers(folder, params, seed=SEED, dtype=torch.float32):
    seen = {}
    output = classic_pipeline(folder, dtype)(
        **params,
        generator=torch.Generator().manual_seed(seed),
        output_type="np",
        callback_on_step_end=lambda pipeline, index, timestep, tensors: seen.update(tensors) or {},
    )
    latents, pixels = seen["latents"], torch.from_numpy(output[0]) * 255
    if latents.ndim == 3:
        latents = F.pixel_shuffle(latents.transpose(1, 2).unflatten(2, (pixels.shape[1] // 16, -1)), 2)[:, :, None]
    return Generation(latents, pixels[0] if pixels.ndim == 5 else pixels)


def assert_same(result, reference, tolerance=1e-5):
    """Our pixels are rounded to integers, and diffusers' are not."""
    torch.testing.assert_close(result.latents, reference.latents, atol=tolerance, rtol=0)
    torch.testing.assert_close(result.pixels.float(), reference.pixels.float(), atol=0.5 + 255 * tolerance, rtol=0)


def with_tokens(source, folder, tokens, special):
    """Copy a checkpoint, and add tokens to the copy's tokenizer."""
    from transformers import AutoTokenizer

    folder = shutil.copytree(source, folder)
    tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
    tokenizer.add_tokens(tokens, special_tokens=special)
    tokenizer.save_pretrained(folder / "tokenizer")
    return folder, tokenizer
