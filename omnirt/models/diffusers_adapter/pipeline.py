"""One denoising loop for all the adapter's architectures, with the results of diffusers' classic pipelines.

The classic pipelines cannot be paused between steps. The modular ones can, but Flux's has no negative prompt and Wan's
does not cover every Wan. Latents and scheduler stay on the host: they are small, and UniPC solves equations each step.
"""

from collections.abc import Generator
from dataclasses import replace
from typing import Any

import diffusers
import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from omnirt.errors import EngineError
from omnirt.models.common.diffusion.denoiser import Denoiser, upload_tensors
from omnirt.models.common.diffusion.first_block_cache import make_cache
from omnirt.models.diffusers_adapter.components import PATCH, AdapterComponents, AdapterConfig
from omnirt.models.diffusers_adapter.request import AdapterInputs, PromptIds
from omnirt.models.diffusers_adapter.vae import VaeDecoder
from omnirt.pipelines.diffusion import LoadContext
from omnirt.protocol.outputs import OutputItem, Progress
from omnirt.runner.denoising import DiffusionModel, StepIterator

_Conditioning = dict[str, Any]  # the DiT's arguments that are the same at every timestep


class AdapterPipeline(DiffusionModel[AdapterInputs]):
    """Text-to-image and text-to-video: encode the prompts, denoise, decode."""

    inputs_type = AdapterInputs

    def __init__(self, components: AdapterComponents, context: LoadContext) -> None:
        self._config, self._arch = components.config, components.config.arch
        self._context, self._platform = context, context.platform
        offload = context.diffusion_config.offload
        self._text_encoders = [
            encoder.load(context, context.mesh.text if encoder.tp_plan else None, offload).module
            for encoder in components.text_encoders
        ]
        self._denoisers = [Denoiser(dit, context) for dit in components.dits(context.platform)]
        vae = components.vae.load(replace(context, dtype=components.vae_dtype(context.dtype))).module
        self._vae = VaeDecoder(vae, self._config.vae_scale, context)

    def generate(self, inputs: AdapterInputs, seed: int) -> StepIterator:
        latents = yield from self.denoise(inputs, seed)
        yield from self._vae.decode(latents)

    def denoise(self, inputs: AdapterInputs, seed: int) -> Generator[list[OutputItem], None, Tensor]:
        """Run the text encoders and the DiT, and return the latents: [1, channels, frames, height, width]."""
        arch, shape = self._arch, self._config.latent_shape(inputs.width, inputs.height, inputs.frames)
        rows, columns = shape[1] // PATCH, shape[2] // PATCH
        branches = []
        for prompt in filter(None, (inputs.prompt, inputs.negative_prompt)):
            branches.append(self._encode_prompt(prompt, inputs, rows, columns))
            yield []
        dtype = torch.float32 if arch.fp32_latents else self._context.dtype
        generator = torch.Generator().manual_seed(seed)
        latents = torch.randn(1, self._config.latent_channels, *shape, generator=generator, dtype=dtype)
        if arch.packed:
            latents = rearrange(latents, "b c 1 (h ph) (w pw) -> b (h w) (c ph pw)", ph=PATCH, pw=PATCH).contiguous()
        scheduler = make_scheduler(self._config, inputs)
        cache = make_cache(inputs.step_cache, self._context.diffusion_config)
        boundary = (self._config.boundary_ratio or 0) * scheduler.config.num_train_timesteps
        for step, timestep in enumerate(scheduler.timesteps, 1):
            denoiser = self._denoisers[0 if timestep >= boundary else 1]
            with denoiser.step(cache):
                velocity = self._predict(denoiser, latents, timestep, branches, inputs.cfg_scale)
            latents = scheduler.step(velocity, timestep, latents, return_dict=False)[0]
            if not latents.isfinite().all():
                raise EngineError(f"{arch.name} overflowed in {self._context.dtype}; try --dtype bfloat16 or float32")
            yield [Progress(step, inputs.steps)]
        if arch.packed:
            # Not einops: the VAE's rounding depends on the memory layout, which `rearrange` changes for a single patch.
            latents = F.pixel_shuffle(latents.transpose(1, 2).unflatten(2, (rows, columns)), PATCH)[:, :, None]
        return latents

    def _encode_prompt(self, prompt: PromptIds, inputs: AdapterInputs, rows: int, columns: int) -> _Conditioning:
        embeddings: _Conditioning = {}
        for spec, encoder, ids in zip(self._arch.text_encoders, self._text_encoders, prompt, strict=True):
            kwargs = {"input_ids": torch.tensor([ids])}
            if spec.causal:  # Without a mask transformers passes `enable_gqa`, which not every device supports.
                kwargs["attention_mask"] = torch.ones(1, 1, len(ids), len(ids), dtype=torch.bool).tril()
            output = encoder.get_submodule(spec.backbone)(**upload_tensors(kwargs, self._platform))
            if spec.pooled:
                embeddings["pooled_projections"] = output.pooler_output
                continue
            hidden = output.last_hidden_state[:, spec.prefix_tokens :].to(self._context.dtype)
            padding = spec.max_tokens - hidden.shape[1] if spec.padding == "zeros" else 0
            embeddings["encoder_hidden_states"] = F.pad(hidden, (0, 0, 0, padding))
        extra = self._arch.position_kwargs(rows, columns, embeddings["encoder_hidden_states"].shape[1])
        if inputs.distilled_scale is not None:
            extra["guidance"] = torch.tensor([inputs.distilled_scale], dtype=torch.float32)
        return embeddings | upload_tensors(extra, self._platform)

    def _predict(
        self, denoiser: Denoiser, latents: Tensor, timestep: Tensor, branches: list[_Conditioning], cfg_scale: float
    ) -> Tensor:
        """Return the velocity on the host, with classifier-free guidance if there is a negative branch."""
        hidden = self._platform.upload(latents.to(self._context.dtype))
        timestep = timestep[None].to(latents.dtype) / 1000 if self._arch.packed else timestep[None]
        timestep = self._platform.upload(timestep)
        velocity, *negative = (
            denoiser(hidden_states=hidden, timestep=timestep, **branch, return_dict=False)[0] for branch in branches
        )
        if negative:
            guided = negative[0] + cfg_scale * (velocity - negative[0])
            if self._arch.cfg_renorm:
                guided *= velocity.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True)
            velocity = guided
        return self._platform.download(velocity)()[0]


