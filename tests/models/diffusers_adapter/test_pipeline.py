import json
import shutil
from functools import cache, partial
from itertools import zip_longest
from unittest.mock import patch

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from omnirt.device.platform import VaeTile
from omnirt.errors import ConfigError, EngineError
from omnirt.models.diffusers_adapter.pipeline import schedule
from omnirt.platforms.cpu.platform import CpuPlatform
from omnirt.protocol.stage import Frames, Progress
from tests.support.diffusion.adapter import (
    SEED,
    THREE,
    asking,
    assert_same,
    classic,
    classic_pipeline,
    load,
    order_of,
    painted,
    pixels_of,
    spec_of,
)

loaded = cache(load)
slow = partial(pytest.param, marks=pytest.mark.slow)


class SmallTiles(CpuPlatform):
    vae_tile = VaeTile(64, 16)


class OddTiles(CpuPlatform):
    vae_tile = VaeTile(60, 16)


@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize("name", [*THREE, "wan-a14b", "wan-5b"])
def test_it_paints_what_the_classic_pipeline_does(tiny_pipeline, name, guided):
    folder, asked = tiny_pipeline(name), asking(name, guided)
    assert_same(painted(loaded(folder), order_of(folder, asked)), classic(folder, asked))


def test_schnell_reads_256_tokens_in_4_steps(tiny_pipeline):
    folder, size = tiny_pipeline("schnell"), {"prompt": "A red fox", "width": 48, "height": 48, "guidance_scale": 0}
    reference = classic(folder, size | {"num_inference_steps": 4, "max_sequence_length": 256})
    assert_same(painted(loaded(folder), order_of(folder, size)), reference)


@pytest.mark.parametrize("name", [slow("qwen-image"), "flux", "wan"])
def test_what_a_request_leaves_out_is_as_in_diffusers(tiny_pipeline, name):
    folder = tiny_pipeline(name)
    asked = {"prompt": "Tom &amp; Jerry,  " + "running far " * 9, "width": 32, "height": 16}  # more than CLIP reads
    asked |= {"qwen-image": {"negative_prompt": " "}, "flux": {}, "wan": {"num_frames": 1}}[name]
    assert_same(painted(loaded(folder), order_of(folder, asked)), classic(folder, asked))


@pytest.mark.parametrize("name", THREE)
def test_the_comparison_sees_one_letter_of_either_prompt_and_a_little_guidance(tiny_pipeline, name):
    folder, scale = tiny_pipeline(name), "guidance_scale" if name == "wan" else "true_cfg_scale"
    reference = classic(folder, asking(name, True))
    for change in ({"prompt": "A red box"}, {"negative_prompt": "blurry, full"}, {scale: 3.1}):
        picture = painted(loaded(folder), order_of(folder, asking(name, True, **change)))
        assert (picture.latents - reference.latents).abs().max() > 1e-4
        picture.latents = reference.latents
        with pytest.raises(AssertionError):
            assert_same(picture, reference)


@pytest.mark.parametrize("name", THREE)
def test_flow_shift_is_the_schedulers_for_that_request_alone(tiny_pipeline, name):
    folder, asked = tiny_pipeline(name), asking(name)
    pipeline, shift = classic_pipeline(folder), {"flow_shift" if name == "wan" else "shift": 7.0}
    shifted = pipeline.scheduler.from_config({**pipeline.scheduler.config, "_use_default_values": []} | shift)
    shifted.register_to_config(use_dynamic_shifting=False)
    with patch.object(pipeline, "scheduler", shifted):
        reference = classic(folder, asked)
    assert_same(painted(loaded(folder), order_of(folder, asked | {"flow_shift": 7.0})), reference)
    plain = painted(loaded(folder), order_of(folder, asked))
    assert_same(plain, classic(folder, asked))
    assert (plain.latents - reference.latents).abs().max() > 1e-3


