"""Transcripts in sessions with a model that takes audio itself: tiny ones, alone and with the real whisper-tiny."""

import base64
from contextlib import contextmanager

import openai
import pytest

from tests.support.realtime_client import (
    MANUAL,
    TEXT_ONLY,
    RealtimeClient,
    silence,
    text_and_prompt_tokens,
    wait_for_sessions,
)
from tests.support.server import WHISPER_TINY, Server, wav, words

TRANSCRIPTION = "conversation.item.input_audio_transcription"
QUESTION, REMARK = "What is the capital of Italy?", "The weather is very nice today."
BRIEF = {"max_output_tokens": 3}
PCM = {"type": "audio/pcm", "rate": 24000}
VAD = {"type": "semantic_vad", "create_response": True, "eagerness": "medium", "interrupt_response": True}
# What LiveKit's OpenAI plugin sends first, when it is given no options.
LIVEKIT = {
    "type": "realtime",
    "model": "gpt-realtime",
    "output_modalities": ["audio"],
    "audio": {
        "input": {
            "format": PCM,
            "noise_reduction": None,
            "transcription": {"model": "gpt-4o-mini-transcribe"},
            "turn_detection": VAD,
        },
        "output": {"format": PCM, "speed": 1.0, "voice": "marin"},
    },
    "max_output_tokens": "inf",
    "tool_choice": "auto",
    "tracing": None,
}


@pytest.fixture(scope="module", params=["tiny_minicpm_o", pytest.param("tiny_qwen3_omni", marks=pytest.mark.slow)])
def with_asr(request):
    """Whisper has a process of its own, so that a test can hold it up alone."""
    options = "--asr", WHISPER_TINY, "--dtype", "float32", "--stage-overrides", '{"3": {"devices": "1"}}'
    with Server(request.getfixturevalue(request.param), *options) as server:
        server.natively_duplex = request.param == "tiny_minicpm_o"
        yield server
        server.wait_idle()
        assert "Traceback" not in server.log


@pytest.fixture
def server(with_asr):
    yield with_asr
    wait_for_sessions(with_asr)


@contextmanager
def whisper_suspended(server):
    (worker := server.worker(1)).suspend()
    try:
        yield
    finally:
        worker.resume()


@contextmanager
def native_session(server, session=None):
    with RealtimeClient(server, {"sample_rate_hz": 24000, **TEXT_ONLY, **(session or {})}, duplex="1") as client:
        yield client
        client.send("session.close")
        client.until("session.closed")


def first(client, kind):
    """Whether it has come already or not."""
    return client.of(kind)[0] if client.of(kind) else client.until(kind)


def commit(client, pcm):
    client.speak(pcm)
    client.connection.input_audio_buffer.commit()
    return client.until("conversation.item.done")["item"]


@pytest.mark.parametrize("model", ["omni", "minicpm"])
def test_livekits_update_is_taken_without_asr_and_each_turn_is_told_that_no_transcript_comes(request, model, voice):
    with RealtimeClient(server := request.getfixturevalue(model)) as client:
        updated = client.update(**LIVEKIT)
        audio_input = updated["session"]["audio"]["input"]
        assert audio_input["transcription"] is None and updated["ignored"] == ["audio.input.transcription"]
        assert audio_input["turn_detection"]["silence_duration_ms"] == 800
        client.update(**BRIEF, **TEXT_ONLY)
        client.speak(voice(QUESTION) + silence(1))
        assert client.done()["usage"]["output_tokens"] == 3
        failed = first(client, f"{TRANSCRIPTION}.failed")
        assert failed["item_id"] == client.of("input_audio_buffer.committed")[0]["item_id"]
        assert failed["error"]["code"] == "unsupported" and "--asr" in failed["error"]["message"]
        assert "ignored" not in client.update(audio=updated["session"]["audio"])
        client.speak(voice(QUESTION) + silence(1))
        client.done()
        assert len(client.of(f"{TRANSCRIPTION}.failed")) == 1 and not client.transcripts()
    wait_for_sessions(server)


def test_native_session_without_asr_reports_failed_transcription(minicpm, voice):
    with native_session(minicpm) as client:
        assert client.update(input_audio_transcription={"model": "whisper-1"})["ignored"] == [
            "input_audio_transcription"
        ]
        client.speak(voice(QUESTION) + silence(1))
        assert "--asr" in client.until(f"{TRANSCRIPTION}.failed")["error"]["message"]


