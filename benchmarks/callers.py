"""How many callers the cascade holds in real time: by playback deadline, and first come, first served.

Each caller asks a spoken question, listens to the answer, and asks again at once. They begin at random moments within
one answer's length. They are held if none has an underrun, and none waits longer than a bound for a first audio.
"""

import argparse
import asyncio
import base64
import json
import math
import os
import random
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any

import uvloop

from benchmarks.cascade import CASCADE, VOICES, asking, spoken_questions
from benchmarks.servers import Server, serving
from omnirt.cli.bench.report import underruns
from omnirt.cli.bench.responses import PCM_BYTES_PER_SECOND, describe_http_error, read_chat
from omnirt.cli.bench.workloads import Workload

FIRST_AUDIO_S = 2.0
_QUESTIONS = 16  # and the batch of the ceiling: a stage's slots
_ROUTE = Workload("voice").route


class _Dropped(Exception):
    """A caller was not held."""


def measure(first_audio_s: float = FIRST_AUDIO_S, search_s: float = 240) -> dict[str, Any]:
    """Each side's search takes at most `search_s`. What it leaves open lies between `held` and `dropped`."""
    load = asking(spoken_questions(_QUESTIONS), VOICES[:1])
    with _server(load, first_come=False) as (server, bodies):
        ceiling, answer_s = uvloop.run(_unpaced(server, bodies))
        # More than the ceiling could pass a short trial, on audio that was made ahead.
        most = math.floor(ceiling)
        ours = _search(server, bodies, math.ceil(0.9 * ceiling), most, answer_s, first_audio_s, search_s)
    with _server(load, first_come=True) as (server, bodies):
        theirs = _search(server, bodies, ours["held"] // 2 + 1, most, answer_s, first_audio_s, search_s)
    return {
        "first_audio_bound_s": first_audio_s,
        "answer_s": answer_s,
        "ceiling": ceiling,
        "by_deadline": ours,
        "first_come": theirs,
        "share_of_ceiling": ours["held"] / ceiling,
        "times_first_come": ours["held"] / theirs["held"] if theirs["held"] else None,
    }


@contextmanager
def _server(load: Workload, first_come: bool) -> Iterator[tuple[Server, list[bytes]]]:
    """Questions come round again, so the prefix cache is off."""
    paths = [str(Path(__file__).with_name("first_come")), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"PYTHONPATH": os.pathsep.join(paths)} if first_come else {}
    with serving([*CASCADE, "--no-enable-prefix-caching"], env) as server:
        server.load(load, requests=1, concurrency=1)
        yield server, load.bodies(server.model, _QUESTIONS, seed=0)


async def _unpaced(server: Server, bodies: Sequence[bytes]) -> tuple[float, float]:
    """Seconds of speech a second, with all requests at once and no playback deadline; and the mean answer's length."""
    whole = [json.dumps(json.loads(body) | {"stream": False, "stream_options": None}).encode() for body in bodies]
    began = time.perf_counter()
    replies = await asyncio.gather(*(server.endpoint.exchange(_ROUTE, body) for body in whole))
    seconds = time.perf_counter() - began
    if failure := next(filter(None, (describe_http_error(reply) or reply.failure for reply in replies)), None):
        raise SystemExit(f"a request failed, so there is no figure: {failure}")
    sounds = [base64.b64decode(json.loads(reply.body)["choices"][0]["message"]["audio"]["data"]) for reply in replies]
    speech_s = sum(map(len, sounds)) / PCM_BYTES_PER_SECOND
    return speech_s / seconds, speech_s / len(sounds)


def _search(
    server: Server, bodies: Sequence[bytes], first: int, most: int, answer_s: float, bound_s: float, search_s: float
) -> dict[str, Any]:
    held, dropped, trials = 0, most + 1, list[dict[str, Any]]()
    callers, ends = min(first, most), time.monotonic() + search_s
    while held < callers < dropped and (not trials or time.monotonic() + 2 * answer_s < ends):
        trials.append(trial := uvloop.run(_trial(server, bodies, callers, answer_s, bound_s)))
        print(trial, file=sys.stderr)
        held, dropped = (held, callers) if trial["failure"] else (callers, dropped)
        # There is time for few trials, so it first finds a number that is held, and then climbs from there.
        callers = min((held + dropped) // 2, held + max(1, held // 4)) if held else callers * 2 // 3
    return {"held": held, "dropped": dropped if dropped <= most else None, "trials": trials}


async def _trial(
    server: Server, bodies: Sequence[bytes], callers: int, answer_s: float, bound_s: float
) -> dict[str, Any]:
    """Callers ask for twice an answer's length, or until one is dropped."""
    questions, waits, failure = cycle(bodies), list[float](), None
    ends, chance = time.perf_counter() + 2 * answer_s, random.Random(0)

    async def caller(at: float) -> None:
        while at < ends:
            await asyncio.sleep(at - time.perf_counter())
            at = time.perf_counter()
            outcome = read_chat(await server.endpoint.exchange(_ROUTE, next(questions)), spoken=True)
            if outcome.failure:
                raise _Dropped(outcome.failure)
            waits.append(outcome.audio[0][0])
            if gaps := underruns(outcome.audio):
                raise _Dropped(f"an underrun of {gaps[0]:.2f} s")
            if outcome.audio[0][0] > bound_s:
                raise _Dropped(f"a first audio after {outcome.audio[0][0]:.2f} s")
            at += outcome.audio[0][0] + sum(seconds for _, seconds in outcome.audio)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(callers):
                group.create_task(caller(time.perf_counter() + chance.uniform(0, answer_s)))
    except* _Dropped as dropped:
        failure = str(dropped.exceptions[0])
    first_audio = {"median": median(waits), "most": max(waits)} if waits else None
    return {"callers": callers, "answers": len(waits), "first_audio_s": first_audio, "failure": failure}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-audio", type=float, default=FIRST_AUDIO_S, help="the bound, in seconds")
    parser.add_argument("--search", type=float, default=240, help="seconds for each side")
    args = parser.parse_args()
    print(json.dumps(measure(args.first_audio, args.search), indent=2))


if __name__ == "__main__":
    main()
