"""/v1/images/generations on the tiny Flux, through the official client."""

import base64
import io
import json
import socket
import subprocess
from urllib.parse import urlsplit

import numpy as np
import openai
import pytest
from PIL import Image

from omnirt import AsyncOmni
from tests.support.diffusion.video_client import create, still_offered
from tests.support.server import wait_until

FIELDS = {"prompt": "A fox", "size": "64x32", "seed": 1, "num_inference_steps": 2}


def generate(server, **fields):
    return server.client.images.generate(prompt="A fox", extra_body=FIELDS | fields)


def opened(image):
    return Image.open(io.BytesIO(base64.b64decode(image.b64_json)))


def test_each_of_n_images_has_the_next_seed_and_a_random_seed_is_returned(flux):
    reply = generate(flux, n=2, seed=None)
    first, second = reply.data
    assert (reply.size, reply.output_format, opened(first).size, opened(first).format) == (
        "64x32",
        "png",
        (64, 32),
        "PNG",
    )
    assert first.b64_json != second.b64_json == generate(flux, seed=first.seed + 1).data[0].b64_json
    assert first.seed + 1 == second.seed and generate(flux, seed=None).data[0].seed != first.seed


@pytest.mark.parametrize("form", ["jpeg", "webp"])
def test_lossy_formats_hold_the_same_image_and_follow_the_compression(flux, form):
    def distance(image):
        return np.abs(np.asarray(opened(image).convert("L"), float) - exact).mean()

    exact = np.asarray(opened(generate(flux).data[0]).convert("L"))
    good, small = (generate(flux, output_format=form, output_compression=level).data[0] for level in (None, 10))
    assert opened(good).format == form.upper() and len(small.b64_json) < len(good.b64_json)
    assert distance(good) < min(3, distance(small))


def test_image_comes_as_a_url_or_a_file_and_ignored_fields_are_named(flux):
    text = generate(flux).data[0].b64_json
    assert generate(flux, response_format="url").data[0].url == f"data:image/png;base64,{text}"
    fields = {"response_format": "file", "output_compression": 50, "quality": "hd"}
    file = flux.http.post("/v1/images/generations", json=FIELDS | fields)
    assert (file.content, file.headers["content-type"]) == (base64.b64decode(text), "image/png")
    assert file.headers["x-omnirt-ignored"] == "output_compression, quality"


@pytest.mark.parametrize(
    "fields",
    [
        {"num_inference_steps": 3},
        {"guidance_scale": 9},
        {"true_cfg_scale": 4, "negative_prompt": "A dog"},
        {"extra_params": {"guidance_scale": 9}},
    ],
    ids=str,
)
def test_sampling_field_reaches_the_model(flux, fields):
    assert generate(flux, **fields).data[0].b64_json != generate(flux).data[0].b64_json


@pytest.mark.parametrize(
    "fields",
    [
        *({"n": 11}, {"size": "65x32"}, {"size": "big"}, {"prompt": " "}, {"stream": True}, {"output_format": "svg"}),
        *({"steps": 3}, {"strength": 0.5}, {"image": "data:,"}, {"background": "transparent"}, {"aspect_ratio": "1:2"}),
    ],
    ids=str,
)
def test_refusal_names_its_field(flux, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        generate(flux, **fields)
    assert [refusal.value.param] == list(fields)


def test_aspect_ratio_shapes_the_image(flux):
    width, height = opened(generate(flux, size="auto", aspect_ratio="1:4", num_inference_steps=1).data[0]).size
    assert height == 4 * width


def test_prompt_beyond_the_servers_limit_is_refused_before_it_is_tokenized(flux):
    with pytest.raises(openai.BadRequestError, match="32001 characters exceed the limit of 32000"):
        generate(flux, prompt="a" * 32_001)


def test_disconnect_aborts_all_images_of_the_request(flux):
    body = json.dumps(FIELDS | {"size": "256x256", "n": 10, "num_inference_steps": 200})
    address, succeeded = urlsplit(flux.url), flux.metric("requests_success_total")
    with socket.create_connection((address.hostname, address.port)) as connection:
        head = f"POST /v1/images/generations HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        wait_until(lambda: flux.metric("stage_running_requests"), "its first step")
    flux.wait_idle()
    assert flux.metric("requests_success_total") == succeeded


@still_offered
def test_video_routes_say_what_is_served(flux):
    for call in (lambda: create(flux, {"prompt": "A fox", "size": "64x32", "seconds": "4"}), flux.client.videos.list):
        with pytest.raises(openai.BadRequestError, match="makes no videos; use /v1/images/generations"):
            call()


@pytest.mark.extended
def test_example_that_the_server_prints_works_and_auto_is_the_models_size(flux, tmp_path):
    example = flux.log.partition("Try: ")[2].splitlines()[0]
    subprocess.run(example + " -sS --noproxy '*'", shell=True, cwd=tmp_path, check=True)
    reply = generate(flux, size="auto", num_inference_steps=1)
    assert "x".join(map(str, Image.open(tmp_path / "fox.png").size)) == reply.size


@pytest.mark.extended
async def test_python_api_generates_the_servers_image(flux, tiny_pipeline):
    async with AsyncOmni(tiny_pipeline("flux"), device="cpu", dtype="float32") as omni:
        image = await omni.generate_image(**FIELDS)
    assert image.seed == 1 and np.array_equal(image.pixels, opened(generate(flux).data[0]))
