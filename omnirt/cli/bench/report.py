"""Summarizes the requests of a run."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from omnirt.cli.bench.responses import RequestResult


def underruns(audio: Iterable[tuple[float, float]]) -> list[float]:
    """Return the length of each underrun for a client that starts playing at the first (arrival, duration) chunk."""
    gaps = []
    underrun_at: float | None = None
    for arrival, duration in audio:
        if underrun_at is not None and arrival > underrun_at:
            gaps.append(arrival - underrun_at)
        underrun_at = (arrival if underrun_at is None else max(arrival, underrun_at)) + duration
    return gaps


@dataclass(frozen=True)
class Latency:
    median: float
    p95: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Latency | None":
        if not seconds:
            return None
        return cls(statistics.median(seconds), sorted(seconds)[math.ceil(0.95 * len(seconds)) - 1])

    def __str__(self) -> str:
        return f"median {self.median * 1000:.0f} ms, p95 {self.p95 * 1000:.0f} ms"


@dataclass(frozen=True)
class BenchReport:
    """The figures of a run. A failed request counts in `failures` and in the duration, and nowhere else."""

    requests: int
    completed: int
    failures: dict[str, int]
    duration_s: float
    requests_per_s: float
    prompt_tokens: int
    output_tokens: int
    output_tokens_per_s: float
    tokens_estimated: bool  # the server sent no usage, so each text chunk counted as a token
    first_token_s: Latency | None
    first_audio_s: Latency | None
    audio_s: float
    audio_s_per_s: float
    underruns: int
    underrun_s: float
    requests_with_underruns: int

    def __str__(self) -> str:
        rows = [
            ("Completed", f"{self.completed} of {self.requests} in {self.duration_s:.2f} s"),
            ("Requests", f"{self.requests_per_s:.2f}/s"),
        ]
        if self.output_tokens:
            counted = "chunks; the server sent no usage" if self.tokens_estimated else f"out, {self.prompt_tokens} in"
            rows.append(("Output tokens", f"{self.output_tokens_per_s:.1f}/s ({self.output_tokens} {counted})"))
        if self.first_token_s:
            rows.append(("First token", str(self.first_token_s)))
        if self.first_audio_s:
            rows += [
                ("First audio", str(self.first_audio_s)),
                ("Audio", f"{self.audio_s:.1f} s, {self.audio_s_per_s:.1f} times real time"),
                ("Underruns", f"{self.underruns} ({self.underrun_s:.2f} s) in {self.requests_with_underruns} requests"),
            ]
        rows += [("Failed", f"{count} x {cause}") for cause, count in self.failures.items()]
        return "\n".join(f"{name:<15}{value}" for name, value in rows)


def summarize(outcomes: Sequence[RequestResult], duration_s: float) -> BenchReport:
    completed = [outcome for outcome in outcomes if outcome.failure is None]
    tokens = sum(result.text_chunks if result.output_tokens is None else result.output_tokens for result in completed)
    audio_s = sum(duration for result in completed for _, duration in result.audio)
    gaps = [underruns(result.audio) for result in completed]
    return BenchReport(
        requests=len(outcomes),
        completed=len(completed),
        failures=dict(Counter(result.failure for result in outcomes if result.failure).most_common()),
        duration_s=duration_s,
        requests_per_s=len(completed) / duration_s,
        prompt_tokens=sum(result.prompt_tokens or 0 for result in completed),
        output_tokens=tokens,
        output_tokens_per_s=tokens / duration_s,
        tokens_estimated=any(result.output_tokens is None and result.text_chunks for result in completed),
        first_token_s=Latency.of([result.first_token_s for result in completed if result.first_token_s is not None]),
        first_audio_s=Latency.of([result.audio[0][0] for result in completed if result.audio]),
        audio_s=audio_s,
        audio_s_per_s=audio_s / duration_s,
        underruns=sum(map(len, gaps)),
        underrun_s=math.fsum(map(sum, gaps)),
        requests_with_underruns=sum(map(bool, gaps)),
    )
