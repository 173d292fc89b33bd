import base64
import json
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import typer
from typer.testing import CliRunner
from websockets.sync.server import serve

from omnirt.cli.bench.command import bench
from omnirt.cli.bench.realtime import TurnTimer
from tests.support.server import LINDA, wait_until, wav

STARTED, STOPPED = ({"type": f"input_audio_buffer.speech_{change}"} for change in ("started", "stopped"))
FULL = {"type": "error", "error": {"code": "resource_exhausted", "message": "limit=1"}}


def created(name):
    return {"type": "response.created", "response": {"id": name}}


def audio_delta(name, seconds):
    delta = base64.b64encode(bytes(round(48_000 * seconds))).decode()
    return {"type": "response.output_audio.delta", "response_id": name, "delta": delta}


def done(name, status="completed"):
    return {"type": "response.done", "response": {"id": name, "status": status, "usage": {"output_tokens": 7}}}


def run(url, *flags):
    app = typer.Typer()
    app.command()(bench)
    flags = ["--url", url, "--workload", "realtime", "--json", *map(str, flags)]
    return CliRunner().invoke(app, flags, catch_exceptions=False)


@pytest.fixture
def question(tmp_path):
    (path := tmp_path / "question.wav").write_bytes(wav(np.full(1600, 0.5), rate=16_000))
    return path


@pytest.fixture
def server():
    """It replies at a commit or at the first silent frame, and notes each frame as `#` or `.`."""
    state = SimpleNamespace(reply=[created("a"), audio_delta("a", 1), done("a")], sessions=[], frames="")
    slot = threading.Lock()

    def session(socket):
        if not slot.acquire(blocking=False):
            return socket.send(json.dumps(FULL))
        socket.send('{"type": "session.created"}')
        for event in map(json.loads, socket):
            replies = []
            if event["type"] == "session.update":
                state.sessions.append(event["session"])
                replies = [{"type": "session.updated"}]
            elif event["type"] == "input_audio_buffer.append":
                state.frames += "#" if any(base64.b64decode(event["audio"])) else "."
                replies = [STARTED, STOPPED, *state.reply] if state.frames.endswith("#.") else []
            elif event["type"] == "input_audio_buffer.commit":
                state.frames += "!"
            else:
                replies = state.reply
            for reply in replies:
                socket.send(json.dumps(reply))

    def models(connection, request):
        return connection.respond(200, '{"data": [{"id": "m"}]}') if request.path == "/v1/models" else None

    with serve(session, "127.0.0.1", 0, process_request=models) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        state.url = f"127.0.0.1:{listening.socket.getsockname()[1]}"
        yield state


def test_turn_is_timed_from_the_end_of_the_last_part_of_the_question():
    turn = TurnTimer()
    events = [STARTED, STOPPED, created("a"), audio_delta("a", 9), STARTED, STOPPED, created("b"), audio_delta("a", 9)]
    for now, event in enumerate([*events, done("a", "cancelled"), audio_delta("b", 0.5), audio_delta("b", 2)]):
        turn.add(now, event)
    assert not turn.answered
    turn.add(11, done("b", "incomplete"))
    assert (turn.answered, turn.played_at, turn.outcome.failure) == (True, 12, None)
    assert turn.outcome.audio == [(4, 0.5), (5, 2)]


def test_client_sends_silence_while_it_plays_the_whole_reply(server, question):
    report = json.loads(run(server.url, "--audio", question, "--requests", 2).stdout)
    assert (report["completed"], report["audio_s"], report["output_tokens"]) == (2, 2, 14)
    _, listening, _ = server.frames.split("#" * 5)
    assert listening.startswith("." * 50)
    assert server.sessions[0]["audio"]["input"]["turn_detection"] == {"type": "server_vad"}


def test_commits_turn_detection_off_and_a_refused_client_fails_with_the_reason(server, question):
    result = run(server.url, "--audio", question, "--commit", "--requests", 2, "--concurrency", 2)
    report = json.loads(result.stdout)
    assert (result.exit_code, report["completed"]) == (1, 1)
    assert report["failures"] == {"session refused: resource_exhausted: limit=1": 1}
    assert (server.frames, server.sessions[0]["audio"]["input"]["turn_detection"]) == ("#####!", None)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ([created("a"), audio_delta("a", 1), done("a", "failed")], "the reply ended as failed"),
        ([created("a"), done("a")], "the reply held no audio"),
        ([FULL], "error in the session: resource_exhausted"),
        ([{"type": "response.created"}], "an event could not be read"),
    ],
)
def test_failed_turn_is_counted_with_its_cause(server, question, reply, cause):
    server.reply = reply
    [found] = json.loads(run(server.url, "--audio", question, "--requests", 1).stdout)["failures"]
    assert found.startswith(cause)


def test_question_must_be_given_and_readable(server, question):
    assert run(server.url).exit_code == 2
    question.write_text("not audio")
    assert run(server.url, "--audio", question).stderr.startswith("error: --audio: ")


@pytest.mark.parametrize("flags", [[], ["--commit"]], ids=["vad", "commit"])
def test_real_server_answers_a_compressed_recording(cascade, tmp_path, flags):
    (question := tmp_path / "question.ogg").write_bytes(cascade.say("How are you?", LINDA, "opus"))
    wait_until(lambda: not cascade.http.get("/health").json()["sessions"]["active"], "a free session", 60)
    result = run(cascade.url, "--audio", question, "--requests", 1, "--max-tokens", 6, "--seed", 1, *flags)
    report = json.loads(result.stdout)
    assert (report["failures"], report["output_tokens"]) == ({}, 6)
    assert report["audio_s"] > 0.5
