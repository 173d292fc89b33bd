"""A folder's clips transcribed at once: omnirt over HTTP, against transformers' `generate` on one batch in process."""

import argparse
import csv
import io
import json
import os
import re
import time
import wave
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import jiwer
import numpy as np
import soxr

from benchmarks.libraries import ASR
from benchmarks.servers import OMNIRT_SERVE, serving

# Both sides are told it. To find it, transformers would run its encoder a second time.
_LANGUAGE = "en"
_NARROW, _WIDE = "transformers, bfloat16", "transformers, float32"
_RATE = 16_000
_SETTLE_S = 0.3  # One side's threads spin for a while after a round.

Transcriber = Callable[[Sequence[bytes]], list[str]]


def measure(clips: Path, rounds: int = 3) -> dict[str, Any]:
    """`clips` holds 16-bit mono WAV files, and transcripts.tsv with a file's name and its words on each line.

    Rounds may repeat the clips, since omnirt's prefix cache is off and neither side has another. transformers'
    float32 stays in only if it was the faster in the warm-up.
    """
    with (clips / "transcripts.tsv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE) if row]
    files, truth = [(clips / row[0]).read_bytes() for row in rows], [row[-1] for row in rows]
    with _served(len(files)) as omnirt:
        sides = {"omnirt": omnirt, _NARROW: _batched("bfloat16"), _WIDE: _batched("float32")}
        warm_up = {name: _round(transcribe, files, truth)[0] for name, transcribe in sides.items()}
        if warm_up[_WIDE] > warm_up[_NARROW]:
            del sides[_WIDE]
        runs = [{name: _round(transcribe, files, truth) for name, transcribe in sides.items()} for _ in range(rounds)]
    figures: dict[str, dict[str, Any]] = {}
    for name in sides:
        times, errors = zip(*(run[name] for run in runs), strict=True)
        figures[name] = {"seconds": median(times), "rounds_s": list(times), "word_error_rate": max(errors)}
    theirs = min(side["seconds"] for name, side in figures.items() if name != "omnirt")
    return {
        "clips": len(files),
        "audio_s": sum(len(_samples(file)) for file in files) / _RATE,
        "sides": figures,
        "lead": theirs / figures["omnirt"]["seconds"],
    }


def _round(transcribe: Transcriber, files: Sequence[bytes], truth: Sequence[str]) -> tuple[float, float]:
    """Its seconds and its word error rate."""
    time.sleep(_SETTLE_S)
    began = time.perf_counter()
    heard = transcribe(files)
    return time.perf_counter() - began, jiwer.wer(_words(truth), _words(heard))


@contextmanager
def _served(at_once: int) -> Iterator[Transcriber]:
    command = [*OMNIRT_SERVE, ASR, "--device", "cpu", "--dtype", "bfloat16", "--no-enable-prefix-caching"]
    with (
        serving(command) as server,
        httpx.Client(base_url=server.endpoint.url, timeout=600, trust_env=False) as client,
        ThreadPoolExecutor(at_once) as pool,
    ):

        def hear(file: bytes) -> str:
            reply = client.post("/v1/audio/transcriptions", files={"file": file}, data={"language": _LANGUAGE})
            return str(reply.raise_for_status().json()["text"])

        yield lambda files: list(pool.map(hear, files))


def _batched(dtype: str) -> Transcriber:
    os.environ["USE_HUB_KERNELS"] = "0"
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    model = WhisperForConditionalGeneration.from_pretrained(ASR, dtype=dtype)
    return partial(_generate, WhisperProcessor.from_pretrained(ASR), model)


def _generate(processor: Any, model: Any, files: Sequence[bytes]) -> list[str]:
    features = processor([*map(_samples, files)], sampling_rate=_RATE, return_tensors="pt").input_features
    return list(processor.batch_decode(model.generate(features.to(model.dtype), language=_LANGUAGE), True))


def _samples(file: bytes) -> np.ndarray:
    with wave.open(io.BytesIO(file)) as reader:
        if (reader.getnchannels(), reader.getsampwidth()) != (1, 2):
            raise SystemExit("each clip must be a WAV file of one channel and 16 bits")
        samples = np.frombuffer(reader.readframes(reader.getnframes()), np.int16).astype(np.float32) / 32768
        return np.asarray(soxr.resample(samples, reader.getframerate(), _RATE))


def _words(texts: Sequence[str]) -> str:
    """In lower case and without punctuation. Numbers stay as written."""
    return re.sub(r"[^\w\s]", "", " ".join(texts).lower().replace("-", " "))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, help="a folder of WAV files with a transcripts.tsv")
    parser.add_argument("--rounds", type=int, default=3)
    print(json.dumps(measure(**vars(parser.parse_args())), indent=2))
