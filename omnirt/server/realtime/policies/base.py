"""The interface between a session and its turn policy."""

from abc import ABC, abstractmethod
from typing import ClassVar

from omnirt.media.protocol import Samples
from omnirt.media.vad import VadModel
from omnirt.server.realtime.client_events import ItemCreate, ResponseOptions
from omnirt.server.realtime.config import SessionConfig
from omnirt.server.realtime.context import SessionContext
from omnirt.server.realtime.conversation import ConversationItem
from omnirt.server.realtime.response import Response, ResponseManager


class TurnPolicy(ABC):
    """Takes the user's input, and decides when a response starts and when it is interrupted."""

    ignored_fields: ClassVar[tuple[str, ...]]  # paths of config fields
    unsupported_events: ClassVar[dict[str, str]] = {}  # the error message for each event type
    responses: ResponseManager

    def __init__(self, context: SessionContext, vad: VadModel) -> None:
        self.context = context

    @property
    def idle(self) -> bool:
        """Whether nobody is speaking, and no response is due, in progress or still playing."""
        last = self.responses.last
        return not (self._input_pending or self.responses.active or (last and last.unplayed_ms))

    @property
    @abstractmethod
    def _input_pending(self) -> bool: ...

    @abstractmethod
    async def configure(self, config: SessionConfig) -> None:
        """Validate a config and make it the session's."""

    def check_capacity(self, seconds: float) -> None:  # noqa: B027
        """Raise if the input audio buffer cannot hold this much more audio."""

    @abstractmethod
    async def append_audio(self, samples: Samples) -> None: ...

    @abstractmethod
    async def commit(self) -> None: ...

    @abstractmethod
    def clear(self) -> None:
        """Discard the uncommitted input."""

    def cancel_input(self) -> None:
        """Discard the uncommitted input, and start no response for the committed input."""
        self.clear()

    async def add_item(self, event: ItemCreate) -> None:
        raise NotImplementedError

    async def create_response(self, options: ResponseOptions) -> None:
        raise NotImplementedError

    def input_rejected(self) -> None: ...  # noqa: B027

    def item_deleted(self, item: ConversationItem) -> None: ...  # noqa: B027

    def item_truncated(self, item: ConversationItem) -> None:  # noqa: B027
        """Called when an assistant item's transcript has been truncated to what was played."""

    def truncate(self, item: ConversationItem, ms: float) -> None:
        """Truncate an assistant item to its first `ms` of audio, and tell the client."""
        item.truncate(ms)
        self.context.events.send("conversation.item.truncated", item_id=item.id, content_index=0, audio_end_ms=int(ms))
        self.item_truncated(item)

    def interrupt(self, reason: str) -> None:
        """Barge in. A finished response is truncated too, if the client's playback acks show it is still playing."""
        last = self.responses.last
        if self.responses.active:
            self.responses.cancel(reason)
        elif self.context.duplex_dialect and last and last.unplayed_ms and last.acknowledged:
            self.stop_playing(last)

    def stop_playing(self, response: Response) -> None:
        """Stop the playback of a finished response, and truncate its item if some audio was left."""
        message = response.message
        if message and message.alignment:
            played_ms = response.stop_playback()
            if played_ms < int(message.alignment.duration_ms):
                self.truncate(message, played_ms)

    def _send_overlap_decision(self, interrupts: bool) -> None:
        if active := self.responses.active:
            action = "barge_in" if interrupts else "listen"
            self.context.events.send("overlap.decision", action=action, response_id=active.id)
