"""What lies between two stages of one request."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from omnirt.protocol.stage import EndInput, EndTurn, OutputItem, StageOutput, Update


class StageInputProcessor(ABC):
    """Turns upstream output into downstream updates: clauses from tokens, windows from codes. It holds no device."""

    @abstractmethod
    def push(self, items: Sequence[OutputItem]) -> list[Update]: ...

    def end(self) -> list[Update]:
        """Upstream has ended an answer: pass on what was held back."""
        return []

    def finish(self) -> list[Update]:
        """Upstream has finished for good, possibly in the middle of an answer."""
        return self.end()

    @abstractmethod
    def reset(self) -> list[Update]:
        """Upstream's prompt was replaced: forget the watermark and all that was held back."""


class StageFeeder:
    """Holds an edge to the rules that are the same for all of them."""

    def __init__(self, edge: StageInputProcessor, streaming: bool = True) -> None:
        self._edge = edge
        self._streaming = streaming
        self._epoch = 0
        self._held: list[OutputItem] = []

    def carry(self, output: StageOutput) -> list[Update]:
        if output.epoch < self._epoch:
            return []
        updates = []
        while self._epoch < output.epoch:  # Once for each, so that the consumer's epochs stay the producer's.
            self._epoch, self._held = self._epoch + 1, []
            updates += self._edge.reset()
        self._held += output.items
        if self._held and (self._streaming or output.end or output.turn or output.finish):
            items, self._held = self._held, []
            updates += self._edge.push(items)
        if output.end:
            updates += self._edge.end()
        if output.turn:
            updates.append(EndTurn())
        if output.finish:
            updates += [*self._edge.finish(), EndInput()]
        return updates
