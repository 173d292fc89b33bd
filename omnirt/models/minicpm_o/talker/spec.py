"""The talker as a stage: its memory needs, its input processors and how to load it."""

from typing import Any

import torch

from omnirt.core.scheduler import SchedulerConfig
from omnirt.device.platform import KvShape, Platform
from omnirt.errors import ConfigError
from omnirt.layers.decoder import kv_shape
from omnirt.loader.checkpoint import Checkpoint
from omnirt.loader.weights import Weights
from omnirt.models.causal_lm.spec import full_batch
from omnirt.models.minicpm_o.config import read_config
from omnirt.models.minicpm_o.payloads import TalkerOptions
from omnirt.models.minicpm_o.talker.input_processor import (
    GROUP_TOKENS,
    DuplexInputProcessor,
    TalkerVocab,
    TurnInputProcessor,
)
from omnirt.models.minicpm_o.talker.model import Talker
from omnirt.pipelines.base import StageSpec
from omnirt.protocol.payload import Payload, from_payload
from omnirt.protocol.stage import Append, Update
from omnirt.runner.input_processor import StageInputProcessor

_WEIGHT_PREFIXES = ("model.layers.", "model.norm.", "emb_text.", "emb_code.", "head_code.", "projector_semantic.")


class TalkerSpec(StageSpec):
    name = "talker"
    kv_shape: KvShape

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        model_config = read_config(checkpoint)
        self._config = config = model_config.tts_config
        if config.llm_dim != model_config.hidden_size:
            raise ConfigError(
                f"tts_config.llm_dim of {checkpoint.source} is not the thinker's {model_config.hidden_size}"
            )
        tokens = max(model_config.vocab_size, config.text_eos_token_id + 1, config.audio_bos_token_id + 1)
        if config.num_text_tokens < tokens:
            raise ConfigError(f"tts_config.num_text_tokens of {checkpoint.source} must be at least {tokens}")
        self.kv_shape, self.max_context = kv_shape(config.decoder()), config.max_position_embeddings
        self.vocab_size = config.num_audio_tokens
        self._vocab = TalkerVocab(config.num_audio_tokens, config.text_eos_token_id, config.audio_bos_token_id)

    def default_sampling(self) -> dict[str, Any]:
        return {"temperature": 0.8, "top_k": 25, "top_p": 0.85, "repetition_penalty": 1.05}

    def weight_bytes(self, dtype: torch.dtype) -> int:
        counts = self.checkpoint.parameter_counts(tuple(f"tts.{part}" for part in _WEIGHT_PREFIXES))
        return counts.total() * dtype.itemsize

    def working_bytes(self, dtype: torch.dtype, requests: int, tokens: int) -> int:
        config = self._config
        per_token = 8 * config.hidden_size + 3 * config.intermediate_size + 2 * config.llm_dim
        # A request keeps the thinker's states for a replay. Under half of its positions are text.
        states = self.max_context // 2 * config.llm_dim * dtype.itemsize
        return 4 * tokens * per_token + requests * (states + 4 * 6 * self.vocab_size)

    def load(self, platform: Platform, dtype: torch.dtype) -> Talker:
        return Talker(self._config, Weights(self.checkpoint, platform, dtype))

    def warm_up_input(self) -> Append:
        return self._dummy_input(GROUP_TOKENS)

    def profile_inputs(self, scheduler_config: SchedulerConfig) -> list[Update]:
        requests, tokens = full_batch(scheduler_config)
        return [self._dummy_input(tokens - 1)] * requests

    def input_processor(self, options: Payload) -> StageInputProcessor:
        mode = from_payload(options, TalkerOptions)
        if mode.duplex:
            return DuplexInputProcessor(self._vocab, mode.rollover)
        return TurnInputProcessor(self._vocab)

    def _dummy_input(self, tokens: int) -> Append:
        return Append(self._vocab.build_condition([0] * tokens, torch.ones(tokens, self._config.llm_dim)))
