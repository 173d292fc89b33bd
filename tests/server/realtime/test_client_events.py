"""A bad event gets an error that names its cause, changes nothing, and leaves the session open."""

import pytest

from tests.support.realtime_client import MANUAL, TEXT_ONLY, RealtimeClient, as_chat, text_and_prompt_tokens

UPDATE, APPEND, CREATE = "session.update", "input_audio_buffer.append", "conversation.item.create"


def audio_input(**fields):
    return {"session": {"instructions": "Changed.", "audio": {"input": fields}}}


def message(*content, role="user", **fields):
    return {"item": {"type": "message", "role": role, "content": content, **fields}}


HELLO = {"type": "input_text", "text": "Hello"}
CASES = [
    ("abracadabra", {}, "unknown_event", "type"),
    ("session.heartbeat", {}, "unknown_event", "type"),
    (UPDATE, {}, "bad_event", "session"),
    (UPDATE, {"session": {"max_output_tokens": 0}}, "invalid_session_config", "session.max_output_tokens"),
    (UPDATE, {"session": {"audio": 3}}, "invalid_session_config", "session.audio"),
    (UPDATE, {"session": {"voice": "nobody"}}, "invalid_session_config", "session.audio.output.voice"),
    (UPDATE, {"session": {"ref_audio": "data:,"}}, "invalid_session_config", "session.ref_audio"),
    (UPDATE, {"session": {"instructions": "word " * 9000}}, "invalid_session_config", "session.instructions"),
    (UPDATE, {"session": {"tool_choice": "required"}}, "invalid_session_config", "session.tool_choice"),
    (
        UPDATE,
        {"session": {"tools": [{"name": "f", "parameters": {"type": "x"}}]}},
        "invalid_session_config",
        "session.tools[0].parameters",
    ),
    (UPDATE, audio_input(format={"type": "audio/ogg"}), "unsupported_audio_format", "session.audio.input.format.type"),
    (UPDATE, audio_input(format={"rate": 7}), "unsupported_audio_format", "session.audio.input.format.rate"),
    (
        UPDATE,
        audio_input(turn_detection={"type": "x"}),
        "unsupported_turn_detection",
        "session.audio.input.turn_detection.type",
    ),
    (
        UPDATE,
        audio_input(transcription={"language": "xx"}),
        "invalid_session_config",
        "session.audio.input.transcription.language",
    ),
    (APPEND, {"audio": 3}, "bad_event", "audio"),
    (APPEND, {"audio": "not base64!"}, "bad_audio", "audio"),
    (APPEND, {"audio": "", "format": "mp3"}, "unsupported_audio_format", "format"),
    (APPEND, {"audio": "", "video_frames": ["AAAA"]}, "invalid_video_frames", "video_frames"),
    (APPEND, {"audio": "AAAA" * 3_000_000, "format": "g711_ulaw"}, "input_backpressure", "audio"),
    (CREATE, message(HELLO, role="king"), "bad_event", "item.role"),
    (CREATE, message({"type": "input_text"}), "bad_event", "item.content[0]"),
    (CREATE, message({"type": "input_audio"}), "bad_event", "item.content[0]"),
    (CREATE, message({"type": "input_image", "image_url": "data:,"}), "unsupported", "item.content[0]"),
    (CREATE, message(HELLO) | {"previous_item_id": "none"}, "item_not_found", "previous_item_id"),
    (CREATE, message(HELLO, id="first"), "bad_event", "item.id"),
    (CREATE, message({"type": "input_text", "text": "word " * 30_000}), "context_length_exceeded", "item"),
    ("conversation.item.delete", {"item_id": "none"}, "item_not_found", "item_id"),
    ("conversation.item.truncate", {"item_id": "first", "audio_end_ms": 0}, "bad_event", "item_id"),
    (
        "response.create",
        {"response": {"output_modalities": ["smell"]}},
        "invalid_session_config",
        "response.output_modalities[0]",
    ),
    (
        "response.create",
        {"response": {"input": [{"type": "item_reference", "id": "x"}]}},
        "item_not_found",
        "response.input[0].id",
    ),
]


def test_each_bad_event_is_named_and_the_session_goes_on_unchanged(server):
    with RealtimeClient(server, MANUAL | TEXT_ONLY | {"max_output_tokens": 8}) as client:
        client.connection.conversation.item.create(**message(HELLO, id="first"))
        client.until("conversation.item.done")
        errors = [client.refusal(kind, **fields) for kind, fields, _, _ in CASES]
        assert [(error["code"], error["param"]) for error in errors] == [case[2:] for case in CASES]
        assert {error["type"] for error in errors if error["retryable"]} == {"rate_limit_error"}
        assert text_and_prompt_tokens(client.ask()) == as_chat(server, "Hello")


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("{", "invalid_json"),
        (b"\xff", "invalid_json"),
        ("[]", "bad_event"),
        ("x" * (15 * 2**20 + 1), "event_too_large"),
    ],
    ids=["cut off", "binary", "list", "huge"],
)
def test_malformed_message_is_rejected(server, text, code):
    with RealtimeClient(server) as client:
        client.connection.send_raw(text)
        assert client.until("error")["error"]["code"] == code
        assert client.update(instructions="Still here.")["session"]["instructions"] == "Still here."


def test_turn_too_long_for_the_context_fails_its_response_and_can_be_deleted(server):
    with RealtimeClient(server, TEXT_ONLY | {"max_output_tokens": 8}) as client:
        client.write("Hello")
        long = client.write("word " * 9000)
        failed = client.ask()
        assert (failed["status"], failed["status_details"]["error"]["code"]) == ("failed", "context_length_exceeded")
        client.connection.conversation.item.delete(item_id=long["id"])
        assert text_and_prompt_tokens(client.ask()) == as_chat(server, "Hello")
