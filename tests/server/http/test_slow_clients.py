"""A session beside floods of idle clients, pings behind audio, and a drain, on one server. The last test ends it."""

import base64
import contextlib
import json
import sys
import time
from pathlib import Path

import httpx
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.support.realtime_client import MANUAL, TEXT_ONLY, RealtimeClient, silence, wait_for_sessions
from tests.support.server import PIPER, WHISPER_TINY, Server, wait_until
from tests.support.slow_clients import (
    CHAT,
    Sockets,
    descriptor_limit,
    frame_head,
    read_response,
    request_head,
    resident_bytes,
)

MIB = 2**20
SPEECH = "/v1/audio/speech/stream"
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
PONG_S = 1.5
IMPATIENT = f"""
import runpy
from omnirt.server import run
assert run._PING_S and run._PONG_S
run._PING_S, run._PONG_S = 0.2, {PONG_S}
runpy.run_module("omnirt", run_name="__main__")
"""


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    config = tmp_path_factory.mktemp("slow") / "deploy.yaml"
    config.write_text("duplex_session: {max_sessions: 5}")
    models = ["--asr", WHISPER_TINY, "--llm", tiny_model, "--tts", PIPER]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.support.server.OMNIRT", [sys.executable, "-c", IMPATIENT])
        patch.setenv("TMPDIR", str(temporary := tmp_path_factory.mktemp("t")))
        server = Server(*models, "--deploy-config", config, "--drain-timeout", 3600)
    with server:
        server.temporary = temporary
        yield server
        assert "Traceback" not in server.log


def open_socket(server, path, **options):
    return connect(f"ws{server.url[4:]}{path}", proxy=None, close_timeout=0.1, **options)


def send(connection, kind, **fields):
    connection.send(json.dumps({"type": kind, **fields}))


def until(connection, kind):
    events = (json.loads(frame) for frame in connection if isinstance(frame, str))
    return next(event for event in events if event["type"] == kind)


def append(connection, seconds):
    audio = base64.b64encode(silence(1)).decode()
    for _ in range(seconds):
        send(connection, "input_audio_buffer.append", audio=audio)


def spooled_bytes(server):
    sizes = 0
    for folder in (server.temporary, Path("/tmp")):  # A long TMPDIR is not used for scratch folders.
        for path in folder.glob("omnirt-run-*/" + "[0-9a-f]" * 32):
            with contextlib.suppress(FileNotFoundError):
                sizes += path.stat().st_size
    return sizes


FLOODS = {
    "silent": lambda sockets: sockets.open(),
    "half a header": lambda sockets: sockets.open(b"POST /v1/chat"),
    "kept alive": lambda sockets: sockets.open(request_head("/health/live", "GET")),
    "no body": lambda sockets: sockets.open(request_head(Content_Length=100)),
    "probe with no body": lambda sockets: sockets.open(request_head("/health/live", "GET", Content_Length=100)),
    "idle speech socket": lambda sockets: sockets.websocket(SPEECH),
}


@pytest.mark.parametrize("kind", FLOODS)
def test_1100_idle_clients_with_1024_descriptors_keep_nobody_out(server, kind):
    with RealtimeClient(server, TEXT_ONLY) as session, descriptor_limit(server, 1024), Sockets(server.url) as sockets:
        for _ in range(1100):
            FLOODS[kind](sockets)
        assert read_response(sockets.open(request_head("/health/live", "GET")))[0] == 200
        assert len(list(Path(f"/proc/{server.process.pid}/fd").iterdir())) < 600
        time.sleep(0.3)  # A client that has only just come is not yet taken for stalled.
        large = json.dumps(HELLO).rjust(2 * MIB)  # It needs a file.
        assert httpx.post(server.url + CHAT, content=large, trust_env=False, timeout=60).status_code == 200
        with RealtimeClient(server, TEXT_ONLY) as new_session:
            for each in (session, new_session):
                assert each.ask("Hi", max_output_tokens=2, ignore_eos=True)["usage"]["output_tokens"] == 2
    wait_for_sessions(server)


def test_unfinished_uploads_take_little_memory_and_can_be_finished(server):
    body, before = json.dumps(HELLO).encode().rjust(20 * MIB), resident_bytes(server)
    with Sockets(server.url) as sockets:
        large = [sockets.open(request_head(Content_Length=len(body)), body[:-1]) for _ in range(10)]
        for _ in range(200):
            sockets.open(request_head(Content_Length=MIB), bytes(MIB - 1))
        assert server.http.post(CHAT, json=HELLO).status_code == 200
        assert resident_bytes(server) - before < 120 * MIB
        large[0].sendall(body[-1:])
        assert read_response(large[0])[0] == 200


