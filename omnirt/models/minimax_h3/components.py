"""The components of a MiniMax-H3 checkpoint, before their weights are loaded."""

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.common.diffusion.component import Component
from omnirt.models.minimax_h3.inputs import CanvasConfig, H3Task
from omnirt.models.minimax_h3.processor import TAGS, H3Processor
from omnirt.models.minimax_h3.request import SERVED_TASKS
from omnirt.models.minimax_h3.text_encoder import language_component, vision_component
from omnirt.text.prompt_tokenizer import PromptTokenizer

DIT_SUBFOLDERS: Mapping[H3Task, str] = {"t2va": "transformer", "fl2va": "transformer", "ref2va": "transformer_ref"}
ADALN = "transformer_blocks.*.adaln_proj"  # the DiT's layers that depend only on the timestep
_INDEXES = ("modular_model_index.json", "model_index.json")
_NATIVE_FILES = ("video_vae/config.json", "FL2VA/model_index.json", "Ref2VA/model_index.json")
_SCHEDULERS = ("scheduler", "audio_scheduler")


class H3Components:
    """The DiTs, text encoder, VAEs, processor and scheduler configs of a checkpoint."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, source = checkpoint, checkpoint.source
        if not checkpoint.find("vae/config.json") and any(map(checkpoint.find, _NATIVE_FILES)):
            raise ConfigError(
                f"{source} holds MiniMax-H3 in its native layout (FL2VA, Ref2VA), which omnirt does not load; "
                "serve MiniMaxAI/MiniMax-H3, or a copy of everything in it except those two folders"
            )
        self.canvas = checkpoint.struct(next(filter(checkpoint.find, _INDEXES), _INDEXES[0]), CanvasConfig)
        present = [name for name in dict.fromkeys(DIT_SUBFOLDERS.values()) if checkpoint.find(f"{name}/config.json")]
        if not present:
            raise ConfigError(f"{source} has neither transformer/config.json nor transformer_ref/config.json")
        self.dits = {name: Component(checkpoint, name) for name in present}
        self.task: str | None = None  # whose weights are loaded; None for all
        if len(present) == 1:
            self.task = "fl2va" if DIT_SUBFOLDERS["fl2va"] in present else "ref2va"
        self.language = language_component(checkpoint)
        self.vision: Component | None = vision_component(checkpoint)
        self.vae, self.audio_vae = Component(checkpoint, "vae"), Component(checkpoint, "audio_vae")
        self.processor = H3Processor(checkpoint)
        self._scheduler_configs = {name: checkpoint.json(f"{name}/scheduler_config.json") for name in _SCHEDULERS}
        for name, config in self._scheduler_configs.items():
            if config.get("stochastic_sampling"):  # Its noise would be unseeded, and differ between ranks.
                raise ConfigError(f"the {name} of {source} sets stochastic_sampling, which omnirt does not support")

    def for_task(self, task: str | None) -> Self:
        """Return only the components that `task` needs."""
        if task is None:
            return self
        if task not in SERVED_TASKS:
            raise ConfigError(f"MiniMax-H3 has no task {task}; it has {', '.join(DIT_SUBFOLDERS)}")
        name = DIT_SUBFOLDERS[SERVED_TASKS[task][0]]
        if name not in self.dits:
            raise ConfigError(f"{task} needs {name}/config.json and its weights, which {self._checkpoint.source} lacks")
        subset = copy.copy(self)
        subset.task, subset.dits = task, {name: self.dits[name]}
        subset.vision = None if task == "t2va" else self.vision
        return subset

    @property
    def replicated(self) -> list[Component]:
        """The components of which every rank holds a full copy."""
        return [component for component in (self.vision, self.vae, self.audio_vae) if component]

    @cached_property
    def tokenizer(self) -> PromptTokenizer:
        tokenizer = self._checkpoint.tokenizer_in("tokenizer/", "Qwen2Tokenizer")
        return PromptTokenizer(tokenizer.backend_tokenizer, allowed=TAGS)

    def make_schedulers(self, *shifts: float | None) -> dict[str, Any]:
        """Return new video and audio schedulers with these shifts. None keeps the checkpoint's shift."""
        from diffusers import MiniMaxH3Scheduler

        return {
            name: MiniMaxH3Scheduler.from_config(config | ({} if shift is None else {"shift": shift}))
            for (name, config), shift in zip(self._scheduler_configs.items(), shifts, strict=True)
        }
