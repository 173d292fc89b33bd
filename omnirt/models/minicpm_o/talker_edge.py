"""The edge from the thinker to the talker: conditions, which are tokens with the thinker's states for them."""

import secrets
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import torch
from torch import Tensor

from omnirt.errors import EngineError
from omnirt.protocol.stage import Append, MultiModalItem, OutputItem, ReplacePrompt, StageMetadata, TokenInputs, Update
from omnirt.runner.input_processor import StageInputProcessor

GROUP = 10  # tokens of one condition in turn mode


@dataclass(frozen=True, slots=True)
class Alphabet:
    """The ids of the talker's rows. Codes come first, so that a drawn code is its own row, and text after them."""

    codes: int
    text_end: int
    audio_start: int

    def condition(self, tokens: Sequence[int], states: Tensor, ends_text: bool = False) -> TokenInputs:
        marks = [self.text_end, self.audio_start] if ends_text else [self.audio_start]
        # To hash the states would wait for their device. Under a key of their own, only a replay finds their KV.
        media = [MultiModalItem(states, secrets.token_bytes(16), length=len(tokens))] if tokens else []
        return TokenInputs([self.codes + token for token in (*tokens, *marks)], media)


class _Spoken(msgspec.Struct):
    tokens: list[int]
    states: Tensor  # [tokens, width]
    turn: int = 0
    turn_end: bool = False
    interruptions: int | None = None  # of a call, that the thinker had reached when it wrote this

    def __post_init__(self) -> None:
        if len(self.tokens) != len(self.states):
            raise EngineError(f"the thinker gave {len(self.states)} states for {len(self.tokens)} tokens")


class _ConditionEdge(StageInputProcessor):
    def __init__(self, alphabet: Alphabet) -> None:
        self._alphabet = alphabet

    def push(self, items: Sequence[OutputItem]) -> list[Update]:
        cues = [msgspec.convert(item.payload, _Spoken) for item in items if isinstance(item, StageMetadata)]
        return [update for cue in cues for update in self._take(cue)]

    @abstractmethod
    def _take(self, spoken: _Spoken) -> list[Update]: ...


class AnswerEdge(_ConditionEdge):
    """Turn mode. A group waits for the token after it, since the last group must say that it is the last."""

    def __init__(self, alphabet: Alphabet) -> None:
        super().__init__(alphabet)
        self._tokens: list[int] = []
        self._states: list[Tensor] = []

    def end(self) -> list[Update]:
        return [self._group(last=True)] if self._tokens else []

    def reset(self) -> list[Update]:
        self._tokens, self._states = [], []
        return [ReplacePrompt()]

    def _take(self, spoken: _Spoken) -> list[Update]:
        self._tokens += spoken.tokens
        self._states += spoken.states.unbind()
        return [self._group(last=False) for _ in range((len(self._tokens) - 1) // GROUP)]

    def _group(self, last: bool) -> Append:
        rows = self._alphabet.condition(self._tokens[:GROUP], torch.stack(self._states[:GROUP]), ends_text=last)
        del self._tokens[:GROUP], self._states[:GROUP]
        # An answer's length is known to nobody beforehand, and all of it must be spoken.
        return Append(rows, {"last": last, "rollover": True})


class UnitEdge(_ConditionEdge):
    """Duplex. Each turn begins with one `ReplacePrompt`, so the talker's epochs run ahead of the thinker's."""

    def __init__(self, alphabet: Alphabet, rollover: bool) -> None:
        super().__init__(alphabet)
        self._rollover = rollover
        self._open: int | None = None  # the turn that the talker is in the middle of
        self._interruptions = 0

    def reset(self) -> list[Update]:
        """In a call, only an interruption begins a new epoch in the thinker."""
        self._open, self._interruptions = None, self._interruptions + 1
        return [ReplacePrompt(keeps_turns=True)]

    def _take(self, spoken: _Spoken) -> list[Update]:
        if spoken.interruptions is not None and spoken.interruptions < self._interruptions:
            return []  # The thinker first ends the units that it has, and they belong to the turn that was cut off.
        payload = {"duplex": True, "turn": spoken.turn, "last": spoken.turn_end, "rollover": self._rollover}
        if spoken.turn != self._open and spoken.turn_end and not spoken.tokens:
            cut_off, self._open = self._open is not None, None
            return [ReplacePrompt(payload=payload) if cut_off else Append(payload=payload)]
        update = Append if spoken.turn == self._open else ReplacePrompt
        self._open = None if spoken.turn_end else spoken.turn
        return [update(self._alphabet.condition(spoken.tokens, spoken.states), payload)]
