"""Text over HTTP: omnirt and its peers take turns in every round, on the same fresh prompts."""

import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import peers
from benchmarks.bandwidth import read_rate
from benchmarks.checkpoints import large, small, weight_bytes
from benchmarks.peers import LLAMA_CPP, OURS, VLLM, Launch, LlamaCpp, Vllm
from benchmarks.servers import Server, serving
from omnirt.cli.bench.report import BenchReport
from omnirt.cli.bench.workloads import Workload

_TEMPLATE_ROOM = 64  # tokens
_WAKING_S = 0.5  # for the timers that fell due while a server was paused


@dataclass(frozen=True)
class Load:
    streams: int
    requests: int
    prompt_tokens: int = 120
    max_tokens: int = 128
    model: Callable[[], Path] = small
    int8: bool = False
    slow: bool = False  # A round takes minutes on two cores, so it has a count of its own.


LOADS = {
    "text-1": Load(1, 4),
    "text-16": Load(16, 32),
    "long": Load(8, 8, prompt_tokens=2000, slow=True),
    "int8": Load(1, 4, int8=True),
    "large-1": Load(1, 2, 32, 32, large, slow=True),
    "large-16": Load(16, 16, 32, 32, large, slow=True),
}


class Sides:
    """Starts a server when a load first needs it, and keeps it, paused, until a load does not."""

    def __init__(self, vllm: Vllm | None, llama_cpp: LlamaCpp | None, vllm_large: bool) -> None:
        self._vllm, self._llama_cpp, self._vllm_large = vllm, llama_cpp, vllm_large
        self._running: dict[Launch, tuple[Server, ExitStack]] = {}

    def launches(self, load: Load) -> dict[str, Launch]:
        model = load.model()
        launches = {OURS: peers.omnirt(model, load.int8)}
        if self._vllm and not load.int8 and (load.model is small or self._vllm_large):
            launches[VLLM] = self._vllm.launch(model)
        if self._llama_cpp:
            context = load.prompt_tokens + load.max_tokens + _TEMPLATE_ROOM
            launches[LLAMA_CPP] = self._llama_cpp.launch(model, load.int8, load.streams, context)
        return launches

    def keep_only(self, *launches: Launch) -> None:
        with ExitStack() as stopping:  # An interrupt while one stops does not leave the others paused.
            for launch in self._running.keys() - set(launches):
                stopping.push(self._running.pop(launch)[1])

    @contextmanager
    def awake(self, launch: Launch) -> Iterator[Server]:
        if launch not in self._running:
            stack = ExitStack()
            self._running[launch] = stack.enter_context(serving(launch.command, dict(launch.env))), stack
        server, _ = self._running[launch]
        server.resume()
        time.sleep(_WAKING_S)
        yield server
        server.pause()


def measure(load: Load, sides: Sides, rounds: int) -> dict[str, Any]:
    launches = sides.launches(load)
    sides.keep_only(*launches.values())
    workload = Workload("text", load.prompt_tokens, load.max_tokens)
    warm_up = Workload("text", min(load.prompt_tokens, 120), max_tokens=8)
    for launch in launches.values():
        with sides.awake(launch) as server:
            server.load(warm_up, requests=load.streams, concurrency=load.streams)

    taken: dict[str, list[dict[str, float]]] = {side: [] for side in launches}
    read_rates = []
    for _ in range(rounds):
        if load.streams == 1 and not load.int8:
            read_rates.append(read_rate(weight_bytes(load.model())))
        seed, reports = secrets.randbits(64), {}
        for side, launch in launches.items():
            with sides.awake(launch) as server:
                reports[side] = server.load(workload, requests=load.requests, concurrency=load.streams, seed=seed)
            taken[side].append(_figures(reports[side]))
            print(f"{side}: {reports[side].output_tokens_per_s:.1f} tokens/s", file=sys.stderr)
        require_equal_work(reports, load.requests * load.max_tokens)
    limit = {"weight_bytes": weight_bytes(load.model()), "read_bytes_per_s": read_rates} if read_rates else {}
    flags = {side: [word for word in launch.command[1:] if "/" not in word] for side, launch in launches.items()}
    return {"streams": load.streams, "requests": load.requests, "arguments": flags, "rounds": taken, **limit}


def require_equal_work(reports: dict[str, BenchReport], output_tokens: int) -> None:
    """By each server's own count, so a different template, tokenizer or early end shows."""
    prompt_tokens = reports[OURS].prompt_tokens
    for side, report in reports.items():
        if (report.prompt_tokens, report.output_tokens) != (prompt_tokens, output_tokens):
            raise SystemExit(
                f"{side} read {report.prompt_tokens} tokens and wrote {report.output_tokens}, "
                f"not {prompt_tokens} and {output_tokens}, so the sides cannot be compared"
            )


def _figures(report: BenchReport) -> dict[str, float]:
    if report.first_token_s is None:
        raise SystemExit("a server streamed no text, so its first token cannot be timed")
    return {
        "tokens_per_s": report.output_tokens_per_s,
        "first_token_ms": 1000 * report.first_token_s.median,
        "prompt_tokens": report.prompt_tokens,
        "output_tokens": report.output_tokens,
    }
