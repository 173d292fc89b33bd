"""The talker: a frame of codes a step, each step reading one more token of the thinker's answer."""

from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

import torch
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from omnirt.device.platform import KvShape, Linear
from omnirt.layers.decoder import Decoder
from omnirt.loader.weights import Weights
from omnirt.models.qwen3_omni.places import Places, positions_of
from omnirt.models.qwen3_omni.predictor import Predictor
from omnirt.protocol.stage import EndReason, Frames, MultiModalItem, OutputItem, SamplingParams, TokenInputs
from omnirt.runner.interfaces import AutoregressiveModel, Backbone, ForwardBatch, StageInput, StepOutput
from omnirt.runner.sampler import SamplerState, sample_tokens

# Speech takes about four frames a token. These allow it 4 s, and 1.2 s for each token.
_SPARE_FRAMES, _FRAMES_PER_TOKEN = 50, 15


class Words(Struct):
    """More of an answer. Its first come with the user's turns as rows, and with the speaker."""

    tokens: list[int] = []
    complete: bool = False
    speaker: int | None = None


@dataclass(slots=True)
class _Answer:
    rows: list[list[int]] = field(default_factory=list)  # a text token, then an index into the code table a group
    places: Places = field(default_factory=Places)
    unread: deque[int] = field(default_factory=deque)
    tokens: int = 0  # so far
    frames: int = 0
    complete: bool = False
    waiting: list[int] | None = None  # the frame whose text has not come yet


@dataclass(slots=True)
class _Speech:
    """A long text is spoken as several answers."""

    sampler: SamplerState
    answer: _Answer = field(default_factory=_Answer)
    end: EndReason = "stop"  # "length" once any of them was cut


