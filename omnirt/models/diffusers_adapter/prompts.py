"""A prompt as each text encoder's tokens. The front end makes them, so that one too long is refused at once."""

from collections.abc import Callable
from typing import Any

from omnirt.errors import InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.diffusers_adapter.families import Reader
from omnirt.models.diffusers_adapter.inputs import Tokens
from omnirt.models.diffusers_adapter.layout import Layout
from omnirt.text.prompt_tokenizer import PromptTokenizer


class _ReaderTokenizer:
    def __init__(self, tokenizer: Any, template: str) -> None:
        backend, self._template = tokenizer.backend_tokenizer, template
        self.pad: int = tokenizer.pad_token_id
        # Without a chat template, an added token that is not special is a word for users: a textual inversion's.
        words = [token.content for token in backend.get_added_tokens_decoder().values() if not token.special]
        self._tokenizer = PromptTokenizer(backend, allowed=words if template == "{}" else ())
        sample = backend.encode("a")
        inside = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        self._before, self._after = sample.ids[: inside[0]], sample.ids[inside[-1] + 1 :]

    def encode(self, text: str) -> list[int]:
        return [*self._before, *self._tokenizer.encode(self._tokenizer.format(self._template, text)), *self._after]


class Prompter:
    def __init__(self, checkpoint: Checkpoint, layout: Layout) -> None:
        self._family = layout.family
        self._tokenizers = {
            reader.tokenizer: _ReaderTokenizer(
                checkpoint.tokenizer_in(f"{reader.tokenizer}/", layout.tokenizers[reader.tokenizer]), reader.template
            )
            for reader in self._family.readers
        }
        self._clean: Callable[[str], str] = str
        if any(reader.cleans for reader in self._family.readers):
            from diffusers.pipelines.wan.pipeline_wan import prompt_clean

            self._clean = prompt_clean

    def tokens(self, text: str, param: str) -> Tokens:
        return [self._read(reader, self._clean(text), param) for reader in self._family.readers]

    def _read(self, reader: Reader, text: str, param: str) -> list[int]:
        # Cut and padded here: a tokenizer that is asked to do it keeps the setting, and threads share it.
        tokenizer = self._tokenizers[reader.tokenizer]
        tokens = tokenizer.encode(text)
        if (count := len(tokens) - reader.dropped) > reader.tokens:
            if not reader.pooled:
                cause = f"it makes {count} tokens, and {self._family.name} reads {reader.tokens}; shorten it"
                raise InvalidRequestError(cause, param)
            del tokens[reader.tokens - 1 : -1]
        return tokens + [tokenizer.pad] * (reader.tokens - len(tokens) if reader.padding == "read" else 0)
