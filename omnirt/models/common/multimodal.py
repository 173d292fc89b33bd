"""Multimodal preprocessing that the omni families share. It runs in the front end."""

import secrets
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from omnirt.errors import InvalidRequestError
from omnirt.pipelines.chat import ChatSpec
from omnirt.pipelines.omni import THINKER
from omnirt.protocol.inputs import AudioInput, ChatInput, ImageInput
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import MultiModalItem, StageRequest
from omnirt.text.masking import JoinedText, TrustedText
from omnirt.text.prompt_tokenizer import Prompt, split_prompt

FeatureT = TypeVar("FeatureT")


class FeatureCache:
    """Caches features for as long as their source arrays live, since a session renders its history every turn."""

    def __init__(self) -> None:
        self._features: dict[Hashable, Any] = {}

    def get_or_compute(
        self, kind: Hashable, sources: Sequence[NDArray[Any]], compute: Callable[[], FeatureT]
    ) -> FeatureT:
        """Return the cached feature of this kind for these array objects, computing it on first use."""
        key = kind, *map(id, sources)
        feature: FeatureT | None = self._features.get(key)
        if feature is None:
            feature = self._features[key] = compute()
            for source in sources:
                weakref.finalize(source, self._features.pop, key, None)
        return feature


def is_image(item: MultiModalItem) -> bool:
    """Whether an item holds pixels, and not audio features."""
    return item.data.dtype is torch.uint8


def resize_image(pixels: NDArray[np.uint8], width: int, height: int) -> Tensor:
    return torch.from_numpy(np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)))


def content_key(data: Tensor) -> bytes:
    """Hash a tensor's shape and data, for the prefix cache."""
    key = blake2b(repr(data.shape).encode(), digest_size=20)
    key.update(data.numpy().data)
    return key.digest()


@dataclass(frozen=True, slots=True)
class VideoInput:
    """A video's sampled frames and its audio track."""

    frames: list[ImageInput]
    audio: AudioInput | None = None


def gather_videos(parts: Sequence[str | AudioInput | ImageInput]) -> list[str | AudioInput | ImageInput | VideoInput]:
    """Regroup timed frames, and the soundtrack that follows them, into videos. A frame at time 0 starts a new one."""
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


def process_around_media(
    spec: ChatSpec, chat: ChatInput, contents: Sequence[Sequence[str | None]], sampling: SamplingParams
) -> tuple[StageRequest, Sequence[Prompt]]:
    """Run `process_chat` with `contents` as the messages' content. The prompt is split at each None, where media go."""
    gap = TrustedText(f"\ue001{secrets.token_hex(8)}\ue001")
    texts_with_gaps = (JoinedText(*(gap if piece is None else piece for piece in pieces)) for pieces in contents)
    messages = [replace(message, parts=[text]) for message, text in zip(chat.messages, texts_with_gaps, strict=True)]
    request, template = spec.process_chat(THINKER, replace(chat, messages=messages), sampling)
    (prompt,) = template.pieces
    texts = split_prompt(prompt, gap)
    if len(texts) - 1 != sum(pieces.count(None) for pieces in contents):
        raise InvalidRequestError("the model's chat template drops or repeats a message with media", "messages")
    return request, texts


def check_audio_fits(tokens: int, context: int) -> None:
    if tokens > context:
        cause = f"the audio takes {tokens} tokens, and the model's context is {context}; send less of it"
        raise InvalidRequestError(cause, "messages", "context_length_exceeded")
