"""Chat messages in OpenAI's format: their schema, their checks, and the loading of their media."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, Field

from omnirt.config.schema import Limits
from omnirt.engine.requests.validation import error_param
from omnirt.errors import InvalidRequestError
from omnirt.media.decoder import MediaDecoder
from omnirt.media.fetch import UrlPolicy, cite_limit_key, decode_base64, fetch
from omnirt.pipelines.base import Pipeline
from omnirt.protocol.inputs import AudioInput, ChatMessage, ImageInput, Modality, ToolCall

_DECODER_PROCESSES = 2  # for short files, and as many again for the rest
_SHORT_BYTES, _SHORT_S = 2**20, 30.0
_LONG_FILE_NICE = 5  # Long files yield the cores to the workers, but must still decode within their time limit.
_MODALITY_HINTS = {"audio": "serve it with --asr", "image": "serve a vision model", "video": "serve a vision model"}


class _Url(BaseModel):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


_UrlOrText = Annotated[
    _Url, BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value, _Url | str)
]


class _Encoded(BaseModel):
    data: str  # The `format` field is ignored, since the decoder detects it.


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Refusal(BaseModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class _InputAudio(BaseModel):
    type: Literal["input_audio"]
    source: _Encoded = Field(alias="input_audio")


class _AudioUrl(BaseModel):
    type: Literal["audio_url"]
    source: _UrlOrText = Field(alias="audio_url")


class _ImageUrl(BaseModel):
    type: Literal["image_url"]
    source: _UrlOrText = Field(alias="image_url")


class _VideoUrl(BaseModel):
    type: Literal["video_url"]
    source: _UrlOrText = Field(alias="video_url")


_MediaPart = _InputAudio | _AudioUrl | _ImageUrl | _VideoUrl
_MODALITY: dict[str, Modality] = {
    "input_audio": "audio",
    "audio_url": "audio",
    "image_url": "image",
    "video_url": "video",
}


class _AssistantAudio(BaseModel):
    transcript: str | None = None


class _FunctionCall(BaseModel):
    name: str
    arguments: str


class _ToolCall(BaseModel):
    id: str
    function: _FunctionCall


class MessageParam(BaseModel):
    """A message as the client sends it."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[_Text | _Refusal | _MediaPart, Field(discriminator="type")]] | None = None
    audio: _AssistantAudio | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's newer name for `reasoning_content`

    def plain_text(self) -> str | None:
        """The content if it is one string. An earlier spoken reply is represented by its transcript."""
        if self.content is None and self.audio is not None:
            return self.audio.transcript
        return self.content if isinstance(self.content, str) else None

    def count_characters(self) -> int:
        if isinstance(self.content, list):
            return sum(len(part.text) for part in self.content if isinstance(part, _Text | _Refusal))
        return len(self.plain_text() or "")

    def assistant_reasoning(self) -> str | None:
        return (self.reasoning_content or self.reasoning) if self.role == "assistant" else None


class Conversation(BaseModel):
    messages: list[MessageParam] = Field(min_length=1)


def file_size(file: bytes | Path) -> int:
    return len(file) if isinstance(file, bytes) else file.stat().st_size


def count_samples(messages: Sequence[ChatMessage]) -> int:
    return sum(len(part.samples) for message in messages for part in message.parts if isinstance(part, AudioInput))


