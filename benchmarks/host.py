"""Measures the CPU time of Python: the worker's per step of an empty model, and the front end's per token.

A step is one iteration of the worker's real loop: scheduling, the batch layout, greedy sampling, detokenizing with
SmolLM2's tokenizer, routing, and encoding and sending the report. Each stream has a prompt of 120 tokens, and is
measured over 128 tokens of this project's docs. It excludes the device's work (the layers, the head and the argmax over
the vocabulary) and ZeroMQ's own thread. A cold step follows a flush of the CPU's caches, as after reading the weights.

The per-token figure is the front end process's CPU time while it streams SmolLM2's answers over HTTP, including each
request's parsing, template and tokenizing. The reader's figure is the same for the client in `omnirt bench`.
"""

import argparse
import asyncio
import ctypes
import gc
import itertools
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import uvloop
import zmq
from tokenizers import Tokenizer
from torch import Tensor

from benchmarks.libraries import LLM
from benchmarks.servers import OMNIRT_SERVE, serving
from omnirt.cli.bench.http_client import Endpoint, HttpResponse
from omnirt.cli.bench.responses import read_chat
from omnirt.cli.bench.workloads import Workload
from omnirt.core.scheduler import SchedulerConfig
from omnirt.device.platform import KvShape
from omnirt.models.causal_lm.model import CausalLM
from omnirt.platforms.cpu.platform import CpuPlatform
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import Append, EndInput, StageRequest, TokenInputs
from omnirt.protocol.worker import AddRequest, Host, StepReport, WorkerEvent
from omnirt.text.grammar.matcher import GrammarCompiler
from omnirt.worker import sockets
from omnirt.worker.loop import StepLoop
from omnirt.worker.router import Router

STREAMS = (1, 8, 64, 256, 512)
_PROMPT, _STEPS, _SWEPT_BYTES = 120, 128, 2**26


class _ScriptedPlatform(CpuPlatform):
    """Makes each request generate its own part of a text."""

    script: Iterator[Tensor]

    def argmax(self, logits: Tensor) -> Tensor:
        super().argmax(logits[:1, :1])  # The call is the host's work.
        return next(self.script)


class _NoLayers:
    kv_shape = KvShape(1, 1, 1)

    def __init__(self, streams: int, cold: bool) -> None:
        self.swept_s = 0.0
        self._hidden = torch.zeros(streams * _PROMPT, 1), torch.zeros(streams, 1)
        self._swept = np.ones(_SWEPT_BYTES // 8, np.int64) if cold else None

    def as_backbone(self) -> "_NoLayers":
        return self

    def embed(self, batch: Any) -> Tensor:
        return self._hidden[batch.attention.host.query_starts[1] == 1]

    def normalize(self, hidden: Tensor) -> Tensor:
        return hidden

    def __call__(self, hidden: Tensor, *_: object) -> Tensor:
        if self._swept is not None:
            began = time.thread_time()
            self._swept.max()
            self.swept_s += time.thread_time() - began
        return hidden


class _MeasuredError(Exception):
    """Ends the step loop, which otherwise runs forever."""


def step_ms(tokenizer: Tokenizer, text: list[int], streams: int, cold: bool) -> float:
    platform, layers, vocabulary = _ScriptedPlatform(), _NoLayers(streams, cold), tokenizer.get_vocab_size()
    starts = torch.arange(streams) * (len(text) // streams)
    platform.script = iter(torch.tensor(text)[(starts + torch.arange(_STEPS + 2)[:, None]) % len(text)].unbind())
    logits, grammars = torch.zeros(1).expand(streams, vocabulary), GrammarCompiler(tokenizer, vocabulary, set())
    model = CausalLM(platform, layers, lambda _: logits, tokenizer, set(), grammars)
    context = 2 * (_PROMPT + _STEPS)
    scheduler_config = SchedulerConfig(
        streams, streams * _PROMPT, context, streams * -(-context // platform.block_size)
    )
    router = Router({0: platform.runner_class()(model, platform, scheduler_config, torch.float32)}, None, None)
    clock, numbers = [], itertools.count()

    def send(event: WorkerEvent) -> None:
        sockets.send(events, (next(numbers), event))
        if isinstance(event, StepReport) and event.step and len(event.outputs) == streams:
            clock.append(time.thread_time() - layers.swept_s)
            if len(clock) > _STEPS:
                raise _MeasuredError

    with tempfile.TemporaryDirectory() as folder, zmq.Context() as zeromq, ExitStack() as stack:
        inbox, endpoint = sockets.listen(zeromq, Host(folder=folder), "events", None)
        stack.enter_context(inbox)
        events = stack.enter_context(sockets.connect(zeromq, endpoint, None))
        loop = StepLoop(router, send)
        for stream in range(streams):
            prompt = [Append(TokenInputs([stream] * _PROMPT)), EndInput()]
            loop.handle(AddRequest(str(stream), [StageRequest(0, SamplingParams(temperature=0), prompt, emits=True)]))
        with suppress(_MeasuredError):
            loop.run()
    return 1000 * (clock[-1] - clock[0]) / _STEPS


def steps(repeats: int = 5) -> dict[str, float]:
    tokenizer = Tokenizer.from_pretrained(LLM)
    pages = sorted((Path(__file__).parent.parent / "docs").rglob("*.md"))
    text = tokenizer.encode("".join(page.read_text() for page in pages)).ids
    gc.freeze()  # as a worker does once it has loaded
    rows = {}
    for cold, counts in ((False, STREAMS), (True, (1, 16))):
        for streams in counts:
            times = [step_ms(tokenizer, text, streams, cold) for _ in range(1 if cold else repeats)]
            rows[f"{'Cold step' if cold else 'Step'} at {streams}, ms"] = median(times)
    return rows


async def _send(endpoint: Endpoint, route: str, bodies: Iterator[bytes], streams: int) -> list[HttpResponse]:
    async def caller() -> list[HttpResponse]:
        return [await endpoint.exchange(route, body) for body in bodies]

    return list(itertools.chain(*await asyncio.gather(*(caller() for _ in range(streams)))))


def tokens() -> dict[str, float]:
    rows, workload = {}, Workload("text", max_tokens=_STEPS)
    with serving([*OMNIRT_SERVE, LLM]) as server:
        front_end = ctypes.c_int()
        ctypes.CDLL(None).clock_getcpuclockid(server.pid, ctypes.byref(front_end))
        server.load(Workload("text", max_tokens=2), requests=2, concurrency=2)
        for streams, requests in ((1, 2), (16, 16)):
            bodies = workload.bodies(server.model, requests, streams)
            began = time.clock_gettime(front_end.value), time.thread_time()
            replies = uvloop.run(_send(server.endpoint, workload.route, iter(bodies), streams))
            spent = time.clock_gettime(front_end.value) - began[0], time.thread_time() - began[1]
            count = sum(read_chat(reply, spoken=False).output_tokens or 0 for reply in replies)
            if count != requests * _STEPS:
                raise SystemExit(f"the server did not generate {_STEPS} tokens for each request")
            for side, seconds in zip(("Front end", "Reader"), spent, strict=True):
                rows[f"{side} at {streams}, µs a token"] = 1e6 * seconds / count
    return rows


def figures() -> dict[str, float]:
    return steps() | tokens()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["steps", "tokens"])
    measured = {"steps": steps, "tokens": tokens, None: figures}[parser.parse_args().only]()
    print(json.dumps({name: round(value, 3) for name, value in measured.items()}, indent=2, ensure_ascii=False))
