"""The talker's decode policy: for each piece of text, a speech token a step.

Its rows are all tokens: the speech ids first, so that a drawn token is its own row, and the text ids after them. So the
prefix cache's keys cover everything that a voice gives the talker, and a preempted request replays from ids alone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from msgspec import Struct
from torch import Tensor

from omnirt.device.platform import Linear, Platform
from omnirt.errors import InvalidRequestError
from omnirt.layers.decoder import Decoder
from omnirt.models.common.token2wav.voices import Voice, Voices
from omnirt.models.cosyvoice3.config import RepetitionSampling
from omnirt.models.cosyvoice3.sampling import Chooser, choose
from omnirt.models.cosyvoice3.script import Script
from omnirt.protocol.stage import Frames, OutputItem, Payload, SamplingParams, StageMetadata, TokenInputs
from omnirt.runner.interfaces import AsyncStepOutput, AutoregressiveModel, ForwardBatch, StageInput, StepOutput

CODES = 6561  # Every id from here on ends the speech.
START, TASK, SPEECH_IDS = CODES, CODES + 2, CODES + 200
_LEAST_RATIO, _MOST_RATIO = 2, 20  # speech tokens for each text token
LONGEST_SPEECH = 2048  # tokens of one piece


class Piece(Struct):
    text: str = ""
    voice: str = ""  # the key of a recording that the request has prepared
    prompt: list[int] = []
    continues: bool = False  # the prompt ends with the recording's transcript, so its speech tokens come first
    text_end: int | None = None


@dataclass(slots=True)
class _Speech:
    chooser: Chooser
    begun: bool = False
    cut_short: bool = False  # some piece was
    length: int = 0  # of this piece, and its bounds
    least: int = 0
    most: int = 0


class Talker(AutoregressiveModel[Piece, _Speech]):
    payload_type = Piece
    takes_snapshots = True

    def __init__(
        self,
        platform: Platform,
        decoder: Decoder,
        head: Linear,
        rule: RepetitionSampling,
        script: Script,
        voices: Voices,
    ) -> None:
        self.kv_shape = decoder.kv_shape
        self.backbone = self._decoder = decoder
        self._platform = platform
        self._head = head
        self._rule = rule
        self._script = script
        self._voices = voices
        self._ends = (torch.arange(SPEECH_IDS) >= CODES).to(platform.device)

    def prepare(self, payload: Payload) -> Voice:
        return self._voices.add(payload)

    def prepared(self, payload: Payload) -> Voice | None:
        return self._voices.find(payload["voice"])

    def open(self, sampling: SamplingParams) -> _Speech:
        return _Speech(Chooser(sampling, self._rule))

    def add_input(self, state: _Speech, update: StageInput[Piece] | None) -> StepOutput:
        if update is None or not (piece := update.payload).text:
            return StepOutput()
        if (voice := self._voices.find(piece.voice)) is None:
            raise InvalidRequestError("the text came without a recording of its voice", "voice")
        text, params = self._script.encode(piece.text), state.chooser.params
        state.most = min(_MOST_RATIO * len(text), LONGEST_SPEECH, params.max_tokens or LONGEST_SPEECH)
        state.least = state.most if params.ignore_eos else max(_LEAST_RATIO * len(text), params.min_tokens)
        state.length = 0
        state.chooser.recent.clear()
        heard = voice.tokens.tolist() if piece.continues else []
        rows = TokenInputs([START, *(SPEECH_IDS + token for token in (*piece.prompt, *text)), TASK, *heard])
        cue: Payload = {"tokens": voice.tokens, "mel": voice.mel, "speaker": voice.speaker}
        items: list[OutputItem] = [StageMetadata(cue if piece.text_end is None else cue | {"text_end": piece.text_end})]
        begun, state.begun = state.begun, True
        return StepOutput(items, restart=rows) if begun else StepOutput(items, feed=rows)

    def embed(self, batch: ForwardBatch) -> Tensor:
        return self._decoder.embed(batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._decoder.normalize(hidden).float())

    def sample(self, hidden: Tensor, states: Sequence[_Speech]) -> AsyncStepOutput:
        platform, logits = self._platform, self.logits(hidden)
        if any(early := [state.length < state.least for state in states]):
            logits.masked_fill_(platform.upload(torch.tensor(early))[:, None] & self._ends, -math.inf)
        drawn = choose(logits, [state.chooser for state in states], self._rule, platform)
        return AsyncStepOutput(drawn, lambda tokens: list(map(_advance, states, tokens)))


def _advance(state: _Speech, token: int) -> StepOutput:
    state.chooser.accept(token)
    if token >= CODES or (token in state.chooser.params.stop_token_ids and state.length >= state.least):
        # A request ends as its last piece does, which must not hide that an earlier one ran away.
        return StepOutput(generated=1, end="length" if state.cut_short else "stop")
    state.length += 1
    items: list[OutputItem] = [Frames(torch.tensor([token]))]
    if state.length < state.most:
        return StepOutput(items, generated=1, token=token)
    state.cut_short = True
    return StepOutput(items, generated=1, end="length")
