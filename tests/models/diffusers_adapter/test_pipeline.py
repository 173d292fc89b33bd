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
from omnirt.models.diffusers_adapter.pipeline import make_scheduler
from omnirt.platforms.cpu.platform import CpuPlatform
from omnirt.protocol.outputs import Frames, Progress
from tests.support.diffusion.adapter import (
    MODELS,
    SEED,
    assert_same,
    classic_pipeline,
    generate,
    load,
    load_spec,
    make_inputs,
    make_params,
    pixels_of,
    run_diffusers,
)

loaded = cache(load)
slow = partial(pytest.param, marks=pytest.mark.slow)


class SmallTiles(CpuPlatform):
    vae_tile = VaeTile(64, 16)


class OddTiles(CpuPlatform):
    vae_tile = VaeTile(60, 16)


@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize("name", [*MODELS, "wan-a14b", "wan-5b"])
def test_output_matches_diffusers(tiny_pipeline, name, guided):
    folder, params = tiny_pipeline(name), make_params(name, guided)
    assert_same(generate(loaded(folder), make_inputs(folder, params)), run_diffusers(folder, params))


def test_schnell_defaults_to_256_tokens_and_4_steps(tiny_pipeline):
    folder, size = tiny_pipeline("schnell"), {"prompt": "A red fox", "width": 48, "height": 48, "guidance_scale": 0}
    reference = run_diffusers(folder, size | {"num_inference_steps": 4, "max_sequence_length": 256})
    assert_same(generate(loaded(folder), make_inputs(folder, size)), reference)


@pytest.mark.parametrize("name", [slow("qwen-image"), "flux", "wan"])
def test_defaults_match_diffusers(tiny_pipeline, name):
    folder = tiny_pipeline(name)
    params = {"prompt": "Tom &amp; Jerry,  " + "running far " * 9, "width": 32, "height": 16}  # more than CLIP reads
    params |= {"qwen-image": {"negative_prompt": " "}, "flux": {}, "wan": {"num_frames": 1}}[name]
    assert_same(generate(loaded(folder), make_inputs(folder, params)), run_diffusers(folder, params))


@pytest.mark.parametrize("name", MODELS)
def test_parity_check_detects_a_small_change_of_prompt_or_guidance(tiny_pipeline, name):
    folder, scale = tiny_pipeline(name), "guidance_scale" if name == "wan" else "true_cfg_scale"
    reference = run_diffusers(folder, make_params(name, True))
    for change in ({"prompt": "A red box"}, {"negative_prompt": "blurry, full"}, {scale: 3.1}):
        result = generate(loaded(folder), make_inputs(folder, make_params(name, True, **change)))
        assert (result.latents - reference.latents).abs().max() > 1e-4
        result.latents = reference.latents
        with pytest.raises(AssertionError):
            assert_same(result, reference)


@pytest.mark.parametrize("name", MODELS)
def test_flow_shift_applies_only_to_its_request(tiny_pipeline, name):
    folder, params = tiny_pipeline(name), make_params(name)
    pipeline, shift = classic_pipeline(folder), {"flow_shift" if name == "wan" else "shift": 7.0}
    shifted = pipeline.scheduler.from_config({**pipeline.scheduler.config, "_use_default_values": []} | shift)
    shifted.register_to_config(use_dynamic_shifting=False)
    with patch.object(pipeline, "scheduler", shifted):
        reference = run_diffusers(folder, params)
    assert_same(generate(loaded(folder), make_inputs(folder, params | {"flow_shift": 7.0})), reference)
    plain = generate(loaded(folder), make_inputs(folder, params))
    assert_same(plain, run_diffusers(folder, params))
    assert (plain.latents - reference.latents).abs().max() > 1e-3


