"""The talker as a stage, with the front end that analyses its reference recordings."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from omnirt.core.scheduler import SchedulerConfig
from omnirt.device.platform import Platform
from omnirt.errors import ConfigError
from omnirt.layers.decoder import Decoder, check_supported, kv_shape, layer_parameters
from omnirt.loader.checkpoint import Checkpoint
from omnirt.loader.weights import Weights
from omnirt.models.common.token2wav.voices import Voices, networks_bytes, recording, voices_bytes
from omnirt.models.cosyvoice3.config import CONFIG_FILE, read_config
from omnirt.models.cosyvoice3.script import Script, SentenceEdge, load_normalizers
from omnirt.models.cosyvoice3.talker import CODES, SPEECH_IDS, Talker
from omnirt.parallel.group import Group
from omnirt.pipelines.base import StageSpec
from omnirt.protocol.stage import Payload, Snapshot, Update
from omnirt.runner.input_processor import StageInputProcessor
from omnirt.text.pronunciations import NO_PRONUNCIATIONS, Pronunciations

_QWEN, _WEIGHTS = "CosyVoice-BlankEN/", "llm.pt"
_NETWORKS = {"speech_tokenizer_v3.onnx": 969_451_503, "campplus.onnx": 28_303_423}


class TalkerSpec(StageSpec):
    name = "talker"
    vocab_size = SPEECH_IDS
    # It holds the longest prompt, piece, recording and speech together.
    max_context = 4096
    needs_whole_context = True
    fixed_dtype = torch.float32  # In half precision its logits are reported to become NaN.

    def __init__(self, checkpoint: Checkpoint, pronunciations: Pronunciations = NO_PRONUNCIATIONS) -> None:
        super().__init__(checkpoint)
        self._pronunciations = pronunciations
        self._config: Any = checkpoint.config_in(_QWEN)
        check_supported(self._config, checkpoint.source)
        self._model = read_config(checkpoint)
        if self._model.llm.speech_token_size != CODES:
            raise ConfigError(f"{CONFIG_FILE} of {checkpoint.source}: llm.speech_token_size must be {CODES}")
        self.reference_rate = self._model.feat_extractor.sampling_rate
        self.kv_shape = kv_shape(self._config)

    @cached_property
    def script(self) -> Script:
        script = Script(self.checkpoint.tokenizer_in(_QWEN).backend_tokenizer, self._pronunciations)
        if script.vocab_size > self._config.vocab_size:
            raise ConfigError(f"{_QWEN} of {self.checkpoint.source} has more tokens than its config.json has room for")
        return script

    def default_sampling(self) -> dict[str, Any]:
        return {"top_k": self._model.llm.sampling.top_k, "top_p": self._model.llm.sampling.top_p}

    def weight_bytes(self, dtype: torch.dtype) -> int:
        tables: int = (self._config.vocab_size + 2 * SPEECH_IDS) * self._config.hidden_size
        networks = networks_bytes(self.checkpoint, _NETWORKS)
        return (tables + layer_parameters(self._config, Group())) * dtype.itemsize + networks

    def working_bytes(self, dtype: torch.dtype, requests: int, rows: int) -> int:
        per_row: int = 8 * self._config.hidden_size + 3 * self._config.intermediate_size
        return 4 * (rows * per_row + 8 * requests * SPEECH_IDS) + voices_bytes(requests)

    def download(self) -> None:
        for name in (_WEIGHTS, *_NETWORKS):
            self.checkpoint.file(name)
        self.script  # noqa: B018

    def load(self, platform: Platform, dtype: torch.dtype) -> Talker:
        from omnirt.models.common.token2wav.front_end import FrontEnd

        load_normalizers()  # for the edge from a chat model
        weights, width = Weights(self.checkpoint, platform, dtype, _WEIGHTS), self._config.hidden_size
        decoder = Decoder(self._config, weights, "llm.model.model.")
        decoder.embedding = torch.cat([weights.tensor("speech_embedding.weight", SPEECH_IDS, width), decoder.embedding])
        head = weights.linear("llm_decoder", shape=(SPEECH_IDS, width))
        tokenizer, encoder = map(self.checkpoint.file, _NETWORKS)
        front_end = FrontEnd(self._model.feat_extractor, tokenizer, encoder, platform.host_threads())
        voices = Voices(lambda samples: front_end(samples).cut(self._model.flow.token_mel_ratio))
        voices.add(self._hum)  # It warms the front end, and is the voice of the rehearsals that follow.
        return Talker(platform, decoder, head, self._model.llm.sampling, self.script, voices)

    def warm_up_input(self) -> Snapshot:
        return self._digits(16)

    def profile_inputs(self, scheduler_config: SchedulerConfig) -> list[Update]:
        requests = min(scheduler_config.max_num_seqs, scheduler_config.max_num_batched_tokens)
        return [
            self._digits(min(scheduler_config.max_num_batched_tokens // requests, self.max_context // 2))
        ] * requests

    def input_processor(self, options: Payload) -> StageInputProcessor:
        return SentenceEdge(self.script, options, self._pronunciations)

    @cached_property
    def _hum(self) -> Payload:
        return recording(np.sin(np.arange(self.reference_rate) / 20, dtype=np.float32))

    def _digits(self, count: int) -> Snapshot:
        """Each is a token."""
        return Snapshot({"voice": self._hum["voice"], "text": "1" * count})
