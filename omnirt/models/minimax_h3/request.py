"""Holds a request to what H3 can do, before any work on a device."""

from dataclasses import dataclass

from msgspec.structs import asdict

from omnirt.config.schema import Limits
from omnirt.errors import InvalidRequestError
from omnirt.models.diffusion.base import Brief, Commission, Outline
from omnirt.models.minimax_h3.order import FPS, SAMPLE_RATE, Order, Task
from omnirt.models.minimax_h3.request_sizes import Canvas, output_frames, output_size
from omnirt.runtime.messages import Payload

__all__ = ["SERVED", "Canvas", "review"]

# What a server can do with the weights of one task, or of all.
SERVED: dict[str | None, tuple[Task, ...]] = {
    None: ("t2va", "fl2va", "ref2va"),
    "t2va": ("t2va",),
    "fl2va": ("t2va", "fl2va"),
    "ref2va": ("ref2va",),
}
_USUAL_STEPS = 50
_MOST_STEPS = 200
_SHIFTS = (0.01, 100.0)  # Further out, neighbouring noise levels are the same float32.


@dataclass
class _Accepted(Commission):
    outline: Outline
    bare: Order

    async def order(self) -> Payload:
        return asdict(self.bare)


async def review(brief: Brief, limits: Limits, canvas: Canvas, task: str | None) -> Commission:
    """`task` is the one whose weights were loaded, if not all were."""
    _check_sampling(brief)
    frames, steps = output_frames(brief), brief.num_inference_steps or _USUAL_STEPS
    width, height = output_size(brief, canvas)
    if brief.attachments or brief.task not in (None, "t2va") or "t2va" not in SERVED[task]:
        raise InvalidRequestError("only t2va is served", "task")
    sound = brief.generate_sound is not False
    shifts = brief.flow_shift, brief.audio_flow_shift
    bare = Order("t2va", brief.prompt, width, height, frames, steps, *shifts, brief.step_cache, sound)
    return _Accepted(Outline(width, height, steps, frames, FPS, SAMPLE_RATE if sound else 0), bare)


def _check_sampling(brief: Brief) -> None:
    if not brief.prompt.strip():
        raise InvalidRequestError("it must not be empty", "prompt")
    if brief.negative_prompt:
        raise InvalidRequestError("MiniMax-H3 runs without guidance, so it has no use for one", "negative_prompt")
    for param, scale in (("guidance_scale", brief.guidance_scale), ("true_cfg_scale", brief.true_cfg_scale)):
        if scale not in (None, 1):
            raise InvalidRequestError("MiniMax-H3 runs without guidance; leave it out, or give 1", param)
    if brief.num_inference_steps is not None and not 1 <= brief.num_inference_steps <= _MOST_STEPS:
        raise InvalidRequestError(f"it must be from 1 to {_MOST_STEPS}", "num_inference_steps")
    for param, shift in (("flow_shift", brief.flow_shift), ("audio_flow_shift", brief.audio_flow_shift)):
        if shift is not None and not _SHIFTS[0] <= shift <= _SHIFTS[1]:
            raise InvalidRequestError(f"it must be from {_SHIFTS[0]:g} to {_SHIFTS[1]:g}", param)
