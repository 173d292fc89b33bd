"""The input processor of a TTS stage: cuts streaming text into clauses, and removes their markup."""

from collections.abc import Sequence

from msgspec import Struct

from omnirt.protocol.outputs import OutputItem, TextDelta
from omnirt.protocol.payload import Payload, to_payload
from omnirt.protocol.stage import ReplacePrompt, Snapshot, Update
from omnirt.runner.input_processor import StageInputProcessor
from omnirt.text.segmenter import CONTEXT_CHARS, GAP, MIN_CLAUSE_BYTES, is_between_plain_words, is_boundary
from omnirt.text.speech_cleanup import NO_PRONUNCIATIONS, Pronunciations, without_markup

# Sizes are in UTF-8 bytes, which track speaking time across scripts better than characters do. The first piece is
# short, so that audio starts soon. Later ones may be longer, since more audio is buffered while they are synthesised.
_FULL_CLAUSE_BYTES = 80
_FIRST_LIMIT_BYTES, _FULL_LIMIT_BYTES = 44, 240
_MAX_PIECE_CHARACTERS = 300


class TextPiece(Struct, frozen=True):
    """The fields that `SpeechInputProcessor` adds to a TTS stage's options."""

    text: str = ""
    text_end: int | None = None  # where the piece ends in the turn's text, in characters


class SpeechInputProcessor(StageInputProcessor):
    """Sends each piece of text as a `Snapshot` that holds the fields of `options` and of a `TextPiece`."""

    def __init__(
        self, options: Payload, pronunciations: Pronunciations = NO_PRONUNCIATIONS, language: str | None = None
    ) -> None:
        self.options = dict(options)
        self._pronunciations, self._language = pronunciations, language
        self._clear()

    def push(self, items: Sequence[OutputItem]) -> list[Update]:
        return self.write("".join(item.text for item in items if isinstance(item, TextDelta)))

    def write(self, text: str) -> list[Update]:
        """Add text, and return the updates for the pieces that it completes."""
        self._buffer += text
        self._received_characters += len(text)
        updates = []
        while cut := self._next_cut():
            updates += self._take_piece(*cut)
        return updates

    def end(self) -> list[Update]:
        updates = self._take_piece(len(self._buffer), "")
        self._clear()
        return updates

    def reset(self) -> list[Update]:
        self._clear()
        return [ReplacePrompt()]

    def piece_sizes(self) -> tuple[int, int]:
        """The sizes in bytes from which the next piece may end at a clause, and at any word."""
        clause_bytes = min(_FULL_CLAUSE_BYTES, max(MIN_CLAUSE_BYTES, self._sent_bytes))
        return clause_bytes, min(_FULL_LIMIT_BYTES, _FIRST_LIMIT_BYTES + 3 * self._sent_bytes)

    def clean(self, text: str) -> str:
        """Remove what should not be spoken from a piece."""
        return without_markup(text)

    def make_updates(self, text: str, text_end: int) -> list[Update]:
        """Build the stage's input for a cleaned piece."""
        return [Snapshot({**self.options, **to_payload(TextPiece(text, text_end))})]

    def _clear(self) -> None:
        self._buffer = ""
        self._sent_bytes = self._received_characters = 0

    def _next_cut(self) -> tuple[int, str] | None:
        """The next piece's length, and a suffix that keeps a cut in mid-clause from sounding like a full stop."""
        text = self._buffer = self._buffer.lstrip()
        clause_bytes, limit_bytes = self.piece_sizes()
        gaps = list(GAP.finditer(text, 0, _MAX_PIECE_CHARACTERS))
        for gap in gaps:
            before, after = text[: gap.start()], text[gap.end() : gap.end() + CONTEXT_CHARS]
            if self._pronunciations.may_continue(before):
                continue
            size = len(before.encode())
            ends_here = is_boundary(before, gap[0], after, self._language, size >= clause_bytes)
            if ends_here is None:  # More text is needed to tell.
                return None
            if ends_here:
                return gap.end(), ""
            if size >= limit_bytes and is_between_plain_words(before, after):
                return gap.end(), "," if before[-1].isalnum() else ""
        if len(text) <= _MAX_PIECE_CHARACTERS:
            return None
        plain = [gap for gap in gaps if is_between_plain_words(text[: gap.start()], text[gap.end()])]
        between_letters = [gap for gap in gaps if text[gap.start() - 1].isalpha() and text[gap.end()].isalpha()]
        best = plain or between_letters or gaps
        return (best[-1].end() if best else _MAX_PIECE_CHARACTERS), ""

    def _take_piece(self, length: int, suffix: str) -> list[Update]:
        piece = self.clean(self._buffer[:length])
        self._buffer = self._buffer[length:]
        if not any(character.isalnum() for character in piece):
            return []
        self._sent_bytes += len(piece.encode())
        return self.make_updates(piece + suffix, self._received_characters - len(self._buffer))
