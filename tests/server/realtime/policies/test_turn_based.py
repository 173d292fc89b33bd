"""Turns of the GA protocol, on real weights."""

import base64
import io
import itertools
import json

import av
import numpy as np
import pytest

from tests.support.realtime_client import (
    MANUAL,
    STORY,
    TEXT_ONLY,
    RealtimeClient,
    as_chat,
    response_text,
    silence,
    text_and_prompt_tokens,
)
from tests.support.server import JOHN, LINDA, wait_until, wav, words
from tests.support.speech import pitch

FRANCE, PARIS = "What is the capital of France?", "The capital of France is Paris."


def test_spoken_question_is_heard_and_answered_aloud_in_the_protocols_order(server, voice):
    with RealtimeClient(server) as client:
        client.speak(silence(1) + voice(FRANCE) + silence(1))
        response = client.done()
    assert (client.transcripts(), response_text(response), response["status"]) == ([FRANCE], PARIS, "completed")
    assert words(server.hear(wav(client.sound(response))).text) == words(PARIS)
    assert "".join(event["delta"] for event in client.of("response.output_audio_transcript.delta")) == PARIS
    kinds = [kind.split(".", 1)[1] for kind, _ in itertools.groupby(event["type"] for event in client.events)]
    assert [kind for kind in kinds if not kind.endswith("delta")] == [
        *("created", "updated", "speech_started", "speech_stopped", "committed", "item.added", "item.done"),
        *("item.input_audio_transcription.completed", "created", "output_item.added", "item.added"),
        *("content_part.added", "output_audio.done", "output_audio_transcript.done", "content_part.done"),
        *("output_item.done", "item.done", "done"),
    ]
    started, stopped = client.events[2:4]
    spoken_ms = len(voice(FRANCE)) / 48
    assert 650 <= started["audio_start_ms"] <= 1000 and 0 < stopped["audio_end_ms"] - 1000 - spoken_ms <= 700
    assert started["item_id"] == stopped["item_id"] == client.of("conversation.item.added")[0]["item"]["id"]
    assert [timing["stage"] for timing in response["timings"]] == ["asr", "llm", "tts"]
    assert response["usage"]["output_tokens"] == 8 and len({e["event_id"] for e in client.events}) == len(client.events)


def test_recognition_starts_in_the_closing_silence_and_again_if_the_speaker_goes_on(server, voice):
    def transcribed():
        return server.metric("requests_success_total")

    detection = {"type": "server_vad", "silence_duration_ms": 3000, "create_response": False}
    with RealtimeClient(server, {"audio": {"input": {"turn_detection": detection}}}) as client:
        for count, text in enumerate(["Good morning.", FRANCE], int(transcribed()) + 1):
            client.speak(voice(text) + silence(0.5))
            wait_until(lambda count=count: transcribed() >= count, "an early transcript")
        before = transcribed()
        client.speak(silence(3))
        completed = client.until("conversation.item.input_audio_transcription.completed")
    assert words(completed["transcript"]) == words(f"Good morning {FRANCE}") and transcribed() == before
    assert len(client.of("input_audio_buffer.committed")) == 1 and not client.of("response.created")


def test_audio_in_pieces_of_any_size_gives_the_same_turn(server, voice):
    pcm, turns = silence(0.4) + voice(FRANCE) + silence(0.8), []
    for piece in (len(pcm), 37):
        with RealtimeClient(server, {"type": "transcription"}) as client:
            client.speak(pcm, piece)
            client.until("conversation.item.input_audio_transcription.completed")
        turns.append([client.events[2]["audio_start_ms"], client.events[3]["audio_end_ms"], client.transcripts()])
    assert turns[0] == turns[1] and turns[0][2] == [FRANCE]


def test_manual_commit_waits_to_be_asked_and_a_cleared_buffer_is_forgotten(server, voice):
    with RealtimeClient(server, MANUAL | TEXT_ONLY) as client:
        client.speak(voice("Forget this.") + silence(1))
        client.connection.input_audio_buffer.clear()
        client.until("input_audio_buffer.cleared")
        assert client.refusal("input_audio_buffer.commit")["code"] == "input_audio_buffer_commit_empty"
        client.speak(voice(FRANCE))
        client.connection.input_audio_buffer.commit()
        response = client.ask()
    assert (client.transcripts(), response_text(response), client.sound(response)) == ([FRANCE], PARIS, b"")
    assert len(client.of("response.created")) == 1 and not client.of("input_audio_buffer.speech_started")


