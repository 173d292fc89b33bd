"""Tells the control tokens that a chat template writes from those that a caller's text spells.

A template joins, cuts and quotes what it is given, so whole tokens cannot be looked for beforehand. Instead it is
rendered again with other characters in place of those that begin or end a control token. The tokens left are its own.

transformers' `sanitize_control_tokens` does not do: it skips keys, and misses a token that the template completes.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, Self

from omnirt.errors import InvalidRequestError
from omnirt.protocol.stage import END_THINK
from omnirt.text.prompt_tokenizer import PromptTokenizer, any_of
from omnirt.text.tool_parser import CALL

# Rare ideographs have no case, and unlike private-use characters they pass through `repr` as they are.
_SUBSTITUTES = range(0x20000, 0x2A6D7)
_ESCAPED_SUBSTITUTE = re.compile(r"\\ud8[4-6][0-9a-f]\\ud[c-f][0-9a-f]{2}")  # as JSON in ASCII has it
_END_OF_THOUGHT = re.compile(r"[<\[]/(?:\w+:)?think(?:ing)?[>\]]", re.IGNORECASE)  # also `</seed:think>`, `[/THINK]`
# Templates look these up, so they stay as they are even if a control token has the same name.
_SCHEMA_KEYS = {"type", "function", "name", "description", "parameters", "properties", "required", "items", "arguments"}


class Trusted(str):
    """Text that omnirt adds to a message. Its control tokens are meant."""

    __slots__ = ()


class Joined(str):
    """A text that remembers which of its pieces are `Trusted`. Any other way to join them makes all of it plain."""

    pieces: tuple[str, ...]

    def __new__(cls, *pieces: str) -> Self:
        joined = super().__new__(cls, "".join(pieces))
        joined.pieces = pieces
        return joined


class Mask:
    """What a caller's values pass through on their way to the template. This one changes nothing."""

    def text(self, text: str, role: str = "") -> str:
        return text

    def data(self, value: Any) -> Any:
        return value


class TemplateRenderer:
    def __init__(self, tokenizer: PromptTokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        tokens = tokenizer.control_tokens
        ends = {END_THINK, *(token for token in tokens if _END_OF_THOUGHT.fullmatch(token))}
        # By the tag that ends a thought: whether the template looks for it.
        self.thoughts = {end: f"'{end}'" in template or f'"{end}"' in template for end in ends}
        self.edges = {edge for token in tokens for edge in (token[0], token[-1]) if not edge.isalnum()}
        words = [token for token in tokens if token[0].isalnum() or token[-1].isalnum()]
        self.words = re.compile(any_of(words)) if words else None
        self.names = {_name(token) for token in tokens} - _SCHEMA_KEYS - {""}

    def prompt(self, text: str, render: Callable[[Mask], str]) -> list[str | int]:
        """`text` is what `render` gives when nothing is masked."""
        mask = _Substitution(self, text)
        masked = self._tokenizer.parse(render(mask))
        restored = [mask.restore(piece) if isinstance(piece, str) else piece for piece in masked]
        shown = self._tokenizer.text(restored)
        if shown == text:
            return restored
        # The template acted on a masked character. Unless that was part of a control token, it has its way.
        prompt = self._tokenizer.parse(text)
        harmless = _controls(prompt) == _controls(restored) == _controls(self._tokenizer.parse(shown))
        return prompt if harmless else restored


class _Substitution(Mask):
    def __init__(self, renderer: TemplateRenderer, rendered: str) -> None:
        self._renderer, self._rendered = renderer, rendered
        self._substitutes: dict[str, str] = {}

    def text(self, text: str, role: str = "") -> str:
        masked = self._masked(text)
        if role != "assistant" or masked.startswith(CALL):
            return masked
        # The model wrote the tags around its thought, and templates look for them to drop an earlier one.
        for end, sought in self._renderer.thoughts.items():
            start = end.replace("/", "")
            if opened := masked.lstrip().startswith(self._masked(start)):
                masked = masked.replace(self._masked(start), start, 1)
            if opened or sought:  # The prompt may have opened it.
                masked = masked.replace(self._masked(end), end, 1)
        return masked

    def data(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._key(key): (self._key if key == "name" else self.data)(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.data(item) for item in value]
        return self._masked(value) if isinstance(value, str) else value

    def restore(self, text: str) -> str:
        for character, substitute in self._substitutes.items():
            text = text.replace(substitute, character).replace(_in_ascii(substitute), _in_ascii(character))
        return text

    def _key(self, key: Any) -> Any:
        """Some templates write a key or a name as a tag, and so supply both ends of a token."""
        if isinstance(key, str) and _name(key) in self._renderer.names:
            return "".join(map(self._substitute, key))
        return self.data(key)

    def _masked(self, text: str) -> str:
        if isinstance(text, Trusted):
            return text
        if isinstance(text, Joined):
            return "".join(map(self._masked, text.pieces))
        if words := self._renderer.words:
            text = words.sub(lambda word: "".join(map(self._substitute, word[0])), text)
        for edge in self._renderer.edges:
            if edge in text:
                text = text.replace(edge, self._substitute(edge))
        return text

    def _substitute(self, character: str) -> str:
        if character not in self._substitutes:
            if (substitute := next(self._unused, None)) is None:
                cause = "the text holds nearly every character of CJK Extension B; send it in parts"
                raise InvalidRequestError(cause, "messages")
            self._substitutes[character] = substitute
        return self._substitutes[character]

    @cached_property
    def _unused(self) -> Iterator[str]:
        used = set() if self._rendered.isascii() else set(self._rendered)
        used |= {json.loads(f'"{escape}"') for escape in set(_ESCAPED_SUBSTITUTE.findall(self._rendered))}
        return (character for character in map(chr, _SUBSTITUTES) if character not in used)


def _name(token: str) -> str:
    """`im_end` of `<|im_end|>`."""
    return token.strip("<>[]|｜/")


def _controls(prompt: list[str | int]) -> list[int]:
    return [piece for piece in prompt if isinstance(piece, int)]


def _in_ascii(character: str) -> str:
    return json.dumps(character)[1:-1]
