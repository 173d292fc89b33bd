"""How soon input past a limit is refused under a memory cap, and how time and memory grow with input within it."""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import httpx
import numpy as np
import psutil
from websockets.sync.client import connect

from benchmarks.oversized import (
    CASES,
    HEADROOM,
    MIB,
    REALTIME,
    SPEECH,
    TRANSCRIPTION,
    VISION_CASES,
    Case,
    capped,
    slow_wav,
)
from benchmarks.servers import OMNIRT_SERVE, Server, serving
from benchmarks.table import print_table
from omnirt.media.encode import encode_audio

MODELS = [
    "--asr",
    "openai/whisper-tiny",
    "--llm",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "--tts",
    "rhasspy/piper-voices",
]
# Queues that one recording, and then a second request, will fill.
DEPLOYMENT = "limits: {max_queued_requests: 2, max_queued_audio_seconds: 300}"
RATE = 16000
TEXT = (
    "The harbour was quiet when the first boats came in. A few people stood on the quay, waiting to see what the night "
    "had brought. By seven the market was open, and the streets behind it had begun to fill. Children walked to school "
    "along the sea wall, while the baker carried the last trays to his window. Nobody in the town expected the weather "
    "to hold, but it stayed fine until late in the evening. "
)


def refusal_s(server: Server, case: Case) -> float:
    with case.ready(server.endpoint.url) as send, capped(server.pid):
        began = time.perf_counter()
        error = send()
        seconds = time.perf_counter() - began
    if error["code"] != case.code or case.cause not in error["message"]:
        raise SystemExit(f"expected {case.code}, so there is no figure: {error}")
    return seconds


def full_queues(server: Server, client: httpx.Client, recording: bytes) -> Iterator[tuple[str, float]]:
    def full(path: str, data: bytes, cause: str) -> float:
        return refusal_s(server, Case(path, lambda: data, "resource_exhausted", cause))

    with ExitStack() as held:
        held.enter_context(connect(f"ws{server.endpoint.url.removeprefix('http')}{REALTIME}", proxy=None)).recv()
        yield "a session too many", full(REALTIME, b"", "")
    with ExitStack() as held:
        held.enter_context(client.stream("POST", TRANSCRIPTION, files={"file": recording}, data={"stream": "true"}))
        yield "6 minutes into a full audio queue", full(TRANSCRIPTION, slow_wav(360), "of audio")
        held.enter_context(client.stream("POST", SPEECH, json={"input": TEXT * 10}))
        yield "a request into a full queue", full(SPEECH, b'{"input": "Hi"}', "2 requests")


def speak(client: httpx.Client, characters: int, **fields: object) -> bytes:
    text = (TEXT * (characters // len(TEXT) + 1))[:characters]
    return client.post(SPEECH, json={"input": text, "seed": 1, **fields}).raise_for_status().content


def mp3(client: httpx.Client, seconds: int, seed: int = 0) -> bytes:
    """Speech over and over, under faint noise so that no cache knows a window."""
    spoken = np.frombuffer(speak(client, len(TEXT), response_format="pcm", sample_rate=RATE), "<i2")
    samples = np.resize(spoken.astype(np.float32) / 2**15, seconds * RATE)
    samples += 1e-3 * np.random.default_rng([seconds, seed]).standard_normal(len(samples), np.float32)
    return encode_audio(samples, "mp3", input_rate=RATE, output_rate=RATE)


def hear(client: httpx.Client, recording: bytes) -> str:
    return client.post(TRANSCRIPTION, files={"file": recording}).raise_for_status().json()["text"]


def growth(server: Server, name: str, unit: str, *sides: Sequence[Callable[[], bytes | str]]) -> list[dict[str, float]]:
    """The mean of each side's calls. All rises are from one start, since freed memory may stay with the process."""
    root, figures = psutil.Process(server.pid), []
    tree = [root, *root.children(recursive=True)]
    start = sum(process.memory_info().rss for process in tree)

    def cpu_s() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in tree)

    for calls in sides:
        with server.peak_memory() as peak:
            spent, began = cpu_s(), time.perf_counter()
            size = sum(len(call()) for call in calls) // len(calls)
            seconds = (time.perf_counter() - began) / len(calls)
        figures.append(
            {
                f"{name}, {unit}": size,
                f"{name}, s": seconds,
                f"{name}, processor s": (cpu_s() - spent) / len(calls),
                f"{name}, peak RSS of all processes, MB": peak.rss / 1e6,
                f"{name}, its rise, MB": (peak.rss - start) / 1e6,
            }
        )
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=3600, help="of the longer recording")
    parser.add_argument("--characters", type=int, default=4096, help="of the longer text")
    options = parser.parse_args()
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        print(DEPLOYMENT, file=config, flush=True)
        with (
            serving([*OMNIRT_SERVE, *MODELS, "--deploy-config", config.name]) as server,
            httpx.Client(base_url=server.endpoint.url, timeout=1800, trust_env=False) as client,
        ):
            hear(client, mp3(client, 30))
            # Ten of the usual size, so that both sides take as long and meet the same changes in the machine's speed.
            usual, large = (partial(speak, client, size) for size in (options.characters // 10, options.characters))
            speech = growth(server, "Speech", "bytes of MP3", [usual] * 10, [large])
            clips = [partial(hear, client, mp3(client, options.seconds // 10, seed)) for seed in range(10)]
            whole = partial(hear, client, mp3(client, options.seconds))
            heard = growth(server, "Transcription", "characters", clips, [whole])
            print_table({"ten times": speech[1] | heard[1], "usual": speech[0] | heard[0]})
            refusals = {name: refusal_s(server, case) for name, case in (CASES | VISION_CASES).items()}
            refusals |= full_queues(server, client, mp3(client, 290))
    print()
    print_table({f"Refused after, s, with {HEADROOM // MIB} MiB to spare": refusals})


if __name__ == "__main__":
    main()
