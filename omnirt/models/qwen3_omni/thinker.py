"""The thinker: a chat model whose prompt holds sounds and pictures, and which cues the talker."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from omnirt.kernels.operands import KvLayer, PagedBatch
from omnirt.layers.decoder import Decoder
from omnirt.loader.weights import Weights
from omnirt.models.causal_lm.model import CausalLM, GenerationState
from omnirt.models.qwen3_omni.places import Places, positions_of
from omnirt.models.qwen3_omni.taps import Awaited, Taps
from omnirt.parallel.group import Group
from omnirt.protocol.stage import HiddenStates, SamplingParams, StageMetadata, TokenInputs
from omnirt.runner.interfaces import ForwardBatch, StageInput, StepOutput


class Asked(Struct):
    talker_prompt: TokenInputs | None = None  # only if the answer is to be spoken


@dataclass(slots=True)
class _Answer(GenerationState):
    places: Places = field(default_factory=Places)
    awaited: Awaited | None = None


class ThinkerDecoder(Decoder):
    """It also takes wide rows: the embedding, what DeepStack adds after each of the first layers, and a mark.

    A marked row comes out as it was at the layer that the talker reads. Those rows are media, and predict nothing.
    """

    def __init__(self, config: Any, weights: Weights, group: Group, int8: bool = False) -> None:
        self._levels = len(config.thinker_config.vision_config.deepstack_visual_indexes)
        self._tap = config.talker_config.accept_hidden_layer if config.enable_audio_output else 0
        stops = [*range(self._levels + 1), self._tap]
        super().__init__(config.thinker_config.text_config, weights, "thinker.model.", group, stops=stops, int8=int8)
        self.widest = (1 + self._levels) * self.width + 1

    def embed(self, batch: ForwardBatch) -> Tensor:
        hidden = F.embedding(batch.token_ids, self.embedding)
        if batch.embeddings:
            hidden = F.pad(hidden, (0, self.widest - self.width))
        for row, embeddings in batch.embeddings:
            hidden[row : row + len(embeddings), : embeddings.shape[1]] = embeddings
            hidden[row : row + len(embeddings), -1].fill_(1)
        return hidden

    def __call__(self, hidden: Tensor, positions: Tensor, cache: Sequence[KvLayer], batch: PagedBatch) -> Tensor:
        if hidden.shape[1] == self.width:
            return super().__call__(hidden, positions, cache, batch)
        *parts, marks = hidden.split(self.width, dim=1)
        tapped = parts[0]

        def after(layers: int, stream: Tensor) -> Tensor:
            nonlocal tapped
            if layers == self._tap:
                tapped = stream
            return stream + parts[layers] if layers <= self._levels else stream

        last = self.run(parts[0].contiguous(), positions, cache, batch, after)
        return torch.where(marks > 0, tapped, last)


class Thinker(CausalLM):
    payload_type: Any = Asked
    takes_snapshots = True
    encode_batch = 4

    @cached_property
    def taps(self) -> Taps:
        return Taps()

    def open(self, sampling: SamplingParams) -> _Answer:
        reply = super().open(sampling)
        return _Answer(reply.sampler, reply.end_tokens, reply.output_processor)

    def add_input(self, state: Any, update: StageInput[Any] | None) -> StepOutput:
        decision = super().add_input(state, update)
        if update is None or decision.feed is None:
            return decision
        if decision.feed.media:
            state.places = Places(decision.feed.media)
        if (prompt := update.payload.talker_prompt) is not None:
            decision.feed, prompt = self.taps.restore(decision.feed, prompt)
            state.awaited, params = Awaited(prompt), state.sampler.params
            guarded = bool(params.stop or params.constraint)
            decision.items.append(
                StageMetadata({"prompt": prompt, "end_tokens": list(state.end_tokens), "guarded": guarded})
            )
        return decision

    def note_hidden(self, state: Any, hidden: HiddenStates) -> None:
        if state.awaited and (whole := state.awaited.add(hidden.states)):
            self.taps.keep(*whole)

    def get_positions(self, batch: ForwardBatch) -> Tensor:
        return positions_of(batch, [span.state.places for span in batch.slices], self._platform)
