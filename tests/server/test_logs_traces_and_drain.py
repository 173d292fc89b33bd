"""Ids, logs, spans, slow clients and the end of a drain, on one server. The last test ends it."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from typer.main import get_command
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from omnirt.cli.main import app
from tests.support.otlp_collector import Collector, attributes
from tests.support.paths import ROOT
from tests.support.server import PIPER, Server, wait_until

EXAMPLES = ROOT / "examples"
KEY = {"Authorization": "Bearer sesame"}
CHAT, SPEECH = "/v1/chat/completions", "/v1/audio/speech"
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True, "seed": 1}
ENDLESS_SPEECH = {"input": "It goes on. " * 5000, "response_format": "pcm"}
BULKY = {"speed": 0.25, "sample_rate": 48000}


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory, collector):
    config = tmp_path_factory.mktemp("deploy") / "deploy.yaml"
    config.write_text("limits: {client_timeout_s: 1, max_speech_characters: 60000}")
    flags = ["--llm", tiny_model, "--tts", PIPER, "--deploy-config", config, "--drain-timeout", 0.2]
    flags += ["--log-format", "json", "--otlp-traces-endpoint", f"{collector.url}/spans"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        server = Server(*flags, key="sesame")
    with server:
        yield server


def lines(server, **wanted):
    whole = server.log.rpartition("\n")[0]
    return [line for line in map(json.loads, whole.splitlines()) if wanted.items() <= line.items()]


def logged(server, request_id, outcome):
    (line,) = wait_until(lambda: lines(server, request_id=request_id, outcome=outcome), f"{outcome} in the log", 60)
    return line


def open_socket(server, path, request_id, key=KEY):
    headers = key | {"X-Request-Id": request_id}
    return connect(f"ws{server.url[4:]}{path}", additional_headers=headers, proxy=None, max_size=None, max_queue=None)


def send(connection, kind, **fields):
    connection.send(json.dumps({"type": kind, **fields}))


def ask(connection, **response):
    item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    send(connection, "conversation.item.create", item=item)
    send(connection, "response.create", response={"output_modalities": ["text"], "ignore_eos": True, **response})


def post_and_read_nothing(server, request_id, path, body, withheld=0):
    connection = socket.socket()
    # Together these keep the kernel from buffering megabytes.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", httpx.URL(server.url).port))
    content = json.dumps(body)
    head = f"Authorization: Bearer sesame\r\nX-Request-Id: {request_id}\r\nContent-Length: {len(content) + withheld}"
    connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n\r\n{content}".encode())
    return connection


def read_to_the_end(connection):
    data = b""
    with connection, suppress(ConnectionResetError):
        while piece := connection.recv(2**16):
            data += piece
    return data


def test_request_is_one_log_line_and_one_span_with_a_child_per_stage(server, collector):
    trace_id, parent = "ab" * 16, "cd" * 8
    headers = {"X-Request-Id": "spoken.1", "traceparent": f"00-{trace_id}-{parent}-01"}
    spoken = {"modalities": ["text", "audio"], "max_tokens": 3, "stream": True}
    assert server.http.post(CHAT, json=HELLO | spoken, headers=headers).headers["x-request-id"] == "spoken.1"
    line = logged(server, "spoken.1", "length")
    assert lines(server, request_id="spoken.1", logger="omnirt.request") == [line]
    assert (line["task"], line["retries"], line["trace_id"]) == ("chat", 0, trace_id)
    assert [(stage["name"], stage["replica"]) for stage in line["stages"]] == [("llm", 0), ("tts", 0)]
    wait_until(lambda: len(collector.of(trace_id)) == 3, "the spans", 60)
    *stages, request = collector.of(trace_id)
    assert (request.name, request.parent_span_id.hex()) == ("chat", parent)
    assert attributes(request)["omnirt.request_id"] == "spoken.1"
    assert [(span.name, span.parent_span_id) for span in stages] == [("llm", request.span_id), ("tts", request.span_id)]
    assert attributes(stages[0])["omnirt.generated_tokens"] == 3
    for span in stages:
        assert request.start_time_unix_nano <= span.start_time_unix_nano < span.end_time_unix_nano
        assert span.end_time_unix_nano <= request.end_time_unix_nano
    assert (collector.paths, collector.services) == ({"/spans"}, {"omnirt"})


@pytest.mark.parametrize("header", [b"", b"x" * 129, b"two words", b'"quoted"', "é".encode()])
def test_unsafe_id_and_broken_traceparent_are_replaced(server, header):
    headers = {"X-Request-Id": header, "traceparent": header}
    generated = server.http.post(CHAT, json=HELLO | {"max_tokens": 1}, headers=headers).headers["x-request-id"]
    assert re.fullmatch("[0-9a-f]{32}", generated) and logged(server, generated, "length")["trace_id"]


@pytest.mark.parametrize(
    ("status", "request_options", "outcome"),
    [
        (401, {"headers": {"Authorization": ""}}, "refused"),
        (400, {"content": "{"}, "refused"),
        (400, {"json": HELLO | {"modalities": ["audio"], "voice": "no\nbody"}}, "invalid"),
    ],
)
def test_refusal_carries_the_id_and_is_logged_once(server, status, request_options, outcome):
    request = server.http.build_request("POST", CHAT, **request_options)
    request.headers["X-Request-Id"] = request_id = f"{outcome}-{status}"
    response = server.http.send(request)
    assert (response.status_code, response.headers["x-request-id"]) == (status, request_id)
    assert lines(server, request_id=request_id) == [line := logged(server, request_id, outcome)]
    assert response.json()["error"]["message"].startswith(line["error"])


def test_handshake_carries_the_id_and_each_turn_is_logged_under_it(server):
    with pytest.raises(InvalidStatus) as refusal:
        open_socket(server, "/v1/realtime", "keyless", key={})
    assert refusal.value.response.headers["x-request-id"] == "keyless"
    with open_socket(server, "/v1/realtime", "call") as call:
        assert call.response.headers["x-request-id"] == "call"
        for _ in range(2):
            ask(call, max_output_tokens=2)
            next(event for event in map(json.loads, call) if event["type"] == "response.done")
    assert [line["task"] for line in lines(server, request_id="call", outcome="length")] == ["turn", "turn"]


def test_start_up_and_uvicorn_write_json_too(server):
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        connection.sendall(b"not HTTP\r\n\r\n")
        connection.recv(1)
    assert lines(server)[0]["message"] == "Starting omnirt"
    assert lines(server, logger="uvicorn.error", level="warning")
    assert server.worker().environ()["OMNIRT_LOG_FORMAT"] == "json"


def test_stalled_upload_and_readers_are_dropped_and_their_work_is_aborted(server):
    upload = post_and_read_nothing(server, "upload", CHAT, HELLO, withheld=1)
    whole = {"input": "This is sent whole, once all of it has been spoken.", "response_format": "wav"}
    readers = {"whole": post_and_read_nothing(server, "whole", SPEECH, whole | BULKY)}
    readers["stream"] = post_and_read_nothing(server, "stream", SPEECH, ENDLESS_SPEECH | BULKY)
    assert re.match(rb"HTTP/1.1 408 .*connection: close.*client_timeout", read_to_the_end(upload), re.S)
    for name in readers:
        assert logged(server, name, "cut")["error"] == "the client read none of its response for 1 s"
    assert not read_to_the_end(readers["stream"]).endswith(b"\r\n0\r\n\r\n")
    head, _, body = read_to_the_end(readers["whole"]).partition(b"\r\n\r\n")
    assert len(body) < int(re.search(rb"content-length: (\d+)", head)[1])
    logged(server, "stream", "aborted")
    server.wait_idle()


def test_dashboard_queries_only_what_is_exported(server):
    for body in (HELLO | {"max_tokens": 1}, HELLO | {"modalities": ["audio"], "voice": "nobody"}):
        server.http.post(CHAT, json=body)
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    labels = {sample.name: {*sample.labels, "instance"} for family in families for sample in family.samples}
    dashboard = json.loads((EXAMPLES / "grafana.json").read_text())
    assert set(re.findall(r"omnirt_\w+", json.dumps(dashboard))) <= labels.keys()
    for query in (target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())):
        used = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query) + re.findall(r"(\w+)=~", query)))
        for name in re.findall(r"omnirt_\w+", query):
            assert set(used) <= labels[name], query


def test_kubernetes_example_has_real_flags_open_probes_and_time_to_drain(server):
    deployment, *_ = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    _, command, *flags = container["args"]
    params = get_command(app).commands[command].make_context(command, flags).params
    assert container["ports"] == [{"name": "http", "containerPort": params["port"]}]
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pause + params["drain_timeout"] < pod["terminationGracePeriodSeconds"]
    for probe, status in (("startupProbe", "alive"), ("livenessProbe", "alive"), ("readinessProbe", "ready")):
        assert httpx.get(server.url + container[probe]["httpGet"]["path"]).json() == {"status": status}


def test_what_outlasts_the_drain_fails_visibly_and_the_server_exits_cleanly(server, collector):
    def post(name, path, body):
        request = server.http.build_request("POST", path, json=body, headers={"X-Request-Id": name})
        return server.http.send(request, stream=True)

    def last_event(connection):
        frames = []
        with pytest.raises(ConnectionClosed, match="1012"):
            while True:
                frames.append(connection.recv())
        events = [json.loads(frame) for frame in frames if isinstance(frame, str)]
        assert not [event for event in events if event["type"] in ("response.done", "audio.done", "session.done")]
        return events[-1]

    with ExitStack() as opened, ThreadPoolExecutor(6) as pool:
        try:
            whole = pool.submit(post, "end-whole", CHAT, HELLO)
            wait_until(lambda: server.metric("num_requests_running"), "the whole request", 60)
            call = opened.enter_context(open_socket(server, "/v1/realtime", "end-call"))
            ask(call)
            next(event for event in map(json.loads, call) if event["type"] == "response.output_text.delta")
            voice = opened.enter_context(open_socket(server, f"{SPEECH}/stream", "end-voice"))
            send(voice, "session.config", stream_audio=True)
            send(voice, "input.text", text=ENDLESS_SPEECH["input"])
            send(voice, "input.done")
            next(frame for frame in voice if isinstance(frame, bytes))
            sockets = [pool.submit(last_event, connection) for connection in (call, voice)]
            chat = pool.submit(post("end-chat", CHAT, HELLO | {"stream": True}).read)
            events = pool.submit(post("end-events", SPEECH, ENDLESS_SPEECH | {"stream": True}).read)
            audio = pool.submit(post("end-audio", SPEECH, ENDLESS_SPEECH).read)
        finally:
            server.process.terminate()
    endings = [json.loads(stream.result().rpartition(b"data: ")[2]) for stream in (events, chat)]
    endings += [json.loads(whole.result().read()), *(connection.result() for connection in sockets)]
    assert [ending["error"]["message"] for ending in endings] == ["the server is shutting down"] * 5
    assert (endings[0]["type"], whole.result().status_code) == ("speech.audio.error", 503)
    assert isinstance(audio.exception(), httpx.TransportError)
    assert server.process.wait() == 0
    for name in ("end-whole", "end-call", "end-voice", "end-chat", "end-events", "end-audio"):
        assert logged(server, name, "cut")["error"] == "the server is shutting down"
        assert collector.of(logged(server, name, "aborted")["trace_id"])
    assert not lines(server, level="error") and "Traceback" not in server.log
