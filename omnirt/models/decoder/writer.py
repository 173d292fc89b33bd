"""One answer's tokens as items, and where it ends, whichever engine draws them."""

from collections.abc import Callable, Collection, Sequence

from omnirt.models.decoder.calls import CallParser
from omnirt.runtime.detokenizer import Detokenizer, Spellings
from omnirt.runtime.messages import EndReason, Item, Logprob, SamplingParams, Text, ToolCall


class Writer:
    __slots__ = ("_detokenizer", "_end_tokens", "_limit", "_marks", "_params", "_parser", "length", "stopped")

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        params: SamplingParams,
        end_tokens: Collection[int],
        spellings: Spellings = (),
    ) -> None:
        self.length = 0
        self.stopped = False  # by its last token, which is therefore no part of the history
        self._params, self._limit = params, params.max_tokens or 0
        self._end_tokens = end_tokens
        self._detokenizer = Detokenizer(decode, params.stop, spellings)
        self._marks = params.constraint.marks if params.constraint else {}
        self._parser = CallParser(params.constraint) if params.constraint else None

    def push(self, token: int, logprob: Logprob | None) -> tuple[list[Item], EndReason | None]:
        self.length += 1
        if token in self._end_tokens:
            self.stopped = True
            return [Text(self._held(), token)], "length" if self._parser and self._parser.in_call else "stop"
        calls: Sequence[ToolCall] = ()
        if self._parser:
            text, calls = self._parser.push(self._marks.get(token) or self._detokenizer.characters(token))
        else:
            text = self._detokenizer.characters(token)
        if self._params.stop:
            text = self._detokenizer.release(text, may_stop=self.length > self._params.min_tokens)
            if self._detokenizer.stopped:
                self.stopped = True
                return [Text(text, token, logprob)], "stop"
        if calls:
            text += self._detokenizer.flush()
        if self.length == self._limit:
            return [Text(text + self._held(), token, logprob), *calls], "length"
        return [Text(text, token, logprob), *calls], None

    def flush(self) -> list[Item]:
        """What is held back, when something else ends the answer."""
        return [Text(held, None)] if (held := self._held()) else []

    def _held(self) -> str:
        text = self._detokenizer.release(self._parser.flush()) if self._parser else ""
        return text + self._detokenizer.flush()
