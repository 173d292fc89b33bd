"""Who has the floor in a call: what each token that the thinker draws means for its unit, its turn and the talker."""

from collections.abc import Callable

import torch
from torch import Tensor

from omnirt.models.minicpm_o.config import Token
from omnirt.protocol.stage import OutputItem, StageMetadata, TextDelta, TokenInputs
from omnirt.runner.interfaces import StepOutput
from omnirt.text.detokenizer import Detokenizer

UNIT_TOKENS = 20  # with the one that ends them
_TERMINATORS = (Token.LISTEN, Token.CHUNK_EOS, Token.CHUNK_TTS_EOS)


class Floor:
    def __init__(self, decode: Callable[[list[int]], str], listens: int) -> None:
        self._decode, self._words = decode, Detokenizer(decode)
        self._listens = listens  # units that are still to be listened to, whatever they hold
        self._open = False  # the thinker has begun a turn, and not ended it
        self._turn, self._voicing = 0, False  # the talker's turn, and whether it has had any of it
        self._interruptions = 0
        self._said: list[int] = []  # in this unit
        self._states: list[Tensor] = []  # for all of them but the first, which the talker does not get
        self._unfed: list[int] = []

    @property
    def forced(self) -> int | None:
        """The next token, if it is not drawn."""
        if self._listens and not self._said:
            return Token.LISTEN
        return Token.CHUNK_EOS if len(self._said) == UNIT_TOKENS - 1 else None

    def take_unfed(self) -> list[int]:
        """What closes the last unit. Nothing is drawn from those rows, so they share the next unit's pass."""
        unfed, self._unfed = self._unfed, []
        return unfed

    def interrupt(self) -> None:
        self._listens, self._interruptions = max(self._listens, 1), self._interruptions + 1
        self._turn, self._voicing = self._turn + self._voicing, False

    def advance(self, token: int, state: Tensor) -> StepOutput:
        """`state`, [width], is the normalised one of the row that `token` was drawn from."""
        if len(self._said) > 1:
            self._states.append(state)
        if self._listens:
            self._listens -= 1
            return self._end([Token.TURN_EOS] * self._open + [Token.LISTEN], [])
        if token == Token.LISTEN and self._open:
            token = Token.TTS_BOS
        if token in _TERMINATORS:
            return self._end([token], self._cues(token, state), self._open)
        items: list[OutputItem] = [TextDelta(self._words.push(token), token)] if self._said else []
        self._said.append(token)
        self._open = token != Token.TURN_EOS
        return StepOutput(items, generated=1, feed=TokenInputs([token]))

    def _cues(self, terminator: int, like: Tensor) -> list[OutputItem]:
        tokens, ends = self._said[1:], bool(self._said) and not self._open
        # After a turn's last words the makers let a listen skip the talker. Here those words are spoken.
        if terminator == Token.LISTEN and not (ends and (tokens or self._voicing)):
            return []
        states = torch.stack(self._states) if tokens else like.new_empty(0, len(like))
        place = {"turn": self._turn, "turn_end": ends, "interruptions": self._interruptions}
        self._turn, self._voicing = self._turn + ends, not ends
        return [StageMetadata({"tokens": tokens, "states": states, **place})]

    def _end(self, closing: list[int], cues: list[OutputItem], goes_on: bool = False) -> StepOutput:
        self._unfed, self._said, self._states, self._open = [*closing, Token.END_UNIT], [], [], goes_on
        if not goes_on:
            self._words = Detokenizer(self._decode)
        return StepOutput(cues, generated=1, end="length" if goes_on else "stop")
