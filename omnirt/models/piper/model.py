"""Piper as a stepwise model. Each snapshot is one clause, synthesised over many short steps so that others can run."""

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

from omnirt.core.request import StepOutput
from omnirt.pipelines.speech_input import TextPiece
from omnirt.protocol.outputs import AudioChunk, OutputItem
from omnirt.protocol.payload import Payload, from_payload
from omnirt.protocol.sampling import SamplingParams
from omnirt.runner.interfaces import StageInput, StepwiseModel
from omnirt.runner.sampler import resolve_seed
from omnirt.text.normalizer import align
from omnirt.text.speech_cleanup import NO_PRONUNCIATIONS, Pronunciations

if TYPE_CHECKING:
    from omnirt.models.piper.voice import PiperSynthesizer

MAX_CACHED_VOICES = 4


class VoiceOptions(Struct, frozen=True):
    """A request's options, for `prepare` and for the input processor."""

    voice: str
    normalize: bool = True


class Clause(TextPiece, frozen=True):
    """The stage's input: a piece of text, with the request's `VoiceOptions`."""

    voice: str = ""
    normalize: bool = True


@dataclass(slots=True)
class _SynthesisState:
    seed: int
    clause_index: int = 0
    previous_text_end: int = 0
    # The rest describes the clause being synthesised.
    chunks: Iterator[tuple[NDArray[np.float32], float] | None] | None = None
    alignment: Sequence[tuple[float, float]] = ()  # matching fractions of its spoken and its written form
    progress: float = 0.0  # the fraction of its spoken form that is done
    sample_rate: int = 0


class PiperModel(StepwiseModel[Clause, _SynthesisState]):
    """Synthesises clauses, and keeps an LRU cache of loaded voices."""

    payload_type = Clause
    takes_snapshots = True
    keeps_slot = False
    # One ONNX session already uses every core, so a batch would only delay its first clause.
    batch_size = 1

    def __init__(
        self, load_voice: "Callable[[str], PiperSynthesizer]", pronunciations: Pronunciations = NO_PRONUNCIATIONS
    ) -> None:
        self._load_voice, self._pronunciations = load_voice, pronunciations
        # A voice stays loaded while it is in `_recent` or a request holds it.
        self._loaded: WeakValueDictionary[str, PiperSynthesizer] = WeakValueDictionary()
        self._recent: list[PiperSynthesizer] = []
        self._load_locks: dict[str, threading.Lock] = {}

    def open(self, sampling: SamplingParams) -> _SynthesisState:
        return _SynthesisState(resolve_seed(sampling))

    def get_prepared(self, payload: Payload) -> "PiperSynthesizer | None":
        voice = self._loaded.get(from_payload(payload, VoiceOptions).voice)
        if voice is not None:
            self._mark_used(voice)
        return voice

    def prepare(self, payload: Payload) -> "PiperSynthesizer":
        return self.get_voice(from_payload(payload, VoiceOptions).voice)

    def get_voice(self, name: str) -> "PiperSynthesizer":
        """Return a voice from the cache, or load it."""
        with self._load_locks.setdefault(name, threading.Lock()):
            voice = self._loaded[name] = self._loaded.get(name) or self._load_voice(name)
        self._mark_used(voice)
        return voice

    def step(self, jobs: Sequence[tuple[_SynthesisState, StageInput[Clause] | None]]) -> list[StepOutput]:
        ((state, update),) = jobs
        if update is None or not update.payload.text:
            return [StepOutput(end="stop")]
        clause = update.payload
        if state.chunks is None:
            voice = self.get_voice(clause.voice)
            text = self._pronunciations.apply(clause.text)
            text = voice.normalize(text) if clause.normalize else text
            state.chunks = voice.synthesize(text, (state.seed, state.clause_index))
            state.alignment, state.progress, state.sample_rate = align(clause.text, text), 0.0, voice.sample_rate
            state.clause_index += 1
        chunk = next(state.chunks, (None, 0))  # A clause without phonemes has no chunks.
        if chunk is None:
            return [StepOutput()]
        samples, remaining = chunk
        items = [] if samples is None else _aligned_chunks(samples, clause, state, 1 - remaining)
        state.progress = 1 - remaining
        if remaining:
            return [StepOutput(items)]
        state.chunks, state.previous_text_end = None, clause.text_end or 0
        return [StepOutput(items, end="stop")]

    def _mark_used(self, voice: "PiperSynthesizer") -> None:
        self._recent = [*(other for other in self._recent if other is not voice), voice][-MAX_CACHED_VOICES:]


def _aligned_chunks(
    samples: NDArray[np.float32], clause: Clause, state: _SynthesisState, progress: float
) -> list[OutputItem]:
    """Cut the audio where a rewritten span such as "$1,250" begins and ends.

    The text position of a playback time is interpolated linearly within each chunk.
    """
    spoken, written = zip(*state.alignment, strict=True)
    ends = [*(fraction for fraction in spoken if state.progress < fraction < progress), progress]
    cuts = np.interp(ends[:-1], (state.progress, progress), (0, len(samples))).astype(int)
    text_ends = [_text_end(clause, state.previous_text_end, float(end)) for end in np.interp(ends, spoken, written)]
    return [
        AudioChunk(torch.from_numpy(samples[start:end]), state.sample_rate, text_end)
        for (start, end), text_end in zip(pairwise([0, *cuts, len(samples)]), text_ends, strict=True)
        if start < end
    ]


def _text_end(clause: Clause, previous_end: int, fraction: float) -> int | None:
    """The position in the turn's text at that fraction of the clause."""
    end = clause.text_end
    if end is None:
        return None
    start = previous_end if previous_end < end else 0  # Each turn counts from zero.
    # Replacing markup may have made the clause longer than the text that it came from.
    return end - round((1 - fraction) * min(len(clause.text), end - start))
