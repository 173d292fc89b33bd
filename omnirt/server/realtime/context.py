"""The state that a session's handlers, turn policy and responses share."""

import asyncio
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from omnirt.engine.engine import Engine
from omnirt.protocol.inputs import ImageInput
from omnirt.server.http.websocket import new_id
from omnirt.server.realtime.config import SessionConfig
from omnirt.server.realtime.conversation import ConversationHistory, ConversationItem
from omnirt.server.realtime.event_queue import ServerEventQueue

T = TypeVar("T")

_BURST_S = 120.0  # of audio that is accepted at any rate
_SUSTAINED_SPEED = 4.0  # times real time, after that
_EVENT_S = 0.002  # the base cost of an event
_BYTES_PER_SECOND = 2**21  # event bytes that cost one second, so that images leave room for audio


class RateLimiter:
    """A token bucket, in seconds of audio, that paces client events. Events that are ahead wait in the inbox."""

    def __init__(self) -> None:
        self._credit_s, self._updated_at = _BURST_S, time.monotonic()

    async def charge_event(self, size: int) -> None:
        await self.charge_audio(_EVENT_S + size / _BYTES_PER_SECOND)

    async def charge_audio(self, seconds: float) -> None:
        now = time.monotonic()
        self._credit_s = min(_BURST_S, self._credit_s + _SUSTAINED_SPEED * (now - self._updated_at)) - seconds
        self._updated_at = now
        await asyncio.sleep(max(0, -self._credit_s / _SUSTAINED_SPEED))


@dataclass(slots=True)
class PendingInput:
    """Video frames and text that will join the user's next turn."""

    frames: list[ImageInput] = field(default_factory=list)  # only the latest
    text: str = ""


@dataclass(eq=False, slots=True)
class SessionContext:
    engine: Engine
    config: SessionConfig
    history: ConversationHistory
    events: ServerEventQueue
    duplex_dialect: bool  # The client uses vLLM-Omni's dialect.
    session_id: str = field(default_factory=lambda: new_id("sess"))
    conversation_id: str = field(default_factory=lambda: new_id("conv"))
    tasks: set[asyncio.Task[Any]] = field(default_factory=set)
    pending_input: PendingInput = field(default_factory=PendingInput)
    rate_limiter: RateLimiter = field(default_factory=RateLimiter)
    closing: asyncio.Event = field(default_factory=asyncio.Event)

    def end(self, reason: str) -> None:
        """Close the session, because the client asked or the model cannot continue it."""
        self.events.send("session.closed", session_id=self.session_id, reason=reason)
        self.closing.set()

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that is cancelled when the session closes."""
        task = asyncio.create_task(coroutine)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    def send_item_events(self, item: ConversationItem, *phases: str) -> None:
        previous_id = self.history.previous_id(item)
        for phase in phases:
            self.events.send(f"conversation.item.{phase}", previous_item_id=previous_id, item=item.wire)

    def add_turn(self, item: ConversationItem, has_audio: bool) -> None:
        self.history.add(item)
        if has_audio:
            self.events.send(
                "input_audio_buffer.committed", previous_item_id=self.history.previous_id(item), item_id=item.id
            )
        self.send_item_events(item, "added", "done")
