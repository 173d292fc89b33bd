"""A chat model on vLLM, as the front end and the memory plan see it."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from PIL import Image

from omnirt.device.platform import KvShape, Platform
from omnirt.errors import ConfigError, InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.vllm import sizes
from omnirt.models.vllm.client import Client
from omnirt.models.vllm.environment import vllm_environment
from omnirt.models.vllm.stage import VllmStage
from omnirt.pipelines.base import StageSetup
from omnirt.pipelines.chat import ChatSpec, typed_parts
from omnirt.protocol.inputs import ImageInput
from omnirt.protocol.stage import MultiModalItem, TokenInputs
from omnirt.text.prompt_tokenizer import Prompt

_DETAILED_EDGE, _PLAIN_EDGE = 2048, 1024  # pixels; many models spend tokens in proportion to the area
_RUNTIME_BYTES = 3 * 2**29  # vLLM's processes and captured graphs
_VISION_BYTES = 2**30  # an encoder's activations
# The front end has read the checkpoint already.
_FIXED = ("model", "tokenizer", "revision", "tokenizer_revision", "hf_config_path")
_VISION_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_QUANTISATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")


class VllmSpec(ChatSpec):
    engine = "vllm"
    kv_shape: KvShape
    spare_kv_tokens = 256  # vLLM keeps one block empty and rounds a context up to another, of up to 128 tokens each.

    def __init__(self, checkpoint: Checkpoint, engine_args: dict[str, Any]) -> None:
        if name := next((name for name in _FIXED if name in engine_args), None):
            raise ConfigError(f"{name} cannot be handed to vLLM; give --llm a folder, a hub id or ID@REVISION")
        if engine_args.get("trust_remote_code"):
            raise ConfigError("trust_remote_code cannot be handed to vLLM; a checkpoint's Python is never run")
        if not isinstance(overrides := engine_args.get("hf_overrides", {}), dict):
            raise ConfigError(f"hf_overrides should be a mapping, not {overrides!r}")
        super().__init__(checkpoint, sizes.text_config(checkpoint, overrides))
        self._engine_args = engine_args
        self._whole_config = checkpoint.json("config.json")
        self.ranks = engine_args.get("tensor_parallel_size", 1)
        self.kv_shape = sizes.kv_shape(self._config, self.ranks)
        self.max_context = sizes.context(self._config)
        if (longer := sizes.yarn_context(self._config)) > self.max_context and "text_config" not in self._whole_config:
            # vLLM takes `max_position_embeddings` to be scaled already.
            self._engine_args = engine_args | {"hf_overrides": overrides | {"max_position_embeddings": longer}}
            self.max_context = longer
        self.vocab_size = self._config.vocab_size
        if "vision_config" in self._whole_config and not engine_args.get("language_model_only"):
            self.image_edge = _DETAILED_EDGE

    def weight_bytes(self, dtype: torch.dtype) -> int:
        quantised_on_load = "quantization" in self._engine_args and "quantization_config" not in self._whole_config
        return sizes.weight_bytes(self.checkpoint, 1 if quantised_on_load else dtype.itemsize) // self.ranks

    def working_bytes(self, dtype: torch.dtype, requests: int, rows: int) -> int:
        activations: int = 4 * (rows * 20 * self._config.hidden_size + 3 * requests * self.vocab_size)
        return _RUNTIME_BYTES + activations + (_VISION_BYTES if self.image_edge else 0)

    def check_installed(self, platform: Platform) -> None:
        if find_spec("vllm") is None:
            raise ConfigError(
                f"engine: vllm needs the vllm package; install its build for {platform.name}, or leave the engine out"
            )
        if (plugin := platform.vllm_plugin) and find_spec(plugin) is None:
            package = plugin.replace("_", "-")
            raise ConfigError(f"vLLM needs {package} on {platform.name}; install the release that matches your vllm")

    def environment(self) -> dict[str, str]:
        return vllm_environment()

    def download(self) -> None:
        """vLLM is given a folder, so all that it may read has to be there."""
        super().download()
        if "vision_config" in self._whole_config:
            for name in (*_VISION_FILES, "chat_template.json"):
                self.checkpoint.find(name)
        if "quantization" in self._engine_args or "quantization_config" in self._whole_config:
            for name in _QUANTISATION_FILES:
                self.checkpoint.find(name)

    def engine_arguments(self, setup: StageSetup) -> dict[str, Any]:
        """The stage's share of the memory plan in vLLM's terms, under the user's own arguments."""
        platform, dtype, scheduler_config = setup.platform, setup.dtype, setup.scheduler_config
        kv_bytes = scheduler_config.kv_blocks * platform.block_size * self.kv_shape.bytes_per_token(dtype)
        working_bytes = self.working_bytes(dtype, scheduler_config.slots, scheduler_config.max_num_batched_tokens)
        planned = {
            "model": str(self.checkpoint.file("config.json").parent),
            "trust_remote_code": False,
            "dtype": str(dtype).removeprefix("torch."),
            "max_model_len": scheduler_config.max_model_len,
            "max_num_seqs": min(scheduler_config.slots, scheduler_config.max_num_batched_tokens),
            "scheduling_policy": "priority",
            "max_num_batched_tokens": scheduler_config.max_num_batched_tokens,
            "enable_prefix_caching": scheduler_config.prefix_caching,
            "enforce_eager": not scheduler_config.graphs,
            "kv_cache_memory_bytes": kv_bytes,
            # It sizes nothing here, but vLLM refuses to start unless this share of a card is free.
            "gpu_memory_utilization": (self.weight_bytes(dtype) + working_bytes + kv_bytes) / platform.memory()[1],
            "structured_outputs_config": {"backend": "guidance"},
            "disable_log_stats": True,
            "use_tqdm_on_load": False,
        }
        if self.image_edge:
            # Frames come as pictures and sound as text. vLLM's cache of processed pictures is outside the plan.
            planned |= {"limit_mm_per_prompt": {"video": 0, "audio": 0}, "mm_processor_cache_gb": 0}
        return planned | self._engine_args

    def build(self, setup: StageSetup) -> VllmStage:
        self.download()  # On another host, nothing has done so.
        client = Client(self.engine_arguments(setup), setup.platform, setup.wake, self.check_prompt)
        decode = self.checkpoint.tokenizer.backend_tokenizer.decode
        return VllmStage(client, setup.scheduler_config, decode, self.end_tokens(), setup.stall_timeout_s)

    def describe(self, setup: StageSetup) -> str:
        return self.engine

    def tokenize(self, prompt: Prompt, media: Sequence[MultiModalItem]) -> TokenInputs:
        """A picture has only its template's mark among the tokens. vLLM gives it its rows."""
        return TokenInputs(super().tokenize(prompt, media).token_ids, list(media))

    def _content(self, parts: list[str | ImageInput]) -> object:
        return typed_parts(parts) if self.image_edge else super()._content(parts)

    def _place_pictures(self, prompt: Prompt, pictures: list[ImageInput]) -> tuple[Prompt, list[MultiModalItem]]:
        media = []
        for picture in pictures:
            image = Image.fromarray(picture.pixels)
            if not picture.detailed:
                image.thumbnail((_PLAIN_EDGE, _PLAIN_EDGE))
            media.append(MultiModalItem(torch.from_numpy(np.array(image))))
        return prompt, media

    def check_prompt(self, sent: list[int], used: list[int]) -> None:
        """For some vision models, or if it misses a picture's mark, vLLM decodes a prompt and tokenizes it anew."""
        tokenizer = self.prompt_tokenizer
        if (spelled := tokenizer.spelled_in(sent)) and (lost := spelled - tokenizer.spelled_in(used)):
            cause = f"beside a picture, vLLM reads {min(lost)} as a control token of this model"
            raise InvalidRequestError(f"{cause}; leave it out of the text", "messages")
