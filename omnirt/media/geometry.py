"""The size rules that images and video frames share."""

from omnirt.errors import InvalidRequestError


def check_pixels(subject: str, width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        message = f"{subject} has {width * height} pixels ({width}x{height}) and the limit is {max_pixels}"
        raise InvalidRequestError(message, code="limit_exceeded")


def fit(width: float, height: float, longest_edge: int) -> tuple[int, int]:
    """The size of the same shape whose longer side is at most `longest_edge`."""
    scale = min(1.0, longest_edge / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))
