import json
import math

import pytest

QUESTION = "What is the capital of France?"
ANSWER = "The capital of France is Paris."


def test_whole_reply_is_a_valid_completion_with_true_counts(cascade):
    before = cascade.metric("generation_tokens_total"), cascade.metric("requests_success_total", finished_reason="stop")
    cascade.chat(QUESTION)
    reply = cascade.chat(QUESTION)
    type(reply).model_validate(reply.model_dump())
    (choice,) = reply.choices
    assert (choice.message.content, choice.message.audio, choice.finish_reason) == (ANSWER, None, "stop")
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details.cached_tokens) == (37, 8, 32)
    assert cascade.metric("generation_tokens_total") == before[0] + 16
    assert cascade.metric("requests_success_total", finished_reason="stop") == before[1] + 2


def test_stream_has_one_role_one_finish_then_usage_and_done(cascade):
    request = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "stream": True}
    response = cascade.http.post("/v1/chat/completions", json=request | {"stream_options": {"include_usage": True}})
    *events, done, nothing = response.text.split("\n\n")
    *chunks, counts = (json.loads(event.removeprefix("data: ")) for event in events)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert (done, nothing, counts["choices"], counts["usage"]["total_tokens"]) == ("data: [DONE]", "", [], 45)
    assert "".join(choice["delta"].get("content", "") for choice in choices) == ANSWER
    assert [choice["delta"].get("role") for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["stop"]


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": "nce is"}, "The capital of Fra", "stop"),
        ({"stop": ["Parisian", "zzz"]}, ANSWER, "stop"),
        ({"max_tokens": 2}, "The capital", "length"),
        ({"max_tokens": 99, "max_completion_tokens": 3, "stop": "of Spain"}, "The capital of", "length"),
        ({"extra_body": {"sampling_params_list": [{}, {"max_tokens": 1}]}}, "The", "length"),
        ({"max_tokens": 2, "logit_bias": {"7042": 100}}, " Paris Paris", "length"),
        ({"temperature": 2, "extra_body": {"top_k": 1}}, ANSWER, "stop"),
        ({"temperature": None, "top_p": 0, "stop": None, "n": 1, "tools": [], "seed": -(2**70)}, ANSWER, "stop"),
    ],
)
def test_sampling_fields_take_effect_whole_and_streamed(cascade, options, text, reason):
    choice = cascade.chat(QUESTION, **options).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text, reason)
    assert "".join(c.choices[0].delta.content or "" for c in cascade.chat(QUESTION, stream=True, **options)) == text


def test_ignore_eos_writes_to_the_limit(cascade):
    assert cascade.chat(QUESTION, max_tokens=20, extra_body={"ignore_eos": True}).usage.completion_tokens == 20


def test_seed_repeats_a_sampled_reply(cascade):
    replies = [cascade.chat("Tell a story.", temperature=1.2, max_tokens=12, seed=seed) for seed in (1, 1, 2)]
    first, again, other = (reply.choices[0].message.content for reply in replies)
    assert first == again != other


def test_logprobs_spell_the_reply_and_rank_the_alternatives(cascade):
    entries = cascade.chat(QUESTION, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert "".join(entry.token for entry in entries) == bytes(b for e in entries for b in e.bytes).decode() == ANSWER
    for entry in entries:
        ranked = [top.logprob for top in entry.top_logprobs]
        assert ranked == sorted(ranked, reverse=True) and len(ranked) == 3 and ranked[0] == entry.logprob
        assert 0.5 < sum(map(math.exp, ranked)) <= 1.0001


def test_body_with_a_byte_order_mark_is_read(cascade):
    unused = {"store": True, "stream_options": {"include_obfuscation": False}}
    body = json.dumps({"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, **unused})
    response = cascade.http.post("/v1/chat/completions", content=body.encode("utf-8-sig"))
    assert response.json()["choices"][0]["message"]["content"] == ANSWER
    assert response.headers["x-omnirt-ignored"] == "store, stream_options.include_obfuscation"
