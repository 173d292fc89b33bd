"""From the bytes that clients send to `DiffusionParams`."""

import base64
import json
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest
from starlette.requests import Request

from omnirt.config.schema import Limits
from omnirt.engine.requests.validation import validate
from omnirt.errors import InvalidRequestError, OverloadedError
from omnirt.media.fetch import UrlPolicy
from omnirt.protocol.diffusion import DiffusionParams
from omnirt.server.routes.video_request import VideoForm, read_video_request
from omnirt.services.videos.queue import JobReservation

LIMITS = Limits(max_reference_bytes=1000, max_video_request_bytes=2500, max_request_bytes=3000, max_media_items=5)


def url(text):
    return "data:;base64," + base64.b64encode(text.encode()).decode()


def form(*pairs, prompt="fox"):
    """Bytes are uploads."""
    parts = [(name, ("f", value) if isinstance(value, bytes) else (None, value)) for name, value in pairs]
    return {"files": [("prompt", (None, prompt)), *parts]}


async def read(piece=7, cut=None, **body):
    async def receive():
        return {"type": "http.request", "body": pieces.pop(0), "more_body": bool(pieces)}

    sent = httpx.Request("POST", "http://127.0.0.1/", **body)
    data = sent.read()[:cut]
    pieces = [data[at : at + piece] for at in range(0, len(data) or 1, piece)]
    request = Request({"type": "http", "headers": [(k.lower(), v) for k, v in sent.headers.raw]}, receive)
    async with JobReservation(set(), LIMITS, UrlPolicy()) as reservation:
        parsed = await read_video_request(SimpleNamespace(limits=LIMITS), request, reservation)
        found = [(each.param, each.kind, each.path.read_bytes().decode()) for each in parsed.params.attachments]
    assert not any(each.path.exists() for each in parsed.params.attachments)
    return replace(parsed.params, attachments=()), found, parsed.ignored


EXTRA = {"task": "fl2va", "duration": 4.5, "audio_flow_shift": 2, "frame_indices": [0, -1], "preencode_mp4": True}
FIELDS = {"size": "96x64", "quality": "high", "generate_sound": "false", "num_inference_steps": "3", "user": "me"}
BRACKETED = [(f"extra_params[{name}]", str(value)) for name, value in EXTRA.items() if name != "frame_indices"]
BRACKETED += [("extra_params[frame_indices][]", index) for index in ("0", "-1")]
SPELLINGS = {
    "multipart": form(*FIELDS.items(), ("extra_params", json.dumps(EXTRA)), ("seed", ""), prompt="雪"),
    "brackets": form(*FIELDS.items(), *BRACKETED, prompt="雪"),
    "from a file": {"files": [("prompt", (None, "雪".encode("utf-8-sig")))], "data": FIELDS | EXTRA},
    "urlencoded": {"data": {"prompt": "雪", **FIELDS, "extra_params": json.dumps(EXTRA)}},
    "json": {"json": {"prompt": "雪", **FIELDS, "extra_params": EXTRA, "lora": None}},
    "curl's json": {
        "content": json.dumps({"prompt": "雪", **FIELDS, **EXTRA}),
        "headers": {"Content-Type": "application/x-www-form-urlencoded"},
    },
}


@pytest.mark.parametrize("body", SPELLINGS.values(), ids=SPELLINGS)
async def test_every_spelling_gives_the_same_params(body):
    params, _, ignored = await read(**body)
    extra = {"task": "fl2va", "seconds": 4.5, "audio_flow_shift": 2, "frame_indices": (0, -1)}
    assert params == DiffusionParams(
        "雪", None, 96, 64, num_inference_steps=3, generate_sound=False, step_cache=True, **extra
    )
    assert ignored == ["user", "preencode_mp4"]


@pytest.mark.parametrize("piece", [1, 10**6])
async def test_references_keep_the_requests_order_across_fields(piece):
    body = form(
        ("audio_reference", json.dumps({"audio_url": url("one")})),
        ("input_references", b"two\r\n--"),
        ("image_reference[][image_url]", url("three")),
        ("input_references", b""),
        ("image_reference", json.dumps([{"image_url": {"url": url("five")}}])),
    )
    assert (await read(piece, **body))[1] == [
        ("audio_reference", "audio", "one"),
        ("input_references[0]", None, "two\r\n--"),
        ("image_reference[0]", "image", "three"),
        ("input_references[1]", None, ""),
        ("image_reference[1]", "image", "five"),
    ]


async def test_part_with_an_empty_file_name_is_text():
    part = '--b\r\nContent-Disposition: form-data; name="{}"; filename=""\r\n\r\n{}\r\n'
    content = part.format("prompt", "fox") + part.format("input_reference", "") + "--b--\r\n"
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    assert await read(content=content, headers=headers) == (DiffusionParams("fox"), [], [])


