"""Bad input gets a 4xx that names the field and the cause, and harms no other request."""

import numpy as np
import pytest

from tests.support.server import audio_part, url_part, wav

HELLO = [{"role": "user", "content": "Hello"}]
SILENCE = wav(np.zeros(2400))


def user_message(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def assert_rejected(response, param, cause, status=400):
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (status, param, "invalid_request_error")
    assert cause in error["message"] and (param or "") in error["message"]


def with_tools(*functions):
    return {"tools": [{"type": "function", "function": function} for function in ({"name": "f"}, *functions)]}


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"messages": None}, "messages", "required"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "king", "content": ""}]}, "messages[0].role", "'user'"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "needs content"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content", "string"),
        (user_message({"type": "text"}), "messages[0].content[0].text", "required"),
        (user_message({"type": "text", "text": 1}), "messages[0].content[0].text", "string"),
        (user_message({"type": "file"}), "messages[0].content[0]", "'file'"),
        (
            user_message({"type": "input_audio", "input_audio": {}}),
            "messages[0].content[0].input_audio.data",
            "required",
        ),
        (
            user_message({"type": "input_audio", "input_audio": {"data": "#"}}),
            "messages[0].content[0].input_audio",
            "base64",
        ),
        (user_message(audio_part(b"plain text" * 9)), "messages[0].content[0].input_audio", "audio"),
        (user_message(url_part("image", b"x")), "messages[0].content[0]", "takes no image"),
        (
            user_message(url_part("audio", "file:///a.wav")),
            "messages[0].content[0].audio_url",
            "--allowed-local-media-path",
        ),
        (user_message(*[audio_part(SILENCE)] * 17), "messages[0].content[16]", "16 media items"),
        (user_message({"type": "text", "text": "word " * 9000}), "messages", "context of 8192"),
        (user_message({"type": "text", "text": "word " * 9000}, audio_part(SILENCE)), "messages", "context of 8192"),
        (user_message({"type": "text", "text": "a" * 2**21}), "messages", "characters"),
        (user_message(audio_part(SILENCE)) | {"language": "xx"}, "language", "'xx'"),
        ({"temperature": -1}, "temperature", "greater than"),
        ({"temperature": 1e300}, "temperature", "at most"),
        ({"top_p": 2}, "top_p", "less than"),
        ({"max_tokens": 0}, "max_tokens", "greater than 0"),
        ({"stop": ["x"] * 17}, "stop", "at most 16"),
        ({"logit_bias": {"49152": 1}}, "logit_bias", "outside the vocabulary"),
        ({"stop_token_ids": [10**30], "min_tokens": 1}, "stop_token_ids", "outside the vocabulary"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"min_tokens": 2**65, "max_tokens": 2**66}, "min_tokens", "larger than"),
        ({"n": 2}, "n", "not support"),
        ({"functions": [{"name": "f"}]}, "functions", "not support"),
        ({"tools": [{"type": "function"}]}, "tools[0].function", "required"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type", "'function'"),
        (with_tools({"name": "a b"}), "tools[1].function.name", "letters"),
        (with_tools({"name": "f"}), "tools[1].function.name", "two functions"),
        (with_tools({"name": "g", "parameters": {"type": "array"}}), "tools[1].function.parameters", "object"),
        (with_tools({"name": "g", "parameters": {"required": 1}}), "tools[1].function.parameters", "required"),
        (with_tools({"name": "g", "description": "a" * 2**18}), "tools", "exceed the limit"),
        (with_tools(*[{"name": "g"}] * 128), "tools", "at most 128"),
        (with_tools() | {"tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice", "not among"),
        (with_tools() | {"min_tokens": 1}, "min_tokens", "leave it out"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"messages": [{"role": "tool", "content": "", "tool_call_id": "a"}]}, "messages[0].tool_call_id", "earlier"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "required"),
        (with_schema({"type": "array", "uniqueItems": True}), "response_format", "uniqueItems"),
        (with_schema({"$ref": "#/$defs/absent"}), "response_format", "absent"),
        (with_schema({"type": "integer", "minimum": 2, "maximum": 1}), "response_format", "minimum (2)"),
        ({"modalities": ["image"]}, "modalities[0]", "'audio'"),
        ({"modalities": ["audio"], "audio": {"voice": "john"}}, "audio.voice", "mean en_US-john-medium"),
        ({"modalities": ["audio"], "audio": {"format": "midi"}}, "audio.format", "'mp3'"),
        ({"sampling_params_list": [{}] * 4}, "sampling_params_list", "3 stages"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs", "cannot be set"),
    ],
)
def test_bad_chat_request_names_its_field(cascade, body, param, cause, stream):
    assert_rejected(
        cascade.http.post("/v1/chat/completions", json={"messages": HELLO, "stream": stream} | body), param, cause
    )


