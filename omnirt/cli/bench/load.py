"""Sends a workload to a server, a fixed number of requests at a time."""

import asyncio
import json
import secrets
import time
from itertools import chain, cycle, islice

import uvloop

from omnirt.cli.bench.call import call
from omnirt.cli.bench.outcome import read_chat, read_speech, refusal
from omnirt.cli.bench.recordings import to_pcm
from omnirt.cli.bench.report import Report, summarise
from omnirt.cli.bench.wire import Endpoint, Reply
from omnirt.cli.bench.workloads import Workload
from omnirt.errors import ConfigError


def choose_model(endpoint: Endpoint, model: str | None = None) -> str:
    """`model`, or else the first that the server lists. Either way, fails if no server is there."""
    reply = uvloop.run(endpoint.exchange("/v1/models"))
    if not reply.status:
        raise ConfigError(f"no server answers at {endpoint.url} ({reply.failure}); start one, or give its --url")
    if reply.status == 401:
        raise ConfigError(f"{endpoint.url} wants a valid --api-key ({refusal(reply)})")
    try:
        return model or str(json.loads(reply.body)["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        cause = refusal(reply) or "it lists none"
        raise ConfigError(f"{endpoint.url} names no model at /v1/models ({cause}); give --model") from None


def measure(
    endpoint: Endpoint, model: str, workload: Workload, *, requests: int, concurrency: int, seed: int | None = None
) -> Report:
    """Without a seed, the prompts are ones that no earlier run has sent."""
    if workload.kind == "realtime":
        return uvloop.run(_converse(endpoint, model, workload, requests, concurrency, seed))
    bodies = iter(workload.bodies(model, requests, secrets.randbits(64) if seed is None else seed))
    replies: list[Reply] = []

    async def caller() -> None:
        for body in bodies:
            replies.append(await endpoint.exchange(workload.route, body))

    async def run() -> float:
        began = time.perf_counter()
        await asyncio.gather(*(caller() for _ in range(concurrency)))
        return time.perf_counter() - began

    duration_s = uvloop.run(run())
    if workload.kind == "speech":
        return summarise([read_speech(reply) for reply in replies], duration_s)
    return summarise([read_chat(reply, spoken=workload.kind == "voice") for reply in replies], duration_s)


async def _converse(
    endpoint: Endpoint, model: str, workload: Workload, turns: int, callers: int, seed: int | None
) -> Report:
    questions = list(islice(cycle(map(to_pcm, workload.questions)), turns))
    calls = [
        call(endpoint, model, workload.session(caller, seed), questions[caller::callers], commits=workload.commits)
        for caller in range(min(callers, turns))
    ]
    began = time.perf_counter()
    outcomes = await asyncio.gather(*calls)
    return summarise(list(chain(*outcomes)), time.perf_counter() - began)
