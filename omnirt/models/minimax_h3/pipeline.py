"""MiniMax-H3's pipeline. diffusers' modular blocks pack the sequence, sample noise and step the schedulers."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from diffusers.modular_pipelines import LoopSequentialPipelineBlocks, PipelineState
from diffusers.modular_pipelines.minimax_h3 import modular_blocks_minimax_h3 as h3_blocks
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import MiniMaxH3ModularPipeline
from torch import Tensor

from omnirt.device.platform import Platform
from omnirt.errors import EngineError
from omnirt.models.common.diffusion.denoiser import Denoiser, upload_tensors
from omnirt.models.common.diffusion.first_block_cache import FirstBlockCache, make_cache
from omnirt.models.minimax_h3.components import ADALN, DIT_SUBFOLDERS, H3Components
from omnirt.models.minimax_h3.inputs import SAMPLE_RATE, H3Inputs, H3Task
from omnirt.models.minimax_h3.text_encoder import H3TextEncoder
from omnirt.models.minimax_h3.vae import AudioVae, VideoVae
from omnirt.pipelines.diffusion import LoadContext
from omnirt.protocol.outputs import Frames, OutputItem, Progress, Soundtrack
from omnirt.runner.denoising import DiffusionModel, StepIterator

_BLOCKS: Mapping[H3Task, Any] = {
    "t2va": h3_blocks.MiniMaxH3CoreDenoiseStep,
    "fl2va": h3_blocks.MiniMaxH3FL2VACoreDenoiseStep,
    "ref2va": h3_blocks.MiniMaxH3Ref2VACoreDenoiseStep,
}


class H3Latents(NamedTuple):
    video: Tensor  # [1, channels, latent frames, height, width]
    audio: Tensor  # [2, channels, latents]


class H3Pipeline(DiffusionModel[H3Inputs]):
    """One rank's part of MiniMax-H3. The modular blocks run on the host, and only the models on the device."""

    inputs_type = H3Inputs

    def __init__(self, components: H3Components, context: LoadContext) -> None:
        self._components, self._context = components, context
        precomputed = [ADALN] if context.diffusion_config.precompute else []
        self._dits = {name: Denoiser(dit, context, precomputed) for name, dit in components.dits.items()}
        self._text_encoder = H3TextEncoder(
            components.language, components.vision, components.processor, components.tokenizer, context
        )
        self._vaes = {vae.subfolder: vae.load(context).module for vae in (components.vae, components.audio_vae)}
        self._video_vae = VideoVae(self._vaes["vae"], context.platform, context.mesh.vae)
        self._audio_vae = AudioVae(self._vaes["audio_vae"], context.platform)
        self._blocks = {task: blocks_class() for task, blocks_class in _BLOCKS.items()}

    def generate(self, inputs: H3Inputs, seed: int) -> StepIterator:
        latents = yield from self.denoise(inputs, seed)
        yield from self.decode(inputs, latents)

    def denoise(self, inputs: H3Inputs, seed: int) -> Generator[list[OutputItem], None, H3Latents]:
        """Encode the prompt and the media, and run the DiT."""
        config, name = self._context.diffusion_config, DIT_SUBFOLDERS[inputs.task]
        dit = DenoiseState(self._dits[name], self._context.platform, make_cache(inputs.step_cache, config))
        schedulers = self._components.make_schedulers(inputs.flow_shift, inputs.audio_flow_shift)
        components = _BlockComponents(**{name: dit}, **self._vaes, **schedulers)
        prompt = yield from self._text_encoder.encode(inputs)
        yield []
        conditions = yield from self._encode_media(inputs)
        state = _initial_state(
            self._blocks[inputs.task],
            prompt_embeds=prompt.hidden,
            text_token_tags=torch.where(prompt.is_vision, components.video_tag, components.text_tag),
            width=inputs.width,
            height=inputs.height,
            num_frames=inputs.frames,
            num_inference_steps=inputs.steps + 1,  # diffusers counts the final timestep, which has no forward pass.
            generator=torch.Generator().manual_seed(seed),
            **conditions,
        )
        for label, block in self._blocks[inputs.task].sub_blocks.items():
            if label == "denoise" and config.precompute:
                dit.precompute([timesteps for timesteps, _ in state.row_timestep_plan])
                yield []
            yield from _run_block(block, components, state)
        return H3Latents(state.latents, state.audio_latents)

    def decode(self, inputs: H3Inputs, latents: H3Latents) -> StepIterator:
        """Run the VAEs, on the ranks of the first VAE group."""
        mesh = self._context.mesh
        if mesh.world.rank >= mesh.vae.size:
            return
        if inputs.with_audio:
            yield [] if mesh.world.rank else [Soundtrack(self._audio_vae.decode(latents.audio), SAMPLE_RATE)]
        for clips in self._video_vae.decode(latents.video):
            yield [Frames(clip) for clip in clips]

    def _encode_media(self, inputs: H3Inputs) -> Generator[list[OutputItem], None, dict[str, Any]]:
        """Return the block inputs that come from keyframes or references."""
        video, audio = [], []
        for keyframe in inputs.keyframes:
            video.append((yield from self._video_vae.encode(keyframe.pixels[None])))
        for reference in inputs.references:
            if reference.frames is not None:
                video.append((yield from self._video_vae.encode(reference.frames)))
            if reference.audio is not None:
                audio.append(self._audio_vae.encode(reference.audio))
                yield []
        if inputs.task == "ref2va":
            kinds = [SimpleNamespace(kind=ref.kind, has_audio=ref.audio is not None) for ref in inputs.references]
            return {"condition_latents": video, "audio_condition_latents": audio, "normalized_references": kinds}
        anchors = tuple(keyframe.anchor for keyframe in inputs.keyframes)
        return {"condition_latents": video, "keyframe_anchors": anchors} if anchors else {}