@pytest.mark.parametrize("name", MODELS)
def test_every_schedule_that_is_accepted_has_its_steps_and_stays_finite(tiny_pipeline, name):
    folder = tiny_pipeline(name)
    inputs = make_inputs(folder, make_params(name))
    for steps, shift in [(1, None), (2, None), (1, 100.0), (200, 0.01), (200, 100.0)]:
        scheduler = make_scheduler(load_spec(folder).config, replace(inputs, steps=steps, flow_shift=shift))
        latents = torch.ones(1, 2, 2)
        for timestep in scheduler.timesteps:
            latents = scheduler.step(latents / 2, timestep, latents).prev_sample
        assert len(scheduler.timesteps) == steps and latents.isfinite().all(), (steps, shift)


@pytest.mark.parametrize("name", MODELS)
def test_pipeline_yields_after_each_prompt_timestep_and_decoded_chunk(tiny_pipeline, name):
    folder = tiny_pipeline(name)
    with torch.inference_mode():
        steps = list(loaded(folder).generate(make_inputs(folder, make_params(name, True)), SEED))
    assert steps[:5] == [[], [], [Progress(1, 3)], [Progress(2, 3)], [Progress(3, 3)]]
    assert [(type(item), item.data.dtype, *item.data.shape) for (item,) in steps[5:]] == [
        (Frames, torch.uint8, count, 48, 80, 3) for count in ((1, 4, 4) if name == "wan" else (1,))
    ]


@pytest.mark.parametrize("name", ["qwen-image", "flux", "wan-a14b"])
def test_interleaved_requests_match_solo_runs_while_one_is_aborted(tiny_pipeline, name):
    folder = tiny_pipeline(name)
    pipeline, state = loaded(folder), torch.get_rng_state()
    other = make_params(name, prompt="Rain", width=32, flow_shift=2.0, num_inference_steps=4, step_cache=True)
    requests = [make_inputs(folder, make_params(name, True)), make_inputs(folder, other)]
    with torch.inference_mode():
        dropped = pipeline.generate(requests[0], 99)
        for _ in range(6):
            next(dropped)
        steps = list(
            zip_longest(*(pipeline.generate(inputs, seed) for seed, inputs in enumerate(requests)), fillvalue=[])
        )
        dropped.close()
    for seed, inputs in enumerate(requests):
        mixed = pixels_of([item for step in steps for item in step[seed]])
        assert torch.equal(mixed, generate(pipeline, inputs, seed).pixels)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["qwen-image", "flux", slow("wan"), "wan-5b"])
def test_tiles_of_the_platforms_size_give_diffusers_tiled_decode(tiny_pipeline, name):
    folder = tiny_pipeline(name)
    params = make_params(name, width=160, height=96, num_inference_steps=2) | (
        {"num_frames": 5} if "wan" in name else {}
    )
    vae = classic_pipeline(folder).vae
    sizes = {"tile_sample_min_size": 64, "tile_latent_min_size": 8}
    if name != "flux":
        sizes = {f"tile_sample_min_{side}": 64 for side in ("height", "width")}
        sizes |= {f"tile_sample_stride_{side}": 48 for side in ("height", "width")}
    with patch.multiple(vae, use_tiling=True, **sizes):
        reference = run_diffusers(folder, params)
    inputs = make_inputs(folder, params)
    assert_same(generate(load(folder, platform=SmallTiles(), tiling=True), inputs), reference)
    assert (generate(load(folder, platform=SmallTiles()), inputs).pixels - reference.pixels).abs().max() > 2


def test_tiles_that_would_cut_a_latent_are_refused(tiny_pipeline):
    with pytest.raises(ConfigError, match="multiples of 8 pixels"):
        load(tiny_pipeline("flux"), platform=OddTiles(), tiling=True)


@pytest.mark.parametrize("name", ["qwen-image", "flux", "wan-a14b"])
def test_offload_changes_nothing(tiny_pipeline, name):
    folder = tiny_pipeline(name)
    inputs = make_inputs(folder, make_params(name, True))
    assert_same(generate(load(folder, offload=True), inputs), generate(loaded(folder), inputs), 0)


