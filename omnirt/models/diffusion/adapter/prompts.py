"""A prompt as each text encoder's tokens. The front end makes them, so that one too long is refused at once."""

from collections.abc import Callable
from typing import Any

from omnirt.errors import InvalidRequestError
from omnirt.models.checkpoint import Checkpoint
from omnirt.models.diffusion.adapter.families import Reader
from omnirt.models.diffusion.adapter.layout import Layout
from omnirt.models.diffusion.adapter.order import Tokens


class Prompter:
    def __init__(self, checkpoint: Checkpoint, layout: Layout) -> None:
        self._family = layout.family
        self._tokenizers: dict[str, Any] = {
            name: checkpoint.tokenizer_in(f"{name}/", kind) for name, kind in layout.tokenizers.items()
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
        tokens: list[int] = tokenizer(reader.template.format(text), verbose=False).input_ids
        if (count := len(tokens) - reader.dropped) > reader.tokens:
            if not reader.pooled:
                cause = f"it makes {count} tokens, and {self._family.name} reads {reader.tokens}; shorten it"
                raise InvalidRequestError(cause, param)
            del tokens[reader.tokens - 1 : -1]
        return tokens + [tokenizer.pad_token_id] * (reader.tokens - len(tokens) if reader.padding == "read" else 0)
