"""Translation between the GA Realtime protocol and vLLM-Omni's spellings."""

from omnirt.compat.realtime import field_spellings, normalize_session, translate_server_event


def test_flat_session_fields_are_nested_and_win_over_their_twins():
    nested = {"input": {"turn_detection": {"threshold": 0.1, "create_response": False}}, "output": {"voice": "a"}}
    flat = {"voice": "b", "turn_detection": {"threshold": 0.9}, "input_audio_format": "pcm16", "sample_rate_hz": 8000}
    assert normalize_session({"audio": nested, "modalities": ["text"], "reasoning_effort": "low", **flat}) == {
        "audio": {
            "input": {
                "turn_detection": {"threshold": 0.9, "create_response": False},
                "format": {"type": "pcm16", "rate": 8000},
            },
            "output": {"voice": "b"},
        },
        "output_modalities": ["text"],
        "reasoning": {"effort": "low"},
    }
    assert field_spellings("max_output_tokens") == ["max_output_tokens", "max_response_output_tokens"]


def in_both_dialects(kind, **fields):
    return [translate_server_event(kind, fields, duplex) for duplex in (False, True)]


def test_extension_events_and_fields_reach_only_duplex_clients():
    doubled = {"event": {"response_id": "r"}, "response_id": "r"}
    assert in_both_dialects("response.speak", response_id="r") == [None, doubled]
    assert in_both_dialects("response.output_audio.delta", delta="", format="audio/pcm", sample_rate_hz=8000) == [
        {"delta": ""},
        {"delta": "", "format": "pcm16", "sample_rate_hz": 8000},
    ]
    assert in_both_dialects("session.created", session={}, resume_token="t")[0] == {"session": {}}


def test_each_dialect_gets_its_own_error_code():
    events = in_both_dialects("error", error={"code": "response_cancel_not_active"})
    assert [event["error"]["code"] for event in events] == ["response_cancel_not_active", "response_not_active"]
