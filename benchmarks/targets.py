"""Holds each row's figures to its targets."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

from benchmarks.peers import OURS

Figures = Mapping[str, Any]


@dataclass(frozen=True)
class Verdict:
    measure: str
    unit: str
    sides: dict[str, float]
    ratio: float | None  # None where there is nothing to compare with
    target: str
    met: bool | None  # None where there is no target, or no peer to hold it to
    comparison: bool = False  # The ratio is omnirt's lead over the best of the others.


def _compare(measure: str, unit: str, sides: dict[str, float], lead: float, holds: bool = True) -> Verdict:
    """`lead` is the least ratio that meets the target, and `holds` its other conditions."""
    ours, theirs = sides[OURS], [figure for side, figure in sides.items() if side != OURS]
    target = "ahead" if lead == 1 else f"{lead:g} or more"
    if not theirs:
        return Verdict(measure, unit, sides, None, target, None, comparison=True)
    ratio = min(theirs) / ours if unit in ("s", "ms") else ours / max(theirs)
    return Verdict(measure, unit, sides, ratio, target, ratio >= lead and holds, comparison=True)


def _medians(figures: Figures, key: str) -> dict[str, float]:
    return {side: median(each[key] for each in rounds) for side, rounds in figures["rounds"].items()}


def _text(
    title: str, figures: Figures, *, lead: float, first_token: float | None = None, share: float | None = None
) -> Iterator[Verdict]:
    rates = _medians(figures, "tokens_per_s")
    yield _compare(title, "tokens/s", rates, lead)
    if "read_bytes_per_s" in figures:
        rate = median(figures["read_bytes_per_s"])
        limit = rate / figures["weight_bytes"]
        sides, reached = {OURS: rates[OURS], f"the limit at {rate / 1e9:.1f} GB/s": limit}, rates[OURS] / limit
        target, met = ("", None) if share is None else (f"{share:g} or more", reached >= share)
        yield Verdict(f"{title}: share of memory's limit", "tokens/s", sides, reached, target, met)
    if first_token is not None:
        yield _compare(f"{title}: first token", "ms", _medians(figures, "first_token_ms"), first_token)


def _perplexity(figures: Figures) -> Iterator[Verdict]:
    ratio = figures["int8"] / figures["bfloat16"]
    sides = {OURS: figures["int8"], "bfloat16": figures["bfloat16"]}
    yield Verdict("int8 weights", "perplexity", sides, ratio, "1.02 or less", ratio <= 1.02)


def _transcription(figures: Figures) -> Iterator[Verdict]:
    seconds = {side: each["seconds"] for side, each in figures["sides"].items()}
    errors = {side: 100 * each["word_error_rate"] for side, each in figures["sides"].items()}
    as_good = errors[OURS] <= errors[min(seconds.keys() - {OURS}, key=seconds.__getitem__)]
    title = f"Transcription, {figures['clips']} clips at once"
    yield _compare(title, "s", seconds, 2, as_good)
    yield Verdict(f"{title}: word errors", "%", errors, None, "no more than the faster", as_good)


def _first_audio(figures: Figures) -> Iterator[Verdict]:
    sides = {OURS: figures["first_audio_s"], "the libraries in turn": figures["libraries_first_audio_s"]}
    yield _compare("Spoken question to first audio", "s", sides, 6)
    ready_s = figures["ready_s"]
    yield Verdict("The cascade ready to serve", "s", {OURS: ready_s}, None, "under 10 s", ready_s < 10)


def _callers(figures: Figures) -> Iterator[Verdict]:
    """Either target will do. Where a search ran out of time, what it left open counts against omnirt."""
    held, ceiling, dropped = figures["by_deadline"]["held"], figures["ceiling"], figures["first_come"]["dropped"]
    theirs = dropped - 1 if dropped else int(ceiling)
    title, sides = "Voice callers held", {OURS: held, "first come, first served": theirs}
    ratio = held / theirs if theirs else None
    yield Verdict(
        title, "callers", sides, ratio, "2 or more, or the next row", held >= max(1, 2 * theirs), comparison=True
    )
    sides, share = {OURS: held, "the cascade unpaced": ceiling}, held / ceiling
    yield Verdict(f"{title}: share of the limit", "callers", sides, share, "0.9 or more", share >= 0.9)


def _host(figures: Figures) -> Iterator[Verdict]:
    few, many = figures["Step at 64, ms"], figures["Step at 512, ms"]
    yield Verdict("The host's step, 64 streams", "ms", {OURS: few}, None, "under 0.5 ms", few < 0.5)
    sides = {OURS: many, "64 streams": few}
    yield Verdict("The host's step, 512 streams", "ms", sides, many / few, "8 or less", many <= 8 * few)


_JUDGES: dict[str, Callable[[Figures], Iterator[Verdict]]] = {
    "text-1": partial(_text, "Text, 1 stream", lead=1.4, first_token=1, share=0.7),
    "text-16": partial(_text, "Text, 16 streams", lead=2, first_token=1),
    "long": partial(_text, "2,000-token context, 8 streams", lead=1),
    "int8": partial(_text, "int8 against Q8_0, 1 stream", lead=1.4),
    "perplexity": _perplexity,
    "large-1": partial(_text, "Random 1.5B model, 1 stream", lead=1),
    "large-16": partial(_text, "Random 1.5B model, 16 streams", lead=1),
    "transcription": _transcription,
    "first-audio": _first_audio,
    "callers": _callers,
    "host": _host,
}
ROWS = tuple(_JUDGES)


def judge(rows: Mapping[str, Figures]) -> list[Verdict]:
    return [verdict for name in ROWS if name in rows for verdict in _JUDGES[name](rows[name]["figures"])]
