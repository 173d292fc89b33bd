"""A diffusers pipeline as a stage, and the device memory that its largest request needs."""

import asyncio
import math
from functools import cached_property
from typing import Any, NamedTuple

import torch

from omnirt.config.schema import Limits
from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.common.diffusion.denoiser import Denoiser
from omnirt.models.common.diffusion.validation import MAX_ASPECT
from omnirt.models.diffusers_adapter.components import FRAMES_PER_LATENT, PATCH, AdapterComponents, AdapterConfig
from omnirt.models.diffusers_adapter.request import AdapterProcessor, validate_request
from omnirt.models.diffusers_adapter.vae import default_tile
from omnirt.pipelines.diffusion import DiffusionConfig, DiffusionSpec, LoadContext, ValidatedRequest
from omnirt.protocol.diffusion import DiffusionParams
from omnirt.runner.denoising import DiffusionModel

# A VAE decoder's peak and what it holds between frames, as multiples of its last activation. Measured on the meta
# device and rounded up.
_IMAGE_VAE, _VIDEO_VAE, _PATCHED_VIDEO_VAE = (10, 0), (56, 26), (90, 30)


class AdapterSpec(DiffusionSpec):
    """Qwen-Image, Flux or Wan, before its weights are loaded."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.components = AdapterComponents(checkpoint)
        self.config, self.dits = self.components.config, self.components.dits()
        self.medium = self.config.arch.medium

    @cached_property
    def _processor(self) -> AdapterProcessor:
        return AdapterProcessor(self.checkpoint, self.config)

    def check_config(self) -> None:
        parallel = self.diffusion_config.parallel_config
        if task := self.diffusion_config.task:
            raise ConfigError(f"{self.config.arch.name} is served from text alone; leave out the task type {task}")
        for dit in self.dits:
            Denoiser.check(dit, parallel)
        for encoder in self.components.text_encoders:
            encoder.check_tensor_parallel(parallel.text if encoder.tp_plan else 1)

    def weight_bytes(self, dtype: torch.dtype) -> int:
        parallel, offload = self.diffusion_config.parallel_config, self.diffusion_config.offload
        total = self.components.vae.weight_bytes(self.components.vae_dtype(dtype))
        for encoder in self.components.text_encoders:
            total += encoder.weight_bytes(dtype, parallel.text if encoder.tp_plan else 1, offload)
        return total + sum(dit.weight_bytes(dtype, parallel.tensor, offload) for dit in self.dits)

    def working_bytes(self, dtype: torch.dtype, requests: int, tokens: int) -> int:
        vae, vae_dtype = self.components.vae.meta_module, self.components.vae_dtype(dtype)
        denoise = denoise_memory(self.config, self.diffusion_config, self.dits[0].config, dtype)
        decode = decode_memory(self.config, self.diffusion_config, vae, vae_dtype)
        return max(denoise.peak, decode.peak) + (requests - 1) * max(denoise.held, decode.held)

    def memory_flags(self) -> list[str]:
        return [] if _is_tiled(self.diffusion_config) else ["--vae-use-tiling"]

    def download(self) -> None:
        self._processor.encode("", "prompt")  # so that an unreadable tokenizer fails at start-up
        for component in (*self.components.text_encoders, *self.dits, self.components.vae):
            component.download()

    async def validate(self, params: DiffusionParams, limits: Limits) -> ValidatedRequest:
        return await asyncio.to_thread(lambda: validate_request(params, self.config, self._processor))

    def load_pipeline(self, context: LoadContext) -> DiffusionModel[Any]:
        from omnirt.models.diffusers_adapter.pipeline import AdapterPipeline

        return AdapterPipeline(self.components, context)


class PhaseMemory(NamedTuple):
    """The bytes of one rank's device that the largest request needs in one phase, apart from the weights."""

    peak: int
    held: int  # between its steps


def denoise_memory(config: AdapterConfig, stage: DiffusionConfig, dit_config: Any, dtype: torch.dtype) -> PhaseMemory:
    arch, parallel = config.arch, stage.parallel_config
    ranks = parallel.ulysses * parallel.ring
    tokens_per_frame = arch.max_pixels // (config.vae_scale * PATCH) ** 2
    tokens = min(arch.max_latent_tokens, tokens_per_frame * _max_latent_frames(config))
    tokens += max(encoder.max_tokens for encoder in arch.text_encoders)
    local_tokens = math.ceil(tokens / ranks)
    width = dit_config.num_attention_heads * dit_config.attention_head_dim
    inner = dit_config.get("ffn_dim", 4 * width) // parallel.tensor
    block = local_tokens * ((6 * width + 2 * inner) * dtype.itemsize + 8 * width)  # Norms and RoPE are float32.
    hidden = local_tokens * width * dtype.itemsize
    sharding = hidden * (2 * ranks + 6) if ranks > 1 else 0  # the unsharded sequence, and the exchange buffers
    cache = hidden * 2 * 2 * len(config.dit_subfolders)  # Any request may use it: two residuals a guidance branch.
    return PhaseMemory(block + sharding + cache + 2 * hidden, cache)


def decode_memory(config: AdapterConfig, stage: DiffusionConfig, vae: Any, dtype: torch.dtype) -> PhaseMemory:
    arch, patch = config.arch, vae.config.get("patch_size") or 1
    per_pixel = vae.decoder.conv_out.in_channels * dtype.itemsize // patch**2  # in the last activation
    peak, held = _IMAGE_VAE if arch.medium == "image" else _VIDEO_VAE if patch == 1 else _PATCHED_VIDEO_VAE
    if not _is_tiled(stage):
        return PhaseMemory(arch.max_pixels * per_pixel * peak, arch.max_pixels * per_pixel * held)
    tile = default_tile(vae)
    row = tile.size * 3 * dtype.itemsize * _max_latent_frames(config) * FRAMES_PER_LATENT  # of a decoded tile
    columns = math.ceil(math.sqrt(arch.max_pixels * MAX_ASPECT) / (tile.size - tile.overlap))
    borders = (columns + 1) * tile.overlap * row
    decoded = (stage.parallel_config.vae + 3) * tile.size * row
    return PhaseMemory(tile.size**2 * per_pixel * peak + decoded + borders, borders)


def _is_tiled(stage: DiffusionConfig) -> bool:
    return stage.tiling or stage.parallel_config.vae > 1


def _max_latent_frames(config: AdapterConfig) -> int:
    return round(config.arch.max_seconds * config.arch.fps) // FRAMES_PER_LATENT + 1
