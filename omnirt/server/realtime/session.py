"""A Realtime session: parses and dispatches client events, applies config updates and decodes input audio."""

import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from omnirt.compat import realtime as compat
from omnirt.engine.engine import Engine
from omnirt.engine.requests.validation import validate
from omnirt.errors import InvalidRequestError
from omnirt.media.raw import SAMPLE_BYTES, RawDecoder
from omnirt.media.vad import VAD_SAMPLE_RATE, VadModel
from omnirt.server.http.websocket import Json, parse_event
from omnirt.server.realtime.client_events import AudioAppend
from omnirt.server.realtime.config import capabilities, default_config, get_path, load_reference, transcription_model
from omnirt.server.realtime.context import SessionContext
from omnirt.server.realtime.conversation import ConversationHistory
from omnirt.server.realtime.event_queue import ServerEventQueue
from omnirt.server.realtime.input_parsing import decode_audio, load_video_frames
from omnirt.server.realtime.policies.base import TurnPolicy

_SLICE_S = 0.25  # of audio that is processed before yielding to the event loop
# Events that carry input for a response. None is an event that could not be parsed, such as a huge item.
_INPUT_EVENTS = (None, "conversation.item.create", "input_audio_buffer.commit", "input.text.append")


@dataclass(frozen=True, slots=True)
class Dialect:
    """The client events that a session accepts: for each type, its schema and its handler."""

    handlers: Mapping[str, tuple[type[BaseModel], Callable[["Session", Any], Awaitable[None]]]]
    duplex_dialect: bool = False  # vLLM-Omni's dialect, with its extra events, sequence numbers and resume


class Session:
    """Composes a `Dialect`, which says what each event does, and a `TurnPolicy`, which decides when to respond."""

    def __init__(
        self,
        engine: Engine,
        vad: VadModel,
        dialect: Dialect,
        policy_class: type[TurnPolicy],
        transcription_only: bool = False,
    ) -> None:
        self.dialect, self.duplex_dialect = dialect, dialect.duplex_dialect
        self.last_event_at = time.monotonic()
        self.events = ServerEventQueue(engine.session_settings, self.duplex_dialect)
        config = default_config(engine, self.duplex_dialect, transcription_only)
        history = ConversationHistory.for_engine(engine)
        self.context = SessionContext(engine, config, history, self.events, self.duplex_dialect)
        self.id, self.closing = self.context.session_id, self.context.closing
        self.policy = policy_class(self.context, vad)
        self._decoder = RawDecoder("pcm_s16le", VAD_SAMPLE_RATE, VAD_SAMPLE_RATE)
        self._receiving = False

    @property
    def idle(self) -> bool:
        """Whether the session could end now without cutting anybody off."""
        return self.policy.idle and not self._receiving

    @property
    def idle_s(self) -> float:
        """Seconds since the client's last event, or since the last response finished playing."""
        last = self.policy.responses.active or self.policy.responses.last
        return time.monotonic() - max(self.last_event_at, last.busy_until if last else 0)

    def to_wire(self) -> Json:
        engine = self.context.engine
        identity = {"id": self.id, "object": "realtime.session", "model": engine.info.name}
        config, model = self.context.config.to_wire(), transcription_model(engine)
        audio_input = config["audio"]["input"]
        if audio_input["transcription"] is not None:  # Report the model in use, not the requested one.
            audio_input["transcription"] = audio_input["transcription"] | {"model": model} if model else None
        return identity | config | {"capabilities": capabilities(engine)}

    def send_updated(self, ignored: list[str]) -> None:
        self.events.send("session.updated", session=self.to_wire(), **({"ignored": ignored[:20]} if ignored else {}))

    async def receive(self, text: str | bytes) -> None:
        """Handle one client message. Any failure becomes an `error` event."""
        event: Json = {}
        try:
            await self.context.rate_limiter.charge_event(len(text))
            event = await parse_event(text)
            # A microphone sends appends without a gap, and the policy knows whether they hold speech.
            self._receiving = event["type"] != "input_audio_buffer.append"
            await self.dispatch(event)
        except Exception as error:
            if event.get("type") in _INPUT_EVENTS:
                self.policy.input_rejected()
            self.events.send_error(error, event.get("event_id"))
        finally:
            self._receiving = False
        self.last_event_at = time.monotonic()

    async def configure(self, update: Json) -> list[str]:
        """Apply all of an update or none of it, and return its ignored fields."""
        engine = self.context.engine
        reference: Json = {name: update.pop(name) for name in ("ref_audio", "ref_text") if name in update}
        config, ignored = self.context.config.updated(update, "session")
        if "ref_audio" in reference:
            config = config.with_reference(await load_reference(engine, reference))
        previous = self.to_wire()  # A value that the client only echoes is not reported as ignored.
        await self.policy.configure(config)
        unused = list(self.policy.ignored_fields)
        if not transcription_model(engine):
            unused.append("audio.input.transcription")
        if not engine.info.can_reason and "reasoning" not in unused:
            unused.append("reasoning")
        paths = [spelling for path in unused for spelling in compat.field_spellings(path)]
        return ignored + [path for path in paths if get_path(update, path) not in (None, get_path(previous, path))]

    def close(self) -> None:
        for task in self.context.tasks:
            task.cancel()
        self.policy.responses.close()

    async def append_audio(self, event: AudioAppend) -> None:
        format = self.context.config.audio.input.format.with_overrides(event.format, event.sample_rate_hz)
        data = await decode_audio(self.context, event.audio, "audio")
        bytes_per_second = SAMPLE_BYTES[format.codec] * format.sample_rate
        self.policy.check_capacity(len(data) / bytes_per_second)
        frames_error = None
        try:
            if event.video_frames:
                self.context.pending_input.frames = await load_video_frames(self.context, event.video_frames)
        except InvalidRequestError as error:  # The audio that came with bad frames is still used.
            frames_error = error
        if (format.codec, format.sample_rate) != (self._decoder.codec, self._decoder.input_rate):
            await self.flush_audio()
            self._decoder = RawDecoder(format.codec, format.sample_rate, VAD_SAMPLE_RATE)
        size = int(bytes_per_second * _SLICE_S)
        for start in range(0, len(data), size):
            samples = self._decoder.push(data[start : start + size])
            await self.policy.append_audio(samples)
            await self.context.rate_limiter.charge_audio(len(samples) / VAD_SAMPLE_RATE)
            self.last_event_at = time.monotonic()
        if frames_error:
            raise frames_error

    async def flush_audio(self) -> None:
        await self.policy.append_audio(self._decoder.flush())

    def clear_audio(self) -> None:
        self._decoder = RawDecoder(self._decoder.codec, self._decoder.input_rate, VAD_SAMPLE_RATE)
        self.events.send("input_audio_buffer.cleared")

    async def dispatch(self, event: Json) -> None:
        if event["type"] not in self.dialect.handlers:
            raise InvalidRequestError(f"there is no event {event['type'][:100]!r}", "type", "unknown_event")
        if cause := self.policy.unsupported_events.get(event["type"]):
            raise InvalidRequestError(cause, code="unsupported")
        schema, handler = self.dialect.handlers[event["type"]]
        try:
            fields = validate(schema, event)
        except InvalidRequestError as error:
            raise InvalidRequestError(error.cause, error.param, "bad_event") from None
        await handler(self, fields)
