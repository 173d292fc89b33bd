"""Decodes a still image to the upright sRGB pixels that a viewer would show."""

import contextlib
import io
import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from omnirt.errors import InvalidRequestError
from omnirt.media.protocol import DecodeImage, DecodeResizedImage, Size

# Pillow knows many more, among them EPS, for which it runs Ghostscript. JPEG includes MPO.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = tuple(_EXIF_TRANSPOSES[orientation] for orientation in range(5, 9))


def decode_image(data: bytes, command: DecodeImage) -> NDArray[np.uint8]:
    with _open_image(data, command.max_pixels) as source:
        size = fit_size(*source.size, command.longest_edge)
        if source.format in ("JPEG", "MPO"):
            source.draft(None, (2 * size[0], 2 * size[1]))  # Skips detail that the scaling would remove.
        source.load()
    return np.asarray(_render(source, size))


def decode_resized_image(data: bytes, command: DecodeResizedImage) -> NDArray[np.uint8]:
    """Decode to an exact size. Scaling comes last and cropping after it, which gives the same pixels as diffusers."""
    with _open_image(data, command.max_pixels) as source:
        source.load()
    image = _render(source, source.size)
    width, height = covering = command.size
    if command.crop:
        scale = max(width / image.width, height / image.height)
        covering = max(width, round(image.width * scale)), max(height, round(image.height * scale))
    left, top = (covering[0] - width) // 2, (covering[1] - height) // 2
    return np.asarray(image.resize(covering, Image.Resampling.LANCZOS).crop((left, top, left + width, top + height)))


def display_size(data: bytes, max_pixels: int) -> Size:
    """Read the upright size from the header."""
    with _open_image(data, max_pixels) as image:
        width, height = image.size
        # Pillow rotates a TIFF itself, and reports the rotated size.
        return (height, width) if image.format != "TIFF" and _exif_transpose(image) in SIDEWAYS else (width, height)


def is_image(data: bytes) -> bool:
    try:
        Image.open(io.BytesIO(data), formats=_FORMATS)
    except Exception as error:
        return not isinstance(error, UnidentifiedImageError)  # Any other error comes from a damaged image.
    return True


def composite_on_white(rgb: Image.Image, alpha: Image.Image) -> Image.Image:
    return Image.composite(rgb, Image.new("RGB", rgb.size, "white"), alpha)


def _render(source: Image.Image, size: Size) -> Image.Image:
    """Scale, convert to sRGB, remove transparency and apply the EXIF orientation."""
    image = _to_8_bit(source).resize(size, Image.Resampling.LANCZOS)
    rgb = _to_srgb(image, source.info.get("icc_profile"))
    if image.has_transparency_data:
        rgb = composite_on_white(rgb, image.getchannel("A"))
    transpose = _exif_transpose(source)
    return rgb if transpose is None else rgb.transpose(transpose)


def _exif_transpose(image: Image.Image) -> Image.Transpose | None:
    with contextlib.suppress(Exception):  # Without a readable orientation, the image stays as it is stored.
        return _EXIF_TRANSPOSES[image.getexif()[ExifTags.Base.Orientation]]
    return None


@contextlib.contextmanager
def _open_image(data: bytes, max_pixels: int) -> Iterator[Image.Image]:
    Image.MAX_IMAGE_PIXELS = max_pixels  # Guards what Pillow allocates before it reports a size.
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        check_pixels("the image", *image.size, max_pixels)
        yield image
    except UnidentifiedImageError:
        message = f"the file ({len(data)} bytes) is not an image in a supported format: {', '.join(_FORMATS)}"
        raise InvalidRequestError(message, code="invalid_media") from None
    except Image.DecompressionBombError as error:
        found = re.search(r"\d+", str(error))
        message = f"the image has {found[0] if found else 'too many'} pixels and the limit is {max_pixels}"
        raise InvalidRequestError(message, code="limit_exceeded") from None


def _to_8_bit(image: Image.Image) -> Image.Image:
    """Convert to L, LA, RGB, RGBA or CMYK: the modes that scale smoothly and that colour profiles describe."""
    if image.mode[0] in "IF":  # Pillow's own conversion clips deep greys at 255.
        values = np.asarray(image)
        scaled = np.nan_to_num(values.astype(np.float32)) * (255 if image.mode == "F" else 1 / 257)
        grey = Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))
        if "transparency" in image.info:
            grey.putalpha(Image.fromarray(values != image.info["transparency"]))
        return grey
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    mode += "A" if image.has_transparency_data else ""
    return image if image.mode == mode else image.convert(mode)


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        colours = image.convert(image.mode.removesuffix("A"))
        with contextlib.suppress(ImageCms.PyCMSError):  # Viewers also ignore a profile that is damaged or does not fit.
            srgb = ImageCms.createProfile("sRGB")
            if converted := ImageCms.profileToProfile(colours, io.BytesIO(profile), srgb, outputMode="RGB"):
                return converted
    return image.convert("RGB")


def check_pixels(subject: str, width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        message = f"{subject} has {width * height} pixels ({width}x{height}) and the limit is {max_pixels}"
        raise InvalidRequestError(message, code="limit_exceeded")


def fit_size(width: float, height: float, longest_edge: int) -> tuple[int, int]:
    """Scale a size down, keeping its aspect ratio, until its longer side is at most `longest_edge`."""
    scale = min(1.0, longest_edge / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))
