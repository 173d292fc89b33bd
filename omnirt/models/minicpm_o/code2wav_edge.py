"""The edge from the talker to code2wav: cuts each turn's codes into overlapping windows, and numbers them."""

from collections.abc import Sequence

from msgspec import Struct

from omnirt.models.minicpm_o.code2wav_config import LOOK_AHEAD, SILENCE, WINDOW
from omnirt.protocol.stage import Frames, OutputItem, ReplacePrompt, Snapshot, StageMetadata, Update
from omnirt.runner.input_processor import StageInputProcessor

LEAST_CODES = 5  # new ones, in a window that is not the last


class Window(Struct):
    codes: list[int] = []  # without any, there is nothing to say
    voice: str = ""
    epoch: int | None = None  # one for each spoken turn
    sequence: int = 0  # within the epoch
    last: bool = False
    fills_unit: bool = False  # silence goes before its sound, up to the second that the next window takes to come


class WindowEdge(StageInputProcessor):
    def __init__(self, voice: str, duplex: bool) -> None:
        self._voice, self._duplex = voice, duplex
        self._held = [SILENCE] * LOOK_AHEAD
        self._epoch = self._sequence = 0
        self._ended: int | None = None  # the talker's number for the last turn that it ended

    def push(self, items: Sequence[OutputItem]) -> list[Update]:
        updates = []
        for item in items:
            if isinstance(item, Frames):
                self._held += item.data.tolist()
                while len(self._held) >= WINDOW:
                    updates.append(self._send())
            elif isinstance(item, StageMetadata) and item.payload.get("turn_end"):
                updates += self._end_turn(item.payload["turn"]) or [Snapshot()]
        return updates

    def end(self) -> list[Update]:
        if not self._duplex:
            self._ended = None
            return self.finish()
        # A turn's first unit may have less than a window, and should be heard at once.
        return [self._send()] if not self._sequence and len(self._held) >= LOOK_AHEAD + LEAST_CODES else []

    def finish(self) -> list[Update]:
        if not self._sequence and len(self._held) == LOOK_AHEAD:
            return []
        window = self._send(last=True)
        self._next_epoch()
        return [window]

    def reset(self) -> list[Update]:
        self._ended = None
        self._next_epoch()
        return [ReplacePrompt(payload={"epoch": self._epoch}, keeps_turns=self._duplex)]

    def _end_turn(self, turn: int) -> list[Update]:
        if self._ended is not None and turn <= self._ended:  # A repeat must not cut the next turn short either.
            return []
        self._ended = turn
        return self.finish()

    def _next_epoch(self) -> None:
        self._epoch += self._sequence > 0
        self._held, self._sequence = [SILENCE] * LOOK_AHEAD, 0

    def _send(self, last: bool = False) -> Update:
        codes, place = self._held[:WINDOW], {"epoch": self._epoch, "sequence": self._sequence, "last": last}
        self._held, self._sequence = self._held[len(codes) - LOOK_AHEAD :], self._sequence + 1
        return Snapshot({"codes": codes, "voice": self._voice, **place, "fills_unit": self._duplex and not last})