def make_scheduler(config: AdapterConfig, inputs: AdapterInputs) -> Any:
    """Return a new diffusers scheduler for one request, with its timesteps set."""
    scheduler_class = getattr(diffusers, config.scheduler_class)
    kwargs = dict(config.scheduler_config)
    if inputs.flow_shift is not None:
        name = "flow_shift" if scheduler_class is diffusers.UniPCMultistepScheduler else "shift"
        kwargs |= {name: inputs.flow_shift, "use_dynamic_shifting": False}
    if inputs.steps == 1:  # Stretching a single timestep to a terminal value divides by zero.
        kwargs["shift_terminal"] = None
    scheduler = scheduler_class.from_config(kwargs)
    if config.arch.packed:
        shifts, tokens = scheduler.config, config.latent_tokens(inputs.width, inputs.height, inputs.frames)
        fraction = (tokens - shifts.base_image_seq_len) / (shifts.max_image_seq_len - shifts.base_image_seq_len)
        mu = shifts.base_shift + (shifts.max_shift - shifts.base_shift) * fraction
        scheduler.set_timesteps(sigmas=np.linspace(1.0, 1 / inputs.steps, inputs.steps), mu=mu)
    else:
        scheduler.set_timesteps(inputs.steps)
    scheduler.set_begin_index(0)
    return scheduler
