"""Feeds the talker from the thinker: the user's turns once, then the answer's tokens as they are sampled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace
from torch import Tensor

from omnirt.errors import EngineError
from omnirt.models.qwen3_omni.talker.model import TalkerInput
from omnirt.models.qwen3_omni.thinker.model import HiddenStateCollector, TalkerHandoff
from omnirt.protocol.outputs import HiddenStates, OutputItem, ReasoningDelta, StageMetadata, TextDelta, ToolCallDelta
from omnirt.protocol.payload import from_payload, to_payload
from omnirt.protocol.stage import Append, ReplacePrompt, Snapshot, Update
from omnirt.runner.input_processor import StageInputProcessor


@dataclass(slots=True)
class _AnswerState:
    handoff: TalkerHandoff
    hidden_states: list[Tensor] = field(default_factory=list)
    pending_tokens: list[int] = field(default_factory=list)  # not yet sent to the talker
    returned_text: str = ""  # as much of their text as the client has received
    prompt_sent: bool = False
    in_tool_call: bool = False


class TalkerInputProcessor(StageInputProcessor):
    """Passes on exactly the text that the client receives: no reasoning, tool call or stop string is spoken."""

    def __init__(self, speaker: int, decode: Callable[[list[int]], str], encode: Callable[[str], list[int]]) -> None:
        self._speaker, self._decode, self._encode = speaker, decode, encode
        self._answer: _AnswerState | None = None

    def push(self, items: Sequence[OutputItem]) -> list[Update]:
        tokens: list[int] = []
        for item in items:
            if isinstance(item, StageMetadata):
                self._answer = _AnswerState(from_payload(item.payload, TalkerHandoff))
            elif (answer := self._answer) is None:
                raise EngineError("the thinker's answer came without its prompt")
            elif isinstance(item, HiddenStates):
                answer.hidden_states.append(item.states)
            elif isinstance(item, ReasoningDelta):
                tokens, answer.pending_tokens = [], []  # Reasoning comes first, so all tokens so far belong to it.
            elif isinstance(item, ToolCallDelta):
                tokens += self._flush(answer)
                answer.in_tool_call = True
            elif isinstance(item, TextDelta) and not answer.in_tool_call:
                if item.token_id is not None and item.token_id not in answer.handoff.end_tokens:
                    answer.pending_tokens.append(item.token_id)
                if not answer.handoff.may_withhold_text:
                    tokens += answer.pending_tokens
                    answer.pending_tokens = []
                elif item.text:
                    answer.returned_text += item.text
                    tokens += self._take_returned_tokens(answer)
        return self._send(self._answer, tokens) if self._answer else []

    def end(self) -> list[Update]:
        answer, self._answer = self._answer, None
        if answer is None:
            return []
        updates = self._send(answer, self._flush(answer))
        return [*updates, Snapshot(to_payload(TalkerInput(complete=True)))] if answer.prompt_sent else []

    def reset(self) -> list[Update]:
        self._answer = None
        return [ReplacePrompt()]

    def _take_returned_tokens(self, answer: _AnswerState) -> list[int]:
        """Take the pending tokens whose text the client has in full."""
        pending, returned = answer.pending_tokens, answer.returned_text
        if not self._decode(pending).startswith(returned):  # Text was left out, as around a JSON value.
            answer.pending_tokens, answer.returned_text = [], ""
            return self._encode(returned)
        for count in range(len(pending), 0, -1):
            text = self._decode(pending[:count])
            if returned.startswith(text):
                answer.pending_tokens, answer.returned_text = pending[count:], returned[len(text) :]
                return pending[:count]
        return []

    def _flush(self, answer: _AnswerState) -> list[int]:
        """A stop string or tool call may begin inside a token. Tokenize anew the part that comes before it."""
        text = answer.returned_text.rstrip()
        answer.pending_tokens, answer.returned_text = [], ""
        return self._encode(text) if text else []

    def _send(self, answer: _AnswerState, tokens: list[int]) -> list[Update]:
        if not tokens:
            return []
        if answer.prompt_sent:
            return [Snapshot(to_payload(TalkerInput(tokens)))]
        prompt = answer.handoff.prompt
        collector = HiddenStateCollector(prompt)
        filled = {item.offset: item for states in answer.hidden_states if (item := collector.add(states))}
        media = [item if len(item.data) else filled[item.offset] for item in prompt.media]
        answer.hidden_states, answer.prompt_sent = [], True
        return [Append(replace(prompt, media=media), to_payload(TalkerInput(tokens, speaker=self._speaker)))]