@pytest.mark.parametrize("name", THREE)
def test_every_schedule_that_is_accepted_has_its_steps_and_stays_finite(tiny_pipeline, name):
    folder = tiny_pipeline(name)
    order = order_of(folder, asking(name))
    for steps, shift in [(1, None), (2, None), (1, 100.0), (200, 0.01), (200, 100.0)]:
        scheduler = schedule(spec_of(folder).layout, replace(order, steps=steps, flow_shift=shift))
        latents = torch.ones(1, 2, 2)
        for level in scheduler.timesteps:
            latents = scheduler.step(latents / 2, level, latents).prev_sample
        assert len(scheduler.timesteps) == steps and latents.isfinite().all(), (steps, shift)


@pytest.mark.parametrize("name", THREE)
def test_a_step_is_an_encoder_a_noise_level_or_a_piece_of_the_result(tiny_pipeline, name):
    folder = tiny_pipeline(name)
    with torch.inference_mode():
        steps = list(loaded(folder).generate(order_of(folder, asking(name, True)), SEED))
    assert steps[:5] == [[], [], [Progress(1, 3)], [Progress(2, 3)], [Progress(3, 3)]]
    assert [(type(item), item.data.dtype, *item.data.shape) for (item,) in steps[5:]] == [
        (Frames, torch.uint8, count, 48, 80, 3) for count in ((1, 4, 4) if name == "wan" else (1,))
    ]


@pytest.mark.parametrize("name", ["qwen-image", "flux", "wan-a14b"])
def test_interleaved_requests_equal_each_alone_though_one_is_dropped(tiny_pipeline, name):
    folder = tiny_pipeline(name)
    painter, state = loaded(folder), torch.get_rng_state()
    other = asking(name, prompt="Rain", width=32, flow_shift=2.0, num_inference_steps=4, step_cache=True)
    orders = [order_of(folder, asking(name, True)), order_of(folder, other)]
    with torch.inference_mode():
        dropped = painter.generate(orders[0], 99)
        for _ in range(6):
            next(dropped)
        steps = list(zip_longest(*(painter.generate(order, seed) for seed, order in enumerate(orders)), fillvalue=[]))
        dropped.close()
    for seed, order in enumerate(orders):
        mixed = pixels_of([item for step in steps for item in step[seed]])
        assert torch.equal(mixed, painted(painter, order, seed).pixels)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["qwen-image", "flux", slow("wan"), "wan-5b"])
def test_tiles_of_the_platforms_size_give_diffusers_tiled_decode(tiny_pipeline, name):
    folder = tiny_pipeline(name)
    asked = asking(name, width=160, height=96, num_inference_steps=2) | ({"num_frames": 5} if "wan" in name else {})
    vae = classic_pipeline(folder).vae
    sizes = {"tile_sample_min_size": 64, "tile_latent_min_size": 8}
    if name != "flux":
        sizes = {f"tile_sample_min_{side}": 64 for side in ("height", "width")}
        sizes |= {f"tile_sample_stride_{side}": 48 for side in ("height", "width")}
    with patch.multiple(vae, use_tiling=True, **sizes):
        reference = classic(folder, asked)
    order = order_of(folder, asked)
    assert_same(painted(load(folder, platform=SmallTiles(), tiling=True), order), reference)
    assert (painted(load(folder, platform=SmallTiles()), order).pixels - reference.pixels).abs().max() > 2


def test_tiles_that_would_cut_a_latent_are_refused(tiny_pipeline):
    with pytest.raises(ConfigError, match="multiples of 8 pixels"):
        load(tiny_pipeline("flux"), platform=OddTiles(), tiling=True)


@pytest.mark.parametrize("name", ["qwen-image", "flux", "wan-a14b"])
def test_offload_changes_nothing(tiny_pipeline, name):
    folder = tiny_pipeline(name)
    order = order_of(folder, asking(name, True))
    assert_same(painted(load(folder, offload=True), order), painted(loaded(folder), order), 0)


