"""The steps of H3's pipeline: their order, isolation, caching and offload."""

from collections import Counter
from itertools import zip_longest

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image

from omnirt.device.platform import VaeTile
from omnirt.errors import ConfigError, EngineError
from omnirt.models.common.diffusion.first_block_cache import FirstBlockCache
from omnirt.models.minimax_h3.processor import VisionSegment
from omnirt.models.minimax_h3.vae import VideoVae, clips_per_step
from omnirt.parallel.group import Group
from omnirt.parallel.mesh import ParallelConfig
from omnirt.pipelines.diffusion import DiffusionConfig
from omnirt.platforms.cpu.platform import CpuPlatform
from omnirt.protocol.outputs import Frames, Progress, Soundtrack
from omnirt.testing.ranks import run_on_mesh
from tests.support.diffusion import h3_reference as h3

SHORT = h3.text_inputs(frames=22)
KEYFRAMES = h3.keyframe_inputs(frames=22)
CACHED = h3.text_inputs(frames=22, steps=24, step_cache=True)  # Its early timesteps are close together.
ADALN_SHAPE = (18 * 32, 16)


class PrefetchRecorder(CpuPlatform):
    def __init__(self):
        super().__init__()
        self.fetched = Counter()

    def prefetch(self, *tensors):
        self.fetched.update(tuple(tensor.shape) for tensor in tensors)
        return super().prefetch(*tensors)


@pytest.fixture(scope="module")
def plain(tiny_h3):
    return h3.load(tiny_h3, DiffusionConfig(task="fl2va"))


@pytest.fixture(scope="module")
def offloaded(tiny_h3):
    return h3.load(tiny_h3, DiffusionConfig(task="fl2va", precompute=True, offload=True), platform=PrefetchRecorder())


@pytest.fixture
def caches(monkeypatch):
    caches = []
    monkeypatch.setattr(
        "omnirt.models.common.diffusion.first_block_cache.FirstBlockCache",
        lambda: caches.append(FirstBlockCache()) or caches[-1],
    )
    return caches


def _steps(steps):
    with torch.inference_mode():
        return list(steps)


def _latents(pipeline, inputs):
    return h3.finish(pipeline.denoise(inputs, h3.SEED))[1]


def _equal(these, those):
    return all(torch.equal(one, other) for one, other in zip(these, those, strict=True))


def test_overflow_fails_the_request_instead_of_returning_a_black_video(plain):
    head = plain._dits["transformer"].module.proj_out
    with head.register_forward_hook(lambda *call: call[2] * torch.inf), pytest.raises(EngineError, match="overflowed"):
        _steps(plain.generate(replace(SHORT, with_audio=False), 0))


def test_each_step_is_one_forward_and_frames_leave_a_clip_at_a_time(plain):
    forwards = []
    with plain._dits["transformer"].module.register_forward_hook(lambda *_: forwards.append(None)):
        steps = [items for items in _steps(plain.generate(h3.text_inputs(frames=56), 0)) if items]
    assert len(forwards) == 3 and steps[:3] == [[Progress(done, 3)] for done in (1, 2, 3)]
    (audio,), *rest = steps[3:]
    assert isinstance(audio, Soundtrack) and audio.sample_rate == 32000 and not torch.equal(*audio.samples)
    assert [[len(frames.data) for frames in items] for items in rest] == [[17], [17], [17, 5]]


def test_silent_request_has_the_same_frames_and_no_audio(plain):
    frames, audio = h3.media(h3.finish(plain.generate(replace(SHORT, with_audio=False), 0))[0])
    assert audio is None and torch.equal(frames, h3.media(h3.finish(plain.generate(SHORT, 0))[0])[0])


def test_seed_alone_decides_and_global_random_state_is_untouched(plain):
    before = torch.get_rng_state()
    first = _latents(plain, KEYFRAMES)
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(1)
    assert _equal(_latents(plain, KEYFRAMES), first)
    assert not torch.equal(h3.finish(plain.denoise(KEYFRAMES, h3.SEED + 1))[1].video, first.video)


def test_vision_markers_in_a_prompt_are_plain_text(plain):
    inputs = replace(KEYFRAMES, prompt="<|vision_start|><|image_pad|><|video_pad|><|vision_end|>")
    assert _latents(plain, inputs).video.isfinite().all()


@pytest.mark.parametrize("size", [(64, 96), (160, 224)])
def test_text_encoder_sees_a_bicubic_resize(size):
    frames = (h3.noise(96 * 128 * 3) * 100 + 128).byte().view(2, 96, 128, 3)
    resized = np.stack([Image.fromarray(one.numpy()).resize(size[::-1], Image.Resampling.BICUBIC) for one in frames])
    assert (VisionSegment(frames, *size).pixels().int() - torch.from_numpy(resized)).abs().max() <= 2


