"""Pipecat runs in an environment of its own, which .ci/pipecat builds and names."""

import os
import subprocess

import pytest

from tests.support.paths import ROOT, SUPPORT
from tests.support.server import LINDA, PIPER, SMOLLM, WHISPER, Server, wait_until, word_errors, words

PYTHON = os.environ.get("OMNIRT_PIPECAT_PYTHON")
QUESTION = "What is the capital of France?"
SEEDED = """
stages:
  - {stage_id: 1, default_sampling_params: {temperature: 0}}
  - {stage_id: 2, default_sampling_params: {seed: 1}}
"""

pytestmark = pytest.mark.skipif(not PYTHON, reason=".ci/pipecat runs these tests")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (deploy := tmp_path_factory.mktemp("pipecat") / "deploy.yaml").write_text(SEEDED)
    with Server("--asr", WHISPER, "--llm", SMOLLM, "--tts", PIPER, "--deploy-config", deploy, key="secret") as server:
        yield server
        assert "Traceback" not in server.log


def run_example(server, folder, key):
    (folder / "question.wav").write_bytes(server.say(QUESTION, LINDA))
    example = ROOT / "examples/pipecat_turn.py"
    environment = {
        "HOME": str(folder),
        "ORT_DISABLE_TELEMETRY": "1",
        "OMNIRT_REALTIME_URL": f"ws{server.url.removeprefix('http')}/v1/realtime",
        "OMNIRT_API_KEY": key,
    }
    command = [PYTHON, "-P", SUPPORT / "loopback_only.py", example, folder / "question.wav", folder / "answer.wav"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=150)


def test_pipecat_holds_a_spoken_turn(server, tmp_path):
    result = run_example(server, tmp_path, "secret")
    assert result.returncode == 0, result.stderr
    assert "ERROR" not in result.stderr
    [(first, question), (second, answer)] = (line.split(": ", 1) for line in result.stdout.splitlines())
    assert (first, words(question), second) == ("user", words(QUESTION), "assistant")
    assert "paris" in words(answer)
    assert word_errors(answer, server.hear((tmp_path / "answer.wav").read_bytes()).text) < 0.2
    wait_until(lambda: server.http.get("/health").json()["sessions"]["active"] == 0, "the session to end", 60)


def test_refusal_ends_the_example_with_its_cause(server, tmp_path):
    result = run_example(server, tmp_path, "wrong")
    assert (result.returncode, result.stdout) == (1, "")
    assert "401" in result.stderr
