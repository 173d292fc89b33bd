"""The talker: a Llama that follows each condition with codes of speech, one a step."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.layers.decoder import Decoder
from omnirt.loader.weights import Weights
from omnirt.models.minicpm_o.config import TtsConfig
from omnirt.models.minicpm_o.talker_sampling import choose
from omnirt.models.minicpm_o.talker_speech import Condition, Speech
from omnirt.protocol.stage import MultiModalItem, SamplingParams, TokenInputs
from omnirt.runner.interfaces import AsyncStepOutput, AutoregressiveModel, ForwardBatch, StageInput, StepOutput


class Talker(AutoregressiveModel[Condition, Speech]):
    payload_type = Condition
    takes_snapshots = True
    encode_batch = 256

    def __init__(self, config: TtsConfig, weights: Weights) -> None:
        self._platform, self._config = weights.platform, config
        self.backbone = self._decoder = Decoder(config.decoder(), weights, "tts.model.", embeds=False)
        self.kv_shape = self._decoder.kv_shape
        width, codes = config.hidden_size, config.num_audio_tokens
        text = weights.tensor("tts.emb_text.weight", config.num_text_tokens, width)
        self._table = torch.cat([weights.tensor("tts.emb_code.0.weight", codes, width), text])
        self._up = weights.linear("tts.projector_semantic.linear1", shape=(width, config.llm_dim))
        self._down = weights.linear("tts.projector_semantic.linear2", shape=(width, width))
        gain = weights.stored("tts.head_code.0.parametrizations.weight.original0", codes, 1).float()
        direction = weights.stored("tts.head_code.0.parametrizations.weight.original1", codes, width).float()
        head = gain * F.normalize(direction, dim=1)
        self._head = self._platform.linear(head.to(self._platform.device, weights.dtype))

    def open(self, sampling: SamplingParams) -> Speech:
        return Speech(sampling, eos=self._config.num_audio_tokens - 1)

    def add_input(self, state: Speech, update: StageInput[Condition] | None) -> StepOutput:
        return state.begin(update.inputs, update.payload) if update else StepOutput()

    def encode(self, media: Sequence[MultiModalItem]) -> list[Tensor]:
        states = torch.cat([self._platform.upload(item.data).to(self._table.dtype) for item in media])
        projected = self._down(F.relu(self._up(states)))
        if self._config.normalize_projected_hidden:
            projected = F.normalize(projected.float(), dim=1).to(projected.dtype)
        return list(projected.split([item.length for item in media]))

    def embed(self, batch: ForwardBatch) -> Tensor:
        hidden = F.embedding(batch.token_ids, self._table)
        for row, projected in batch.embeddings:
            hidden[row : row + len(projected)] += projected
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._decoder.normalize(hidden).float())

    def sample(self, hidden: Tensor, states: Sequence[Speech]) -> AsyncStepOutput:
        choosers = [state.chooser for state in states]
        filtered, barred = [state.filtered for state in states], [state.barred for state in states]
        drawn = choose(self.logits(hidden), choosers, filtered, barred, self._platform)
        return AsyncStepOutput(drawn, lambda codes: list(map(Speech.advance, states, codes)))

    def slide(self, state: Speech, history: TokenInputs) -> TokenInputs | None:
        return state.kept(history)
