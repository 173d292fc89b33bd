"""What the families that hear and see share on the front end's side."""

import secrets
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from hashlib import blake2b
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from omnirt.errors import InvalidRequestError
from omnirt.pipelines.chat import ChatSpec
from omnirt.protocol.inputs import AudioInput, ChatInput, ImageInput
from omnirt.text.chat_template import Joined, Trusted
from omnirt.text.prompt_tokenizer import Prompt, split

KeptT = TypeVar("KeptT")


class FeatureCache:
    """What was made of some arrays, for as long as they live. A live session renders its history often."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Any] = {}

    def once(self, kind: Hashable, sources: Sequence[NDArray[Any]], make: Callable[[], KeptT]) -> KeptT:
        name = kind, *map(id, sources)
        kept: KeptT | None = self._kept.get(name)
        if kept is None:
            kept = self._kept[name] = make()
            for source in sources:
                weakref.finalize(source, self._kept.pop, name, None)
        return kept


def content_key(data: Tensor) -> bytes:
    key = blake2b(repr(data.shape).encode(), digest_size=20)
    key.update(data.numpy().data)
    return key.digest()


@cache
def whisper_filters(bins: int) -> Tensor:
    """[bins, 201], for windows of 400 samples at 16 kHz."""
    from transformers.audio_utils import mel_filter_bank

    return torch.from_numpy(mel_filter_bank(201, bins, 0, 8000, 16000, "slaney", "slaney")).float().T


@dataclass(frozen=True, slots=True)
class VideoInput:
    frames: list[ImageInput]
    sound: AudioInput | None = None


def gather_videos(parts: Sequence[str | AudioInput | ImageInput]) -> list[str | AudioInput | ImageInput | VideoInput]:
    gathered: list[str | AudioInput | ImageInput | VideoInput] = []
    for part in parts:
        video = gathered[-1] if gathered and isinstance(gathered[-1], VideoInput) else None
        if isinstance(part, ImageInput) and part.time is not None:
            if video and part.time:
                video.frames.append(part)
            else:
                gathered.append(VideoInput([part]))
        elif video and isinstance(part, AudioInput) and part.soundtrack:
            gathered[-1] = VideoInput(video.frames, part)
        else:
            gathered.append(part)
    return gathered


def texts_around_media(spec: ChatSpec, chat: ChatInput, contents: Sequence[Sequence[str | None]]) -> Sequence[Prompt]:
    """The chat template's prompt for turns with these `contents`, cut at each None, where a sound or a picture goes."""
    gap = Trusted(f"\ue001{secrets.token_hex(8)}\ue001")
    written = (Joined(*(gap if piece is None else piece for piece in pieces)) for pieces in contents)
    turns = [replace(turn, parts=[text]) for turn, text in zip(chat.messages, written, strict=True)]
    (prompt,) = spec.render(replace(chat, messages=turns)).pieces
    texts = split(prompt, gap)
    if len(texts) - 1 != sum(pieces.count(None) for pieces in contents):
        raise InvalidRequestError("the model's chat template drops or repeats a message with media", "messages")
    return texts


def check_audio_fits(rows: int, context: int) -> None:
    if rows > context:
        cause = f"the audio takes {rows} tokens, and the model's context is {context}; send less of it"
        raise InvalidRequestError(cause, "messages", "context_length_exceeded")
