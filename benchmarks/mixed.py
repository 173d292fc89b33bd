"""A call and short requests beside each kind of batch work, and that work's own throughput."""

import argparse
import asyncio
import base64
import io
import itertools
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from statistics import median
from urllib.parse import urlsplit

import numpy as np
import uvloop

from benchmarks.cascade import CASCADE, VOICES, spoken_questions
from benchmarks.libraries import REPLY_TOKENS, load_voice, speak
from benchmarks.servers import OMNIRT_SERVE, Server, serving
from benchmarks.soak.cases import Case, chat, speech, transcription
from benchmarks.soak.client import Manner, post
from benchmarks.table import print_table
from omnirt.cli.bench.realtime import RealtimeClientError, TurnTimer, to_pcm
from omnirt.cli.bench.responses import PCM_BYTES_PER_SECOND
from omnirt.media.encode import encode_audio

PARAGRAPH = (
    "The river runs past the old mill and on to the sea, where the boats lie in the harbour until the wind turns. "
    "In the morning the market opens, and people come down from the hills with bread, cheese and apples to sell. "
    "By noon the square is full, and the children are playing by the fountain while their parents talk about the year. "
)
_FRAME = bytes(PCM_BYTES_PER_SECOND // 50)
_TURN_S, _SETTLE_S, _PAUSE_S = 60, 3.0, 0.13
_numbers = itertools.count(1000)


@dataclass(frozen=True)
class Load:
    clients: int
    case: Callable[[], Case]


def loads() -> dict[str, Load]:
    samples = np.frombuffer(to_pcm(speak(load_voice(VOICES[1]), PARAGRAPH * 4)), "<i2") / np.float32(32768)
    recording = transcription(encode_audio(samples, "mp3", input_rate=24000, output_rate=24000))

    def story(tokens: int, **fields: object) -> Callable[[], Case]:
        return lambda: chat(f"Story {next(_numbers)}: {PARAGRAPH[:110]}", max_tokens=tokens, ignore_eos=True, **fields)

    return {
        "6 wav speech requests": Load(6, lambda: speech(PARAGRAPH * 3, VOICES[0], 1, response_format="wav")),
        "24 default speech requests": Load(24, lambda: speech(PARAGRAPH, VOICES[0], 1, response_format=None)),
        "24 spoken sentences": Load(24, lambda: speech(PARAGRAPH[:110], VOICES[0], 1, response_format=None)),
        "100 chats": Load(100, story(64)),
        "130 streamed chats": Load(130, story(48, stream=True)),
        "8 long chats": Load(8, story(600)),
        "12 long recordings": Load(12, lambda: recording),
    }


async def send(server: Server, case: Case) -> int:
    port = urlsplit(server.endpoint.url).port or 80
    exchange = await post(port, case.route, case.body, case.content_type, Manner())
    return exchange.status if exchange.complete else 0


@asynccontextmanager
async def beside(server: Server, running: Sequence[Load]) -> AsyncIterator[Counter[int]]:
    """Each client sends its next request as soon as one has ended. It gives the statuses so far."""
    statuses = Counter[int]()

    async def client(load: Load) -> None:
        while True:
            statuses[status := await send(server, load.case())] += 1
            await asyncio.sleep(0 if status == 200 else 1)

    clients = [asyncio.create_task(client(load)) for load in running for _ in range(load.clients)]
    try:
        await asyncio.sleep(_SETTLE_S if running else 0)
        yield statuses
    finally:
        for task in clients:
            task.cancel()
        await asyncio.gather(*clients, return_exceptions=True)
        await asyncio.sleep(1)


async def call(server: Server, question: bytes) -> tuple[float, int]:
    """Seconds from the question's last sample to the first audio of the answer, and the answer's underruns."""
    turn, settings = TurnTimer(), {"type": "realtime", "max_output_tokens": REPLY_TOKENS, "ignore_eos": True, "seed": 1}
    async with server.endpoint.realtime(server.model) as socket, asyncio.timeout(_TURN_S):
        await socket.send(json.dumps({"type": "session.update", "session": settings}))
        clock, audio, first_at = time.perf_counter(), io.BytesIO(question), None
        ended = clock + len(question) / PCM_BYTES_PER_SECOND
        while not (turn.answered and clock > ended):
            clock += len(_FRAME) / PCM_BYTES_PER_SECOND
            with suppress(TimeoutError):
                async with asyncio.timeout(clock - time.perf_counter()):
                    while True:
                        event = json.loads(await socket.recv())
                        turn.add(now := time.perf_counter(), event)
                        first_at = (first_at or now) if turn.outcome.audio else None
            frame = base64.b64encode(audio.read(len(_FRAME)).ljust(len(_FRAME), b"\0")).decode()
            await socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": frame}))
    if turn.outcome.failure or first_at is None:
        raise RealtimeClientError(turn.outcome.failure)
    underruns, underrun_at = 0, turn.outcome.audio[0][0]
    for arrival, seconds in turn.outcome.audio:
        underruns, underrun_at = underruns + (arrival > underrun_at), max(arrival, underrun_at) + seconds
    return first_at - ended, underruns


async def delays(server: Server, running: Sequence[Load], questions: Sequence[bytes], repeats: int) -> dict[str, float]:
    short: dict[str, Callable[[], Case]] = {
        "chat": lambda: chat(f"What is {next(_numbers)} plus one?", max_tokens=16, ignore_eos=True),
        "speech": lambda: speech("Your order is on its way.", VOICES[0], 1, response_format=None),
        "transcription": lambda: transcription(questions[0]),
    }
    figures, turns = dict[str, float](), []
    async with beside(server, running) as statuses:
        for question in questions:
            with suppress(RealtimeClientError, TimeoutError):
                turns.append(await call(server, to_pcm(question)))
        if turns:
            figures["Session: first audio, median, s"] = median(delay for delay, _ in turns)
            figures["Session: first audio, worst, s"] = max(delay for delay, _ in turns)
        figures["Session: underruns"] = sum(underruns for _, underruns in turns)
        figures["Session: turns lost"] = len(questions) - len(turns)
        for name, case in short.items():
            seconds = []
            for _ in range(repeats):
                await asyncio.sleep(_PAUSE_S)
                began = time.perf_counter()
                statuses[await send(server, case())] += 1
                seconds.append(time.perf_counter() - began)
            figures[f"Short {name}, median, ms"] = 1000 * median(seconds)
        figures["Requests refused or failed"] = statuses.total() - statuses[200]
    return figures


async def throughput(server: Server, load: Load) -> float:
    """Requests answered in a minute, from one burst."""
    began = time.perf_counter()
    statuses = await asyncio.gather(*(send(server, load.case()) for _ in range(load.clients)))
    return 60 * statuses.count(200) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["delays", "throughput"])
    parser.add_argument("--loads", default="", help="only those whose names have this in them")
    parser.add_argument("--questions", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=15, help="of each short request")
    parser.add_argument("--rounds", type=int, default=1, help="of each burst; the best counts")
    parser.add_argument("--starter", action="store_true", help="serve what a bare `omnirt serve` does")
    parser.add_argument("--baseline", metavar="FOLDER", help="another version's checkout, with its kernels built")
    args = parser.parse_args()
    each, questions = loads(), spoken_questions(args.questions)
    mixes = {name: [load] for name, load in each.items()} | {"All together": list(each.values())}
    command = OMNIRT_SERVE if args.starter else CASCADE
    with ExitStack() as stack:
        servers = {"omnirt": stack.enter_context(serving(command))}
        if args.baseline:
            isolated = [command[0], "-P", *command[1:]]
            servers["Baseline"] = stack.enter_context(serving(isolated, {"PYTHONPATH": args.baseline}))
        for server in servers.values():
            uvloop.run(delays(server, [], questions[:1], 1))
        if args.only != "throughput":
            chosen = {"Alone": []} | {name: mix for name, mix in mixes.items() if args.loads in name}
            table = {}
            if args.baseline:
                table["Baseline alone"] = uvloop.run(delays(servers["Baseline"], [], questions, args.repeats))
            for name, mix in chosen.items():
                table[name] = uvloop.run(delays(servers["omnirt"], mix, questions, args.repeats))
            print_table(table)
        if args.only != "delays":
            rates: dict[str, dict[str, float]] = {side: {} for side in servers}
            for name, _, side in itertools.product([n for n in each if args.loads in n], range(args.rounds), servers):
                row, rate = f"{name}, requests a minute", uvloop.run(throughput(servers[side], each[name]))
                rates[side][row] = max(rate, rates[side].get(row, 0))
            print_table(rates)


if __name__ == "__main__":
    main()
