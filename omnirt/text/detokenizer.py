"""Turns tokens into text as they come, in whole characters, and finds stop strings."""

from collections.abc import Callable, Sequence

from tokenizers import Tokenizer, decoders

_INCOMPLETE = "\ufffd"

TokenTexts = Sequence[str | None]


def decode_vocabulary(tokenizer: Tokenizer) -> TokenTexts:
    """Each token's text, or None if it splits a character. Empty where that depends on the tokens around it."""
    if not isinstance(tokenizer.decoder, decoders.ByteLevel):
        return ()
    texts = (tokenizer.decode([token_id]) for token_id in range(tokenizer.get_vocab_size()))
    return [None if _INCOMPLETE in text else text for text in texts]


class Detokenizer:
    __slots__ = ("_context", "_decode", "_held", "_read", "_spellings", "_stop", "_window", "stopped")

    def __init__(
        self, decode: Callable[[list[int]], str], stop: Sequence[str] = (), spellings: TokenTexts = ()
    ) -> None:
        self.stopped = False
        self._decode, self._spellings = decode, spellings
        self._stop = [string for string in stop if string]
        # A token's text depends on the one before it, so the window starts with tokens whose text is already out.
        self._window: list[int] = []
        self._context = 0
        self._read = 0
        self._held = ""

    def push(self, token_id: int, may_stop: bool = True) -> str:
        """The text that is now certain."""
        return self.release(self.characters(token_id), may_stop)

    def release(self, text: str, may_stop: bool = True) -> str:
        """As much of the text so far as is certain to come before any stop string."""
        text = self._held + text
        if not self._stop:
            return text
        if may_stop and (found := [at for string in self._stop if (at := text.find(string)) >= 0]):
            self.stopped, self._held = True, ""
            return text[: min(found)]
        starts = range(max(0, len(text) - max(map(len, self._stop)) + 1), len(text))
        cut = next((at for at in starts if self._could_stop(text[at:])), len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """What was held back as the possible start of a stop string. Half a character is never let out."""
        held, self._held = self._held, ""
        return held

    def characters(self, token_id: int) -> str:
        """Those that this token completes."""
        if not self._window and token_id < len(self._spellings) and (text := self._spellings[token_id]) is not None:
            return text
        self._window.append(token_id)
        text = self._decode(self._window)
        whole = text.rstrip(_INCOMPLETE)
        fresh = whole[self._read :]
        if fresh and whole == text:
            del self._window[: None if self._spellings else self._context]
            self._context = len(self._window)
            self._read = len(self._decode(self._window))
        else:
            self._read += len(fresh)
        return fresh

    def _could_stop(self, tail: str) -> bool:
        return any(string != tail and string.startswith(tail) for string in self._stop)
