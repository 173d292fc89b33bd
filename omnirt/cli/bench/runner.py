"""Sends a workload to a server, a fixed number of requests at a time."""

import asyncio
import json
import secrets
import time
from itertools import chain, cycle, islice

import uvloop

from omnirt.cli.bench.http_client import Endpoint, HttpResponse
from omnirt.cli.bench.realtime import run_session, to_pcm
from omnirt.cli.bench.report import BenchReport, summarize
from omnirt.cli.bench.responses import describe_http_error, read_chat, read_speech
from omnirt.cli.bench.workloads import Workload
from omnirt.errors import ConfigError


def choose_model(endpoint: Endpoint, model: str | None = None) -> str:
    """Return `model`, or else the first that the server lists. Either way, fail if no server answers."""
    reply = uvloop.run(endpoint.exchange("/v1/models"))
    if not reply.status:
        raise ConfigError(f"no server answers at {endpoint.url} ({reply.failure}); start one, or give its --url")
    if reply.status == 401:
        raise ConfigError(f"{endpoint.url} wants a valid --api-key ({describe_http_error(reply)})")
    try:
        return model or str(json.loads(reply.body)["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        cause = describe_http_error(reply) or "it lists none"
        raise ConfigError(f"{endpoint.url} names no model at /v1/models ({cause}); give --model") from None


def measure(
    endpoint: Endpoint, model: str, workload: Workload, *, requests: int, concurrency: int, seed: int | None = None
) -> BenchReport:
    """Run the workload. Without a seed the prompts are new, so the server cannot have cached them."""
    if workload.kind == "realtime":
        return uvloop.run(_measure_realtime(endpoint, model, workload, requests, concurrency, seed))
    bodies = iter(workload.bodies(model, requests, secrets.randbits(64) if seed is None else seed))
    replies: list[HttpResponse] = []

    async def client() -> None:
        for body in bodies:
            replies.append(await endpoint.exchange(workload.route, body))

    async def run() -> float:
        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(concurrency)))
        return time.perf_counter() - start

    duration_s = uvloop.run(run())
    if workload.kind == "speech":
        return summarize([read_speech(reply) for reply in replies], duration_s)
    return summarize([read_chat(reply, spoken=workload.kind == "voice") for reply in replies], duration_s)


async def _measure_realtime(
    endpoint: Endpoint, model: str, workload: Workload, turns: int, clients: int, seed: int | None
) -> BenchReport:
    questions = list(islice(cycle(map(to_pcm, workload.questions)), turns))
    sessions = [
        run_session(
            endpoint, model, workload.session(client, seed), questions[client::clients], commits=workload.commits
        )
        for client in range(min(clients, turns))
    ]
    start = time.perf_counter()
    outcomes = await asyncio.gather(*sessions)
    return summarize(list(chain(*outcomes)), time.perf_counter() - start)
