"""Keeps control tokens that appear in a caller's text from becoming control tokens of the prompt.

A chat template joins, cuts and quotes its input, so searching the input for whole tokens is not enough. Instead the
template is rendered a second time, with substitutes for the characters that start or end a control token. Any control
token in that rendering is the template's own.

transformers' `sanitize_control_tokens` falls short: it skips keys, and misses a token that the template completes.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, Self

from omnirt.errors import InvalidRequestError
from omnirt.text.prompt_tokenizer import PromptTokenizer, trie_pattern
from omnirt.text.reasoning import find_reasoning_end_tags
from omnirt.text.tool_parser import TOOL_CALL_START

# Rare ideographs have no case, and unlike private-use characters they pass through `repr` as they are.
_SUBSTITUTES = range(0x20000, 0x2A6D7)
_ESCAPED_SUBSTITUTE = re.compile(r"\\ud8[4-6][0-9a-f]\\ud[c-f][0-9a-f]{2}")  # as `json.dumps` escapes one
# Templates look these up, so they stay as they are even if a control token has the same name.
_SCHEMA_KEYS = {"type", "function", "name", "description", "parameters", "properties", "required", "items", "arguments"}


class TrustedText(str):
    """Text that omnirt adds to a message. Control tokens in it stay control tokens."""

    __slots__ = ()


class JoinedText(str):
    """A concatenation that remembers which of its pieces are `TrustedText`, which `+` and `str.join` would forget."""

    pieces: tuple[str, ...]

    def __new__(cls, *pieces: str) -> Self:
        joined = super().__new__(cls, "".join(pieces))
        joined.pieces = pieces
        return joined


class Mask:
    """A filter on a caller's values before they reach the template. This base class changes nothing."""

    def text(self, text: str, role: str = "") -> str:
        return text

    def data(self, value: Any) -> Any:
        return value


class ControlTokenGuard:
    """Finds the control tokens that one chat template wrote into a rendered prompt."""

    def __init__(self, tokenizer: PromptTokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        tokens = tokenizer.control_tokens
        # For each tag that ends a reasoning block: whether the template searches messages for it.
        self.reasoning_ends = {
            end: f"'{end}'" in template or f'"{end}"' in template for end in find_reasoning_end_tags(tokens)
        }
        self.delimiters = {char for token in tokens for char in (token[0], token[-1]) if not char.isalnum()}
        words = [token for token in tokens if token[0].isalnum() or token[-1].isalnum()]
        self.words = re.compile(trie_pattern(words)) if words else None  # tokens that lack a delimiter at one end
        self.names = {_strip_brackets(token) for token in tokens} - _SCHEMA_KEYS - {""}

    def parse(self, text: str, render: Callable[[Mask], str]) -> list[str | int]:
        """Split `text`, the result of `render(Mask())`, into plain text and the template's own control tokens."""
        mask = _SubstitutionMask(self, text)
        masked = self._tokenizer.parse(render(mask))
        restored = [mask.restore(piece) if isinstance(piece, str) else piece for piece in masked]
        restored_text = self._tokenizer.text(restored)
        if restored_text == text:
            return restored
        # The template acted on a masked character. Keep its result unless that changes the control tokens.
        prompt = self._tokenizer.parse(text)
        harmless = _control_ids(prompt) == _control_ids(restored) == _control_ids(self._tokenizer.parse(restored_text))
        return prompt if harmless else restored


class _SubstitutionMask(Mask):
    """Replaces the characters that could form a control token, and restores them after rendering."""

    def __init__(self, guard: ControlTokenGuard, rendered: str) -> None:
        self._guard, self._rendered = guard, rendered
        self._substitutes: dict[str, str] = {}

    def text(self, text: str, role: str = "") -> str:
        masked = self._mask(text)
        if role != "assistant" or masked.startswith(TOOL_CALL_START):
            return masked
        # The model wrote the tags around its reasoning, and templates search for them to drop earlier reasoning.
        for end, is_searched in self._guard.reasoning_ends.items():
            start = end.replace("/", "")
            if opened := masked.lstrip().startswith(self._mask(start)):
                masked = masked.replace(self._mask(start), start, 1)
            if opened or is_searched:  # The prompt may have opened it.
                masked = masked.replace(self._mask(end), end, 1)
        return masked

    def data(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {
                self._mask_key(key): (self._mask_key if key == "name" else self.data)(item)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.data(item) for item in value]
        return self._mask(value) if isinstance(value, str) else value

    def restore(self, text: str) -> str:
        for character, substitute in self._substitutes.items():
            text = text.replace(substitute, character).replace(_json_escape(substitute), _json_escape(character))
        return text

    def _mask_key(self, key: Any) -> Any:
        """Mask a key or a name, which some templates write as a tag and so complete to a control token."""
        if isinstance(key, str) and _strip_brackets(key) in self._guard.names:
            return "".join(map(self._substitute, key))
        return self.data(key)

    def _mask(self, text: str) -> str:
        if isinstance(text, TrustedText):
            return text
        if isinstance(text, JoinedText):
            return "".join(map(self._mask, text.pieces))
        if words := self._guard.words:
            text = words.sub(lambda word: "".join(map(self._substitute, word[0])), text)
        for delimiter in self._guard.delimiters:
            if delimiter in text:
                text = text.replace(delimiter, self._substitute(delimiter))
        return text

    def _substitute(self, character: str) -> str:
        if character not in self._substitutes:
            if (substitute := next(self._unused_substitutes, None)) is None:
                cause = "the text holds nearly every character of CJK Extension B; send it in parts"
                raise InvalidRequestError(cause, "messages")
            self._substitutes[character] = substitute
        return self._substitutes[character]

    @cached_property
    def _unused_substitutes(self) -> Iterator[str]:
        used = set() if self._rendered.isascii() else set(self._rendered)
        used |= {json.loads(f'"{escape}"') for escape in set(_ESCAPED_SUBSTITUTE.findall(self._rendered))}
        return (character for character in map(chr, _SUBSTITUTES) if character not in used)


def _strip_brackets(token: str) -> str:
    """Return a token without its brackets: `im_end` for `<|im_end|>`."""
    return token.strip("<>[]|｜/")


def _control_ids(prompt: list[str | int]) -> list[int]:
    return [piece for piece in prompt if isinstance(piece, int)]


def _json_escape(character: str) -> str:
    return json.dumps(character)[1:-1]
