"""The talker: each step reads one more token of the thinker's answer and samples one frame of codec codes."""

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

from omnirt.core.request import StepOutput
from omnirt.device.platform import KvShape, Linear
from omnirt.layers.decoder import Decoder
from omnirt.loader.weights import Weights
from omnirt.models.qwen3_omni.mrope import MRopePositions, batch_positions
from omnirt.models.qwen3_omni.talker.code_predictor import CodePredictor
from omnirt.protocol.outputs import EndReason, Frames, OutputItem
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import MultiModalItem, TokenInputs
from omnirt.runner.interfaces import AutoregressiveModel, Backbone, ForwardBatch, StageInput
from omnirt.runner.sampler import SamplerState, sample_tokens

# Speech takes about four frames a text token. It is cut off after 4 s plus 1.2 s for each token.
_SPARE_FRAMES, _MAX_FRAMES_PER_TOKEN = 50, 15

_InputIds = list[int]
"""The input at one position: a text token, then an index into `CodePredictor.embedding` for each code group."""


class TalkerInput(Struct):
    """More text to speak. The update that starts an answer sets `speaker`, and its `inputs` are the user's turns."""

    tokens: list[int] = []
    complete: bool = False  # no more text follows
    speaker: int | None = None


@dataclass(slots=True)
class _Utterance:
    """The progress through one answer, or one passage of a long text."""

    inputs: list[_InputIds] = field(default_factory=list)
    mrope: MRopePositions = field(default_factory=MRopePositions)
    unread_text: deque[int] = field(default_factory=deque)
    num_text_tokens: int = 0
    num_frames: int = 0
    text_complete: bool = False
    pending_frame: list[int] | None = None  # sampled, and waiting for the next text token


@dataclass(slots=True)
class _TalkerState:
    sampler: SamplerState
    utterance: _Utterance = field(default_factory=_Utterance)
    end: EndReason = "stop"  # "length" once any utterance has been cut off


