"""The edge from text to speech: cuts text into clauses as it is written, and takes the markup out of each."""

from collections.abc import Sequence
from typing import Literal

from omnirt.protocol.stage import OutputItem, Payload, ReplacePrompt, Snapshot, TextDelta, Update
from omnirt.runner.input_processor import StageInputProcessor
from omnirt.text.markup import without_markup
from omnirt.text.pronunciations import NO_PRONUNCIATIONS, Pronunciations
from omnirt.text.segmenter import CONTEXT, GAP, is_between_plain_words, is_end

# Sizes are in UTF-8 bytes, which follow speaking time across scripts better than characters do. The first piece is
# short, so that sound starts soon; each later one may be longer, since more sound is playing while it is made.
_FIRST_CLAUSE, _FULL_CLAUSE = 10, 80
_FIRST_LIMIT, _FULL_LIMIT = 44, 240
_UNBROKEN = 300  # characters

Granularity = Literal["none", "sentence", "clause"]


class SentenceSplitter:
    """Whole sentences or clauses, as they were written, from text that arrives in pieces."""

    def __init__(self, granularity: Granularity, language: str | None = None) -> None:
        self._granularity, self._language = granularity, language
        self.held = ""
        self._searched = 0

    def write(self, text: str) -> list[str]:
        self.held = held = (self.held + text).lstrip()
        if self._granularity == "none":
            return []
        start, searched, pieces = 0, len(held.rstrip()), []
        for gap in GAP.finditer(held, self._searched):
            before, after = held[max(start, gap.start() - CONTEXT) : gap.start()], held[gap.end() : gap.end() + CONTEXT]
            clauses = self._granularity == "clause" and len(before.encode()) >= _FIRST_CLAUSE
            if (verdict := is_end(before, gap[0], after, self._language, clauses)) is None:
                searched = gap.start()
                break
            if verdict:
                pieces.append(held[start : gap.start()])
                start = gap.end()
        self.held, self._searched = held[start:], searched - start
        return pieces

    def end(self) -> list[str]:
        pieces = [*self.write(" "), self.held.strip()]  # The space completes the last word.
        self.held, self._searched = "", 0
        return [piece for piece in pieces if piece]


class SpeechInputProcessor(StageInputProcessor):
    """Each piece goes on as a snapshot of `options`, with its `text` and its `text_end`."""

    def __init__(
        self, options: Payload, pronunciations: Pronunciations = NO_PRONUNCIATIONS, language: str | None = None
    ) -> None:
        self.options, self._pronunciations, self._language = options, pronunciations, language
        self._text = ""
        self._spoken = self._written = 0

    def push(self, items: Sequence[OutputItem]) -> list[Update]:
        return self.write("".join(item.text for item in items if isinstance(item, TextDelta)))

    def write(self, text: str) -> list[Update]:
        self._text += text
        self._written += len(text)
        updates = []
        while cut := self._next_cut():
            updates += self._say(*cut)
        return updates

    def end(self) -> list[Update]:
        updates = self._say(len(self._text), "")
        self._text, self._spoken, self._written = "", 0, 0
        return updates

    def reset(self) -> list[Update]:
        self._text, self._spoken, self._written = "", 0, 0
        return [ReplacePrompt()]

    def sizes(self) -> tuple[int, int]:
        """From how many bytes the next piece may end with a clause, and from how many with any word."""
        clause = min(_FULL_CLAUSE, max(_FIRST_CLAUSE, self._spoken))
        return clause, min(_FULL_LIMIT, _FIRST_LIMIT + 3 * self._spoken)

    def clean(self, text: str) -> str:
        return without_markup(text)

    def updates(self, text: str, text_end: int) -> list[Update]:
        return [Snapshot(self.options | {"text": text, "text_end": text_end})]

    def _next_cut(self) -> tuple[int, str] | None:
        """Where the next piece ends, and what to add so that a cut in mid-clause does not sound like a full stop."""
        text = self._text = self._text.lstrip()
        clause, limit = self.sizes()
        gaps = list(GAP.finditer(text, 0, _UNBROKEN))
        for gap in gaps:
            before, after = text[: gap.start()], text[gap.end() : gap.end() + CONTEXT]
            if self._pronunciations.may_continue(before):
                continue
            size = len(before.encode())
            if (verdict := is_end(before, gap[0], after, self._language, size >= clause)) is None:
                return None
            if verdict:
                return gap.end(), ""
            if size >= limit and is_between_plain_words(before, after):
                return gap.end(), "," if before[-1].isalnum() else ""
        if len(text) <= _UNBROKEN:
            return None
        plain = [gap for gap in gaps if is_between_plain_words(text[: gap.start()], text[gap.end()])]
        before_a_word = [gap for gap in gaps if text[gap.start() - 1].isalpha() and text[gap.end()].isalpha()]
        return (last[-1].end() if (last := plain or before_a_word or gaps) else _UNBROKEN), ""

    def _say(self, length: int, suffix: str) -> list[Update]:
        piece, self._text = self.clean(self._text[:length]), self._text[length:]
        if not any(character.isalnum() for character in piece):
            return []
        self._spoken += len(piece.encode())
        return self.updates(piece + suffix, self._written - len(self._text))
