"""Validates and tokenizes a request in the front end, so that a bad one is rejected before it is queued."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Struct

from omnirt.errors import InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.common.diffusion import validation
from omnirt.models.diffusers_adapter.architectures import PipelineArchitecture, TextEncoderSpec
from omnirt.models.diffusers_adapter.components import FRAMES_PER_LATENT, PATCH, AdapterConfig
from omnirt.pipelines.diffusion import ValidatedRequest
from omnirt.protocol.diffusion import DiffusionParams, OutputSpec
from omnirt.protocol.payload import Payload, to_payload
from omnirt.text.prompt_tokenizer import PromptTokenizer

PromptIds = list[list[int]]  # token ids for each text encoder

_SIZE_MULTIPLE = 16
_RANGES = {
    "num_inference_steps": validation.STEPS_RANGE,
    "guidance_scale": (0, 100),
    "true_cfg_scale": (0, 100),
    "flow_shift": validation.FLOW_SHIFT_RANGE,
    "fps": (1, 60),
}


class AdapterInputs(Struct, frozen=True):
    """The input of `AdapterPipeline`, with every default resolved except the last two."""

    prompt: PromptIds
    negative_prompt: PromptIds | None  # None: no classifier-free guidance
    width: int
    height: int
    frames: int
    steps: int
    cfg_scale: float
    distilled_scale: float | None
    flow_shift: float | None  # None: the checkpoint's
    step_cache: bool | None  # None: the stage's setting


@dataclass
class _AdapterRequest(ValidatedRequest):
    output_spec: OutputSpec
    inputs: AdapterInputs

    async def prepare_inputs(self) -> Payload:
        return to_payload(self.inputs)


class _EncoderTokenizer:
    def __init__(self, checkpoint: Checkpoint, config: AdapterConfig, encoder: TextEncoderSpec) -> None:
        self._encoder, self._model_name = encoder, config.arch.name
        subfolder = encoder.tokenizer_subfolder
        tokenizer = checkpoint.tokenizer_in(f"{subfolder}/", config.tokenizer_classes[subfolder])
        backend, self._pad_id = tokenizer.backend_tokenizer, tokenizer.pad_token_id
        # Without a chat template, a non-special added token is meant for users, as in textual inversion.
        words = [token.content for token in backend.get_added_tokens_decoder().values() if not token.special]
        self._tokenizer = PromptTokenizer(backend, allowed=words if encoder.template == "{}" else ())
        probe = backend.encode("a")  # shows the special tokens that go around a text
        text = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self._prefix, self._suffix = probe.ids[: text[0]], probe.ids[text[-1] + 1 :]

    def encode(self, text: str, param: str) -> list[int]:
        # We truncate and pad by hand: the tokenizer would remember those settings, and threads share it.
        encoder = self._encoder
        ids = [*self._prefix, *self._tokenizer.encode(self._tokenizer.format(encoder.template, text)), *self._suffix]
        if (count := len(ids) - encoder.prefix_tokens) > encoder.max_tokens:
            if not encoder.pooled:
                cause = f"it has {count} tokens, and {self._model_name} takes at most {encoder.max_tokens}; shorten it"
                raise InvalidRequestError(cause, param)
            del ids[encoder.max_tokens - 1 : -1]
        return ids + [self._pad_id] * (encoder.max_tokens - len(ids) if encoder.padding == "tokens" else 0)


class AdapterProcessor:
    """Tokenizes a prompt for each of the pipeline's text encoders."""

    def __init__(self, checkpoint: Checkpoint, config: AdapterConfig) -> None:
        self._tokenizers = [_EncoderTokenizer(checkpoint, config, encoder) for encoder in config.arch.text_encoders]
        self._clean: Callable[[str], str] = str
        if any(encoder.cleans_prompt for encoder in config.arch.text_encoders):
            from diffusers.pipelines.wan.pipeline_wan import prompt_clean

            self._clean = prompt_clean

    def encode(self, text: str, param: str) -> PromptIds:
        text = self._clean(text)
        return [tokenizer.encode(text, param) for tokenizer in self._tokenizers]


def validate_request(params: DiffusionParams, config: AdapterConfig, processor: AdapterProcessor) -> ValidatedRequest:
    arch = config.arch
    validation.check_prompt(params)
    _reject_unsupported(params, arch)
    validation.check_ranges(params, _RANGES)
    width, height = _resolve_size(params, config)
    fps, steps = params.fps or arch.fps, params.num_inference_steps or arch.steps
    frames = _resolve_frames(params, config, width, height, fps)
    cfg_scale, distilled_scale = _resolve_cfg_scale(params, arch), _resolve_distilled_scale(params, arch)
    prompt, negative = processor.encode(params.prompt, "prompt"), None
    if cfg_scale > 1:
        text = arch.default_negative_prompt if params.negative_prompt is None else params.negative_prompt
        negative = processor.encode(text, "negative_prompt")
    inputs = AdapterInputs(
        prompt, negative, width, height, frames, steps, cfg_scale, distilled_scale, params.flow_shift, params.step_cache
    )
    return _AdapterRequest(OutputSpec(width, height, steps, frames, fps), inputs)


