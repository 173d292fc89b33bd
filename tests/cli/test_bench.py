import base64
import io
import json
import socket
import subprocess
import sys
import threading
import wave
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import typer
from typer.testing import CliRunner

from omnirt.cli.bench.command import bench
from omnirt.cli.bench.http_client import HttpResponse
from omnirt.cli.bench.report import Latency, summarize, underruns
from omnirt.cli.bench.responses import RequestResult, read_chat

DONE = b"data: [DONE]\n\n"
HALF_SECOND = bytes(24_000)


def event(body):
    return f"data: {json.dumps(body)}\n\n".encode()


def delta(modality="text", **fields):
    return event({"modality": modality, "choices": [{"index": 0, "delta": fields}]})


def encoded(audio_chunk):
    return base64.b64encode(audio_chunk).decode()


def wav(frames, rate):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(bytes(2 * frames))
    return file.getvalue()


WORDS = [delta(role="assistant", content=""), delta(content="Hello"), delta(content=" there")]
USAGE = event({"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 7}})


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            return self.answer(401, "application/json", [b'{"error": {"message": "wrong key"}}'])
        listing = json.dumps({"data": [{"id": name} for name in self.server.models]}).encode()
        self.answer(200 if self.path == "/v1/models" else 404, "application/json", [listing])

    def do_POST(self):
        self.server.received.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        self.server.gate()
        self.answer(self.server.status, self.server.kind, self.server.pieces, self.server.ending)

    def answer(self, status, kind, pieces, ending="chunked"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        if ending != "close":
            self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for piece in pieces:
            self.wfile.write(piece if ending == "close" else b"%x\r\n%b\r\n" % (len(piece), piece))
        if ending == "chunked":
            self.wfile.write(b"0\r\n\r\n")
        if ending == "never":
            self.rfile.read()

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received, server.models, server.key, server.gate = [], ["first", "second"], None, lambda: None
        server.status, server.kind, server.ending = 200, "text/event-stream", "chunked"
        server.pieces = [*WORDS, USAGE, DONE]
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def run(url, *flags):
    app = typer.Typer()
    app.command()(bench)
    return CliRunner().invoke(app, ["--url", url, *map(str, flags)], catch_exceptions=False)


def figures(server, *flags, exit_code=0):
    result = run(server.url, "--json", "--requests", 2, *flags)
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("audio", "gaps"),
    [
        ([], []),
        ([(9, 1)], []),
        ([(1, 1), (2, 1)], []),
        ([(1, 1), (2.5, 1)], [0.5]),
        ([(0, 1), (0.1, 1), (0.2, 1), (2.9, 1)], []),
        ([(0, 1), (3, 1), (3.5, 1), (5.25, 1)], [2, 0.25]),
    ],
)
def test_underrun_occurs_only_once_the_buffer_is_empty(audio, gaps):
    assert underruns(audio) == gaps


def test_summary_leaves_failed_requests_out_of_every_figure():
    good = [RequestResult(None, first, 2, 10, 30, [(first, 1), (3, 1)]) for first in (1, 1.5, 2.5)]
    report = summarize([*good, RequestResult("cut", 0.1, 9, 9, 9, [(0.1, 1), (9, 1)])], duration_s=3)
    assert (report.output_tokens_per_s, report.audio_s_per_s, report.failures) == (30, 2, {"cut": 1})
    assert report.first_token_s == report.first_audio_s == Latency(median=1.5, p95=2.5)
    assert (report.underruns, report.underrun_s, report.requests_with_underruns) == (2, 1.5, 2)


def test_p95_is_the_value_that_95_percent_do_not_exceed():
    assert Latency.of(range(100, 0, -1)) == Latency(median=50.5, p95=95)


def test_first_token_is_the_first_text_and_an_event_arrives_with_its_last_piece():
    audio_chunk = delta("audio", audio={"data": encoded(HALF_SECOND)})
    pieces = [
        WORDS[0],
        WORDS[1][:9],
        WORDS[1][9:] + b": ping\n\n" + audio_chunk[:50],
        audio_chunk[50:],
        WORDS[2],
        DONE.strip(),
    ]
    outcome = read_chat(HttpResponse(200, pieces=list(enumerate(pieces))), spoken=True)
    assert (outcome.failure, outcome.first_token_s, outcome.audio) == (None, 2, [(3, 0.5)])


@pytest.mark.parametrize("ending", ["chunked", "close"])
def test_text_workload_is_greedy_and_counts_tokens_from_usage(server, ending):
    server.ending = ending
    report = figures(server)
    assert (report["completed"], report["prompt_tokens"], report["output_tokens"]) == (2, 22, 14)
    assert (report["tokens_estimated"], report["first_audio_s"]) == (False, None)
    route, body = server.received[0]
    prompt = body.pop("messages")[0]["content"]
    assert (route, len(prompt.split()) + prompt.count(".")) == ("/v1/chat/completions", 120)
    assert body == {
        "model": "first",
        "max_tokens": 128,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def test_chunks_count_as_tokens_when_usage_is_missing_and_the_report_says_so(server):
    server.pieces = [*WORDS, DONE]
    assert "(8 chunks; the server sent no usage)" in run(server.url).stdout


def test_prompts_are_fresh_in_every_run_unless_seeded(server):
    for flags in ([], [], ["--seed", 0], ["--seed", 0]):
        figures(server, *flags)
    prompts = [body["messages"][0]["content"] for _, body in server.received]
    assert len(set(prompts)) == 6
    assert prompts[4:6] == prompts[6:]


def test_requests_are_in_flight_together(server):
    server.gate = threading.Barrier(3, timeout=30).wait
    assert figures(server, "--concurrency", 3, "--requests", 6)["completed"] == len(server.received) == 6


@pytest.mark.parametrize(
    "audio_chunk",
    [
        delta("audio", audio={"data": encoded(HALF_SECOND)}),
        delta("audio", content=encoded(HALF_SECOND)),
        delta("audio", content=encoded(wav(8000, rate=16_000))),
    ],
    ids=["delta.audio", "modality-pcm", "modality-wav"],
)
def test_voice_workload_reads_each_form_of_streamed_audio(server, audio_chunk, tmp_path):
    server.pieces = [delta(audio={"transcript": "Hi"}), audio_chunk, audio_chunk, audio_chunk, DONE]
    (question := tmp_path / "question.wav").write_bytes(wav(10, rate=16_000))
    report = figures(server, "--workload", "voice", "--audio", question, "--voice", "a", "--voice", "b")
    assert (report["audio_s"], report["output_tokens"]) == (3, 2)
    assert [body["audio"] for _, body in server.received] == [{"voice": name, "format": "pcm16"} for name in "ab"]
    body = server.received[0][1]
    assert body["modalities"] == ["text", "audio"]
    assert body["messages"][0]["content"][0]["input_audio"] == {"data": encoded(question.read_bytes()), "format": "wav"}


def test_speech_workload_measures_raw_pcm(server):
    server.kind, server.pieces = "audio/pcm", [HALF_SECOND] * 3
    assert figures(server, "--workload", "speech", "--model", "other")["audio_s"] == pytest.approx(3)
    route, body = server.received[0]
    assert (route, body["model"], body["response_format"]) == ("/v1/audio/speech", "other", "pcm")


@pytest.mark.parametrize(
    ("workload", "behaviour", "cause"),
    [
        ("text", {"pieces": [*WORDS, USAGE]}, "the stream ended without [DONE]"),
        ("text", {"pieces": [*WORDS, event({"error": {"message": "died"}}), DONE]}, "error in the stream: died"),
        ("text", {"pieces": [WORDS[0], DONE]}, "the reply held no tokens"),
        ("text", {"pieces": [b"data: {oops\n\n", DONE]}, "a chunk could not be read"),
        ("text", {"pieces": WORDS, "ending": "cut"}, "the connection closed before"),
        ("text", {"status": 429, "pieces": [b'{"error": {"message": "queue is full"}}']}, "HTTP 429: queue is full"),
        ("voice", {}, "the reply held no audio"),
        ("speech", {"kind": "audio/pcm", "pieces": [HALF_SECOND], "ending": "cut"}, "the connection closed before"),
        ("speech", {"status": 502, "pieces": [b"Bad\ngateway"]}, "HTTP 502: Bad gateway"),
        ("speech", {}, "the reply is text/event-stream, not PCM"),
    ],
)
def test_failure_is_counted_with_its_cause_and_fails_the_command(server, workload, behaviour, cause):
    vars(server).update(behaviour)
    report = figures(server, "--workload", workload, exit_code=1)
    [(found, count)] = report["failures"].items()
    assert found.startswith(cause)
    assert (count, report["completed"], report["output_tokens"], report["audio_s"]) == (2, 0, 0, 0)


def test_stalled_stream_fails_at_the_timeout(server):
    server.pieces, server.ending = WORDS, "never"
    report = figures(server, "--timeout", 2, "--concurrency", 2, exit_code=1)
    assert report["failures"] == {"no complete reply within 2 s": 2}


def test_api_key_is_sent_and_its_absence_is_explained(server, monkeypatch):
    server.key = "secret"
    assert "wants a valid --api-key (HTTP 401: wrong key)" in run(server.url).stderr
    assert figures(server, "--api-key", "secret")["completed"] == 2
    monkeypatch.setenv("OMNIRT_API_KEY", "secret")
    assert figures(server)["completed"] == 2


def test_server_without_models_asks_for_the_flag(server):
    server.models = []
    assert "give --model" in run(server.url).stderr


def test_address_may_end_in_v1_and_lack_a_scheme(server):
    assert run(f"127.0.0.1:{server.server_port}/v1/").exit_code == 0


def test_unreachable_server_gives_one_line():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unlistening.getsockname()[1]}"
        result = run(url, "--model", "any")
    [line] = result.output.splitlines()
    assert result.exit_code == 1
    assert f"no server answers at {url} (cannot connect: Connection refused)" in line


def test_client_loads_neither_torch_nor_openai():
    code = (
        "import sys, omnirt.cli.bench.command, omnirt.cli.bench.runner; print({'torch', 'openai'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
