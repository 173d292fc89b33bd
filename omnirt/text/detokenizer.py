"""Incremental detokenization: turns tokens into whole characters as they arrive, and finds stop strings."""

import re
from collections.abc import Callable, Sequence
from functools import cache

from tokenizers import Tokenizer, decoders

_INCOMPLETE = "\ufffd"

TokenTexts = Sequence[str | None]


def decode_vocabulary(tokenizer: Tokenizer) -> TokenTexts:
    """Return each token's text, or None for part of a character. Empty unless the tokenizer is byte-level."""
    if not isinstance(tokenizer.decoder, decoders.ByteLevel):
        return ()
    texts = (tokenizer.decode([token_id]) for token_id in range(tokenizer.get_vocab_size()))
    return [None if _INCOMPLETE in text else text for text in texts]


def token_bytes(tokenizer: Tokenizer, token_id: int) -> bytes:
    """Return a token's UTF-8 bytes, which may be only part of a character."""
    piece: str = tokenizer.id_to_token(token_id) or ""
    if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(byte[1])
    text: str = tokenizer.decode([token_id], skip_special_tokens=False)
    if _INCOMPLETE in text and _unicode_to_byte().keys() >= set(piece):
        return bytes(_unicode_to_byte()[character] for character in piece)
    return (piece.replace("▁", " ") if "▁" in piece else text).encode()


@cache
def _unicode_to_byte() -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}


class Detokenizer:
    """Decodes one answer token by token, holding back text that may turn out to be a stop string.

    `tokenizers.decoders.DecodeStream` takes 0.57 µs a token of English where the `decode_vocabulary` table takes 0.09
    µs, and it delays the whole characters of a token that ends in a partial one.
    """

    __slots__ = ("_buffer", "_decode", "_prefix_tokens", "_read_offset", "_stop", "_token_texts", "_window", "stopped")

    def __init__(
        self, decode: Callable[[list[int]], str], stop: Sequence[str] = (), token_texts: TokenTexts = ()
    ) -> None:
        self.stopped = False
        self._decode, self._token_texts = decode, token_texts
        self._stop = [string for string in stop if string]
        # A token's text depends on the one before it, so the window starts with tokens that are already decoded.
        self._window: list[int] = []
        self._prefix_tokens = 0  # how many such tokens
        self._read_offset = 0  # characters of the window's text that have been returned
        self._buffer = ""

    def push(self, token_id: int, may_stop: bool = True) -> str:
        """Add a token, and return the text that can be sent."""
        return self.release(self.decode_token(token_id), may_stop)

    def release(self, text: str, may_stop: bool = True) -> str:
        """Add decoded text, and return as much as is certain to come before any stop string."""
        text = self._buffer + text
        if not self._stop:
            return text
        if may_stop and (found := [at for string in self._stop if (at := text.find(string)) >= 0]):
            self.stopped, self._buffer = True, ""
            return text[: min(found)]
        starts = range(max(0, len(text) - max(map(len, self._stop)) + 1), len(text))
        cut = next((at for at in starts if self._could_stop(text[at:])), len(text))
        self._buffer = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """Return the text held back as the possible start of a stop string. A partial character is dropped."""
        text, self._buffer = self._buffer, ""
        return text

    def decode_token(self, token_id: int) -> str:
        """Add a token and return the characters that it completes, without checking stop strings."""
        if not self._window and token_id < len(self._token_texts) and (text := self._token_texts[token_id]) is not None:
            return text
        self._window.append(token_id)
        text = self._decode(self._window)
        complete = text.rstrip(_INCOMPLETE)
        new_text = complete[self._read_offset :]
        if new_text and complete == text:
            del self._window[: None if self._token_texts else self._prefix_tokens]
            self._prefix_tokens = len(self._window)
            self._read_offset = len(self._decode(self._window))
        else:
            self._read_offset += len(new_text)
        return new_text

    def _could_stop(self, tail: str) -> bool:
        return any(string != tail and string.startswith(tail) for string in self._stop)
