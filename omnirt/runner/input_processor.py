"""Turns one stage's output into the next stage's input."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from omnirt.protocol.outputs import OutputItem, StageOutput
from omnirt.protocol.stage import EndInput, EndTurn, Update


class StageInputProcessor(ABC):
    """Converts one request's upstream output to updates, such as tokens to sentences. It runs on the host."""

    @abstractmethod
    def push(self, items: Sequence[OutputItem]) -> list[Update]:
        """Take new upstream output, and return the updates that are ready."""

    def end(self) -> list[Update]:
        """Flush buffered output, because upstream has ended an answer."""
        return []

    def finish(self) -> list[Update]:
        """Flush buffered output, because upstream has finished, possibly in the middle of an answer."""
        return self.end()

    @abstractmethod
    def reset(self) -> list[Update]:
        """Forget all progress and buffered output, because upstream has started a new epoch."""


class StageFeeder:
    """Drives a `StageInputProcessor`, and handles the epochs, turns and end of input that all of them share."""

    def __init__(self, processor: StageInputProcessor, streaming: bool = True) -> None:
        self._processor = processor
        self._streaming = streaming  # if False, output is buffered until its answer ends
        self._epoch = 0
        self._buffered: list[OutputItem] = []

    def feed(self, output: StageOutput) -> list[Update]:
        """Return the next stage's updates for one upstream output."""
        if output.epoch < self._epoch:
            return []
        updates = []
        while self._epoch < output.epoch:  # Reset once per epoch, so that both stages count the same.
            self._epoch += 1
            self._buffered = []
            updates += self._processor.reset()
        self._buffered += output.items
        if self._buffered and (self._streaming or output.end or output.turn or output.finish):
            items, self._buffered = self._buffered, []
            updates += self._processor.push(items)
        if output.end:
            updates += self._processor.end()
        if output.turn:
            updates.append(EndTurn())
        if output.finish:
            updates += [*self._processor.finish(), EndInput()]
        return updates
