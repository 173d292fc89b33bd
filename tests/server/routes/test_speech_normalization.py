"""What a voice is given to say, judged by seeded samples."""

import base64

import pytest

from omnirt import Omni
from tests.support.realtime_client import RealtimeClient, response_text, wait_for_sessions
from tests.support.server import JOHN, PIPER
from tests.support.speech import audio, configure, opened, texts, utter

COUNT = "Write these prices again: $1.50, $2.50, $3.50"


def say(server, text, **fields):
    body = {"input": text, "voice": JOHN, "seed": 1, "response_format": "pcm", **fields}
    return server.http.post("/v1/audio/speech", json=body).raise_for_status().content


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("It costs $24.50.", "It costs twenty-four dollars and fifty cents."),
        ("Well done ⭐ your timer is set ⏰", "Well done your timer is set"),
    ],
)
def test_text_sounds_as_a_person_would_say_it(cascade, written, spoken):
    assert say(cascade, written) == say(cascade, spoken, normalize=False)


def test_request_and_socket_can_turn_it_off(cascade):
    as_written = say(cascade, "At 9:00.", normalize=False)
    assert as_written == say(cascade, "At 9:00.", normalize=False) != say(cascade, "At 9:00.")
    with opened(cascade) as socket:
        configure(socket, voice=JOHN, response_format="pcm", normalize=False)
        received = utter(socket, "At 9", ":00.")
    assert (texts(received), audio(received)) == (["At 9:00."], as_written)


def test_spoken_chat_and_session_keep_their_text_and_can_turn_it_off(cascade):
    for normalize in (True, False):
        spoken = {"modalities": ["text", "audio"], "audio": {"voice": JOHN, "format": "pcm16"}}
        reply = cascade.chat(COUNT, max_tokens=14, extra_body={"normalize": normalize}, **spoken).choices[0].message
        with RealtimeClient(cascade, {"normalize": normalize}) as caller:
            response = caller.ask(COUNT, max_output_tokens=14)
        wait_for_sessions(cascade)
        heard = (
            {reply.audio.transcript: base64.b64decode(reply.audio.data)},
            {response_text(response): caller.sound(response)},
        )
        for ((text, sound),) in map(dict.items, heard):
            assert "$1.50" in text and sound == say(cascade, text, normalize=normalize)


def test_ssml_is_refused_and_never_read(cascade):
    error = cascade.http.post("/v1/audio/speech", json={"input": "<speak>Hello</speak>"}).json()["error"]
    assert (error["param"], error["code"]) == ("input", "unsupported") and "<speak> is SSML" in error["message"]
    with opened(cascade) as socket:
        configure(socket, split_granularity="sentence")
        received = utter(socket, "<spe", 'ak>\nOne <break time="1s"/> two.\n</speak>')
    codes = [event["error"]["code"] for event in received if event["type"] == "error"]
    assert codes == ["unsupported"] * 3 and not audio(received)


def test_deploy_file_gives_pronunciations_and_python_can_turn_normalisation_off(tmp_path):
    (config := tmp_path / "deploy.yaml").write_text("pronunciations:\n  nginx: engine x\n")
    with Omni(tts=PIPER, device="cpu", deploy_config=config) as omni:
        written, spoken, unchanged = (
            omni.speak(text, seed=1, normalize=normalize).samples.tobytes()
            for text, normalize in (("Nginx is $5", True), ("engine x is five dollars", False), ("Nginx is $5", False))
        )
    assert written == spoken != unchanged
