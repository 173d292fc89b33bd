"""Keys, limits, disconnects, a dead worker and signals, on a tiny model."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from tests.support.server import Server, audio_part, gone, wait_until

ENDLESS = {"extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    config = tmp_path_factory.mktemp("deploy") / "deploy.yaml"
    config.write_text(
        "limits: {max_queued_requests: 3, max_request_bytes: 10000}\n"
        "stages: [{stage_id: 0, max_num_seqs: 2, skip_mm_profiling: true, default_sampling_params: {seed: 4}}]\n"
    )
    with Server(tiny_model, "--deploy-config", config, "--served-model-name", "tiny", "--omni", key="sesame") as server:
        yield server


def test_start_up_names_what_is_ignored_and_ends_with_a_command(server):
    assert "Ignored: stages[0].skip_mm_profiling" in server.log
    assert f" Ready at {server.url}  Try: curl" in server.log.splitlines()[-1]


def test_key_guards_the_api_but_not_health(server):
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é".encode()}):
        response = httpx.get(f"{server.url}/v1/models", headers=headers)
        assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    assert httpx.get(f"{server.url}/health").json() == {
        "status": "healthy",
        "sessions": {"limit": 1, "active": 0},
        "replicas": [{"stage": 0, "name": "llm", "replica": 0, "devices": [0], "status": "up", "restarts": 0}],
    }
    assert server.chat("Hi", max_tokens=1).model == server.client.models.list().data[0].id == "tiny"


def test_deploy_files_sampling_defaults_apply_until_a_request_sets_its_own(server):
    replies = [
        server.chat("Hi", temperature=1, max_tokens=30, **ENDLESS, **seed)
        for seed in ({"seed": None}, {"seed": 4}, {"seed": 5})
    ]
    default, same, other = (reply.choices[0].message.content for reply in replies)
    assert default == same != other


def test_route_without_its_stage_names_the_flag(server):
    with pytest.raises(openai.BadRequestError, match="--tts"):
        server.say("Hi")
    with pytest.raises(openai.BadRequestError, match=r"modalities: .*--tts"):
        server.chat("Hi", modalities=["audio"])
    with pytest.raises(openai.BadRequestError, match="--asr"):
        server.hear(b"x")
    with pytest.raises(openai.BadRequestError, match="takes no audio; serve it with --asr"):
        server.chat([audio_part(b"x")])


@pytest.mark.parametrize("body", [b" " * 10001, iter([b" " * 6000] * 2)], ids=["declared", "chunked"])
def test_body_over_the_limit_is_a_413(server, body):
    response = server.http.post("/v1/chat/completions", content=body)
    assert response.status_code == 413 and "10000 bytes" in response.json()["error"]["message"]


def test_full_queue_is_a_429_and_disconnects_empty_it(server):
    body = b'{"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": true}'
    head = f"POST /v1/chat/completions HTTP/1.1\r\nAuthorization: Bearer sesame\r\nContent-Length: {len(body)}\r\n\r\n"
    aborted = server.metric("requests_failed_total", reason="aborted")
    with ExitStack() as connections:
        connections.enter_context(server.chat("Hi", stream=True, **ENDLESS))
        for _ in range(2):  # Not streamed: one running, and one waiting for a slot.
            address = ("127.0.0.1", httpx.URL(server.url).port)
            connections.enter_context(socket.create_connection(address)).sendall(head.encode() + body)
        wait_until(lambda: server.metric("num_requests_waiting") == 1, "a waiting request")
        wait_until(lambda: server.metric("num_requests_running") == 2, "two running requests")
        with pytest.raises(openai.RateLimitError, match="limit of 3") as refusal:
            server.chat("Hi")
        assert refusal.value.response.headers["retry-after"] == "1"
        for route in ("chat/completions", "audio/speech", "audio/transcriptions"):  # before the body is read
            with socket.create_connection(address, timeout=60) as late:
                late.sendall(head.replace("chat/completions", route).encode())
                assert late.recv(12) == b"HTTP/1.1 429"
    server.wait_idle()
    assert server.metric("requests_failed_total", reason="aborted") == aborted + 3
    assert server.chat("Hi", max_tokens=2, **ENDLESS).usage.completion_tokens == 2


def test_killed_worker_fails_its_stream_and_is_replaced_for_the_request_that_had_sent_nothing(server):
    long = {"max_tokens": 1500, **ENDLESS}
    stream = server.chat("Hi", stream=True, **ENDLESS)
    with ThreadPoolExecutor(1) as pool:
        unseen = pool.submit(server.chat, "Hi", **long)
        wait_until(lambda: server.metric("num_requests_running") == 2, "both requests")
        server.worker().kill()
        with pytest.raises(openai.APIError, match=r"stage 0 \(llm\): the worker was killed"):
            list(stream)
        health = server.http.get("/health")
        assert (health.status_code, health.json()["status"]) == (503, "unhealthy")
        assert server.http.post("/v1/chat/completions", json={}).status_code == 503
        assert unseen.result().choices == server.chat("Hi", **long).choices
    assert server.metric("requests_retried_total") == 1


def test_worker_that_keeps_dying_is_restarted_ever_more_slowly(server):
    for _ in range(3):  # Each dies while it loads, but for the first.
        (worker := wait_until(server.worker, "a worker")).kill()
        wait_until(partial(gone, worker), "its end")
    wait_until(lambda: server.log.count("restarting it in") >= 3 and server.worker(), "the third restart")
    first, second, third = map(float, re.findall(r"restarting it in (\S+) s", server.log)[-3:])
    assert (second, third) == (2 * first, 4 * first)


def test_nothing_outlives_a_killed_server_and_the_next_one_drains_and_sweeps(tiny_model):
    def resources(server):
        children = psutil.Process(server.process.pid).children()
        held = [fd.readlink() for fd in Path(f"/proc/{server.process.pid}/fd").iterdir() if fd.is_dir()]
        assert any(folder.is_relative_to("/dev/shm") for folder in held)
        return children, held

    with Server(tiny_model) as server:
        children, folders = resources(server)
        server.worker().suspend()  # as one that is stuck, and cannot notice
        server.process.kill()
        wait_until(lambda: all(map(gone, children)), "the children to exit")
    with Server(tiny_model) as server:
        assert not any(map(Path.exists, folders))
        children, folders = resources(server)
        stream = server.chat("Hi", stream=True, max_tokens=300, **ENDLESS)
        server.process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait() == 0
        assert all(map(gone, children)) and not any(map(Path.exists, folders))
