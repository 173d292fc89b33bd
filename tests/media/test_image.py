import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from omnirt.errors import InvalidRequestError

pytestmark = pytest.mark.asyncio(loop_scope="module")
pillow_heif.register_heif_opener()

QUARTERS = np.array([[(200, 40, 40), (40, 200, 40)], [(40, 40, 200), (120, 120, 120)]], np.uint8)
PIXELS = QUARTERS.repeat(32, 0).repeat(48, 1)
CLEAN = Image.fromarray(PIXELS)


def save(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


async def decode(decoder, data, max_pixels=10**6, longest_edge=1000):
    return await decoder.image(data, max_pixels=max_pixels, longest_edge=longest_edge)


def assert_near(pixels, expected, tolerance):
    assert pixels.shape == expected.shape and pixels.dtype == np.uint8
    assert np.abs(pixels.astype(int) - expected).mean() <= tolerance


@pytest.mark.parametrize(
    ("format", "mode", "options", "tolerance"),
    [
        ("PNG", "RGB", {}, 0),
        ("PNG", "P", {}, 0),
        ("PNG", "RGBA", {}, 0),
        ("PNG", "RGB", {"icc_profile": b"damaged"}, 0),
        ("BMP", "RGB", {}, 0),
        ("TIFF", "CMYK", {"compression": "tiff_lzw"}, 0),
        ("GIF", "P", {"save_all": True, "append_images": [CLEAN.rotate(180)]}, 0),
        ("JPEG", "RGB", {"progressive": True}, 3),
        ("JPEG", "RGB", {"exif": b"Exif\0\0damaged"}, 3),
        ("JPEG", "CMYK", {}, 3),
        ("MPO", "RGB", {"save_all": True, "append_images": [CLEAN.rotate(180)]}, 3),
        ("WEBP", "RGB", {}, 3),
        ("AVIF", "RGB", {}, 3),
        ("HEIF", "RGB", {}, 3),
    ],
)
async def test_variant_gives_the_clean_pixels(decoder, format, mode, options, tolerance):
    image = CLEAN.quantize(4) if mode == "P" else CLEAN.convert(mode)
    assert_near(await decode(decoder, save(image, format, **options)), PIXELS, tolerance)


STORED = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS, -1),
}


@pytest.mark.parametrize(
    ("format", "orientation"),
    [*(("JPEG", n) for n in STORED), *((format, 6) for format in ("PNG", "TIFF", "WEBP", "AVIF", "HEIF"))],
)
async def test_orientation_is_applied_once(decoder, format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = save(Image.fromarray(STORED[orientation]), format, exif=exif.tobytes())
    assert_near(await decode(decoder, data), PIXELS, 3)


@pytest.mark.parametrize(
    ("image", "format", "options", "expected"),
    [
        (Image.new("RGBA", (4, 4), (0, 0, 255, 51)), "PNG", {}, (204, 204, 255)),
        (Image.new("LA", (4, 4), (0, 51)), "PNG", {}, 204),
        (Image.new("P", (4, 4)), "GIF", {"transparency": 0}, 255),
        (Image.new("RGB", (4, 4)), "PNG", {"transparency": (0, 0, 0)}, 255),
        (Image.new("I;16", (4, 4), 9), "PNG", {"transparency": 9}, 255),
        (Image.new("I;16", (4, 4), 100 * 257), "PNG", {}, 100),
        (Image.new("I;16B", (4, 4), 100 * 257), "TIFF", {}, 100),
        (Image.new("F", (4, 4), 0.2), "TIFF", {}, 51),
        (Image.new("1", (4, 4), 1), "PNG", {}, 255),
    ],
)
async def test_alpha_lies_over_white_and_deep_greys_are_scaled(decoder, image, format, options, expected):
    assert_near(await decode(decoder, save(image, format, **options)), np.full((4, 4, 3), expected), 0)


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
async def test_a_colour_profile_is_converted_to_srgb(decoder, mode):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_is_blue = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    data = save(Image.fromarray(PIXELS[..., ::-1]).convert(mode), "PNG", icc_profile=red_is_blue)
    assert_near(await decode(decoder, data), PIXELS, 1)


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
async def test_a_large_image_is_scaled_down_in_proportion(decoder, format):
    data = save(CLEAN.resize((960, 640), Image.Resampling.NEAREST), format)
    assert_near(await decode(decoder, data, longest_edge=96), PIXELS, 3)


async def test_a_thin_image_keeps_one_row(decoder):
    assert (await decode(decoder, save(Image.new("L", (900, 1)), "PNG"), longest_edge=10)).shape == (1, 10, 3)


@pytest.mark.parametrize("side", [1001, 50_000])
async def test_too_many_pixels_are_refused_from_the_header(decoder, side):
    data = save(CLEAN, "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(InvalidRequestError, match=f"{side * side} pixels.* 1000000") as caught:
        await decode(decoder, data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    assert caught.value.code == "limit_exceeded"


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"<svg/>", "not an image"), (save(CLEAN, "EPS"), "not an image"), (save(CLEAN, "JPEG")[:-100], "truncated")],
    ids=["svg", "eps", "truncated"],
)
async def test_a_bad_file_is_refused_with_its_cause(decoder, data, cause):
    with pytest.raises(InvalidRequestError, match=cause) as caught:
        await decode(decoder, data)
    assert caught.value.code == "invalid_media"