class Talker(AutoregressiveModel[TalkerInput, _TalkerState]):
    """Generates codec frames. When the next text token is late, the request waits for it and never pads."""

    payload_type = TalkerInput
    takes_snapshots = True
    encode_batch = 64

    def __init__(self, config: Any, weights: Weights, assistant_header: Sequence[int]) -> None:
        self._platform, self._config, self._assistant_header = weights.platform, config, assistant_header
        talker, text = config.talker_config, config.talker_config.text_config
        self.backbone = self._decoder = Decoder(text, weights, "talker.model.", embeds=False)
        self.kv_shape = self._decoder.kv_shape
        shape = config.thinker_config.text_config.vocab_size, talker.thinker_hidden_size
        self._text_embedding = weights.tensor("thinker.model.embed_tokens.weight", *shape)
        self._text_projection = _load_projection(talker, weights, "talker.text_projection")
        self._hidden_projection = _load_projection(talker, weights, "talker.hidden_projection")
        self._codec_head = weights.linear("talker.codec_head", shape=(text.vocab_size, text.hidden_size))
        self._predictor = CodePredictor(talker, weights)
        self._no_codes = [self._predictor.offsets[-1]] * self._predictor.num_groups
        self._codec_eos: int = talker.codec_eos_token_id
        suppressed = torch.arange(text.vocab_size) >= talker.code_predictor_config.vocab_size
        suppressed[self._codec_eos] = False
        self._suppressed = self._platform.upload(suppressed)

    def open(self, sampling: SamplingParams) -> _TalkerState:
        return _TalkerState(SamplerState(sampling))

    def add_input(self, state: _TalkerState, update: StageInput[TalkerInput] | None) -> StepOutput:
        if update is None or state.sampler.num_sampled == state.sampler.params.max_tokens:
            return StepOutput()
        text, has_history = update.payload, bool(state.utterance.inputs)
        if text.speaker is not None:
            state.utterance = _Utterance(mrope=MRopePositions(update.inputs.media))
        utterance = state.utterance
        utterance.unread_text += text.tokens
        utterance.num_text_tokens += len(text.tokens)
        if text.complete:
            utterance.unread_text.append(self._config.tts_eos_token_id)
            utterance.text_complete = True
        if text.speaker is None:
            return StepOutput(feed=self._next_input(utterance), resumes=True)
        utterance.inputs = [[token, *self._no_codes] for token in (*update.inputs.token_ids, *self._assistant_header)]
        utterance.inputs += self._codec_prefix(text.speaker, utterance.unread_text.popleft())
        prompt = TokenInputs(list(map(_hash_input, utterance.inputs)), update.inputs.media)
        return StepOutput(restart=prompt) if has_history else StepOutput(feed=prompt)

    def encode(self, media: Sequence[MultiModalItem]) -> list[Tensor]:
        dtype = self._text_embedding.dtype
        return [self._hidden_projection(self._platform.upload(item.data).to(dtype)) for item in media]

    def embed(self, batch: ForwardBatch) -> Tensor:
        inputs = []
        for span in batch.slices:
            inputs += span.state.utterance.inputs[span.start : span.start + span.tokens.stop - span.tokens.start]
        indices = self._platform.upload(torch.tensor(inputs))
        hidden = self._text_projection(F.embedding(indices[:, 0], self._text_embedding))
        hidden += F.embedding(indices[:, 1:], self._predictor.embedding).sum(1)
        for start, embeddings in batch.embeddings:
            hidden[start : start + len(embeddings)] = embeddings
        return hidden

    def get_positions(self, batch: ForwardBatch) -> Tensor:
        return batch_positions(batch, [span.state.utterance.mrope for span in batch.slices], self._platform)

    def sample(self, hidden: Tensor, states: Sequence[_TalkerState]) -> list[StepOutput]:
        samplers = [state.sampler for state in states]
        hidden = self._decoder.normalize(hidden)
        logits = self._codec_head(hidden.float()).masked_fill_(self._suppressed, -torch.inf)
        for index, sampler in enumerate(samplers):
            if sampler.params.ignore_eos or states[index].utterance.num_frames < sampler.params.min_tokens:
                logits[index, self._codec_eos].fill_(-torch.inf)
        first_codes = sample_tokens(logits, samplers, self._platform)
        wait_for_frames = self._platform.download(self._predictor(hidden, first_codes.tokens, samplers))
        first_codes.wait()
        return [self._advance(state, frame) for state, frame in zip(states, wait_for_frames()[0].tolist(), strict=True)]

    def capture(self, sizes: Sequence[int], can_capture: Callable[[Backbone, KvShape], bool]) -> None:
        self._predictor.capture(sizes, can_capture)

    def _advance(self, state: _TalkerState, frame: list[int]) -> StepOutput:
        sampler, utterance = state.sampler, state.utterance
        if frame[0] == self._codec_eos:
            if utterance.unread_text or not utterance.text_complete:
                state.end = "length"
            return StepOutput(end=state.end)
        sampler.accept(frame[0])
        utterance.num_frames += 1
        items: list[OutputItem] = [Frames(torch.tensor([frame]))]
        too_long = utterance.num_frames >= _SPARE_FRAMES + _MAX_FRAMES_PER_TOKEN * utterance.num_text_tokens
        if (too_long and not sampler.params.ignore_eos) or sampler.num_sampled == sampler.params.max_tokens:
            state.end = "length"
            return StepOutput(items, generated=1, end=state.end)
        utterance.pending_frame = frame
        return StepOutput(items, generated=1, feed=self._next_input(utterance))

    def _next_input(self, utterance: _Utterance) -> TokenInputs | None:
        """Pair the pending frame with the next text token. Return None if either has yet to come."""
        frame = utterance.pending_frame
        if frame is None or not (utterance.unread_text or utterance.text_complete):
            return None
        token = utterance.unread_text.popleft() if utterance.unread_text else self._config.tts_pad_token_id
        ids = [token, *(code + offset for code, offset in zip(frame, self._predictor.offsets, strict=False))]
        utterance.inputs.append(ids)
        utterance.pending_frame = None
        return TokenInputs([_hash_input(ids)])

    def _codec_prefix(self, speaker: int, first_token: int) -> list[_InputIds]:
        """Return the six positions that follow the assistant header and select the speaker."""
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


def _hash_input(ids: _InputIds) -> int:
    """Return the token id that stands for a position in prefix cache keys. `embed` reads the ids themselves."""
    return int.from_bytes(blake2b(array("q", ids), digest_size=8).digest(), signed=True)


def _load_projection(talker_config: Any, weights: Weights, name: str) -> Linear:
    text = talker_config.text_config
    up = weights.linear(f"{name}.linear_fc1", shape=(text.intermediate_size, talker_config.thinker_hidden_size))
    down = weights.linear(f"{name}.linear_fc2", shape=(text.hidden_size, text.intermediate_size))
    return lambda x: down(F.silu(up(x)))
