"""Prepares a reference clip with sound for MiniMax-H3 at the real canvas: overlapped, serially, and with diffusers.

python -m benchmarks.references [--clip FILE] [--rounds 5]

Each run is a process of its own, and the sides take turns. omnirt's figures include probing the file and starting its
decoders. Memory is the peak of the process and its children together, over what it held before the run.
"""

import argparse
import asyncio
import contextlib
import hashlib
import multiprocessing
import resource
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import av
import numpy as np
import psutil
from diffusers.modular_pipelines import PipelineState
from diffusers.modular_pipelines.minimax_h3 import MiniMaxH3ModularPipeline, MiniMaxH3VideoReference
from diffusers.modular_pipelines.minimax_h3.before_encoder import MiniMaxH3Ref2VASetupStep
from PIL import Image

from benchmarks.table import print_table
from omnirt.config.schema import MIB, Limits
from omnirt.media.decoder import MediaDecoder
from omnirt.models.minimax_h3.inputs import FPS, SAMPLE_RATE, CanvasConfig
from omnirt.models.minimax_h3.references import ReferenceLoader, probe_files
from omnirt.protocol.diffusion import Attachment
from omnirt.scratch import Scratch

FRAMES = 362
Side = Callable[[Path], tuple[Any, Any]]  # frames and sound


class LongPipeline(MiniMaxH3ModularPipeline):
    max_duration = FRAMES / FPS


def write_clip(path: Path, width: int, height: int, fps: int, seconds: int) -> Path:
    """A pan over a texture, at a phone's bit rate. For sound at another rate, diffusers needs torchaudio."""
    random = np.random.default_rng(0)
    coarse = Image.fromarray(random.integers(0, 256, (height // 12, width // 6, 3), np.uint8))
    texture = np.asarray(coarse.resize((2 * width, height), Image.Resampling.BICUBIC))
    with av.open(path, "w") as file:
        video = file.add_stream("libx264", fps, {"preset": "veryfast"}, width=width, height=height)
        video.bit_rate = 5 * width * height
        audio = file.add_stream("aac", SAMPLE_RATE, layout="stereo")
        for second in range(seconds):
            noise = random.uniform(-0.2, 0.2, (2, SAMPLE_RATE)).astype(np.float32)
            sound = av.AudioFrame.from_ndarray(noise, "fltp", "stereo")
            sound.sample_rate, sound.pts = SAMPLE_RATE, second * SAMPLE_RATE
            file.mux(audio.encode(sound))
            for index in range(second * fps, (second + 1) * fps):
                left = 3 * index % width
                file.mux(video.encode(av.VideoFrame.from_ndarray(texture[:, left : left + width].copy())))
        file.mux([*video.encode(), *audio.encode()])
    return path


def with_omnirt(path: Path, overlap: bool) -> tuple[Any, Any]:
    async def prepare() -> tuple[Any, Any]:
        limits = Limits()
        pool = partial(MediaDecoder, max_children=2, timeout_s=limits.reference_timeout_s)
        async with pool() as decoder:
            sources = await probe_files(decoder, [Attachment(path, "clip")], limits)
        async with pool() as decoder:
            [reference] = await ReferenceLoader(decoder, limits, CanvasConfig(), FRAMES).load_references(
                sources, overlap=overlap
            )
        return reference.frames, reference.audio

    return asyncio.run(prepare())


def with_diffusers(path: Path) -> tuple[Any, Any]:
    block = MiniMaxH3Ref2VASetupStep()
    state = PipelineState({"references": [MiniMaxH3VideoReference.from_file(path)], "num_frames": FRAMES})
    [reference] = block(LongPipeline(blocks=block), state)[1].get("normalized_references")
    return reference.frames, reference.audio


def _run(side: Side, path: Path, pipe: Connection) -> None:
    idle, began = psutil.Process().memory_info().rss, time.perf_counter()
    media = side(path)
    seconds = time.perf_counter() - began
    own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
    digests = [hashlib.sha256(np.ascontiguousarray(part)).hexdigest() for part in media]
    pipe.send((seconds, sum(own[:2]) + sum(children[:2]), idle, own.ru_maxrss * 1024, digests))


def measure(side: Side, path: Path) -> tuple[dict[str, float], list[str]]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_run, args=(side, path, theirs))
    process.start()
    theirs.close()
    watched, peak = psutil.Process(process.pid), 0
    while not ours.poll(0.05):
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in (watched, *watched.children())))
    seconds, cpu_seconds, idle, own_peak, digests = ours.recv()
    process.join()
    return {"Seconds": seconds, "CPU seconds": cpu_seconds, "Peak MiB": (max(peak, own_peak) - idle) / MIB}, digests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clip", type=Path, help="with 32 kHz sound; without it, one is written")
    parser.add_argument("--size", default="1920x1080")
    parser.add_argument("--fps", type=int, default=30)
    parser.add_argument("--seconds", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    sides: dict[str, Side] = {
        "overlapped": partial(with_omnirt, overlap=True),
        "serial": partial(with_omnirt, overlap=False),
        "diffusers": with_diffusers,
    }
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in sides}
    digests = {}
    with Scratch() as folder:
        width, height = map(int, arguments.size.split("x"))
        path = arguments.clip or write_clip(folder / "clip.mp4", width, height, arguments.fps, arguments.seconds)
        for turn in range(arguments.rounds):
            for name in list(sides)[:: -1 if turn % 2 else 1]:
                figures, digests[name] = measure(sides[name], path)
                runs[name].append(figures)
    medians = {name: {key: median(run[key] for run in each) for key in each[0]} for name, each in runs.items()}
    for other in ("serial", "diffusers"):
        print_table({other: medians[other], "overlapped": medians["overlapped"]})
        same = [one == two for one, two in zip(digests[other], digests["overlapped"], strict=True)]
        print(f"\nThe same frames: {same[0]}. The same sound: {same[1]}.\n")
    for name, each in runs.items():
        print(f"{name}, seconds of each round: {', '.join(format(run['Seconds'], '.2f') for run in each)}")


if __name__ == "__main__":
    main()
