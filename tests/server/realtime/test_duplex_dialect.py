"""The extensions of `?duplex=1`."""

import base64
import json

import numpy as np
import pytest
import soxr
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.support.realtime_client import (
    STORY,
    TEXT_ONLY,
    RealtimeClient,
    as_chat,
    response_text,
    sessions,
    start_endless_response,
    text_and_prompt_tokens,
)
from tests.support.server import words

FRANCE = "What is the capital of France?"


@pytest.fixture
def client(server):
    with RealtimeClient(server, duplex="1") as client:
        yield client
        close(server, client)


def resume(server, client, received=0, **changes):
    resumed_client = RealtimeClient(server, duplex="1", resume="1")
    credentials = {name: client.created[name] for name in ("session_id", "resume_token")}
    resumed_client.send("session.resume", last_received_server_event_seq=received, **credentials | changes)
    return resumed_client


def close(server, client):
    with resume(server, client) as last:
        if last.next()["type"] != "error":
            last.send("session.close")
            while last.next()["type"] != "session.closed":
                pass


def test_vllm_omni_client_opens_with_flat_settings_and_sends_floats_at_16_khz(server, voice):
    samples = soxr.resample(np.frombuffer(voice(FRANCE), "<i2") / np.float32(32768), 24000, 16000)
    session = {"modalities": ["audio", "text"], "input_audio_format": "pcm_f32le", "output_audio_format": "wav"}
    session |= {"turn_detection": None, "extra_body": {"auto_response": True}, "temperature": 0, "seed": 1}
    with connect(server.url.replace("http", "ws") + "/v1/duplex", proxy=None) as socket:
        socket.send(json.dumps({"type": "session.update", "session": session}))
        audio = base64.b64encode(samples.astype("<f4").tobytes()).decode()
        socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": audio}))
        socket.send(json.dumps({"type": "input_audio_buffer.commit"}))
        events = [json.loads(socket.recv())]
        while events[-1]["type"] != "response.listen":
            events.append(json.loads(socket.recv()))
        socket.send(json.dumps({"type": "session.close"}))
        assert [json.loads(text)["type"] for text in socket] == ["session.closed"]
    assert sessions(server)["active"] == 0 and events[0]["session"]["audio"]["input"]["format"]["rate"] == 16000
    assert [event["server_event_seq"] for event in events[1:]] == list(range(1, len(events)))
    assert response_text(events[-2]["response"]) == "The capital of France is Paris."
    first = next(event for event in events if event["type"] == "response.output_audio.delta")
    assert (first["format"], first["sample_rate_hz"], base64.b64decode(first["delta"])[:4]) == ("wav", 24000, b"RIFF")
    assert "response.speak" in [event["type"] for event in events]


def test_resume_replays_what_was_missed_and_the_conversation_goes_on(server, client):
    client.write(FRANCE)
    client.connection.response.create(response={"max_output_tokens": 8})
    seen = client.until("response.created")["server_event_seq"]
    client.connection.close()
    with resume(server, client, seen) as resumed_client:
        resumed, response = resumed_client.next(), resumed_client.done()
        assert (resumed["type"], resumed["attachment_generation"], sessions(server)["active"]) == (
            "session.resumed",
            2,
            1,
        )
        assert [event["server_event_seq"] for event in resumed_client.events[1:]] == list(
            range(seen + 1, seen + len(resumed_client.events))
        )
        assert resumed_client.sound(response) == server.say(response_text(response), response_format="pcm")
        following = resumed_client.ask("And of Italy?", max_output_tokens=8, **TEXT_ONLY)
    assert text_and_prompt_tokens(following) == as_chat(server, FRANCE, response_text(response), "And of Italy?")


def test_resume_replaces_a_connection_that_is_still_open(server, client):
    with resume(server, client, client.events[-1]["server_event_seq"]) as resumed_client:
        assert (resumed_client.next()["type"], client.next()["type"]) == ("session.resumed", "session.replaced")
        with pytest.raises(ConnectionClosed):
            client.next()
        resumed_client.send("session.heartbeat")
        assert resumed_client.next()["type"] == "session.heartbeat_ack"


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"resume_token": "guess"}, "invalid_resume_token"),
        ({"session_id": "sess_none"}, "session_resume_expired"),
        ({"received": 99}, "session_resume_conflict"),
    ],
)
def test_wrong_resume_is_refused_and_harms_nobody(server, client, changes, code):
    with resume(server, client, **changes) as resumed_client:
        assert resumed_client.next()["error"]["code"] == code
    assert client.update(instructions="Still mine.")


def test_acknowledged_events_are_no_longer_replayed(server, client):
    client.send("session.event_ack", server_event_seq=client.events[-1]["server_event_seq"])
    client.update()
    with resume(server, client, 0) as resumed_client:
        assert [resumed_client.next()["type"], resumed_client.next()["reason"]] == ["session.resumed", "journal_gap"]


def test_with_ack_only_the_history_holds_what_was_acknowledged(server, client):
    client.update(playback_commit_policy="ack_only")
    response = client.ask(FRANCE)
    item_id, whole_ms = response["output"][0]["id"], len(client.sound(response)) // 48
    transcripts = [response_text(response)]
    for played_ms in (whole_ms // 2, whole_ms + 500):
        client.send("playback.ack", response_id=response["id"], played_ms=played_ms)
        assert client.until("playback.acknowledged")["event"]["history_committed"]
        transcripts.append(response_text(client.retrieve(item_id)))
    assert transcripts[::2] == ["", "The capital of France is Paris."] and transcripts[1] in (
        "The capital",
        "The capital of",
    )
    client.ask(max_output_tokens=1, conversation="none", **TEXT_ONLY)
    client.send("playback.ack", played_ms=whole_ms)
    assert client.until("playback.acknowledged")["item_id"] == item_id
    assert client.refusal("response.cancel")["code"] == "response_not_active"
    client.ask("Thanks.", max_output_tokens=1)
    assert client.refusal("playback.ack", item_id=item_id, played_ms=0)["code"] == "playback_ack_too_late"


def test_barge_in_cuts_an_answer_that_has_ended_to_the_last_acknowledgement(server, client):
    response = client.ask(STORY, max_output_tokens=30)
    client.send("playback.ack", played_ms=1500)
    client.send("barge_in")
    assert client.until("conversation.item.truncated")["audio_end_ms"] == 1500
    assert 2 <= len(words(response_text(client.retrieve(response["output"][0]["id"])))) <= 8


@pytest.mark.parametrize(("policy", "action"), [("listen_only", "listen"), ("barge_in_on_speech", "barge_in")])
def test_overlap_follows_the_policy(server, client, voice, policy, action):
    client.update(overlap_policy=policy, sample_rate_hz=24000)
    start_endless_response(client)
    client.speak(voice(FRANCE)[:48000])
    assert client.until("overlap.decision")["action"] == action
    client.send("turn.signal", event="input.cancel")
    reason = client.done()["status_details"]["reason"]
    assert reason == ("turn_detected" if action == "barge_in" else "client_cancelled")
    assert client.until("turn.event")["turn_state"] == "listening" and not client.transcripts()


def test_text_in_pieces_is_one_turn(server, client):
    for piece in ("What is the capi", "tal of France?"):
        client.send("input.text.append", text=piece)
    assert text_and_prompt_tokens(client.ask(max_output_tokens=8, **TEXT_ONLY)) == as_chat(server, FRANCE)
