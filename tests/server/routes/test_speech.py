import base64
import io
import json
import wave

import av
import numpy as np
import pytest

from tests.support.server import JOHN, LINDA, SMOLLM, wav, words

TEXT = "It is a fine day. We shall walk to the river."
FORMATS = {"mp3": "audio/mpeg", "opus": "audio/ogg", "aac": "audio/aac", "flac": "audio/flac", "wav": "audio/wav"}


@pytest.fixture(scope="module")
def clip(cascade):
    return cascade.say(TEXT, LINDA)


@pytest.mark.parametrize("form", [{}, {"stream_format": "audio"}], ids=["plain", "streamed"])
@pytest.mark.parametrize("name", [*FORMATS, "pcm"])
def test_each_format_is_what_it_says_and_holds_the_words(cascade, name, form):
    create = cascade.client.audio.speech.with_streaming_response.create
    with create(model="any", input=TEXT, voice=LINDA, response_format=name, extra_body={"seed": 1}, **form) as response:
        data, headers = response.read(), response.headers
    assert headers["content-type"] == FORMATS.get(name, "audio/pcm")
    assert ("content-length" in headers) == (name in ("wav", "flac") and not form)
    if name != "pcm":
        with av.open(io.BytesIO(data)) as file:
            assert file.format.name == {"opus": "ogg"}.get(name, name)
    assert words(cascade.hear(wav(data) if name == "pcm" else data).text) == words(TEXT)


def test_default_is_mp3_in_the_default_voice(cascade):
    response = cascade.http.post("/v1/audio/speech", json={"input": "Hello", "seed": 1, "instructions": "Cheerfully"})
    assert response.content == cascade.say("Hello", JOHN, "mp3") == cascade.say("Hello", "nova", "mp3")
    assert response.content == cascade.say("Hello", {"id": JOHN}, "mp3") != cascade.say("Hello", JOHN, "mp3", seed=2)
    assert response.headers["x-omnirt-ignored"] == "instructions"


def test_streamed_wav_and_events_hold_the_samples_of_the_whole_file(cascade, clip):
    with wave.open(io.BytesIO(clip)) as file:
        assert (file.getframerate(), file.getnframes()) == (24000, (len(clip) - 44) // 2)
    raw = cascade.say(TEXT, LINDA, stream_format="audio")
    assert raw[4:8] == raw[40:44] == b"\xff" * 4
    np.testing.assert_allclose(np.frombuffer(raw[44:], "<i2"), np.frombuffer(clip[44:], "<i2"), atol=2)
    lines = cascade.say(TEXT, LINDA, stream_format="sse").split(b"\n\n")[:-1]
    *deltas, done = (json.loads(line.removeprefix(b"data: ")) for line in lines)
    assert base64.b64decode("".join(delta["audio"] for delta in deltas)) == raw
    assert ({delta["type"] for delta in deltas}, done["type"]) == ({"speech.audio.delta"}, "speech.audio.done")


@pytest.mark.parametrize("speed", [0.25, 1.5, 4.0])
def test_speed_scales_the_length_of_a_stream(cascade, clip, speed):
    assert len(cascade.say(TEXT, LINDA, "pcm", speed=speed)) == pytest.approx(len(clip) / speed, rel=0.03)


def test_sample_rate_is_applied(cascade, clip):
    request = {"input": TEXT, "voice": LINDA, "seed": 1, "response_format": "pcm", "sample_rate": 8000}
    assert len(cascade.http.post("/v1/audio/speech", json=request).content) == pytest.approx(
        (len(clip) - 44) / 3, abs=4
    )


@pytest.mark.parametrize("text", ["...", "🙂", "\x00a\x00", "[[h@loU]] <b>", "9" * 60])
def test_odd_text_gives_a_valid_file(cascade, text):
    with wave.open(io.BytesIO(cascade.say(text))) as file:
        assert bool(file.getnframes()) == any(map(str.isalnum, text))


def test_voices_and_model_are_listed(cascade):
    listing = cascade.http.get("/v1/audio/voices").json()
    assert listing["voices"][0] == JOHN and LINDA in listing["voices"] and listing["uploaded_voices"] == []
    assert (
        [model.id for model in cascade.client.models.list()] == [SMOLLM] == [cascade.client.models.retrieve(SMOLLM).id]
    )
