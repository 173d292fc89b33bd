"""Damaged requests and events are answered or refused. None is a server's error, and none ends its connection."""

import base64
import json
from collections import Counter
from random import Random

import numpy as np
import pytest
from websockets.sync.client import connect

from tests.support.fuzzing import SCALE, SEED, Mutator
from tests.support.realtime_client import wait_for_sessions
from tests.support.server import JOHN, audio_part, url_part, wav

QUIET = base64.b64encode(bytes(9600)).decode()
CLIP = wav(np.zeros(2400))
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "maximum": 3}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "Does it.", "parameters": SCHEMA}
HELLO = {"role": "user", "content": "Hi"}
TOOL_CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]}
SAMPLING = {"temperature": 1, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "repetition_penalty": 1.1}
CHATS = [
    {"messages": [HELLO], "stop": ["x"], "logit_bias": {"5": 1}, "logprobs": True, "top_logprobs": 2, **SAMPLING},
    {"messages": [HELLO], "stream": True, "stream_options": {"include_usage": True}, "stop_token_ids": [2], "n": 1},
    {"messages": [HELLO], "modalities": ["text", "audio"], "audio": {"voice": JOHN, "format": "mp3"}, "min_tokens": 1},
    {"messages": [HELLO], "chat_template_kwargs": {"add_generation_prompt": True}, "presence_penalty": 1},
    {"messages": [HELLO, TOOL_CALL, {"role": "tool", "content": "1", "tool_call_id": "a"}], "ignore_eos": True},
    {"messages": [HELLO], "tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required"},
    {"messages": [HELLO], "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {
        "messages": [{"role": "user", "content": [audio_part(CLIP), url_part("audio", CLIP)]}],
        "language": "en",
        "sampling_params_list": [SAMPLING | {"logprobs": 1}, {"frequency_penalty": 1}, {"seed": 1}],
    },
]
SPEECH_FIELDS = {"voice": JOHN, "response_format": "wav", "speed": 1.5, "sample_rate": 16000, "seed": 1}
SPEECHES = [
    {"input": "Hi.", **SPEECH_FIELDS},
    *({"input": "*", "response_format": kind, "stream_format": "sse", "speed": 4} for kind in ("opus", "aac", "flac")),
]
SPEECH_EVENTS = [
    {"type": "session.config", **SPEECH_FIELDS, "split_granularity": "clause"},
    {"type": "session.config", "stream_audio": True, "split_granularity": "sentence", "word_timestamps": False},
    {"type": "input.text", "text": "A. "},
    {"type": "input.text", "text": "**\n，"},
    *[{"type": "input.done"}] * 2,
]


def item(**fields):
    return {"type": "conversation.item.create", "item": fields}


def update(**session):
    return {"type": "session.update", "session": session}


DETECTION = {"type": "server_vad", "threshold": 0, "prefix_padding_ms": 0, "silence_duration_ms": 0}
INPUT_AUDIO = {"format": {"type": "audio/pcm", "rate": 8000}, "transcription": {"language": "en", "prompt": "Hi"}}
RETENTION = {"type": "retention_ratio", "retention_ratio": 0.5, "token_limits": {"post_instructions": 40}}
REALTIME_EVENTS = [
    update(type="realtime", instructions="Be brief.", output_modalities=["audio"], temperature=1, seed=1),
    update(audio={"input": INPUT_AUDIO | {"turn_detection": DETECTION | {"idle_timeout_ms": 1000}}}),
    update(audio={"output": {"format": {"type": "audio/pcmu"}, "voice": JOHN, "speed": 2}}, truncation=RETENTION),
    update(turn_detection={"type": "semantic_vad", "eagerness": "low"}, overlap_policy="listen_only"),
    update(turn_detection=None, input_audio_format="pcm_f32le", output_audio_format="wav", sample_rate_hz=16000),
    update(playback_commit_policy="ack_only", extra_body={"auto_response": True}, modalities=["text"], tools=[]),
    update(tools=[{"type": "function", **FUNCTION}], tool_choice="auto", parallel_tool_calls=False),
    {"type": "input_audio_buffer.append", "audio": QUIET, "event_id": "mine"},
    {"type": "input_audio_buffer.append", "audio": QUIET, "format": "g711_alaw", "video_frames": []},
    item(type="message", role="user", id="a", content=[{"type": "input_text", "text": "Hi"}]),
    item(type="message", role="user", content=[{"type": "input_audio", "audio": QUIET}]) | {"previous_item_id": "a"},
    item(type="message", role="system", content=[{"type": "text", "text": "Hi"}]) | {"previous_item_id": "root"},
    item(type="message", role="assistant", content=[{"type": "output_audio", "transcript": "Hi"}]),
    item(type="function_call", call_id="c", name="f", arguments="{}"),
    item(type="function_call_output", call_id="c", output="1"),
    *({"type": f"conversation.item.{verb}", "item_id": "a"} for verb in ("retrieve", "delete")),
    {"type": "conversation.item.truncate", "item_id": "a", "content_index": 0, "audio_end_ms": 0},
    {"type": "response.create", "response": {"metadata": {"a": "b"}, "max_output_tokens": 2}},
    {"type": "response.create", "response": {"conversation": "none", "input": [{"type": "item_reference", "id": "a"}]}},
    {"type": "playback.ack", "played_ms": 10, "committed_ms": 5},
    {"type": "input.text.append", "text": "Hi"},
    {"type": "turn.signal", "event": "barge_in"},
    {"type": "session.event_ack", "server_event_seq": 1},
    {"type": "session.resume", "session_id": "a", "resume_token": "b", "last_received_server_event_seq": 0},
    *({"type": f"input_audio_buffer.{verb}"} for verb in ("commit", "clear")),
    *({"type": kind} for kind in ("response.cancel", "output_audio_buffer.clear", "barge_in", "input.cancel")),
]


