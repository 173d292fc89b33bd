"""Generates the responses of a turn-based session, one at a time, over one request stream."""

import asyncio
import contextlib
import copy
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from omnirt.engine.outputs import Done
from omnirt.errors import InvalidRequestError, OmnirtError
from omnirt.protocol.inputs import Task
from omnirt.protocol.outputs import AudioChunk
from omnirt.server.http.websocket import Json
from omnirt.server.realtime.config import SessionConfig
from omnirt.server.realtime.context import SessionContext
from omnirt.server.realtime.conversation import ConversationItem
from omnirt.server.realtime.policies.turn_based.context_window import ContextWindow
from omnirt.server.realtime.response import Response, ResponseManager, final_status

_NEXT_TURN_TOKENS = 64  # room that an idle session makes for the next turn


@dataclass(frozen=True, slots=True)
class ResponseRequest:
    config: SessionConfig
    items: list[ConversationItem] | None = None  # the input, in place of the conversation
    in_conversation: bool = True
    metadata: Json | None = None


class TurnResponseManager(ResponseManager):
    def __init__(self, context: SessionContext, on_end: Callable[[Response], None]) -> None:
        super().__init__(context)
        self._on_end = on_end
        self._task: asyncio.Task[None] | None = None

    def check_not_active(self) -> None:
        if self.active:
            cause = f"{self.active.id} is still in progress; wait for it, or cancel it"
            raise InvalidRequestError(cause, code="conversation_already_has_active_response")

    def respond(self, request: ResponseRequest, inputs: Sequence[ConversationItem], turn_ended_at: float) -> None:
        """Start a response. `inputs` are the items that no earlier response was started for."""
        self._cancel_task()
        self.active = Response(self._context, request.config, request.in_conversation, request.metadata)
        if request.in_conversation or request.config.has_audio_output:
            self.last = self.active
        prompt_items = list(self._context.history.items) if request.items is None else request.items
        self._task = self._context.spawn(self._run(self.active, request, prompt_items, inputs, turn_ended_at))

    def cancel(self, reason: str) -> None:
        if response := self.active:
            super().cancel(reason)
            self._on_end(response)

    def prefill_ahead(self, always: bool = False) -> None:
        """Use idle time: truncate the conversation if the next turn would have to, and prefill the new prompt."""
        if not self.active and "chat" in self._context.engine.info.tasks:
            self._cancel_task()
            self._task = self._context.spawn(self._prefill_ahead(always))

    async def _run(
        self,
        response: Response,
        request: ResponseRequest,
        prompt_items: list[ConversationItem],
        inputs: Sequence[ConversationItem],
        turn_ended_at: float,
    ) -> None:
        engine, history, config, items = self._context.engine, self._context.history, request.config, request.items
        lap_start = turn_ended_at
        if not response.in_conversation:  # Its own config may truncate its prompt, but not the conversation.
            history = copy.copy(history)
            history.items = list(history.items)
        stage_names = {task: engine.info.stages[stage].name for task, stage in engine.info.tasks.items()}

        def record_timing(task: Task) -> None:
            """Record the time to a task's first output."""
            nonlocal lap_start
            if name := stage_names.pop(task, None):
                response.timings.append({"stage": name, "ms": round(1000 * (time.monotonic() - lap_start))})
                lap_start = time.monotonic()

        try:
            if transcribing := [task for item in prompt_items for task in item.transcription_tasks if not task.done()]:
                await asyncio.wait(transcribing)
            _check_transcripts(inputs if items is None else items)
            if items is None:  # The client may have deleted some meanwhile.
                present = set(history.items)
                prompt_items = [item for item in prompt_items if item in present]
            if prompt_items and prompt_items[-1].transcription_tasks:
                record_timing("transcription")
            window = ContextWindow(engine, config)
            stage_requests = await window.build_requests(prompt_items, history if items is None else None)
            response.usage.prompt_tokens = max(each.min_prompt_tokens for each in stage_requests)
            done = None
            async with aclosing(self._stream.run_turn(stage_requests, config.playback_speed, turn_ended_at)) as events:
                async for event in events:
                    if isinstance(event, Done):
                        response.usage, done = event.usage, event
                        break
                    record_timing("speech" if isinstance(event, AudioChunk) else "chat")
                    response.add_output(event)
                    await self._context.events.wait_for_capacity()
            assert done is not None
        except Exception as error:
            self._stream.close()
            self._end("failed", error=error)
        else:
            self._end(*final_status(done))
        self._task = None
        # Render the prompt again only if the token counts show that the window is nearly full.
        tokens = response.usage.prompt_tokens + response.usage.generated_tokens + 2 * _NEXT_TURN_TOKENS
        if items is not None or ContextWindow(engine, self._context.config).needs_truncation(tokens):
            self.prefill_ahead()
        self._on_end(response)

    async def _prefill_ahead(self, always: bool) -> None:
        history = self._context.history
        before = list(history.items)
        with contextlib.suppress(OmnirtError):
            window = ContextWindow(self._context.engine, self._context.config)
            stage_requests = await window.prepare_prefill(before, history, _NEXT_TURN_TOKENS)
            if always or history.items[: len(before)] != before:
                await self._stream.prefill(stage_requests)

    def _interrupt(self) -> None:
        self._cancel_task()
        self._stream.interrupt()

    def _cancel_task(self) -> None:
        if self._task is not None:
            self._task.cancel()
            self._task = None


def _check_transcripts(inputs: Sequence[ConversationItem]) -> None:
    """Raise if the only new input failed to transcribe. The model would answer the previous question again."""
    if not any(item.role is None or item.parts() for item in inputs):
        for item in inputs:
            if item.transcription_error:
                raise item.transcription_error
