"""One answer's tokens as items, and where it ends, whichever engine draws them."""

from collections.abc import Callable, Collection, Sequence

from omnirt.models.decoder.calls import CallParser
from omnirt.runtime.detokenizer import Detokenizer, Spell
from omnirt.runtime.messages import EndReason, Item, Logprob, SamplingParams, Text, ToolCall


class Writer:
    __slots__ = ("_detokenizer", "_end_tokens", "_marks", "_params", "_parser", "length", "stopped")

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        params: SamplingParams,
        end_tokens: Collection[int],
        spell: Spell | None = None,
    ) -> None:
        self.length = 0
        self.stopped = False  # by its last token, which is therefore no part of the history
        self._params = params
        self._end_tokens = end_tokens
        self._detokenizer = Detokenizer(decode, params.stop, spell)
        self._marks = params.constraint.marks if params.constraint else {}
        self._parser = CallParser(params.constraint) if params.constraint else None

    def push(self, token: int, logprob: Logprob | None) -> tuple[list[Item], EndReason | None]:
        detokenizer, parser = self._detokenizer, self._parser
        self.length += 1
        if token in self._end_tokens:
            self.stopped = True
            return [Text(self._held(), token)], "length" if parser and parser.in_call else "stop"
        calls: Sequence[ToolCall] = ()
        if parser:
            text, calls = parser.push(self._marks.get(token) or detokenizer.characters(token))
        else:
            text = detokenizer.characters(token)
        if self._params.stop:
            text = detokenizer.release(text, may_stop=self.length > self._params.min_tokens)
            if detokenizer.stopped:
                self.stopped = True
                return [Text(text, token, logprob)], "stop"
        if calls:
            text += detokenizer.flush()
        if self.length == self._params.max_tokens:
            return [Text(text + self._held(), token, logprob), *calls], "length"
        return [Text(text, token, logprob), *calls], None

    def flush(self) -> list[Item]:
        """What is held back, when something else ends the answer."""
        return [Text(held, None)] if (held := self._held()) else []

    def _held(self) -> str:
        text = self._detokenizer.release(self._parser.flush()) if self._parser else ""
        return text + self._detokenizer.flush()
