"""Sessions and short requests are served beside more endless batch work than the server has slots for."""

import asyncio
from contextlib import asynccontextmanager

import httpx
import pytest

from tests.support.realtime_client import MANUAL, RealtimeClient, wait_for_sessions
from tests.support.server import PIPER, WHISPER_TINY, Server, wait_until

CHATS = 140
ENDLESS = {"messages": [{"role": "user", "content": "Go on."}], "ignore_eos": True, "max_tokens": 100_000}


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    (config := tmp_path_factory.mktemp("classes") / "deploy.yaml").write_text("limits: {max_queued_requests: 160}")
    models = ["--asr", WHISPER_TINY, "--llm", tiny_model, "--tts", PIPER]
    with Server(*models, "--max-num-seqs", 4, "--deploy-config", config) as server:
        yield server
        server.wait_idle()
        assert "Traceback" not in server.log


@asynccontextmanager
async def batch_load(server, body, count):
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=server.url, timeout=200, limits=limits, trust_env=False) as client:
        requests = [asyncio.create_task(client.post("/v1/chat/completions", json=body)) for _ in range(count)]

        def in_progress():
            return server.metric("num_requests_running") + server.metric("num_requests_waiting")

        await asyncio.to_thread(wait_until, lambda: in_progress() >= count, "the batch requests")
        try:
            yield requests
        finally:
            for request in requests:
                request.cancel()
            await asyncio.gather(*requests, return_exceptions=True)


def spoken_turn(server, question):
    with RealtimeClient(server, MANUAL | {"max_output_tokens": 8}) as caller:
        caller.speak(question)
        caller.send("input_audio_buffer.commit")
        response = caller.ask()
        return caller.transcripts(), response["status"], caller.sound(response)


async def test_session_and_short_requests_are_served_beside_a_full_queue(server):
    question = server.say("What is the capital of France?", response_format="pcm")
    short = [
        lambda: spoken_turn(server, question),
        lambda: server.chat("Hello", max_tokens=4).choices[0].message.content,
        lambda: server.hear(server.say("Good morning to you.")).text,
    ]
    alone = [await asyncio.to_thread(ask) for ask in short]
    await asyncio.to_thread(wait_for_sessions, server)
    async with batch_load(server, ENDLESS, CHATS) as requests:
        refused = await asyncio.to_thread(server.http.post, "/v1/chat/completions", json=ENDLESS)
        assert refused.status_code == 429 and f"limit of {CHATS} requests" in refused.text
        assert [await asyncio.to_thread(ask) for ask in short] == alone
        assert not any(request.done() for request in requests)


async def test_batch_requests_beyond_what_a_worker_holds_queue_and_all_end(server):
    body = ENDLESS | {"max_tokens": 300, "ignore_eos": False, "temperature": 0, "stop": list("aeiou")}
    async with httpx.AsyncClient(base_url=server.url, timeout=200, trust_env=False) as client:
        replies = await asyncio.gather(*(client.post("/v1/chat/completions", json=body) for _ in range(60)))
    assert {reply.status_code for reply in replies} == {200}


def test_first_audio_of_a_turn_is_timed_from_its_end_and_so_includes_recognition(cascade):
    question, before = cascade.say("Where is Rome?", response_format="pcm"), cascade.metric("audio_ttfp_s_sum")
    with RealtimeClient(cascade, MANUAL | {"max_output_tokens": 8}) as caller:
        caller.speak(question)
        caller.send("input_audio_buffer.commit")
        timings = {lap["stage"]: lap["ms"] for lap in caller.ask()["timings"]}
    first_audio_ms = 1000 * (cascade.metric("audio_ttfp_s_sum") - before)
    assert list(timings) == ["asr", "llm", "tts"]
    assert abs(first_audio_ms - sum(timings.values())) < abs(first_audio_ms - timings["llm"] - timings["tts"])


def test_sessions_come_from_the_plan_and_a_refusal_is_reported_logged_and_counted(server):
    assert "Realtime sessions: 2 at once" in server.log
    wait_for_sessions(server)
    with RealtimeClient(server), RealtimeClient(server), RealtimeClient(server) as third:
        error = third.created["error"]
        assert server.metric("sessions_open") == 2
    assert error["code"] == "resource_exhausted"
    assert "all 2 realtime sessions are in use" in error["message"] and "--max-sessions" in error["message"]
    assert "realtime session refused" in server.log and server.metric("sessions_refused_total") == 1
