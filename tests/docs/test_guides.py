"""Follows each guide in docs/guides as a reader would, and checks the results.

The `sh`, `python` and `yaml` blocks of a guide run in order, in an empty folder:

- A block whose first line is a comment with a path is saved to that path.
- A block that starts with `omnirt serve` replaces the running server. Later blocks get that server's address.
- Other `sh` blocks run in bash, and other `python` blocks run in one namespace.
- A block after `<!-- not run: REASON -->` is skipped.
"""

import base64
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

import av
import numpy as np
import pytest
from PIL import Image

from omnirt import Omni
from omnirt.testing.emulation.registration import EMULATED_PLATFORMS, registered
from tests.support.media_files import clip
from tests.support.paths import DOCS, ROOT
from tests.support.server import JOHN, LINDA, PIPER, WHISPER, WHISPER_TINY, Server, wav, word_errors, words


def sampling_flag(stages):
    overrides = {stage: {"default_sampling_params": params} for stage, params in stages.items()}
    return f"--stage-overrides '{json.dumps(overrides)}'"


# Everything that the tests change in a guide's blocks, besides the server's address. Replacements apply in order.
# The tests link the session's tiny checkpoints into the folder, under the `tiny-` names here.
SUBSTITUTIONS = {
    "voice-agent": {"omnirt serve": f"omnirt serve {sampling_flag({1: {'temperature': 0}, 2: {'seed': 1}})}"},
    "transcription": {},
    "narration": {
        f"--tts {PIPER}": f"--tts {PIPER} {sampling_flag({0: {'seed': 1}})}",
        "FunAudioLLM/Fun-CosyVoice3-0.5B-2512": "tiny-cosyvoice3",
    },
    "video": {
        "MiniMaxAI/MiniMax-H3": "tiny-h3",
        "--device cuda --usp 8 --text-encoder-tp-size 8 --vae-patch-parallel-size 8": (
            "--device cpu --usp 2 --text-encoder-tp-size 2 --vae-patch-parallel-size 2"
        ),
        "black-forest-labs/FLUX.1-schnell": "tiny-flux",
        "1024x1024": "64x64",
    },
    # Both devices are emulated. Triton's interpreter is too slow for the whole check, or to serve Whisper.
    "cuda-and-ascend": {
        "check --device cuda": "check --device cuda --only swiglu",
        "serve --device cuda": "serve --device npu --max-num-seqs 1 --max-num-batched-tokens 64",
        WHISPER: WHISPER_TINY,
        "Qwen/Qwen3-4B-Instruct-2507": "tiny-llm",
    },
    "from-vllm-omni": {
        "Qwen/Qwen3-Omni-30B-A3B-Instruct": "tiny-qwen3-omni",
        "--port 8091": "--port 0",
        "max_tokens=64": "max_tokens=2",
    },
    "adding-a-backend": {
        "pip install": "pip install --quiet --no-deps --target site-packages",
        "check --device abacus\n": "check --device abacus --only 'end to end'\n",  # tests/testing runs the whole check.
    },
    "adding-a-model": {},
}

BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# ([\w/-]+\.\w+)\n")
ADDRESS = re.compile(r"http://127\.0\.0\.1:\d+")


class Block(NamedTuple):
    section: str
    language: str
    code: str


