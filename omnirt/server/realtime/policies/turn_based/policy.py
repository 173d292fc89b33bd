"""Turns input audio and items into events for `TurnState`, and carries out the actions that it returns."""

import re
import time

from omnirt.errors import InvalidRequestError
from omnirt.media.protocol import Samples
from omnirt.media.vad import VAD_FRAME_SAMPLES, VAD_SAMPLE_RATE, VadModel
from omnirt.server.http.websocket import Json, new_id
from omnirt.server.realtime import client_events as events
from omnirt.server.realtime import turn_detection
from omnirt.server.realtime.config import SessionConfig, TurnDetection, check_config
from omnirt.server.realtime.context import PendingInput, SessionContext
from omnirt.server.realtime.conversation import ConversationItem, user_message
from omnirt.server.realtime.input_parsing import check_image_count, load_item, to_audio_input
from omnirt.server.realtime.policies.base import TurnPolicy
from omnirt.server.realtime.policies.turn_based import state
from omnirt.server.realtime.policies.turn_based.context_window import ContextWindow
from omnirt.server.realtime.policies.turn_based.responses import ResponseRequest, TurnResponseManager
from omnirt.server.realtime.response import Response
from omnirt.server.realtime.transcription import InputTranscriber

_SENTENCE_END = re.compile(r"(?<!\.)[.!?\u3002\uff01\uff1f\u061f\u0964]['\"\u201d)]*$")  # not an ellipsis


