import asyncio
import json
import shutil
from pathlib import Path

import pytest

from omnirt.config.schema import Limits
from omnirt.errors import ConfigError, InvalidRequestError
from omnirt.protocol.diffusion import Attachment, DiffusionParams, OutputSpec
from tests.support.diffusion.adapter import MODELS, load_spec, make_inputs, validate

_NAN = float("nan")


@pytest.fixture
def edited(tiny_pipeline, tmp_path):
    def edit(name, file, **changes):
        folder = shutil.copytree(tiny_pipeline(name), tmp_path / name)
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
        return folder

    return edit


@pytest.mark.parametrize(
    ("name", "output_spec"),
    [
        ("qwen-image", OutputSpec(1024, 1024, 50)),
        ("flux", OutputSpec(1024, 1024, 28)),
        ("wan", OutputSpec(832, 480, 50, 81, 16)),
        ("wan-5b", OutputSpec(1280, 704, 50, 121, 24)),
    ],
)
def test_defaults_are_the_architectures_but_small_for_a_tiny_checkpoint(tiny_pipeline, edited, name, output_spec):
    assert validate(edited(name, "model_index.json", _usual={}), {}).output_spec == output_spec
    tiny = validate(tiny_pipeline(name), {}).output_spec
    assert max(tiny.width, tiny.height) <= 96 and tiny.frames <= 9


@pytest.mark.parametrize("name", MODELS)
def test_openai_client_sizes_are_accepted_unchanged(tiny_pipeline, name):
    for size in [(1024, 1024), (1280, 720), (720, 1280), *[(1792, 1024), (1024, 1536), (256, 256)] * (name != "wan")]:
        output_spec = validate(tiny_pipeline(name), dict(zip(("width", "height"), size, strict=True))).output_spec
        assert (output_spec.width, output_spec.height) == size


@pytest.mark.parametrize(
    ("name", "params", "expected"),
    [
        ("wan", {"seconds": 4}, (96, 64, 65, 16)),
        ("wan", {"seconds": 12}, (96, 64, 193, 16)),
        ("wan", {"seconds": 8, "width": 1280, "height": 720}, (1280, 720, 129, 16)),
        ("wan", {"seconds": 5, "num_frames": 81, "generate_sound": False}, (96, 64, 81, 16)),
        ("wan", {"seconds": 1, "fps": 24}, (96, 64, 25, 24)),
        ("wan", {"num_frames": 1}, (96, 64, 1, 16)),
        ("wan", {"num_frames": 32}, (96, 64, 33, 16)),
        ("wan-5b", {"seconds": 4, "width": 1280, "height": 720}, (1280, 704, 97, 24)),
        ("flux", {"aspect_ratio": "4:1"}, (128, 32, 1, 0)),
        ("flux", {"aspect_ratio": "16:9", "width": 1344, "height": 768}, (1344, 768, 1, 0)),
    ],
)
def test_output_spec_has_the_resolved_size_and_length(tiny_pipeline, name, params, expected):
    output_spec, inputs = validate(tiny_pipeline(name), params).output_spec, make_inputs(tiny_pipeline(name), params)
    assert (output_spec.width, output_spec.height, output_spec.frames, output_spec.fps) == expected
    assert (inputs.width, inputs.height, inputs.frames) == expected[:3]


@pytest.mark.parametrize(
    ("name", "params", "scale"),
    [
        ("qwen-image", {}, 1),
        ("qwen-image", {"negative_prompt": ""}, 4),
        ("qwen-image", {"true_cfg_scale": 2.0}, 2),
        ("flux", {"negative_prompt": ""}, 1),
        ("flux", {"true_cfg_scale": 2.0}, 2),
        ("wan", {}, 5),
        ("wan", {"guidance_scale": 0.0}, 1),
    ],
)
def test_guidance_runs_where_its_scale_is_above_one(tiny_pipeline, name, params, scale):
    inputs = make_inputs(tiny_pipeline(name), params)
    assert (inputs.cfg_scale, inputs.negative_prompt is not None) == (scale, scale > 1)


