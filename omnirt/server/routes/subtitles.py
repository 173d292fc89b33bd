"""Renders transcript segments as SRT or WebVTT cues of at most two short lines and a few seconds."""

import html
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise

import budoux
import regex
from rich.cells import cell_len

from omnirt.protocol.outputs import Segment

_LINE_WIDTH, _MAX_CUE_S = 42, 7.0
_PAUSE_S = 1.5  # A silence this long ends a cue.
_MIN_CUE_S = 0.1

# The cost of each kind of line break. A break at the very edge of a text costs `_IMBALANCE` more than a central one.
_SENTENCE, _CLAUSE, _WORD, _SYLLABLE, _ANYWHERE = 0, 2, 5, 20, 100
_IMBALANCE = 8
_UNSPACED = regex.compile(r"[\p{lb=ID}\p{lb=SA}\p{lb=CJ}\p{Tibetan}\p{ea=F}。、]")
_NO_START = regex.compile(
    r"[\p{lb=CL}\p{lb=CP}\p{lb=EX}\p{lb=IS}\p{lb=NS}\p{lb=CJ}\p{lb=BA}\p{lb=PO}\p{Pf}\p{M}ะาๆະາໆ]"
)
_NO_END = regex.compile(r"[\p{lb=OP}\p{lb=PR}\p{Pi}\p{Logical_Order_Exception}]")
_SENTENCE_END = regex.compile(r"""\p{Sentence_Terminal}[\p{Pe}\p{Pf}"']* ?$""")
_CLAUSE_END = regex.compile(r"""[\p{Terminal_Punctuation}—…][\p{Pe}\p{Pf}"']* ?$""")
_PHRASE_MODELS = {
    "chinese": budoux.load_default_simplified_chinese_parser,
    "cantonese": budoux.load_default_traditional_chinese_parser,
    "japanese": budoux.load_default_japanese_parser,
    "thai": budoux.load_default_thai_parser,
}


@dataclass(frozen=True, slots=True)
class SubtitleCue:
    start: float
    end: float
    lines: list[str]


def render(segments: Sequence[Segment], vtt: bool) -> str:
    def timestamp(seconds: float) -> str:
        minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}".replace(".", "." if vtt else ",")

    def escape(lines: list[str]) -> str:
        text = "\n".join(lines)
        return html.escape(text, quote=False) if vtt else re.sub("-+>", "->", text)  # SRT has no escapes.

    blocks = [
        f"{timestamp(cue.start)} --> {timestamp(cue.end)}\n{escape(cue.lines)}\n\n" for cue in split_into_cues(segments)
    ]
    return "WEBVTT\n\n" + "".join(blocks) if vtt else "".join(f"{n}\n{block}" for n, block in enumerate(blocks, 1))


def split_into_cues(segments: Sequence[Segment]) -> Iterator[SubtitleCue]:
    """Yield cues in order and without overlap."""
    end = 0.0
    for segment in segments:
        layout = _SegmentLayout(segment)
        for cue in layout.split(0, len(layout.text)) if layout.text else ():
            start = max(cue.start, end)
            end = min(max(cue.end, start + _MIN_CUE_S), start + _MAX_CUE_S)
            yield SubtitleCue(start, end, cue.lines)


class _SegmentLayout:
    """One segment's text, with the time of each character and the cost of a break before it."""

    def __init__(self, segment: Segment) -> None:
        self.text = " ".join(segment.text.split())  # An empty line would end the cue.
        self._times = _character_times(self.text, segment)
        self._costs = _break_costs(self.text, segment.language)
        # Chinese and Japanese characters take two columns.
        self._columns = [0, *accumulate(max(1, cell_len(character)) for character in self.text)]

    def split(self, left: int, right: int) -> Iterator[SubtitleCue]:
        """Split `text[left:right]` at its cheapest break, recursively, until each part fits a cue."""
        right -= self.text[right - 1] == " "
        start, end = self._times[left][0], self._times[right - 1][1]
        breaks = [at for at in range(left + 1, right) if at in self._costs]
        words = [at for at in breaks if self._costs[at] < _ANYWHERE]
        pauses = [at for at in words if self._times[at][0] - self._times[at - 1][1] >= _PAUSE_S]
        lines = self._fit_lines(left, right, words) or (None if words else self._fit_lines(left, right, breaks))
        if lines and not pauses and (end - start <= _MAX_CUE_S or not words):
            yield SubtitleCue(start, end, lines)
        else:
            at = self._cheapest_break(left, right, pauses or words or breaks)
            yield from self.split(left, at)
            yield from self.split(at, right)

    def _fit_lines(self, left: int, right: int, breaks: list[int]) -> list[str] | None:
        if self._width(left, right) <= _LINE_WIDTH:
            return [self.text[left:right]]
        fitting = [at for at in breaks if max(self._width(left, at), self._width(at, right)) <= _LINE_WIDTH]
        if not fitting:
            return None
        at = self._cheapest_break(left, right, fitting)
        return [self.text[left:at].rstrip(), self.text[at:right]]

    def _cheapest_break(self, left: int, right: int, breaks: list[int]) -> int:
        def cost(at: int) -> float:
            imbalance = abs(self._width(left, at) - self._width(at, right)) / self._width(left, right)
            return self._costs[at] + _IMBALANCE * imbalance**2

        return min(breaks, key=cost)

    def _width(self, left: int, right: int) -> int:
        return self._columns[right - (self.text[right - 1] == " ")] - self._columns[left]


def _character_times(text: str, segment: Segment) -> list[tuple[float, float]]:
    """Divide each word's time evenly among its characters, or the segment's time if it has no word times."""
    times: list[tuple[float, float]] = []
    for word in segment.words:
        spelling = " ".join(word.word.split())
        if (at := text.find(spelling, len(times))) >= 0:
            last = times[-1][1] if times else word.start
            times += [(last, last)] * (at - len(times)) + _divide_time(word.start, word.end, len(spelling))
    start = times[-1][1] if times else segment.start
    return times + _divide_time(start, max(start, segment.end), len(text) - len(times))


def _divide_time(start: float, end: float, count: int) -> list[tuple[float, float]]:
    return list(pairwise(start + (end - start) * n / max(count, 1) for n in range(count + 1)))


def _break_costs(text: str, language: str) -> dict[int, int]:
    phrases = set(accumulate(map(len, _phrase_parser(language).parse(text)))) if language in _PHRASE_MODELS else set()
    costs: dict[int, int] = {}
    for grapheme in regex.finditer(r"\X", text):
        at = grapheme.start()
        # Piled-up accents can be wider than a line.
        costs |= dict.fromkeys(range(at + _LINE_WIDTH // 2, grapheme.end()), _ANYWHERE)
        if not at or text[at] == " ":
            continue
        before, spaced = text[max(0, at - 4) : at], text[at - 1] == " "
        if _NO_START.match(text[at]) or _NO_END.match(before.rstrip()[-1]):
            costs[at] = _ANYWHERE - spaced
        elif not (spaced or _UNSPACED.search(text, at - 1, at + 1)):
            costs[at] = _ANYWHERE
        elif _SENTENCE_END.search(before):
            costs[at] = _SENTENCE
        elif _CLAUSE_END.search(before):
            costs[at] = _CLAUSE
        else:
            costs[at] = _WORD if spaced or at in phrases else _SYLLABLE
    return costs


@cache
def _phrase_parser(language: str) -> budoux.Parser:
    return _PHRASE_MODELS[language]()
