"""Turns the sampled tokens of one answer into output items and decides where it ends, for any engine."""

from collections.abc import Callable, Collection, Sequence

from omnirt.protocol.outputs import EndReason, Logprob, OutputItem, ReasoningDelta, TextDelta, ToolCallDelta
from omnirt.protocol.sampling import SamplingParams
from omnirt.text.detokenizer import Detokenizer, TokenTexts
from omnirt.text.reasoning import ReasoningParser
from omnirt.text.tool_parser import ToolCallParser


def resolve_end_tokens(params: SamplingParams, eos_tokens: Collection[int]) -> frozenset[int]:
    """Return the tokens that end a request's answers, given the model's own."""
    return frozenset([*params.stop_token_ids, *(() if params.ignore_eos else eos_tokens)])


class OutputProcessor:
    """Passes decoded text through the reasoning parser, the tool call parser and the stop strings, in that order."""

    __slots__ = ("_detokenizer", "_end_tokens", "_limit", "_params", "_reasoning", "_tool_parser", "length", "stopped")

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        params: SamplingParams,
        end_tokens: Collection[int],
        token_texts: TokenTexts = (),
    ) -> None:
        self.length = 0
        self.stopped = False  # the last token ended the answer, and so stays out of the history
        self._params, self._limit = params, params.max_tokens or 0
        self._end_tokens = end_tokens
        self._detokenizer = Detokenizer(decode, params.stop, token_texts)
        self._reasoning = ReasoningParser(params.reasoning) if params.reasoning else None
        constraint = params.constraint
        self._tool_parser = ToolCallParser(constraint) if constraint and (constraint.calls or constraint.json) else None

    def push(self, token: int, logprob: Logprob | None) -> tuple[list[OutputItem], EndReason | None]:
        """Add a sampled token. Return its output items, and the reason if it ends the answer."""
        self.length += 1
        if token in self._end_tokens:
            self.stopped = True
            text, reasoning = self._flush_parsers()
            truncated = self._tool_parser and self._tool_parser.in_call
            return [TextDelta(text, token), *reasoning], "length" if truncated else "stop"
        text = self._params.special_tags.get(token) or self._detokenizer.decode_token(token)
        reasoning = []
        if self._reasoning:
            reasoning_text, text = self._reasoning.push(text)
            reasoning = [] if reasoning_text is None else [ReasoningDelta(reasoning_text)]
            if self._reasoning.finished:
                self._reasoning = None
        calls: Sequence[ToolCallDelta] = ()
        if self._tool_parser:
            text, calls = self._tool_parser.push(text)
            if self._tool_parser.has_refused:
                self.stopped = True
                return [TextDelta(self._flush_parsers()[0], token, logprob)], "stop"
        if self._params.stop:
            text = self._detokenizer.release(text, may_stop=self.length > self._params.min_tokens)
            if self._detokenizer.stopped:
                self.stopped = True
                return [TextDelta(text, token, logprob), *reasoning], "stop"
        if calls:
            text += self._detokenizer.flush()
        if self.length == self._limit:
            held_text, rest = self._flush_parsers()
            joined = [ReasoningDelta("".join(piece.text for piece in (*reasoning, *rest)))] if rest else reasoning
            return [TextDelta(text + held_text, token, logprob), *joined, *calls], "length"
        return [TextDelta(text, token, logprob), *reasoning, *calls], None

    def flush(self) -> list[OutputItem]:
        """Return the text still held back, when something other than a token ends the answer."""
        text, reasoning = self._flush_parsers()
        return [TextDelta(text, None)] if text else [*reasoning]

    def _flush_parsers(self) -> tuple[str, list[ReasoningDelta]]:
        reasoning_text, text = self._reasoning.flush() if self._reasoning else (None, "")
        if self._tool_parser:
            text = self._tool_parser.push(text)[0] + self._tool_parser.flush()
        text = self._detokenizer.release(text) + self._detokenizer.flush()
        return text, [ReasoningDelta(reasoning_text)] if reasoning_text else []