TARGET = {"short_edge": 768, "aspect_ratio": "9:16", "duration_seconds": 9.5}
CONDITIONS = [
    {"type": "audio", "uri": url("one"), "role": "reference"},
    {"type": "video", "uri": url("two"), "role": "reference", "start_time_seconds": 0},
]
FIRST, LAST = ({"type": "image", "uri": url("a"), "role": "keyframe", "frame_index": index} for index in (0, -1))
BY_KEY = [(f"conditions[][{key}]", str(each[key])) for key in CONDITIONS[1] for each in CONDITIONS if key in each]
CONDITION_SPELLINGS = {
    "json": {"json": {"prompt": "fox", "task": "ref2va", "target": TARGET, "conditions": CONDITIONS}},
    "extra_params": {"json": {"prompt": "fox", "extra_params": {"target": TARGET, "conditions": CONDITIONS}}},
    "strings of json": form(("target", json.dumps(TARGET)), ("conditions", json.dumps(CONDITIONS))),
    "the official client's": form(*((f"target[{key}]", str(value)) for key, value in TARGET.items()), *BY_KEY),
}


def json_body(**fields):
    return {"json": {"prompt": "fox", **fields}}


@pytest.mark.parametrize("body", CONDITION_SPELLINGS.values(), ids=CONDITION_SPELLINGS)
async def test_target_and_conditions_are_mapped(body):
    assert await read(**body) == (
        DiffusionParams("fox", aspect_ratio="9:16", short_edge=768, seconds=9.5, task="ref2va"),
        [("conditions[0]", "audio", "one"), ("conditions[1]", "video", "two")],
        [],
    )


@pytest.mark.parametrize(
    ("conditions", "task", "indices"),
    [
        ([LAST], "fl2va", (-1,)),
        ([FIRST, LAST], "fl2va", (0, -1)),
        ([{"type": "image", "uri": url("a"), "role": "reference"}], "ref2va", None),
    ],
)
async def test_roles_choose_the_task(conditions, task, indices):
    assert (await read(**json_body(conditions=conditions)))[0] == DiffusionParams(
        "fox", task=task, frame_indices=indices
    )


async def test_what_asks_for_no_change_is_named_and_not_refused():
    fields = {"enable_frame_interpolation": False, "frame_interpolation_exp": 1, "output_mode": "decoded_files"}
    params, _, ignored = await read(**json_body(**fields, boundary_ratio=None, seconds=10, target=TARGET))
    assert (params.seconds, ignored) == (9.5, [*fields, "seconds"])


