"""The policy for a natively duplex model, which hears every unit of input and itself decides when to speak."""

import numpy as np

from omnirt.errors import InvalidRequestError
from omnirt.media.protocol import Samples
from omnirt.media.vad import VAD_SAMPLE_RATE, VadModel
from omnirt.server.http.websocket import new_id
from omnirt.server.realtime.context import SessionContext
from omnirt.server.realtime.defaults import checked
from omnirt.server.realtime.endpointing import Endpointer, Paused, Resumed, Started, Stopped
from omnirt.server.realtime.items import Item, user_message
from omnirt.server.realtime.policy import TurnPolicy
from omnirt.server.realtime.reading import to_sound
from omnirt.server.realtime.settings import Settings, TurnDetection
from omnirt.server.realtime.transcription import Transcriber
from omnirt.server.realtime.units import UnitAnswerer, open_duplex

_LONGEST_SPEECH = 60 * VAD_SAMPLE_RATE  # that the detector holds
_ONLY_TRANSCRIPTS = "this model decides by itself when to speak; for transcripts alone, leave out duplex=1"
_UNASKED = "this model hears audio and decides when to speak; for turns that you ask for, leave out duplex=1"


class NativePolicy(TurnPolicy):
    without_effect = (
        "max_output_tokens",
        "max_response_output_tokens",
        "ignore_eos",
        "tools",
        "tool_choice",
        "parallel_tool_calls",
        "reasoning",
        "reasoning_effort",
        "truncation",
        "extra_body.auto_response",
    )
    refused_events = dict.fromkeys(("response.create", "conversation.item.create", "input.text.append"), _UNASKED)
    responses: UnitAnswerer

    def __init__(self, call: SessionContext, vad: VadModel) -> None:
        super().__init__(call, vad)
        self.responses = UnitAnswerer(call)
        call.settings = call.settings.changed({"turn_detection": None}, "session")[0]
        self._detector, self._speech_id = Endpointer(vad, _LONGEST_SPEECH), ""
        self._transcriber = Transcriber(call)
        self._held = np.zeros(0, np.float32)

    @property
    def _input_pending(self) -> bool:
        """The model may answer any unit. Between two of them, only the detector knows that the user is speaking."""
        return self._detector.speaking or self.responses.has_units or self._transcriber.busy

    async def configure(self, settings: Settings) -> None:
        if settings.type == "transcription":
            raise InvalidRequestError(_ONLY_TRANSCRIPTS, "session.type", "invalid_session_config")
        if self.responses.listening and _fixed(settings) != _fixed(self.call.settings):
            cause = "the model has begun to listen, so its instructions, voice and sampling are fixed"
            raise InvalidRequestError(cause, "session", "session_update_unsupported")
        self.call.settings = await checked(self.call.engine, settings, "session", self._try)

    def check_room(self, seconds: float) -> None:
        """A client that is ahead of the model is not read, so nothing piles up."""

    async def hear(self, samples: Samples) -> None:
        if not len(samples):
            return
        size, draft = round(VAD_SAMPLE_RATE * (await self.responses.start()).unit_s), self.call.draft
        self._detect(samples)
        self._held = np.concatenate([self._held, samples])
        while len(self._held) >= size:
            await self.responses.feed(to_sound(self.call, self._held[:size]), draft.frames)
            self._held, draft.frames = self._held[size:], []

    async def commit(self) -> None:
        if len(self._held):
            size = round(VAD_SAMPLE_RATE * (await self.responses.start()).unit_s)
            await self.hear(np.zeros(-len(self._held) % size, np.float32))
        if self._detector.speaking and self._transcriber.wanted:  # No more audio may come to end it.
            self._end_speech(self._detector.position_ms, self._detector.take())

    def clear(self) -> None:
        self._held, self.call.draft.frames = self._held[:0], []

    def input_refused(self) -> None:
        """No response is ever asked for."""

    def item_deleted(self, item: Item) -> None:
        """The model remembers it all the same."""

    def answer_revised(self, item: Item) -> None:
        """The model remembers all that it wrote."""

    async def _try(self, settings: Settings) -> None:
        await open_duplex(self.call.engine, settings)

    def _detect(self, samples: Samples) -> None:
        """Without turn detection it announces no speech, but still finds it: for transcripts, and for `idle`."""
        detection, send = self.call.settings.audio.input.turn_detection, self.call.outbox.send
        for change in self._detector.push(samples, detection or TurnDetection()):
            match change:
                case Started() if detection:
                    self._speech_id = new_id("item")
                    send("input_audio_buffer.speech_started", audio_start_ms=change.at_ms, item_id=self._speech_id)
                    self._announce_overlap(detection.interrupt_response)
                    if detection.interrupt_response:
                        self.interrupt("turn_detected")
                case Paused():
                    self._transcriber.start_early(change.samples)
                case Resumed():
                    self._transcriber.drop_early()
                case Stopped():
                    self._end_speech(change.at_ms, change.samples)

    def _end_speech(self, at_ms: int, samples: Samples) -> None:
        """The model has heard it already. It becomes an item only to carry its transcript."""
        announced, self._speech_id = self._speech_id, ""
        if announced and self.call.settings.audio.input.turn_detection:
            self.call.outbox.send("input_audio_buffer.speech_stopped", audio_end_ms=at_ms, item_id=announced)
        if self._transcriber.wanted:
            item = Item(user_message(announced or new_id("item"), [{"type": "input_audio", "transcript": None}]))
            self.call.add_turn(item, spoken=True)
            self._transcriber.end_turn(item, samples)
        self._transcriber.drop_early()


def _fixed(settings: Settings) -> tuple[object, ...]:
    """What the model's route was opened with."""
    cloned = settings.reference and settings.reference.samples.tobytes()
    voice = (cloned or settings.audio.output.voice) if settings.spoken else None
    return settings.instructions, voice, settings.temperature, settings.seed, settings.extra_body.force_listen_count
