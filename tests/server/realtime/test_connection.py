"""Admission, expiry, access, long sessions and misbehaving clients, on a tiny model that answers at once."""

import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

import psutil
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from omnirt.config.loader import load_deployment
from tests.support.realtime_client import (
    RealtimeClient,
    response_text,
    sessions,
    silence,
    start_endless_response,
    wait_for_sessions,
)
from tests.support.server import Server, wait_until

KEY = "a key/with odd=signs"
CONFIG = "duplex_session: {max_sessions: 3, disconnect_grace_s: 0.5, reaper_interval_s: 0.1}"
BRIEF = {"max_output_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    (path := tmp_path_factory.mktemp("sessions") / "deploy.yaml").write_text(CONFIG)
    return path


@pytest.fixture(scope="module")
def running(tiny_model, config):
    flags = ["--deploy-config", config, "--max-model-len", 4096, "--allowed-origin", "https://Friend.example/"]
    with Server(tiny_model, *flags, key=KEY) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def tiny(running):
    yield running
    wait_for_sessions(running)
    running.wait_idle()


def raw_socket(server, key=KEY, query="", **options):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return connect(f"ws{server.url[4:]}/v1/realtime{query}", additional_headers=headers, proxy=None, **options)


def test_session_beyond_the_loaders_limit_is_refused_until_one_ends(tiny, config):
    limit = load_deployment(config).duplex_session.max_sessions
    clients = [RealtimeClient(tiny) for _ in range(limit)]
    with RealtimeClient(tiny) as refused:
        error = refused.created["error"]
        assert (error["code"], error["type"], error["retryable"]) == ("resource_exhausted", "rate_limit_error", True)
        assert error["message"].startswith(f"all {limit} realtime sessions are in use; ")
        assert error["message"].endswith(f"; duplex_session_capacity_exhausted: limit={limit}")
        with pytest.raises(ConnectionClosed, match="1013"):
            refused.next()
    assert sessions(tiny) == {"limit": limit, "active": limit}
    clients.pop().connection.close()
    wait_for_sessions(tiny, limit - 1)
    for client in (RealtimeClient(tiny), *clients):
        with client:
            assert client.ask("Hi", **BRIEF)["usage"]["output_tokens"] == 6


def test_reaper_frees_an_abandoned_session_and_its_kv(tiny):
    with RealtimeClient(tiny, duplex="1") as client:
        client.ask("Hi", **BRIEF)
        assert tiny.metric("kv_blocks_used")
    wait_until(lambda: not tiny.metric("kv_blocks_used"), "the reaper")  # /health would itself run the expiry.


@pytest.mark.parametrize("query", [{}, {"duplex": "1"}])
def test_idle_session_is_told_that_it_has_expired(tiny, query):
    with RealtimeClient(tiny, {"idle_timeout_s": 0.3}, **query) as client:
        last = client.next()
        assert (last["reason"] if query else last["error"]["code"]) == (
            "idle_ttl_expired" if query else "session_expired"
        )
        with pytest.raises(ConnectionClosed):
            client.next()


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"key": None}, 401),
        ({"key": None, "subprotocols": ["realtime", "openai-insecure-api-key.guess"]}, 401),
        ({"origin": "https://stranger.example"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_socket_needs_the_key_and_a_known_origin(tiny, options, status):
    with pytest.raises(InvalidStatus) as refusal:
        raw_socket(tiny, **options)
    assert refusal.value.response.status_code == status and json.loads(refusal.value.response.body)["error"]["message"]


def test_own_and_allowed_origins_may_send_the_key_as_a_subprotocol(tiny):
    offered = ["realtime", "omnirt-key.YSBrZXkvd2l0aCBvZGQ9c2lnbnM"]
    for origin in (tiny.url, "https://friend.example"):
        with raw_socket(tiny, None, origin=origin, subprotocols=offered) as opened:
            assert (opened.subprotocol, json.loads(opened.recv())["type"]) == ("realtime", "session.created")


def test_text_only_pipeline_names_the_flags_for_audio(tiny):
    with RealtimeClient(tiny) as client:
        assert client.created["session"]["capabilities"] == {"input": ["text"], "output": ["text"]}
        assert "--asr" in client.refusal("input_audio_buffer.append", audio="AAAA")["message"]
        assert "--tts" in client.refusal("session.update", session={"output_modalities": ["audio"]})["message"]


def resident_bytes(server):
    return psutil.Process(server.process.pid).memory_info().rss + server.worker().memory_info().rss


def test_work_and_memory_per_turn_stay_flat_over_200_turns(tiny):
    window = {"type": "retention_ratio", "retention_ratio": 0.5, "token_limits": {"post_instructions": 600}}
    with RealtimeClient(
        tiny, BRIEF | {"instructions": "Stay. " * 20, "truncation": window, "temperature": 1}
    ) as client:
        usages, memory = [], []
        for turn in range(200):
            usages.append(client.ask(f"This is turn {turn:03}.")["usage"])
            memory.append(resident_bytes(tiny))
        first, last = (event["item"]["id"] for event in client.of("conversation.item.added")[::399])
        assert client.refusal("conversation.item.retrieve", item_id=first)["code"] == "item_retrieve_invalid_item_id"
        assert client.retrieve(last)
    prompt_tokens = [usage["input_tokens"] for usage in usages]
    uncached = [usage["input_tokens"] - usage["input_token_details"]["cached_tokens"] for usage in usages]
    assert 300 < min(prompt_tokens[20:]) < 500 < 650 < max(prompt_tokens) <= 600 + 160
    assert mean(uncached[100:]) < 0.3 * mean(prompt_tokens[100:]) and memory[-1] - memory[80] < 8 * 2**20


def test_without_truncation_a_full_context_is_an_error_and_nothing_is_dropped(tiny):
    with RealtimeClient(tiny, BRIEF | {"truncation": "disabled"}) as client:
        first = client.write("a" * 2500)
        assert client.ask()["status"] == "incomplete"
        assert client.ask("b" * 2500)["status_details"]["error"]["code"] == "context_length_exceeded"
        client.update(truncation="auto")
        assert response_text(client.retrieve(first["id"])) and client.ask()["status"] == "incomplete"


def test_response_that_fills_the_context_is_incomplete_and_the_session_goes_on(tiny):
    with RealtimeClient(tiny, {"ignore_eos": True, "truncation": "disabled"}) as client:
        assert client.ask("a" * 4060)["usage"]["total_tokens"] == 4097
        client.update(truncation="auto")
        assert client.ask("Hi", max_output_tokens=3)["usage"]["output_tokens"] == 3


def test_client_that_stops_reading_is_dropped_and_slows_nobody(tiny):
    small = socket.create_connection(("127.0.0.1", int(tiny.url.rpartition(":")[2])))
    with raw_socket(tiny, sock=small, max_queue=1, close_timeout=0.1) as stalled, RealtimeClient(tiny) as other:
        item = {
            "type": "message",
            "id": "big",
            "role": "user",
            "content": [{"type": "input_text", "text": "a" * 60_000}],
        }
        stalled.send(json.dumps({"type": "conversation.item.create", "item": item}))
        for _ in range(600):
            stalled.send(json.dumps({"type": "conversation.item.retrieve", "item_id": "big"}))
        assert other.ask("Hi", **BRIEF)["usage"]["output_tokens"] == 6
        wait_for_sessions(tiny, 1)


def test_death_of_the_worker_fails_the_response_and_the_session_outlives_it(tiny):
    with RealtimeClient(tiny) as client:
        client.write("Hi")
        client.connection.response.create(response={"ignore_eos": True})
        client.until("response.output_text.delta")
        tiny.worker().kill()
        failed = client.done()
        assert (failed["status"], failed["status_details"]["error"]["retryable"]) == ("failed", True)
        wait_until(lambda: tiny.http.get("/health").is_success, "the new worker")
        assert client.ask("Again", **BRIEF)["usage"]["output_tokens"] == 6


@pytest.mark.slow
def test_200_sessions_dropped_at_random_moments_leave_nothing_behind(server, voice):
    question = voice("What is the capital of France?")

    def drop(seed):
        client, moment = RealtimeClient(server), random.Random(seed).randrange(20)
        if client.created["type"] == "error":  # An earlier one's end has not reached the server yet.
            return drop(seed)
        if moment == 0:
            start_endless_response(client)
        elif moment < 3:
            client.speak(question + silence(0.3 * moment))
            client.until("input_audio_buffer.speech_started")
        elif moment < 12:
            client.write("Hello")
            client.connection.response.create()
            for _ in range(moment - 3):
                client.next()
        else:
            client.speak(question[: 1000 * moment])
        client.connection._connection.socket.shutdown(socket.SHUT_RDWR)

    def after(seeds):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(drop, seeds))
        wait_for_sessions(server)
        server.wait_idle()
        return psutil.Process(server.process.pid).memory_info().rss, psutil.Process(server.process.pid).num_fds()

    (memory, files), (memory_after, files_after) = after(range(200, 230)), after(range(200))
    assert memory_after - memory < 24 * 2**20 and files_after <= files + 2
