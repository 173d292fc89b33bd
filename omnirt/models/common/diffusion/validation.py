"""The checks of a request's parameters that all image and video models make."""

import re
from collections.abc import Mapping

from omnirt.errors import InvalidRequestError
from omnirt.protocol.diffusion import DiffusionParams

MAX_ASPECT = 4  # the long side over the short one
STEPS_RANGE = (1, 200)
FLOW_SHIFT_RANGE = (0.01, 100)  # Beyond it, neighbouring timesteps are equal in float32.
_RATIO = re.compile(r"(\d{1,5}(?:\.\d{1,5})?):(\d{1,5}(?:\.\d{1,5})?)")
# Clients send a size together with the nearest common aspect ratio, and those are 30% apart.
_RATIO_TOLERANCE = 1.15


def check_prompt(params: DiffusionParams) -> None:
    if not params.prompt.strip():
        raise InvalidRequestError("it must not be empty", "prompt")


def check_ranges(params: DiffusionParams, ranges: Mapping[str, tuple[float, float]]) -> None:
    """Check each parameter that is set against its inclusive range."""
    for param, (low, high) in ranges.items():
        value = getattr(params, param)
        if value is not None and not low <= value <= high:
            raise InvalidRequestError(f"it must be from {low} to {high}", param)


def requested_size(params: DiffusionParams) -> tuple[int, int] | None:
    """Return the width and height, or None if the request gives neither."""
    if params.width is None and params.height is None:
        return None
    if params.width is None or params.height is None:
        missing = "width" if params.width is None else "height"
        raise InvalidRequestError("give both width and height, or neither", missing)
    return params.width, params.height


def length_conflict(params: DiffusionParams, frames: int) -> InvalidRequestError:
    """Return the error for a request whose `seconds`, which come to `frames`, contradict its `num_frames`."""
    cause = f"{params.seconds:g} s are {frames} frames, not {params.num_frames}; give only one of the two"
    return InvalidRequestError(cause, "num_frames")


def parse_aspect_ratio(aspect_ratio: str | None) -> float | None:
    """Return width over height, or None if the request leaves it to the model."""
    if aspect_ratio in (None, "auto", "adaptive"):
        return None
    match = _RATIO.fullmatch(str(aspect_ratio).replace(" ", ""))
    if not match:
        raise InvalidRequestError("it must be width:height, such as 16:9", "aspect_ratio")
    width, height = map(float, match.groups())
    _check_aspect(width, height, match[0], "aspect_ratio")
    return width / height


def check_shape(width: int, height: int, aspect_ratio: str | None) -> None:
    """Reject a size that is too elongated, or that contradicts `aspect_ratio`."""
    size = f"{width}x{height}"
    _check_aspect(width, height, size, "size")
    ratio = parse_aspect_ratio(aspect_ratio)
    if ratio and not 1 / _RATIO_TOLERANCE < width / height / ratio < _RATIO_TOLERANCE:
        raise InvalidRequestError(f"{aspect_ratio} is not the shape of {size}; give only one", "aspect_ratio")


def _check_aspect(width: float, height: float, text: str, param: str) -> None:
    if not 0 < max(width, height) <= MAX_ASPECT * min(width, height):
        raise InvalidRequestError(f"the shape must be from 1:{MAX_ASPECT} to {MAX_ASPECT}:1, and {text} is not", param)
