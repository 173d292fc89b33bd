"""A toy model of each kind, whose output shows exactly what the runner gave it."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from msgspec import Struct
from torch import Tensor

from omnirt.core.request import StepOutput
from omnirt.device.platform import Platform
from omnirt.layers.decoder import Decoder
from omnirt.protocol.outputs import AudioChunk, Frames, Progress, TextDelta
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import MultiModalItem, TokenInputs
from omnirt.runner.interfaces import AsyncStepOutput, AutoregressiveModel, ForwardBatch, StageInput, StepwiseModel
from omnirt.runner.sampler import SamplerState, sample_tokens

T = TypeVar("T")


class ObjectCounter:
    """Counts the objects that a model gives the runner, so that a test can see a leak."""

    def __init__(self) -> None:
        self.created = 0
        self.alive = 0

    def track(self, value: T) -> T:
        self.created += 1
        self.alive += 1
        weakref.finalize(value, self._on_collected)
        return value

    def _on_collected(self) -> None:
        self.alive -= 1


class ToyDecoderPayload(Struct):
    voice: str = ""
    embeddings: Tensor | None = None  # [steps, hidden]: as in a talker, each step adds one, and waits if none is left
    failing: bool = False


@dataclass
class _DecoderState:
    sampler: SamplerState
    payload: ToyDecoderPayload = field(default_factory=ToyDecoderPayload)
    embeddings: list[Tensor] = field(default_factory=list)
    token: int | None = None  # sampled, and waiting for its embedding
    length: int = 0


class ToyDecoder(AutoregressiveModel[ToyDecoderPayload, _DecoderState]):
    """A real decoder that generates `max_tokens` tokens per answer. Each token's text is its request's voice."""

    payload_type = ToyDecoderPayload
    takes_snapshots = True
    encode_batch = 2

    def __init__(self, platform: Platform, decoder: Decoder) -> None:
        self.kv_shape = decoder.kv_shape
        self.states, self.encodings = ObjectCounter(), ObjectCounter()
        self.window: int | None = None  # if set, a full context slides to this many tokens
        self._platform = platform
        self.backbone, self._decoder = decoder.as_backbone(), decoder
        self._head = platform.linear(decoder.embedding)

    def open(self, sampling: SamplingParams) -> _DecoderState:
        return self.states.track(_DecoderState(SamplerState(sampling)))

    def add_input(self, state: _DecoderState, update: StageInput[ToyDecoderPayload] | None) -> StepOutput:
        if update is None:
            return StepOutput()
        state.payload = update.payload
        if update.payload.embeddings is not None:
            state.embeddings += update.payload.embeddings
        return StepOutput(feed=update.inputs if update.inputs.token_ids else self._next_input(state))

    def encode(self, media: Sequence[MultiModalItem]) -> list[Tensor]:
        return [self.encodings.track(self._platform.upload(item.data).tanh()) for item in media]

    def embed(self, batch: ForwardBatch) -> Tensor:
        if any(request.state.payload.failing for request in batch.slices):
            raise ArithmeticError("as scripted")
        return self._decoder.embed(batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._decoder.normalize(hidden).float())

    def sample(self, hidden: Tensor, states: Sequence[_DecoderState]) -> AsyncStepOutput:
        sampled = sample_tokens(self.logits(hidden), [state.sampler for state in states], self._platform)
        return AsyncStepOutput(sampled, partial(self._resolve, states))

    def _resolve(self, states: Sequence[_DecoderState], tokens: list[int]) -> list[StepOutput]:
        outputs = []
        for state, token in zip(states, tokens, strict=True):
            state.sampler.accept(token)
            state.length += 1
            output = StepOutput([TextDelta(state.payload.voice, token)], generated=1)
            if state.length == state.sampler.params.max_tokens:
                state.length, output.end = 0, "length"
            elif state.payload.embeddings is None and not state.embeddings:
                output.token = token
            else:
                state.token = token
                output.feed = self._next_input(state)
            outputs.append(output)
        return outputs

    def slide(self, state: _DecoderState, history: TokenInputs) -> TokenInputs | None:
        return None if self.window is None else TokenInputs(history.token_ids[-self.window :])

    def _next_input(self, state: _DecoderState) -> TokenInputs | None:
        if state.token is None or (state.payload.embeddings is not None and not state.embeddings):
            return None
        token, state.token = state.token, None
        if not state.embeddings:
            return TokenInputs([token])
        embedding = self._decoder.embedding[token] + self._platform.upload(state.embeddings.pop(0))
        return TokenInputs([token], [MultiModalItem(embedding[None], length=1, encoded=True)])


class ToyChunk(Struct):
    codes: list[float] = []
    gain: float = 1.0
    voice: float | None = None  # kept in the request's state


class StrictToyChunk(Struct):
    voice: float
    codes: list[float] = []
    gain: float = 1.0


@dataclass
class _VocoderState:
    offset: float = 0.0


class ToyVocoder(StepwiseModel[Any, _VocoderState]):
    """A chunked model that outputs one sample per code: `code * gain + voice`."""

    batch_size = 4
    keeps_slot = False

    def __init__(self, takes_snapshots: bool = True, payload_type: type[ToyChunk | StrictToyChunk] = ToyChunk) -> None:
        self.takes_snapshots, self.payload_type = takes_snapshots, payload_type
        self.states = ObjectCounter()

    def open(self, sampling: SamplingParams) -> _VocoderState:
        return self.states.track(_VocoderState())

    def step(self, jobs: Sequence[tuple[_VocoderState, StageInput[ToyChunk] | None]]) -> list[StepOutput]:
        outputs = []
        for state, update in jobs:
            chunk = update.payload if update else ToyChunk()
            state.offset = state.offset if chunk.voice is None else chunk.voice
            samples = torch.tensor(chunk.codes) * chunk.gain + state.offset
            outputs.append(StepOutput([AudioChunk(samples, 1)] if chunk.codes else [], end="stop"))
        return outputs


class ToyLatents(Struct):
    latents: Tensor
    steps: int


@dataclass
class _DenoiserState:
    done: int = 0


class ToyDenoiser(StepwiseModel[ToyLatents, _DenoiserState]):
    """A denoising model that halves its latents at each noise level."""

    payload_type = ToyLatents

    def open(self, sampling: SamplingParams) -> _DenoiserState:
        return _DenoiserState()

    def step(self, jobs: Sequence[tuple[_DenoiserState, StageInput[ToyLatents] | None]]) -> list[StepOutput]:
        ((state, update),) = jobs
        if update is None:
            return [StepOutput(end="stop")]
        state.done += 1
        output = StepOutput([Progress(state.done, update.payload.steps)])
        if state.done == update.payload.steps:
            output.items.append(Frames(update.payload.latents / 2**state.done))
            output.end = "stop"
        return [output]
