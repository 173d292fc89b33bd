"""The fields of the events that a client sends."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from omnirt.config.values import Count, Real
from omnirt.server.realtime.items import Id, NewItem
from omnirt.server.realtime.settings import Rate

_Milliseconds = Annotated[Real, Field(ge=0, le=1e9)]


class Bare(BaseModel):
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


class AboutItem(BaseModel):
    item_id: Id


class ItemTruncate(AboutItem):
    content_index: Count = 0
    audio_end_ms: _Milliseconds


class ItemReference(BaseModel):
    type: Literal["item_reference"]
    id: Id


class ResponseOptions(BaseModel):
    """Its other fields are the session's settings."""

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