def test_livekit_gets_its_transcript_and_the_answer_does_not_wait_for_it(server, voice):
    with RealtimeClient(server) as client:
        updated = client.update(**LIVEKIT)
        assert updated["session"]["audio"]["input"]["transcription"]["model"] == WHISPER_TINY
        assert "ignored" not in updated
        client.update(**BRIEF)
        with whisper_suspended(server):
            client.speak(voice(QUESTION) + silence(1))
            response = client.done()
            assert client.sound(response) and not client.transcripts()
        completed = client.until(f"{TRANSCRIPTION}.completed")
        item = client.retrieve(client.of("input_audio_buffer.speech_started")[0]["item_id"])
    assert words(completed["transcript"]) == words(QUESTION)
    assert item["id"] == completed["item_id"] and item["content"][0]["transcript"] == completed["transcript"]
    assert [timing["stage"] for timing in response["timings"]] == ["thinker", "talker"]


def test_model_hears_the_audio_and_not_the_transcript_which_is_made_only_if_wanted(server, voice):
    part = {"type": "input_audio", "audio": base64.b64encode(voice(REMARK)).decode()}

    def converse(transcription):
        with RealtimeClient(
            server, BRIEF | TEXT_ONLY | MANUAL | {"input_audio_transcription": transcription}
        ) as client:
            commit(client, voice(QUESTION))
            client.connection.conversation.item.create(item={"type": "message", "role": "user", "content": [part]})
            while transcription and len(client.transcripts()) < 2:
                client.next()
            answer = text_and_prompt_tokens(client.ask(temperature=2, max_output_tokens=12, ignore_eos=True))
        server.wait_idle()
        return answer, list(map(words, client.transcripts()))

    answer, transcripts = converse({"language": "en"})
    assert transcripts == [words(QUESTION), words(REMARK)]
    before = server.metric("requests_success_total")
    assert converse(None) == (answer, []) and server.metric("requests_success_total") == before + 1


def test_turns_far_ahead_of_their_transcripts_are_still_answered_and_the_backlog_is_bounded(server):
    with RealtimeClient(server, BRIEF | TEXT_ONLY | MANUAL) as client, whisper_suspended(server):
        for _ in range(270):  # Each counts for a second, and 16 MiB hold 262.
            client.connection.conversation.item.delete(item_id=commit(client, silence(0.01))["id"])
        assert client.ask("Hello")["usage"]["output_tokens"] == 3
        failures = client.of(f"{TRANSCRIPTION}.failed")
        assert len(failures) == 7 and failures[0]["error"]["retryable"]


@pytest.mark.parametrize("detection", [None, {"type": "server_vad", "interrupt_response": False}])
def test_native_session_gets_a_transcript_of_each_stretch_of_speech(server, voice, detection):
    if not server.natively_duplex:
        pytest.skip("this model takes turns")
    with native_session(server, {"turn_detection": detection}) as client:
        with whisper_suspended(server):
            client.speak(voice(QUESTION) + silence(1))
            first(client, "input_audio_buffer.committed")
            first(client, "response.listen")
        client.speak(voice(REMARK))
        client.connection.input_audio_buffer.commit()
        while len(client.transcripts()) < 2:
            client.next()
        assert client.refusal("session.update", session={"type": "transcription"})["param"] == "session.type"
    assert list(map(words, client.transcripts())) == [words(QUESTION), words(REMARK)]
    items = [event["item_id"] for event in client.of(f"{TRANSCRIPTION}.completed")]
    assert items == [
        event["item"]["id"] for event in client.of("conversation.item.done") if event["item"]["role"] == "user"
    ]
    for phase in ("started", "stopped"):
        assert [event["item_id"] for event in client.of(f"input_audio_buffer.speech_{phase}")] == items * bool(
            detection
        )


def test_transcription_sessions_and_files_are_served_by_the_asr_model(server, voice):
    assert words(server.hear(wav(voice(REMARK))).text) == words(REMARK)
    with pytest.raises(openai.BadRequestError, match="language"):
        server.hear(wav(voice(REMARK)), language="klingon")
    with RealtimeClient(server, {"type": "transcription"}) as client:
        client.speak(voice(QUESTION) + silence(1))
        assert words(client.until(f"{TRANSCRIPTION}.completed")["transcript"]) == words(QUESTION)
        client.update(type="transcription")
        assert not client.of("response.created")
