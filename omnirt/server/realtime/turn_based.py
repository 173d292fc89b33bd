"""The policy of a session that takes turns. It tells `TurnState` what happens, and does what that decides."""

import re
import time

from omnirt.errors import InvalidRequestError
from omnirt.media.protocol import Samples
from omnirt.media.vad import VAD_SAMPLE_RATE, VadModel
from omnirt.server.realtime import client_events as events
from omnirt.server.realtime.audio_input import AudioInputHandler
from omnirt.server.realtime.context import SessionContext
from omnirt.server.realtime.defaults import checked
from omnirt.server.realtime.items import Item, NewItem, NewOutput
from omnirt.server.realtime.policy import TurnPolicy
from omnirt.server.realtime.reading import check_pictures, read_item
from omnirt.server.realtime.response import Response
from omnirt.server.realtime.response_manager import ResponseManager, ResponseRequest
from omnirt.server.realtime.settings import Settings, TurnDetection
from omnirt.server.realtime.transcription import Transcriber
from omnirt.server.realtime.turn_state import (
    Action,
    AwaitSpeech,
    Content,
    DropQuestion,
    InterruptResponse,
    Phase,
    StartResponse,
    TurnState,
)
from omnirt.server.realtime.window import Window

_SENTENCE_END = re.compile(r"(?<!\.)[.!?\u3002\uff01\uff1f\u061f\u0964]['\"\u201d)]*$")  # An ellipsis is none.


