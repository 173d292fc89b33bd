"""Input past a limit is refused by a server that has little memory to spare. benchmarks/limits.py has the times."""

import json

import psutil
import pytest

from benchmarks.oversized import CASES, CHAT, TRANSCRIPTION, blank_png, capped, live_webm, slow_wav
from omnirt.errors import InvalidRequestError
from omnirt.media.decoder import MediaDecoder
from omnirt.server.http.parsing import decode_body
from tests.support.fuzzing import nested
from tests.support.realtime_client import RealtimeClient, wait_for_sessions


@pytest.mark.parametrize("name", CASES)
def test_refusal_under_a_memory_cap(cascade, name):
    case = CASES[name]
    with case.ready(cascade.url) as send, capped(cascade.process.pid):
        error = send()
    assert error["code"] == case.code and case.cause in error["message"] and len(error["message"]) < 300
    wait_for_sessions(cascade)


def test_cap_leaves_no_room_to_decode_an_hour(cascade):
    cascade.hear(slow_wav(1))
    with capped(cascade.process.pid):
        response = cascade.http.post(TRANSCRIPTION, files={"file": slow_wav(3600)})
    assert "could not be decoded" in response.json()["error"]["message"]


async def test_image_and_video_are_refused_under_the_cap():
    decoder, others = MediaDecoder(max_children=1, timeout_s=60), psutil.Process().children()
    await decoder.start()
    (child,) = set(psutil.Process().children()) - set(others)
    limits = {"max_pixels": 110_000_000, "longest_edge": 512}
    try:
        with capped(child.pid):
            with pytest.raises(InvalidRequestError, match="121000000 pixels"):
                await decoder.image(blank_png(11_000), **limits)
            with pytest.raises(InvalidRequestError, match="longer than the limit of 600 s"):
                await decoder.video(live_webm(700, "video"), max_seconds=600, fps=1, max_frames=8, **limits)
    finally:
        await decoder.aclose()


def test_commas_in_a_string_are_no_values():
    body = {"text": '\\",[{' * 50_000 + "\\", "values": [0] * 99_000}
    assert decode_body(json.dumps(body).encode()) == body
    with pytest.raises(InvalidRequestError, match="100000 values"):
        decode_body(json.dumps(body | {"more": [0] * 1000}).encode())


def test_json_may_nest_100_deep(cascade):
    assert decode_body(json.dumps(nested("a", 100)).encode())
    assert "100 deep" in cascade.http.post(CHAT, json=nested("a", 101)).json()["error"]["message"]
    with RealtimeClient(cascade) as caller:
        caller.send("session.update", session=nested("audio", 100))
        assert "100 deep" in caller.until("error")["error"]["message"]
    wait_for_sessions(cascade)
