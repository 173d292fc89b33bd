"""From a spoken question to the first audio of its answer: the three libraries called in turn, against omnirt."""

import argparse
import itertools
import json
import random
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import median
from typing import Any

from benchmarks.libraries import ASR, LLM, REPLY_TOKENS, TTS, InTurn, load_voice, speak
from benchmarks.servers import OMNIRT_SERVE, Server, serving
from benchmarks.table import print_table
from omnirt.cli.bench.report import BenchReport
from omnirt.cli.bench.workloads import Workload

VOICES = ("en_US-john-medium", "en_US-ljspeech-medium")
CALLERS = 16
SESSIONS, TURNS = 4, 3
CASCADE = [*OMNIRT_SERVE, "--asr", ASR, "--llm", LLM, "--tts", TTS]
ENDINGS = ("First audio after speech_stopped, median, s", "First audio after a commit, median, s")
FORMS = ("What can you tell me about {}?", "Why do people care about {}?", "How would you explain {} to a child?")
TOPICS = (
    "the moon, the ocean, the weather, electricity, ancient Rome, classical music, healthy food, the human heart, "
    "computers, volcanoes, the rain forest, chess, gravity, modern art"
)


def spoken_questions(count: int) -> list[bytes]:
    """WAV files, no two with the same words."""
    texts = [form.format(topic) for form, topic in itertools.product(FORMS, TOPICS.split(", "))]
    voice = load_voice(VOICES[1])
    return [speak(voice, text) for text in random.Random(0).sample(texts, count)]


def asking(spoken: Sequence[bytes], voices: Sequence[str]) -> Workload:
    return Workload("voice", max_tokens=REPLY_TOKENS, voices=voices, questions=spoken)


def measure(questions: int = 3) -> dict[str, Any]:
    """One caller's first audio on both sides, and the time until the cascade is ready."""
    spoken = spoken_questions(2 + questions)
    warm_up, asked = spoken[:2], spoken[2:]
    with serving(CASCADE) as server:
        server.load(asking(warm_up, VOICES[:1]), requests=len(warm_up), concurrency=1)
        alone = server.load(asking(asked, VOICES[:1]), requests=len(asked), concurrency=1)
    assert alone.first_audio_s
    libraries = InTurn(VOICES[0]).first_audio(warm_up, asked)
    in_turn_s = libraries.pop("First audio, median, s")
    return {
        "ready_s": server.ready_s,
        "first_audio_s": alone.first_audio_s.median,
        "underruns": alone.underruns,
        "libraries_first_audio_s": in_turn_s,
        "libraries_steps": libraries,
        "times_sooner": in_turn_s / alone.first_audio_s.median,
    }


def served(warm_up: Sequence[bytes], questions: Sequence[bytes], concurrent: Sequence[bytes]) -> dict[str, float]:
    with serving(CASCADE) as server:
        server.load(asking(warm_up, VOICES), requests=len(warm_up), concurrency=1)
        alone = server.load(asking(questions, VOICES[:1]), requests=len(questions), concurrency=1)
        with server.peak_memory() as peak:
            together = server.load(asking(concurrent, VOICES), requests=len(concurrent), concurrency=len(concurrent))
        # A server that has run for long has written to every KV block.
        server.load(Workload("text", prompt_tokens=1000, max_tokens=1), requests=40, concurrency=2)
        with server.peak_memory() as aged:
            server.load(asking(concurrent, VOICES), requests=len(concurrent), concurrency=len(concurrent))
    assert alone.first_audio_s and together.first_audio_s
    return {
        "First audio, median, s": alone.first_audio_s.median,
        "Ready after, s": server.ready_s,
        "1 caller, underruns": alone.underruns,
        f"{CALLERS} callers, first audio, median, s": together.first_audio_s.median,
        f"{CALLERS} callers, underruns": together.underruns,
        f"{CALLERS} callers, silence in underruns, s": together.underrun_s,
        f"{CALLERS} callers, audio, s": together.audio_s,
        f"{CALLERS} callers, peak RSS of all processes, GB": peak.rss / 1e9,
        f"{CALLERS} callers, peak PSS of all processes, GB": peak.pss / 1e9,
        f"{CALLERS} callers, peak RSS once the prefix cache is full, GB": aged.rss / 1e9,
    }


@contextmanager
def session_server(warm_up: Sequence[bytes]) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as deploy:
        # One more, for a session that is still closing.
        print(f"duplex_session: {{max_sessions: {SESSIONS + 1}}}", file=deploy, flush=True)
        with serving([*CASCADE, "--deploy-config", deploy.name]) as server:
            server.load(Workload("realtime", None, 8, VOICES, warm_up), requests=len(VOICES), concurrency=len(VOICES))
            yield server


def in_sessions(warm_up: Sequence[bytes], questions: Sequence[bytes], concurrent: Sequence[bytes]) -> dict[str, float]:
    def alone(server: Server, commits: bool) -> list[BenchReport]:
        """A session for each question, since the libraries are given no history either."""
        loads = [Workload("realtime", None, REPLY_TOKENS, VOICES[:1], [question], commits) for question in questions]
        return [server.load(load, requests=1, concurrency=1) for load in loads]

    def first_audio(reports: Sequence[BenchReport]) -> float:
        return median(report.first_audio_s.median for report in reports if report.first_audio_s)

    # Two servers, so that no question is found in the prefix cache.
    with session_server(warm_up) as server:
        committed = alone(server, commits=True)
    with session_server(warm_up) as server:
        detected = alone(server, commits=False)
        load = Workload("realtime", None, REPLY_TOKENS, VOICES, concurrent)
        together = server.load(load, requests=SESSIONS * TURNS, concurrency=SESSIONS)
    assert together.first_audio_s
    return {
        **dict(zip(ENDINGS, map(first_audio, (detected, committed)), strict=True)),
        "1 caller, underruns": sum(report.underruns for report in detected + committed),
        f"{SESSIONS} callers, first audio, median, s": together.first_audio_s.median,
        f"{SESSIONS} callers, first audio, p95, s": together.first_audio_s.p95,
        f"{SESSIONS} callers, underruns": together.underruns,
        f"{SESSIONS} callers, silence in underruns, s": together.underrun_s,
        f"{SESSIONS} callers, audio, s": together.audio_s,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["omnirt", "libraries"])
    parser.add_argument("--questions", type=int, default=9, choices=range(1, 25), metavar="1..24")
    parser.add_argument("--realtime", action="store_true", help="ask over /v1/realtime, not the chat route")
    parser.add_argument("--brief", action="store_true", help="only one caller's first audio and start-up, as JSON")
    args = parser.parse_args()
    if args.brief:
        print(json.dumps(measure(args.questions), indent=2))
        return

    spoken = spoken_questions(len(VOICES) + CALLERS + args.questions)
    warm_up, questions, concurrent = spoken[: len(VOICES)], spoken[len(VOICES) : -CALLERS], spoken[-CALLERS:]
    sides = {}
    if args.only != "libraries":
        sides["omnirt"] = (in_sessions if args.realtime else served)(warm_up, questions, concurrent)
    if args.only != "omnirt":
        in_turn = InTurn(VOICES[0]).first_audio(warm_up, questions)
        if args.realtime:
            in_turn = dict.fromkeys(ENDINGS, in_turn.pop("First audio, median, s")) | in_turn
        sides = {"Libraries in turn": in_turn, **sides}
    print_table(sides)


if __name__ == "__main__":
    main()
