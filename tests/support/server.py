"""Real `omnirt serve` processes, and ways to talk to them."""

import base64
import contextlib
import io
import re
import subprocess
import sys
import tempfile
import time
import wave
from pathlib import Path

import httpx
import jiwer
import numpy as np
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

WHISPER, WHISPER_TINY = "openai/whisper-base", "openai/whisper-tiny"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PIPER = "rhasspy/piper-voices"
JOHN, LINDA = "en_US-john-medium", "en_US-ljspeech-medium"
OMNIRT = [sys.executable, "-m", "omnirt"]


def wait_until(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def worker_below(pid, device):
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.cmdline()[-3:-1] == ["omnirt.worker", str(device)]:
                return process
    return None


class Server:
    def __init__(self, *arguments, key=None, device="cpu", ready_s=230):
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        keyed = ["--api-key", key] if key else []
        command = [*OMNIRT, "serve", "--device", device, "--port", "0", *keyed, *map(str, arguments)]
        self.process = subprocess.Popen(command, stdout=self._log, stderr=subprocess.STDOUT)
        try:
            wait_until(lambda: "Ready at" in self.log or self.process.poll() is not None, "the server", ready_s)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise
        self.url = re.search(r"Ready at (\S+)", self.log)[1]
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=200, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, timeout=200)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.client.close()
        self.process.terminate()
        self.process.wait(60)
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def worker(self, device=0):
        return worker_below(self.process.pid, device)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"omnirt_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_idle(self):
        gauges = ("num_requests_running", "num_requests_waiting", "stage_running_requests", "kv_blocks_used")
        wait_until(lambda: not any(map(self.metric, gauges)), "an idle server", 60)

    def chat(self, content, **options):
        messages = [{"role": "user", "content": content}]
        # Seeded, since speech is random at any temperature.
        options = {"temperature": 0, "seed": 1, **options}
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def say(self, text, voice=JOHN, response_format="wav", seed=1, **options):
        return self.client.audio.speech.create(
            model="any", input=text, voice=voice, response_format=response_format, extra_body={"seed": seed}, **options
        ).content

    def hear(self, data, **options):
        return self.client.audio.transcriptions.create(model="any", file=("clip", data), **options)


def audio_part(data):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": "wav"}}


def url_part(kind, data):
    url = data if isinstance(data, str) else f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def wav(pcm, rate=24000):
    """From 16-bit bytes, or from samples in [-1, 1]."""
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(pcm if isinstance(pcm, bytes) else (np.asarray(pcm) * 32767).astype("<i2").tobytes())
    return buffer.getvalue()


def words(text):
    return re.sub(r"[^\w\s]", "", text.lower().replace("-", " ")).split()


def word_errors(expected, heard):
    return jiwer.wer(" ".join(words(expected)), " ".join(words(heard)))