@pytest.fixture
def server(cascade):
    logged = len(cascade.log)
    yield cascade
    wait_for_sessions(cascade)
    cascade.wait_idle()
    assert "Traceback" not in cascade.log[logged:]


def opened(server, path):
    return connect(f"ws{server.url.removeprefix('http')}{path}", proxy=None, max_size=None)


def send_and_collect(socket, event, seen, wait_for_audio=False):
    """Sends `event`, and returns what arrives until the server has dealt with it; or also for audio."""
    socket.send(json.dumps(event))
    socket.send('{"type": "fence"}')
    received, fenced, waiting = [], False, False
    while waiting or not fenced:
        if isinstance(message := socket.recv(60), bytes):
            continue
        assert "server_error" not in message, f"after {event!r:.2000}"
        if "'fence'" in message:
            fenced = True
            continue
        received.append(reply := json.loads(message))
        if reply["type"] in ("response.created", "response.output_audio.delta", "response.done"):
            waiting = wait_for_audio and reply["type"] == "response.created"
    seen.update(reply["type"] for reply in received)
    return received


@pytest.mark.parametrize(("path", "samples"), [("chat/completions", CHATS), ("audio/speech", SPEECHES)])
def test_bodies(server, path, samples):
    mutate, seen = Mutator(Random(SEED), samples), Counter()
    for _ in range(25 * SCALE):
        body = mutate() | {"max_completion_tokens": 2}
        response = server.http.post(f"/v1/{path}", content=json.dumps(body))
        assert response.status_code in (200, 400) and b"server_error" not in response.content, f"{body!r:.2000}"
        seen[response.status_code] += 1
    print(seen)
    assert seen[200] and seen[400]


@pytest.mark.parametrize("path", ["/v1/realtime", "/v1/duplex?model=any"])
def test_realtime_events(server, path):
    random, seen = Random(f"{SEED}{path}"), Counter()
    mutate = Mutator(random, REALTIME_EVENTS)
    for _ in range(2 * SCALE):
        with opened(server, path) as socket:
            send_and_collect(socket, update(max_output_tokens=2), seen)
            answer = None
            for _ in range(40):
                event = mutate()
                if answer and event.get("item_id") == "a" and random.random() < 0.7:
                    event["item_id"] = answer
                for reply in send_and_collect(socket, event, seen, wait_for_audio=random.random() < 0.5):
                    answer = reply["item"]["id"] if reply["type"] == "response.output_item.added" else answer
            socket.send('{"type": "session.close"}')  # A duplex session would outlive its connection.
    print(seen)
    assert seen["error"] and seen["session.updated"] > 2 * SCALE and seen["conversation.item.done"]


def test_first_event_of_a_duplex_session(server):
    openers = [event for event in REALTIME_EVENTS if event["type"] in ("session.update", "session.resume")]
    mutate, seen = Mutator(Random(SEED), openers), Counter()
    for _ in range(15 * SCALE):
        with opened(server, "/v1/duplex") as socket:
            socket.send(event := json.dumps(mutate()))
            message = socket.recv(60)
            assert "server_error" not in message, event[:2000]
            seen[kind := json.loads(message)["type"]] += 1
            if kind == "session.created":
                socket.send('{"type": "session.close"}')
                list(socket)
    print(seen)
    assert seen.keys() == {"error", "session.created"}


def test_speech_stream_events(server):
    mutate, seen = Mutator(Random(SEED), SPEECH_EVENTS), Counter()
    for _ in range(SCALE):
        with opened(server, "/v1/audio/speech/stream") as socket:
            for _ in range(60):
                send_and_collect(socket, mutate(), seen)
            socket.send('{"type": "session.close"}')
            rest = [message for message in socket if isinstance(message, str)]
            assert "server_error" not in "".join(rest)
            seen.update(json.loads(message)["type"] for message in rest)
    print(seen)
    assert seen["error"] and seen["audio.done"] and seen["session.done"]
