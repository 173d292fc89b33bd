"""The edge from the thinker to the talker: the user's turns once, then the answer's tokens as they come."""

from collections.abc import Callable, Sequence

import msgspec
from msgspec.structs import replace
from torch import Tensor

from omnirt.errors import EngineError
from omnirt.models.qwen3_omni.taps import Awaited
from omnirt.protocol.stage import (
    Append,
    HiddenStates,
    OutputItem,
    ReasoningDelta,
    ReplacePrompt,
    Snapshot,
    StageMetadata,
    TextDelta,
    TokenInputs,
    ToolCallDelta,
    Update,
)
from omnirt.runner.input_processor import StageInputProcessor


class _Answer(msgspec.Struct):
    """The thinker's cue, and what has come since."""

    prompt: TokenInputs  # the talker's, whose media have no data unless the thinker had kept it
    end_tokens: list[int]
    guarded: bool  # a token, or its end, may turn out to be part of a stop string or a call
    states: list[Tensor] = []
    held: list[int] = []  # tokens that the talker has yet to get
    shown: str = ""  # as much of their text as the caller has
    begun: bool = False
    calling: bool = False


class WordsEdge(StageInputProcessor):
    def __init__(self, speaker: int, decode: Callable[[list[int]], str], encode: Callable[[str], list[int]]) -> None:
        self._speaker, self._decode, self._encode = speaker, decode, encode
        self._answer: _Answer | None = None

    def push(self, items: Sequence[OutputItem]) -> list[Update]:
        tokens: list[int] = []
        for item in items:
            if isinstance(item, StageMetadata):
                self._answer = msgspec.convert(item.payload, _Answer)
            elif (answer := self._answer) is None:
                raise EngineError("the thinker's answer came without its prompt")
            elif isinstance(item, HiddenStates):
                answer.states.append(item.states)
            elif isinstance(item, ReasoningDelta):
                tokens, answer.held = [], []  # No token of the answer comes before it.
            elif isinstance(item, ToolCallDelta):
                tokens += self._rest(answer)
                answer.calling = True
            elif isinstance(item, TextDelta) and not answer.calling:
                if item.token_id is not None and item.token_id not in answer.end_tokens:
                    answer.held.append(item.token_id)
                if not answer.guarded:
                    tokens, answer.held = tokens + answer.held, []
                elif item.text:
                    answer.shown += item.text
                    tokens += self._shown_tokens(answer)
        return self._say(self._answer, tokens) if self._answer else []

    def end(self) -> list[Update]:
        answer, self._answer = self._answer, None
        if answer is None:
            return []
        updates = self._say(answer, self._rest(answer))
        return [*updates, Snapshot({"complete": True})] if answer.begun else []

    def reset(self) -> list[Update]:
        self._answer = None
        return [ReplacePrompt()]

    def _shown_tokens(self, answer: _Answer) -> list[int]:
        """Take those whose text the caller has in full."""
        if not self._decode(answer.held).startswith(answer.shown):  # Text was left out, as around a JSON value.
            shown, answer.shown, answer.held = answer.shown, "", []
            return self._encode(shown)
        for count in range(len(answer.held), 0, -1):
            if answer.shown.startswith(text := self._decode(tokens := answer.held[:count])):
                answer.shown, answer.held = answer.shown[len(text) :], answer.held[count:]
                return tokens
        return []

    def _rest(self, answer: _Answer) -> list[int]:
        """Take the start of a token in which a stop string or a call begins, as tokens of its own."""
        shown, answer.shown, answer.held = answer.shown.rstrip(), "", []
        return self._encode(shown) if shown else []

    def _say(self, answer: _Answer, tokens: list[int]) -> list[Update]:
        if not tokens:
            return []
        return [Snapshot({"tokens": tokens}) if answer.begun else self._begin(answer, tokens)]

    def _begin(self, answer: _Answer, tokens: list[int]) -> Append:
        awaited = Awaited(answer.prompt)
        came = {whole[0].offset: whole[1] for part in answer.states if (whole := awaited.add(part))}
        media = [item if len(item.data) else replace(item, data=came[item.offset]) for item in answer.prompt.media]
        answer.states, answer.begun = [], True
        return Append(TokenInputs(answer.prompt.token_ids, media), {"tokens": tokens, "speaker": self._speaker})