@pytest.mark.parametrize("content", [b"", b"{", b"[1]", b"\xff\x00", b'{"messages": "\\ud800"}', b"[" * 100_000])
def test_body_that_is_not_a_json_object(cascade, content):
    assert_rejected(cascade.http.post("/v1/chat/completions", content=content), None, "JSON")


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"input": " \n"}, "input", "no text"),
        ({"input": "a" * 4097}, "input", "limit of 4096"),
        ({"voice": "../../secret"}, "voice", "no voice is named"),
        ({"speed": 5}, "speed", "less than"),
        ({"response_format": "ogg"}, "response_format", "'opus'"),
        ({"sample_rate": 12345}, "sample_rate", "12345"),
        ({"ref_audio": "data:,"}, "ref_audio", "cannot clone"),
    ],
)
def test_bad_speech_request_names_its_field(cascade, body, param, cause):
    assert_rejected(cascade.http.post("/v1/audio/speech", json={"input": "Hello"} | body), param, cause)


@pytest.mark.parametrize(
    ("file", "fields", "param", "cause"),
    [
        (None, {"model": "x"}, "file", "multipart"),
        (b"", {}, "file", "empty"),
        (b"%PDF-1.7 " * 50, {"stream": "true"}, "file", "audio"),
        (SILENCE, {"language": "elvish"}, "language", "'elvish'"),
        (SILENCE, {"temperature": "nan"}, "temperature", "equal to"),
        (SILENCE, {"response_format": "diarized_json"}, "response_format", "'verbose_json'"),
        (SILENCE, {"timestamp_granularities[]": "word"}, "timestamp_granularities", "verbose_json"),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else None,
)
def test_bad_transcription_request_names_its_field(cascade, file, fields, param, cause):
    files = None if file is None else {"file": ("a.wav", file)}
    assert_rejected(cascade.http.post("/v1/audio/transcriptions", data=fields, files=files), param, cause)


@pytest.mark.parametrize("kind", ["multipart/form-data", "multipart/form-data; boundary=x"])
def test_broken_form(cascade, kind):
    response = cascade.http.post("/v1/audio/transcriptions", content=b"--y\r\nno", headers={"Content-Type": kind})
    assert_rejected(response, None, "multipart")


@pytest.mark.parametrize(
    ("parts", "param", "cause", "status"),
    [
        ([("file", SILENCE), ("other", SILENCE)], "other", "one file", 400),
        ([("other", SILENCE)], "file", "as a file", 400),
        ([("file", SILENCE), *[("prompt", (None, "a" * 600_000))] * 2], None, "limit of 1048576 bytes", 413),
        ([("file", SILENCE), *[("include[]", (None, "logprobs"))] * 201], None, "200", 400),
    ],
    ids=["two files", "misnamed file", "text fields together", "too many fields"],
)
def test_form_beyond_its_limits_is_rejected(cascade, parts, param, cause, status):
    assert_rejected(cascade.http.post("/v1/audio/transcriptions", files=parts), param, cause, status)


def test_unknown_route_and_method(cascade):
    assert_rejected(cascade.http.get("/v1/nothing"), None, "no route GET /v1/nothing", 404)
    assert_rejected(cascade.http.get("/v1/audio/speech"), None, "no route GET", 405)


def test_stream_beside_bad_requests_is_unharmed(cascade):
    expected = cascade.chat("Count to twenty.", max_tokens=20).choices[0].message.content
    text = ""
    for chunk in cascade.chat("Count to twenty.", max_tokens=20, stream=True):
        text += chunk.choices[0].delta.content or ""
        assert cascade.http.post("/v1/chat/completions", json=user_message(audio_part(SILENCE[:20]))).status_code == 400
    assert text == expected
