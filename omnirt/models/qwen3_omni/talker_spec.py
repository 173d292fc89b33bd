"""The talker as a stage: its sizes, its speakers and how to load it."""

from functools import cached_property
from typing import Any

import torch

from omnirt.core.scheduler import SchedulerConfig
from omnirt.device.platform import KvShape, Platform
from omnirt.errors import InvalidRequestError
from omnirt.layers.decoder import check_supported, context_length, kv_shape
from omnirt.loader.checkpoint import Checkpoint
from omnirt.loader.weights import Weights
from omnirt.models.qwen3_omni.predictor import MOST_ROWS
from omnirt.models.qwen3_omni.talker import Talker
from omnirt.models.qwen3_omni.words import WordsEdge
from omnirt.pipelines.base import STOCK_VOICES, StageSpec
from omnirt.protocol.stage import Append, Payload, TokenInputs, Update
from omnirt.text.prompt_tokenizer import PromptTokenizer

_PREFERRED = "ethan"
_SAMPLING = {"temperature": 0.9, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.05}
_LARGEST_BLOCK = 128  # of any platform's KV cache
_OPENING_ROWS = 9


class TalkerSpec(StageSpec):
    name = "talker"
    kv_shape: KvShape

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._whole: Any = checkpoint.config
        self._talker = self._whole.talker_config
        self._text = text = self._talker.text_config
        check_supported(text, checkpoint.source)
        self.kv_shape, self.vocab_size = kv_shape(text), text.vocab_size
        self.max_context = context_length(text, checkpoint.source)
        self._generation = checkpoint.json("generation_config.json", required=False)
        self.speakers: dict[str, int] = {name.lower(): code for name, code in sorted(self._talker.speaker_id.items())}
        self.default_voice = _PREFERRED if _PREFERRED in self.speakers else next(iter(self.speakers))

    def find_voice(self, name: str) -> str:
        if (asked := name.lower()) in self.speakers:
            return asked
        if asked in STOCK_VOICES:
            return self.default_voice
        raise InvalidRequestError(f"no voice is named {name[:100]!r}; choose from {', '.join(self.speakers)}", "voice")

    def default_sampling(self) -> dict[str, Any]:
        """Its text bounds its length, so `talker_max_new_tokens` would only cut a long one short."""
        stated = {name: self._generation.get(f"talker_{name}") for name in _SAMPLING}
        return _SAMPLING | {name: value for name, value in stated.items() if value is not None}

    def weight_bytes(self, dtype: torch.dtype) -> int:
        counts = self.checkpoint.parameter_counts(("talker.", "thinker.model.embed_tokens."))
        return counts.total() * dtype.itemsize

    def working_bytes(self, dtype: torch.dtype, requests: int, rows: int) -> int:
        text = self._text
        experts: int = text.num_experts_per_tok * (text.hidden_size + 3 * text.moe_intermediate_size)
        per_row: int = (8 + self._talker.num_code_groups) * text.hidden_size + 2 * text.intermediate_size + experts
        predictor = kv_shape(self._talker.code_predictor_config).bytes_per_token(dtype) * MOST_ROWS * _LARGEST_BLOCK
        return 4 * (rows * per_row + 3 * requests * self.vocab_size) + predictor

    def load(self, platform: Platform, dtype: torch.dtype) -> Talker:
        opening = self.prompt_tokenizer.encode(self.prompt_tokenizer.parse("<|im_start|>assistant\n"))
        return Talker(self._whole, Weights(self.checkpoint, platform, dtype), opening)

    def warm_up_input(self) -> Append:
        return self._saying([0] * 8, 16)

    def profile_inputs(self, scheduler_config: SchedulerConfig) -> list[Update]:
        requests = min(scheduler_config.max_num_seqs, scheduler_config.max_num_batched_tokens)
        rows = min(scheduler_config.max_num_batched_tokens // requests, scheduler_config.max_model_len)
        return [self._saying([0], rows - _OPENING_ROWS)] * requests

    def input_processor(self, options: Payload) -> WordsEdge:
        decode = self.checkpoint.tokenizer.backend_tokenizer.decode
        return WordsEdge(self.speakers[options["voice"]], decode, lambda text: self.prompt_tokenizer.encode([text]))

    @cached_property
    def prompt_tokenizer(self) -> PromptTokenizer:
        return PromptTokenizer(self.checkpoint.tokenizer.backend_tokenizer)

    def _saying(self, tokens: list[int], user_rows: int) -> Append:
        return Append(TokenInputs([0] * user_rows), {"tokens": tokens, "speaker": self.speakers[self.default_voice]})
