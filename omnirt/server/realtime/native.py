"""A session with a natively duplex model, which hears every unit of input and itself decides when to speak."""

import asyncio
from typing import ClassVar

import numpy as np

from omnirt.engine.core import Done, Engine
from omnirt.errors import InvalidRequestError, UnavailableError
from omnirt.media.encode import Samples, resample
from omnirt.media.vad import RATE, VadModel
from omnirt.models.base import Duplex, Picture, Sound
from omnirt.runtime.messages import Audio, EndTurn, Text
from omnirt.server.realtime import client_events as events
from omnirt.server.realtime.answering import Answerer
from omnirt.server.realtime.duplex import DuplexSession
from omnirt.server.realtime.endpointing import Endpointer, Started
from omnirt.server.realtime.response import Response
from omnirt.server.realtime.session import Handlers
from omnirt.server.sockets import Json

_POLL_S = 0.02


class _UnitAnswerer(Answerer):
    """A response lasts from a unit that is answered to the next one that is not."""

    duplex: Duplex | None = None
    _pending = 0  # units that the model has not got through

    def start(self) -> Duplex:
        if self.duplex is None:
            call, engine = self._call, self._call.engine
            duplex = engine.duplex(call.settings.instructions, call.settings.chat_options())
            self._channel.open(duplex.route, call.settings.audio.output.speed)
            self.duplex = duplex
            self._follow()
        return self.duplex

    async def feed(self, sound: Sound, pictures: list[Picture]) -> None:
        while self._pending >= self._call.engine.deployment.duplex_session.max_pending_turns_per_session:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        update = await asyncio.to_thread(self.start().unit, sound, pictures)
        self._channel.feed(update, EndTurn())
        self._pending += 1

    def prime(self, always: bool = False) -> None:
        pass

    def _silence(self) -> None:
        assert self.duplex is not None
        self._channel.feed(self.duplex.interrupt())
        self._follow()

    def _follow(self) -> None:
        self._pending, self._task = 0, self._call.spawn(self._run_units())

    async def _run_units(self) -> None:
        try:
            while self._channel.is_open:
                await self._run_unit()
                self._pending -= 1
            raise UnavailableError("the model's context is full; the next audio starts it afresh")
        except Exception as error:
            self.duplex, self._pending = None, 0
            response, self.active = self.active, None
            response.end("failed", error=error) if response else self._call.outbox.send_error(error)

    async def _run_unit(self) -> None:
        answered = False
        async for event in self._channel.turn():
            if isinstance(event, Audio) or (isinstance(event, Text) and event.text):
                answered = True
                self.active = self.last = self.active or Response(self._call, self._call.settings)
            if self.active and not isinstance(event, Done):
                self.active.take(event)
                await self._call.outbox.room()
        if not answered and (response := self.active):
            self.active = None
            response.end("completed")
            self._on_end(response)
        elif not answered:
            self._call.extension("response.listen")


class NativeSession(DuplexSession):
    def __init__(self, engine: Engine, vad: VadModel, transcribing: bool = False) -> None:
        super().__init__(engine, vad, transcribing)
        self._answerer: _UnitAnswerer = _UnitAnswerer(self.call, self._on_response_end)
        self.call.settings = self.call.settings.changed({"turn_detection": None}, "session")[0]
        self._overlap = Endpointer(vad, RATE)
        self._held = np.zeros(0, np.float32)

    async def configure(self, given: Json) -> list[str]:
        before, after = self.call.settings, self.call.settings.changed(given, "session")[0]
        if self._answerer.duplex and (after.instructions, after.chat_options()) != (
            before.instructions,
            before.chat_options(),
        ):
            cause = "the model has begun to listen, so its instructions, voice and sampling are fixed"
            raise InvalidRequestError(cause, "session", "session_update_unsupported")
        return await super().configure(given)

    async def _hear(self, samples: Samples) -> None:
        detection = self.call.settings.audio.input.turn_detection
        if detection and any(isinstance(change, Started) for change in self._overlap.push(samples, detection)):
            self._on_speech()
        self._held = np.concatenate([self._held, samples])
        while len(self._held) >= (size := round(RATE * self._answerer.start().unit_s)):
            unit, self._held = self._held[:size], self._held[size:]
            frames, self._listener.frames = self._listener.frames, []
            await self._answerer.feed(Sound(resample(unit, RATE, self.call.engine.pipeline.input_rate)), frames)

    async def _finish_unit(self, event: events.Bare) -> None:
        await self._hear(self._decoder.flush())
        await self._hear(np.zeros(-len(self._held) % round(RATE * self._answerer.start().unit_s), np.float32))

    async def _refuse(self, event: events.Bare) -> None:
        raise InvalidRequestError(
            "this model hears audio and decides when to speak; leave out duplex=1", code="unsupported"
        )

    handlers: ClassVar[Handlers] = DuplexSession.handlers | {
        "input_audio_buffer.commit": (events.Bare, _finish_unit),
        **dict.fromkeys(("response.create", "conversation.item.create", "input.text.append"), (events.Bare, _refuse)),
    }
