"""The extensions of `?duplex=1`."""

import base64
import json

import numpy as np
import pytest
import soxr
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.support.realtime_client import STORY, WRITTEN, Caller, answered, as_chat, said, sessions, talking
from tests.support.server import words

FRANCE = "What is the capital of France?"


@pytest.fixture
def caller(server):
    with Caller(server, duplex="1") as caller:
        yield caller
        close(server, caller)


def resume(server, caller, received=0, **changes):
    again = Caller(server, duplex="1", resume="1")
    credentials = {name: caller.created[name] for name in ("session_id", "resume_token")}
    again.send("session.resume", last_received_server_event_seq=received, **credentials | changes)
    return again


def close(server, caller):
    with resume(server, caller) as last:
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
    assert said(events[-2]["response"]) == "The capital of France is Paris."
    first = next(event for event in events if event["type"] == "response.output_audio.delta")
    assert (first["format"], first["sample_rate_hz"], base64.b64decode(first["delta"])[:4]) == ("wav", 24000, b"RIFF")
    assert "response.speak" in [event["type"] for event in events]


def test_resume_replays_what_was_missed_and_the_conversation_goes_on(server, caller):
    caller.write(FRANCE)
    caller.connection.response.create(response={"max_output_tokens": 8})
    seen = caller.until("response.created")["server_event_seq"]
    caller.connection.close()
    with resume(server, caller, seen) as again:
        resumed, response = again.next(), again.done()
        assert (resumed["type"], resumed["attachment_generation"], sessions(server)["active"]) == (
            "session.resumed",
            2,
            1,
        )
        assert [event["server_event_seq"] for event in again.events[1:]] == list(
            range(seen + 1, seen + len(again.events))
        )
        assert again.sound(response) == server.say(said(response), response_format="pcm")
        following = again.ask("And of Italy?", max_output_tokens=8, **WRITTEN)
    assert answered(following) == as_chat(server, FRANCE, said(response), "And of Italy?")


def test_resume_replaces_a_connection_that_is_still_open(server, caller):
    with resume(server, caller, caller.events[-1]["server_event_seq"]) as again:
        assert (again.next()["type"], caller.next()["type"]) == ("session.resumed", "session.replaced")
        with pytest.raises(ConnectionClosed):
            caller.next()
        again.send("session.heartbeat")
        assert again.next()["type"] == "session.heartbeat_ack"


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"resume_token": "guess"}, "invalid_resume_token"),
        ({"session_id": "sess_none"}, "session_resume_expired"),
        ({"received": 99}, "session_resume_conflict"),
    ],
)
def test_wrong_resume_is_refused_and_harms_nobody(server, caller, changes, code):
    with resume(server, caller, **changes) as again:
        assert again.next()["error"]["code"] == code
    assert caller.update(instructions="Still mine.")


def test_acknowledged_events_are_no_longer_replayed(server, caller):
    caller.send("session.event_ack", server_event_seq=caller.events[-1]["server_event_seq"])
    caller.update()
    with resume(server, caller, 0) as again:
        assert [again.next()["type"], again.next()["reason"]] == ["session.resumed", "journal_gap"]


def test_with_ack_only_the_history_holds_what_was_acknowledged(server, caller):
    caller.update(playback_commit_policy="ack_only")
    response = caller.ask(FRANCE)
    item_id, whole_ms = response["output"][0]["id"], len(caller.sound(response)) // 48
    kept = [said(response)]
    for played_ms in (whole_ms // 2, whole_ms + 500):
        caller.send("playback.ack", response_id=response["id"], played_ms=played_ms)
        assert caller.until("playback.acknowledged")["event"]["history_committed"]
        kept.append(said(caller.retrieve(item_id)))
    assert kept[::2] == ["", "The capital of France is Paris."] and kept[1] in ("The capital", "The capital of")
    caller.ask(max_output_tokens=1, conversation="none", **WRITTEN)
    caller.send("playback.ack", played_ms=whole_ms)
    assert caller.until("playback.acknowledged")["item_id"] == item_id
    assert caller.refusal("response.cancel")["code"] == "response_not_active"
    caller.ask("Thanks.", max_output_tokens=1)
    assert caller.refusal("playback.ack", item_id=item_id, played_ms=0)["code"] == "playback_ack_too_late"


def test_barge_in_cuts_an_answer_that_has_ended_to_the_last_acknowledgement(server, caller):
    response = caller.ask(STORY, max_output_tokens=30)
    caller.send("playback.ack", played_ms=1500)
    caller.send("barge_in")
    assert caller.until("conversation.item.truncated")["audio_end_ms"] == 1500
    assert 2 <= len(words(said(caller.retrieve(response["output"][0]["id"])))) <= 8


@pytest.mark.parametrize(("policy", "action"), [("listen_only", "listen"), ("barge_in_on_speech", "barge_in")])
def test_overlap_follows_the_policy(server, caller, voice, policy, action):
    caller.update(overlap_policy=policy, sample_rate_hz=24000)
    talking(caller)
    caller.speak(voice(FRANCE)[:48000])
    assert caller.until("overlap.decision")["action"] == action
    caller.send("turn.signal", event="input.cancel")
    reason = caller.done()["status_details"]["reason"]
    assert reason == ("turn_detected" if action == "barge_in" else "client_cancelled")
    assert caller.until("turn.event")["turn_state"] == "listening" and not caller.transcripts()


def test_text_in_pieces_is_one_turn(server, caller):
    for piece in ("What is the capi", "tal of France?"):
        caller.send("input.text.append", text=piece)
    assert answered(caller.ask(max_output_tokens=8, **WRITTEN)) == as_chat(server, FRANCE)
