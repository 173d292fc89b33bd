"""Validates a request in the front end, and resolves its task, size and length."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from omnirt.config.schema import Limits
from omnirt.errors import InvalidRequestError
from omnirt.media.decoder import MediaDecoder
from omnirt.models.common.diffusion import validation
from omnirt.models.minimax_h3.inputs import FPS, SAMPLE_RATE, SIZE_MULTIPLE, Anchor, CanvasConfig, H3Inputs, H3Task
from omnirt.models.minimax_h3.references import ProbedFile, ReferenceLoader, probe_files
from omnirt.pipelines.diffusion import ValidatedRequest
from omnirt.protocol.diffusion import DiffusionParams, OutputSpec
from omnirt.protocol.payload import Payload, to_payload

# The tasks that a server can run, by the task whose weights it has loaded (None: all weights).
SERVED_TASKS: dict[str | None, tuple[H3Task, ...]] = {
    None: ("t2va", "fl2va", "ref2va"),
    "t2va": ("t2va",),
    "fl2va": ("t2va", "fl2va"),
    "ref2va": ("ref2va",),
}
_ANCHORS: dict[tuple[int, ...], tuple[Anchor, ...]] = {(0,): ("first",), (-1,): ("last",), (0, -1): ("first", "last")}
_DEFAULT_STEPS = 50
_MIN_SECONDS, _MAX_SECONDS = 4, 15
_MIN_FRAMES, _DEFAULT_FRAMES, MAX_FRAMES = 107, 124, 362
_RANGES = {
    "num_inference_steps": validation.STEPS_RANGE,
    "flow_shift": validation.FLOW_SHIFT_RANGE,
    "audio_flow_shift": validation.FLOW_SHIFT_RANGE,
}


@dataclass
class _H3Request(ValidatedRequest):
    output_spec: OutputSpec
    inputs: H3Inputs  # without media
    files: list[ProbedFile]
    anchors: tuple[Anchor, ...]
    limits: Limits
    canvas: CanvasConfig

    async def prepare_inputs(self) -> Payload:
        inputs = self.inputs
        async with _make_decoder(self.limits) as decoder:
            loader = ReferenceLoader(decoder, self.limits, self.canvas, inputs.frames)
            if inputs.task == "fl2va":
                anchored = list(zip(self.anchors, self.files, strict=True))
                inputs = replace(inputs, keyframes=await loader.load_keyframes(anchored, (inputs.width, inputs.height)))
            elif inputs.task == "ref2va":
                inputs = replace(inputs, references=await loader.load_references(self.files))
        return to_payload(inputs)


async def validate_request(
    params: DiffusionParams, limits: Limits, canvas: CanvasConfig, loaded_task: str | None
) -> ValidatedRequest:
    """`loaded_task` is the task whose weights are loaded, or None if all are."""
    validation.check_prompt(params)
    _reject_guidance(params)
    validation.check_ranges(params, _RANGES)
    frames, size = _resolve_frames(params), _resolve_size(params, canvas)
    if params.task is not None:  # before the files are probed, which is slower
        _check_served(params.task, SERVED_TASKS[loaded_task])
    async with _make_decoder(limits) as decoder:
        files = await probe_files(decoder, params.attachments, limits)
    task = _resolve_task(params, files, SERVED_TASKS[loaded_task])
    anchors = _resolve_anchors(params.frame_indices, task, files)
    if task == "fl2va":
        size = _resolve_size(params, canvas, files[0].info.width / files[0].info.height)
    steps, with_audio = params.num_inference_steps or _DEFAULT_STEPS, params.generate_sound is not False
    shifts = params.flow_shift, params.audio_flow_shift
    inputs = H3Inputs(task, params.prompt, *size, frames, steps, *shifts, params.step_cache, with_audio)
    output_spec = OutputSpec(*size, steps, frames, FPS, SAMPLE_RATE if with_audio else 0)
    return _H3Request(output_spec, inputs, files, anchors, limits, canvas)


def _make_decoder(limits: Limits) -> MediaDecoder:
    """Decoder processes start in under a second and a video takes minutes, so none is kept between uses."""
    return MediaDecoder(max_children=2, timeout_s=limits.reference_timeout_s)


def _reject_guidance(params: DiffusionParams) -> None:
    if params.negative_prompt:
        raise InvalidRequestError("MiniMax-H3 runs without guidance, so it has no use for one", "negative_prompt")
    for param in ("guidance_scale", "true_cfg_scale"):
        if getattr(params, param) not in (None, 1):
            raise InvalidRequestError("MiniMax-H3 runs without guidance; leave it out, or give 1", param)


def _resolve_task(params: DiffusionParams, files: Sequence[ProbedFile], served: Sequence[H3Task]) -> H3Task:
    kinds = {file.info.kind for file in files}
    prefers_keyframes = len(files) <= 2 and ("fl2va" in served or "ref2va" not in served)
    if kinds == {"image"} and (prefers_keyframes or params.frame_indices):
        implied = "fl2va"
    else:
        implied = "ref2va" if files else "t2va"
    task = _check_served(params.task or implied, served)
    if task == "t2va" and files:
        raise InvalidRequestError("the task t2va takes no media; leave out `task`", files[0].attachment.param)
    if task != "t2va" and not files:
        needs = "a first or last frame" if task == "fl2va" else "an image or a video"
        raise InvalidRequestError(f"{task} needs {needs} as `input_reference`", "task")
    if task == "ref2va" and kinds == {"audio"}:
        raise InvalidRequestError("audio cannot stand alone; add an image or a video", files[0].attachment.param)
    for index, file in enumerate(files):
        if task == "fl2va" and (index > 1 or file.info.kind != "image"):
            cause = "fl2va takes one or two images, the first and the last frame; for references, set `task` to ref2va"
            raise InvalidRequestError(cause, file.attachment.param)
    return task


def _check_served(name: str, served: Sequence[H3Task]) -> H3Task:
    for task in served:
        if task == name:
            return task
    if name not in SERVED_TASKS[None]:
        raise InvalidRequestError(f"it must be one of {', '.join(SERVED_TASKS[None])}", "task")
    cause = f"this request is {name}, and the server has loaded only {' and '.join(served)}"
    raise InvalidRequestError(cause, "task", "unsupported")


def _resolve_anchors(indices: tuple[int, ...] | None, task: H3Task, files: Sequence[ProbedFile]) -> tuple[Anchor, ...]:
    if task != "fl2va":
        if indices:
            raise InvalidRequestError(f"it places the images of fl2va, and this request is {task}", "frame_indices")
        return ()
    anchors = _ANCHORS.get(tuple(indices or (0, -1)[: len(files)]), ())
    if len(anchors) != len(files):
        allowed = "[0] or [-1] for one image" if len(files) == 1 else "[0, -1] for two images"
        raise InvalidRequestError(f"it must be {allowed}", "frame_indices")
    return anchors


def _resolve_size(params: DiffusionParams, canvas: CanvasConfig, default_ratio: float = 16 / 9) -> tuple[int, int]:
    canvas = _apply_short_edge(params, canvas)
    size = validation.requested_size(params)
    if size is None:
        return canvas.video_size(validation.parse_aspect_ratio(params.aspect_ratio) or default_ratio, 1)
    if min(size) < SIZE_MULTIPLE:
        raise InvalidRequestError(f"each side must be at least {SIZE_MULTIPLE}, and it is {size[0]}x{size[1]}", "size")
    validation.check_shape(*size, params.aspect_ratio)
    width, height = (side // SIZE_MULTIPLE * SIZE_MULTIPLE for side in size)
    if min(width, height) > canvas.canvas_short_edge or width * height > canvas.canvas_max_pixels:
        return canvas.video_size(*size)
    return width, height


def _apply_short_edge(params: DiffusionParams, canvas: CanvasConfig) -> CanvasConfig:
    """Any value up to the released model's is valid. A smaller checkpoint clamps it, as it does a size."""
    short_edge, limit = params.short_edge, max(canvas.canvas_short_edge, CanvasConfig().canvas_short_edge)
    if short_edge is not None and (short_edge % SIZE_MULTIPLE or short_edge > limit):
        raise InvalidRequestError(f"it must be a multiple of {SIZE_MULTIPLE}, up to {limit}", "short_edge")
    if short_edge is None or short_edge >= canvas.canvas_short_edge:
        return canvas
    if params.width and params.height and min(params.width, params.height) != short_edge:
        raise InvalidRequestError(f"it is not that of {params.width}x{params.height}; give only one", "short_edge")
    return replace(canvas, canvas_short_edge=short_edge)


def _resolve_frames(params: DiffusionParams) -> int:
    if params.fps not in (None, FPS):
        raise InvalidRequestError(f"MiniMax-H3 generates only {FPS} frames a second", "fps")
    frames = None if params.num_frames is None else _round_up_frames(params.num_frames)
    if frames is not None and not _MIN_FRAMES <= frames <= MAX_FRAMES:
        cause = f"rounded up to 17n+5 it must be from {_MIN_FRAMES} to {MAX_FRAMES}, and it is {frames}"
        raise InvalidRequestError(cause, "num_frames")
    if params.seconds is None:
        return frames or _DEFAULT_FRAMES
    if not _MIN_SECONDS <= params.seconds <= _MAX_SECONDS:
        cause = f"MiniMax-H3 generates from {_MIN_SECONDS} to {_MAX_SECONDS} s, not {params.seconds:g} s"
        raise InvalidRequestError(cause, "seconds")
    from_seconds = _round_up_frames(round(params.seconds * FPS))
    if frames not in (None, from_seconds):
        raise validation.length_conflict(params, from_seconds)
    return from_seconds


def _round_up_frames(frames: int) -> int:
    """The VAE works on 17n + 5 frames."""
    return frames + (5 - frames) % 17
