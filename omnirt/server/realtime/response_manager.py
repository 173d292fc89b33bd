"""The model's side of a session: one response at a time, over one request stream."""

import asyncio
import contextlib
import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from omnirt.engine.outputs import Done
from omnirt.errors import InvalidRequestError, OmnirtError
from omnirt.protocol.inputs import Task
from omnirt.protocol.outputs import AudioChunk
from omnirt.server.http.websocket import Json
from omnirt.server.realtime.context import SessionContext
from omnirt.server.realtime.items import Item
from omnirt.server.realtime.response import Response, Status
from omnirt.server.realtime.settings import Settings
from omnirt.server.realtime.window import Window, priming

_NEXT_TURN_TOKENS = 64


@dataclass(frozen=True, slots=True)
class ResponseRequest:
    settings: Settings
    items: list[Item] | None = None  # to answer in place of the conversation
    kept: bool = True  # Its output joins the conversation.
    metadata: Json | None = None


class Responses(ABC):
    def __init__(self, call: SessionContext) -> None:
        self.active: Response | None = None
        self.last: Response | None = None  # the latest that the user gets; it may be playing long after it has ended
        self._call = call
        self._stream = call.engine.open_stream()

    def cancel(self, reason: str) -> None:
        if self.active:
            self._interrupt()
            self._end("cancelled", reason)

    def close(self) -> None:
        self._stream.close()

    @abstractmethod
    def _interrupt(self) -> None:
        """Stop the stages' work on the active response."""

    def _end(self, status: Status, reason: str | None = None, error: Exception | None = None) -> Response:
        response, self.active = self.active, None
        assert response is not None
        response.end(status, reason, error)
        self._call.extension("response.listen", response_id=response.id)
        return response


class ResponseManager(Responses):
    """For a session that takes turns."""

    def __init__(self, call: SessionContext, on_end: Callable[[Response], None]) -> None:
        super().__init__(call)
        self._on_end = on_end
        self._task: asyncio.Task[None] | None = None

    def check_free(self) -> None:
        if self.active:
            cause = f"{self.active.id} is still in progress; wait for it, or cancel it"
            raise InvalidRequestError(cause, code="response_already_active")

    def respond(self, request: ResponseRequest, inputs: Sequence[Item], turn_ended_at: float) -> None:
        """`inputs` are the items that are new to the model."""
        self._stop()
        self.active = Response(self._call, request.settings, request.kept, request.metadata)
        if request.kept or request.settings.spoken:
            self.last = self.active
        asked = list(self._call.history.items) if request.items is None else request.items
        self._task = self._call.spawn(self._run(self.active, request, asked, inputs, turn_ended_at))

    def cancel(self, reason: str) -> None:
        if response := self.active:
            super().cancel(reason)
            self._on_end(response)

    def prime(self, always: bool = False) -> None:
        """While nobody waits: slide if the next turn would have to, and compute the KV of what is new."""
        if not self.active and "chat" in self._call.engine.info.tasks:
            self._stop()
            self._task = self._call.spawn(self._prime(always))

    async def _run(
        self,
        response: Response,
        request: ResponseRequest,
        asked: list[Item],
        inputs: Sequence[Item],
        turn_ended_at: float,
    ) -> None:
        engine, history, settings, items = self._call.engine, self._call.history, request.settings, request.items
        since = turn_ended_at
        if not response.kept:  # Its own instructions or window may slide its prompt, but not the conversation.
            history = copy.copy(history)
            history.items = list(history.items)
        stages = {task: engine.info.stages[stage].name for task, stage in engine.info.tasks.items()}

        def lap(task: Task) -> None:
            nonlocal since
            if name := stages.pop(task, None):
                response.timings.append({"stage": name, "ms": round(1000 * (time.monotonic() - since))})
                since = time.monotonic()

        try:
            if transcribing := [task for item in asked for task in item.transcribing if not task.done()]:
                await asyncio.wait(transcribing)
            _check_transcripts(inputs if items is None else items)
            if items is None:  # The client may have deleted some meanwhile.
                present = set(history.items)
                asked = [item for item in asked if item in present]
            if asked and asked[-1].transcribing:
                lap("transcription")
            stage_requests = await Window(engine, settings).route(asked, history if items is None else None)
            response.usage.prompt_tokens = max(hop.min_prompt_tokens for hop in stage_requests)
            speed, done = settings.audio.output.speed if settings.spoken else None, None
            async with aclosing(self._stream.run_turn(stage_requests, speed, turn_ended_at)) as events:
                async for event in events:
                    if isinstance(event, Done):
                        response.usage, done = event.usage, event
                        break
                    lap("speech" if isinstance(event, AudioChunk) else "chat")
                    response.take(event)
                    await self._call.outbox.room()
            assert done is not None
        except Exception as error:
            self._stream.close()
            self._end("failed", error=error)
        else:
            self._end(*ending(done))
        self._task = None
        # Rendering the prompt again only to measure it is needless while the counts show plenty of room.
        rows = response.usage.prompt_tokens + response.usage.generated_tokens + 2 * _NEXT_TURN_TOKENS
        if items is not None or Window(engine, self._call.settings).may_slide(rows):
            self.prime()
        self._on_end(response)

    async def _prime(self, always: bool) -> None:
        history, engine = self._call.history, self._call.engine
        before = list(history.items)
        with contextlib.suppress(OmnirtError):
            stage_requests = await priming(engine, self._call.settings).route(before, history, _NEXT_TURN_TOKENS)
            if always or history.items[: len(before)] != before:
                await self._stream.prefill(stage_requests)

    def _interrupt(self) -> None:
        self._stop()
        self._stream.interrupt()

    def _stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
            self._task = None


def ending(done: Done) -> tuple[Status, str | None]:
    return ("completed", None) if done.reason == "stop" else ("incomplete", "max_output_tokens")


def _check_transcripts(inputs: Sequence[Item]) -> None:
    """With nothing new but a turn that could not be transcribed, the model would answer the question before it."""
    if not any(item.role is None or item.parts() for item in inputs):
        for item in inputs:
            if item.failure:
                raise item.failure
