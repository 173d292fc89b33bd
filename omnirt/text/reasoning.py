"""Separates a model's reasoning from its answer. Every family and both engines use this parser."""

from collections.abc import Callable

from omnirt.protocol.stage import END_THINK, THINK, ReasoningFormat

REASONING_TAGS = (
    (THINK, END_THINK),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("<thought>", "</thought>"),
)


class ReasoningParser:
    """Takes a block of reasoning off the start of an answer, however the text is cut into pieces.

    The tags and the whitespace around them belong to neither part.
    """

    def __init__(self, form: ReasoningFormat) -> None:
        self._form = form
        self._state: Callable[[], None] = self._before if form.state != "open" else self._opening
        self._held = self._reasoning = self._answer = ""

    @property
    def finished(self) -> bool:
        """All further text is the answer's."""
        return self._state == self._answering

    def push(self, text: str) -> tuple[str | None, str]:
        """The reasoning, which is None for a piece outside the block, and the answer's text."""
        inside = self._state in (self._opening, self._inside)
        self._held += text
        state = None
        while state != self._state:
            state = self._state
            inside |= state == self._opening
            state()
        return self._take(inside or state == self._after)

    def flush(self) -> tuple[str | None, str]:
        """What was held back as the possible start of a tag."""
        held, self._held = self._held, ""
        if self._state == self._before:
            return None, held
        return (held.rstrip() or None), ""

    def _take(self, inside: bool) -> tuple[str | None, str]:
        taken, self._reasoning, self._answer = (self._reasoning if inside else None, self._answer), "", ""
        return taken

    def _before(self) -> None:
        text = self._held.lstrip()
        if text.startswith(self._form.start):
            self._held, self._state = text.removeprefix(self._form.start), self._opening
        elif not self._form.start.startswith(text):
            self._state = self._answering

    def _opening(self) -> None:
        """A model may repeat the tag that its prompt ends with."""
        self._held = self._held.lstrip().removeprefix(self._form.start).lstrip()
        if not self._form.start.startswith(self._held):
            self._state = self._inside

    def _inside(self) -> None:
        reasoning, end, rest = self._held.partition(self._form.end)
        if end:
            self._reasoning, self._held, self._state = reasoning.rstrip(), rest, self._after
        else:
            self._reasoning = reasoning[: before_partial(reasoning, self._form.end)].rstrip()
            self._held = reasoning[len(self._reasoning) :]

    def _after(self) -> None:
        self._held = self._held.lstrip()
        if self._held:
            self._state = self._answering

    def _answering(self) -> None:
        self._answer, self._held = self._held, ""


def before_partial(text: str, tag: str) -> int:
    """Where the end of `text` may be the beginning of `tag`."""
    at = text.rfind(tag[0])
    return at if at >= 0 and tag.startswith(text[at:]) else len(text)
