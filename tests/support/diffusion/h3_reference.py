"""Sample MiniMax-H3 inputs, and ways to run them through our pipeline and through diffusers' own."""

from functools import cache
from typing import NamedTuple

import diffusers
import torch
import torch.nn.functional as F
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import MiniMaxH3ModularPipeline
from diffusers.modular_pipelines.minimax_h3.references import (
    MiniMaxH3AudioReference,
    MiniMaxH3ImageReference,
    MiniMaxH3VideoReference,
)
from PIL import Image
from safetensors.torch import load_file
from transformers import Qwen2VLImageProcessorPil
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor, smart_resize

from omnirt.device.platform import VaeTile
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.minimax_h3.inputs import H3Inputs, H3Reference, Keyframe
from omnirt.models.minimax_h3.spec import MiniMaxH3Spec
from omnirt.parallel.mesh import Mesh
from omnirt.pipelines.diffusion import DiffusionConfig, LoadContext
from omnirt.platforms.cpu.platform import CpuPlatform
from omnirt.protocol.outputs import Frames, Soundtrack

SEED = 7


class Generation(NamedTuple):
    video: torch.Tensor  # latents
    audio: torch.Tensor  # latents
    frames: torch.Tensor | None  # [frames, height, width, 3], from 0 to 255
    waveform: torch.Tensor | None


class SmallTiles(CpuPlatform):
    vae_tile = VaeTile(64, 16)


