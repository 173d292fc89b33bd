"""MiniMax-H3: video with stereo sound from text, from first and last frames, or from references."""

import asyncio
from typing import Any

import torch

from omnirt.config.schema import Limits
from omnirt.errors import ConfigError, InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.common.diffusion.denoiser import Denoiser
from omnirt.models.minimax_h3.dit import ADALN
from omnirt.models.minimax_h3.memory import working_bytes
from omnirt.models.minimax_h3.parts import DITS, Parts
from omnirt.models.minimax_h3.prompt import MOST_TOKENS
from omnirt.models.minimax_h3.request import review
from omnirt.pipelines.diffusion import DiffusionSpec, LoadContext, ValidatedRequest
from omnirt.protocol.diffusion import DiffusionParams
from omnirt.runner.denoising import DiffusionPipeline


class MiniMaxH3Spec(DiffusionSpec):
    medium = "video"
    precomputes = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._all = Parts(checkpoint)

    @property
    def _parts(self) -> Parts:
        return self._all.for_task(self.diffusion_config.task)

    def check_config(self) -> None:
        for dit in self._parts.dits.values():
            Denoiser.check(dit, self.diffusion_config.parallel_config)
        self._parts.language.check_split(self.diffusion_config.parallel_config.text)

    def weight_bytes(self, dtype: torch.dtype) -> int:
        parts, parallel_config, offload = (
            self._parts,
            self.diffusion_config.parallel_config,
            self.diffusion_config.offload,
        )
        left_out = [ADALN] if self.diffusion_config.precompute else []
        dits = sum(dit.weight_bytes(dtype, parallel_config.tensor, offload, left_out) for dit in parts.dits.values())
        language = parts.language.weight_bytes(dtype, parallel_config.text, offload)
        return dits + language + sum(part.weight_bytes(dtype) for part in parts.replicated)

    def working_bytes(self, dtype: torch.dtype, requests: int, rows: int) -> int:
        return working_bytes(self._parts, self.diffusion_config.parallel_config, dtype, requests)

    def memory_flags(self) -> list[str]:
        lighter = {"t2va": [], "fl2va": ["--task-type t2va"]}.get(str(self._parts.task), ["--task-type fl2va"])
        return lighter if DITS["fl2va"] in self._all.dits else []

    def download(self) -> None:
        parts = self._parts
        self._count("")  # for the tokenizer's files
        for part in (*parts.replicated, parts.language):
            part.download()
        for name, dit in parts.dits.items():
            try:
                dit.download()
            except ConfigError as error:
                if len(parts.dits) == 1:
                    raise
                other = "ref2va" if name == DITS["fl2va"] else "fl2va"
                raise ConfigError(f"{error}; with --task-type {other} it is not needed") from error

    async def validate(self, brief: DiffusionParams, limits: Limits) -> ValidatedRequest:
        if await asyncio.to_thread(self._count, brief.prompt) > MOST_TOKENS:
            raise InvalidRequestError(f"it is longer than the {MOST_TOKENS} tokens that MiniMax-H3 is given", "prompt")
        return await review(brief, limits, self._all.canvas, self._parts.task)

    def load_pipeline(self, studio: LoadContext) -> DiffusionPipeline[Any]:
        from omnirt.models.minimax_h3.pipeline import H3Pipeline

        return H3Pipeline(self._parts, studio)

    def _count(self, prompt: str) -> int:
        return len(self._all.tokenizer.encode([prompt]))