URLENCODED = {"Content-Type": "application/x-www-form-urlencoded"}
REFUSALS = [
    (json_body(target={"resolution": "2K"}), "target.resolution", "not permitted"),
    (json_body(target=TARGET, aspect_ratio="16:9"), "target.aspect_ratio", "aspect_ratio is 16:9"),
    (json_body(target=TARGET, seconds=5), "target.duration_seconds", "seconds is 5"),
    (json_body(conditions=CONDITIONS), "target.duration_seconds", "length from a reference"),
    (json_body(conditions=[FIRST | {"strength": 0.5}]), "conditions[0].strength", "not permitted"),
    (json_body(conditions=[FIRST | {"frame_index": 60}]), "conditions[0].frame_index", "must be 0"),
    (json_body(conditions=[FIRST | {"role": "reference"}]), "conditions[0].frame_index", "only a keyframe"),
    (json_body(conditions=[FIRST | {"type": "video"}]), "conditions[0].type", "is an image"),
    (json_body(conditions=[FIRST | {"start_time_seconds": 1}]), "conditions[0].start_time_seconds", "only a video"),
    (json_body(conditions=[FIRST | {"uri": "file:///etc/hostname"}]), "conditions[0]", "allowed-local-media-path"),
    (json_body(conditions=[FIRST, CONDITIONS[0]]), "conditions[1].role", "cannot be mixed"),
    (json_body(conditions=[LAST, FIRST]), "conditions", "in that order"),
    (json_body(conditions=[FIRST], task="t2va"), "conditions[0].role", "needs the task fl2va"),
    (json_body(conditions=[FIRST], image_reference=url("a")), "image_reference", "beside `conditions`"),
    (form(*BY_KEY, ("conditions[][frame_index]", "0")), "conditions", "which have frame_index"),
    (json_body(guidance_scale_2=3), "guidance_scale_2", "no such field"),
    (json_body(boundary_ratio=0.9), "boundary_ratio", "may depend on it"),
    (json_body(resolution="2K"), "resolution", "did you mean `size`"),
    (json_body(generate_audio=False), "generate_audio", "did you mean `generate_sound`"),
    (json_body(extra_params={"extra_params": {"second": 4}}), "second", "did you mean `seconds`"),
    (form(("enable_frame_interpolation", "true")), "enable_frame_interpolation", "not supported"),
    ({"json": {}}, "prompt", "required"),
    ({"json": []}, None, "JSON object"),
    ({"json": {"prompt": "a", "input_reference": "/etc/hostname"}}, "input_reference", "must begin with data:"),
    ({"json": {"prompt": "a", "input_reference": {"file_id": "1"}}}, "input_reference[0].file_id", "not permitted"),
    (form(("image_reference", "http://127.0.0.1/a.png")), "image_reference", "not a public address"),
    (form(("image_reference", json.dumps({"video_url": url("a")}))), "image_reference", "image_url"),
    (form(("extra_params", "{")), "extra_params", "not valid JSON"),
    (form(("extra_params", "[1]")), "extra_params", "dictionary"),
    (form(("extra_params", '{"long_video": true}')), "long_video", "not supported"),
    (form(("lora[path]", "a")), "lora", "not supported"),
    (form(("source_video", b"a")), "source_video", "not supported"),
    (form(("image", b"a")), "image", "takes no file"),
    (form(("num_outputs_per_prompt", "2")), "num_outputs_per_prompt", "one video"),
    (form(prompt="你好".encode("gbk")), "prompt", "not UTF-8"),
    (form(prompt="fox".encode("utf-16")), "prompt", "not UTF-8"),
    ({"content": b"prompt=%C4%E3%BA%C3", "headers": URLENCODED}, None, "not UTF-8"),
    ({"content": '{"prompt": "fox"}'.encode("utf-16"), "headers": URLENCODED}, None, "not UTF-8"),
    (form(("size", "large")), "size", "WIDTHxHEIGHT"),
    (form(("size", "64x64"), ("width", "32")), "width", "size says 64"),
    (form(("seed", "1"), ("seed", "2")), "seed", "twice"),
    (form(("seed", str(2**63))), "seed", "to 9223372036854775807$"),
    (form(("seconds", "nan")), "seconds", "finite"),
    (form(("start_time_seconds", "1")), "start_time_seconds", "1 for 0"),
    (form(("input_reference", bytes(1001))), "input_reference", "1000 bytes .limits.max_reference_bytes"),
    (form(*[("input_references", bytes(1000))] * 3), "input_references[2]", "2500 bytes .limits.max_video_request"),
    (form(("image_reference", url("a" * 1001))), "image_reference", "1000 bytes .limits.max_reference_bytes"),
    (form(*[("input_references", b"a")] * 6), "input_references[5]", "may have 5"),
    (form(prompt="a" * 3001), None, "limit of 3000 bytes .limits.max_request_bytes"),
    (form(("negative_prompt", "a" * 2000), prompt="a" * 2000), None, "limit of 3000 bytes"),
    (form(("a" * 2**15, "a")), None, "cannot be read"),
    (form(("input_reference", bytes(500))) | {"cut": -100}, None, "ends before"),
    ({"content": b"a", "headers": {"Content-Type": "multipart/form-data; boundary=b"}}, None, "cannot be read"),
]


@pytest.mark.parametrize(("body", "param", "cause"), REFUSALS, ids=[f"{row[1]} {row[2]}" for row in REFUSALS])
async def test_refusal_names_its_field_and_cause(body, param, cause):
    with pytest.raises(InvalidRequestError, match=cause) as refusal:
        await read(300, **body)
    assert refusal.value.param == param


async def test_no_value_of_any_field_is_the_servers_error():
    junk = [[], {}, [[]], [None], [{}], {"a": {}}, True, -1, 1e300, 2**64, "{", "[[", "\0", "1" * 99, {"image_url": 1}]
    for name in (*VideoForm.model_fields, "lora", "video_params", "[", "[]", "extra_params[size][0][]"):
        for value in junk:
            for body in ({"json": {"prompt": "a", name: value}}, form((name, json.dumps(value)), (name, b"a"))):
                with suppress(InvalidRequestError):
                    assert isinstance((await read(1000, **body))[0], DiffusionParams)


async def test_waiting_requests_together_hold_a_bounded_amount():
    taken, limits = set(), Limits(max_queued_reference_bytes=100)
    async with JobReservation(taken, limits, UrlPolicy()) as first:
        await first.new_reference("a", bytes(60))
        with pytest.raises(OverloadedError, match="60 of the 100 bytes"):
            async with JobReservation(taken, limits, UrlPolicy()) as second:
                await second.new_reference("b", bytes(41))
        await first.new_reference("c", bytes(40))
    assert not taken


@pytest.mark.parametrize("param", ["prompt", "negative_prompt"])
def test_half_of_a_surrogate_pair_is_refused(param):
    with pytest.raises(InvalidRequestError, match="surrogates") as refused:
        validate(VideoForm, {"prompt": "fox", param: "a\ud83d"})
    assert refused.value.param == param


async def test_oversized_upload_is_refused_before_the_rest_is_read():
    with pytest.raises(InvalidRequestError, match="max_reference_bytes"):
        await read(cut=5000, **form(("input_reference", bytes(100_000))))  # Reading on would meet the cut.


async def test_text_fields_and_files_share_one_limit_on_parts():
    with pytest.raises(InvalidRequestError, match="more than 200 parts"):
        await read(1000, **form(*[("user", "")] * 198, ("input_references", b"a"), ("input_references", b"b")))