@pytest.mark.parametrize(
    ("name", "params", "param"),
    [
        ("flux", {"prompt": " "}, "prompt"),
        ("flux", {"prompt": "a" * 10_000}, "prompt"),
        ("flux", {"width": 1920, "height": 1080}, "size"),
        ("flux", {"width": 2048, "height": 2048}, "size"),
        ("flux", {"width": 0, "height": 0}, "size"),
        ("flux", {"width": 16, "height": 1024}, "size"),
        ("flux", {"width": 64}, "height"),
        ("flux", {"width": 64, "height": 64, "aspect_ratio": "16:9"}, "aspect_ratio"),
        ("flux", {"aspect_ratio": "wide"}, "aspect_ratio"),
        ("flux", {"aspect_ratio": "1:0"}, "aspect_ratio"),
        ("flux", {"num_inference_steps": 0}, "num_inference_steps"),
        ("flux", {"num_inference_steps": 201}, "num_inference_steps"),
        ("flux", {"guidance_scale": _NAN}, "guidance_scale"),
        ("flux", {"true_cfg_scale": 0.5}, "true_cfg_scale"),
        ("flux", {"flow_shift": 0.0}, "flow_shift"),
        ("flux", {"negative_prompt": "blurry"}, "negative_prompt"),
        ("flux", {"seconds": 4}, "seconds"),
        ("flux", {"num_frames": 5}, "num_frames"),
        ("flux", {"fps": 16}, "fps"),
        ("schnell", {"guidance_scale": 3.5}, "guidance_scale"),
        ("qwen-image", {"guidance_scale": 3.5}, "guidance_scale"),
        ("wan", {"true_cfg_scale": 4.0}, "true_cfg_scale"),
        ("wan", {"guidance_scale": 1.0, "negative_prompt": "blurry"}, "negative_prompt"),
        ("wan", {"negative_prompt": "a" * 600}, "negative_prompt"),
        ("wan", {"width": 1792, "height": 1024}, "size"),
        ("wan", {"seconds": 12, "width": 1280, "height": 720}, "seconds"),
        ("wan", {"seconds": 13}, "seconds"),
        ("wan", {"seconds": 0}, "seconds"),
        ("wan", {"seconds": _NAN}, "seconds"),
        ("wan", {"num_frames": 196}, "num_frames"),
        ("wan", {"num_frames": 0}, "num_frames"),
        ("wan", {"seconds": 4, "num_frames": 81}, "num_frames"),
        ("wan", {"fps": 0}, "fps"),
        ("wan", {"generate_sound": True}, "generate_sound"),
        ("wan", {"audio_flow_shift": 3.0}, "audio_flow_shift"),
        ("wan", {"short_edge": 768}, "short_edge"),
        ("wan", {"task": "fl2va"}, "task"),
        ("wan", {"frame_indices": (0,)}, "frame_indices"),
        ("wan", {"attachments": [Attachment(Path("cat.png"), "input_reference")]}, "input_reference"),
        ("wan-5b", {"width": 16, "height": 16}, "size"),
    ],
)
def test_invalid_parameter_is_rejected_by_name(tiny_pipeline, name, params, param):
    with pytest.raises(InvalidRequestError) as refusal:
        validate(tiny_pipeline(name), params)
    assert refusal.value.param == param


@pytest.mark.parametrize(("name", "limit"), [("qwen-image", 1024), ("flux", 512), ("schnell", 256), ("wan", 512)])
def test_a_prompt_may_fill_the_encoder_and_one_token_more_is_refused(tiny_pipeline, name, limit):
    folder = tiny_pipeline(name)
    letters = limit - (len(make_inputs(folder, {"prompt": "a"}).prompt[0]) - 35 if name == "qwen-image" else 2)
    assert validate(folder, {"prompt": "a" * letters}).output_spec.steps
    with pytest.raises(InvalidRequestError, match=f"it has {limit + 1} tokens, and .* takes at most {limit}"):
        validate(folder, {"prompt": "a" * (letters + 1)})


def test_wan_normalizes_full_width_punctuation(tiny_pipeline):
    pytest.importorskip("ftfy")
    wide, plain = (make_inputs(tiny_pipeline("wan"), {"prompt": f"fox{comma}rain"}).prompt for comma in "\uff0c,")
    assert wide == plain


def test_concurrently_validated_requests_get_their_own_tokens(tiny_pipeline):
    folder, prompts = tiny_pipeline("flux"), ["fox " * count for count in range(1, 30)]

    async def together():
        requests = await asyncio.gather(
            *(load_spec(folder).validate(DiffusionParams(prompt), Limits()) for prompt in prompts)
        )
        return [(await request.prepare_inputs())["prompt"] for request in requests]

    assert asyncio.run(together()) == [make_inputs(folder, {"prompt": prompt}).prompt for prompt in prompts]


@pytest.mark.parametrize(
    ("name", "file", "changes", "cause"),
    [
        ("flux", "model_index.json", {"_class_name": "FluxKontextPipeline"}, "is a FluxKontextPipeline; .* FluxPip"),
        ("flux", "model_index.json", {"_class_name": ["pipeline", "Own"]}, "Own"),
        ("flux", "model_index.json", {"text_encoder_2": [None, None]}, "text_encoder_2 .* is missing"),
        ("flux", "model_index.json", {"vae": ["own", "AutoencoderKL"]}, "is own.AutoencoderKL"),
        ("flux", "model_index.json", {"scheduler": ["diffusers", "DDIMScheduler"]}, "is DDIMScheduler"),
        ("flux", "transformer/config.json", {"in_channels": 384}, "takes 384 channels"),
        ("flux", "transformer/config.json", {"quantization_config": {"bits": 4}}, "sets quantization_config"),
        ("flux", "scheduler/scheduler_config.json", {"stochastic_sampling": True}, "sets stochastic_sampling"),
        ("qwen-image", "transformer/config.json", {"zero_cond_t": True}, "sets zero_cond_t"),
        ("wan", "transformer/config.json", {"image_dim": 1280}, "sets image_dim"),
        ("wan", "model_index.json", {"boundary_ratio": 0.9}, "transformer_2 .* is missing"),
    ],
)
def test_other_pipelines_and_variants_are_refused_by_name(edited, name, file, changes, cause):
    with pytest.raises(ConfigError, match=cause):
        load_spec(edited(name, file, **changes))


@pytest.mark.parametrize("file", ["tokenizer_2/tokenizer.json", "vae/diffusion_pytorch_model.safetensors"])
def test_missing_file_fails_start_up_and_is_named(edited, file):
    ((folder := edited("flux", "model_index.json")) / file).unlink()
    with pytest.raises(ConfigError, match=file):
        load_spec(folder).download()
