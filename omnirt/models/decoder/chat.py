"""What a chat model has whichever engine runs it: its template, its tokens and its sampling defaults."""

import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec

from omnirt.errors import ConfigError, InvalidRequestError
from omnirt.models.base import Chat, Picture, Sound, StageSpec
from omnirt.models.checkpoint import Checkpoint
from omnirt.models.decoder.prompt import Draft, TranscriptEdge
from omnirt.runtime.edge import Edge
from omnirt.runtime.messages import Media, Payload, Rows


class ChatSpec(StageSpec):
    name = "llm"
    image_edge = 0  # it sees no pictures

    def __init__(self, checkpoint: Checkpoint, text_config: Any) -> None:
        super().__init__(checkpoint)
        self._config = text_config
        self._generation = checkpoint.json("generation_config.json", required=False)

    def default_sampling(self) -> dict[str, Any]:
        names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
        return {name: self._generation[name] for name in names if self._generation.get(name) is not None}

    def end_tokens(self) -> set[int]:
        listed = self._generation.get("eos_token_id", getattr(self._config, "eos_token_id", None))
        tokens = [*(listed if isinstance(listed, list) else [listed]), self.checkpoint.tokenizer.eos_token_id]
        return {token for token in tokens if token is not None}

    def download(self) -> None:
        if not self._template:
            raise ConfigError(f"{self.checkpoint.source} has no chat template; serve its instruction-tuned version")
        super().download()

    def edge(self, options: Payload) -> Edge:
        return TranscriptEdge(msgspec.convert(options, Draft), self.tokenize)

    def draft(self, chat: Chat) -> Draft:
        """Apply the chat template, leaving a gap for each sound."""
        gap = f"\ue000{secrets.token_hex(8)}\ue000"
        messages: list[dict[str, Any]] = [
            {"role": turn.role, "content": self._content([gap if isinstance(p, Sound) else p for p in turn.parts])}
            for turn in chat.turns
        ]
        arguments = {"add_generation_prompt": True, **chat.template_arguments, "tokenize": False}
        try:
            text = self.checkpoint.tokenizer.apply_chat_template(messages, chat_template=self._template, **arguments)
        except Exception as error:
            raise InvalidRequestError(f"the model's chat template refused them: {error}", "messages") from error
        parts = [part for turn in chat.turns for part in turn.parts]
        text, media = self._place_pictures(str(text), [part for part in parts if isinstance(part, Picture)])
        if text.count(gap) != sum(isinstance(part, Sound) for part in parts):
            raise InvalidRequestError("the model's chat template drops or repeats a message with audio", "messages")
        return Draft(text.split(gap), media)

    def tokenize(self, text: str, media: Sequence[Media]) -> Rows:
        # Unlike `encode`, the batch call lets other threads run meanwhile.
        return Rows(self.checkpoint.tokenizer.backend_tokenizer.encode_batch([text], add_special_tokens=False)[0].ids)

    def token_bytes(self, token_id: int) -> bytes:
        tokenizer = self.checkpoint.tokenizer.backend_tokenizer
        piece: str = tokenizer.id_to_token(token_id) or ""
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        text: str = tokenizer.decode([token_id], skip_special_tokens=False)
        if "\ufffd" in text and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        return (piece.replace("▁", " ") if "▁" in piece else text).encode()

    @cached_property
    def _template(self) -> str | None:
        tokenizer = self.checkpoint.tokenizer
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
        if tokenizer.chat_template:
            return tokenizer.get_chat_template()
        return self.checkpoint.json("chat_template.json", required=False).get("chat_template")

    def _content(self, parts: list[str | Picture]) -> object:
        return "\n".join(part for part in parts if isinstance(part, str))

    def _place_pictures(self, text: str, pictures: list[Picture]) -> tuple[str, list[Media]]:
        return text, []


def typed_parts(parts: list[str | Picture]) -> list[dict[str, str]]:
    """A message's content as the templates of vision models take it."""
    content: list[dict[str, str]] = []
    for part in parts or [""]:
        if isinstance(part, Picture):
            content.append({"type": "image"})
        elif content and content[-1]["type"] == "text":
            content[-1]["text"] += f"\n{part}"
        else:
            content.append({"type": "text", "text": part})
    return content


# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
