"""References and keyframes against diffusers' own preparation of the same files."""

from dataclasses import replace
from fractions import Fraction
from itertools import product

import numpy as np
import pytest
import pytest_asyncio
import torch
from diffusers.modular_pipelines import PipelineState
from diffusers.modular_pipelines.minimax_h3 import (
    MiniMaxH3AudioReference,
    MiniMaxH3ImageReference,
    MiniMaxH3ModularPipeline,
    MiniMaxH3VideoReference,
)
from diffusers.modular_pipelines.minimax_h3.before_encoder import MiniMaxH3Ref2VASetupStep, MiniMaxH3ResizeStep
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import resolve_canvas_size
from msgspec.structs import asdict
from PIL import Image

from omnirt.config.schema import Limits
from omnirt.media.decoder import MediaDecoder
from omnirt.models.minimax_h3.inputs import CanvasConfig
from omnirt.models.minimax_h3.references import ReferenceLoader, probe_files
from omnirt.protocol.diffusion import Attachment
from tests.support.media_files import AudioTrack, clip, pattern, tones

pytestmark = pytest.mark.asyncio(loop_scope="module")

CANVAS = CanvasConfig(64, 64 * 96, 320)
NOISE = np.random.default_rng(0).integers(0, 20, (500, 500, 3), np.uint8)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def loader():
    async with MediaDecoder(max_children=2, timeout_s=60) as decoder:
        yield ReferenceLoader(decoder, Limits(), CANVAS, 124)


def grainy(index, size=(322, 256)):
    return pattern(index, size) + NOISE[: size[1], : size[0]]


async def sources(loader, *paths):
    return await probe_files(loader.decoder, [Attachment(path, path.name) for path in paths], Limits())


def run(block, **inputs):
    pipeline = MiniMaxH3ModularPipeline(blocks=block)
    pipeline.register_to_config(**asdict(CANVAS))
    return block(pipeline, PipelineState(inputs))[1]


def theirs(*references):
    return run(MiniMaxH3Ref2VASetupStep(), references=list(references), num_frames=124).get("normalized_references")


async def test_sizes_are_those_of_diffusers():
    for canvas, width, height in product((CanvasConfig(), CANVAS), range(256, 1024, 7), range(256, 1024, 11)):
        expected = resolve_canvas_size(width, height, 32, canvas.canvas_short_edge, canvas.canvas_max_pixels)
        assert canvas.video_size(width, height) == expected[::-1]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("suffix", "rate", "count", "settings"),
    [
        ("mp4", 30, 160, {"sound": AudioTrack(tones(5.4), codec="aac"), "colorspace": 1}),
        ("mkv", Fraction(30000, 1001), 64, {"pix_fmt": "yuv420p10le"}),
        ("mov", 48, 97, {"sound": AudioTrack(tones(2, pitches=(440,)), codec="mp3")}),
        slow("mp4", Fraction(24000, 1001), 130, {}),
        slow("mp4", 25, 77, {"codec": "libx265", "options": {"x265-params": "log-level=none"}}),
        slow("mkv", Fraction(60000, 1001), 320, {}),
        slow("mp4", 60, 131, {"options": {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}}),
        slow("avi", 50, 131, {"codec": "mpeg4", "max_b_frames": 2}),
        slow("avi", 60, 131, {}),
        slow("webm", 30, 70, {"codec": "libvpx-vp9"}),
    ],
)
async def test_a_video_has_the_pixels_and_samples_that_diffusers_gives_it(
    loader, tmp_path, suffix, rate, count, settings
):
    path = clip(tmp_path / f"a.{suffix}", range(count), rate, draw=grainy, **settings)
    [ours] = await loader.load_references(await sources(loader, path))
    [expected] = theirs(MiniMaxH3VideoReference.from_file(path))
    assert np.array_equal(ours.frames, expected.frames)
    assert torch.equal(ours.audio, expected.audio) if "sound" in settings else ours.audio is None


async def test_a_video_that_is_already_at_the_canvas_keeps_its_pixels(loader, tmp_path):
    path = clip(tmp_path / "a.mp4", draw=lambda index: grainy(index, (320, 256)))
    fitting = replace(loader, canvas=CanvasConfig(256, 256 * 320))
    [ours] = await fitting.load_references(await sources(loader, path))
    assert np.array_equal(ours.frames, MiniMaxH3VideoReference.from_file(path).frames)


async def test_images_and_recordings_are_as_diffusers_gives_them(loader, tmp_path):
    Image.fromarray(grainy(0, (450, 301))).save(small := tmp_path / "a.jpg")
    Image.fromarray(grainy(1, (401, 500))).save(large := tmp_path / "b.png")
    voice = AudioTrack(tones(6, pitches=(440,)), codec="pcm_s16le").save(tmp_path / "c.wav")
    *images, recording = await loader.load_references(await sources(loader, small, large, voice))
    *expected, expected_audio = theirs(
        *map(MiniMaxH3ImageReference.from_file, (small, large)), MiniMaxH3AudioReference.from_file(voice)
    )
    for ours, reference in zip(images, expected, strict=True):
        assert np.array_equal(ours.frames[0], reference.image)
    assert torch.equal(recording.audio, expected_audio.audio)

    for first, last in ((small, large), (large, small)):
        state = run(MiniMaxH3ResizeStep(), image=Image.open(first), last_image=Image.open(last))
        anchored = list(zip(("first", "last"), await sources(loader, first, last), strict=True))
        keyframes = await loader.load_keyframes(anchored, (state.get("width"), state.get("height")))
        for ours, keyframe in zip(keyframes, state.get("keyframes"), strict=True):
            assert np.array_equal(ours.pixels, keyframe)