class MediaLoader:
    """Fetches and decodes media within the deployment's limits.

    Short files have their own decoder processes, so that they never wait for a long one.
    """

    def __init__(self, pipeline: Pipeline, limits: Limits, policy: UrlPolicy) -> None:
        timeout_s = limits.media_timeout_s
        self.decoder = MediaDecoder(max_children=_DECODER_PROCESSES, timeout_s=timeout_s, nice=_LONG_FILE_NICE)
        self._short_decoder = MediaDecoder(max_children=_DECODER_PROCESSES, timeout_s=timeout_s)
        self._pipeline, self._limits, self._policy = pipeline, limits, policy

    async def start(self) -> None:
        await self._short_decoder.start()

    async def aclose(self) -> None:
        await asyncio.gather(self._short_decoder.aclose(), self.decoder.aclose())

    def check_messages(
        self, messages: Sequence[MessageParam], item_limits: Mapping[str, int], use_audio_in_video: bool
    ) -> None:
        """Make every check that needs no media. `item_limits` caps the number of items of each modality."""
        _check_structure(messages)
        counts: Counter[Modality] = Counter()
        for param, part in _media_parts(messages):
            modality = _MODALITY[part.type]
            self._check_modality(modality, param)
            if modality == "video" and use_audio_in_video:
                self._check_modality("audio", param)
            counts[modality] += 1
            if counts.total() > self._limits.max_media_items:
                cause = f"a request may hold {self._limits.max_media_items} media items"
                raise InvalidRequestError(cause, param, "limit_exceeded")
            if modality in item_limits and counts[modality] > item_limits[modality]:
                cause = f"a request may hold {item_limits[modality]} {modality} items"
                raise InvalidRequestError(cause, param, "limit_exceeded")

    async def load_messages(self, messages: Sequence[MessageParam], use_audio_in_video: bool) -> list[ChatMessage]:
        """Load the media of messages that have passed `check_messages`."""
        await self._check_inline_audio(messages)
        loaded: list[ChatMessage] = []
        for index, message in enumerate(messages):
            loaded.append(_without_parts(message))
            parts = loaded[-1].parts
            if (text := message.plain_text()) is not None:
                parts.append(text)
            for position, part in enumerate(message.content if isinstance(message.content, list) else []):
                if isinstance(part, _Text | _Refusal):
                    parts.append(part.text)
                    continue
                earlier_audio_s = count_samples(loaded) / self._pipeline.input_sample_rate
                with error_param(f"messages[{index}].content[{position}].{part.type}"):
                    parts.extend(await self._load_part(part, earlier_audio_s, use_audio_in_video))
                    self._check_total_pixels(loaded)
        return loaded

    async def load_image(self, url: str, detail: str | None) -> ImageInput:
        """Load one image under the same checks as an image in a message."""
        part = {"type": "image_url", "image_url": {"url": url, "detail": detail}}
        messages = [MessageParam.model_validate({"role": "user", "content": [part]})]
        self.check_messages(messages, {}, False)
        (message,) = await self.load_messages(messages, False)
        assert isinstance(message.parts[0], ImageInput)
        return message.parts[0]

    async def load_audio(
        self, file: bytes | Path, earlier_audio_s: float = 0, check_duration: Callable[[float], None] | None = None
    ) -> AudioInput:
        """Decode a recording for a request that already holds `earlier_audio_s` of audio.

        Decoding an hour takes seconds, so `check_duration` first gets a lower bound on a long recording's length.
        """
        max_seconds, rate = self._limits.max_audio_seconds, self._pipeline.input_sample_rate
        samples = await self._decode_if_short(file)
        if samples is None:
            if check_duration:
                check_duration(await self.decoder.min_duration(file, max_seconds=max_seconds))
            samples = await self.decoder.audio(file, sample_rate=rate, max_seconds=max_seconds)
        self._check_total_audio(earlier_audio_s + len(samples) / rate)
        return AudioInput(samples)

    async def _decode_if_short(self, file: bytes | Path) -> NDArray[np.float32] | None:
        if file_size(file) > 4 * _SHORT_BYTES or self._limits.max_audio_seconds <= _SHORT_S:
            return None
        try:
            return await self._short_decoder.audio(
                file, sample_rate=self._pipeline.input_sample_rate, max_seconds=_SHORT_S
            )
        except InvalidRequestError as error:
            if error.code != "limit_exceeded":
                raise
            return None

    def _decoder_for(self, data: bytes) -> MediaDecoder:
        return self._short_decoder if len(data) <= _SHORT_BYTES else self.decoder

    def _check_modality(self, modality: Modality, param: str) -> None:
        if modality not in self._pipeline.inputs:
            cause = f"this pipeline takes no {modality}; {_MODALITY_HINTS[modality]}"
            raise InvalidRequestError(cause, param, "unsupported")

    async def _check_inline_audio(self, messages: Sequence[MessageParam]) -> None:
        """Reject inline recordings that are too long together, before any is decoded.

        A remote URL is fetched only once, so its recording counts when it is decoded.
        """
        recordings = [
            (param, part)
            for param, part in _media_parts(messages)
            if isinstance(part, _InputAudio) or (isinstance(part, _AudioUrl) and part.source.url.startswith("data:"))
        ]
        if len(recordings) < 2:
            return
        seconds = 0.0
        for param, part in recordings:
            with error_param(f"{param}.{part.type}"):
                data = await self._fetch(part)
                seconds += await self._decoder_for(data).min_duration(data, max_seconds=self._limits.max_audio_seconds)
                self._check_total_audio(seconds)

    def _check_total_audio(self, seconds: float) -> None:
        if seconds > (limit := self._limits.max_audio_seconds):
            cause = f"the request's audio together is longer than the limit of {limit:g} s"
            raise InvalidRequestError(cause, code="limit_exceeded")

    def _check_total_pixels(self, messages: Sequence[ChatMessage]) -> None:
        images = [part for message in messages for part in message.parts if isinstance(part, ImageInput)]
        pixels = sum(image.pixels.size // 3 for image in images)
        if pixels > (limit := self._limits.max_request_pixels):
            cause = f"the request's images and video frames have {pixels} pixels together, and the limit is {limit}"
            raise InvalidRequestError(cause, code="limit_exceeded")

    async def _fetch(self, part: _MediaPart) -> bytes:
        max_bytes, timeout_s = self._limits.max_media_bytes, self._limits.fetch_timeout_s
        if isinstance(part, _InputAudio):
            with cite_limit_key("max_media_bytes"):
                return await asyncio.to_thread(decode_base64, part.source.data, max_bytes=max_bytes)
        return await fetch(part.source.url, policy=self._policy, max_bytes=max_bytes, timeout_s=timeout_s)

    async def _load_part(
        self, part: _MediaPart, earlier_audio_s: float, use_audio_in_video: bool
    ) -> Sequence[AudioInput | ImageInput]:
        limits, max_size = self._limits, self._pipeline.max_image_size
        data = await self._fetch(part)
        if isinstance(part, _ImageUrl):
            pixels = await self._decoder_for(data).image(
                data, max_pixels=limits.max_image_pixels, longest_edge=max_size
            )
            return [ImageInput(pixels, detailed=part.source.detail in ("high", "original"))]
        if not isinstance(part, _VideoUrl):
            return [await self.load_audio(data, earlier_audio_s)]
        video = await self.decoder.video(
            data,
            max_seconds=limits.max_video_seconds,
            max_pixels=limits.max_image_pixels,
            fps=limits.video_fps,
            max_frames=limits.max_video_frames,
            longest_edge=self._pipeline.max_video_frame_size or max_size,
        )
        frames = [ImageInput(frame, time=time) for frame, time in zip(video.frames, video.times, strict=True)]
        if not use_audio_in_video:
            return frames
        try:
            return [*frames, replace(await self.load_audio(data, earlier_audio_s), soundtrack=True)]
        except InvalidRequestError as error:
            if error.code != "no_audio_track":
                raise
            return frames


def _check_structure(messages: Sequence[MessageParam]) -> None:
    tool_call_ids: set[str] = set()
    for index, message in enumerate(messages):
        if message.tool_calls and message.role != "assistant":
            raise InvalidRequestError("only the assistant makes tool calls", f"messages[{index}].tool_calls")
        tool_call_ids.update(call.id for call in message.tool_calls or ())
        if message.role == "tool" and message.tool_call_id not in tool_call_ids:
            cause = "it must be the id of a tool call in an earlier message"
            raise InvalidRequestError(cause, f"messages[{index}].tool_call_id")
        has_content = message.content is not None or message.plain_text() is not None
        if not (has_content or message.tool_calls or message.assistant_reasoning()):
            cause = "a message needs content; for an earlier spoken reply, send its transcript"
            raise InvalidRequestError(cause, f"messages[{index}].content")


def _media_parts(messages: Sequence[MessageParam]) -> Iterator[tuple[str, _MediaPart]]:
    """Yield each media part with its path in the request."""
    for index, message in enumerate(messages):
        for position, part in enumerate(message.content if isinstance(message.content, list) else []):
            if not isinstance(part, _Text | _Refusal):
                yield f"messages[{index}].content[{position}]", part


def _without_parts(message: MessageParam) -> ChatMessage:
    role = "system" if message.role == "developer" else message.role
    tool_calls = [ToolCall(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    tool_call_id = message.tool_call_id if role == "tool" else None
    return ChatMessage(role, [], tool_calls, tool_call_id, message.assistant_reasoning())
