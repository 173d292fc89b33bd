"""Piper as a chunked model. Each snapshot is a clause to speak."""

import secrets
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from msgspec import Struct

from omnirt.runtime.messages import Audio, Payload, SamplingParams
from omnirt.runtime.model import Decision, Input, Stepwise

if TYPE_CHECKING:
    from omnirt.models.piper.voice import Voice

LOADED_VOICES = 4


class Clause(Struct):
    voice: str
    text: str


@dataclass(slots=True)
class _Speech:
    seed: int
    clauses: int = 0
    voice: "tuple[str, Voice] | None" = None  # held, so that other callers' voices cannot evict it in mid-reply


class PiperModel(Stepwise[Clause, _Speech]):
    payload_type = Clause
    takes_snapshots = True
    # One session already uses every core, so a batch would only keep its first clause waiting for its last.
    batch_size = 1

    def __init__(self, load_voice: "Callable[[str], Voice]") -> None:
        self._load_voice = load_voice
        self._voices: OrderedDict[str, Voice] = OrderedDict()  # least recently used first
        self._guard = threading.Lock()
        self._loading: dict[str, threading.Lock] = {}

    def open(self, sampling: SamplingParams) -> _Speech:
        return _Speech(secrets.randbits(64) if sampling.seed is None else sampling.seed % 2**64)

    def prepared(self, payload: Payload) -> bool:
        with self._guard:
            if found := payload["voice"] in self._voices:
                self._voices.move_to_end(payload["voice"])
        return found

    def prepare(self, payload: Payload) -> None:
        self._voice(payload["voice"])

    def step(self, jobs: Sequence[tuple[_Speech, Input[Clause] | None]]) -> list[Decision]:
        ((state, update),) = jobs
        if update is None:
            return [Decision(end="stop")]
        clause = update.payload
        if state.voice is None or state.voice[0] != clause.voice:
            state.voice = clause.voice, self._voice(clause.voice)
        voice = state.voice[1]
        samples = voice.speak(clause.text, (state.seed, state.clauses))
        state.clauses += 1
        return [Decision([Audio(torch.from_numpy(samples), voice.sample_rate)] if len(samples) else [], end="stop")]

    def _voice(self, name: str) -> "Voice":
        with self._loading.setdefault(name, threading.Lock()):
            voice = self._voices.get(name) or self._load_voice(name)
            with self._guard:
                self._voices[name] = voice
                while len(self._voices) > LOADED_VOICES:
                    self._voices.popitem(last=False)
        return voice
