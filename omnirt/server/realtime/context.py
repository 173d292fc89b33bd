"""What the parts of one session share."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from omnirt.engine.engine import Engine
from omnirt.protocol.inputs import ImageInput
from omnirt.server.http.websocket import new_id
from omnirt.server.realtime.items import History, Item
from omnirt.server.realtime.outbox import Outbox
from omnirt.server.realtime.settings import Settings
from omnirt.server.realtime.throttle import Throttle

T = TypeVar("T")

NO_TRANSCRIPTS = "this model hears speech itself and makes no transcripts; to get them, start the server with --asr"


@dataclass(slots=True)
class Draft:
    """What joins the user's next turn."""

    frames: list[ImageInput] = field(default_factory=list)  # the latest
    text: str = ""


@dataclass(eq=False, slots=True)
class SessionContext:
    engine: Engine
    settings: Settings
    history: History
    outbox: Outbox
    extended: bool  # It speaks the duplex dialect.
    session_id: str = field(default_factory=lambda: new_id("sess"))
    conversation_id: str = field(default_factory=lambda: new_id("conv"))
    tasks: set[asyncio.Task[Any]] = field(default_factory=set)
    draft: Draft = field(default_factory=Draft)
    throttle: Throttle = field(default_factory=Throttle)
    closing: asyncio.Event = field(default_factory=asyncio.Event)

    def end(self, reason: str) -> None:
        """The client has asked for the session's end, or the model has lost the call."""
        self.outbox.send("session.closed", session_id=self.session_id, reason=reason)
        self.closing.set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A task that ends with the session at the latest."""
        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self.tasks.discard)
        return task

    def announce(self, item: Item, *stages: str) -> None:
        for stage in stages:
            self.outbox.send(f"conversation.item.{stage}", previous_item_id=self.history.before(item), item=item.shown)

    def add_turn(self, item: Item, spoken: bool) -> None:
        self.history.add(item)
        if spoken:
            self.outbox.send(
                "input_audio_buffer.committed", previous_item_id=self.history.before(item), item_id=item.id
            )
        self.announce(item, "added", "done")

    def extension(self, kind: str, **fields: Any) -> None:
        """An event of the duplex dialect alone. vLLM-Omni's clients read its fields under `event`."""
        if self.extended:
            self.outbox.send(kind, event=fields, **fields)
