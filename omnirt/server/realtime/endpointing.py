"""The input buffer, and where turns begin and end in it."""

from dataclasses import dataclass

import numpy as np

from omnirt.media.protocol import Samples
from omnirt.media.vad import VAD_FRAME_SAMPLES, VAD_SAMPLE_RATE, Vad, VadModel
from omnirt.server.realtime.settings import TurnDetection

_PER_MS = VAD_SAMPLE_RATE // 1000
_ONSET_FRAMES = 3  # A click or a knock is shorter than this.
_HYSTERESIS = 0.15
_PAUSE_MS = 160  # Of a closing silence, this much is waited for before recognition starts.


@dataclass(frozen=True, slots=True)
class Started:
    at_ms: int


@dataclass(frozen=True, slots=True)
class Paused:
    """The turn may be over. Unless `Resumed` follows, these samples hold all of its speech."""

    samples: Samples


@dataclass(frozen=True, slots=True)
class Resumed:
    pass


@dataclass(frozen=True, slots=True)
class Stopped:
    at_ms: int
    silent_ms: int
    samples: Samples


Change = Started | Paused | Resumed | Stopped


class Endpointer:
    def __init__(self, model: VadModel, most_samples: int) -> None:
        self.speaking = False
        self._model, self._most = model, most_samples
        self._vad = Vad(model)
        self._buffer = bytearray()  # float32
        self._start = 0  # of the buffer, in samples since the session began
        self._judged = 0  # samples of the buffer that the detector has seen
        self._voiced = self._silent = 0  # frames in a row
        self._paused = False

    @property
    def held(self) -> int:
        return len(self._buffer) // 4

    @property
    def position_ms(self) -> int:
        return (self._start + self.held) // _PER_MS

    def push(self, samples: Samples, detection: TurnDetection | None) -> list[Change]:
        self._buffer += samples.tobytes()
        changes: list[Change] = []
        if detection is None:
            self._judged = self.held
        while detection and self._judged + VAD_FRAME_SAMPLES <= self.held:
            likelihood = self._vad.speech(self._read(self._judged, self._judged + VAD_FRAME_SAMPLES))
            self._judged += VAD_FRAME_SAMPLES
            if change := (self._while_speaking if self.speaking else self._while_quiet)(likelihood, detection):
                changes.append(change)
        return changes

    def take(self, count: int | None = None) -> Samples:
        """Empty the buffer, or its start, and end the turn."""
        samples = self._read(0, self.held if count is None else count)
        self._discard(len(samples))
        self.speaking = self._paused = False
        self._voiced = self._silent = 0
        self._vad = Vad(self._model)  # Its state drifts over a long call, until it misses speech.
        return samples

    def _while_quiet(self, likelihood: float, detection: TurnDetection) -> Change | None:
        self._voiced = self._voiced + 1 if likelihood >= detection.threshold else 0
        self._discard(max(0, self._judged - self._voiced * VAD_FRAME_SAMPLES - detection.prefix_padding_ms * _PER_MS))
        self.speaking = self._voiced >= _ONSET_FRAMES
        return Started(self._start // _PER_MS) if self.speaking else None

    def _while_speaking(self, likelihood: float, detection: TurnDetection) -> Change | None:
        if likelihood >= detection.threshold:
            self._silent = 0
        elif self._silent or likelihood < max(detection.threshold - _HYSTERESIS, detection.threshold / 2):
            self._silent += 1
        silent_ms = self._silent * VAD_FRAME_SAMPLES // _PER_MS
        if self._paused and not self._silent:
            self._paused = False
            return Resumed()
        if (self._silent and silent_ms >= detection.silence_duration_ms) or self._judged >= self._most:
            return Stopped((self._start + self._judged) // _PER_MS, silent_ms, self.take(self._judged))
        if silent_ms >= _PAUSE_MS and not self._paused:
            self._paused = True
            return Paused(self._read(0, self._judged))
        return None

    def _read(self, start: int, end: int) -> Samples:
        return np.frombuffer(self._buffer[4 * start : 4 * end], np.float32)

    def _discard(self, count: int) -> None:
        del self._buffer[: 4 * count]
        self._start += count
        self._judged = max(0, self._judged - count)