def images(count, width, height, seed=0):
    coarse = torch.rand(count, 3, height // 8, width // 8, generator=torch.Generator().manual_seed(seed))
    return (F.interpolate(coarse, (height, width), mode="bilinear") * 255).byte().permute(0, 2, 3, 1).contiguous()


def noise(samples, seed=0):
    return torch.rand(2, samples, generator=torch.Generator().manual_seed(seed)) - 0.5


def text_inputs(prompt="a robot dancing", width=64, height=32, frames=107, steps=3, **more):
    return H3Inputs("t2va", prompt, width, height, frames, steps, **more)


def keyframe_inputs(anchors=("first", "last"), width=64, height=32, seed=0, prompt="it turns", frames=107):
    keyframes = images(len(anchors), width, height, seed)
    return H3Inputs("fl2va", prompt, width, height, frames, 2, keyframes=list(map(Keyframe, anchors, keyframes)))


def reference_inputs(width=96, height=96, frames=39):
    """Its video has an odd number of sampled frames, is shrunk for the text encoder, and is cut to 17n + 5 frames."""
    references = [
        H3Reference("video", images(30, 96, 96), noise(20_001, 1)),
        H3Reference("image", images(1, 96, 64, 2)),
        H3Reference("audio", audio=noise(8_000, 3)),
    ]
    return H3Inputs("ref2va", "as <Picture 1> does", width, height, frames, 2, references=references)


class _Pipeline(MiniMaxH3ModularPipeline):
    min_duration, max_duration = 0.5, 16.0  # It would refuse 4 s and 15 s.


def _bicubic(frames, size):
    """Equivalent to torchvision's resize."""
    return F.interpolate(torch.tensor(frames), size, mode="bicubic", antialias=True)


class _ImageProcessor(Qwen2VLImageProcessorPil):
    def resize(self, image, *args, **kwargs):
        return _bicubic(image[None], super().resize(image, *args, **kwargs).shape[1:])[0].numpy()


class _Processor:
    """Replaces transformers' processor, which cannot be built without torchvision."""

    temporal_patch_size = 2

    def __init__(self, folder):
        self.image_processor = _ImageProcessor.from_pretrained(folder / "processor")
        self.video_processor = self
        self._size = Checkpoint(str(folder)).json("processor/video_preprocessor_config.json")["size"]

    def create_mm_token_type_ids(self, batch):
        return [[{259: 1, 260: 2}.get(token, 0) for token in tokens] for tokens in batch]

    def __call__(self, videos, **_):
        patches, grids = [], []
        for video in videos:
            limits = self._size["shortest_edge"], self._size["longest_edge"]
            frames = _bicubic(video.transpose(0, 3, 1, 2), smart_resize(*video.shape[:3], 2, 32, *limits))
            scaled = (frames.contiguous()[None] - 127.5) / 127.5
            flat, *grid = Qwen3VLVideoProcessor.patchify(None, scaled, 16, 2, 2)
            patches.append(flat[0])
            grids.append(grid)
        return {"pixel_values_videos": torch.cat(patches), "video_grid_thw": torch.tensor(grids)}


@cache
def diffusers_pipeline(folder):
    loaded = _Pipeline(pretrained_model_name_or_path=str(folder))
    loaded.load_components(["text_encoder", "tokenizer", "scheduler", "audio_scheduler"])
    loaded.update_components(processor=_Processor(folder))
    for name in ("transformer", "transformer_ref", "vae", "audio_vae"):  # `from_pretrained` would need accelerate.
        kind = loaded.get_component_spec(name).type_hint
        module = kind.from_config(kind.load_config(folder / name))
        module.load_state_dict(load_file(folder / name / diffusers.utils.SAFETENSORS_WEIGHTS_NAME))
        loaded.update_components(**{name: module.eval()})
    return loaded


def _their_reference(reference):
    if reference.kind == "image":
        return MiniMaxH3ImageReference(Image.fromarray(reference.frames[0].numpy()))
    if reference.kind == "video":
        return MiniMaxH3VideoReference(reference.frames.numpy(), audio=reference.audio)
    return MiniMaxH3AudioReference(reference.audio)


def run_diffusers(folder, inputs, tile=(256, 64)):
    loaded, (size, overlap) = diffusers_pipeline(folder), tile
    loaded.vae.enable_tiling(size, size, overlap, overlap)
    loaded.scheduler.set_shift(inputs.flow_shift or 12.0)
    loaded.audio_scheduler.set_shift(inputs.audio_flow_shift or 3.0)
    names = {"first": "image", "last": "last_image"}
    media = {names[keyframe.anchor]: Image.fromarray(keyframe.pixels.numpy()) for keyframe in inputs.keyframes}
    if inputs.references:
        media["references"] = [_their_reference(reference) for reference in inputs.references]
    state = loaded(
        prompt=inputs.prompt,
        width=inputs.width,
        height=inputs.height,
        num_frames=inputs.frames,
        num_inference_steps=inputs.steps + 1,  # diffusers counts the final timestep, which has no forward pass.
        generator=torch.Generator().manual_seed(SEED),
        output_type="pt",
        **media,
    )
    return Generation(state.latents, state.audio_latents, state.videos[0].permute(0, 2, 3, 1) * 255, state.audio[0])


def load(folder, diffusion_config=None, mesh=None, platform=None, dtype=torch.float32):
    spec = MiniMaxH3Spec(Checkpoint(str(folder))).configured(diffusion_config or DiffusionConfig())
    return spec.load_pipeline(LoadContext(platform or CpuPlatform(), dtype, spec.diffusion_config, mesh or Mesh()))


def finish(steps):
    """Run a step generator to its end, and return its items and its return value."""
    items = []
    while True:
        try:
            with torch.inference_mode():
                items += next(steps)
        except StopIteration as end:
            return items, end.value


def media(items):
    frames = [item.data for item in items if isinstance(item, Frames)]
    waveforms = [item.samples for item in items if isinstance(item, Soundtrack)]
    return torch.cat(frames) if frames else None, torch.cat(waveforms) if waveforms else None


def run_omnirt(loaded, inputs):
    _, latents = finish(loaded.denoise(inputs, SEED))
    return Generation(*latents, *media(finish(loaded.decode(inputs, latents))[0]))


def on_rank(folder, diffusion_config, requests, mesh, platform=CpuPlatform):
    loaded = load(folder, diffusion_config, mesh, platform())
    return [run_omnirt(loaded, inputs) for inputs in requests]


def assert_same(result, expected, within=1e-5):
    for name in ("video", "audio", "waveform"):
        torch.testing.assert_close(getattr(result, name), getattr(expected, name), rtol=0, atol=within)
    # Ours are rounded to bytes.
    torch.testing.assert_close(result.frames.float(), expected.frames.float(), rtol=0, atol=0.5 + 255 * within)
