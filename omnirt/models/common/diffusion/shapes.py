"""The shapes that a picture or a video may have, and how a caller names one."""

import re

from omnirt.errors import InvalidRequestError

WIDEST = 4  # the long side, in short ones
_RATIO = re.compile(r"(\d{1,5}(?:\.\d{1,5})?):(\d{1,5}(?:\.\d{1,5})?)")
# Callers send a size together with the nearest of the usual ratios, and those are 30% apart.
_RATIO_SLACK = 1.15


def ratio_of(aspect_ratio: str | None) -> float | None:
    """The width over the height, unless that is left to the model."""
    if aspect_ratio in (None, "auto", "adaptive"):
        return None
    if not (found := _RATIO.fullmatch(str(aspect_ratio).replace(" ", ""))):
        raise InvalidRequestError("it must be width:height, such as 16:9", "aspect_ratio")
    width, height = map(float, found.groups())
    _check_sides(width, height, found[0], "aspect_ratio")
    return width / height


def check_shape(width: int, height: int, aspect_ratio: str | None) -> None:
    _check_sides(width, height, asked := f"{width}x{height}", "size")
    if (ratio := ratio_of(aspect_ratio)) and not 1 / _RATIO_SLACK < width / height / ratio < _RATIO_SLACK:
        raise InvalidRequestError(f"{aspect_ratio} is not the shape of {asked}; give only one", "aspect_ratio")


def _check_sides(width: float, height: float, asked: str, param: str) -> None:
    if not 0 < max(width, height) <= WIDEST * min(width, height):
        raise InvalidRequestError(f"the shape must be from 1:{WIDEST} to {WIDEST}:1, and {asked} is not", param)
