"""What H3's painter is asked for. Its media are at the size and rate at which the encoders read them."""

from typing import Literal

from msgspec import Struct
from torch import Tensor

Task = Literal["t2va", "fl2va", "ref2va"]
Anchor = Literal["first", "last"]

FPS = 24
SAMPLE_RATE = 32_000


class Keyframe(Struct, frozen=True, eq=False):
    anchor: Anchor
    pixels: Tensor  # [height, width, 3] uint8, of the video's size


class Reference(Struct, frozen=True, eq=False):
    kind: Literal["image", "video", "audio"]
    frames: Tensor | None = None  # [frames, height, width, 3] uint8; an image is one frame, and audio has none
    sound: Tensor | None = None  # [2, samples] float32; an image and a silent clip have none


class H3Inputs(Struct, frozen=True, eq=False):
    task: Task
    prompt: str
    width: int
    height: int
    frames: int  # 17n + 5
    steps: int  # forwards of the DiT
    flow_shift: float | None = None  # None: the checkpoint's
    audio_flow_shift: float | None = None
    step_cache: bool | None = None  # None: as the stage is arranged
    sound: bool = True  # without it, no `Soundtrack` is sent
    keyframes: list[Keyframe] = []  # of fl2va, the first before the last
    references: list[Reference] = []  # of ref2va, in the caller's order
