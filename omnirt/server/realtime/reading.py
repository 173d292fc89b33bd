"""Turns what a client sends into samples, pictures and items."""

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
from omnirt.server.http.websocket import LARGEST_EVENT, Json, new_id
from omnirt.server.realtime.context import SessionContext
from omnirt.server.realtime.items import Content, Item, NewCall, NewItem, NewMessage
from omnirt.server.realtime.settings import InputFormat

_LARGE_AUDIO = 2**18
_MOST_FRAMES, _LARGEST_FRAME = 2, 4 * 2**20


async def audio_bytes(call: SessionContext, encoded: str, param: str) -> bytes:
    if "audio" not in call.engine.info.inputs:
        raise InvalidRequestError("this pipeline takes no audio; serve it with --asr", param, "unsupported")
    try:
        if len(encoded) > _LARGE_AUDIO:
            return await asyncio.to_thread(decode_base64, encoded, max_bytes=LARGEST_EVENT)
        return decode_base64(encoded, max_bytes=LARGEST_EVENT)
    except InvalidRequestError as error:
        raise InvalidRequestError(error.cause, param, "bad_audio") from None


async def video_frames(call: SessionContext, frames: list[str]) -> list[ImageInput]:
    try:
        if len(frames) > _MOST_FRAMES or any(3 * len(frame) > 4 * _LARGEST_FRAME + 300 for frame in frames):
            raise InvalidRequestError(f"an event may carry {_MOST_FRAMES} frames of {_LARGEST_FRAME} bytes each")
        urls = [frame if frame.startswith("data:") else f"data:;base64,{frame}" for frame in frames]
        return [await call.engine.load_image(url, None) for url in urls]
    except InvalidRequestError as error:
        raise InvalidRequestError(error.cause, "video_frames", "invalid_video_frames") from None


def check_pictures(call: SessionContext, items: Sequence[object], param: str) -> None:
    most = call.engine.limits.max_media_items
    parts = (part for item in items if isinstance(item, NewMessage) for part in item.content)
    if sum(part.type == "input_image" for part in parts) > most:
        raise InvalidRequestError(f"an event may hold {most} pictures", param, "limit_exceeded")


async def read_item(call: SessionContext, new: NewItem, param: str) -> tuple[Item, dict[int, Samples]]:
    """The item, and by their place in its content, the sounds that have no transcript."""
    shown: Json = {"id": new.id or new_id("item"), "object": "realtime.item", "status": "completed"}
    item, sounds = Item(shown | new.model_dump(exclude={"id", "content"})), {}
    if isinstance(new, NewCall):
        item.shown["call_id"] = new.call_id or new_id("call")
    if isinstance(new, NewMessage):
        content = item.shown["content"] = []
        heard = call.engine.info.end_to_end
        check_pictures(call, [new], f"{param}.content")
        for place, part in enumerate(new.content):
            with error_param(f"{param}.content[{place}]"):
                content.append(_shown_part(part, new.role))
                if part.type == "input_image":
                    item.pictures[place] = await call.engine.load_image(part.image_url or "", part.detail)
                elif part.type == "input_audio" and part.audio and (heard or part.transcript is None):
                    data = await audio_bytes(call, part.audio, "audio")
                    samples = await asyncio.to_thread(_decode, data, call.settings.audio.input.format)
                    if part.transcript is None:
                        sounds[place] = samples
                    if heard and len(samples):
                        item.sounds[place] = await asyncio.to_thread(to_sound, call, samples)
    return item, sounds


def to_sound(call: SessionContext, samples: Samples) -> AudioInput:
    return AudioInput(resample(samples, VAD_SAMPLE_RATE, call.engine.info.input_rate))


def _shown_part(part: Content, role: str) -> Json:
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


def _decode(data: bytes, format: InputFormat) -> Samples:
    decoder = RawDecoder(format.codec, format.sample_rate, VAD_SAMPLE_RATE)
    return np.concatenate([decoder.push(data), decoder.flush()])
