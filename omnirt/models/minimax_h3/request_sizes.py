"""The sizes and lengths that H3 works at."""

from msgspec import Struct
from msgspec.structs import replace

from omnirt.errors import InvalidRequestError
from omnirt.media.protocol import Size
from omnirt.models.common.diffusion.shapes import check_shape, ratio_of
from omnirt.models.minimax_h3.inputs import FPS
from omnirt.protocol.diffusion import DiffusionParams

_MULTIPLE = 32
_SECONDS = (4, 15)
FRAMES = (107, 362)
_USUAL_FRAMES = 124


class Canvas(Struct, frozen=True):
    """A checkpoint's sizes, under diffusers' names. The defaults are those of the released one."""

    canvas_short_edge: int = 768
    canvas_max_pixels: int = 768 * 1344
    reference_image_short_edge: int = 2048

    def video_size(self, width: float, height: float) -> Size:
        """Of the output, or of a reference video, that has this shape."""
        edge, ratio = self.canvas_short_edge, width / height
        width, height = (edge * ratio, edge) if ratio >= 1 else (edge, edge / ratio)
        scale = min(1.0, (self.canvas_max_pixels / (width * height)) ** 0.5)
        return _snapped(width * scale), _snapped(height * scale)

    def image_size(self, width: float, height: float) -> Size:
        scale = self.reference_image_short_edge / min(width, height)
        return _snapped(width * scale), _snapped(height * scale)


def output_size(brief: DiffusionParams, canvas: Canvas, usual: tuple[float, float] = (16, 9)) -> Size:
    """`usual` gives the shape when the caller does not."""
    canvas = _canvas_for(brief, canvas)
    if brief.width is None and brief.height is None:
        return canvas.video_size(ratio_of(brief.aspect_ratio) or usual[0] / usual[1], 1)
    if brief.width is None or brief.height is None:
        raise InvalidRequestError("give both width and height, or neither", "height" if brief.width else "width")
    asked = f"{brief.width}x{brief.height}"
    if min(brief.width, brief.height) < _MULTIPLE:
        raise InvalidRequestError(f"each side must be at least {_MULTIPLE}, and {asked} was asked for", "size")
    check_shape(brief.width, brief.height, brief.aspect_ratio)
    width, height = brief.width // _MULTIPLE * _MULTIPLE, brief.height // _MULTIPLE * _MULTIPLE
    if min(width, height) > canvas.canvas_short_edge or width * height > canvas.canvas_max_pixels:
        return canvas.video_size(brief.width, brief.height)
    return width, height


def _canvas_for(brief: DiffusionParams, canvas: Canvas) -> Canvas:
    """Up to the released model's edge, one that is beyond a smaller checkpoint's shrinks to it, as a size does."""
    edge, most = brief.short_edge, max(canvas.canvas_short_edge, Canvas().canvas_short_edge)
    if edge is not None and (edge % _MULTIPLE or edge > most):
        raise InvalidRequestError(f"it must be a multiple of {_MULTIPLE}, up to {most}", "short_edge")
    if edge is None or edge >= canvas.canvas_short_edge:
        return canvas
    if brief.width and brief.height and min(brief.width, brief.height) != edge:
        raise InvalidRequestError(f"it is not that of {brief.width}x{brief.height}; give only one", "short_edge")
    return replace(canvas, canvas_short_edge=edge)


def output_frames(brief: DiffusionParams) -> int:
    if brief.fps not in (None, FPS):
        raise InvalidRequestError(f"MiniMax-H3 makes {FPS} frames a second, and no other rate", "fps")
    frames = None if brief.num_frames is None else _whole_clips(brief.num_frames)
    if frames is not None and not FRAMES[0] <= frames <= FRAMES[1]:
        cause = f"rounded up to 17n+5 it must be from {FRAMES[0]} to {FRAMES[1]}, and it is {frames}"
        raise InvalidRequestError(cause, "num_frames")
    if brief.seconds is None:
        return frames or _USUAL_FRAMES
    if not _SECONDS[0] <= brief.seconds <= _SECONDS[1]:
        cause = f"MiniMax-H3 makes from {_SECONDS[0]} to {_SECONDS[1]} s, and {brief.seconds:g} s were asked for"
        raise InvalidRequestError(cause, "seconds")
    timed = _whole_clips(round(brief.seconds * FPS))
    if frames not in (None, timed):
        cause = f"{brief.seconds:g} s are {timed} frames, not {brief.num_frames}; give only one of the two"
        raise InvalidRequestError(cause, "num_frames")
    return timed


def _whole_clips(frames: int) -> int:
    return frames + (5 - frames) % 17


def _snapped(side: float) -> int:
    return max(1, round(side / _MULTIPLE)) * _MULTIPLE
