"""Any still image to the upright sRGB pixels that a viewer would show."""

import contextlib
import io
import re

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from omnirt.errors import InvalidRequestError
from omnirt.media.geometry import check_pixels, fit
from omnirt.media.protocol import ImageJob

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


def decode_image(data: bytes, job: ImageJob) -> NDArray[np.uint8]:
    source, size = _load(data, job)
    image = _to_8_bit(source).resize(size, Image.Resampling.LANCZOS)
    rgb = _to_srgb(image, source.info.get("icc_profile"))
    if image.has_transparency_data:
        rgb = Image.composite(rgb, Image.new("RGB", size, "white"), image.getchannel("A"))
    with contextlib.suppress(Exception):  # Without a readable orientation, the picture stands as it is stored.
        rgb = rgb.transpose(_UPRIGHT[source.getexif()[ExifTags.Base.Orientation]])
    return np.asarray(rgb)


def _load(data: bytes, job: ImageJob) -> tuple[Image.Image, tuple[int, int]]:
    """The decoded picture and the size to give it."""
    Image.MAX_IMAGE_PIXELS = job.max_pixels  # Guards what Pillow allocates before it reports a size.
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        check_pixels("the image", *image.size, job.max_pixels)
        size = fit(*image.size, job.longest_edge)
        if image.format in ("JPEG", "MPO"):
            image.draft(None, (2 * size[0], 2 * size[1]))  # Skips detail that the scaling would remove.
        image.load()
    except UnidentifiedImageError:
        message = f"the file ({len(data)} bytes) is not an image in a supported format: {', '.join(_FORMATS)}"
        raise InvalidRequestError(message, code="invalid_media") from None
    except Image.DecompressionBombError as error:
        found = re.search(r"\d+", str(error))
        message = f"the image has {found[0] if found else 'too many'} pixels and the limit is {job.max_pixels}"
        raise InvalidRequestError(message, code="limit_exceeded") from None
    return image, size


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
