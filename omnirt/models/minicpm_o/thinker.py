"""The thinker in turn mode: a chat model whose prompt holds sounds and pictures, and which cues the talker."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from omnirt.models.causal_lm.model import CausalLM, GenerationState
from omnirt.models.minicpm_o.hearing import Hearing
from omnirt.models.minicpm_o.sight import Sight
from omnirt.models.minicpm_o.spoken import Spoken, cue
from omnirt.protocol.stage import EndReason, Logprob, MultiModalItem, OutputItem, SamplingParams, TokenInputs
from omnirt.runner.interfaces import AsyncStepOutput, StageInput, StepOutput
from omnirt.runner.sampler import SamplerState


class Asked(Struct):
    speaks: bool = False
    script: list[int] = []  # the answer, if it is given: the talker needs the thinker's states for it too


@dataclass(slots=True)
class Answer(GenerationState):
    spoken: Spoken | None = None
    ending: EndReason | None = None  # it is complete, and its last token is being fed for the talker
    script: deque[int] = field(default_factory=deque)  # from the token that is being fed


@dataclass(eq=False, slots=True)
class _Piece:
    """Up to 30 s of sound. In a video each second of it is an item, and one run of the encoder serves them all."""

    mel: Tensor
    rows: Tensor | None = None


def with_pieces(rows: TokenInputs) -> TokenInputs:
    """As `encode` takes them."""
    media, piece = [], None
    for item in rows.media:
        if "skip" in item.metadata:
            piece = piece if item.metadata["skip"] else _Piece(item.data)
            item = replace(item, metadata=item.metadata | {"piece": piece})
        media.append(item)
    return TokenInputs(rows.token_ids, media)


class Thinker(CausalLM):
    """A subclass with another policy passes the requests that take turns to `receive` and `decide` here."""

    payload_type: Any = Asked
    takes_snapshots = True
    encode_batch = 5
    hearing: Hearing  # Its spec sets both.
    sight: Sight

    def open(self, sampling: SamplingParams) -> Answer:
        reply = super().open(sampling)
        # The makers pass the prompt as embeddings, so their penalty never sees its tokens.
        return Answer(SamplerState(sampling, penalizes_prompt=False), reply.end_tokens, reply.output_processor)

    def add_input(self, state: Any, update: StageInput[Any] | None) -> StepOutput:
        decision = super().add_input(state, update)
        if update is None or decision.feed is None:
            return decision
        script = update.payload.script
        state.spoken = Spoken(self._decode) if update.payload.speaks else None
        state.ending, state.script = None, deque(script)
        return StepOutput(feed=with_pieces(TokenInputs(decision.feed.token_ids + script[:1], decision.feed.media)))

    def encode(self, media: Sequence[MultiModalItem]) -> list[Tensor]:
        encoded: list[Tensor] = []
        for (dtype, _), items in groupby(media, lambda item: (item.data.dtype, item.data.shape)):
            if dtype is torch.uint8:
                encoded += self.sight(torch.stack([item.data for item in items])).unbind()
            else:
                encoded += map(self._heard, items)
        return encoded

    def _heard(self, item: MultiModalItem) -> Tensor:
        piece: _Piece = item.metadata["piece"]
        if piece.rows is None:
            piece.rows = self.hearing(piece.mel)
        return piece.rows.narrow(0, item.metadata["skip"], item.length)

    def flush(self, state: Any) -> list[OutputItem]:
        items = super().flush(state)
        if state.spoken:
            state.spoken.shown(items)
            items += state.spoken.cues()
        return items

    def sample(self, hidden: Tensor, states: Sequence[Any]) -> Any:
        """A row's state is for the token that it was fed, so the talker's cues run one step behind the text."""
        if not any(state.spoken or state.script for state in states):
            return super().sample(hidden, states)
        download = self._platform.download(self._decoder.normalize(hidden).float())
        drawing = None if all(state.script or state.ending for state in states) else super().sample(hidden, states)

        def conclude(tokens: list[int]) -> list[StepOutput]:
            fed = [row.clone() for row in download()[0].split(1)]
            for state, row in zip(states, fed, strict=True):
                if state.spoken:
                    state.spoken.fed(row)
            given = [_given(state, row) for state, row in zip(states, fed, strict=True)]
            drawn = drawing.resolve(tokens) if drawing else []
            return [decision or drawn[row] for row, decision in enumerate(given)]

        return AsyncStepOutput(drawing.sampled, conclude) if drawing else conclude([])

    def advance(self, state: Any, token: int, logprob: Logprob | None) -> StepOutput:
        if state.script or state.ending:  # Its row was drawn for only because others' were.
            return StepOutput()
        decision = super().advance(state, token, logprob)
        if (spoken := state.spoken) is None:
            return decision
        if token not in state.end_tokens:
            spoken.drawn(token)
        spoken.shown(decision.items)
        decision.items += spoken.cues()
        if decision.end and spoken.owed:
            state.ending, state.unfed = decision.end, None
            return StepOutput(decision.items, decision.generated, token=token)
        return decision


def _given(state: Answer, fed: Tensor) -> StepOutput | None:
    """The step of a request that draws no token."""
    if state.ending and state.spoken:
        return StepOutput(state.spoken.cues(), end=state.ending)
    if not state.script:
        return None
    items: list[OutputItem] = [cue(state.script.popleft(), fed)]
    if state.script:
        return StepOutput(items, token=state.script[0])
    state.ending = "stop"
    return StepOutput(items, end="stop")
