"""MiniMax-H3 as a stage."""

import asyncio
from typing import Any

import torch

from omnirt.config.schema import Limits
from omnirt.errors import ConfigError, InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.common.diffusion.denoiser import Denoiser
from omnirt.models.minimax_h3.components import ADALN, DIT_SUBFOLDERS, H3Components
from omnirt.models.minimax_h3.memory import working_bytes
from omnirt.models.minimax_h3.processor import MAX_PROMPT_TOKENS
from omnirt.models.minimax_h3.request import validate_request
from omnirt.pipelines.diffusion import DiffusionSpec, LoadContext, ValidatedRequest
from omnirt.protocol.diffusion import DiffusionParams
from omnirt.runner.denoising import DiffusionModel


class MiniMaxH3Spec(DiffusionSpec):
    """Generates video with stereo audio from text, from first and last frames, or from references."""

    medium = "video"
    precomputes = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._all_components = H3Components(checkpoint)

    @property
    def _components(self) -> H3Components:
        return self._all_components.for_task(self.diffusion_config.task)

    def check_config(self) -> None:
        for dit in self._components.dits.values():
            Denoiser.check(dit, self.diffusion_config.parallel_config)
        self._components.language.check_tensor_parallel(self.diffusion_config.parallel_config.text)

    def weight_bytes(self, dtype: torch.dtype) -> int:
        components, config = self._components, self.diffusion_config
        total = components.language.weight_bytes(dtype, config.parallel_config.text, config.offload)
        precomputed = [ADALN] if config.precompute else []
        for dit in components.dits.values():
            total += dit.weight_bytes(dtype, config.parallel_config.tensor, config.offload, precomputed)
        return total + sum(component.weight_bytes(dtype) for component in components.replicated)

    def working_bytes(self, dtype: torch.dtype, requests: int, tokens: int) -> int:
        return working_bytes(self._components, self.diffusion_config.parallel_config, dtype, requests)

    def memory_flags(self) -> list[str]:
        task = self._components.task
        if task == "t2va" or DIT_SUBFOLDERS["fl2va"] not in self._all_components.dits:
            return []
        return ["--task-type t2va" if task == "fl2va" else "--task-type fl2va"]

    def download(self) -> None:
        components = self._components
        self._count_tokens("")  # fetches the tokenizer
        for component in (*components.replicated, components.language):
            component.download()
        for name, dit in components.dits.items():
            try:
                dit.download()
            except ConfigError as error:
                if len(components.dits) == 1:
                    raise
                other = "ref2va" if name == DIT_SUBFOLDERS["fl2va"] else "fl2va"
                raise ConfigError(f"{error}; with --task-type {other} it is not needed") from error

    async def validate(self, params: DiffusionParams, limits: Limits) -> ValidatedRequest:
        if await asyncio.to_thread(self._count_tokens, params.prompt) > MAX_PROMPT_TOKENS:
            raise InvalidRequestError(f"it is longer than MiniMax-H3's limit of {MAX_PROMPT_TOKENS} tokens", "prompt")
        return await validate_request(params, limits, self._components.canvas, self._components.task)

    def load_pipeline(self, context: LoadContext) -> DiffusionModel[Any]:
        from omnirt.models.minimax_h3.pipeline import H3Pipeline

        return H3Pipeline(self._components, context)

    def _count_tokens(self, prompt: str) -> int:
        return len(self._all_components.tokenizer.encode([prompt]))
