"""A pipeline of diffusers as a stage, without its weights."""

import asyncio
from functools import cached_property
from typing import Any

import torch

from omnirt.config.schema import Limits
from omnirt.errors import ConfigError
from omnirt.models.checkpoint import Checkpoint
from omnirt.models.diffusion.adapter import memory, request
from omnirt.models.diffusion.adapter.components import Components
from omnirt.models.diffusion.adapter.layout import read_layout
from omnirt.models.diffusion.adapter.prompts import Prompter
from omnirt.models.diffusion.base import Brief, Commission, PainterSpec, Studio
from omnirt.models.diffusion.denoiser import Denoiser
from omnirt.runtime.denoising import Painter


class AdapterSpec(PainterSpec):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.layout = read_layout(checkpoint)
        self.medium = self.layout.family.medium
        self.components = Components(checkpoint, self.layout)
        self.denoisers = self.components.denoisers()

    @cached_property
    def _prompter(self) -> Prompter:
        return Prompter(self.checkpoint, self.layout)

    def check_arrangement(self) -> None:
        degrees = self.arrangement.degrees
        if task := self.arrangement.task:
            raise ConfigError(f"{self.layout.family.name} is served from text alone; leave out the task type {task}")
        for denoiser in self.denoisers:
            Denoiser.check(denoiser, degrees)
        for encoder in self.components.encoders:
            encoder.check_split(degrees.text if encoder.plan else 1)

    def weight_bytes(self, dtype: torch.dtype) -> int:
        degrees, offload, parts = self.arrangement.degrees, self.arrangement.offload, self.components
        text = sum(part.weight_bytes(dtype, degrees.text if part.plan else 1, offload) for part in parts.encoders)
        denoisers = sum(part.weight_bytes(dtype, degrees.tensor, offload) for part in self.denoisers)
        return text + denoisers + parts.vae.weight_bytes(parts.vae_dtype(dtype))

    def working_bytes(self, dtype: torch.dtype, requests: int, rows: int) -> int:
        vae = self.components.vae.blank, self.components.vae_dtype(dtype)
        phases = (
            memory.denoising(self.layout, self.arrangement, self.denoisers[0].config, dtype),
            memory.decoding(self.layout, self.arrangement, *vae),
        )
        return max(phase.peak for phase in phases) + (requests - 1) * max(phase.held for phase in phases)

    def savings(self) -> list[str]:
        return [] if self.arrangement.tiling or self.arrangement.degrees.vae > 1 else ["--vae-use-tiling"]

    def download(self) -> None:
        self._prompter.tokens("", "prompt")  # so that a tokenizer that cannot be read stops the start
        for component in (*self.components.encoders, *self.denoisers, self.components.vae):
            component.download()

    async def review(self, brief: Brief, limits: Limits) -> Commission:
        return await asyncio.to_thread(lambda: request.review(brief, self.layout, self._prompter))

    def painter(self, studio: Studio) -> Painter[Any]:
        from omnirt.models.diffusion.adapter.painter import AdapterPainter

        return AdapterPainter(self.layout, self.components, studio)
