import json
import threading
from functools import partial
from socket import create_server
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest
import torch
import uvicorn
from starlette.routing import Router, WebSocketRoute
from websockets.exceptions import ConnectionClosedOK

from omnirt.config.schema import Deployment
from omnirt.protocol.outputs import AudioChunk
from omnirt.server.http.inbox import InboxSpace
from omnirt.server.middleware import RequestGuardMiddleware
from omnirt.server.options import ServerOptions
from omnirt.server.routes.speech_stream import stream_speech
from omnirt.server.status import Lifecycle
from tests.support.server import LINDA, wait_until, wav, words
from tests.support.speech import audio, configure, opened, send, texts, until, utter

FIRST, SECOND = "It is a fine day, and the sun is out.", "We shall walk to the river."
TEXT = f"{FIRST} {SECOND}"
LONG = "This goes on and on, " * 190


@pytest.fixture
def socket(cascade):
    with opened(cascade) as socket:
        yield socket


def test_by_default_an_utterance_is_one_file_as_over_http(cascade, socket):
    configure(socket)
    file, indices = cascade.say(TEXT, LINDA), {"utterance_index": 0, "sentence_index": 0}
    assert utter(socket, TEXT[:9], TEXT[9:]) == [
        {"type": "audio.start", **indices, "sentence_text": TEXT, "format": "wav", "sample_rate": 24000},
        file,
        {"type": "audio.done", **indices, "total_bytes": len(file), "error": False, "finish_reason": "stop"},
        {"type": "session.done", "utterance_index": 0, "total_sentences": 1},
    ]
    assert utter(socket, " 🙂 ") == [{"type": "session.done", "utterance_index": 1, "total_sentences": 0}]


def test_sentence_is_spoken_before_the_text_ends_and_the_cuts_make_no_difference(cascade, socket):
    configure(socket, split_granularity="sentence", stream_audio=True)
    send(socket, "input.text", text=f"{FIRST} We")
    early = until(socket, "audio.done")
    received = early + utter(socket, SECOND.removeprefix("We"))
    assert (texts(early), texts(received)) == ([FIRST], [FIRST, SECOND])
    assert (received[-2]["sentence_index"], received[-1]["total_sentences"]) == (1, 2)
    assert words(cascade.hear(wav(audio(received))).text) == words(TEXT)
    assert audio(utter(socket, *TEXT)) == audio(received)


def test_events_sent_ahead_keep_their_own_config_and_close_waits_for_them(socket):
    for format in ("flac", "wav"):
        configure(socket, split_granularity="clause", response_format=format)
        send(socket, "input.text", text=FIRST)
        send(socket, "input.done")
    send(socket, "session.close")
    for magic in (b"fLaC", b"RIFF"):
        received = until(socket, "session.done")
        assert (texts(received), audio(received)[:4]) == (["It is a fine day,", "and the sun is out."], magic)
    with pytest.raises(ConnectionClosedOK):
        socket.recv(60)


def test_bad_events_are_named_and_change_nothing(socket):
    def refusal(event):
        socket.send(json.dumps(event) if isinstance(event, dict) else event)
        [reply] = until(socket, "error")
        assert reply["message"] == reply["error"]["message"]
        return reply["error"]["code"], reply["error"]["param"]

    assert refusal({"type": "input.text", "text": "Too early"}) == ("bad_event", None)
    configure(socket, response_format="flac")
    for field, value in {
        "voice": "nobody",
        "speed": 9,
        "sample_rate": 1,
        "ref_audio": "x",
        "word_timestamps": True,
    }.items():
        assert refusal({"type": "session.config", field: value})[1] == field
    send(socket, "input.text", text="Hello")
    assert refusal({"type": "session.config"}) == ("bad_event", None)
    assert refusal(b"\xff") == refusal("{") == ("invalid_json", None)
    assert refusal({"type": "input.txt"}) == ("unknown_event", "type")
    assert refusal({"type": "input.text", "text": 7}) == ("invalid_value", "text")
    assert refusal({"type": "input.text", "text": "a" * (16 * 4096 - 4)}) == ("input_backpressure", None)
    received = utter(socket, " there.")
    assert (texts(received), audio(received)[:4]) == (["Hello there."], b"fLaC")


def test_sentence_over_the_limit_fails_alone_and_gives_its_room_back(socket):
    configure(socket, split_granularity="sentence")
    for _ in range(2):
        _, error, failed, _, _, spoken, _ = utter(socket, "word " * 8000 + "end. Hello.")
        assert (error["error"]["code"], failed["error"], spoken["error"]) == ("limit_exceeded", True, False)


@pytest.mark.parametrize("stream_audio", [False, True])
def test_events_are_read_during_speech_and_a_disconnect_aborts_it(cascade, stream_audio):
    aborted = cascade.metric("requests_failed_total", reason="aborted")
    with opened(cascade, max_queue=None) as socket:
        configure(socket, stream_audio=stream_audio)
        send(socket, "input.text", text=LONG)
        send(socket, "input.done")
        wait_until(lambda: cascade.metric("stage_running_requests"), "speech to begin")
        send(socket, "unknown")
        assert [event["type"] for event in until(socket, "error") if isinstance(event, dict)] == [
            "audio.start",
            "error",
        ]
    cascade.wait_idle()
    assert cascade.metric("requests_failed_total", reason="aborted") == aborted + 1


@pytest.fixture
def impatient():
    """The route alone, with a short idle time, over a voice that never ends."""

    async def speak(*_):
        try:
            while True:
                yield AudioChunk(torch.zeros(240_000), 24_000)
        finally:
            served.aborted.set()

    deployment = Deployment.model_validate({"duplex_session": {"idle_ttl_s": 1}})
    engine = MagicMock(
        limits=deployment.limits,
        session_settings=deployment.duplex_session,
        speak=speak,
        validate_speech=AsyncMock(side_effect=lambda options: options),
        voice_language=AsyncMock(return_value="en"),
    )
    router = Router([WebSocketRoute("/v1/audio/speech/stream", partial(stream_speech, engine, InboxSpace(0)))])
    (lifecycle := Lifecycle()).phase = "serving"
    app = RequestGuardMiddleware(router, MagicMock(engine=engine), ServerOptions(), lifecycle)
    config = uvicorn.Config(app, ws="websockets-sansio", ws_per_message_deflate=False, lifespan="off", log_config=None)
    with create_server(("127.0.0.1", 0)) as listener:
        served = SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}", aborted=threading.Event())
        server = uvicorn.Server(config)
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        yield served
        server.should_exit = server.force_exit = True
        thread.join(60)


def test_silent_client_and_one_that_stops_reading_are_dropped(impatient):
    with opened(impatient) as silent, opened(impatient, close_timeout=0) as deaf:
        configure(deaf, stream_audio=True)
        send(deaf, "input.text", text="Hello")
        send(deaf, "input.done")
        assert until(silent, "error")[0]["error"]["code"] == "idle_timeout"
        with pytest.raises(ConnectionClosedOK):
            silent.recv(60)
        assert impatient.aborted.wait(60)
