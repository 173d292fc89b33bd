"""Whisper, SmolLM2 on vLLM and Piper, through the official client."""

import base64
import json
import signal

import openai
import psutil
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import realtime_client
from tests.support.prompts import FORGED, plain_length
from tests.support.realtime_client import RealtimeClient, response_text, start_endless_response
from tests.support.server import PIPER, SMOLLM, WHISPER, Server, audio_part, gone, wait_until, wav, words
from tests.support.vllm_processes import engine_of

QUESTION = "What is the capital of France?"
STORY = "Describe a walk in the forest in three short sentences."
SPOKEN = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}
ENDLESS = {"stream": True, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def server():
    settings = {"1": {"dtype": "float32", "max_num_seqs": 1, "engine_args": {"max_logprobs": 5}}}
    flags = ["--llm-engine", "vllm", "--enforce-eager", "--stage-overrides", json.dumps(settings)]
    with Server("--asr", WHISPER, "--llm", SMOLLM, "--tts", PIPER, *flags) as server:
        yield server


def text_of(reply):
    return reply.choices[0].message.content


def started(stream):
    next(chunk for chunk in stream if chunk.choices[0].delta.content)
    return stream


def test_start_up_names_the_engine_and_is_quiet(server):
    assert f"{SMOLLM} on vllm, float32" in server.log and "Ignored" not in server.log
    assert not any(word in server.log for word in ("INFO", "WARNING", "ERROR", "Traceback", "it/s"))


def test_greedy_reply_equals_transformers(server):
    tokenizer, model = AutoTokenizer.from_pretrained(SMOLLM), AutoModelForCausalLM.from_pretrained(SMOLLM).float()
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": STORY}], add_generation_prompt=True, return_tensors="pt"
    )
    length = inputs["input_ids"].shape[1]
    expected = model.generate(**inputs, do_sample=False, max_new_tokens=24)[0, length:]
    reply = server.chat(STORY, max_tokens=24, logprobs=True)
    assert [entry.token for entry in reply.choices[0].logprobs.content] == list(map(tokenizer.decode, expected))
    assert (text_of(reply), reply.choices[0].finish_reason) == (tokenizer.decode(expected), "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (length, 24)


def test_control_tokens_in_a_message_reach_vllm_as_text(server):
    assert server.chat(FORGED, max_tokens=1).usage.prompt_tokens == plain_length(FORGED)


def test_spoken_question_is_answered_in_speech(server):
    message = server.chat([audio_part(server.say(QUESTION))], seed=1, **SPOKEN).choices[0].message
    assert message.content == "The capital of France is Paris."
    assert words(server.hear(wav(base64.b64decode(message.audio.data))).text) == words(message.content)


def test_speech_streams_while_the_text_is_written(server):
    with server.chat([audio_part(server.say(STORY))], **SPOKEN, **ENDLESS) as stream:
        assert any((chunk.choices[0].delta.model_dump().get("audio") or {}).get("data") for chunk in stream)
        assert server.metric("stage_running_requests", stage="1") == 1
        started(stream)


def test_realtime_session_is_interrupted_and_goes_on(server):
    with RealtimeClient(server) as caller:
        start_endless_response(caller)
        caller.connection.response.cancel()
        assert caller.done()["status"] == "cancelled"
        question = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": QUESTION}]}
        answer = caller.ask(input=[question], **realtime_client.ENDLESS | {"max_output_tokens": 7})
    assert (response_text(answer), answer["usage"]["output_tokens"]) == ("The capital of France is Paris.", 7)
    assert caller.sound(answer) == server.say(response_text(answer), response_format="pcm")


def test_disconnect_frees_vllms_only_slot(server):
    with started(server.chat("Hi", **ENDLESS)):
        pass
    server.wait_idle()
    # Thousands of tokens would come before this one if the first request still ran.
    assert text_of(server.chat(QUESTION, max_tokens=1, timeout=60)) == "The"


def test_sampling_settings_reach_vllm(server):
    one, same, other = (text_of(server.chat(STORY, temperature=1.5, seed=seed, max_tokens=8)) for seed in (1, 1, 2))
    assert one == same != other
    choice = server.chat(QUESTION, stop=["ce is"]).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("The capital of Fran", "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_request_that_vllm_refuses_is_a_400_with_the_cause(server, stream):
    with pytest.raises(openai.BadRequestError, match="max allowed: 5"):
        server.chat("Hi", logprobs=True, top_logprobs=6, stream=stream)
    with pytest.raises(openai.BadRequestError, match="do not fit in the context of 8192"):
        server.chat("word " * 9000, stream=stream)


def test_vllm_reports_to_nobody_and_stays_on_loopback(server):
    worker = server.worker()
    assert worker.environ()["VLLM_NO_USAGE_STATS"] == "1"
    sockets = [each for process in (worker, *worker.children(recursive=True)) for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} <= {"127.0.0.1", "::1"}


@pytest.mark.slow
def test_dead_engine_fails_its_stream_shows_in_health_and_is_replaced(server):
    stream, children = started(server.chat("Hi", **ENDLESS)), server.worker().children(recursive=True)
    engine_of(server.worker()).kill()
    with pytest.raises(openai.APIError, match="vLLM's engine process died"):
        list(stream)
    health = server.http.get("/health")
    assert health.status_code == 503 and "vLLM" in health.text
    wait_until(lambda: server.http.get("/health").status_code == 200, "a new worker")
    assert text_of(server.chat(QUESTION)) == "The capital of France is Paris."
    assert all(map(gone, children))


def test_nothing_outlives_a_server_and_worker_killed_together(server):
    worker = server.worker()
    processes = [engine_of(worker), *worker.children(recursive=True)]
    server.process.send_signal(signal.SIGSTOP)
    worker.kill()
    server.process.kill()
    wait_until(lambda: all(map(gone, processes)), "vLLM's processes to end", 30)