@pytest.mark.parametrize(("format", "muxer"), [("audio/pcmu", "mulaw"), ("audio/pcma", "alaw")])
def test_g711_goes_both_ways(server, voice, format, muxer):
    with av.open(buffer := io.BytesIO(), "w", muxer) as file, av.open(io.BytesIO(wav(voice(FRANCE)))) as source:
        stream = file.add_stream(f"pcm_{muxer}", 8000, layout="mono")
        for frame in (*source.decode(), None):
            file.mux(stream.encode(frame))
    audio = {"input": {"format": {"type": format}, "turn_detection": None}, "output": {"format": {"type": format}}}
    with RealtimeClient(server, {"audio": audio}) as client:
        client.speak(buffer.getvalue(), 160)
        client.connection.input_audio_buffer.commit()
        response = client.ask()
    with av.open(io.BytesIO(client.sound(response)), format=muxer, options={"sample_rate": "8000"}) as file:
        pcm = np.concatenate([frame.to_ndarray()[0] for frame in file.decode()]).tobytes()
    assert client.transcripts() == [FRANCE] and words(server.hear(wav(pcm, 8000)).text) == words(PARIS)


def test_history_is_remembered_edited_and_its_kv_reused(server):
    fact, question = "My dog is called Max. " * 6, "What is the name of my dog?"
    with RealtimeClient(server, TEXT_ONLY | {"max_output_tokens": 8}) as client:
        fact_item, first = client.write(fact), client.ask()
        second = client.ask(question)
        assert text_and_prompt_tokens(second) == as_chat(server, fact, response_text(first), question)
        assert second["usage"]["input_token_details"]["cached_tokens"] >= first["usage"]["input_tokens"] // 32 * 32 > 0
        for item in (fact_item, second["output"][0]):
            client.connection.conversation.item.delete(item_id=item["id"])
        inserted = client.write("My dog is called Rex.", previous_item_id="root")
        assert client.events[-1]["previous_item_id"] is None and response_text(
            client.retrieve(inserted["id"])
        ).endswith("Rex.")
        assert text_and_prompt_tokens(client.ask()) == as_chat(
            server, "My dog is called Rex.", response_text(first), question
        )


def test_settings_merge_and_a_response_may_override_them(server):
    with RealtimeClient(server, {"instructions": "Be brief.", "audio": {"output": {"voice": LINDA}}}) as client:
        changes = {
            "tracing": "auto",
            "audio": {"input": {"turn_detection": {"type": "semantic_vad", "eagerness": "low"}}},
        }
        updated = client.update(**changes)
        session = updated["session"]
        assert (session["instructions"], session["audio"]["output"]["voice"]) == ("Be brief.", LINDA)
        assert (session["audio"]["input"]["turn_detection"]["silence_duration_ms"], updated["ignored"]) == (
            1500,
            ["tracing"],
        )
        assert "ignored" not in client.update(**session)
        hers = client.ask(FRANCE)
        his = client.ask(FRANCE, audio={"output": {"voice": JOHN}}, max_output_tokens=4, metadata={"topic": "maps"})
        assert pitch(client.sound(hers)) > 160 > pitch(client.sound(his))
        assert (his["status"], his["status_details"]["reason"]) == ("incomplete", "max_output_tokens")
        assert (his["metadata"], his["usage"]["output_tokens"]) == ({"topic": "maps"}, 4)


def test_response_out_of_band_reads_its_own_input_and_leaves_no_trace(server, voice):
    part = {"type": "input_audio", "audio": base64.b64encode(voice(FRANCE)).decode()}
    with RealtimeClient(server, TEXT_ONLY) as client:
        client.write(STORY)
        response = client.ask(conversation="none", input=[{"type": "message", "role": "user", "content": [part]}])
        assert (response_text(response), response["conversation_id"]) == (PARIS, None)
        assert (
            client.refusal("conversation.item.retrieve", item_id=response["output"][0]["id"])["code"]
            == "item_retrieve_invalid_item_id"
        )


def test_function_is_called_unspoken_and_its_result_is_answered(server):
    city = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    with RealtimeClient(server, {"tools": [{"type": "function", "name": "weather", "parameters": city}]}) as client:
        response = client.ask("What is the weather in Rome?", tool_choice={"type": "function", "name": "weather"})
        (call,), (done,) = response["output"], client.of("response.function_call_arguments.done")
        assert (response["status"], call["name"], client.sound(response)) == ("completed", "weather", b"")
        streamed = "".join(event["delta"] for event in client.of("response.function_call_arguments.delta"))
        assert streamed == done["arguments"] == call["arguments"] and json.loads(streamed)["city"] in ("Paris", "Rome")
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": "It is 31 degrees."}
        assert client.refusal("conversation.item.create", item=result | {"call_id": "no"})["param"] == "item.call_id"
        client.connection.conversation.item.create(item=result)
        answer = client.ask(tool_choice="none", max_output_tokens=8)
        assert answer["usage"]["input_tokens"] > response["usage"]["total_tokens"] + 6 and client.sound(answer)


def test_long_silence_after_an_answer_prompts_the_model(server):
    detection = {"type": "server_vad", "idle_timeout_ms": 2000}
    with RealtimeClient(
        server, TEXT_ONLY | {"max_output_tokens": 3, "audio": {"input": {"turn_detection": detection}}}
    ) as client:
        client.ask("Hello")
        client.speak(silence(2.5))
        client.done()
    (timeout,) = client.of("input_audio_buffer.timeout_triggered")
    assert 2000 <= timeout["audio_end_ms"] - timeout["audio_start_ms"] <= 2200