class DenoiseState:
    """One request's view of the DiT, which the blocks call with host tensors and get host tensors from.

    Between steps, a request holds only its first-block cache on the device.
    """

    def __init__(self, dit: Denoiser, platform: Platform, cache: FirstBlockCache | None) -> None:
        self._dit, self._platform, self._cache = dit, platform, cache
        self._modulations: dict[str, Sequence[Tensor]] = {}  # by layer, then by step
        self._step = 0
        self.config = dit.config
        self.forward = dit.module.forward  # The blocks read its signature.

    def precompute(self, timesteps: Sequence[Tensor]) -> None:
        """Run the AdaLN layers for every step's timesteps, and keep their outputs on the host."""
        dit, platform = self._dit, self._platform
        embeddings = [dit.time_embedder(dit.time_proj(platform.upload(step))) for step in timesteps]

        def modulate(layer: Callable[[Tensor], tuple[Tensor, ...]]) -> Sequence[Tensor]:
            # One step at a time: a single batched matmul would round differently from a run without precompute.
            return platform.download(*(torch.stack(layer(embedding)) for embedding in embeddings))()

        self._modulations = dit.precompute(modulate)

    def __call__(self, position_ids: Tensor, **kwargs: Any) -> Sequence[Tensor]:
        kwargs["position_ids"] = position_ids.float()  # as the DiT itself does; not every device has float64
        kwargs = upload_tensors(kwargs, self._platform)
        outputs = {path: self._platform.upload(steps[self._step]).unbind() for path, steps in self._modulations.items()}
        self._step += 1
        with self._dit.step(self._cache, outputs):
            velocities = self._platform.download(*self._dit(**kwargs))()
        if not all(velocity.isfinite().all() for velocity in velocities):
            raise EngineError("MiniMax-H3 overflowed; try --dtype bfloat16 or float32")
        return velocities


class _BlockComponents(MiniMaxH3ModularPipeline):  # type: ignore[misc]
    """The `components` argument of the blocks, for one request."""

    min_duration, max_duration = 0, math.inf  # diffusers' limits exclude 4 s and 15 s, and we have checked ours.
    _execution_device = torch.device("cpu")

    def __init__(self, **components: Any) -> None:
        self.__dict__ = components


def _initial_state(blocks: Any, **inputs: Any) -> Any:
    """Return the `PipelineState` with which calling a modular pipeline would start `blocks`."""
    state = PipelineState()
    for param in blocks.inputs:
        if param.name in inputs:
            state.set(param.name, inputs.pop(param.name), param.kwargs_type)
        elif param.name is not None and param.name not in state.values and param.default is not None:
            state.set(param.name, param.default, param.kwargs_type)
    if inputs:
        raise TypeError(f"{type(blocks).__name__} takes no {', '.join(inputs)}")
    return state


def _run_block(block: Any, components: Any, state: Any) -> StepIterator:
    """Run a block on `state`. A loop block yields `Progress` after each timestep, so that it can be paused."""
    if isinstance(block, LoopSequentialPipelineBlocks):
        loop = block.get_block_state(state)
        for index, timestep in enumerate(loop.timesteps):
            with torch.no_grad():  # Never across a yield, where it would apply to whatever runs next.
                components, loop = block.loop_step(components, loop, i=index, t=timestep)
            yield [Progress(index + 1, len(loop.timesteps))]
        block.set_block_state(state, loop)
    else:
        with torch.no_grad():
            block(components, state)
        yield []