class Guide:
    """One guide's remaining blocks, and the server and Python variables that the earlier blocks left."""

    def __init__(self, name):
        self.text = (DOCS / f"guides/{name}.md").read_text()
        self.server, self.variables, self.blocks = None, {}, []
        self._servers = ExitStack()
        for match in BLOCK.finditer(self.text):
            skipped, language, code = match.groups()
            if not skipped and language in ("sh", "python", "yaml"):
                section = re.findall(r"^## (.+)", self.text[: match.start()], re.MULTILINE)[-1]
                self.blocks.append(Block(section, language, code))
        for old, new in SUBSTITUTIONS[name].items():
            assert any(old in block.code for block in self.blocks), f"{name} has no {old!r} to replace"
            self.blocks = [block._replace(code=block.code.replace(old, new)) for block in self.blocks]

    def follow(self, section):
        """Run the blocks of the next section that has any, and return what each one printed."""
        assert self.blocks[0].section == section
        outputs = []
        while self.blocks and self.blocks[0].section == section:
            outputs.append(self._run(self.blocks.pop(0)))
        return outputs

    def excerpt(self, language):
        """Return the guide's one block in a language that is shown and not run."""
        (code,) = (code for _, found, code in BLOCK.findall(self.text) if found == language)
        return code

    def stop_server(self):
        log = self.server.log if self.server else ""
        self._servers.close()
        self.server = None
        assert "Traceback" not in log, log

    def _run(self, block):
        code = ADDRESS.sub(lambda _: self.server.url, block.code)
        if file_name := FILE_NAME.match(code):
            path = Path(file_name[1])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(code)
            return ""
        if block.language == "python":
            with redirect_stdout(io.StringIO()) as output:
                exec(compile(code, block.section, "exec"), self.variables)
            return output.getvalue()
        assert block.language == "sh", f"a YAML block in {block.section!r} does not name its file"
        if code.startswith("omnirt serve"):
            return self._serve(shlex.split(code.replace("\\\n", ""))[2:])
        result = subprocess.run(["bash", "-euo", "pipefail", "-c", code], capture_output=True, text=True)
        assert result.returncode == 0, f"{code}\n{result.stdout}\n{result.stderr}"
        return result.stdout

    def _serve(self, arguments):
        self.stop_server()
        device = arguments[arguments.index("--device") + 1] if "--device" in arguments else "cpu"
        self.server = self._servers.enter_context(Server(*arguments, device=device))
        return self.server.log


@pytest.fixture
def guide(request, tmp_path, monkeypatch):
    """The guide that the test is named after. The test must follow it to its end."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [tmp_path, tmp_path / "site-packages", ROOT])))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    failures = request.session.testsfailed
    guide = Guide(request.node.name.removeprefix("test_").removesuffix("_guide").replace("_", "-"))
    yield guide
    guide.stop_server()
    assert not guide.blocks or request.session.testsfailed > failures, f"not run: {guide.blocks}"


@pytest.fixture(scope="module")
def speech():
    """Piper speaks the recordings that a reader would supply, and Whisper transcribes the guides' audio."""
    with Omni(asr=WHISPER, tts=PIPER, device="cpu") as omni:
        yield omni


def record(speech, path, text):
    audio = speech.speak(text, voice=LINDA, seed=1)
    Path(path).write_bytes(wav(audio.samples, audio.sample_rate))
    return len(audio.samples) / audio.sample_rate


def decode_audio(path):
    with av.open(str(path)) as file:
        return np.concatenate([frame.to_ndarray().ravel() for frame in file.decode(audio=0)])


def decode_video(path):
    with av.open(path) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]).astype(float)


def test_every_guide_has_a_test():
    names = {path.stem for path in (DOCS / "guides").glob("*.md")}
    assert names == SUBSTITUTIONS.keys()
    assert {f"test_{name.replace('-', '_')}_guide" for name in names} <= globals().keys()


def test_voice_agent_guide(guide, speech):
    guide.follow("Start the server")
    assert "text/html" in guide.server.http.get("/").headers["content-type"]

    (answer,) = guide.follow("Ask a question from Python")
    assert "paris" in words(answer)
    assert word_errors(answer, speech.transcribe("answer.wav").text) < 0.2

    (output,) = guide.follow("Call a tool")
    tool_call, answer = output.split("\n", 1)
    assert tool_call == "get_weather {'city': 'Rome'}" and "23" in answer

    (output,) = guide.follow("Interrupt an answer")
    status, answer = output.split("\n", 1)
    assert status == "cancelled turn_detected" and "madrid" in words(answer)


