"""A model whose template always opens `<think>`, before a real voice."""

import openai
import pytest

from tests.support.realtime_client import MANUAL, RealtimeClient, response_text
from tests.support.reasoning_model import ALWAYS_OPEN, write_reasoner
from tests.support.server import JOHN, PIPER, Server

SPOKEN = {"modalities": ["text", "audio"], "audio": {"voice": JOHN, "format": "pcm16"}}
ANSWER = '"Good morning."'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reasoner")


@pytest.fixture(scope="module")
def scripted(folder):
    """It thinks a few x, closes the block as their penalty grows, and is held to one answer."""
    token = write_reasoner(folder, ALWAYS_OPEN).checkpoint.tokenizer.convert_tokens_to_ids
    schema = {"type": "json_schema", "json_schema": {"name": "greeting", "schema": {"const": "Good morning."}}}
    return {"logit_bias": {token("x"): 100, token("</think>"): 80}, "frequency_penalty": 2, "response_format": schema}


@pytest.fixture(scope="module")
def server(folder, scripted):
    with Server("--llm", folder, "--tts", PIPER, "--dtype", "float32") as server:
        yield server


def test_reasoning_has_a_field_of_its_own_and_is_not_spoken(server, scripted):
    reply = server.chat("Hi", reasoning_effort="high", **SPOKEN, **scripted)
    message = reply.choices[0].message
    assert set(message.reasoning_content) == {"x"} and message.reasoning == message.reasoning_content
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(message.reasoning_content) + 1
    unasked = server.chat("Hi", **SPOKEN, **scripted)
    assert "reasoning_content" not in unasked.choices[0].message.model_extra
    assert unasked.usage.completion_tokens_details is None
    assert message.content == message.audio.transcript == ANSWER
    assert message.audio.data == unasked.choices[0].message.audio.data != ""


def test_stream_has_the_same_parts_in_order(server, scripted):
    whole = server.chat("Hi", **scripted).choices[0].message
    deltas = [chunk.choices[0].delta for chunk in server.chat("Hi", stream=True, **scripted)]
    thoughts = [delta.model_extra.get("reasoning_content", "") for delta in deltas]
    assert ("".join(thoughts), "".join(delta.content or "" for delta in deltas)) == (whole.reasoning_content, ANSWER)
    assert not any(thoughts[next(at for at, delta in enumerate(deltas) if delta.content) :])


def test_stop_strings_spare_the_reasoning_and_a_caller_may_leave_it_out(server, scripted):
    message = server.chat("Hi", stop=["x", "morning"], extra_body={"include_reasoning": False}, **scripted)
    assert (message.choices[0].message.content, message.choices[0].message.model_extra) == ('"Good ', {})


def test_reasoning_that_is_cut_off_gives_no_text_and_no_audio(server, scripted):
    (choice,) = server.chat(
        "Hi", reasoning_effort="low", max_tokens=3, logit_bias=scripted["logit_bias"], **SPOKEN
    ).choices
    assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == ("xxx", "", "length")
    assert choice.audio_metadata["frame_count"] == 0


def test_effort_is_checked_and_named_where_it_has_no_effect(server, cascade):
    with pytest.raises(openai.BadRequestError, match="reasoning_effort"):
        server.chat("Hi", reasoning_effort="hard")
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "reasoning_effort": "low"}
    replies = [each.http.post("/v1/chat/completions", json=body) for each in (server, cascade)]
    assert [reply.headers.get("X-Omnirt-Ignored") for reply in replies] == [None, "reasoning_effort"]


def test_session_thinks_only_when_asked_and_sends_none_of_it(server):
    limit = {"max_output_tokens": 12, "ignore_eos": True}
    with RealtimeClient(server, MANUAL | limit) as caller:
        assert response_text(caller.ask("Hi")).strip()
        thought = caller.ask("Hi", reasoning={"effort": "high"})
        assert (thought["output"], thought["usage"]["output_tokens"]) == ([], 12)
        assert caller.update(reasoning={"effort": "low"})["session"]["reasoning"] == {"effort": "low"}
        assert caller.ask("Hi")["output"] == []
        assert response_text(caller.ask("Hi", reasoning_effort="none")).strip()
