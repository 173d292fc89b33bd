"""The adapter's painter, and diffusers' classic pipelines to hold it to."""

import asyncio
from dataclasses import dataclass
from functools import cache
from unittest.mock import patch

import msgspec
import torch
import torch.nn.functional as F

from omnirt.config.schema import Limits
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.diffusers_adapter.inputs import AdapterInputs
from omnirt.models.diffusers_adapter.spec import AdapterSpec
from omnirt.models.diffusers_adapter.tiny import write_flux, write_qwen_image, write_wan
from omnirt.parallel.mesh import Mesh
from omnirt.pipelines.diffusion import DiffusionConfig, LoadContext
from omnirt.platforms.cpu.platform import CpuPlatform
from omnirt.protocol.diffusion import DiffusionParams
from omnirt.protocol.stage import Frames

SEED = 7
THREE = ("qwen-image", "flux", "wan")
_WRITERS = {
    "qwen-image": write_qwen_image,
    "flux": write_flux,
    "schnell": lambda folder: write_flux(folder, schnell=True),
    "wan": write_wan,
    "wan-a14b": lambda folder: write_wan(folder, variant="2.2-a14b"),
    "wan-5b": lambda folder: write_wan(folder, variant="2.2-5b"),
}


def writing_once(tmp_path_factory):
    return cache(lambda name: _WRITERS[name](tmp_path_factory.mktemp(name)))


def asking(name, guided=False, **changes):
    """Arguments of both `DiffusionParams` and the classic pipeline. They give 15 rows a frame of latents, and 3 such frames."""
    scale = 2 if name == "wan-5b" else 1
    asked = {"prompt": "A red fox", "width": 80 * scale, "height": 48 * scale, "num_inference_steps": 3}
    if name.startswith("wan"):
        asked |= {"num_frames": 9, "guidance_scale": 3.0 if guided else 1.0}
    elif guided:
        asked |= {"true_cfg_scale": 3.0}
    return asked | ({"negative_prompt": "blurry, dull"} if guided else {}) | changes


@cache
def spec_of(folder):
    return AdapterSpec(Checkpoint(str(folder)))


def commission(folder, asked):
    return asyncio.run(spec_of(folder).validate(DiffusionParams(**{"prompt": "A red fox"} | asked), Limits()))


def order_of(folder, asked):
    return msgspec.convert(asyncio.run(commission(folder, asked).prepare_inputs()), AdapterInputs)


def load(folder, mesh=None, dtype=torch.float32, platform=None, **diffusion_config):
    studio = LoadContext(platform or CpuPlatform(), dtype, DiffusionConfig(**diffusion_config), mesh or Mesh())
    return spec_of(folder).load_pipeline(studio)


@dataclass
class Picture:
    latents: torch.Tensor  # [1, channels, frames, height, width]
    pixels: torch.Tensor | None  # [frames, height, width, 3], from 0 to 255; None on a rank that makes none


def pixels_of(items):
    frames = [item.data for item in items if isinstance(item, Frames)]
    return torch.cat(frames) if frames else None


@torch.inference_mode()
def painted(painter, order, seed=SEED):
    latents, denoise = [], painter.denoise

    def watched(*arguments):
        latents.append((yield from denoise(*arguments)))
        return latents[0]

    painter.denoise = watched
    try:
        items = [item for step in painter.generate(order, seed) for item in step]
    finally:
        del painter.denoise
    return Picture(latents[0], pixels_of(items))


def paint_on_rank(jobs, diffusion_config, mesh):
    """For each folder, the pictures of its orders."""
    painters = {folder: load(folder, mesh, **diffusion_config) for folder in jobs}
    return {folder: [painted(painters[folder], order) for order in orders] for folder, orders in jobs.items()}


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


def classic(folder, asked, seed=SEED, dtype=torch.float32):
    seen = {}
    made = classic_pipeline(folder, dtype)(
        **asked,
        generator=torch.Generator().manual_seed(seed),
        output_type="np",
        callback_on_step_end=lambda pipeline, index, level, tensors: seen.update(tensors) or {},
    )
    latents, pixels = seen["latents"], torch.from_numpy(made[0]) * 255
    if latents.ndim == 3:
        latents = F.pixel_shuffle(latents.transpose(1, 2).unflatten(2, (pixels.shape[1] // 16, -1)), 2)[:, :, None]
    return Picture(latents, pixels[0] if pixels.ndim == 5 else pixels)


def assert_same(picture, reference, tolerance=1e-5):
    """Our pixels are rounded to whole levels, and diffusers' are not."""
    torch.testing.assert_close(picture.latents, reference.latents, atol=tolerance, rtol=0)
    torch.testing.assert_close(picture.pixels.float(), reference.pixels.float(), atol=0.5 + 255 * tolerance, rtol=0)