def test_transcription_guide(guide, speech):
    meeting = "Good morning, everyone. Today we will talk about the new library and the plans for next summer."
    seconds = record(speech, "meeting.wav", meeting)
    lecture = dedent("""
        Rivers begin high in the mountains, where rain and melting snow collect in small streams. The streams join
        one another as they run down the valley, and the water carries sand and stones along with it. When the river
        reaches flat land, it slows down and begins to bend from side to side. People have always built their towns
        beside rivers, because they need water for drinking and for growing food. Boats carry wood and grain from one
        town to the next, and bridges connect the roads on either bank. In the spring the water often rises and
        covers the fields. At the end of its long journey, the river opens into the sea.
    """).replace("\n", " ")
    assert record(speech, "lecture.wav", lecture) > 30  # more than one of Whisper's windows
    guide.follow("Start the server")

    transcript = json.loads(*guide.follow("Transcribe a file"))
    assert words(transcript["text"]) == words(meeting) and transcript["languages"] == [{"code": "en"}]

    guide.follow("Write subtitles")
    with av.open("meeting.srt") as file:
        cues = [bytes(packet).decode() for packet in file.demux() if packet.size]
    assert len(cues) > 1 and words(" ".join(cues)) == words(meeting)

    (output,) = guide.follow("Get the time of each word")
    starts, ends, texts = zip(*map(str.split, output.splitlines()), strict=True)
    times = [float(time) for pair in zip(starts, ends, strict=True) for time in pair]
    assert words(" ".join(texts)) == words(meeting)
    assert times == sorted(times) and times[-1] == pytest.approx(seconds, abs=1)

    *_, streamed = guide.follow("Transcribe a long recording")
    assert word_errors(lecture, streamed) < 0.1
    assert Path("lecture.txt").read_text() == streamed.strip()


def test_narration_guide(guide, speech, tiny_cosyvoice3):
    Path("tiny-cosyvoice3").symlink_to(tiny_cosyvoice3)
    record(speech, "ada.wav", "This is how my voice sounds.")
    guide.follow("Start the server")

    guide.follow("Save speech to a file")
    transcript = speech.transcribe("welcome.mp3").text
    assert "museum" in words(transcript) and "$24.50" in transcript

    guide.follow("Stream the audio")
    assert word_errors(guide.variables["text"], speech.transcribe("story.wav").text) < 0.2

    voices = json.loads(*guide.follow("Choose a voice"))
    assert {JOHN, LINDA} <= set(voices["voices"])
    assert words(speech.transcribe("closing.mp3").text) == words("The museum closes in the evening.")

    guide.follow("Correct a pronunciation")
    respelled = guide.server.http.post("/v1/audio/speech", json={"input": "This book is about sequel and databases."})
    assert Path("book.mp3").read_bytes() == respelled.raise_for_status().content

    _, voice = guide.follow("Clone a voice")
    assert json.loads(voice)["id"] == "ada"
    assert decode_audio("hello.mp3").any()


@pytest.mark.filterwarnings("ignore:The Sora API:DeprecationWarning")
def test_video_guide(guide, tiny_pipeline):
    Path("tiny-flux").symlink_to(tiny_pipeline("flux"))
    Image.new("RGB", (448, 256), "orange").save("cat.png")
    clip("dance.mp4")
    guide.follow("Start the server")

    (progress,) = guide.follow("Create a job and download the video")
    assert progress.endswith("completed 100%\n")
    ferry = decode_video("ferry.mp4")
    assert len(ferry) == guide.variables["job"].num_frames >= 4 * 24 and decode_audio("ferry.mp4").any()

    guide.follow("Start from an image, or use references")
    assert len(decode_video("waking.mp4")) == len(decode_video("dancing.mp4")) == len(ferry)

    plan, _ = guide.follow("Use several GPUs")
    assert "on device 0+1+2+3+4+5+6+7" in plan
    assert guide.server.http.get("/health").json()["replicas"][0]["devices"] == [0, 1]
    request = {"prompt": guide.variables["job"].prompt, "seconds": 4, "seed": 7, "num_inference_steps": 2}
    mp4 = guide.server.http.post("/v1/videos/sync", json=request).raise_for_status().content
    assert np.abs(decode_video(io.BytesIO(mp4)) - ferry).mean() < ferry.std() / 4

    guide.follow("Generate an image")
    image = Image.open("lighthouse.png")
    assert (image.format, image.size) == ("PNG", (64, 64)) and np.asarray(image).std() > 0


