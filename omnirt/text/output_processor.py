"""One answer's tokens as items, and where it ends, whichever engine draws them."""

from collections.abc import Callable, Collection, Sequence

from omnirt.protocol.stage import (
    EndReason,
    Logprob,
    OutputItem,
    ReasoningDelta,
    SamplingParams,
    TextDelta,
    ToolCallDelta,
)
from omnirt.text.detokenizer import Detokenizer, TokenTexts
from omnirt.text.reasoning import ReasoningParser
from omnirt.text.tool_parser import ToolCallParser


class OutputProcessor:
    """Text passes the reasoning parser, the call parser and the stop strings, in that order."""

    __slots__ = ("_calls", "_detokenizer", "_end_tokens", "_limit", "_params", "_reasoning", "length", "stopped")

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        params: SamplingParams,
        end_tokens: Collection[int],
        spellings: TokenTexts = (),
    ) -> None:
        self.length = 0
        self.stopped = False  # by its last token, which is therefore no part of the history
        self._params, self._limit = params, params.max_tokens or 0
        self._end_tokens = end_tokens
        self._detokenizer = Detokenizer(decode, params.stop, spellings)
        self._reasoning = ReasoningParser(params.reasoning) if params.reasoning else None
        constraint = params.constraint
        self._calls = ToolCallParser(constraint) if constraint and (constraint.calls or constraint.json) else None

    def push(self, token: int, logprob: Logprob | None) -> tuple[list[OutputItem], EndReason | None]:
        self.length += 1
        if token in self._end_tokens:
            self.stopped = True
            text, reasoning = self._held()
            return [TextDelta(text, token), *reasoning], "length" if self._calls and self._calls.in_call else "stop"
        text = self._params.special_tags.get(token) or self._detokenizer.characters(token)
        reasoning = []
        if self._reasoning:
            thought, text = self._reasoning.push(text)
            reasoning = [] if thought is None else [ReasoningDelta(thought)]
            if self._reasoning.finished:
                self._reasoning = None
        calls: Sequence[ToolCallDelta] = ()
        if self._calls:
            text, calls = self._calls.push(text)
            if self._calls.has_refused:
                self.stopped = True
                return [TextDelta(self._held()[0], token, logprob)], "stop"
        if self._params.stop:
            text = self._detokenizer.release(text, may_stop=self.length > self._params.min_tokens)
            if self._detokenizer.stopped:
                self.stopped = True
                return [TextDelta(text, token, logprob), *reasoning], "stop"
        if calls:
            text += self._detokenizer.flush()
        if self.length == self._limit:
            held, rest = self._held()
            joined = [ReasoningDelta("".join(piece.text for piece in (*reasoning, *rest)))] if rest else reasoning
            return [TextDelta(text + held, token, logprob), *joined, *calls], "length"
        return [TextDelta(text, token, logprob), *reasoning, *calls], None

    def flush(self) -> list[OutputItem]:
        """What is held back, when something else ends the answer."""
        text, reasoning = self._held()
        return [TextDelta(text, None)] if text else [*reasoning]

    def _held(self) -> tuple[str, list[ReasoningDelta]]:
        thought, text = self._reasoning.flush() if self._reasoning else (None, "")
        if self._calls:
            text = self._calls.push(text)[0] + self._calls.flush()
        text = self._detokenizer.release(text) + self._detokenizer.flush()
        return text, [ReasoningDelta(thought)] if thought else []