class Talker(AutoregressiveModel[Words, _Speech]):
    payload_type = Words
    takes_snapshots = True
    encode_batch = 64

    def __init__(self, config: Any, weights: Weights, header: Sequence[int]) -> None:
        """`header` is the tokens that open the assistant's turn."""
        self._platform, self._config, self._header = weights.platform, config, header
        talker, text = config.talker_config, config.talker_config.text_config
        self.backbone = self._decoder = Decoder(text, weights, "talker.model.", embeds=False)
        self.kv_shape = self._decoder.kv_shape
        words = config.thinker_config.text_config.vocab_size, talker.thinker_hidden_size
        self._words = weights.tensor("thinker.model.embed_tokens.weight", *words)
        self._project_text = _projection(talker, weights, "talker.text_projection")
        self._project_hidden = _projection(talker, weights, "talker.hidden_projection")
        self._head = weights.linear("talker.codec_head", shape=(text.vocab_size, text.hidden_size))
        self._predictor = Predictor(talker, weights)
        self._no_codes = [self._predictor.starts[-1]] * self._predictor.groups
        self._end: int = talker.codec_eos_token_id
        banned = torch.arange(text.vocab_size) >= talker.code_predictor_config.vocab_size
        banned[self._end] = False
        self._banned = self._platform.upload(banned)

    def open(self, sampling: SamplingParams) -> _Speech:
        return _Speech(SamplerState(sampling))

    def add_input(self, state: _Speech, update: StageInput[Words] | None) -> StepOutput:
        if update is None or state.sampler.accepted == state.sampler.params.max_tokens:
            return StepOutput()
        words, later = update.payload, bool(state.answer.rows)
        if words.speaker is not None:
            state.answer = _Answer(places=Places(update.inputs.media))
        answer = state.answer
        answer.unread += [*words.tokens, *([self._config.tts_eos_token_id] if words.complete else [])]
        answer.tokens += len(words.tokens)
        answer.complete |= words.complete
        if words.speaker is None:
            return StepOutput(feed=self._go_on(answer), resumes=True)
        answer.rows = [[token, *self._no_codes] for token in (*update.inputs.token_ids, *self._header)]
        answer.rows += self._opening(words.speaker, answer.unread.popleft())
        rows = TokenInputs(list(map(_name, answer.rows)), update.inputs.media)
        return StepOutput(restart=rows) if later else StepOutput(feed=rows)

    def encode(self, media: Sequence[MultiModalItem]) -> list[Tensor]:
        return [self._project_hidden(self._platform.upload(item.data).to(self._words.dtype)) for item in media]

    def embed(self, batch: ForwardBatch) -> Tensor:
        rows = []
        for span in batch.slices:
            rows += span.state.answer.rows[span.start : span.start + span.tokens.stop - span.tokens.start]
        indices = self._platform.upload(torch.tensor(rows))
        hidden = self._project_text(F.embedding(indices[:, 0], self._words))
        hidden += F.embedding(indices[:, 1:], self._predictor.table).sum(1)
        for row, embeddings in batch.embeddings:
            hidden[row : row + len(embeddings)] = embeddings
        return hidden

    def get_positions(self, batch: ForwardBatch) -> Tensor:
        return positions_of(batch, [span.state.answer.places for span in batch.slices], self._platform)

    def sample(self, hidden: Tensor, states: Sequence[_Speech]) -> list[StepOutput]:
        samplers, hidden = [state.sampler for state in states], self._decoder.normalize(hidden)
        logits = self._head(hidden.float()).masked_fill_(self._banned, -torch.inf)
        for row, sampler in enumerate(samplers):
            if sampler.params.ignore_eos or states[row].answer.frames < sampler.params.min_tokens:
                logits[row, self._end].fill_(-torch.inf)
        first = sample_tokens(logits, samplers, self._platform)
        arrival = self._platform.download(self._predictor(hidden, first.tokens, samplers))
        first.wait()
        return [self._advance(state, frame) for state, frame in zip(states, arrival()[0].tolist(), strict=True)]

    def capture(self, sizes: Sequence[int], can_capture: Callable[[Backbone, KvShape], bool]) -> None:
        self._predictor.capture(sizes, can_capture)

    def _advance(self, state: _Speech, frame: list[int]) -> StepOutput:
        sampler, answer = state.sampler, state.answer
        if frame[0] == self._end:
            state.end = state.end if answer.complete and not answer.unread else "length"
            return StepOutput(end=state.end)
        sampler.accept(frame[0])
        answer.frames += 1
        items: list[OutputItem] = [Frames(torch.tensor([frame]))]
        runaway = answer.frames >= _SPARE_FRAMES + _FRAMES_PER_TOKEN * answer.tokens and not sampler.params.ignore_eos
        if runaway or sampler.accepted == sampler.params.max_tokens:
            state.end = "length"
            return StepOutput(items, generated=1, end=state.end)
        answer.waiting = frame
        return StepOutput(items, generated=1, feed=self._go_on(answer))

    def _go_on(self, answer: _Answer) -> TokenInputs | None:
        if answer.waiting is None or not (answer.unread or answer.complete):
            return None
        token = answer.unread.popleft() if answer.unread else self._config.tts_pad_token_id
        row = [token, *(code + start for code, start in zip(answer.waiting, self._predictor.starts, strict=False))]
        answer.rows.append(row)
        answer.waiting = None
        return TokenInputs([_name(row)])

    def _opening(self, speaker: int, first_token: int) -> list[list[int]]:
        talker, pad = self._config.talker_config, self._config.tts_pad_token_id
        pairs = [
            (pad, talker.codec_nothink_id),
            (pad, talker.codec_think_bos_id),
            (pad, talker.codec_think_eos_id),
            (pad, speaker),
            (self._config.tts_bos_token_id, talker.codec_pad_id),
            (first_token, talker.codec_bos_id),
        ]
        return [[token, code, *self._no_codes[1:]] for token, code in pairs]


def _name(row: list[int]) -> int:
    """A row's token id. It only stands for the row in prefix keys; `embed` reads the row itself."""
    return int.from_bytes(blake2b(array("q", row), digest_size=8).digest(), signed=True)


def _projection(talker_config: Any, weights: Weights, name: str) -> Linear:
    text = talker_config.text_config
    up = weights.linear(f"{name}.linear_fc1", shape=(text.intermediate_size, talker_config.thinker_hidden_size))
    down = weights.linear(f"{name}.linear_fc2", shape=(text.hidden_size, text.intermediate_size))
    return lambda x: down(F.silu(up(x)))