@pytest.mark.parametrize("name", MODELS)
def test_request_overrides_the_stages_first_block_cache_setting(tiny_pipeline, name):
    folder = tiny_pipeline(name)
    inputs = make_inputs(folder, make_params(name, True, width=16, height=16, num_inference_steps=8))
    plain, cached = loaded(folder), load(folder, step_cache=True)
    with patch("omnirt.models.common.diffusion.first_block_cache.BranchCache._is_similar", return_value=True):
        off, on, forced_off, forced_on = (
            generate(pipeline, replace(inputs, step_cache=params)).latents
            for pipeline, params in ((plain, None), (cached, None), (cached, False), (plain, True))
        )
    assert torch.equal(off, forced_off) and torch.equal(on, forced_on)
    assert 0 < (on - off).norm() < 0.2 * off.norm()


@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_stays_near_diffusers(tiny_pipeline, name):
    folder, params = tiny_pipeline(name), make_params(name, True)
    result = generate(load(folder, dtype=torch.bfloat16), make_inputs(folder, params))
    # Wan's noise is float32 whatever the weights are; the others sample it in the weights' dtype.
    reference = run_diffusers(folder, params, dtype=torch.float32 if name == "wan" else torch.bfloat16)
    assert result.latents.dtype == reference.latents.dtype
    assert (result.latents - reference.latents).norm() < 0.03 * reference.latents.norm()
    assert (result.pixels - reference.pixels).abs().mean() < 2


def test_overflow_fails_the_request_instead_of_returning_a_black_image(tiny_pipeline, tmp_path):
    folder = shutil.copytree(tiny_pipeline("flux"), tmp_path / "flux")
    weights = load_file(path := folder / "transformer/diffusion_pytorch_model.safetensors")
    save_file(
        {name: weight.clone() for name, weight in weights.items()} | {"proj_out.bias": torch.full([16], 1e5)}, path
    )
    with pytest.raises(EngineError, match=r"overflowed in torch\.float16; try --dtype bfloat16"):
        generate(load(folder, dtype=torch.float16), make_inputs(folder, make_params("flux")))


def _as_published(folder, part, tokenizer):
    """Rewrite a tokenizer as transformers 4 saved it: without tokenizer.json, and under its old class name."""
    model = json.loads((folder / part / "tokenizer.json").read_text())["model"]
    (folder / part / "tokenizer.json").unlink()
    (folder / part / "vocab.json").write_text(json.dumps(model["vocab"]))
    (folder / part / "merges.txt").write_text("#version: 0.2\n")
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | tokenizer))


def test_flux_loads_as_transformers_4_saved_it(tiny_pipeline, tmp_path):
    tiny, params = tiny_pipeline("flux"), make_params("flux")
    folder = shutil.copytree(tiny, tmp_path / "flux")
    _as_published(folder, "tokenizer", {"tokenizer_2": ["transformers", "T5TokenizerFast"]})
    weights = load_file(tiny / "text_encoder/model.safetensors")
    renamed = {f"text_model.{name.removeprefix('text_model.')}": weight for name, weight in weights.items()}
    save_file(renamed, folder / "text_encoder/model.safetensors")
    assert_same(generate(load(folder), make_inputs(folder, params)), run_diffusers(tiny, params))


def test_qwen_image_loads_as_transformers_4_saved_it(tiny_pipeline, tmp_path):
    tiny, params = tiny_pipeline("qwen-image"), make_params("qwen-image")
    folder = shutil.copytree(tiny, tmp_path / "qwen-image")
    _as_published(folder, "tokenizer", {})
    config = json.loads((path := folder / "text_encoder/config.json").read_text())
    text = config["text_config"]
    rope = text.pop("rope_parameters")
    text |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope | {"type": "default"}}
    path.write_text(json.dumps(text | config))
    assert_same(generate(load(folder), make_inputs(folder, params)), run_diffusers(tiny, params))