@pytest.mark.parametrize("first", [0x81, 0x01])
def test_unfinished_websocket_messages_are_bounded_together(server, first):
    """0x81 is one frame that lacks its last byte, and 0x01 a fragment that no other follows."""
    size = 28 * MIB
    with Sockets(server.url) as sockets:
        frame = frame_head(size + (first == 0x81), first), bytes(size)
        opened = [sockets.websocket(SPEECH, *frame) for _ in range(10)]
        received = b""
        while data := opened[0].recv(4096):
            received += data
        assert b"too many unfinished messages" in received


def test_pings_pass_a_long_recording_both_ways_in_little_memory(server):
    before = resident_bytes(server)
    with open_socket(server, "/v1/realtime") as session:
        append(session, 1500)
        send(session, "input_audio_buffer.clear")
        time.sleep(2 * PONG_S)
        assert session.ping().wait(30)
        assert resident_bytes(server) - before < 40 * MIB < spooled_bytes(server)
        assert json.loads(session.recv())["type"] == "session.created"
        with pytest.raises(TimeoutError):  # The audio is still being processed.
            session.recv(0)
    wait_for_sessions(server)
    wait_until(lambda: not spooled_bytes(server), "the files' removal", 30)


def test_events_that_waited_on_disk_are_all_handled_in_order(server):
    with open_socket(server, "/v1/realtime") as session:
        send(session, "session.update", session={"type": "realtime", **MANUAL})
        for number in range(26):
            append(session, 5)
            session.send(json.dumps({"type": "mark", "event_id": f"é{number}"}).encode(), text=bool(number % 2))
        wait_until(lambda: spooled_bytes(server), "a backlog on disk", 30)
        assert [until(session, "error")["error"]["event_id"] for _ in range(26)] == [f"é{n}" for n in range(26)]
    wait_for_sessions(server)


def test_client_whose_pong_is_late_behind_its_audio_is_kept_and_a_dead_client_is_not(server):
    with Sockets(server.url) as sockets:
        dead, reading = sockets.websocket(SPEECH), sockets.websocket(SPEECH)
        text = "This takes a while to say, and much longer to read. " * 3
        for event in (
            {"type": "session.config", "response_format": "pcm", "stream_audio": True},
            {"type": "input.text", "text": text},
            {"type": "input.done"},
        ):
            reading.sendall(frame_head(len(data := json.dumps(event).encode())) + data)
        received = b""
        while b"session.done" not in received:  # It answers no ping at all.
            time.sleep(0.02)
            data = reading.recv(4096)
            assert data, received[-100:]
            received += data
        received = b""
        while data := dead.recv(4096):
            received += data
        assert b"keepalive ping timeout" in received


def test_drain_closes_idle_websockets_and_lets_turns_end(server):
    def closed(connection):
        assert until(connection, "error")["error"]["message"] == "the server is shutting down"
        with pytest.raises(ConnectionClosed, match="1012"):
            connection.recv()

    with contextlib.ExitStack() as stack:
        paths = ("/v1/realtime", "/v1/duplex", SPEECH, "/v1/realtime", "/v1/realtime", SPEECH)
        *idle, speaking, answering, writing = (stack.enter_context(open_socket(server, path)) for path in paths)
        send(speaking, "session.update", session={"type": "realtime", **MANUAL, **TEXT_ONLY})
        append(speaking, 1)
        send(answering, "response.create", response={"ignore_eos": True, "instructions": "Go on.", **TEXT_ONLY})
        until(answering, "response.created")
        send(writing, "session.config")
        send(writing, "input.text", text="Good")
        server.process.terminate()
        for connection in idle:
            closed(connection)
        send(speaking, "input_audio_buffer.commit")
        send(speaking, "response.create", response={"max_output_tokens": 2, "ignore_eos": True})
        send(answering, "response.cancel")
        send(writing, "input.text", text="bye.")
        send(writing, "input.done")
        assert until(answering, "response.done")["response"]["status"] == "cancelled"
        assert until(speaking, "response.done")["response"]["usage"]["output_tokens"] == 2
        assert until(writing, "audio.done")["finish_reason"] == "stop"
        for connection in (speaking, answering, writing):
            closed(connection)
    assert server.process.wait(60) == 0
