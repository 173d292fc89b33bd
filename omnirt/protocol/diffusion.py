"""The parameters of an image or video request, and the shape of its output."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec import Struct

Medium = Literal["image", "video"]


@dataclass(frozen=True, slots=True)
class Attachment:
    """An input file of a request. The caller deletes it once the request has ended."""

    path: Path
    param: str  # the request parameter that errors name
    kind: Literal["image", "video", "audio"] | None = None  # None: detect it from the content
    start_s: float = 0.0


@dataclass(frozen=True, slots=True)
class DiffusionParams:
    """A request's parameters; None means the model's default. Video jobs are stored under these field names."""

    prompt: str
    negative_prompt: str | None = None
    width: int | None = None
    height: int | None = None
    aspect_ratio: str | None = None
    short_edge: int | None = None
    seconds: float | None = None
    num_frames: int | None = None
    fps: float | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    true_cfg_scale: float | None = None
    flow_shift: float | None = None
    audio_flow_shift: float | None = None
    generate_sound: bool | None = None
    task: str | None = None
    frame_indices: tuple[int, ...] | None = None
    step_cache: bool | None = None  # None: as the stage's `cache_backend` says
    attachments: Sequence[Attachment] = ()


class OutputSpec(Struct, frozen=True):
    """The size and length of the image or video that a request will produce."""

    width: int
    height: int
    steps: int
    frames: int = 1
    fps: float = 0.0
    sample_rate: int = 0  # 0 without audio
