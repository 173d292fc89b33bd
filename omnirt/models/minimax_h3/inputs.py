"""The input of H3's pipeline, and the sizes and rates to which its media are converted."""

from typing import Literal

from msgspec import Struct
from torch import Tensor

H3Task = Literal["t2va", "fl2va", "ref2va"]  # video and audio from text, from first and last frames, from references
Anchor = Literal["first", "last"]

FPS = 24
SAMPLE_RATE = 32_000
SIZE_MULTIPLE = 32


class CanvasConfig(Struct, frozen=True):
    """A checkpoint's working resolutions, under diffusers' names. The defaults are the released model's."""

    canvas_short_edge: int = 768
    canvas_max_pixels: int = 768 * 1344
    reference_image_short_edge: int = 2048

    def video_size(self, width: float, height: float) -> tuple[int, int]:
        """Return the size of an output video or a reference video with this aspect ratio."""
        short, ratio = self.canvas_short_edge, width / height
        width, height = (short * ratio, short) if ratio >= 1 else (short, short / ratio)
        scale = min(1.0, (self.canvas_max_pixels / (width * height)) ** 0.5)
        return _round_side(width * scale), _round_side(height * scale)

    def image_size(self, width: float, height: float) -> tuple[int, int]:
        """Return the size of a reference image with this aspect ratio."""
        scale = self.reference_image_short_edge / min(width, height)
        return _round_side(width * scale), _round_side(height * scale)


def _round_side(side: float) -> int:
    return max(1, round(side / SIZE_MULTIPLE)) * SIZE_MULTIPLE


class Keyframe(Struct, frozen=True, eq=False):
    """The first or last frame of the video to generate."""

    anchor: Anchor
    pixels: Tensor  # [height, width, 3] uint8, at the video's size


class H3Reference(Struct, frozen=True, eq=False):
    """A decoded image, video or recording that conditions the generation."""

    kind: Literal["image", "video", "audio"]
    frames: Tensor | None = None  # [frames, height, width, 3] uint8; one frame for an image, None for audio
    audio: Tensor | None = None  # [2, samples] float32; None for an image or a silent video


class H3Inputs(Struct, frozen=True, eq=False):
    task: H3Task
    prompt: str
    width: int
    height: int
    frames: int  # 17n + 5
    steps: int  # forward passes of the DiT
    flow_shift: float | None = None  # None: the checkpoint's
    audio_flow_shift: float | None = None
    step_cache: bool | None = None  # None: the stage's setting
    with_audio: bool = True  # whether a `Soundtrack` is sent
    keyframes: list[Keyframe] = []  # for fl2va, the first before the last
    references: list[H3Reference] = []  # for ref2va, in the request's order
