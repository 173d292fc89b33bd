import io
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

from omnirt.errors import InvalidRequestError
from omnirt.media.encode import encode_audio

pytestmark = pytest.mark.asyncio(loop_scope="module")


def numbered_frame(index):
    """Red at the top left, and a grey that tells the frame's number."""
    pixels = np.full((48, 64, 3), 20 + 5 * index, np.uint8)
    pixels[:16, :32] = (200, 40, 40)
    return pixels


def save(muxer="mp4", codec="libx264", *, ticks=range(40), store=None, live=False, rotation=None, mux=None, **settings):
    """A tick is a tenth of a second."""
    file = io.BytesIO()
    with av.open(SimpleNamespace(write=file.write) if live else file, "w", muxer, container_options=mux) as container:
        images = [np.ascontiguousarray((store or np.asarray)(numbered_frame(index))) for index in range(len(ticks))]
        height, width, _ = images[0].shape
        stream = container.add_stream(codec, 10, width=width, height=height)
        for name, value in ({"gop_size": 7, "bit_rate": 400_000} | settings).items():
            setattr(stream.codec_context, name, value)
        if rotation:
            stream.set_display_rotation(*rotation)
        for tick, pixels in zip(ticks, images, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels).reformat(
                format=stream.pix_fmt, dst_colorspace="ITU709" if "colorspace" in settings else None
            )
            frame.pts, frame.time_base = tick, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def gif():
    file = io.BytesIO()
    first, *rest = (Image.fromarray(numbered_frame(index)) for index in range(40))
    first.save(file, "GIF", save_all=True, append_images=rest, duration=100, loop=0)
    return file.getvalue()


async def decode(decoder, data, **limits):
    usual = {"max_seconds": 4, "max_pixels": 64 * 48, "fps": 1, "max_frames": 100, "longest_edge": 100}
    return await decoder.video(data, **usual | limits)


def assert_shows(video, indices):
    assert [round((frame[36:, 8:].mean() - 20) / 5) for frame in video.frames] == list(indices)
    for frame, index in zip(video.frames, indices, strict=True):
        assert frame.dtype == np.uint8
        assert np.abs(frame.astype(int) - numbered_frame(index)).mean() < 4
        assert np.abs(frame[4:12, 4:24].mean((0, 1)) - (200, 40, 40)).max() < 6


VARIANTS = {
    "mp4": save,
    "open gop": lambda: save(options={"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}),
    "hevc 10-bit": lambda: save("mov", "libx265", pix_fmt="yuv420p10le", options={"x265-params": "log-level=none"}),
    "bt709": lambda: save(colorspace=1),
    "full range": lambda: save("avi", "mjpeg", pix_fmt="yuvj420p"),
    "avi with b-frames": lambda: save("avi", "mpeg4", max_b_frames=2),
    "live webm": lambda: save("webm", "libvpx", live=True),
    "fragmented mp4": lambda: save(live=True, mux={"movflags": "frag_keyframe+empty_moov"}),
    "late start": lambda: save("mpegts", ticks=range(900, 940)),
    "portrait": lambda: save(store=np.rot90, rotation=(-90,)),
    "upside down": lambda: save(store=lambda pixels: pixels[::-1, ::-1], rotation=(180,)),
    "mirrored": lambda: save(store=np.fliplr, rotation=(0, True)),
    "wide pixels": lambda: save(store=lambda pixels: pixels[:, ::2], sample_aspect_ratio=Fraction(2)),
    "gif": gif,
}


@pytest.mark.parametrize("name", VARIANTS)
async def test_variant_gives_the_clean_frames(decoder, name):
    video = await decode(decoder, VARIANTS[name]())
    assert (video.times, video.duration) == ([0, 1, 2, 3], pytest.approx(4))
    assert_shows(video, [0, 10, 20, 30])


@pytest.mark.parametrize("name", ["mp4", "open gop", "avi with b-frames"])
async def test_every_frame_comes_in_order_at_the_full_rate(decoder, name):
    assert_shows(await decode(decoder, VARIANTS[name](), fps=10), range(40))


@pytest.mark.parametrize("name", ["mp4", "open gop"])
async def test_too_many_frames_are_spread_from_first_to_last(decoder, name):
    video = await decode(decoder, VARIANTS[name](), fps=10, max_frames=3)
    assert video.times == pytest.approx([0, 2, 4])
    assert_shows(video, [0, 20, 39])


async def test_a_variable_rate_is_sampled_by_time(decoder):
    assert_shows(await decode(decoder, save("matroska", ticks=[0, 1, 2, 3, 25, 26, 39])), [0, 3, 3, 5])


async def test_the_part_that_an_editor_trimmed_is_not_shown(decoder):
    video = await decode(decoder, save(ticks=range(-3, 37)))
    assert video.duration == pytest.approx(3.7)
    assert_shows(video, [3, 13, 23, 33])


async def test_a_single_frame_is_a_video(decoder):
    assert_shows(await decode(decoder, save(ticks=[0])), [0])


async def test_frames_are_scaled_down_in_proportion(decoder):
    video = await decode(decoder, VARIANTS["portrait"](), longest_edge=32)
    assert {frame.shape for frame in video.frames} == {(24, 32, 3)}


@pytest.mark.extended
async def test_hdr_is_mapped_to_ordinary_colours(decoder):
    pq = {"color_trc": 16, "color_primaries": 9, "pix_fmt": "yuv420p10le"}
    reference_white = round(0.58 * 255)  # 203 cd/m2, which read as plain video would be a middle grey.
    video = await decode(decoder, save(ticks=[0], store=lambda pixels: np.full_like(pixels, reference_white), **pq))
    assert video.frames[0].min() > 220


def growing():
    return save("mpegts", ticks=range(20)) + save(
        "mpegts", ticks=range(22, 40), store=lambda p: p.repeat(2, 0).repeat(2, 1)
    )


async def test_frames_keep_one_size_when_the_recording_changes_size(decoder):
    video = await decode(decoder, growing(), max_pixels=10**6, max_seconds=5)
    assert {frame.shape for frame in video.frames} == {(48, 64, 3)}


@pytest.mark.parametrize(
    ("make", "limits", "code", "cause"),
    [
        (save, {"max_seconds": 3}, "limit_exceeded", "lasts 4 s and the limit is 3 s"),
        (VARIANTS["live webm"], {"max_seconds": 3}, "limit_exceeded", "lasts 4 s"),
        (save, {"max_pixels": 3000}, "limit_exceeded", "each video frame has 3072 pixels"),
        (growing, {"max_seconds": 5}, "limit_exceeded", "12288 pixels"),
        (lambda: save()[:1500], {}, "invalid_media", "header is damaged"),
        (lambda: b"ffconcat version 1.0\nfile a.mp4\n", {}, "invalid_media", "playlists"),
        (lambda: encode_audio(np.zeros(9), "wav", input_rate=8000, output_rate=8000), {}, "no_video_track", "no video"),
    ],
)
async def test_a_refusal_names_its_cause(decoder, make, limits, code, cause):
    with pytest.raises(InvalidRequestError, match=cause) as caught:
        await decode(decoder, make(), **limits)
    assert caught.value.code == code


async def test_a_silent_video_has_no_audio(decoder):
    with pytest.raises(InvalidRequestError, match="no audio track"):
        await decoder.audio(save(), sample_rate=16_000, max_seconds=10)
