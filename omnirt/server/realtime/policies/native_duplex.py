"""The turn policy for a natively duplex model, which takes audio in fixed-length units and decides when to speak."""

import asyncio
import time
from collections import deque
from dataclasses import replace
from functools import partial

import numpy as np

from omnirt.engine.engine import Engine
from omnirt.engine.observability.trace import Trace, classify_error
from omnirt.engine.outputs import Done
from omnirt.errors import InvalidRequestError
from omnirt.media.protocol import Samples
from omnirt.media.vad import VAD_SAMPLE_RATE, VadModel
from omnirt.protocol.inputs import AudioInput, DuplexProcessor, ImageInput
from omnirt.protocol.outputs import AudioChunk, Finish, OutputItem, TextDelta, Usage
from omnirt.protocol.stage import EndTurn
from omnirt.server.http.websocket import error_fields, new_id
from omnirt.server.realtime import turn_detection
from omnirt.server.realtime.config import SessionConfig, TurnDetection, check_config
from omnirt.server.realtime.context import SessionContext
from omnirt.server.realtime.conversation import user_message
from omnirt.server.realtime.input_parsing import to_audio_input
from omnirt.server.realtime.policies.base import TurnPolicy
from omnirt.server.realtime.response import Response, ResponseManager, Status, final_status
from omnirt.server.realtime.transcription import InputTranscriber

_MAX_RESPONSE_S = 600  # A longer turn continues in a new response, since a response keeps all of its text.
_MAX_SPEECH_SAMPLES = 60 * VAD_SAMPLE_RATE  # in the VAD's buffer
_NO_TRANSCRIPTION_SESSION = "this model decides by itself when to speak; for transcripts alone, leave out duplex=1"
_NO_MANUAL_TURNS = "this model takes audio and decides when to speak; to request responses yourself, leave out duplex=1"


async def open_duplex(engine: Engine, config: SessionConfig) -> DuplexProcessor:
    options = config.chat_options()
    sampling = {name: value for name, value in options.sampling.items() if name in ("temperature", "seed")}
    options = replace(options, sampling=sampling, tools=None)
    return await engine.open_duplex(config.instructions, options, config.extra_body.force_listen_count)