class TurnBasedPolicy(TurnPolicy):
    ignored_fields = ("extra_body.force_listen_count",)
    responses: TurnResponseManager

    def __init__(self, context: SessionContext, vad: VadModel) -> None:
        super().__init__(context, vad)
        self.responses = TurnResponseManager(context, self._response_ended)
        self._transcriber = InputTranscriber(context, self._transcribed)
        self._max_samples = context.engine.session_settings.max_pending_input_bytes_per_session // 4
        if context.engine.info.end_to_end:  # A turn must fit in the history; server VAD ends it up to a frame late.
            history_samples = context.history.max_samples * VAD_SAMPLE_RATE // context.engine.info.input_sample_rate
            self._max_samples = min(self._max_samples, history_samples - VAD_FRAME_SAMPLES)
        self._buffer = turn_detection.InputAudioBuffer(vad, self._max_samples)
        self._speech_item_id = new_id("item")
        self._idle_from_ms: int | None = None  # on the input audio's clock
        self._state = state.TurnState[ConversationItem, ResponseRequest]()

    @property
    def _detection(self) -> TurnDetection | None:
        return self.context.config.audio.input.turn_detection

    @property
    def _input_pending(self) -> bool:
        uncommitted = self.context.pending_input.text or (self._detection is None and self._buffer.num_samples)
        return bool(uncommitted) or self._state.phase is not state.TurnPhase.IDLE or self._transcriber.busy

    async def configure(self, config: SessionConfig) -> None:
        before = self.context.config
        await check_config(self.context.engine, config, "session", self._dry_run)
        self.context.config = config
        if (config.instructions, config.tools) != (before.instructions, before.tools):
            self.responses.prefill_ahead(always=True)
        if config.audio.input.turn_detection is None:
            self._buffer.speaking = False  # Speech in progress stays in the buffer, for the client to commit.
            self._transcriber.cancel_speculative()
            self._apply(self._state.speech_discarded(time.monotonic()))

    def check_capacity(self, seconds: float) -> None:
        if self._detection is None and self._buffer.num_samples + seconds * VAD_SAMPLE_RATE > self._max_samples:
            cause = f"the input buffer holds {self._max_samples / VAD_SAMPLE_RATE:.0f} s; commit or clear it first"
            raise InvalidRequestError(cause, "audio", "input_backpressure")

    async def append_audio(self, samples: Samples) -> None:
        detection, send = self._detection, self.context.events.send
        for event in self._buffer.push(samples, detection):
            assert detection is not None
            match event:
                case turn_detection.SpeechStarted():
                    self._idle_from_ms = None
                    send("input_audio_buffer.speech_started", audio_start_ms=event.at_ms, item_id=self._speech_item_id)
                    self._speech_started(detection)
                case turn_detection.SpeechPaused() | turn_detection.SpeechResumed():
                    self._transcriber.speculate(event)
                case turn_detection.SpeechStopped():
                    send("input_audio_buffer.speech_stopped", audio_end_ms=event.at_ms, item_id=self._speech_item_id)
                    self.context.engine.metrics.record_vad_delay(event.silent_ms / 1000)
                    self._commit_audio(event.samples, detection.create_response)
        if self._state.phase is state.TurnPhase.IDLE:
            self._check_idle_timeout()
        await self._transcriber.wait_for_capacity()

    async def commit(self) -> None:
        if not (self._buffer.num_samples or self.context.pending_input.text):
            raise InvalidRequestError("the input buffer holds no audio", code="input_audio_buffer_commit_empty")
        self._commit_audio(self._buffer.take(), self.context.config.extra_body.auto_response)

    def clear(self) -> None:
        self._buffer.take()
        self._transcriber.cancel_speculative()
        self.context.pending_input = PendingInput()
        self._apply(self._state.speech_discarded(time.monotonic()))

    def cancel_input(self) -> None:
        self._apply(self._state.input_cancelled())
        self.clear()

    async def add_item(self, event: events.ItemCreate) -> None:
        history = self.context.history
        item, to_transcribe = await load_item(self.context, event.item, "item")
        history.check_new(item)
        call_ids = [other.wire.get("call_id") for other in history.items]
        if isinstance(new := event.item, events.NewFunctionOutput) and new.call_id not in call_ids:
            cause = f"the conversation has no function call {new.call_id!r}"
            raise InvalidRequestError(cause, "item.call_id", "item_not_found")
        history.add(item, event.previous_item_id)
        self.context.send_item_events(item, "added", "done")
        if not self.context.engine.info.end_to_end:
            item.untranscribed.update(to_transcribe)
        self._item_added(item)
        await self._transcribe_item(item, to_transcribe)

    async def create_response(self, options: events.ResponseOptions) -> None:
        config, items, in_conversation = self.context.config, None, options.conversation != "none"
        if options.model_extra or config.type != "realtime":
            config = config.updated(options.model_extra or {}, "response")[0]
            config = config.model_copy(update={"type": "realtime"})
            await check_config(self.context.engine, config, "response", self._dry_run)
        if options.input is not None:
            check_image_count(self.context, options.input, "response.input")
            items = [await self._load_input(new, f"response.input[{n}]") for n, new in enumerate(options.input)]
        self.responses.check_not_active()
        answers_conversation = in_conversation and items is None
        if answers_conversation and self._state.consume_rejection() and not self.context.pending_input.text:
            cause = "the last input was refused or failed, so there is nothing new to answer; send it again"
            raise InvalidRequestError(cause, code="no_new_input")
        if self.context.pending_input.text:
            self._item_added(self._add_turn([]))
        request = ResponseRequest(config, items, in_conversation, options.metadata)
        self._apply(self._state.response_requested(request, time.monotonic(), in_conversation, items is None))

    def input_rejected(self) -> None:
        self._state.input_rejected()

    def item_deleted(self, item: ConversationItem) -> None:
        self._apply(self._state.item_deleted(item))

    def item_truncated(self, item: ConversationItem) -> None:
        if (last := self.responses.last) and last.message is item and last.in_conversation and not last.delivered:
            self._apply(self._state.response_undelivered())

    def _speech_started(self, detection: TurnDetection) -> None:
        self._send_overlap_decision(detection.interrupt_response)
        auto_respond = detection.create_response and self.context.config.type == "realtime"
        self._apply(self._state.speech_started(detection.interrupt_response, auto_respond))
        if detection.interrupt_response:  # A response that has ended may still be playing.
            self.interrupt("turn_detected")

    def _check_idle_timeout(self) -> None:
        """If the user has been silent for `idle_timeout_ms`, commit a placeholder turn that prompts the model."""
        detection, since_ms = self._detection, self._idle_from_ms
        if since_ms is None or not (detection and detection.idle_timeout_ms):
            return
        if (now_ms := self._buffer.position_ms) - since_ms >= detection.idle_timeout_ms:
            self._idle_from_ms = None
            span = {"audio_start_ms": since_ms, "audio_end_ms": now_ms}
            self.context.events.send("input_audio_buffer.timeout_triggered", item_id=self._speech_item_id, **span)
            self._speech_committed(self._add_turn([{"type": "input_audio", "transcript": "..."}]), True)

    def _commit_audio(self, samples: Samples, auto_respond: bool) -> None:
        item = self._add_turn([{"type": "input_audio", "transcript": None}], samples)
        self._transcriber.end_turn(item, samples)
        self._speech_committed(item, auto_respond)

    def _add_turn(self, audio_parts: list[Json], samples: Samples | None = None) -> ConversationItem:
        pending_input, self.context.pending_input = self.context.pending_input, PendingInput()
        text = [{"type": "input_text", "text": pending_input.text}] if pending_input.text else []
        content = [*({"type": "input_image"} for _ in pending_input.frames), *text, *audio_parts]
        item_id = new_id("item")
        if audio_parts:  # `speech_started` has announced this id, so a text-only turn must not use it.
            item_id, self._speech_item_id = self._speech_item_id, item_id
        item = user_message(item_id, content)
        item.images = dict(enumerate(pending_input.frames))
        if samples is not None and len(samples) and self.context.engine.info.end_to_end:
            item.audio[len(content) - 1] = to_audio_input(self.context, samples)
        self.context.add_turn(item, has_audio=bool(audio_parts))
        return item

    def _speech_committed(self, item: ConversationItem, auto_respond: bool) -> None:
        auto_respond = auto_respond and self.context.config.type == "realtime"
        self._apply(self._state.speech_committed(item, _classify(item), time.monotonic(), auto_respond))
        self._drop_evicted()

    def _transcribed(self, item: ConversationItem) -> None:
        if item.transcription_error:
            self._state.input_rejected()
        self._apply(self._state.transcribed(item, _classify(item)))

    def _response_ended(self, response: Response) -> None:
        self._apply(self._state.response_ended(response.delivered))

    def _apply(self, actions: state.Actions[ConversationItem, ResponseRequest]) -> None:
        for action in actions:
            match action:
                case state.StartResponse():
                    request = action.request or ResponseRequest(self.context.config)
                    self.responses.respond(request, action.inputs, action.turn_ended_at)
                case state.InterruptResponse():
                    self.responses.cancel("turn_detected")
                case state.DropQuestion():
                    for item in action.items:
                        item.dropped = True
                case state.AwaitSpeech():
                    unplayed_ms = self.responses.last.unplayed_ms if self.responses.last else 0
                    self._idle_from_ms = self._buffer.position_ms + int(unplayed_ms)

    def _item_added(self, item: ConversationItem) -> None:
        kind = _classify(item) if item.role == "user" else None
        if item.wire["type"] == "function_call_output":
            kind = "background"
        self._apply(self._state.item_added(item, kind))
        self._drop_evicted()

    def _drop_evicted(self) -> None:
        """Drop the items that the history has evicted, so that the state is bounded even if nothing is answered."""
        present = set(self.context.history.items)
        for item in self._state.unanswered:
            if item not in present:
                self.item_deleted(item)

    async def _dry_run(self, config: SessionConfig) -> None:
        await ContextWindow(self.context.engine, config).build_requests([])

    async def _load_input(self, new: events.NewItem | events.ItemReference, param: str) -> ConversationItem:
        if isinstance(new, events.ItemReference):
            return self.context.history.find(new.id, f"{param}.id")
        item, to_transcribe = await load_item(self.context, new, param)
        await self._transcribe_item(item, to_transcribe)
        return item

    async def _transcribe_item(self, item: ConversationItem, to_transcribe: dict[int, Samples]) -> None:
        """Start transcribing a new item's audio, and charge it to the rate limiter."""
        if self.context.engine.info.end_to_end:
            for index, samples in to_transcribe.items():
                self._transcriber.transcribe(item, index, samples)
            if item.audio:
                await self.context.rate_limiter.charge_audio(item.samples / self.context.engine.info.input_sample_rate)
            return
        remaining = dict(to_transcribe)
        try:
            for index, samples in to_transcribe.items():
                self._transcriber.transcribe(item, index, remaining.pop(index))
                await self.context.rate_limiter.charge_audio(len(samples) / VAD_SAMPLE_RATE)
                await self._transcriber.wait_for_capacity()
        finally:  # If the connection drops here, the resumed session must not wait for these transcripts forever.
            if remaining:
                item.untranscribed -= remaining.keys()
                self._transcribed(item)


def _classify(item: ConversationItem) -> state.InputKind:
    if item.untranscribed:
        return "pending"
    if not (parts := item.parts()):
        return "empty"
    if item.audio:
        return "message"
    if not any(isinstance(part, str) for part in parts):
        return "background"
    transcript = (item.wire["content"][-1].get("transcript") or "").strip()
    return "fragment" if transcript and (transcript[0].islower() or not _SENTENCE_END.search(transcript)) else "message"
