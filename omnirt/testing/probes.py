"""Small models of each kind, whose output shows exactly what the runner gave them."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from omnirt.models.decoder.network import Decoder
from omnirt.platforms.base import Platform
from omnirt.runtime.messages import Audio, Frames, Media, Progress, Rows, SamplingParams, Text
from omnirt.runtime.model import Autoregressive, Decision, Input, Proposal, RowBatch, Stepwise
from omnirt.runtime.sampler import Sampler, draw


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
    sampler: Sampler
    script: Script = field(default_factory=Script)
    lines: list[Tensor] = field(default_factory=list)
    token: int | None = None  # drawn, and waiting for its line
    length: int = 0


class Actor(Autoregressive[Script, _Part]):
    """The shared decoder, writing `max_tokens` tokens an answer, each labelled with its request's voice."""

    payload_type = Script
    takes_snapshots = True
    encode_batch = 2

    def __init__(self, platform: Platform, decoder: Decoder) -> None:
        self.kv_shape = decoder.kv_shape
        self.states, self.encodings = Census(), Census()
        self.window: int | None = None  # with this, it declares a sliding policy
        self._platform = platform
        self.trunk, self._decoder = decoder.whole(), decoder
        self._head = platform.linear(decoder.embedding)

    def open(self, sampling: SamplingParams) -> _Part:
        state: _Part = self.states.track(_Part(Sampler(sampling)))
        return state

    def receive(self, state: _Part, update: Input[Script] | None) -> Decision:
        if update is None:
            return Decision()
        state.script = update.payload
        if update.payload.lines is not None:
            state.lines += update.payload.lines
        return Decision(feed=update.rows if update.rows.token_ids else self._next_row(state))

    def encode(self, media: Sequence[Media]) -> list[Tensor]:
        return [self.encodings.track(self._platform.upload(item.data).tanh()) for item in media]

    def embed(self, batch: RowBatch) -> Tensor:
        if any(span.state.script.failing for span in batch.spans):
            raise ArithmeticError("as scripted")
        return self._decoder.embed(batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._decoder.normalize(hidden).float())

    def decide(self, hidden: Tensor, states: Sequence[_Part]) -> Proposal:
        drawn = draw(self.logits(hidden), [state.sampler for state in states], self._platform)
        return Proposal(drawn, partial(self._conclude, states))

    def _conclude(self, states: Sequence[_Part], tokens: list[int]) -> list[Decision]:
        decisions = []
        for state, token in zip(states, tokens, strict=True):
            state.sampler.accept(token)
            state.length += 1
            decisions.append(decision := Decision([Text(state.script.voice, token)], generated=1))
            if state.length == state.sampler.params.max_tokens:
                state.length, decision.end = 0, "length"
            elif state.script.lines is None and not state.lines:
                decision.token = token
            else:
                state.token = token
                decision.feed = self._next_row(state)
        return decisions

    def slide(self, state: _Part, history: Rows) -> Rows | None:
        return None if self.window is None else Rows(history.token_ids[-self.window :])

    def _next_row(self, state: _Part) -> Rows | None:
        if state.token is None or (state.script.lines is not None and not state.lines):
            return None
        token, state.token = state.token, None
        if not state.lines:
            return Rows([token])
        row = self._decoder.embedding[token] + self._platform.upload(state.lines.pop(0))
        return Rows([token], [Media(row[None], length=1, encoded=True)])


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


class Vocoder(Stepwise[Any, _Voice]):
    """A chunked model: a sample for each code, `code * gain + voice`."""

    batch_size = 4
    keeps_slot = False

    def __init__(self, takes_snapshots: bool = True, payload_type: type[Chunk | StrictChunk] = Chunk) -> None:
        self.takes_snapshots, self.payload_type = takes_snapshots, payload_type
        self.states = Census()

    def open(self, sampling: SamplingParams) -> _Voice:
        state: _Voice = self.states.track(_Voice())
        return state

    def step(self, jobs: Sequence[tuple[_Voice, Input[Chunk] | None]]) -> list[Decision]:
        decisions = []
        for state, update in jobs:
            chunk = update.payload if update else Chunk()
            state.offset = state.offset if chunk.voice is None else chunk.voice
            samples = torch.tensor(chunk.codes) * chunk.gain + state.offset
            decisions.append(Decision([Audio(samples, 1)] if chunk.codes else [], end="stop"))
        return decisions


class Canvas(Struct):
    latents: Tensor
    steps: int


@dataclass
class _Schedule:
    done: int = 0


class Denoiser(Stepwise[Canvas, _Schedule]):
    """A denoising model, which halves its latents at each noise level."""

    payload_type = Canvas

    def open(self, sampling: SamplingParams) -> _Schedule:
        return _Schedule()

    def step(self, jobs: Sequence[tuple[_Schedule, Input[Canvas] | None]]) -> list[Decision]:
        ((state, update),) = jobs
        if update is None:
            return [Decision(end="stop")]
        state.done += 1
        decision = Decision([Progress(state.done, update.payload.steps)])
        if state.done == update.payload.steps:
            decision.items.append(Frames(update.payload.latents / 2**state.done))
            decision.end = "stop"
        return [decision]
