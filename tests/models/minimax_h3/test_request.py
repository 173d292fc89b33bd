import functools

import pytest

from omnirt.config.schema import Limits
from omnirt.errors import InvalidRequestError
from omnirt.media.protocol import MediaInfo
from omnirt.models.minimax_h3 import request
from omnirt.models.minimax_h3.inputs import CanvasConfig, H3Inputs
from omnirt.models.minimax_h3.references import ProbedFile
from omnirt.models.minimax_h3.request import validate_request
from omnirt.protocol.diffusion import Attachment, DiffusionParams, OutputSpec
from omnirt.protocol.payload import from_payload


async def accept(canvas=CanvasConfig(), loaded=None, **fields):  # noqa: B008
    return await validate_request(DiffusionParams(**{"prompt": "a fox"} | fields), Limits(), canvas, loaded)


async def test_defaults_are_five_seconds_of_16_9_video_with_audio():
    validated = await accept()
    assert validated.output_spec == OutputSpec(1344, 768, 50, 124, 24, 32_000)
    inputs = from_payload(await validated.prepare_inputs(), H3Inputs)
    assert (inputs.task, inputs.prompt, inputs.width, inputs.height, inputs.frames) == ("t2va", "a fox", 1344, 768, 124)


async def test_parameters_reach_the_pipeline_inputs():
    fields = {"flow_shift": 7.0, "audio_flow_shift": 2.0, "step_cache": True}
    neutral = {"negative_prompt": "", "guidance_scale": 1.0, "fps": 24.0, "short_edge": 768}
    validated = await accept(num_inference_steps=3, generate_sound=False, **fields, **neutral)
    assert (await validated.prepare_inputs()).items() >= (fields | {"steps": 3, "with_audio": False}).items()
    assert (validated.output_spec.steps, validated.output_spec.sample_rate) == (3, 0)


@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ({"width": 1280, "height": 720}, (1280, 704)),
        ({"width": 720, "height": 1280}, (704, 1280)),
        ({"width": 1792, "height": 1024}, (1344, 768)),
        ({"width": 1024, "height": 1792}, (768, 1344)),
        ({"width": 1920, "height": 1080}, (1344, 768)),
        ({"width": 1000, "height": 1000}, (768, 768)),
        ({"width": 960, "height": 576, "aspect_ratio": "16:9"}, (960, 576)),
        ({"aspect_ratio": "21:9"}, (1536, 672)),
        ({"aspect_ratio": "3:4"}, (768, 1024)),
        ({"aspect_ratio": "9:16", "short_edge": 768}, (768, 1344)),
        ({"aspect_ratio": "4:3", "short_edge": 480}, (640, 480)),
        ({"aspect_ratio": "1:1", "short_edge": 768, "canvas": CanvasConfig(64, 64 * 96, 64)}, (64, 64)),
        ({"width": 720, "height": 1280, "canvas": CanvasConfig(64, 64 * 96, 64)}, (64, 96)),
    ],
)
async def test_output_spec_has_the_resolved_size(fields, size):
    output_spec = (await accept(**fields)).output_spec
    assert (output_spec.width, output_spec.height) == size


