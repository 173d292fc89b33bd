"""Cuts each turn's codes into overlapping windows for code2wav, and numbers them."""

from collections.abc import Sequence

from omnirt.models.minicpm_o.code2wav.config import LOOK_AHEAD, MIN_NEW_CODES, SILENCE, WINDOW
from omnirt.models.minicpm_o.payloads import Code2WavOptions, CodeWindow, TalkerTurnEnd
from omnirt.protocol.outputs import Frames, OutputItem, StageMetadata
from omnirt.protocol.payload import from_payload, to_payload
from omnirt.protocol.stage import ReplacePrompt, Snapshot, Update
from omnirt.runner.input_processor import StageInputProcessor


class CodeWindowProcessor(StageInputProcessor):
    """Buffers the talker's codes. Each window begins with the look-ahead of the one before, or with silence."""

    def __init__(self, options: Code2WavOptions) -> None:
        self._voice, self._duplex = options.voice, options.duplex
        self._codes = [SILENCE] * LOOK_AHEAD
        self._epoch = self._sequence = 0
        self._last_ended_turn: int | None = None  # by the talker's numbering

    def push(self, items: Sequence[OutputItem]) -> list[Update]:
        updates = []
        for item in items:
            if isinstance(item, Frames):
                self._codes += item.data.tolist()
                while len(self._codes) >= WINDOW:
                    updates.append(self._take_window())
            elif isinstance(item, StageMetadata):
                updates += self._end_turn(from_payload(item.payload, TalkerTurnEnd).turn) or [Snapshot()]
        return updates

    def end(self) -> list[Update]:
        if not self._duplex:
            self._last_ended_turn = None
            return self.finish()
        # A turn's first unit may have less than a window, and should be heard at once.
        return [self._take_window()] if not self._sequence and len(self._codes) >= LOOK_AHEAD + MIN_NEW_CODES else []

    def finish(self) -> list[Update]:
        if not self._sequence and len(self._codes) == LOOK_AHEAD:
            return []
        window = self._take_window(last=True)
        self._next_epoch()
        return [window]

    def reset(self) -> list[Update]:
        self._last_ended_turn = None
        self._next_epoch()
        return [ReplacePrompt(payload=to_payload(CodeWindow(epoch=self._epoch)), keeps_turns=self._duplex)]

    def _end_turn(self, turn: int) -> list[Update]:
        if self._last_ended_turn is not None and turn <= self._last_ended_turn:
            return []  # A duplicate must not cut the next turn short.
        self._last_ended_turn = turn
        return self.finish()

    def _next_epoch(self) -> None:
        if self._sequence:
            self._epoch += 1
        self._codes, self._sequence = [SILENCE] * LOOK_AHEAD, 0

    def _take_window(self, last: bool = False) -> Update:
        codes = self._codes[:WINDOW]
        window = CodeWindow(codes, self._voice, self._epoch, self._sequence, last, fills_unit=self._duplex and not last)
        del self._codes[: len(codes) - LOOK_AHEAD]
        self._sequence += 1
        return Snapshot(to_payload(window))