@pytest.mark.parametrize("name", THREE)
def test_the_step_cache_follows_the_request_and_else_the_stage(tiny_pipeline, name):
    folder = tiny_pipeline(name)
    order = order_of(folder, asking(name, True, width=16, height=16, num_inference_steps=8))
    plain, cached = loaded(folder), load(folder, step_cache=True)
    with patch("omnirt.models.common.diffusion.step_cache.Branch._is_like_before", return_value=True):
        off, on, asked_off, asked_on = (
            painted(painter, replace(order, step_cache=asked)).latents
            for painter, asked in ((plain, None), (cached, None), (cached, False), (plain, True))
        )
    assert torch.equal(off, asked_off) and torch.equal(on, asked_on)
    assert 0 < (on - off).norm() < 0.2 * off.norm()


@pytest.mark.parametrize("name", THREE)
def test_bfloat16_stays_near_diffusers(tiny_pipeline, name):
    folder, asked = tiny_pipeline(name), asking(name, True)
    picture = painted(load(folder, dtype=torch.bfloat16), order_of(folder, asked))
    # Wan's noise is float32 whatever the weights are; the others' is drawn in their dtype.
    reference = classic(folder, asked, dtype=torch.float32 if name == "wan" else torch.bfloat16)
    assert picture.latents.dtype == reference.latents.dtype
    assert (picture.latents - reference.latents).norm() < 0.03 * reference.latents.norm()
    assert (picture.pixels - reference.pixels).abs().mean() < 2


def test_latents_that_overflow_fail_the_request_rather_than_paint_black(tiny_pipeline, tmp_path):
    folder = shutil.copytree(tiny_pipeline("flux"), tmp_path / "flux")
    weights = load_file(path := folder / "transformer/diffusion_pytorch_model.safetensors")
    save_file(
        {name: weight.clone() for name, weight in weights.items()} | {"proj_out.bias": torch.full([16], 1e5)}, path
    )
    with pytest.raises(EngineError, match=r"overflowed in torch\.float16; try --dtype bfloat16"):
        painted(load(folder, dtype=torch.float16), order_of(folder, asking("flux")))


def _as_published(folder, part, tokenizer):
    """Without tokenizer.json, and under the name that transformers 4 gave the class."""
    model = json.loads((folder / part / "tokenizer.json").read_text())["model"]
    (folder / part / "tokenizer.json").unlink()
    (folder / part / "vocab.json").write_text(json.dumps(model["vocab"]))
    (folder / part / "merges.txt").write_text("#version: 0.2\n")
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | tokenizer))


def test_flux_loads_as_transformers_4_saved_it(tiny_pipeline, tmp_path):
    tiny, asked = tiny_pipeline("flux"), asking("flux")
    folder = shutil.copytree(tiny, tmp_path / "flux")
    _as_published(folder, "tokenizer", {"tokenizer_2": ["transformers", "T5TokenizerFast"]})
    weights = load_file(tiny / "text_encoder/model.safetensors")
    renamed = {f"text_model.{name.removeprefix('text_model.')}": weight for name, weight in weights.items()}
    save_file(renamed, folder / "text_encoder/model.safetensors")
    assert_same(painted(load(folder), order_of(folder, asked)), classic(tiny, asked))


def test_qwen_image_loads_as_transformers_4_saved_it(tiny_pipeline, tmp_path):
    tiny, asked = tiny_pipeline("qwen-image"), asking("qwen-image")
    folder = shutil.copytree(tiny, tmp_path / "qwen-image")
    _as_published(folder, "tokenizer", {})
    config = json.loads((path := folder / "text_encoder/config.json").read_text())
    text = config["text_config"]
    rope = text.pop("rope_parameters")
    text |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope | {"type": "default"}}
    path.write_text(json.dumps(text | config))
    assert_same(painted(load(folder), order_of(folder, asked)), classic(tiny, asked))
