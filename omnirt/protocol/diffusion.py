from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec import Struct

Medium = Literal["image", "video"]


@dataclass(frozen=True, slots=True)
class Attachment:
    """A file that came with a request. It is its sender's to remove, once the request has ended."""

    path: Path
    param: str  # what errors call it
    kind: Literal["image", "video", "audio"] | None = None  # None leaves that to its content
    start_s: float = 0.0


@dataclass(frozen=True, slots=True)
class DiffusionParams:
    """What a caller asked for, under the API's names. None leaves a choice to the model."""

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
    """What will be made."""

    width: int
    height: int
    steps: int
    frames: int = 1
    fps: float = 0.0
    sample_rate: int = 0  # of its sound, if it has any
