"""Our pipeline against diffusers' own pipeline."""

from functools import cache, partial

import pytest
import torch
from msgspec.structs import replace

from omnirt.parallel.mesh import ParallelConfig
from omnirt.pipelines.diffusion import DiffusionConfig
from tests.support.diffusion import h3_reference as h3
from tests.support.ranks import on_processes

# Most are shorter than a request may be, to save time.
REQUESTS = {
    "odd": h3.text_inputs("a robot dancing", frames=22),  # 15 + 74 + 14 tokens
    "even": h3.text_inputs("a robot is dancing", frames=22, flow_shift=5.0, audio_flow_shift=1.5),
    "keyframes": h3.keyframe_inputs(frames=22),
    "last frame": h3.keyframe_inputs(["last"], frames=22),
    "two tiles": h3.keyframe_inputs(["first"], width=288, height=96, frames=39),
    "references": h3.reference_inputs(),
    "4 s": h3.text_inputs(frames=107, steps=1),
    "15 s": h3.text_inputs(width=32, frames=362, steps=1),
}


@pytest.fixture(scope="module")
def expected(tiny_h3):
    return cache(lambda name: h3.run_diffusers(tiny_h3, REQUESTS[name]))


@pytest.fixture(scope="module")
def pipeline(tiny_h3):
    return h3.load(tiny_h3)


@pytest.mark.parametrize("name", REQUESTS)
def test_one_rank_matches_diffusers(pipeline, expected, name):
    result, inputs = h3.run_omnirt(pipeline, REQUESTS[name]), REQUESTS[name]
    h3.assert_same(result, expected(name))
    assert result.frames.shape == (inputs.frames, inputs.height, inputs.width, 3)
    assert result.waveform.shape == (2, round(inputs.frames / 24 * 40) * 800)


def _with_reference(index, **changes):
    references = list(REQUESTS["references"].references)
    references[index] = replace(references[index], **changes)
    return replace(REQUESTS["references"], references=references)


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("odd", replace(REQUESTS["odd"], prompt="a cat is asleep")),
        ("keyframes", h3.keyframe_inputs(frames=22, seed=1)),
        ("references", _with_reference(1, frames=h3.images(1, 96, 64, 9))),
        ("references", _with_reference(2, audio=h3.noise(8_000, 9))),
    ],
    ids=["prompt", "keyframes", "image", "audio"],
)
def test_other_input_is_far_outside_the_tolerance(pipeline, expected, name, other):
    _, latents = h3.finish(pipeline.denoise(other, h3.SEED))
    assert (latents.video - expected(name).video).abs().max() > 1e-3
    assert (latents.audio - expected(name).audio).abs().max() > 1e-3


def _check_ranks(folder, diffusion_config, names, expected, **more):
    work = partial(h3.on_rank, folder, diffusion_config, [REQUESTS[name] for name in names], **more)
    first, *others = on_processes(diffusion_config.parallel_config, work, ["omnirt.models.minimax_h3.pipeline"])
    for name, result, *theirs in zip(names, first, *others, strict=True):
        h3.assert_same(result, expected(name))
        for other in theirs:
            assert torch.equal(other.video, result.video) and torch.equal(other.audio, result.audio)
            assert other.frames is None and other.waveform is None


MESHES = {
    "ulysses": ParallelConfig(ulysses=2, text=2, vae=2),
    "ring": ParallelConfig(ring=2),
    "tensor": ParallelConfig(tensor=2, text=2, vae=2),
    "ulysses x ring": ParallelConfig(ulysses=2, ring=2, text=4, vae=4),
    "tensor x ulysses": ParallelConfig(tensor=2, ulysses=2, text=2, vae=2),
}
ALL_MESHES = MESHES | {
    "ulysses 4": ParallelConfig(ulysses=4, text=4, vae=4),
    "ring 4": ParallelConfig(ring=4, vae=2),
    "eight": ParallelConfig(ulysses=8, text=8, vae=8),
}


@pytest.mark.parametrize("mesh", MESHES)
def test_parallel_output_matches_diffusers(tiny_h3, expected, mesh):
    """With 4 ranks for the VAE, a keyframe has fewer tiles than that. The last mesh also precomputes and offloads."""
    offload, tiled = mesh == "tensor x ulysses", mesh in ("tensor", "ulysses x ring")
    diffusion_config = DiffusionConfig(MESHES[mesh], offload=offload, precompute=offload, task="fl2va")
    _check_ranks(tiny_h3, diffusion_config, ["odd", "even", "two tiles" if tiled else "keyframes"], expected)


@pytest.mark.extended
def test_eight_ranks_match_diffusers(tiny_h3, expected):
    _check_ranks(tiny_h3, DiffusionConfig(ALL_MESHES["eight"], task="fl2va"), ["odd"], expected)


@pytest.mark.slow
@pytest.mark.parametrize("parallel_config", ALL_MESHES.values(), ids=ALL_MESHES)
def test_parallel_output_matches_diffusers_for_every_request(tiny_h3, expected, parallel_config):
    _check_ranks(tiny_h3, DiffusionConfig(parallel_config), list(REQUESTS), expected)


def test_parallel_vae_encodes_references_in_the_platforms_tiles(tiny_h3, expected):
    tiled = cache(lambda name: h3.run_diffusers(tiny_h3, REQUESTS[name], tile=(64, 16)))
    diffusion_config = DiffusionConfig(ParallelConfig(ulysses=2, text=2, vae=2), task="ref2va")
    _check_ranks(tiny_h3, diffusion_config, ["references"], tiled, platform=h3.SmallTiles)
    assert (tiled("references").video - expected("references").video).abs().max() > 1e-3