class DuplexResponseManager(ResponseManager):
    """Sends units down one open request stream, and turns each of the model's turns into a response.

    A new turn replaces the later stages' prompts. So a unit that may start a turn waits until all stages have finished
    the units before it. Only a unit that continues a turn enters the first stage sooner.
    """

    def __init__(self, context: SessionContext) -> None:
        super().__init__(context)
        self._processor: DuplexProcessor | None = None
        max_units = context.engine.session_settings.max_pending_turns_per_session
        self._waiting = asyncio.Queue[tuple[AudioInput, list[ImageInput]]](max_units)
        self._num_in_flight = 0  # units in the stages
        self._num_muted = 0  # how many of them belong to an interrupted turn
        self._response_s = 0.0  # of the active response
        self._arrival_times = deque[float]()  # of the units that are queued or in a stage
        self._trace: Trace | None = None  # of the latest response
        self._usage = Usage()  # of the active response's units that the first stage has finished
        self._unit_tokens = 0  # text tokens of the unit that it is working on

    @property
    def has_units(self) -> bool:
        return bool(self._arrival_times)

    @property
    def started(self) -> bool:
        return self._processor is not None

    async def start(self) -> DuplexProcessor:
        if self._processor is None:
            processor = await open_duplex(self._context.engine, self._context.config)
            self._stream.open(processor.stage_requests, self._context.config.playback_speed)
            self._processor = processor
            self._context.spawn(self._run_units(processor))
        return self._processor

    async def add_unit(self, audio: AudioInput, images: list[ImageInput]) -> None:
        await self._waiting.put((audio, images))
        self._arrival_times.append(time.monotonic())

    def _interrupt(self) -> None:
        """The later stages drop their work. The first keeps its context, and still takes the units in flight."""
        assert self._processor is not None
        self._num_muted = self._num_in_flight
        self._stream.send(self._processor.interrupt())
        self._flush_usage()

    def _end(self, status: Status, reason: str | None = None, error: Exception | None = None) -> None:
        self._stream.end_trace({"completed": "stop", "incomplete": "length"}.get(status, "aborted"))
        super()._end(status, reason, error)

    def _flush_usage(self) -> None:
        usage, self._usage = self._usage, Usage()
        usage.generated_tokens += self._unit_tokens
        self._unit_tokens = 0
        if self.active:
            self.active.usage = usage

    async def _run_units(self, processor: DuplexProcessor) -> None:
        try:
            while True:
                if not self._num_in_flight:
                    await self._send_unit(processor)
                await self._read_unit(processor)
        except Exception as error:
            self._stream.end_trace(classify_error(error), error)
            self._stream.close()
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        """Close the session, since the model can take no more input."""
        self._flush_usage()
        response, self.active = self.active, None
        if response:
            response.end("failed", error=error)
        self._context.events.send_error(error)
        self._context.end(error_fields(error)["code"])

    async def _send_unit(self, processor: DuplexProcessor) -> None:
        update = await asyncio.to_thread(processor.make_unit, *await self._waiting.get())
        self._stream.send(update, EndTurn())
        self._num_in_flight += 1

    async def _read_unit(self, processor: DuplexProcessor) -> None:
        first_stage, done = processor.stage_requests[0].stage, None

        async def on_stage_finish(stage: int, finish: Finish) -> None:
            if stage != first_stage:
                return
            if not self._num_muted:
                self._usage.prompt_tokens += finish.usage.prompt_tokens
                self._usage.generated_tokens += finish.usage.generated_tokens
                self._unit_tokens = 0
            if finish.reason == "length" and not self._waiting.empty():
                await self._send_unit(processor)

        try:
            async for event in self._stream.read_turn(on_stage_finish):
                if isinstance(event, Done):
                    done = event
                elif not self._num_muted:
                    await self._add_output(event)
        except InvalidRequestError as error:  # Its hint is meant for chat requests.
            if error.code != "context_length_exceeded":
                raise
        if done is None or not self._stream.is_open:
            raise self._context_full_error(done)
        self._num_in_flight -= 1
        self._arrival_times.popleft()
        if self._num_muted:
            self._num_muted -= 1
        elif done.stages[first_stage].reason == "stop":
            self._flush_usage()
            if self.active:
                self._end(*final_status(done))
            else:
                self._context.events.send("response.listen")
        elif response := self.active:
            self._response_s += processor.unit_s
            if self._response_s >= _MAX_RESPONSE_S:
                self._flush_usage()
                self.active = None
                self._stream.end_trace("length")
                response.end("incomplete", "max_output_tokens")

    async def _add_output(self, item: OutputItem) -> None:
        self._unit_tokens += isinstance(item, TextDelta)
        if self.active is None and _has_content(item):
            self.active = self.last = Response(self._context, self._context.config)
            self._response_s = 0
            self._trace = self._stream.start_trace("turn", self._context.config.playback_speed, self._arrival_times[0])
        if self.active:
            if self._trace and isinstance(item, AudioChunk) and len(item.samples):
                self._trace.record_audio(len(item.samples) / item.sample_rate)
            self.active.add_output(item)
            await self._context.events.wait_for_capacity()

    def _context_full_error(self, done: Done | None) -> InvalidRequestError:
        full = [stage for stage, end in done.stages.items() if end.reason == "context_full"] if done else []
        index = min(full, default=0)
        stage = self._context.engine.info.stages[index]
        key = "talker_rollover" if index else "thinker_window_tokens"
        cause = f"the session has filled the {stage.name}'s context; open a new one, or turn on duplex_session.{key}"
        return InvalidRequestError(cause, code="context_length_exceeded")


def _has_content(item: OutputItem) -> bool:
    if isinstance(item, AudioChunk):
        return bool(len(item.samples))
    return isinstance(item, TextDelta) and bool(item.text.strip())