def test_interleaved_requests_match_solo_runs_while_one_is_aborted(offloaded):
    requests = [KEYFRAMES, replace(CACHED, steps=12, flow_shift=30.0)]
    together, cancelled = [offloaded.generate(inputs, 5) for inputs in requests], offloaded.generate(SHORT, 6)
    items = [[], []]
    with torch.inference_mode():
        while not next(cancelled):
            pass
        for step, turns in enumerate(zip_longest(*together, fillvalue=())):
            for own, new in zip(items, turns, strict=True):
                own += new
            if step == 8:
                cancelled.close()
    for inputs, own in zip(requests, items, strict=True):
        assert _equal(h3.media(own), h3.media(h3.finish(offloaded.generate(inputs, 5))[0]))


def test_precompute_and_offload_change_no_bit_and_fetch_adaln_once(plain, offloaded):
    fetched = offloaded._context.platform.fetched
    fetched.clear()
    assert _equal(_latents(offloaded, KEYFRAMES), _latents(plain, KEYFRAMES))
    assert fetched[ADALN_SHAPE] == 3  # layers, whatever the steps
    assert fetched[8 * 8, 32] == 2 * 50  # the keys and values of the text encoder's layers
    blocks = offloaded._dits["transformer"].module.transformer_blocks
    assert not any(weight.numel() for weight in blocks.parameters())


def test_first_block_cache_skips_the_same_steps_with_precompute_and_on_every_rank(tiny_h3, plain, offloaded, caches):
    cached = _latents(plain, CACHED)
    (skips,) = caches[0].skips
    assert any(skips) and _equal(_latents(offloaded, CACHED), cached)
    diffusion_config = DiffusionConfig(ParallelConfig(ulysses=2), precompute=True, step_cache=True, task="t2va")
    inputs = replace(CACHED, step_cache=None)
    for latents in run_on_mesh(
        diffusion_config.parallel_config, lambda mesh: _latents(h3.load(tiny_h3, diffusion_config, mesh), inputs)
    ):
        torch.testing.assert_close(latents.video, cached.video, rtol=0, atol=1e-5)
    assert [cache.skips for cache in caches] == [[skips]] * 4
    exact = _latents(plain, inputs)
    assert len(caches) == 4 and 1e-5 < (exact.video - cached.video).abs().max() < 0.1


@pytest.mark.extended
def test_bfloat16_is_near_float32_and_precomputes_exactly(tiny_h3):
    inputs, half = h3.reference_inputs(64, 32, 22), torch.bfloat16
    fp32 = h3.run_omnirt(h3.load(tiny_h3, DiffusionConfig(task="ref2va")), inputs)
    result = h3.run_omnirt(h3.load(tiny_h3, DiffusionConfig(task="ref2va"), dtype=half), inputs)
    assert 1e-4 < (result.video - fp32.video).abs().mean() < 0.02
    assert (result.frames.float() - fp32.frames).abs().mean() < 2 and result.waveform.dtype is torch.float32
    assert _equal(
        _latents(h3.load(tiny_h3, DiffusionConfig(task="ref2va", precompute=True), dtype=half), inputs), result[:2]
    )


@pytest.mark.extended
def test_only_the_first_vae_group_decodes_and_it_splits_the_clips(tiny_h3, plain):
    diffusion_config, inputs = (
        DiffusionConfig(ParallelConfig(ring=4, vae=2), task="t2va"),
        h3.text_inputs(frames=56, steps=1),
    )
    latents = _latents(plain, inputs)

    def decode(mesh):
        pipeline, tiles = h3.load(tiny_h3, diffusion_config, mesh), []
        pipeline._vaes["vae"].decoder.register_forward_hook(lambda *_: tiles.append(None))
        steps = list(pipeline.decode(inputs, latents))
        return len(steps), len(tiles), sum(isinstance(item, Frames) for items in steps for item in items)

    assert run_on_mesh(diffusion_config.parallel_config, decode) == [(3, 2, 4), (3, 1, 0), (0, 0, 0), (0, 0, 0)]


def test_step_of_the_vae_keeps_all_ranks_busy_with_few_tiles():
    assert [clips_per_step(tiles, 8) for tiles in (1, 2, 3, 15, 16, 28)] == [8, 4, 3, 2, 1, 2]
    assert clips_per_step(28, 1) == 1


@pytest.mark.parametrize("tile", [VaeTile(100, 16), VaeTile(64, 8), VaeTile(64, 64), VaeTile(64, 0)])
def test_platforms_tile_that_the_vae_cannot_take_is_refused(plain, tile):
    platform = type("Odd", (CpuPlatform,), {"vae_tile": tile})()
    with pytest.raises(ConfigError, match="multiples of 16"):
        VideoVae(plain._vaes["vae"], platform, Group())
