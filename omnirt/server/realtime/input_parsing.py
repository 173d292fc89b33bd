"""Decodes and validates the audio, images and items in client events."""

import asyncio
from collections.abc import Sequence

import numpy as np

from omnirt.engine.requests.validation import error_param
from omnirt.errors import InvalidRequestError
from omnirt.media.encode import resample
from omnirt.media.fetch import decode_base64
from omnirt.media.protocol import Samples
from omnirt.media.raw import RawDecoder
from omnirt.media.vad import VAD_SAMPLE_RATE
from omnirt.protocol.inputs import AudioInput, ImageInput
from omnirt.server.http.websocket import MAX_EVENT_BYTES, Json, new_id
from omnirt.server.realtime.client_events import ContentPart, NewFunctionCall, NewItem, NewMessage
from omnirt.server.realtime.config import InputFormat
from omnirt.server.realtime.context import SessionContext
from omnirt.server.realtime.conversation import ConversationItem

_MAX_INLINE_CHARACTERS = 2**18  # Longer base64 is decoded off the event loop.
_MAX_FRAMES = 2
_MAX_FRAME_BYTES = 4 * 2**20


async def decode_audio(context: SessionContext, encoded: str, param: str) -> bytes:
    if "audio" not in context.engine.info.inputs:
        raise InvalidRequestError("this pipeline takes no audio; serve it with --asr", param, "unsupported")
    try:
        if len(encoded) > _MAX_INLINE_CHARACTERS:
            return await asyncio.to_thread(decode_base64, encoded, max_bytes=MAX_EVENT_BYTES)
        return decode_base64(encoded, max_bytes=MAX_EVENT_BYTES)
    except InvalidRequestError as error:
        raise InvalidRequestError(error.cause, param, "bad_audio") from None


async def load_video_frames(context: SessionContext, frames: list[str]) -> list[ImageInput]:
    try:
        if len(frames) > _MAX_FRAMES or any(3 * len(frame) > 4 * _MAX_FRAME_BYTES + 300 for frame in frames):
            raise InvalidRequestError(f"an event may carry {_MAX_FRAMES} frames of {_MAX_FRAME_BYTES} bytes each")
        urls = [frame if frame.startswith("data:") else f"data:;base64,{frame}" for frame in frames]
        return [await context.engine.load_image(url, None) for url in urls]
    except InvalidRequestError as error:
        raise InvalidRequestError(error.cause, "video_frames", "invalid_video_frames") from None


def check_image_count(context: SessionContext, items: Sequence[object], param: str) -> None:
    limit = context.engine.limits.max_media_items
    parts = (part for item in items if isinstance(item, NewMessage) for part in item.content)
    if sum(part.type == "input_image" for part in parts) > limit:
        raise InvalidRequestError(f"an event may hold {limit} images", param, "limit_exceeded")


async def load_item(context: SessionContext, new: NewItem, param: str) -> tuple[ConversationItem, dict[int, Samples]]:
    """Return the item, and its audio parts that have no transcript, by content index."""
    wire: Json = {"id": new.id or new_id("item"), "object": "realtime.item", "status": "completed"}
    item, to_transcribe = ConversationItem(wire | new.model_dump(exclude={"id", "content"})), {}
    if isinstance(new, NewFunctionCall):
        item.wire["call_id"] = new.call_id or new_id("call")
    if isinstance(new, NewMessage):
        content = item.wire["content"] = []
        model_takes_audio = context.engine.info.end_to_end
        check_image_count(context, [new], f"{param}.content")
        for index, part in enumerate(new.content):
            with error_param(f"{param}.content[{index}]"):
                content.append(_part_to_wire(part, new.role))
                if part.type == "input_image":
                    item.images[index] = await context.engine.load_image(part.image_url or "", part.detail)
                elif part.type == "input_audio" and part.audio and (model_takes_audio or part.transcript is None):
                    data = await decode_audio(context, part.audio, "audio")
                    samples = await asyncio.to_thread(_decode_samples, data, context.config.audio.input.format)
                    if part.transcript is None:
                        to_transcribe[index] = samples
                    if model_takes_audio and len(samples):
                        item.audio[index] = await asyncio.to_thread(to_audio_input, context, samples)
    return item, to_transcribe


def to_audio_input(context: SessionContext, samples: Samples) -> AudioInput:
    return AudioInput(resample(samples, VAD_SAMPLE_RATE, context.engine.info.input_sample_rate))


def _part_to_wire(part: ContentPart, role: str) -> Json:
    side = "output" if role == "assistant" else "input"
    if part.type.endswith("text"):
        if part.text is None:
            raise InvalidRequestError("a text part needs `text`", code="bad_event")
        return {"type": f"{side}_text", "text": part.text}
    if role == "system" or (role == "assistant") == part.type.startswith("input"):
        raise InvalidRequestError(f"a message of the role {role} cannot hold {part.type}", code="bad_event")
    if part.type == "input_image":
        return {"type": part.type, "detail": part.detail or "auto"}
    if part.transcript is None and not (part.type == "input_audio" and part.audio):
        raise InvalidRequestError("an audio part needs `transcript`, or if it is the user's, `audio`", code="bad_event")
    return {"type": f"{side}_audio", "transcript": part.transcript}


def _decode_samples(data: bytes, format: InputFormat) -> Samples:
    decoder = RawDecoder(format.codec, format.sample_rate, VAD_SAMPLE_RATE)
    return np.concatenate([decoder.push(data), decoder.flush()])
