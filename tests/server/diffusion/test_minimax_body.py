"""The body that MiniMax's scripts send to /v1/videos, on the tiny MiniMax-H3."""

import base64
import io

import pytest
from PIL import Image

from tests.support.diffusion.video_client import still_offered
from tests.support.media_files import AudioTrack, clip, tones

pytestmark = still_offered

BODY = {"prompt": "A fox", "seed": 0, "num_inference_steps": 1}
SMALL = {"short_edge": 32, "aspect_ratio": "2:1", "duration_seconds": 4}


def url(data):
    return "data:;base64," + base64.b64encode(data).decode()


def image_url(colour):
    Image.new("RGB", (256, 512), colour).save(buffer := io.BytesIO(), "PNG")
    return url(buffer.getvalue())


def keyframe(index):
    return {"type": "image", "uri": image_url("red"), "role": "keyframe", "frame_index": index}


def made(h3, **fields):
    return h3.http.post("/v1/videos/sync", json=BODY | fields).raise_for_status().content


@pytest.mark.parametrize(
    ("fields", "target", "job"),
    [
        ({"task": "t2va", "conditions": []}, {"aspect_ratio": "9:16", "duration_seconds": 10}, ("96x160", "10", 243)),
        ({"conditions": [keyframe(0)]}, {"aspect_ratio": "auto", "duration_seconds": 8}, ("96x192", "8", 192)),
    ],
)
def test_target_gives_the_shape_and_the_length(h3, fields, target, job):
    body = BODY | fields | {"target": {"short_edge": 768} | target}
    response = h3.http.post("/v1/videos", json=body).raise_for_status()
    by_client = h3.client.videos.create(prompt=body.pop("prompt"), extra_body=body).to_dict()
    for found in (by_client, response.json()):
        h3.client.videos.delete(found["id"])
        assert (found["size"], found["seconds"], found["num_frames"], found["seed"]) == (*job, 0)
    assert "x-omnirt-ignored" not in response.headers


def test_conditions_make_the_video_that_the_same_references_make(h3, tmp_path):
    dance = url(clip(tmp_path / "a.mov", range(72), sound=AudioTrack(tones(3))).read_bytes())
    plain = {"size": "64x32", "seconds": 4, "image_reference": image_url("red")}
    last = made(h3, target=SMALL, conditions=[keyframe(-1)])
    assert last == made(h3, **plain, frame_indices=[-1]) != made(h3, **plain)
    conditions = [
        {"type": "image", "uri": image_url("red"), "role": "reference"},
        {"type": "video_audio", "uri": dance, "role": "reference", "start_time_seconds": 1},
    ]
    same = made(h3, **plain, video_reference=dance, start_time_seconds=1)
    assert made(h3, target=SMALL, conditions=conditions) == same


def test_refusal_by_the_model_names_the_field_as_it_was_sent(h3, tmp_path):
    silent = {"type": "video_audio", "uri": url(clip(tmp_path / "a.mp4").read_bytes()), "role": "reference"}
    for param, fields in {
        "target.short_edge": {"target": {"short_edge": 1440}},
        "target.aspect_ratio": {"target": {"aspect_ratio": "wide"}},
        "target.duration_seconds": {"target": {"duration_seconds": 16}},
        "duration": {"duration": 16},
        "conditions[0]": {"target": SMALL, "conditions": [silent]},
        "conditions[1]": {"conditions": [keyframe(0), keyframe(-1) | {"uri": url(b"no image")}]},
    }.items():
        response = h3.http.post("/v1/videos", json=BODY | fields)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)
