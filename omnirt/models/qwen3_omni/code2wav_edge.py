"""The edge from the talker to code2wav: gathers frames into chunks that start short and grow."""

from collections.abc import Sequence

from msgspec import Struct

from omnirt.protocol.stage import Frames, OutputItem, ReplacePrompt, Snapshot, Update
from omnirt.runner.input_processor import StageInputProcessor

CHUNK_FRAMES = (4, 8, 16, 25)  # Few, since a device plans each shape anew.
# A chunk may outgrow the first by this share of the frames before it. Then a listener never runs dry, so long as a
# second of sound is made in 1 / (1 + share) seconds.
_GROWTH = 0.25


class Chunk(Struct):
    codes: list[list[int]] = []  # [frames, codebooks]
    first: bool = True  # of its answer


class ChunkEdge(StageInputProcessor):
    def __init__(self) -> None:
        self._held: list[list[int]] = []
        self._sent = 0

    def push(self, items: Sequence[OutputItem]) -> list[Update]:
        self._held += [frame for item in items if isinstance(item, Frames) for frame in item.data.tolist()]
        updates = []
        while len(self._held) >= (frames := self._next_size()):
            updates.append(self._send(frames))
        return updates

    def end(self) -> list[Update]:
        updates = [self._send(len(self._held))] if self._held else []
        self._sent = 0
        return updates

    def reset(self) -> list[Update]:
        self._held, self._sent = [], 0
        return [ReplacePrompt()]

    def _next_size(self) -> int:
        return max(frames for frames in CHUNK_FRAMES if frames <= CHUNK_FRAMES[0] + _GROWTH * self._sent)

    def _send(self, frames: int) -> Update:
        chunk = Snapshot({"codes": self._held[:frames], "first": not self._sent})
        self._held, self._sent = self._held[frames:], self._sent + frames
        return chunk