def test_cuda_and_ascend_guide(guide, tiny_model):
    Path("tiny-llm").symlink_to(tiny_model)
    with registered("cuda", EMULATED_PLATFORMS["cuda"]):
        (report,) = guide.follow("Test the device")
    assert re.search(r"op: swiglu +ok", report) and report.endswith("cuda: passed\n")

    (plan,) = guide.follow("Check that the models fit")
    assert re.fullmatch(r"# memory plan: .+ needed, .+ free", plan.splitlines()[-1])

    guide.follow("Place the stages on devices")
    with registered("npu", EMULATED_PLATFORMS["npu"]):
        _, health, reply = guide.follow("Serve")
        guide.stop_server()
    replicas = [(replica["name"], replica["devices"], replica["status"]) for replica in json.loads(health)["replicas"]]
    assert replicas == [("asr", [0], "up"), ("llm", [1], "up"), ("tts", [0], "up")]
    assert json.loads(reply)["usage"]["completion_tokens"] > 0


def test_from_vllm_omni_guide(guide, tiny_qwen3_omni):
    Path("tiny-qwen3-omni").symlink_to(tiny_qwen3_omni)
    _, plan, _ = guide.follow("Check your deploy file")
    assert set(guide.excerpt("text").splitlines()) <= set(plan.splitlines())

    (log,) = guide.follow("Start the server")
    assert "moe_backend" in log and "trust_remote_code" in log
    response = guide.server.http.post("/v1/audio/speech", json={"input": "Hi"})
    assert response.headers["content-type"] == "audio/wav"

    guide.follow("Update your clients")
    chunks = list(Path().glob("chunk-*.wav"))
    assert chunks and all(decode_audio(chunk).any() for chunk in chunks)


def test_adding_a_backend_guide(guide):
    shutil.copytree(ROOT / "examples", "examples")
    guide.follow("Copy the example")
    assert guide.excerpt("toml") in Path("my-backend/pyproject.toml").read_text()

    _, report = guide.follow("Replace an op")
    largest_error = re.search(r"op: swiglu +ok +\S+ +(\S+)", report)[1]
    assert 0 < float(largest_error) < 1e-5  # The reference op would have no error at all.

    (report,) = guide.follow("Run every check")
    assert re.search(r"tiny model end to end +ok", report) and report.endswith("abacus: passed\n")

    log, reply = guide.follow("Serve a model")
    assert "abacus, NumPy kernels" in log
    assert "paris" in words(json.loads(reply)["choices"][0]["message"]["content"])


def test_adding_a_model_guide(guide):
    shutil.copytree(ROOT / "omnirt", "omnirt")
    for section in ("Declare the family", "Write the model", "Write the spec and the pipeline", "Write tiny weights"):
        guide.follow(section)

    guide.follow("Serve it")
    tones = decode_audio("tones.wav").reshape(len("Hello"), -1)
    assert tones.shape[1] == 1200 and np.array_equal(tones[2], tones[3]) and not np.array_equal(tones[0], tones[1])

    audio = {"voice": "sine", "format": "pcm16"}
    reply = guide.server.chat("What is the capital of France?", modalities=["text", "audio"], audio=audio)
    message = reply.choices[0].message
    assert len(base64.b64decode(message.audio.data)) == 2 * 1200 * len(message.content)