@pytest.mark.parametrize(
    ("fields", "frames"),
    [
        ({"seconds": 4}, 107),
        ({"seconds": 8}, 192),
        ({"seconds": 8.7}, 209),
        ({"seconds": 15}, 362),
        ({"num_frames": 108}, 124),
        ({"num_frames": 120, "seconds": 5}, 124),
    ],
)
async def test_a_length_is_rounded_up_to_whole_clips(fields, frames):
    assert (await accept(**fields)).output_spec.frames == frames


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": " "}, "prompt"),
        ({"negative_prompt": "blur"}, "negative_prompt"),
        ({"guidance_scale": 5}, "guidance_scale"),
        ({"true_cfg_scale": 4}, "true_cfg_scale"),
        ({"num_inference_steps": 0}, "num_inference_steps"),
        ({"num_inference_steps": 201}, "num_inference_steps"),
        ({"flow_shift": 0}, "flow_shift"),
        ({"audio_flow_shift": float("nan")}, "audio_flow_shift"),
        ({"seconds": 3.9}, "seconds"),
        ({"seconds": 16}, "seconds"),
        ({"seconds": float("nan")}, "seconds"),
        ({"num_frames": 90}, "num_frames"),
        ({"num_frames": 363}, "num_frames"),
        ({"num_frames": 209, "seconds": 5}, "num_frames"),
        ({"fps": 30}, "fps"),
        ({"short_edge": 720}, "short_edge"),
        ({"short_edge": 1440}, "short_edge"),
        ({"short_edge": 480, "width": 1344, "height": 768}, "short_edge"),
        ({"width": 640}, "height"),
        ({"width": 31, "height": 64}, "size"),
        ({"width": 1300, "height": 320}, "size"),
        ({"width": 10**400, "height": 320}, "size"),
        ({"aspect_ratio": "wide"}, "aspect_ratio"),
        ({"aspect_ratio": "5:1"}, "aspect_ratio"),
        ({"aspect_ratio": "0:0"}, "aspect_ratio"),
        ({"aspect_ratio": "4:3", "width": 1280, "height": 720}, "aspect_ratio"),
        ({"frame_indices": (0,)}, "frame_indices"),
        ({"task": "i2v"}, "task"),
        ({"task": "fl2va"}, "task"),
        ({"task": "ref2va"}, "task"),
        ({"loaded": "ref2va"}, "task"),
    ],
)
async def test_invalid_parameter_is_rejected_by_name(fields, param):
    with pytest.raises(InvalidRequestError) as caught:
        await accept(**fields)
    assert caught.value.param == param


@pytest.fixture
def attach(monkeypatch):
    """Makes requests whose files are not opened: each has the kind that it declares."""

    async def probe_files(decoder, attachments, limits):
        return [ProbedFile(each, MediaInfo(each.kind, 300, 400)) for each in attachments]

    monkeypatch.setattr(request, "probe_files", probe_files)
    file = functools.partial(Attachment, None)
    return lambda kinds, **fields: accept(
        attachments=[file(f"file {index}", kind) for index, kind in enumerate(kinds.split())], **fields
    )


@pytest.mark.parametrize(
    ("kinds", "fields", "task", "anchors", "size"),
    [
        ("", {"loaded": "fl2va"}, "t2va", (), (1344, 768)),
        ("image", {}, "fl2va", ("first",), (768, 1024)),
        ("image", {"frame_indices": (-1,), "aspect_ratio": "1:1"}, "fl2va", ("last",), (768, 768)),
        ("image image", {"width": 640, "height": 480}, "fl2va", ("first", "last"), (640, 480)),
        ("image", {"task": "ref2va"}, "ref2va", (), (1344, 768)),
        ("image", {"loaded": "ref2va"}, "ref2va", (), (1344, 768)),
        ("image image image", {}, "ref2va", (), (1344, 768)),
        ("audio image", {}, "ref2va", (), (1344, 768)),
        ("video", {}, "ref2va", (), (1344, 768)),
    ],
)
async def test_the_task_follows_from_the_files(attach, kinds, fields, task, anchors, size):
    validated = await attach(kinds, **fields)
    assert (validated.inputs.task, validated.anchors) == (task, anchors)
    assert (validated.output_spec.width, validated.output_spec.height) == size


@pytest.mark.parametrize(
    ("kinds", "fields", "message"),
    [
        ("audio audio", {}, "file 0: audio cannot stand alone"),
        ("image image image", {"task": "fl2va"}, "file 2: .* set `task` to ref2va"),
        ("image image image", {"loaded": "fl2va"}, "task: this request is ref2va"),
        ("image video", {"task": "fl2va"}, "file 1: fl2va takes one or two images"),
        ("image", {"task": "t2va"}, "file 0: the task t2va takes no media"),
        ("image", {"frame_indices": (0, -1)}, r"frame_indices: it must be \[0\] or \[-1\]"),
        ("image image", {"frame_indices": (0, 5)}, r"frame_indices: it must be \[0, -1\]"),
        ("video", {"frame_indices": (0,)}, "frame_indices: .* this request is ref2va"),
        ("video", {"loaded": "fl2va"}, "task: this request is ref2va, and the server has loaded only t2va and fl2va"),
        ("image", {"loaded": "ref2va", "frame_indices": (0,)}, "task: this request is fl2va"),
        ("image", {"loaded": "t2va"}, "task: this request is fl2va"),
    ],
)
async def test_files_that_do_not_fit_the_task_are_refused(attach, kinds, fields, message):
    with pytest.raises(InvalidRequestError, match=message):
        await attach(kinds, **fields)
