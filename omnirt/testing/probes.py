"""Small models of each kind, whose output shows exactly what the runner gave them."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from omnirt.device.platform import Platform
from omnirt.layers.decoder import Decoder
from omnirt.protocol.stage import AudioChunk, Frames, MultiModalItem, Progress, SamplingParams, TextDelta, TokenInputs
from omnirt.runner.interfaces import (
    AsyncStepOutput,
    AutoregressiveModel,
    ForwardBatch,
    StageInput,
    StepOutput,
    StepwiseModel,
)
from omnirt.runner.sampler import SamplerState, sample_tokens


class Census:
    """Counts the objects that a model has handed to the runner and that are still alive."""

    def __init__(self) -> None:
        self.made = 0
        self.alive = 0

    def track(self, made: Any) -> Any:
        self.made += 1
        self.alive += 1
        weakref.finalize(made, self._gone)
        return made

    def _gone(self) -> None:
        self.alive -= 1


class Script(Struct):
    voice: str = ""
    lines: Tensor | None = None  # [steps, hidden]: with these, each step is fed one, and waits if there is none
    failing: bool = False


@dataclass
class _Part:
    sampler: SamplerState
    script: Script = field(default_factory=Script)
    lines: list[Tensor] = field(default_factory=list)
    token: int | None = None  # drawn, and waiting for its line
    length: int = 0


class Actor(AutoregressiveModel[Script, _Part]):
    """The shared decoder, writing `max_tokens` tokens an answer, each labelled with its request's voice."""

    payload_type = Script
    takes_snapshots = True
    encode_batch = 2

    def __init__(self, platform: Platform, decoder: Decoder) -> None:
        self.kv_shape = decoder.kv_shape
        self.states, self.encodings = Census(), Census()
        self.window: int | None = None  # with this, it declares a sliding policy
        self._platform = platform
        self.backbone, self._decoder = decoder.whole(), decoder
        self._head = platform.linear(decoder.embedding)

    def open(self, sampling: SamplingParams) -> _Part:
        state: _Part = self.states.track(_Part(SamplerState(sampling)))
        return state

    def add_input(self, state: _Part, update: StageInput[Script] | None) -> StepOutput:
        if update is None:
            return StepOutput()
        state.script = update.payload
        if update.payload.lines is not None:
            state.lines += update.payload.lines
        return StepOutput(feed=update.inputs if update.inputs.token_ids else self._next_row(state))

    def encode(self, media: Sequence[MultiModalItem]) -> list[Tensor]:
        return [self.encodings.track(self._platform.upload(item.data).tanh()) for item in media]

    def embed(self, batch: ForwardBatch) -> Tensor:
        if any(span.state.script.failing for span in batch.slices):
            raise ArithmeticError("as scripted")
        return self._decoder.embed(batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._decoder.normalize(hidden).float())

    def sample(self, hidden: Tensor, states: Sequence[_Part]) -> AsyncStepOutput:
        drawn = sample_tokens(self.logits(hidden), [state.sampler for state in states], self._platform)
        return AsyncStepOutput(drawn, partial(self._conclude, states))

    def _conclude(self, states: Sequence[_Part], tokens: list[int]) -> list[StepOutput]:
        decisions = []
        for state, token in zip(states, tokens, strict=True):
            state.sampler.accept(token)
            state.length += 1
            decisions.append(decision := StepOutput([TextDelta(state.script.voice, token)], generated=1))
            if state.length == state.sampler.params.max_tokens:
                state.length, decision.end = 0, "length"
            elif state.script.lines is None and not state.lines:
                decision.token = token
            else:
                state.token = token
                decision.feed = self._next_row(state)
        return decisions

    def slide(self, state: _Part, history: TokenInputs) -> TokenInputs | None:
        return None if self.window is None else TokenInputs(history.token_ids[-self.window :])

    def _next_row(self, state: _Part) -> TokenInputs | None:
        if state.token is None or (state.script.lines is not None and not state.lines):
            return None
        token, state.token = state.token, None
        if not state.lines:
            return TokenInputs([token])
        row = self._decoder.embedding[token] + self._platform.upload(state.lines.pop(0))
        return TokenInputs([token], [MultiModalItem(row[None], length=1, encoded=True)])


class Chunk(Struct):
    codes: list[float] = []
    gain: float = 1.0
    voice: float | None = None  # primes the request's state


class StrictChunk(Struct):
    voice: float
    codes: list[float] = []
    gain: float = 1.0


@dataclass
class _Voice:
    offset: float = 0.0


class Vocoder(StepwiseModel[Any, _Voice]):
    """A chunked model: a sample for each code, `code * gain + voice`."""

    batch_size = 4
    keeps_slot = False

    def __init__(self, takes_snapshots: bool = True, payload_type: type[Chunk | StrictChunk] = Chunk) -> None:
        self.takes_snapshots, self.payload_type = takes_snapshots, payload_type
        self.states = Census()

    def open(self, sampling: SamplingParams) -> _Voice:
        state: _Voice = self.states.track(_Voice())
        return state

    def step(self, jobs: Sequence[tuple[_Voice, StageInput[Chunk] | None]]) -> list[StepOutput]:
        decisions = []
        for state, update in jobs:
            chunk = update.payload if update else Chunk()
            state.offset = state.offset if chunk.voice is None else chunk.voice
            samples = torch.tensor(chunk.codes) * chunk.gain + state.offset
            decisions.append(StepOutput([AudioChunk(samples, 1)] if chunk.codes else [], end="stop"))
        return decisions


class Canvas(Struct):
    latents: Tensor
    steps: int


@dataclass
class _Schedule:
    done: int = 0


class Denoiser(StepwiseModel[Canvas, _Schedule]):
    """A denoising model, which halves its latents at each noise level."""

    payload_type = Canvas

    def open(self, sampling: SamplingParams) -> _Schedule:
        return _Schedule()

    def step(self, jobs: Sequence[tuple[_Schedule, StageInput[Canvas] | None]]) -> list[StepOutput]:
        ((state, update),) = jobs
        if update is None:
            return [StepOutput(end="stop")]
        state.done += 1
        decision = StepOutput([Progress(state.done, update.payload.steps)])
        if state.done == update.payload.steps:
            decision.items.append(Frames(update.payload.latents / 2**state.done))
            decision.end = "stop"
        return [decision]
