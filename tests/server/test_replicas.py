"""The cascade over three devices: two replicas of the chat model, between stages that share a third."""

import base64
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import openai
import psutil
import pytest

from tests.support.realtime_client import MANUAL, TEXT_ONLY, RealtimeClient
from tests.support.server import PIPER, SMOLLM, WHISPER, Server, audio_part, wait_until

ENDLESS = {"extra_body": {"ignore_eos": True}}
SPOKEN = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}
STALL_S = 8
LAYOUT = {"1": {"devices": "1,2", "num_replicas": 2, "stall_timeout_s": STALL_S, "max_num_batched_tokens": 64}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (config := tmp_path_factory.mktemp("replicas") / "deploy.yaml").write_text("duplex_session: {max_sessions: 2}")
    models = ["--asr", WHISPER, "--llm", SMOLLM, "--tts", PIPER]
    with Server(*models, "--deploy-config", config, "--stage-overrides", json.dumps(LAYOUT)) as server:
        yield server
        server.wait_idle()
        assert "Traceback" not in server.log


def running(server):
    return [server.metric("stage_running_requests", stage="1", replica=replica) for replica in "01"]


def steps(server):
    return np.array([server.metric("stage_gen_time_s_count", stage="1", replica=replica) for replica in "01"])


def health(server):
    return server.http.get("/health").json()


def test_spoken_answer_is_that_of_one_process(server, cascade):
    question = [audio_part(cascade.say("What is the capital of France?"))]
    distributed, whole = (each.chat(question, **SPOKEN) for each in (server, cascade))
    assert (
        distributed.choices[0].message.content == whole.choices[0].message.content == "The capital of France is Paris."
    )
    actual, expected = (
        np.frombuffer(base64.b64decode(r.choices[0].message.audio.data), "<i2") for r in (distributed, whole)
    )
    np.testing.assert_allclose(actual, expected, atol=2)
    assert distributed.usage.prompt_tokens == whole.usage.prompt_tokens
    assert server.metric("transfer_size_bytes_count", stage="0") and server.metric("transfer_tx_s_count", stage="1")
    assert not [c for n in range(3) for c in server.worker(n).net_connections() if c.status == psutil.CONN_LISTEN]


def test_request_takes_the_replica_with_the_least_to_do(server):
    with server.chat("Hi", stream=True, **ENDLESS):
        busy = wait_until(lambda: sum(now := running(server)) == 1 and now, "one request")
        for _ in range(2):  # Taking turns would give the second to the busy one.
            with server.chat("Hi", stream=True, **ENDLESS):
                assert running(server) == [1, 1]
            wait_until(lambda: running(server) == busy, "the abort")
    server.wait_idle()


def test_session_stays_with_its_replica_and_can_be_interrupted_across_processes(server):
    before = steps(server)
    with RealtimeClient(server, MANUAL | {"instructions": "Be brief."}) as caller:
        caller.write("Tell me a long story.")
        caller.connection.response.create(response={"ignore_eos": True})
        caller.until("response.output_audio.delta")
        caller.connection.response.cancel()
        assert caller.done()["status"] == "cancelled"
        for options in ({}, TEXT_ONLY, {}):  # Each of these changes opens new stage requests.
            assert caller.ask("Say hello.", max_output_tokens=4, **options)["status"] != "failed"
    assert sorted(steps(server) > before) == [False, True]


def test_killed_replica_fails_its_stream_alone_and_a_request_that_sent_nothing_is_retried(server):
    def ask():
        return server.chat("Count to a hundred.", max_tokens=80, **ENDLESS).choices[0].message.content

    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        streams = [stack.enter_context(server.chat("Hi", stream=True, **ENDLESS))]
        first = running(server).index(1)
        streams.append(stack.enter_context(server.chat("Hi", stream=True, **ENDLESS)))
        answer = pool.submit(ask)
        victim = wait_until(lambda: 2 in (now := running(server)) and now, "the third request").index(2)
        server.worker(victim + 1).kill()
        with pytest.raises(openai.APIError, match=rf"stage 1 \(llm\) replica {victim}: the worker was killed"):
            list(streams[victim != first])
        seen = health(server)
        assert seen["status"] == "degraded" and server.http.get("/health/ready").status_code == 200
        assert [(r["stage"], r["replica"]) for r in seen["replicas"] if r["status"] == "down"] == [(1, victim)]
        assert len(answer.result()) > 80 and server.metric("requests_retried_total") == 1
        assert running(server)[1 - victim] == 1  # The other stream goes on.
    wait_until(lambda: health(server)["status"] == "healthy", "the new worker")
    assert server.metric("worker_restarts_total") == 1 and server.metric("replica_up") == 4


def test_frozen_replica_is_given_up_at_its_stall_deadline_and_replaced(server):
    server.wait_idle()
    with server.chat("Hi", stream=True, **ENDLESS) as stream:
        (frozen := server.worker(running(server).index(1) + 1)).send_signal(signal.SIGSTOP)
        with pytest.raises(
            openai.APIError, match=rf"stage 1 \(llm\) replica .: the worker made no progress for {STALL_S} s"
        ):
            list(stream)
    wait_until(lambda: not frozen.is_running(), "the frozen process to be killed")


def test_stage_that_is_down_refuses_only_the_requests_that_need_it(server):
    server.worker(0).kill()
    wait_until(lambda: health(server)["status"] == "unhealthy", "the loss to show")
    with pytest.raises(openai.InternalServerError, match=r"stage 2 \(tts\): the worker was killed") as refusal:
        server.say("Hello.")
    assert (refusal.value.status_code, refusal.value.response.headers["retry-after"]) == (503, "1")
    assert server.chat("Hi", max_tokens=2).usage.completion_tokens == 2
