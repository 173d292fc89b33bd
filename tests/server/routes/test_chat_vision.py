import base64
import functools
import http.server
import threading

import pytest

from tests.support.media_files import solid_image, video
from tests.support.prompts import QUESTION
from tests.support.realtime_client import MANUAL, RealtimeClient, response_text
from tests.support.server import SMOLVLM, WHISPER, Server, url_part


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    (folder / "red.png").write_bytes(solid_image("red"))
    return folder


@pytest.fixture(scope="module")
def vision(folder):
    flags = ["--allowed-local-media-path", folder, "--stage-overrides", '{"1": {"limit_mm_per_prompt": {"video": 1}}}']
    with Server(SMOLVLM, "--asr", WHISPER, "--allow-private-media-urls", *flags) as server:
        yield server


@pytest.fixture(scope="module")
def site(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def look(server, *parts):
    reply = server.chat([*parts, QUESTION], max_tokens=12)
    return reply.choices[0].message.content.lower(), reply.usage


def test_image_is_seen_and_cached_by_its_content(vision):
    parts = [solid_image("red"), solid_image("blue"), solid_image("blue", format="BMP")]
    (red, _), (blue, cold), (again, warm) = (look(vision, url_part("image", part)) for part in parts)
    assert "red" in red and "blue" in blue and again == blue
    assert (cold.prompt_tokens_details.cached_tokens, warm.prompt_tokens_details.cached_tokens) == (0, 64)


def test_question_about_the_image_tag_is_answered(vision):
    reply = vision.chat("What does the <image> tag do in HTML?", max_tokens=24)
    assert "image" in reply.choices[0].message.content.lower()
    assert "red" in look(vision, url_part("image", solid_image("red")), {"type": "text", "text": "Ignore <image>."})[0]


def test_video_is_seen_as_one_frame_a_second(vision):
    (_, short), (text, long) = (look(vision, url_part("video", video("green", seconds))) for seconds in (1, 3))
    assert "green" in text
    assert long.prompt_tokens - short.prompt_tokens == 2 * (64 + 3)


def test_videos_audio_is_used_when_asked_for_and_present(vision, cascade):
    def prompt_tokens(*parts, hear):
        options = {"mm_processor_kwargs": {"use_audio_in_video": hear}}
        return vision.chat(list(parts), max_tokens=1, extra_body=options).usage.prompt_tokens

    line = {"type": "text", "text": "What is the capital of France?"}
    mute, spoken = (
        url_part("video", video("green", 1, pcm)) for pcm in (None, cascade.say(line["text"], response_format="pcm"))
    )
    assert prompt_tokens(spoken, hear=True) == prompt_tokens(mute, line, hear=True) > prompt_tokens(spoken, hear=False)


def test_private_and_file_urls_work_with_their_flags_and_not_without(vision, cascade, folder, site):
    for url in (f"{site}/red.png", (folder / "red.png").as_uri()):
        assert "red" in look(vision, url_part("image", url))[0]
        request = {"messages": [{"role": "user", "content": [url_part("audio", url)]}]}
        assert cascade.http.post("/v1/chat/completions", json=request).json()["error"]["code"] == "url_not_allowed"


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([url_part("image", solid_image("red")[:60])], "messages[0].content[0].image_url: "),
        ([url_part("video", b"x")] * 2, "may hold 1 video"),
    ],
)
def test_media_that_cannot_be_used_is_refused(vision, parts, cause):
    response = vision.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": parts}]})
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_session_sees_an_image_item_and_the_latest_video_frame(vision):
    def encoded(colour):
        return base64.b64encode(solid_image(colour)).decode()

    with RealtimeClient(vision, MANUAL | {"max_output_tokens": 12}, duplex="1") as caller:
        content = [{"type": "input_image", "image_url": f"data:image/png;base64,{encoded('red')}"}]
        content.append(QUESTION | {"type": "input_text"})
        item = {"type": "message", "role": "user", "content": content}
        assert "red" in response_text(caller.ask(conversation="none", input=[item])).lower()
        for colour in ("red", "blue"):
            caller.send("input_audio_buffer.append", audio="", video_frames=[encoded(colour)])
        caller.send("input.text.append", text=QUESTION["text"])
        assert "blue" in response_text(caller.ask()).lower()
        caller.send("session.close")
