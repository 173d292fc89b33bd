"""One loop for all the families, which gives the results of diffusers' classic pipelines.

Those cannot be left between steps. Their modular twins can, but Flux's has no negative prompt, and Wan's is not for
every Wan. The latents and the scheduler stay on the host: they are small, and UniPC solves equations at each step.
"""

from collections.abc import Generator
from dataclasses import replace
from typing import Any

import diffusers
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.errors import EngineError
from omnirt.models.common.diffusion.denoiser import Denoiser
from omnirt.models.common.diffusion.step_cache import StepCache
from omnirt.models.diffusers_adapter.components import Components
from omnirt.models.diffusers_adapter.decoding import Decoder
from omnirt.models.diffusers_adapter.inputs import AdapterInputs, Tokens
from omnirt.models.diffusers_adapter.layout import PATCH, Layout
from omnirt.pipelines.diffusion import LoadContext
from omnirt.protocol.stage import OutputItem, Progress
from omnirt.runner.denoising import DiffusionPipeline, StepIterator

_Condition = dict[str, Any]  # the denoiser's arguments that are the same at every noise level


class AdapterPipeline(DiffusionPipeline[AdapterInputs]):
    inputs_type = AdapterInputs

    def __init__(self, layout: Layout, components: Components, studio: LoadContext) -> None:
        self._layout, self._family, self._studio, self._platform = layout, layout.family, studio, studio.platform
        self._encoders = [
            encoder.load(studio, studio.mesh.text if encoder.plan else None, studio.diffusion_config.offload).module
            for encoder in components.encoders
        ]
        self._denoisers = [Denoiser(component, studio) for component in components.denoisers(studio.platform)]
        vae = components.vae.load(replace(studio, dtype=components.vae_dtype(studio.dtype))).module
        self._decoder = Decoder(vae, layout.scale, studio)

    def generate(self, order: AdapterInputs, seed: int) -> StepIterator:
        latents = yield from self.denoise(order, seed)
        yield from self._decoder.strokes(latents)

    def denoise(self, order: AdapterInputs, seed: int) -> Generator[list[OutputItem], None, Tensor]:
        """It returns the latents: [1, channels, frames, height, width]."""
        family, shape = self._family, self._layout.latent_shape(order.width, order.height, order.frames)
        conditions = []
        for tokens in filter(None, (order.prompt, order.negative)):
            conditions.append(self._condition(tokens, order, shape[1] // PATCH, shape[2] // PATCH))
            yield []
        dtype = torch.float32 if family.precise else self._studio.dtype
        noise = torch.Generator().manual_seed(seed)
        latents = torch.randn(1, self._layout.channels, *shape, generator=noise, dtype=dtype)
        if family.packed:
            latents = F.pixel_unshuffle(latents[:, :, 0], PATCH).flatten(2).transpose(1, 2).contiguous()
        scheduler = schedule(self._layout, order)
        cached = self._studio.diffusion_config.step_cache if order.step_cache is None else order.step_cache
        cache = StepCache() if cached else None
        boundary = (self._layout.boundary or 0) * scheduler.config.num_train_timesteps
        for done, level in enumerate(scheduler.timesteps, 1):
            denoiser = self._denoisers[0 if level >= boundary else 1]
            with denoiser.step(cache):
                velocity = self._velocity(denoiser, latents, level, conditions, order.scale)
            latents = scheduler.step(velocity, level, latents, return_dict=False)[0]
            if not latents.isfinite().all():
                raise EngineError(f"{family.name} overflowed in {self._studio.dtype}; try --dtype bfloat16 or float32")
            yield [Progress(done, order.steps)]
        if family.packed:
            latents = F.pixel_shuffle(latents.transpose(1, 2).unflatten(2, (shape[1] // PATCH, -1)), PATCH)[:, :, None]
        return latents

    def _condition(self, tokens: Tokens, order: AdapterInputs, down: int, across: int) -> _Condition:
        made: _Condition = {}
        for reader, encoder, ids in zip(self._family.readers, self._encoders, tokens, strict=True):
            given = {"input_ids": torch.tensor([ids])}
            if reader.causal:  # Without a mask transformers asks for `enable_gqa`, which not every device has.
                given["attention_mask"] = torch.ones(1, 1, len(ids), len(ids), dtype=torch.bool).tril()
            output = encoder.get_submodule(reader.backbone)(**self._uploaded(given))
            if reader.pooled:
                made["pooled_projections"] = output.pooler_output
                continue
            text = output.last_hidden_state[:, reader.dropped :].to(self._studio.dtype)
            padding = reader.tokens - text.shape[1] if reader.padding == "zeros" else 0
            made["encoder_hidden_states"] = F.pad(text, (0, 0, 0, padding))
        more = self._family.positions(down, across, made["encoder_hidden_states"].shape[1])
        if order.distilled_scale is not None:
            more["guidance"] = torch.tensor([order.distilled_scale], dtype=torch.float32)
        return made | self._uploaded(more)

    def _uploaded(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: self._platform.upload(x) if isinstance(x, Tensor) else x for name, x in arguments.items()}

    def _velocity(
        self, denoiser: Denoiser, latents: Tensor, level: Tensor, conditions: list[_Condition], scale: float
    ) -> Tensor:
        noisy = self._platform.upload(latents.to(self._studio.dtype))
        timestep = self._platform.upload(level[None].to(latents.dtype) / 1000 if self._family.packed else level[None])
        velocity, *unguided = (
            denoiser(hidden_states=noisy, timestep=timestep, **condition, return_dict=False)[0]
            for condition in conditions
        )
        for negative in unguided:
            guided = negative + scale * (velocity - negative)
            if self._family.keeps_norm:
                guided *= velocity.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True)
            velocity = guided
        return self._platform.download(velocity)()[0]


def schedule(layout: Layout, order: AdapterInputs) -> Any:
    """A scheduler of the request's own."""
    kind, changes = getattr(diffusers, layout.scheduler), dict[str, Any]()
    if order.flow_shift is not None:
        name = "flow_shift" if kind is diffusers.UniPCMultistepScheduler else "shift"
        changes |= {name: order.flow_shift, "use_dynamic_shifting": False}
    if order.steps == 1:  # Stretching a single noise level to a last one divides by zero.
        changes |= {"shift_terminal": None}
    scheduler = kind.from_config({**layout.schedule, **changes})
    if layout.family.packed:
        config, rows = scheduler.config, layout.rows(order.width, order.height, order.frames)
        mu = config.base_shift + (config.max_shift - config.base_shift) * (
            (rows - config.base_image_seq_len) / (config.max_image_seq_len - config.base_image_seq_len)
        )
        scheduler.set_timesteps(sigmas=np.linspace(1.0, 1 / order.steps, order.steps), mu=mu)
    else:
        scheduler.set_timesteps(order.steps)
    scheduler.set_begin_index(0)
    return scheduler
