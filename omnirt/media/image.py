"""Any still image to the upright sRGB pixels that a viewer would show."""

import contextlib
import io
import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from omnirt.errors import InvalidRequestError
from omnirt.media.geometry import check_pixels, fit
from omnirt.media.protocol import ImageJob, Size, StillJob

# Pillow knows many more, among them EPS, for which it runs Ghostscript. JPEG includes MPO.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = tuple(_UPRIGHT[orientation] for orientation in range(5, 9))


def decode_image(data: bytes, job: ImageJob) -> NDArray[np.uint8]:
    with _opened(data, job.max_pixels) as source:
        size = fit(*source.size, job.longest_edge)
        if source.format in ("JPEG", "MPO"):
            source.draft(None, (2 * size[0], 2 * size[1]))  # Skips detail that the scaling would remove.
        source.load()
    return np.asarray(_shown(source, size))


def decode_still(data: bytes, job: StillJob) -> NDArray[np.uint8]:
    """It is scaled last, and cropped after that, which gives diffusers' pixels."""
    with _opened(data, job.max_pixels) as source:
        source.load()
    image = _shown(source, source.size)
    width, height = covering = job.size
    if job.crop:
        scale = max(width / image.width, height / image.height)
        covering = max(width, round(image.width * scale)), max(height, round(image.height * scale))
    left, top = (covering[0] - width) // 2, (covering[1] - height) // 2
    return np.asarray(image.resize(covering, Image.Resampling.LANCZOS).crop((left, top, left + width, top + height)))


def shown_size(data: bytes, max_pixels: int) -> Size:
    with _opened(data, max_pixels) as image:
        width, height = image.size
        # Pillow turns a TIFF by itself, and states its size as turned.
        return (height, width) if image.format != "TIFF" and _turn(image) in SIDEWAYS else (width, height)


def is_image(data: bytes) -> bool:
    try:
        Image.open(io.BytesIO(data), formats=_FORMATS)
    except Exception as error:
        return not isinstance(error, UnidentifiedImageError)  # Any other fault is one of an image.
    return True


def over_white(rgb: Image.Image, alpha: Image.Image) -> Image.Image:
    return Image.composite(rgb, Image.new("RGB", rgb.size, "white"), alpha)


def _shown(source: Image.Image, size: Size) -> Image.Image:
    image = _to_8_bit(source).resize(size, Image.Resampling.LANCZOS)
    rgb = _to_srgb(image, source.info.get("icc_profile"))
    if image.has_transparency_data:
        rgb = over_white(rgb, image.getchannel("A"))
    turn = _turn(source)
    return rgb if turn is None else rgb.transpose(turn)


def _turn(image: Image.Image) -> Image.Transpose | None:
    with contextlib.suppress(Exception):  # Without a readable orientation, the picture stands as it is stored.
        return _UPRIGHT[image.getexif()[ExifTags.Base.Orientation]]
    return None


@contextlib.contextmanager
def _opened(data: bytes, max_pixels: int) -> Iterator[Image.Image]:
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
    """To L, LA, RGB, RGBA or CMYK: the modes that scale smoothly and that colour profiles describe."""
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
        with contextlib.suppress(ImageCms.PyCMSError):  # Viewers too ignore a profile that is damaged or does not fit.
            srgb = ImageCms.createProfile("sRGB")
            if converted := ImageCms.profileToProfile(colours, io.BytesIO(profile), srgb, outputMode="RGB"):
                return converted
    return image.convert("RGB")
