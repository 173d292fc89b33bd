"""The model's side of a natively duplex session: units go down one open route, and its turns become responses."""

import asyncio
import time
from collections import deque
from dataclasses import replace

from omnirt.engine.engine import Engine
from omnirt.engine.observability.trace import Trace, classify_error
from omnirt.engine.outputs import Done
from omnirt.errors import InvalidRequestError
from omnirt.protocol.inputs import AudioInput, DuplexProcessor, ImageInput
from omnirt.protocol.outputs import AudioChunk, Finish, OutputItem, TextDelta, Usage
from omnirt.protocol.stage import EndTurn
from omnirt.server.http.websocket import error_fields
from omnirt.server.realtime.context import SessionContext
from omnirt.server.realtime.response import Response, Status
from omnirt.server.realtime.response_manager import Responses, ending
from omnirt.server.realtime.settings import Settings

_LONGEST_RESPONSE_S = 600  # A turn that outlasts it goes on in another, since a response holds all that it has said.


async def open_duplex(engine: Engine, settings: Settings) -> DuplexProcessor:
    options = settings.chat_options()
    sampling = {name: value for name, value in options.sampling.items() if name in ("temperature", "seed")}
    options = replace(options, sampling=sampling, tools=None)
    return await engine.open_duplex(settings.instructions, options, settings.extra_body.force_listen_count)


class UnitAnswerer(Responses):
    """A new turn replaces the later stages' prompts. So a unit that may begin one is held here until those before it
    have been spoken, and only one that continues a turn enters the first stage sooner."""

    def __init__(self, call: SessionContext) -> None:
        super().__init__(call)
        self._duplex: DuplexProcessor | None = None
        most = call.engine.session_settings.max_pending_turns_per_session
        self._waiting = asyncio.Queue[tuple[AudioInput, list[ImageInput]]](most)
        self._sent = self._muted = 0  # units in the stages, and how many of them belong to a turn that was cut off
        self._spoken_s = 0.0  # by the active response
        self._arrivals = deque[float]()  # of the units that some stage is not through with
        self._trace: Trace | None = None  # of the latest response
        self._usage = Usage()  # of the active response's units that the first stage has ended
        self._written = 0  # tokens of text, of the unit that it has not

    @property
    def has_units(self) -> bool:
        return bool(self._arrivals)

    @property
    def listening(self) -> bool:
        return self._duplex is not None

    @property
    def _speed(self) -> float | None:
        settings = self._call.settings
        return settings.audio.output.speed if settings.spoken else None

    async def start(self) -> DuplexProcessor:
        if self._duplex is None:
            duplex = await open_duplex(self._call.engine, self._call.settings)
            self._stream.open(duplex.stage_requests, self._speed)
            self._duplex = duplex
            self._call.spawn(self._run_units(duplex))
        return self._duplex

    async def feed(self, sound: AudioInput, pictures: list[ImageInput]) -> None:
        await self._waiting.put((sound, pictures))
        self._arrivals.append(time.monotonic())

    def _interrupt(self) -> None:
        """The later stages drop their work. The first keeps the call, and still hears the units on their way."""
        assert self._duplex is not None
        self._muted = self._sent
        self._stream.send(self._duplex.interrupt())
        self._settle_usage()

    def _end(self, status: Status, reason: str | None = None, error: Exception | None = None) -> Response:
        self._stream.end_trace({"completed": "stop", "incomplete": "length"}.get(status, "aborted"))
        return super()._end(status, reason, error)

    def _settle_usage(self) -> None:
        usage, self._usage = self._usage, Usage()
        usage.generated_tokens, self._written = usage.generated_tokens + self._written, 0
        if self.active:
            self.active.usage = usage

    async def _run_units(self, duplex: DuplexProcessor) -> None:
        try:
            while True:
                if not self._sent:
                    await self._send(duplex)
                await self._run_unit(duplex)
        except Exception as error:
            self._stream.end_trace(classify_error(error), error)
            self._stream.close()
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        """The model can hear no more."""
        self._settle_usage()
        response, self.active = self.active, None
        if response:
            response.end("failed", error=error)
        self._call.outbox.send_error(error)
        self._call.end(error_fields(error)["code"])

    async def _send(self, duplex: DuplexProcessor) -> None:
        update = await asyncio.to_thread(duplex.make_unit, *await self._waiting.get())
        self._stream.send(update, EndTurn())
        self._sent += 1

    async def _run_unit(self, duplex: DuplexProcessor) -> None:
        first, done = duplex.stage_requests[0].stage, None

        async def passed(stage: int, end: Finish) -> None:
            if stage != first:
                return
            if not self._muted:
                self._usage.prompt_tokens += end.usage.prompt_tokens
                self._usage.generated_tokens += end.usage.generated_tokens
                self._written = 0
            if end.reason == "length" and not self._waiting.empty():
                await self._send(duplex)

        try:
            async for event in self._stream.read_turn(passed):
                if isinstance(event, Done):
                    done = event
                elif not self._muted:
                    await self._take(event)
        except InvalidRequestError as error:  # Its advice is for a chat.
            if error.code != "context_length_exceeded":
                raise
        if done is None or not self._stream.is_open:
            raise self._why_ended(done)
        self._sent -= 1
        self._arrivals.popleft()
        if self._muted:
            self._muted -= 1
        elif done.stages[first].reason == "stop":
            self._settle_usage()
            if self.active:
                self._end(*ending(done))
            else:
                self._call.extension("response.listen")
        elif response := self.active:
            self._spoken_s += duplex.unit_s
            if self._spoken_s >= _LONGEST_RESPONSE_S:
                self._settle_usage()
                self.active = None
                self._stream.end_trace("length")
                response.end("incomplete", "max_output_tokens")

    async def _take(self, item: OutputItem) -> None:
        self._written += isinstance(item, TextDelta)
        if self.active is None and _says_something(item):
            self.active = self.last = Response(self._call, self._call.settings)
            self._spoken_s, self._trace = 0, self._stream.start_trace("turn", self._speed, self._arrivals[0])
        if self.active:
            if self._trace and isinstance(item, AudioChunk) and len(item.samples):
                self._trace.record_audio(len(item.samples) / item.sample_rate)
            self.active.take(item)
            await self._call.outbox.room()

    def _why_ended(self, done: Done | None) -> InvalidRequestError:
        full = [stage for stage, end in done.stages.items() if end.reason == "context_full"] if done else []
        index = min(full, default=0)
        stage = self._call.engine.info.stages[index]
        policy = "talker_rollover" if index else "thinker_window_tokens"
        cause = (
            f"the call has filled the {stage.name}'s context; open a new session, or turn on duplex_session.{policy}"
        )
        return InvalidRequestError(cause, code="context_length_exceeded")


def _says_something(item: object) -> bool:
    return (
        bool(len(item.samples))
        if isinstance(item, AudioChunk)
        else isinstance(item, TextDelta) and bool(item.text.strip())
    )
