"""The tags that mark a model's reasoning, and the streaming parser that separates reasoning from the answer."""

import re
from collections.abc import Callable, Iterable

from omnirt.protocol.sampling import END_THINK, THINK, ReasoningFormat

REASONING_TAGS = (
    (THINK, END_THINK),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("<thought>", "</thought>"),
)
_END_TAG = re.compile(r"[<\[]/(?:\w+:)?think(?:ing)?[>\]]", re.IGNORECASE)


def find_reasoning_end_tags(tokens: Iterable[str]) -> set[str]:
    """Return the usual end tag, and each of `tokens` that is a variant of it."""
    return {END_THINK, *filter(_END_TAG.fullmatch, tokens)}


class ReasoningParser:
    """Splits a leading reasoning block off an answer that arrives in arbitrary pieces.

    The tags and the whitespace around them belong to neither part. `_state` is the method that handles the buffer next.
    """

    def __init__(self, reasoning_format: ReasoningFormat) -> None:
        self._format = reasoning_format
        self._state: Callable[[], None] = self._before_block if reasoning_format.state != "open" else self._block_start
        self._buffer = self._reasoning = self._answer = ""

    @property
    def finished(self) -> bool:
        """Whether all further text belongs to the answer."""
        return self._state == self._in_answer

    def push(self, text: str) -> tuple[str | None, str]:
        """Add text. Return the new reasoning (None outside the block) and the new text of the answer."""
        inside = self._state in (self._block_start, self._in_block)
        self._buffer += text
        state = None
        while state != self._state:
            state = self._state
            inside |= state == self._block_start
            state()
        return self._take(inside or state == self._after_block)

    def flush(self) -> tuple[str | None, str]:
        """Return what was held back as the possible start of a tag, in the same form as `push`."""
        buffered, self._buffer = self._buffer, ""
        if self._state == self._before_block:
            return None, buffered
        return (buffered.rstrip() or None), ""

    def _take(self, inside: bool) -> tuple[str | None, str]:
        parts = self._reasoning if inside else None, self._answer
        self._reasoning = self._answer = ""
        return parts

    def _before_block(self) -> None:
        text = self._buffer.lstrip()
        if text.startswith(self._format.start):
            self._buffer, self._state = text.removeprefix(self._format.start), self._block_start
        elif not self._format.start.startswith(text):
            self._state = self._in_answer

    def _block_start(self) -> None:
        """Skip the start tag, which a model may repeat although its prompt ends with it."""
        self._buffer = self._buffer.lstrip().removeprefix(self._format.start).lstrip()
        if not self._format.start.startswith(self._buffer):
            self._state = self._in_block

    def _in_block(self) -> None:
        reasoning, end, rest = self._buffer.partition(self._format.end)
        if end:
            self._reasoning, self._buffer, self._state = reasoning.rstrip(), rest, self._after_block
        else:
            self._reasoning = reasoning[: find_partial_tag(reasoning, self._format.end)].rstrip()
            self._buffer = reasoning[len(self._reasoning) :]

    def _after_block(self) -> None:
        self._buffer = self._buffer.lstrip()
        if self._buffer:
            self._state = self._in_answer

    def _in_answer(self) -> None:
        self._answer, self._buffer = self._buffer, ""


def find_partial_tag(text: str, tag: str) -> int:
    """Return the index where `text` ends in a prefix of `tag`, or its length if it does not."""
    at = text.rfind(tag[0])
    return at if at >= 0 and tag.startswith(text[at:]) else len(text)
