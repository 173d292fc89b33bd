"""Piper as a chunked model. A snapshot is a clause. A step does only a small part of it, since others wait."""

import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray

from omnirt.protocol.stage import AudioChunk, OutputItem, Payload, SamplingParams
from omnirt.runner.interfaces import StageInput, StepOutput, StepwiseModel
from omnirt.text.alignment import align
from omnirt.text.pronunciations import NO_PRONUNCIATIONS, Pronunciations

if TYPE_CHECKING:
    from omnirt.models.piper.voice import Voice

LOADED_VOICES = 4


class Clause(Struct):
    voice: str = ""
    text: str = ""
    text_end: int | None = None
    normalize: bool = True


@dataclass(slots=True)
class _Speech:
    seed: int
    clauses: int = 0
    rest: Iterator[tuple[NDArray[np.float32], float] | None] | None = None  # of the clause under way
    alignment: Sequence[tuple[float, float]] = ()  # of that clause
    said: float = 0.0  # its share that has been made
    sample_rate: int = 0
    text_end: int = 0  # of the clause before


class PiperModel(StepwiseModel[Clause, _Speech]):
    payload_type = Clause
    takes_snapshots = True
    keeps_slot = False
    # One session already uses every core, so a batch would only keep its first clause waiting for its last.
    batch_size = 1

    def __init__(
        self, load_voice: "Callable[[str], Voice]", pronunciations: Pronunciations = NO_PRONUNCIATIONS
    ) -> None:
        self._load_voice, self._pronunciations = load_voice, pronunciations
        # The recent voices, and those that requests hold.
        self._loaded: WeakValueDictionary[str, Voice] = WeakValueDictionary()
        self._recent: list[Voice] = []
        self._loading: dict[str, threading.Lock] = {}

    def open(self, sampling: SamplingParams) -> _Speech:
        return _Speech(secrets.randbits(64) if sampling.seed is None else sampling.seed % 2**64)

    def prepared(self, payload: Payload) -> "Voice | None":
        if (voice := self._loaded.get(payload["voice"])) is not None:
            self._recent = [*(other for other in self._recent if other is not voice), voice][-LOADED_VOICES:]
        return voice

    def prepare(self, payload: Payload) -> "Voice":
        name = payload["voice"]
        with self._loading.setdefault(name, threading.Lock()):
            voice = self._loaded[name] = self._loaded.get(name) or self._load_voice(name)
        self.prepared(payload)
        return voice

    def step(self, jobs: Sequence[tuple[_Speech, StageInput[Clause] | None]]) -> list[StepOutput]:
        ((state, update),) = jobs
        if update is None or not update.payload.text:
            return [StepOutput(end="stop")]
        clause = update.payload
        if state.rest is None:
            voice = self.prepare({"voice": clause.voice})
            spoken = self._pronunciations.apply(clause.text)
            spoken = voice.normalize(spoken) if clause.normalize else spoken
            state.rest, state.sample_rate = voice.speak(spoken, (state.seed, state.clauses)), voice.sample_rate
            state.alignment, state.said = align(clause.text, spoken), 0.0
            state.clauses += 1
        if (piece := next(state.rest, (None, 0))) is None:
            return [StepOutput()]
        samples, left = piece
        items = [] if samples is None else _marked(samples, clause, state, 1 - left)
        state.said = 1 - left
        if left:
            return [StepOutput(items)]
        state.rest, state.text_end = None, clause.text_end or 0
        return [StepOutput(items, end="stop")]


def _marked(samples: NDArray[np.float32], clause: Clause, state: _Speech, said: float) -> list[OutputItem]:
    """Cut where "$1,250" begins and ends, since a listener's place is reckoned evenly between two marks."""
    spoken, written = zip(*state.alignment, strict=True)
    shares = [*(share for share in spoken if state.said < share < said), said]
    cuts = np.interp(shares[:-1], (state.said, said), (0, len(samples))).astype(int)
    marks = [_mark(clause, state.text_end, 1 - float(share)) for share in np.interp(shares, spoken, written)]
    parts = zip(pairwise([0, *cuts, len(samples)]), marks, strict=True)
    return [AudioChunk(torch.from_numpy(samples[a:b]), state.sample_rate, mark) for (a, b), mark in parts if a < b]


def _mark(clause: Clause, before: int, left: float) -> int | None:
    """A clause may be longer as it is spoken than as it was written. Each turn counts from zero."""
    if (end := clause.text_end) is None:
        return None
    return end - round(left * min(len(clause.text), end - before if before < end else end))
