"""Which tokens of an answer are spoken: those whose text the caller has been given as the answer."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from omnirt.models.minicpm_o.config import Token
from omnirt.protocol.stage import OutputItem, ReasoningDelta, StageMetadata, TextDelta
from omnirt.text.detokenizer import Detokenizer


@dataclass(slots=True)
class _Word:
    token: int
    letters: int  # Whitespace is not counted, since a call or a schema may drop some.
    aloud: bool
    state: Tensor | None = None  # [1, width], once the token has been fed


class Spoken:
    """Text that may yet become a stop string or a call is held back, and so its tokens wait here."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._detokenizer = Detokenizer(decode)
        self._waiting: deque[_Word] = deque()
        self._due: list[_Word] = []
        self._shown = 0  # letters that the caller has, beyond those of the words that no longer wait

    @property
    def owed(self) -> bool:
        """Whether a token is to be spoken that has yet to be fed."""
        return any(word.state is None for word in self._due)

    def drawn(self, token: int) -> None:
        letters = _letters(self._detokenizer.characters(token))
        self._waiting.append(_Word(token, letters, aloud=token != Token.TTS_BOS))

    def shown(self, items: Sequence[OutputItem]) -> None:
        if any(isinstance(item, ReasoningDelta) for item in items):
            self._waiting.clear()
        self._shown += sum(_letters(item.text) for item in items if isinstance(item, TextDelta))
        # A token without letters, such as a space or a character's first bytes, goes with the next that has some.
        while (last := next((word for word in self._waiting if word.letters), None)) and last.letters <= self._shown:
            self._shown -= last.letters
            while (word := self._waiting.popleft()) is not last:
                self._due += [word] if word.aloud and last.aloud else []
            self._due += [last] if last.aloud else []

    def fed(self, state: Tensor) -> None:
        """`state` is the thinker's for the last token drawn."""
        if words := self._waiting or self._due:
            words[-1].state = state

    def cues(self) -> list[OutputItem]:
        cues: list[OutputItem] = [cue(word.token, word.state) for word in self._due if word.state is not None]
        del self._due[: len(cues)]
        return cues


def cue(token: int, state: Tensor) -> StageMetadata:
    return StageMetadata({"tokens": [token], "states": state})


def _letters(text: str) -> int:
    return sum(not character.isspace() for character in text)
