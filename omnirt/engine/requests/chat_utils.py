"""Reads messages in OpenAI's form: checks them, then fetches and decodes their media within the limits."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, Field

from omnirt.config.schema import Limits
from omnirt.errors import InvalidRequestError
from omnirt.media.decoder import MediaDecoder
from omnirt.media.fetch import UrlPolicy, decode_base64, fetch, naming_limit
from omnirt.pipelines.base import Pipeline
from omnirt.protocol.inputs import AudioInput, ChatMessage, ImageInput, Modality, ToolCall

_DECODERS = 2  # for short files, and as many for the rest
_SHORT_BYTES, _SHORT_S = 2**20, 30.0
_NICE = 5  # Long files yield the cores to the workers, but must still be decoded within their time limit.
_WAY_OUT = {"audio": "serve it with --asr", "image": "serve a vision model", "video": "serve a vision model"}


class _Url(BaseModel):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


_UrlOrText = Annotated[
    _Url, BeforeValidator(lambda given: {"url": given} if isinstance(given, str) else given, _Url | str)
]


class _Encoded(BaseModel):
    data: str  # Its `format` is not needed: media is recognised by content.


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


class _SpokenReply(BaseModel):
    transcript: str | None = None


class _Invocation(BaseModel):
    name: str
    arguments: str


class _ToolCall(BaseModel):
    id: str
    function: _Invocation


class MessageParam(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[_Text | _Refusal | _MediaPart, Field(discriminator="type")]] | None = None
    audio: _SpokenReply | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's newer name for it


class Conversation(BaseModel):
    messages: list[MessageParam] = Field(min_length=1)


@contextmanager
def error_param(param: str) -> Iterator[None]:
    """Name the field that an error from a lower layer is about."""
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(error.cause, param, error.code) from None


def file_size(data: bytes | Path) -> int:
    return len(data) if isinstance(data, bytes) else data.stat().st_size


def _check_calls(messages: Sequence[MessageParam]) -> None:
    made: set[str] = set()
    for index, message in enumerate(messages):
        if message.tool_calls and message.role != "assistant":
            raise InvalidRequestError("only the assistant makes calls", f"messages[{index}].tool_calls")
        made.update(call.id for call in message.tool_calls or ())
        if message.role == "tool" and message.tool_call_id not in made:
            cause = "it must be the id of a call in an earlier message"
            raise InvalidRequestError(cause, f"messages[{index}].tool_call_id")


class MediaLoader:
    def __init__(self, pipeline: Pipeline, limits: Limits, policy: UrlPolicy) -> None:
        self.decoder = MediaDecoder(max_children=_DECODERS, timeout_s=limits.media_timeout_s, nice=_NICE)
        self._short = MediaDecoder(max_children=_DECODERS, timeout_s=limits.media_timeout_s)
        self._pipeline = pipeline
        self._limits = limits
        self._policy = policy

    async def start(self) -> None:
        await self._short.start()

    async def aclose(self) -> None:
        await asyncio.gather(self._short.aclose(), self.decoder.aclose())

    async def sound(
        self, data: bytes | Path, heard_s: float = 0, check_room: Callable[[float], None] | None = None
    ) -> AudioInput:
        """`heard_s` is how much audio the request already holds. A short recording never waits for a long one, whose
        least length is given to `check_room` first, since decoding an hour takes seconds."""
        limits, rate = self._limits, self._pipeline.input_rate
        if (samples := await self._short_sound(data)) is None:
            if check_room:
                check_room(await self.decoder.least_seconds(data, max_seconds=limits.max_audio_seconds))
            samples = await self.decoder.audio(data, sample_rate=rate, max_seconds=limits.max_audio_seconds)
        self._check_together(heard_s + len(samples) / rate)
        return AudioInput(samples)

    async def turns(
        self, messages: Sequence[MessageParam], caps: Mapping[str, int], hear_videos: bool
    ) -> list[ChatMessage]:
        _check_calls(messages)
        self._check(messages, caps, hear_videos)
        await self._measure(messages)
        turns: list[ChatMessage] = []
        for index, message in enumerate(messages):
            role = "system" if message.role == "developer" else message.role
            calls = [
                ToolCall(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or ()
            ]
            reasoning = (message.reasoning_content or message.reasoning) if role == "assistant" else None
            turns.append(
                turn := ChatMessage(role, [], calls, message.tool_call_id if role == "tool" else None, reasoning)
            )
            content = message.content
            if content is None and message.audio is not None:
                content = message.audio.transcript
            if content is None and (calls or reasoning):
                continue
            if content is None:
                cause = "a message needs content; for an earlier spoken reply, send its transcript"
                raise InvalidRequestError(cause, f"messages[{index}].content")
            if isinstance(content, str):
                turn.parts.append(content)
                continue
            for place, part in enumerate(content):
                if isinstance(part, _Text | _Refusal):
                    turn.parts.append(part.text)
                    continue
                heard = sum(len(p.samples) for t in turns for p in t.parts if isinstance(p, AudioInput))
                with error_param(f"messages[{index}].content[{place}].{part.type}"):
                    turn.parts.extend(await self._read(part, heard / self._pipeline.input_rate, hear_videos))
                    self._check_pixels(turns)
        return turns

    async def _short_sound(self, data: bytes | Path) -> NDArray[np.float32] | None:
        if file_size(data) > 4 * _SHORT_BYTES or self._limits.max_audio_seconds <= _SHORT_S:
            return None
        try:
            return await self._short.audio(data, sample_rate=self._pipeline.input_rate, max_seconds=_SHORT_S)
        except InvalidRequestError as error:
            if error.code != "limit_exceeded":
                raise
            return None

    def _decoder_for(self, data: bytes) -> MediaDecoder:
        return self._short if len(data) <= _SHORT_BYTES else self.decoder

    def _check(self, messages: Sequence[MessageParam], caps: Mapping[str, int], hear_videos: bool) -> None:
        counts: Counter[Modality] = Counter()
        for index, message in enumerate(messages):
            for place, part in enumerate(message.content if isinstance(message.content, list) else []):
                if (modality := _MODALITY.get(part.type)) is None:
                    continue
                param = f"messages[{index}].content[{place}]"
                needed: list[Modality] = [modality, "audio"] if modality == "video" and hear_videos else [modality]
                for kind in needed:
                    if kind not in self._pipeline.inputs:
                        raise InvalidRequestError(
                            f"this pipeline takes no {kind}; {_WAY_OUT[kind]}", param, "unsupported"
                        )
                counts[modality] += 1
                if counts.total() > self._limits.max_media_items:
                    cause = f"a request may hold {self._limits.max_media_items} media items"
                    raise InvalidRequestError(cause, param, "limit_exceeded")
                if counts[modality] > caps.get(modality, counts[modality]):
                    cause = f"a request may hold {caps[modality]} {modality} items"
                    raise InvalidRequestError(cause, param, "limit_exceeded")

    async def _measure(self, messages: Sequence[MessageParam]) -> None:
        """Refuse recordings that are too long together before any is decoded. Those behind a URL are fetched only once,
        so they count as they are decoded."""
        recordings = {
            f"messages[{index}].content[{place}].{part.type}": part
            for index, message in enumerate(messages)
            for place, part in enumerate(message.content if isinstance(message.content, list) else [])
            if isinstance(part, _InputAudio) or (isinstance(part, _AudioUrl) and part.source.url.startswith("data:"))
        }
        seconds, limit = 0.0, self._limits.max_audio_seconds
        for param, recording in recordings.items() if len(recordings) > 1 else ():
            with error_param(param):
                data = await self._bytes(recording)
                seconds += await self._decoder_for(data).least_seconds(data, max_seconds=limit)
                self._check_together(seconds)

    def _check_together(self, seconds: float) -> None:
        if seconds > (limit := self._limits.max_audio_seconds):
            cause = f"the request's audio together is longer than the limit of {limit:g} s"
            raise InvalidRequestError(cause, code="limit_exceeded")

    def _check_pixels(self, turns: Sequence[ChatMessage]) -> None:
        pixels = sum(part.pixels.size // 3 for turn in turns for part in turn.parts if isinstance(part, ImageInput))
        if pixels > (limit := self._limits.max_request_pixels):
            cause = f"the request's pictures and video frames have {pixels} pixels together, and the limit is {limit}"
            raise InvalidRequestError(cause, code="limit_exceeded")

    async def _bytes(self, part: _MediaPart) -> bytes:
        most, timeout_s = self._limits.max_media_bytes, self._limits.fetch_timeout_s
        if isinstance(part, _InputAudio):
            with naming_limit("max_media_bytes"):
                return await asyncio.to_thread(decode_base64, part.source.data, max_bytes=most)
        return await fetch(part.source.url, policy=self._policy, max_bytes=most, timeout_s=timeout_s)

    async def _read(self, part: _MediaPart, heard_s: float, hear_videos: bool) -> Sequence[AudioInput | ImageInput]:
        limits, edge, data = self._limits, self._pipeline.image_edge, await self._bytes(part)
        if isinstance(part, _ImageUrl):
            pixels = await self._decoder_for(data).image(data, max_pixels=limits.max_image_pixels, longest_edge=edge)
            return [ImageInput(pixels, detailed=part.source.detail in ("high", "original"))]
        if not isinstance(part, _VideoUrl):
            return [await self.sound(data, heard_s)]
        video = await self.decoder.video(
            data,
            max_seconds=limits.max_video_seconds,
            max_pixels=limits.max_image_pixels,
            fps=limits.video_fps,
            max_frames=limits.max_video_frames,
            longest_edge=self._pipeline.video_edge or edge,
        )
        frames = [ImageInput(frame, time=time) for frame, time in zip(video.frames, video.times, strict=True)]
        try:
            return [*frames, replace(await self.sound(data, heard_s), soundtrack=True)] if hear_videos else frames
        except InvalidRequestError as error:
            if error.code != "no_audio_track":
                raise
            return frames
