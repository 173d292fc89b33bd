"""The thinker that also holds calls. Their units share each step with the requests that take turns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from omnirt.device.platform import Platform
from omnirt.models.minicpm_o.config import bad_tokens
from omnirt.models.minicpm_o.duplex_floor import Floor
from omnirt.models.minicpm_o.duplex_memory import Memory, Percept, Terms
from omnirt.models.minicpm_o.duplex_sampling import Dice, DoubleDraw
from omnirt.models.minicpm_o.hearing import cache_bytes
from omnirt.models.minicpm_o.mel import MARGIN, UNIT_FRAMES
from omnirt.models.minicpm_o.thinker import Answer, Asked, Thinker, with_pieces
from omnirt.models.minicpm_o.thinker_spec import ThinkerSpec
from omnirt.pipelines.base import StageSetup
from omnirt.protocol.stage import MultiModalItem, SamplingParams
from omnirt.runner.interfaces import AsyncStepOutput, StageInput, StepOutput
from omnirt.runner.stage import Stage


class _Told(Asked):
    call: Terms | None = None  # The rows are then a call's prefix, and those of each later update one unit.
    interrupted: bool = False


@dataclass(slots=True)
class _Call:
    floor: Floor
    memory: Memory
    dice: Dice
    begun: bool = False  # Nothing is drawn from the prefix.

    @property
    def draws(self) -> bool:
        return self.begun and self.floor.forced is None

    def advance(self, drawn: int, state: Tensor) -> StepOutput:
        if not self.begun:
            return StepOutput(end="stop")
        if self.draws:
            self.dice.accept(drawn)
        decision = self.floor.advance(self.floor.forced or drawn, state)
        self.memory.add(decision.feed.token_ids if decision.feed else [])
        return decision


@dataclass(slots=True)
class _State(Answer):
    call: _Call | None = None


class DuplexThinker(Thinker):
    payload_type = _Told
    double_draw: DoubleDraw  # Its spec sets it.

    def open(self, sampling: SamplingParams) -> _State:
        answer = super().open(sampling)
        return _State(answer.sampler, answer.end_tokens, answer.output_processor)

    def add_input(self, state: Any, update: StageInput[Any] | None) -> StepOutput:
        call: _Call | None = state.call
        if call is None:
            if update is None or (terms := update.payload.call) is None:
                return super().add_input(state, update)
            floor, prefix = Floor(self._decode, terms.listens), with_pieces(update.inputs)
            state.call = _Call(floor, Memory(prefix, terms), Dice(state.sampler.params))
            return StepOutput(feed=prefix)
        if update is None:
            return StepOutput()
        if update.payload.interrupted:
            call.floor.interrupt()
            return StepOutput()
        call.begun = True
        return call.memory.begin(call.floor.take_unfed(), update.inputs)

    def encode(self, media: Sequence[MultiModalItem]) -> list[Tensor]:
        percepts: list[Percept | None] = [item.metadata.get("percept") for item in media]
        others = iter(super().encode([item for item, percept in zip(media, percepts, strict=True) if not percept]))
        fresh = [percept for percept in percepts if percept and not percept.encoded]
        frames = [percept for percept in fresh if not percept.ear]
        for percept, rows in zip(
            frames, super().encode([MultiModalItem(percept.data) for percept in frames]), strict=True
        ):
            percept.data, percept.encoded = rows.clone(), True
        if sounds := [(percept, percept.ear) for percept in fresh if percept.ear]:
            heard, caches = self.hearing.stream([(percept.data, ear.cache) for percept, ear in sounds])
            # A view would keep the neighbours' rows alive too.
            for (percept, ear), rows, cache in zip(sounds, [each.clone() for each in heard], caches, strict=True):
                percept.data, percept.encoded, ear.cache = rows, True, cache
        return [percept.data if percept else next(others) for percept in percepts]

    def sample(self, hidden: Tensor, states: Sequence[Any]) -> Any:
        calls = [state.call for state in states if state.call]
        if not calls:
            return super().sample(hidden, states)
        turns = [state for state in states if not state.call]
        if turns:
            order = sorted(range(len(states)), key=lambda row: states[row].call is None)
            hidden = hidden.index_select(0, self._platform.upload(torch.tensor(order)))
        own = hidden[: len(calls)]
        download = self._platform.download(self._decoder.normalize(own).float())
        drawn = [0] * len(calls)
        if any(call.draws for call in calls):
            drawn = self.double_draw(self.logits(own), [call.dice for call in calls])()
        (fed,) = download()
        answers = super().sample(hidden[len(calls) :], turns) if turns else []
        answered = iter(answers.resolve(answers.sampled.wait()) if isinstance(answers, AsyncStepOutput) else answers)
        heard = map(_Call.advance, calls, drawn, fed)
        return [next(heard if state.call else answered) for state in states]


class DuplexThinkerSpec(ThinkerSpec):
    _model_class = DuplexThinker

    def working_bytes(self, dtype: torch.dtype, requests: int, rows: int) -> int:
        """Each request may be a call, with an ear and a context full of embeddings. An ear in use has two caches."""
        ears = (requests + min(requests, Thinker.encode_batch)) * cache_bytes(self.config.audio_config, dtype)
        embeddings = requests * self.max_context * self.config.hidden_size * dtype.itemsize
        return super().working_bytes(dtype, requests, rows) + ears + embeddings

    def load(self, platform: Platform, dtype: torch.dtype) -> DuplexThinker:
        thinker = super().load(platform, dtype)
        assert isinstance(thinker, DuplexThinker)
        thinker.double_draw = DoubleDraw(platform, self.vocab_size, bad_tokens(self.checkpoint))
        return thinker

    def build(self, setup: StageSetup) -> Stage:
        thinker = self.load(setup.platform, setup.dtype)
        with torch.inference_mode():  # Else a device compiles these kernels in the first call's first second.
            thinker.hearing.stream([(torch.zeros(self.config.audio_config.num_mel_bins, UNIT_FRAMES + MARGIN), None)])
        return setup.runner(thinker)
