"""Holds a request to what a family can do. What it cannot honour is refused by name."""

import math
from dataclasses import dataclass

from msgspec.structs import asdict

from omnirt.errors import InvalidRequestError
from omnirt.models.common.diffusion.shapes import check_shape, ratio_of
from omnirt.models.diffusers_adapter.families import Family
from omnirt.models.diffusers_adapter.inputs import AdapterInputs
from omnirt.models.diffusers_adapter.layout import FRAMES_A_LATENT, PATCH, Layout
from omnirt.models.diffusers_adapter.prompts import Prompter
from omnirt.pipelines.diffusion import ValidatedRequest
from omnirt.protocol.diffusion import DiffusionParams, OutputSpec
from omnirt.protocol.stage import Payload

_MULTIPLE = 16
_RANGES = {
    "num_inference_steps": (1, 200),
    "guidance_scale": (0, 100),
    "true_cfg_scale": (0, 100),
    "flow_shift": (0.01, 100),
    "fps": (1, 60),
}


@dataclass
class _Accepted(ValidatedRequest):
    output_spec: OutputSpec
    whole: AdapterInputs

    async def prepare_inputs(self) -> Payload:
        return asdict(self.whole)


def review(brief: DiffusionParams, layout: Layout, prompter: Prompter) -> ValidatedRequest:
    family = layout.family
    _check_fields(brief, family)
    width, height = _size(brief, layout)
    fps, steps = brief.fps or family.fps, brief.num_inference_steps or family.steps
    frames = _frames(brief, fps, most_frames(layout, width, height), layout, f"{width}x{height}")
    scale, distilled = _scale(brief, family), _distilled_scale(brief, family)
    prompt, negative = prompter.tokens(brief.prompt, "prompt"), None
    if scale > 1:
        text = family.blank if brief.negative_prompt is None else brief.negative_prompt
        negative = prompter.tokens(text, "negative_prompt")
    order = AdapterInputs(
        prompt, negative, width, height, frames, steps, scale, distilled, brief.flow_shift, brief.step_cache
    )
    return _Accepted(OutputSpec(width, height, steps, frames, fps), order)


def most_frames(layout: Layout, width: int, height: int) -> int:
    family = layout.family
    latents = family.most_rows // layout.rows(width, height, 1)
    return min(round(family.most_seconds * family.fps), (latents - 1) * FRAMES_A_LATENT) + 1


def _check_fields(brief: DiffusionParams, family: Family) -> None:
    if not brief.prompt.strip():
        raise InvalidRequestError("it must not be empty", "prompt")
    for attachment in brief.attachments:
        raise InvalidRequestError(f"{family.name} is served from text alone", attachment.param, "unsupported")
    lacking = dict.fromkeys(("task", "frame_indices"), "is served from text alone")
    lacking |= {"audio_flow_shift": "makes no sound", "short_edge": "takes a `size` instead"}
    if brief.generate_sound:
        lacking |= {"generate_sound": "makes no sound"}
    if family.medium == "image":
        lacking |= dict.fromkeys(("seconds", "num_frames", "fps"), "makes still pictures")
    for param, cause in lacking.items():
        if getattr(brief, param) is not None:
            raise InvalidRequestError(f"{family.name} {cause}; leave it out", param, "unsupported")
    for param, (least, most) in _RANGES.items():
        if (value := getattr(brief, param)) is not None and not least <= value <= most:
            raise InvalidRequestError(f"it must be from {least} to {most}", param)


def _size(brief: DiffusionParams, layout: Layout) -> tuple[int, int]:
    family, ratio, patch = layout.family, ratio_of(brief.aspect_ratio), layout.scale * PATCH
    width, height = brief.width, brief.height
    if width is None and height is None:
        if ratio is None:
            return family.width, family.height
        edge = math.sqrt(family.width * family.height / ratio)
        down = max(1, round(edge / patch))
        across = min(round(down * ratio), family.most_pixels // patch**2 // down)
        return max(1, across) * patch, down * patch
    if width is None or height is None:
        raise InvalidRequestError("give both width and height, or neither", "width" if width is None else "height")
    asked = f"{width}x{height}"
    if min(width, height) < patch or width % _MULTIPLE or height % _MULTIPLE:
        near = "x".join(str(max(patch, side // _MULTIPLE * _MULTIPLE)) for side in (width, height))
        cause = f"each side must be a multiple of {_MULTIPLE}, from {patch} up: {near}, for example, but not {asked}"
        raise InvalidRequestError(cause, "size")
    if width * height > family.most_pixels:
        cause = f"{family.name} is served up to {family.most_pixels:,} pixels, and {asked} has {width * height:,}"
        raise InvalidRequestError(cause, "size")
    check_shape(width, height, brief.aspect_ratio)
    return width // patch * patch, height // patch * patch  # Wan2.2-TI2V-5B's 720p is 1280x704.


def _frames(brief: DiffusionParams, fps: float, most: int, layout: Layout, size: str) -> int:
    asked: dict[str, int] = {}
    for param, count in (("seconds", brief.seconds and brief.seconds * fps), ("num_frames", brief.num_frames)):
        if count is None:
            continue
        if not 0.5 < count < most + FRAMES_A_LATENT - 1.5:
            cause = f"at {size} {layout.family.name} makes from 1 to {most} frames, which is {(most - 1) / fps:.3g} s"
            raise InvalidRequestError(cause, param)
        asked[param] = round(count) // FRAMES_A_LATENT * FRAMES_A_LATENT + 1  # as diffusers rounds
    if len(set(asked.values())) > 1:
        cause = f"{brief.seconds:g} s are {asked['seconds']} frames, not {brief.num_frames}; give only one of the two"
        raise InvalidRequestError(cause, "num_frames")
    return next(iter(asked.values()), layout.family.frames)


def _scale(brief: DiffusionParams, family: Family) -> float:
    """Of classifier-free guidance; 1 is without."""
    param = family.scale_param
    if param != "true_cfg_scale" and brief.true_cfg_scale is not None:
        raise InvalidRequestError(f"{family.name} takes `{param}` instead", "true_cfg_scale", "unsupported")
    scale: float | None = getattr(brief, param)
    if scale is None:
        scale = family.scale if family.guides_unasked or brief.negative_prompt is not None else 1.0
    if 0 < scale < 1:
        raise InvalidRequestError("it must be above 1 for guidance, or 0 or 1 for none", param)
    if scale <= 1 and (brief.negative_prompt or "").strip():
        raise InvalidRequestError(f"{family.name} reads it only with `{param}` above 1", "negative_prompt")
    return max(scale, 1.0)


def _distilled_scale(brief: DiffusionParams, family: Family) -> float | None:
    if family.distilled_scale is not None:
        return family.distilled_scale if brief.guidance_scale is None else brief.guidance_scale
    if family.scale_param != "guidance_scale" and brief.guidance_scale not in (None, 0, 1):
        cause = f"this {family.name} has no distilled guidance; give `{family.scale_param}` instead"
        raise InvalidRequestError(cause, "guidance_scale", "unsupported")
    return None
