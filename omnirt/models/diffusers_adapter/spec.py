"""A pipeline of diffusers as a stage, without its weights."""

import asyncio
from functools import cached_property
from typing import Any

import torch

from omnirt.config.schema import Limits
from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.common.diffusion.denoiser import Denoiser
from omnirt.models.diffusers_adapter import memory, request
from omnirt.models.diffusers_adapter.components import Components
from omnirt.models.diffusers_adapter.layout import read_layout
from omnirt.models.diffusers_adapter.prompts import Prompter
from omnirt.pipelines.diffusion import DiffusionSpec, LoadContext, ValidatedRequest
from omnirt.protocol.diffusion import DiffusionParams
from omnirt.runner.denoising import DiffusionPipeline


class AdapterSpec(DiffusionSpec):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.layout = read_layout(checkpoint)
        self.medium = self.layout.family.medium
        self.components = Components(checkpoint, self.layout)
        self.denoisers = self.components.denoisers()

    @cached_property
    def _prompter(self) -> Prompter:
        return Prompter(self.checkpoint, self.layout)

    def check_config(self) -> None:
        parallel_config = self.diffusion_config.parallel_config
        if task := self.diffusion_config.task:
            raise ConfigError(f"{self.layout.family.name} is served from text alone; leave out the task type {task}")
        for denoiser in self.denoisers:
            Denoiser.check(denoiser, parallel_config)
        for encoder in self.components.encoders:
            encoder.check_split(parallel_config.text if encoder.plan else 1)

    def weight_bytes(self, dtype: torch.dtype) -> int:
        parallel_config, offload, parts = (
            self.diffusion_config.parallel_config,
            self.diffusion_config.offload,
            self.components,
        )
        text = sum(
            part.weight_bytes(dtype, parallel_config.text if part.plan else 1, offload) for part in parts.encoders
        )
        denoisers = sum(part.weight_bytes(dtype, parallel_config.tensor, offload) for part in self.denoisers)
        return text + denoisers + parts.vae.weight_bytes(parts.vae_dtype(dtype))

    def working_bytes(self, dtype: torch.dtype, requests: int, rows: int) -> int:
        vae = self.components.vae.blank, self.components.vae_dtype(dtype)
        phases = (
            memory.denoising(self.layout, self.diffusion_config, self.denoisers[0].config, dtype),
            memory.decoding(self.layout, self.diffusion_config, *vae),
        )
        return max(phase.peak for phase in phases) + (requests - 1) * max(phase.held for phase in phases)

    def memory_flags(self) -> list[str]:
        return (
            []
            if self.diffusion_config.tiling or self.diffusion_config.parallel_config.vae > 1
            else ["--vae-use-tiling"]
        )

    def download(self) -> None:
        self._prompter.tokens("", "prompt")  # so that a tokenizer that cannot be read stops the start
        for component in (*self.components.encoders, *self.denoisers, self.components.vae):
            component.download()

    async def validate(self, brief: DiffusionParams, limits: Limits) -> ValidatedRequest:
        return await asyncio.to_thread(lambda: request.review(brief, self.layout, self._prompter))

    def load_pipeline(self, studio: LoadContext) -> DiffusionPipeline[Any]:
        from omnirt.models.diffusers_adapter.pipeline import AdapterPipeline

        return AdapterPipeline(self.layout, self.components, studio)