class TurnBasedPolicy(TurnPolicy):
    without_effect = ("extra_body.force_listen_count",)
    responses: ResponseManager

    def __init__(self, call: SessionContext, vad: VadModel) -> None:
        super().__init__(call, vad)
        self.responses = ResponseManager(call, self._response_ended)
        self._transcriber = Transcriber(call, self._transcribed)
        self._listener = AudioInputHandler(call, vad, self._transcriber, self)
        self._state = TurnState[Item, ResponseRequest]()

    @property
    def _input_pending(self) -> bool:
        return self._state.phase is not Phase.IDLE or self._listener.holds_input or self._transcriber.busy

    async def configure(self, settings: Settings) -> None:
        before, self.call.settings = self.call.settings, await checked(self.call.engine, settings, "session", self._try)
        if (settings.instructions, settings.tools) != (before.instructions, before.tools):
            self.responses.prime(always=True)
        if settings.audio.input.turn_detection is None:
            self._listener.stop_detecting()
            self._act(self._state.speech_discarded(time.monotonic()))

    def check_room(self, seconds: float) -> None:
        self._listener.check_room(seconds)

    async def hear(self, samples: Samples) -> None:
        self._listener.hear(samples)
        if self._state.phase is Phase.IDLE:
            self._listener.check_idle_timeout()
        await self._transcriber.room()

    async def commit(self) -> None:
        self._listener.commit(self.call.settings.extra_body.auto_response)

    def clear(self) -> None:
        self._listener.clear()
        self._act(self._state.speech_discarded(time.monotonic()))

    def cancel_input(self) -> None:
        self._act(self._state.input_cancelled())
        self.clear()

    async def add_item(self, event: events.ItemCreate) -> None:
        history = self.call.history
        item, sounds = await read_item(self.call, event.item, "item")
        history.check_new(item)
        calls = [other.shown.get("call_id") for other in history.items]
        if isinstance(new := event.item, NewOutput) and new.call_id not in calls:
            raise InvalidRequestError(f"the conversation has no call {new.call_id!r}", "item.call_id", "item_not_found")
        history.add(item, event.previous_item_id)
        self.call.announce(item, "added", "done")
        if not self.call.engine.info.end_to_end:
            item.untranscribed.update(sounds)
        self._note_item(item)
        await self._take_audio(item, sounds)

    async def create_response(self, options: events.ResponseOptions) -> None:
        settings, items, kept = self.call.settings, None, options.conversation != "none"
        if options.model_extra or settings.type != "realtime":
            settings = settings.changed(options.model_extra or {}, "response")[0]
            settings = settings.model_copy(update={"type": "realtime"})
            settings = await checked(self.call.engine, settings, "response", self._try)
        if options.input is not None:
            check_pictures(self.call, options.input, "response.input")
            items = [await self._input(new, f"response.input[{n}]") for n, new in enumerate(options.input)]
        self.responses.check_free()
        if kept and items is None and self._state.take_refusal() and not self.call.draft.text:
            cause = "the last input was refused or failed, so there is nothing new to answer; send it again"
            raise InvalidRequestError(cause, code="no_new_input")
        if written := self._listener.commit_text():
            self._note_item(written)
        request = ResponseRequest(settings, items, kept, options.metadata)
        self._act(self._state.response_requested(request, time.monotonic(), kept, items is None))

    def input_refused(self) -> None:
        self._state.input_refused()

    def item_deleted(self, item: Item) -> None:
        self._act(self._state.item_deleted(item))

    def answer_revised(self, item: Item) -> None:
        if (last := self.responses.last) and last.message is item and last.kept and not last.heard:
            self._act(self._state.answer_unheard())

    def speech_started(self, detection: TurnDetection) -> None:
        self._announce_overlap(detection.interrupt_response)
        asks = detection.create_response and self.call.settings.type == "realtime"
        self._act(self._state.speech_started(detection.interrupt_response, asks))
        if detection.interrupt_response:  # A response that has ended may still be playing.
            self.interrupt("turn_detected")

    def speech_committed(self, item: Item, asks: bool) -> None:
        asks = asks and self.call.settings.type == "realtime"
        self._act(self._state.speech_committed(item, _content(item), time.monotonic(), asks))
        self._forget_evicted()

    def _transcribed(self, item: Item) -> None:
        if item.failure:
            self._state.input_refused()
        self._act(self._state.transcribed(item, _content(item)))

    def _response_ended(self, response: Response) -> None:
        self._act(self._state.response_ended(response.heard))

    def _act(self, actions: list[Action[Item, ResponseRequest]]) -> None:
        for action in actions:
            match action:
                case StartResponse():
                    request = action.request or ResponseRequest(self.call.settings)
                    self.responses.respond(request, action.inputs, action.turn_ended_at)
                case InterruptResponse():
                    self.responses.cancel("turn_detected")
                case DropQuestion():
                    for item in action.items:
                        item.dropped = True
                case AwaitSpeech():
                    self._listener.expect_speech(self.responses.last.unplayed_ms if self.responses.last else 0)

    def _note_item(self, item: Item) -> None:
        is_output = item.shown["type"] == "function_call_output"
        content = "context" if is_output else _content(item) if item.role == "user" else None
        self._act(self._state.item_added(item, content))
        self._forget_evicted()

    def _forget_evicted(self) -> None:
        """The history is bounded even where nothing is ever answered, and the state must not outgrow it."""
        kept = set(self.call.history.items)
        for item in self._state.unanswered:
            if item not in kept:
                self.item_deleted(item)

    async def _try(self, settings: Settings) -> None:
        await Window(self.call.engine, settings).route([])

    async def _input(self, new: NewItem | events.ItemReference, param: str) -> Item:
        if isinstance(new, events.ItemReference):
            return self.call.history.find(new.id, f"{param}.id")
        item, sounds = await read_item(self.call, new, param)
        await self._take_audio(item, sounds)
        return item

    async def _take_audio(self, item: Item, sounds: dict[int, Samples]) -> None:
        if self.call.engine.info.end_to_end:
            for place, samples in sounds.items():
                self._transcriber.transcribe(item, place, samples)
            if item.sounds:
                await self.call.throttle.audio(item.samples / self.call.engine.info.input_rate)
            return
        waiting = dict(sounds)
        try:
            for place, samples in sounds.items():
                self._transcriber.transcribe(item, place, waiting.pop(place))
                await self.call.throttle.audio(len(samples) / VAD_SAMPLE_RATE)
                await self._transcriber.room()
        finally:  # A session that resumes has lost its connection here, and would wait for these for ever.
            if waiting:
                item.untranscribed -= waiting.keys()
                self._transcribed(item)


def _content(item: Item) -> Content:
    if item.untranscribed:
        return "pending"
    if not (parts := item.parts()):
        return "nothing"
    if item.sounds:
        return "message"
    if not any(isinstance(part, str) for part in parts):
        return "context"
    heard = (item.shown["content"][-1].get("transcript") or "").strip()
    return "fragment" if heard and (heard[0].islower() or not _SENTENCE_END.search(heard)) else "message"