class NativeDuplexPolicy(TurnPolicy):
    """Cuts the input audio into units for the model. The VAD serves only barge-in, transcripts and `idle`.

    No audio piles up, because a client that is ahead of the model is not read. Deleting or truncating an item does
    not change the model's context.
    """

    ignored_fields = (
        "max_output_tokens",
        "ignore_eos",
        "tools",
        "tool_choice",
        "parallel_tool_calls",
        "reasoning",
        "truncation",
        "extra_body.auto_response",
    )
    unsupported_events = dict.fromkeys(
        ("response.create", "conversation.item.create", "input.text.append"), _NO_MANUAL_TURNS
    )
    responses: DuplexResponseManager

    def __init__(self, context: SessionContext, vad: VadModel) -> None:
        super().__init__(context, vad)
        self.responses = DuplexResponseManager(context)
        context.config = context.config.updated({"turn_detection": None}, "session")[0]
        self._vad_buffer, self._speech_item_id = turn_detection.InputAudioBuffer(vad, _MAX_SPEECH_SAMPLES), ""
        self._transcriber = InputTranscriber(context)
        self._partial_unit = np.zeros(0, np.float32)

    @property
    def _input_pending(self) -> bool:
        """The model may respond to any unit. Between two units, only the VAD knows that the user is speaking."""
        return self._vad_buffer.speaking or self.responses.has_units or self._transcriber.busy

    async def configure(self, config: SessionConfig) -> None:
        if config.type == "transcription":
            raise InvalidRequestError(_NO_TRANSCRIPTION_SESSION, "session.type", "invalid_session_config")
        if self.responses.started and _fixed_fields(config) != _fixed_fields(self.context.config):
            cause = "the model has received audio, so its instructions, voice and sampling are fixed"
            raise InvalidRequestError(cause, "session", "session_update_unsupported")
        await check_config(self.context.engine, config, "session", partial(open_duplex, self.context.engine))
        self.context.config = config

    async def append_audio(self, samples: Samples) -> None:
        if not len(samples):
            return
        unit_samples = round(VAD_SAMPLE_RATE * (await self.responses.start()).unit_s)
        pending_input = self.context.pending_input
        self._detect(samples)
        self._partial_unit = np.concatenate([self._partial_unit, samples])
        while len(self._partial_unit) >= unit_samples:
            unit = to_audio_input(self.context, self._partial_unit[:unit_samples])
            await self.responses.add_unit(unit, pending_input.frames)
            self._partial_unit, pending_input.frames = self._partial_unit[unit_samples:], []

    async def commit(self) -> None:
        """Pad the partial unit with silence and send it."""
        if len(self._partial_unit):
            unit_samples = round(VAD_SAMPLE_RATE * (await self.responses.start()).unit_s)
            await self.append_audio(np.zeros(-len(self._partial_unit) % unit_samples, np.float32))
        if self._vad_buffer.speaking and self._transcriber.enabled:  # No more audio may come to end it.
            self._end_speech(self._vad_buffer.position_ms, self._vad_buffer.take())

    def clear(self) -> None:
        self._partial_unit, self.context.pending_input.frames = self._partial_unit[:0], []

    def _detect(self, samples: Samples) -> None:
        """Run the VAD. Without turn detection it sends no events, but transcripts and `idle` still need it."""
        detection, send = self.context.config.audio.input.turn_detection, self.context.events.send
        for event in self._vad_buffer.push(samples, detection or TurnDetection()):
            match event:
                case turn_detection.SpeechStarted() if detection:
                    self._speech_item_id = new_id("item")
                    send("input_audio_buffer.speech_started", audio_start_ms=event.at_ms, item_id=self._speech_item_id)
                    self._send_overlap_decision(detection.interrupt_response)
                    if detection.interrupt_response:
                        self.interrupt("turn_detected")
                case turn_detection.SpeechPaused() | turn_detection.SpeechResumed():
                    self._transcriber.speculate(event)
                case turn_detection.SpeechStopped():
                    self._end_speech(event.at_ms, event.samples)

    def _end_speech(self, at_ms: int, samples: Samples) -> None:
        """Add a user item, only to carry the transcript: the model already has the audio."""
        item_id, self._speech_item_id = self._speech_item_id, ""
        if item_id and self.context.config.audio.input.turn_detection:
            self.context.events.send("input_audio_buffer.speech_stopped", audio_end_ms=at_ms, item_id=item_id)
        if self._transcriber.enabled:
            item = user_message(item_id or new_id("item"), [{"type": "input_audio", "transcript": None}])
            self.context.add_turn(item, has_audio=True)
            self._transcriber.end_turn(item, samples)
        self._transcriber.cancel_speculative()


def _fixed_fields(config: SessionConfig) -> tuple[object, ...]:
    """The parts of the config that cannot change once the request stream is open."""
    reference_bytes = config.reference and config.reference.samples.tobytes()
    voice = (reference_bytes or config.audio.output.voice) if config.has_audio_output else None
    return config.instructions, voice, config.temperature, config.seed, config.extra_body.force_listen_count
