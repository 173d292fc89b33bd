"""The schemas of client events, and of the conversation items in them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from omnirt.config.values import Count, Real
from omnirt.server.realtime.config import Rate

_Milliseconds = Annotated[Real, Field(ge=0, le=1e9)]
Id = Annotated[str, Field(min_length=1, max_length=128)]


class ContentPart(BaseModel):
    type: Literal["input_text", "output_text", "text", "input_audio", "output_audio", "audio", "input_image"]
    text: str | None = None
    audio: str | None = None
    transcript: str | None = None
    image_url: str | None = None
    detail: Literal["auto", "low", "high"] | None = None


class NewMessage(BaseModel):
    type: Literal["message"]
    id: Id | None = None
    role: Literal["system", "user", "assistant"]
    content: list[ContentPart] = Field(max_length=64)


class NewFunctionCall(BaseModel):
    type: Literal["function_call"]
    id: Id | None = None
    call_id: Id | None = None
    name: Id
    arguments: str


class NewFunctionOutput(BaseModel):
    type: Literal["function_call_output"]
    id: Id | None = None
    call_id: Id
    output: str


NewItem = NewMessage | NewFunctionCall | NewFunctionOutput


class NoFields(BaseModel):
    pass


class SessionUpdate(BaseModel):
    session: dict[str, Any]


class AudioAppend(BaseModel):
    audio: str
    format: str | None = None
    sample_rate_hz: Rate | None = None
    video_frames: Annotated[list[str], Field(fail_fast=True)] | None = None


class ItemCreate(BaseModel):
    item: Annotated[NewItem, Field(discriminator="type")]
    previous_item_id: Id | None = None


class ItemEvent(BaseModel):
    item_id: Id


class ItemTruncate(ItemEvent):
    content_index: Count = 0
    audio_end_ms: _Milliseconds


class ItemReference(BaseModel):
    type: Literal["item_reference"]
    id: Id


class ResponseOptions(BaseModel):
    """The `response` of `response.create`. Any extra field overrides the session's config for this response."""

    model_config = ConfigDict(extra="allow")

    conversation: Literal["auto", "none"] | None = None
    input: list[Annotated[NewItem | ItemReference, Field(discriminator="type")]] | None = Field(
        default=None, max_length=256
    )
    metadata: dict[Id, Annotated[str, Field(max_length=512)]] | None = Field(default=None, max_length=16)


class ResponseCreate(BaseModel):
    response: ResponseOptions | None = None


class ResponseCancel(BaseModel):
    response_id: Id | None = None


class PlaybackAck(BaseModel):
    played_ms: _Milliseconds
    committed_ms: _Milliseconds | None = None
    response_id: Id | None = None
    item_id: Id | None = None


class TextAppend(BaseModel):
    text: str


class TurnSignal(BaseModel):
    event: Id


class EventAck(BaseModel):
    server_event_seq: Count


class SessionResume(BaseModel):
    session_id: Id
    resume_token: Id
    last_received_server_event_seq: Count = 0
