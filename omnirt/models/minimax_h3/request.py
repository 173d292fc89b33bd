"""Holds a request to what H3 can do, before any work on a device."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import asdict, replace

from omnirt.config.schema import Limits
from omnirt.errors import InvalidRequestError
from omnirt.media.decoder import MediaDecoder
from omnirt.models.minimax_h3.inputs import FPS, SAMPLE_RATE, Anchor, H3Inputs, Task
from omnirt.models.minimax_h3.references import Preparation
from omnirt.models.minimax_h3.references_limits import Source, inspect
from omnirt.models.minimax_h3.request_sizes import Canvas, output_frames, output_size
from omnirt.pipelines.diffusion import ValidatedRequest
from omnirt.protocol.diffusion import DiffusionParams, OutputSpec
from omnirt.protocol.stage import Payload

__all__ = ["SERVED", "Canvas", "review"]

# What a server can do with the weights of one task, or of all.
SERVED: dict[str | None, tuple[Task, ...]] = {
    None: ("t2va", "fl2va", "ref2va"),
    "t2va": ("t2va",),
    "fl2va": ("t2va", "fl2va"),
    "ref2va": ("ref2va",),
}
_ANCHORS: dict[tuple[int, ...], tuple[Anchor, ...]] = {(0,): ("first",), (-1,): ("last",), (0, -1): ("first", "last")}
_USUAL_STEPS = 50
_MOST_STEPS = 200
_SHIFTS = (0.01, 100.0)  # Further out, neighbouring noise levels are the same float32.


@dataclass
class _Accepted(ValidatedRequest):
    output_spec: OutputSpec
    bare: H3Inputs  # without its media
    sources: list[Source]
    anchors: tuple[Anchor, ...]
    limits: Limits
    canvas: Canvas

    async def prepare_inputs(self) -> Payload:
        order = self.bare
        async with _decoder(self.limits) as decoder:
            preparation = Preparation(decoder, self.limits, self.canvas, order.frames)
            if order.task == "fl2va":
                anchored = list(zip(self.anchors, self.sources, strict=True))
                order = replace(order, keyframes=await preparation.keyframes(anchored, (order.width, order.height)))
            elif order.task == "ref2va":
                order = replace(order, references=await preparation.references(self.sources))
        return asdict(order)


async def review(brief: DiffusionParams, limits: Limits, canvas: Canvas, task: str | None) -> ValidatedRequest:
    """`task` is the one whose weights were loaded, if not all were."""
    _check_sampling(brief)
    frames, size = output_frames(brief), output_size(brief, canvas)
    if brief.task is not None:
        _check_served(brief.task, SERVED[task])
    async with _decoder(limits) as decoder:
        sources = await inspect(decoder, brief.attachments, limits)
    chosen = _task(brief, sources, SERVED[task])
    anchors = _anchors(brief.frame_indices, chosen, sources)
    if chosen == "fl2va":
        size = output_size(brief, canvas, (sources[0].found.width, sources[0].found.height))
    steps, sound = brief.num_inference_steps or _USUAL_STEPS, brief.generate_sound is not False
    shifts = brief.flow_shift, brief.audio_flow_shift
    bare = H3Inputs(chosen, brief.prompt, *size, frames, steps, *shifts, brief.step_cache, sound)
    output_spec = OutputSpec(*size, steps, frames, FPS, SAMPLE_RATE if sound else 0)
    return _Accepted(output_spec, bare, sources, anchors, limits, canvas)


def _decoder(limits: Limits) -> MediaDecoder:
    """Its children start in a fraction of a second and a video takes minutes, so none is kept between calls."""
    return MediaDecoder(max_children=2, timeout_s=limits.reference_timeout_s)


def _task(brief: DiffusionParams, sources: Sequence[Source], served: Sequence[Task]) -> Task:
    kinds = {source.found.kind for source in sources}
    by_default = len(sources) <= 2 and ("fl2va" in served or "ref2va" not in served)
    keyframes = kinds == {"image"} and (by_default or bool(brief.frame_indices))
    task = _check_served(brief.task or ("fl2va" if keyframes else "ref2va" if kinds else "t2va"), served)
    if task == "t2va" and sources:
        raise InvalidRequestError("the task t2va takes no media; leave out `task`", sources[0].attachment.param)
    if task != "t2va" and not sources:
        needs = "a first or last frame" if task == "fl2va" else "an image or a video"
        raise InvalidRequestError(f"{task} needs {needs} as `input_reference`", "task")
    if task == "ref2va" and kinds == {"audio"}:
        raise InvalidRequestError("audio cannot stand alone; add an image or a video", sources[0].attachment.param)
    for index, source in enumerate(sources):
        if task == "fl2va" and (index > 1 or source.found.kind != "image"):
            cause = "fl2va takes one or two images, the first and the last frame; for references, set `task` to ref2va"
            raise InvalidRequestError(cause, source.attachment.param)
    return task


def _check_served(name: str, served: Sequence[Task]) -> Task:
    for task in served:
        if task == name:
            return task
    if name not in SERVED[None]:
        raise InvalidRequestError(f"it must be one of {', '.join(SERVED[None])}", "task")
    cause = f"this request is {name}, and the server has loaded only {' and '.join(served)}"
    raise InvalidRequestError(cause, "task", "unsupported")


def _anchors(indices: tuple[int, ...] | None, task: Task, sources: Sequence[Source]) -> tuple[Anchor, ...]:
    if task != "fl2va":
        if indices:
            raise InvalidRequestError(f"it places the images of fl2va, and this request is {task}", "frame_indices")
        return ()
    anchors = _ANCHORS.get(tuple(indices or (0, -1)[: len(sources)]), ())
    if len(anchors) != len(sources):
        allowed = "[0] or [-1] for one image" if len(sources) == 1 else "[0, -1] for two images"
        raise InvalidRequestError(f"it must be {allowed}", "frame_indices")
    return anchors


def _check_sampling(brief: DiffusionParams) -> None:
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
