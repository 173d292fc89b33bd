"""The input audio buffer, and server VAD's detection of turns in it."""

from dataclasses import dataclass

import numpy as np

from omnirt.media.protocol import Samples
from omnirt.media.vad import VAD_FRAME_SAMPLES, VAD_SAMPLE_RATE, Vad, VadModel
from omnirt.server.realtime.config import TurnDetection

_SAMPLES_PER_MS = VAD_SAMPLE_RATE // 1000
_ONSET_FRAMES = 3  # A click or a knock is shorter than this.
_HYSTERESIS = 0.15
_PAUSE_MS = 160  # Transcription starts speculatively after this much silence.


@dataclass(frozen=True, slots=True)
class SpeechStarted:
    at_ms: int


@dataclass(frozen=True, slots=True)
class SpeechPaused:
    """The turn may be over. Unless `SpeechResumed` follows, these samples hold all of its speech."""

    samples: Samples


@dataclass(frozen=True, slots=True)
class SpeechResumed:
    """The speaker went on after a pause."""


@dataclass(frozen=True, slots=True)
class SpeechStopped:
    at_ms: int
    silent_ms: int
    samples: Samples


VadEvent = SpeechStarted | SpeechPaused | SpeechResumed | SpeechStopped


class InputAudioBuffer:
    """Holds uncommitted audio at the VAD's sample rate. With turn detection, silence before a turn is discarded."""

    def __init__(self, model: VadModel, max_samples: int) -> None:
        self.speaking = False
        self._model, self._max_samples = model, max_samples
        self._vad = Vad(model)
        self._buffer = bytearray()  # float32
        self._start = 0  # of the buffer, in samples since the session began
        self._num_scored = 0  # samples of the buffer that the VAD has scored
        self._voiced_frames = self._silent_frames = 0  # consecutive frames
        self._paused = False

    @property
    def num_samples(self) -> int:
        return len(self._buffer) // 4

    @property
    def position_ms(self) -> int:
        return (self._start + self.num_samples) // _SAMPLES_PER_MS

    def push(self, samples: Samples, detection: TurnDetection | None) -> list[VadEvent]:
        """Append audio, and return the changes that the VAD detects in it."""
        self._buffer += samples.tobytes()
        events: list[VadEvent] = []
        if detection is None:
            self._num_scored = self.num_samples
        while detection and self._num_scored + VAD_FRAME_SAMPLES <= self.num_samples:
            probability = self._vad.speech(self._read(self._num_scored, self._num_scored + VAD_FRAME_SAMPLES))
            self._num_scored += VAD_FRAME_SAMPLES
            step = self._while_speaking if self.speaking else self._while_quiet
            if event := step(probability, detection):
                events.append(event)
        return events

    def take(self, count: int | None = None) -> Samples:
        """Remove and return the first `count` samples, or all of them, and end the turn."""
        samples = self._read(0, self.num_samples if count is None else count)
        self._discard(len(samples))
        self.speaking = self._paused = False
        self._voiced_frames = self._silent_frames = 0
        self._vad = Vad(self._model)  # Its state drifts over a long session, until it misses speech.
        return samples

    def _while_quiet(self, probability: float, detection: TurnDetection) -> VadEvent | None:
        self._voiced_frames = self._voiced_frames + 1 if probability >= detection.threshold else 0
        keep = self._voiced_frames * VAD_FRAME_SAMPLES + detection.prefix_padding_ms * _SAMPLES_PER_MS
        self._discard(max(0, self._num_scored - keep))
        self.speaking = self._voiced_frames >= _ONSET_FRAMES
        return SpeechStarted(self._start // _SAMPLES_PER_MS) if self.speaking else None

    def _while_speaking(self, probability: float, detection: TurnDetection) -> VadEvent | None:
        if probability >= detection.threshold:
            self._silent_frames = 0
        elif self._silent_frames or probability < max(detection.threshold - _HYSTERESIS, detection.threshold / 2):
            self._silent_frames += 1
        silent_ms = self._silent_frames * VAD_FRAME_SAMPLES // _SAMPLES_PER_MS
        if self._paused and not self._silent_frames:
            self._paused = False
            return SpeechResumed()
        end = self._num_scored
        if (self._silent_frames and silent_ms >= detection.silence_duration_ms) or end >= self._max_samples:
            return SpeechStopped((self._start + end) // _SAMPLES_PER_MS, silent_ms, self.take(end))
        if silent_ms >= _PAUSE_MS and not self._paused:
            self._paused = True
            return SpeechPaused(self._read(0, end))
        return None

    def _read(self, start: int, end: int) -> Samples:
        return np.frombuffer(self._buffer[4 * start : 4 * end], np.float32)

    def _discard(self, count: int) -> None:
        del self._buffer[: 4 * count]
        self._start += count
        self._num_scored = max(0, self._num_scored - count)
