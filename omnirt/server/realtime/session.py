"""A session of the Realtime protocol. Its dialect says what each event does, and its turn policy who speaks when."""

import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from omnirt.engine.engine import Engine
from omnirt.engine.requests.validation import validate
from omnirt.errors import InvalidRequestError
from omnirt.media.raw import SAMPLE_BYTES, RawDecoder
from omnirt.media.vad import VAD_SAMPLE_RATE, VadModel
from omnirt.server.http.websocket import Json, parse_event
from omnirt.server.realtime.client_events import AudioAppend
from omnirt.server.realtime.context import SessionContext
from omnirt.server.realtime.defaults import (
    capabilities,
    first_history,
    first_settings,
    reference_of,
    transcription_model,
)
from omnirt.server.realtime.outbox import Outbox
from omnirt.server.realtime.policy import TurnPolicy
from omnirt.server.realtime.reading import audio_bytes, video_frames

_SLICE_S = 0.25  # of audio, between two turns of the event loop
_RECORDING = ("ref_audio", "ref_text")
_TRANSCRIPTION = ("audio.input.transcription", "input_audio_transcription")
# What a client sends before it asks for a response. None is an event that could not be read, such as a huge item.
_INPUTS = (None, "conversation.item.create", "input_audio_buffer.commit", "input.text.append")


@dataclass(frozen=True, slots=True)
class Dialect:
    handlers: Mapping[str, tuple[type[BaseModel], Callable[["Session", Any], Awaitable[None]]]]
    extended: bool = False  # The server sends the duplex events too, and numbers all.
    error_codes: Mapping[tuple[str, str], str] = field(default_factory=dict)  # its own, by event and common code


class Session:
    def __init__(
        self, engine: Engine, vad: VadModel, dialect: Dialect, policy: type[TurnPolicy], transcribing: bool = False
    ) -> None:
        self.dialect, self.extended = dialect, dialect.extended
        self.last_heard = time.monotonic()
        self.outbox = Outbox(engine.session_settings, numbered=self.extended)
        settings = first_settings(engine, self.extended, transcribing)
        self.call = SessionContext(engine, settings, first_history(engine), self.outbox, self.extended)
        self.id, self.closing = self.call.session_id, self.call.closing
        self.turns = policy(self.call, vad)
        self._decoder = RawDecoder("pcm_s16le", VAD_SAMPLE_RATE, VAD_SAMPLE_RATE)
        self._receiving = False

    @property
    def idle(self) -> bool:
        """Whether the session could end now without cutting anybody off."""
        return self.turns.idle and not self._receiving

    @property
    def idle_s(self) -> float:
        """Since the client's last event, or the end of the answer that it may be listening to."""
        last = self.turns.responses.active or self.turns.responses.last
        return time.monotonic() - max(self.last_heard, last.busy_until if last else 0)

    def shown(self) -> Json:
        engine = self.call.engine
        about = {"id": self.id, "object": "realtime.session", "model": engine.info.name}
        settings, model = self.call.settings.shown(), transcription_model(engine)
        heard = settings["audio"]["input"]
        if heard["transcription"] is not None:  # The settings keep what was asked for, and this is what is in effect.
            heard["transcription"] = heard["transcription"] | {"model": model} if model else None
        return about | settings | {"capabilities": capabilities(engine)}

    def announce_update(self, ignored: list[str]) -> None:
        self.outbox.send("session.updated", session=self.shown(), **({"ignored": ignored[:20]} if ignored else {}))

    async def receive(self, text: str | bytes) -> None:
        """Act on one message. Whatever is wrong with it becomes an error event."""
        event: Json = {}
        try:
            await self.call.throttle.event(len(text))
            event = await parse_event(text)
            # A microphone sends appends without a gap, and the policy knows whether they hold speech.
            self._receiving = event["type"] != "input_audio_buffer.append"
            await self._handle(event)
        except Exception as error:
            if isinstance(error, InvalidRequestError) and error.code:
                error.code = self.dialect.error_codes.get((event.get("type", ""), error.code), error.code)
            if event.get("type") in _INPUTS:
                self.turns.input_refused()
            self.outbox.send_error(error, event.get("event_id"))
        finally:
            self._receiving = False
        self.last_heard = time.monotonic()

    async def configure(self, given: Json) -> list[str]:
        """All of it or none. It returns the fields that have no effect."""
        before, recording = self.call.settings, {name: given.pop(name) for name in _RECORDING if name in given}
        settings, ignored = before.changed(given, "session")
        if "ref_audio" in recording:
            settings = settings.cloning(await reference_of(self.call.engine, recording))
        shown = self.shown()  # A client may send back what it was shown.
        await self.turns.configure(settings)
        unused = self.turns.without_effect + (() if transcription_model(self.call.engine) else _TRANSCRIPTION)
        if not self.call.engine.info.can_reason:
            unused = tuple(dict.fromkeys((*unused, "reasoning", "reasoning_effort")))
        return ignored + [name for name in unused if _at(given, name) not in (None, _at(shown, name))]

    def close(self) -> None:
        for task in self.call.tasks:
            task.cancel()
        self.turns.responses.close()

    async def append(self, event: AudioAppend) -> None:
        format = self.call.settings.audio.input.format.overridden(event.format, event.sample_rate_hz)
        data = await audio_bytes(self.call, event.audio, "audio")
        second = SAMPLE_BYTES[format.codec] * format.sample_rate
        self.turns.check_room(len(data) / second)
        refusal = None
        try:
            if event.video_frames:
                self.call.draft.frames = await video_frames(self.call, event.video_frames)
        except InvalidRequestError as error:  # Bad frames do not cost the sound that came with them.
            refusal = error
        if (format.codec, format.sample_rate) != (self._decoder.codec, self._decoder.input_rate):
            await self.flush_audio()
            self._decoder = RawDecoder(format.codec, format.sample_rate, VAD_SAMPLE_RATE)
        for at in range(0, len(data), size := int(second * _SLICE_S)):
            await self.turns.hear(samples := self._decoder.push(data[at : at + size]))
            await self.call.throttle.audio(len(samples) / VAD_SAMPLE_RATE)
            self.last_heard = time.monotonic()
        if refusal:
            raise refusal

    async def flush_audio(self) -> None:
        await self.turns.hear(self._decoder.flush())

    def clear_audio(self) -> None:
        self._decoder = RawDecoder(self._decoder.codec, self._decoder.input_rate, VAD_SAMPLE_RATE)
        self.outbox.send("input_audio_buffer.cleared")

    async def _handle(self, event: Json) -> None:
        if event["type"] not in self.dialect.handlers:
            raise InvalidRequestError(f"there is no event {event['type'][:100]!r}", "type", "unknown_event")
        if cause := self.turns.refused_events.get(event["type"]):
            raise InvalidRequestError(cause, code="unsupported")
        kind, handler = self.dialect.handlers[event["type"]]
        try:
            fields = validate(kind, event)
        except InvalidRequestError as error:
            raise InvalidRequestError(error.cause, error.param, "bad_event") from None
        await handler(self, fields)


def _at(given: object, path: str) -> object:
    for name in path.split("."):
        given = given.get(name) if isinstance(given, dict) else None
    return given