def _reject_unsupported(params: DiffusionParams, arch: PipelineArchitecture) -> None:
    if params.attachments:
        raise InvalidRequestError(f"{arch.name} is served from text alone", params.attachments[0].param, "unsupported")
    unsupported = dict.fromkeys(("task", "frame_indices"), "is served from text alone")
    unsupported |= {"audio_flow_shift": "generates no audio", "short_edge": "takes a `size` instead"}
    if params.generate_sound:
        unsupported |= {"generate_sound": "generates no audio"}
    if arch.medium == "image":
        unsupported |= dict.fromkeys(("seconds", "num_frames", "fps"), "generates still images")
    for param, cause in unsupported.items():
        if getattr(params, param) is not None:
            raise InvalidRequestError(f"{arch.name} {cause}; leave it out", param, "unsupported")


def _resolve_size(params: DiffusionParams, config: AdapterConfig) -> tuple[int, int]:
    arch, patch = config.arch, config.vae_scale * PATCH
    ratio = validation.parse_aspect_ratio(params.aspect_ratio)
    size = validation.requested_size(params)
    if size is None:
        if ratio is None:
            return arch.width, arch.height
        rows = max(1, round(math.sqrt(arch.width * arch.height / ratio) / patch))  # for the default area
        columns = min(round(rows * ratio), arch.max_pixels // patch**2 // rows)
        return max(1, columns) * patch, rows * patch
    width, height = size
    if min(size) < patch or width % _SIZE_MULTIPLE or height % _SIZE_MULTIPLE:
        nearest = "x".join(str(max(patch, side // _SIZE_MULTIPLE * _SIZE_MULTIPLE)) for side in size)
        cause = f"each side must be a multiple of {_SIZE_MULTIPLE}, from {patch} up"
        raise InvalidRequestError(f"{cause}: {nearest}, for example, but not {width}x{height}", "size")
    if width * height > arch.max_pixels:
        cause = f"{arch.name} is served up to {arch.max_pixels:,} pixels, and {width}x{height} has {width * height:,}"
        raise InvalidRequestError(cause, "size")
    validation.check_shape(width, height, params.aspect_ratio)
    return width // patch * patch, height // patch * patch  # Wan2.2-TI2V-5B's 720p is 1280x704.


def _resolve_frames(params: DiffusionParams, config: AdapterConfig, width: int, height: int, fps: float) -> int:
    arch = config.arch
    max_latent_frames = arch.max_latent_tokens // config.latent_tokens(width, height, 1)
    limit = min(round(arch.max_seconds * arch.fps), (max_latent_frames - 1) * FRAMES_PER_LATENT) + 1
    frames: dict[str, int] = {}
    for param, count in (("seconds", params.seconds and params.seconds * fps), ("num_frames", params.num_frames)):
        if count is None:
            continue
        if not 0.5 < count < limit + FRAMES_PER_LATENT - 1.5:
            cause = f"{arch.name} generates from 1 to {limit} frames, which is {(limit - 1) / fps:.3g} s"
            raise InvalidRequestError(f"at {width}x{height} {cause}", param)
        frames[param] = round(count) // FRAMES_PER_LATENT * FRAMES_PER_LATENT + 1  # as diffusers rounds
    if len(set(frames.values())) > 1:
        raise validation.length_conflict(params, frames["seconds"])
    return next(iter(frames.values()), arch.frames)


def _resolve_cfg_scale(params: DiffusionParams, arch: PipelineArchitecture) -> float:
    """Return the scale of classifier-free guidance, which is 1 for none."""
    param = arch.cfg_param
    if param != "true_cfg_scale" and params.true_cfg_scale is not None:
        raise InvalidRequestError(f"{arch.name} takes `{param}` instead", "true_cfg_scale", "unsupported")
    scale: float | None = getattr(params, param)
    if scale is None:
        scale = arch.cfg_scale if arch.cfg_by_default or params.negative_prompt is not None else 1.0
    if 0 < scale < 1:
        raise InvalidRequestError("it must be above 1 for guidance, or 0 or 1 for none", param)
    if scale <= 1 and (params.negative_prompt or "").strip():
        raise InvalidRequestError(f"{arch.name} uses it only with `{param}` above 1", "negative_prompt")
    return max(scale, 1.0)


def _resolve_distilled_scale(params: DiffusionParams, arch: PipelineArchitecture) -> float | None:
    if arch.distilled_scale is not None:
        return arch.distilled_scale if params.guidance_scale is None else params.guidance_scale
    if arch.cfg_param != "guidance_scale" and params.guidance_scale not in (None, 0, 1):
        cause = f"this {arch.name} has no distilled guidance; give `{arch.cfg_param}` instead"
        raise InvalidRequestError(cause, "guidance_scale", "unsupported")
    return None
