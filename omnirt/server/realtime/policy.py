"""What a session asks of whatever decides when the model speaks."""

from abc import ABC, abstractmethod
from typing import ClassVar

from omnirt.media.protocol import Samples
from omnirt.media.vad import VadModel
from omnirt.server.realtime.client_events import ItemCreate, ResponseOptions
from omnirt.server.realtime.context import SessionContext
from omnirt.server.realtime.items import Item
from omnirt.server.realtime.response import Response
from omnirt.server.realtime.response_manager import Responses
from omnirt.server.realtime.settings import Settings


class TurnPolicy(ABC):
    without_effect: ClassVar[tuple[str, ...]]  # settings
    refused_events: ClassVar[dict[str, str]] = {}  # and why
    responses: Responses

    def __init__(self, call: SessionContext, vad: VadModel) -> None:
        self.call = call

    @property
    def idle(self) -> bool:
        """Nobody is speaking, and no answer is due, under way or still being played."""
        last = self.responses.last
        return not (self._input_pending or self.responses.active or (last and last.unplayed_ms))

    @property
    @abstractmethod
    def _input_pending(self) -> bool: ...

    @abstractmethod
    async def configure(self, settings: Settings) -> None:
        """Make these the session's settings, or refuse them."""

    @abstractmethod
    def check_room(self, seconds: float) -> None:
        """Refuse this much more audio if the input buffer cannot hold it."""

    @abstractmethod
    async def hear(self, samples: Samples) -> None: ...

    @abstractmethod
    async def commit(self) -> None: ...

    @abstractmethod
    def clear(self) -> None:
        """Forget the input that is not committed."""

    def cancel_input(self) -> None:
        self.clear()

    async def add_item(self, event: ItemCreate) -> None:
        raise NotImplementedError

    async def create_response(self, options: ResponseOptions) -> None:
        raise NotImplementedError

    @abstractmethod
    def input_refused(self) -> None: ...

    @abstractmethod
    def item_deleted(self, item: Item) -> None: ...

    @abstractmethod
    def answer_revised(self, item: Item) -> None:
        """The client has told how much of a spoken answer was played."""

    def cut(self, item: Item, ms: float) -> None:
        """Keep of a spoken answer what had been played."""
        item.cut(ms)
        self.call.outbox.send("conversation.item.truncated", item_id=item.id, content_index=0, audio_end_ms=int(ms))
        self.answer_revised(item)

    def interrupt(self, reason: str) -> None:
        """In the duplex dialect, acknowledgements tell that an answer which has ended is still being played."""
        last = self.responses.last
        if self.responses.active:
            self.responses.cancel(reason)
        elif self.call.extended and last and last.unplayed_ms and last.acknowledged:
            self.stop_playing(last)

    def stop_playing(self, ended: Response) -> None:
        message = ended.message
        if message and message.speech and (played_ms := ended.silence()) < int(message.speech.duration_ms):
            self.cut(message, played_ms)

    def _announce_overlap(self, interrupts: bool) -> None:
        if active := self.responses.active:
            action = "barge_in" if interrupts else "listen"
            self.call.extension("overlap.decision", action=action, response_id=active.id)
