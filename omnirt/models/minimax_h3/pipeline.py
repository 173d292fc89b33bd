"""One rank's part of MiniMax-H3. diffusers' blocks pack its sequence, draw its noise and step it, on the host."""

import math
from collections.abc import Generator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from diffusers.modular_pipelines.minimax_h3 import modular_blocks_minimax_h3 as blocks
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import MiniMaxH3ModularPipeline
from torch import Tensor

from omnirt.models.common.diffusion.blocks import first_state, run_block
from omnirt.models.common.diffusion.denoiser import Denoiser
from omnirt.models.common.diffusion.step_cache import StepCache
from omnirt.models.minimax_h3.audio_vae import AudioVae
from omnirt.models.minimax_h3.dit import ADALN, DenoiseState
from omnirt.models.minimax_h3.inputs import SAMPLE_RATE, H3Inputs, Task
from omnirt.models.minimax_h3.parts import DITS, Parts
from omnirt.models.minimax_h3.text_encoder import TextEncoder
from omnirt.models.minimax_h3.video_vae import VideoVae
from omnirt.pipelines.diffusion import LoadContext
from omnirt.protocol.stage import Frames, OutputItem, Soundtrack
from omnirt.runner.denoising import DiffusionPipeline, StepIterator

_BLOCKS: Mapping[Task, Any] = {
    "t2va": blocks.MiniMaxH3CoreDenoiseStep,
    "fl2va": blocks.MiniMaxH3FL2VACoreDenoiseStep,
    "ref2va": blocks.MiniMaxH3Ref2VACoreDenoiseStep,
}


class Latents(NamedTuple):
    video: Tensor  # [1, channels, latent frames, height, width]
    audio: Tensor  # [2, channels, latents]


class _Components(MiniMaxH3ModularPipeline):  # type: ignore[misc]
    """What the blocks of one request work with."""

    min_duration, max_duration = 0, math.inf  # Its own limits leave out 4 s and 15 s, and the order has been reviewed.
    _execution_device = torch.device("cpu")

    def __init__(self, **components: Any) -> None:
        self.__dict__ = components


class H3Pipeline(DiffusionPipeline[H3Inputs]):
    inputs_type = H3Inputs

    def __init__(self, parts: Parts, studio: LoadContext) -> None:
        self._parts, self._studio = parts, studio
        left_out = [ADALN] if studio.diffusion_config.precompute else []
        self._dits = {name: Denoiser(dit, studio, left_out) for name, dit in parts.dits.items()}
        self._text = TextEncoder(parts.language, parts.vision, parts.presenter, parts.tokenizer, studio)
        self._vaes = {"vae": parts.vae.load(studio).module, "audio_vae": parts.audio_vae.load(studio).module}
        self._video = VideoVae(self._vaes["vae"], studio.platform, studio.mesh.vae)
        self._audio = AudioVae(self._vaes["audio_vae"], studio.platform)
        self._blocks = {task: kind() for task, kind in _BLOCKS.items()}

    def generate(self, order: H3Inputs, seed: int) -> StepIterator:
        latents = yield from self.denoise(order, seed)
        yield from self.develop(order, latents)

    def denoise(self, order: H3Inputs, seed: int) -> Generator[list[OutputItem], None, Latents]:
        diffusion_config, name = self._studio.diffusion_config, DITS[order.task]
        cached = diffusion_config.step_cache if order.step_cache is None else order.step_cache
        dit = DenoiseState(self._dits[name], self._studio.platform, StepCache() if cached else None)
        schedulers = self._parts.schedulers(order.flow_shift, order.audio_flow_shift)
        components = _Components(**{name: dit}, **self._vaes, **schedulers)
        reading = yield from self._text.read(order)
        yield []
        conditions = yield from self._conditions(order)
        state = first_state(
            self._blocks[order.task],
            prompt_embeds=reading.hidden,
            text_token_tags=torch.where(reading.pictured, components.video_tag, components.text_tag),
            width=order.width,
            height=order.height,
            num_frames=order.frames,
            num_inference_steps=order.steps + 1,  # It counts the last noise level, which needs no forward.
            generator=torch.Generator().manual_seed(seed),
            **conditions,
        )
        for label, block in self._blocks[order.task].sub_blocks.items():
            if label == "denoise" and diffusion_config.precompute:
                dit.precompute([levels for levels, _ in state.row_timestep_plan])
                yield []
            yield from run_block(block, components, state)
        return Latents(state.latents, state.audio_latents)

    def develop(self, order: H3Inputs, latents: Latents) -> StepIterator:
        mesh = self._studio.mesh
        if mesh.whole.rank >= mesh.vae.size:
            return
        if order.sound:
            yield [] if mesh.whole.rank else [Soundtrack(self._audio.decode(latents.audio), SAMPLE_RATE)]
        for clips in self._video.decode(latents.video):
            yield [Frames(clip) for clip in clips]

    def _conditions(self, order: H3Inputs) -> Generator[list[OutputItem], None, dict[str, Any]]:
        """The blocks' inputs that come from keyframes or references."""
        pictures, sounds = [], []
        for keyframe in order.keyframes:
            pictures.append((yield from self._video.encode(keyframe.pixels[None])))
        for reference in order.references:
            if reference.frames is not None:
                pictures.append((yield from self._video.encode(reference.frames)))
            if reference.sound is not None:
                sounds.append(self._audio.encode(reference.sound))
                yield []
        if order.task == "ref2va":
            kinds = [SimpleNamespace(kind=one.kind, has_audio=one.sound is not None) for one in order.references]
            return {"condition_latents": pictures, "audio_condition_latents": sounds, "normalized_references": kinds}
        anchors = tuple(keyframe.anchor for keyframe in order.keyframes)
        return {"condition_latents": pictures, "keyframe_anchors": anchors} if anchors else {}
