"""The user's side of a session that takes turns: from samples to committed turns."""

from typing import Protocol

from omnirt.errors import InvalidRequestError
from omnirt.media.protocol import Samples
from omnirt.media.vad import VAD_FRAME_SAMPLES, VAD_SAMPLE_RATE, VadModel
from omnirt.protocol.inputs import AudioInput
from omnirt.server.http.websocket import Json, new_id
from omnirt.server.realtime.context import Draft, SessionContext
from omnirt.server.realtime.endpointing import Endpointer, Paused, Resumed, Started, Stopped
from omnirt.server.realtime.items import Item, user_message
from omnirt.server.realtime.reading import to_sound
from omnirt.server.realtime.settings import TurnDetection
from omnirt.server.realtime.transcription import Transcriber


class SpeechEvents(Protocol):
    def speech_started(self, detection: TurnDetection) -> None: ...

    def speech_committed(self, item: Item, asks: bool) -> None:
        """It `asks` for a response if the client need not."""


class AudioInputHandler:
    def __init__(self, call: SessionContext, vad: VadModel, transcriber: Transcriber, events: SpeechEvents) -> None:
        self._call, self._transcriber, self._events = call, transcriber, events
        self._most_samples = call.engine.session_settings.max_pending_input_bytes_per_session // 4
        self._keeps_sound = call.engine.info.end_to_end
        if self._keeps_sound:  # A turn must fit in the history; server VAD ends it up to a frame late.
            self._most_samples = min(
                self._most_samples,
                call.history.most_samples * VAD_SAMPLE_RATE // call.engine.info.input_rate - VAD_FRAME_SAMPLES,
            )
        self._endpointer = Endpointer(vad, self._most_samples)
        self._item_id = new_id("item")
        self._idle_from_ms: int | None = None

    @property
    def holds_input(self) -> bool:
        """Whether there is any that the client has yet to commit."""
        manual = self._call.settings.audio.input.turn_detection is None
        return bool(self._call.draft.text or (manual and self._endpointer.held))

    def check_room(self, seconds: float) -> None:
        manual = self._call.settings.audio.input.turn_detection is None
        if manual and self._endpointer.held + seconds * VAD_SAMPLE_RATE > self._most_samples:
            cause = f"the input buffer holds {self._most_samples / VAD_SAMPLE_RATE:.0f} s; commit or clear it first"
            raise InvalidRequestError(cause, "audio", "input_backpressure")

    def stop_detecting(self) -> None:
        """Speech that is under way stays in the buffer, for the client to commit."""
        self._endpointer.speaking = False
        self._transcriber.drop_early()

    def hear(self, samples: Samples) -> None:
        detection, send = self._call.settings.audio.input.turn_detection, self._call.outbox.send
        for change in self._endpointer.push(samples, detection):
            match change:
                case Started():
                    assert detection is not None
                    self._idle_from_ms = None
                    send("input_audio_buffer.speech_started", audio_start_ms=change.at_ms, item_id=self._item_id)
                    self._events.speech_started(detection)
                case Paused():
                    self._transcriber.start_early(change.samples)
                case Resumed():
                    self._transcriber.drop_early()
                case Stopped():
                    assert detection is not None
                    send("input_audio_buffer.speech_stopped", audio_end_ms=change.at_ms, item_id=self._item_id)
                    self._call.engine.metrics.record_vad_delay(change.silent_ms / 1000)
                    self._commit(change.samples, detection.create_response)

    def check_idle_timeout(self) -> None:
        detection, since_ms = self._call.settings.audio.input.turn_detection, self._idle_from_ms
        if since_ms is None or not (detection and detection.idle_timeout_ms):
            return
        if (now_ms := self._endpointer.position_ms) - since_ms >= detection.idle_timeout_ms:
            self._idle_from_ms = None
            span = {"audio_start_ms": since_ms, "audio_end_ms": now_ms}
            self._call.outbox.send("input_audio_buffer.timeout_triggered", item_id=self._item_id, **span)
            self._events.speech_committed(self._add_turn([{"type": "input_audio", "transcript": "..."}]), True)

    def commit(self, respond: bool) -> None:
        if not (self._endpointer.held or self._call.draft.text):
            raise InvalidRequestError("the input buffer holds no audio", code="input_audio_buffer_empty")
        self._commit(self._endpointer.take(), respond)

    def commit_text(self) -> Item | None:
        return self._add_turn([]) if self._call.draft.text else None

    def clear(self) -> None:
        self._endpointer.take()
        self._transcriber.drop_early()
        self._call.draft = Draft()

    def expect_speech(self, in_ms: float) -> None:
        """The idle timeout runs from then, by the input's own clock."""
        self._idle_from_ms = self._endpointer.position_ms + int(in_ms)

    def _commit(self, samples: Samples, respond: bool) -> None:
        sound = to_sound(self._call, samples) if len(samples) and self._keeps_sound else None
        item = self._add_turn([{"type": "input_audio", "transcript": None}], sound)
        self._transcriber.end_turn(item, samples)
        self._events.speech_committed(item, respond)

    def _add_turn(self, audio: list[Json], sound: AudioInput | None = None) -> Item:
        draft, self._call.draft = self._call.draft, Draft()
        written = [{"type": "input_text", "text": draft.text}] if draft.text else []
        content = [*({"type": "input_image"} for _ in draft.frames), *written, *audio]
        item_id = new_id("item")
        if audio:  # Speech that is under way has announced its id, which written text must not take.
            item_id, self._item_id = self._item_id, item_id
        item = Item(user_message(item_id, content), dict(enumerate(draft.frames)))
        if sound is not None:
            item.sounds[len(content) - 1] = sound
        self._call.add_turn(item, spoken=bool(audio))
        return item
