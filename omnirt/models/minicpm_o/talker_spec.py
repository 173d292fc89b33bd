"""The talker as a stage: its sizes, its edge and how to load it."""

from typing import Any

import torch

from omnirt.core.scheduler import SchedulerConfig
from omnirt.device.platform import KvShape, Platform
from omnirt.errors import ConfigError
from omnirt.layers.decoder import kv_shape
from omnirt.loader.checkpoint import Checkpoint
from omnirt.loader.weights import Weights
from omnirt.models.minicpm_o.config import read_config
from omnirt.models.minicpm_o.talker import Talker
from omnirt.models.minicpm_o.talker_edge import GROUP, Alphabet, AnswerEdge, UnitEdge
from omnirt.pipelines.base import StageSpec
from omnirt.protocol.stage import Append, Payload, Update
from omnirt.runner.input_processor import StageInputProcessor

_USED = ("model.layers.", "model.norm.", "emb_text.", "emb_code.", "head_code.", "projector_semantic.")


class TalkerSpec(StageSpec):
    name = "talker"
    kv_shape: KvShape

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        whole = read_config(checkpoint)
        self._config = config = whole.tts_config
        if config.llm_dim != whole.hidden_size:
            raise ConfigError(f"tts_config.llm_dim of {checkpoint.source} is not the thinker's {whole.hidden_size}")
        rows = max(whole.vocab_size, config.text_eos_token_id + 1, config.audio_bos_token_id + 1)
        if config.num_text_tokens < rows:
            raise ConfigError(f"tts_config.num_text_tokens of {checkpoint.source} must be at least {rows}")
        self.kv_shape, self.max_context = kv_shape(config.decoder()), config.max_position_embeddings
        self.vocab_size = config.num_audio_tokens
        self._alphabet = Alphabet(config.num_audio_tokens, config.text_eos_token_id, config.audio_bos_token_id)

    def default_sampling(self) -> dict[str, Any]:
        return {"temperature": 0.8, "top_k": 25, "top_p": 0.85, "repetition_penalty": 1.05}

    def weight_bytes(self, dtype: torch.dtype) -> int:
        return self.checkpoint.parameter_counts(tuple(f"tts.{part}" for part in _USED)).total() * dtype.itemsize

    def working_bytes(self, dtype: torch.dtype, requests: int, rows: int) -> int:
        config = self._config
        per_row = 8 * config.hidden_size + 3 * config.intermediate_size + 2 * config.llm_dim
        # A request keeps the thinker's states for a replay. Under half of its rows are text.
        states = self.max_context // 2 * config.llm_dim * dtype.itemsize
        return 4 * rows * per_row + requests * (states + 4 * 6 * self.vocab_size)

    def load(self, platform: Platform, dtype: torch.dtype) -> Talker:
        return Talker(self._config, Weights(self.checkpoint, platform, dtype))

    def warm_up_input(self) -> Append:
        return self._saying(GROUP)

    def profile_inputs(self, scheduler_config: SchedulerConfig) -> list[Update]:
        requests = min(scheduler_config.max_num_seqs, scheduler_config.max_num_batched_tokens)
        rows = min(scheduler_config.max_num_batched_tokens // requests, scheduler_config.max_model_len)
        return [self._saying(rows - 1)] * requests

    def input_processor(self, options: Payload) -> StageInputProcessor:
        """`rollover` lets a duplex turn outlast the context, as an answer in turn mode always may."""
        if options.get("duplex"):
            return UnitEdge(self._alphabet, bool(options.get("rollover")))
        return AnswerEdge(self._alphabet)

    def _saying(self, tokens: int) -> Append:
        return Append(self._alphabet.condition([0] * tokens, torch.ones(tokens, self._config.llm_dim)))
