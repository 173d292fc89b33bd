"""The flow and HiFT as a chunked model. Each snapshot is one window of a turn, or nothing."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F

from omnirt.errors import EngineError, InvalidRequestError
from omnirt.models.common.token2wav.voices import Voice, Voices
from omnirt.models.minicpm_o.code2wav_config import LOOK_AHEAD, SAMPLE_RATE, WINDOW
from omnirt.models.minicpm_o.code2wav_edge import LEAST_CODES, Window
from omnirt.models.minicpm_o.flow import Flow, Past
from omnirt.models.minicpm_o.hift import Hift, Stretch, Tail
from omnirt.models.minicpm_o.voice_prompts import PrimedVoices
from omnirt.protocol.stage import AudioChunk, Payload, SamplingParams
from omnirt.runner.interfaces import StageInput, StepOutput, StepwiseModel

BATCH_SIZE = 8


@dataclass(frozen=True, slots=True)
class _Turn:
    primed: Past  # held so that it is counted, since `past` shares its tensors
    past: Past
    tail: Tail | None = None
    sequence: int = 0  # of its next window


@dataclass(slots=True)
class _Stream:
    seed: int
    epoch: int | None = None  # of the turn under way, or of the next; a new request takes the first that it is told
    turn: _Turn | None = None


class Code2Wav(StepwiseModel[Window, _Stream]):
    payload_type = Window
    takes_snapshots = True
    batch_size = BATCH_SIZE

    def __init__(self, flow: Flow, hift: Hift, voices: Voices, codes: int, primed_voices: int) -> None:
        self.flow, self.hift, self._voices, self._codes = flow, hift, voices, codes
        self.primed = PrimedVoices(self._prime, primed_voices)

    def prepare(self, payload: Payload) -> Voice:
        return self._voices.add(payload)

    def prepared(self, payload: Payload) -> Voice | None:
        return self._voices.find(payload["voice"])

    def open(self, sampling: SamplingParams) -> _Stream:
        return _Stream(secrets.randbits(64) if sampling.seed is None else sampling.seed % 2**64)

    def step(self, jobs: Sequence[tuple[_Stream, StageInput[Window] | None]]) -> list[StepOutput]:
        given = [(stream, update.payload if update else Window()) for stream, update in jobs]
        speaking = [(stream, window) for stream, window in given if window.codes]
        spoken, decisions = iter(self._speak(speaking) if speaking else []), []
        for stream, window in given:
            if stream.epoch is None:
                stream.epoch = window.epoch
            decisions.append(decision := StepOutput(end="stop"))
            if window.codes:
                assert stream.epoch is not None
                audio, turn = next(spoken)
                stream.epoch, stream.turn = (stream.epoch + 1, None) if window.last else (stream.epoch, turn)
                decision.items, decision.taken = [audio], len(window.codes) - LOOK_AHEAD
        return decisions

    def _speak(self, given: Sequence[tuple[_Stream, Window]]) -> list[tuple[AudioChunk, _Turn]]:
        rows = [(self._turn_of(stream, window), window, stream.seed) for stream, window in given]
        flowed = self.flow([(turn.past, window.codes, window.last) for turn, window, _ in rows])
        stretches = [
            Stretch(turn.tail, mel, window.last, (seed, window.sequence))
            for (turn, window, seed), (mel, _) in zip(rows, flowed, strict=True)
        ]
        spoken = []
        for (turn, window, _), (_, past), (sound, tail) in zip(rows, flowed, self.hift(stretches), strict=True):
            if not sound.isfinite().all():
                raise EngineError("the sound is not finite; flow.pt or hift.pt may be damaged")
            if window.fills_unit:
                sound = F.pad(sound, (SAMPLE_RATE - len(sound), 0))
            spoken.append((AudioChunk(sound, SAMPLE_RATE), _Turn(turn.primed, past, tail, turn.sequence + 1)))
        return spoken

    def _turn_of(self, stream: _Stream, window: Window) -> _Turn:
        epoch = (window.epoch or 0) if stream.epoch is None else stream.epoch
        sequence = stream.turn.sequence if stream.turn else 0
        if (window.epoch, window.sequence) != (epoch, sequence):
            fault = "is stale" if (window.epoch or 0, window.sequence) < (epoch, sequence) else "leaves a gap"
            came, due = f"window {window.sequence} of epoch {window.epoch}", f"window {sequence} of epoch {epoch}"
            raise EngineError(f"{came} {fault}: {due} is due")
        least = LOOK_AHEAD + (int(not sequence) if window.last else LEAST_CODES)
        if not least <= len(window.codes) <= WINDOW:
            raise EngineError(f"this window must have {least} to {WINDOW} codes, not {len(window.codes)}")
        # On a device, an index out of range would end the process, and with it every request.
        if wrong := [code for code in window.codes if not 0 <= code < self._codes]:
            raise EngineError(f"{wrong[0]} is no speech code; those go from 0 to {self._codes - 1}")
        if stream.turn:
            return stream.turn
        primed = self.primed.get(window.voice)
        return _Turn(primed, primed)

    def _prime(self, key: str) -> Past:
        if (voice := self._voices.find(key)) is None:
            raise InvalidRequestError("the codes came without a recording of their voice", "voice")
        return self.flow.prime(voice)
