"""What a checkpoint of MiniMax-H3 holds, without its weights."""

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.common.diffusion.component import Component
from omnirt.models.minimax_h3.inputs import Task
from omnirt.models.minimax_h3.prompt import TAGS, Presenter
from omnirt.models.minimax_h3.request import SERVED, Canvas
from omnirt.models.minimax_h3.settings import settings
from omnirt.models.minimax_h3.text_encoder import language_model, vision_tower
from omnirt.text.prompt_tokenizer import PromptTokenizer

DITS: Mapping[Task, str] = {"t2va": "transformer", "fl2va": "transformer", "ref2va": "transformer_ref"}
_INDEXES = ("modular_model_index.json", "model_index.json")
_NATIVE = ("video_vae/config.json", "FL2VA/model_index.json", "Ref2VA/model_index.json")
_SCHEDULERS = ("scheduler", "audio_scheduler")


class Parts:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        if not checkpoint.find("vae/config.json") and any(map(checkpoint.find, _NATIVE)):
            raise ConfigError(
                f"{checkpoint.source} holds MiniMax-H3 in its native layout (FL2VA, Ref2VA), which omnirt does not "
                "load; serve MiniMaxAI/MiniMax-H3, or a copy of all that lies beside those two folders in it"
            )
        self.canvas = settings(checkpoint, next(filter(checkpoint.find, _INDEXES), _INDEXES[0]), Canvas)
        present = [name for name in dict.fromkeys(DITS.values()) if checkpoint.find(f"{name}/config.json")]
        if not present:
            raise ConfigError(
                f"{checkpoint.source} has neither transformer/config.json nor transformer_ref/config.json"
            )
        self.dits = {name: Component(checkpoint, name) for name in present}
        # The task whose weights are loaded, if not all are.
        self.task: str | None = None if len(present) > 1 else "fl2va" if present == [DITS["fl2va"]] else "ref2va"
        self.language = language_model(checkpoint)
        self.vision: Component | None = vision_tower(checkpoint)
        self.vae, self.audio_vae = Component(checkpoint, "vae"), Component(checkpoint, "audio_vae")
        self.presenter = Presenter(checkpoint)
        self._schedules = {name: checkpoint.json(f"{name}/scheduler_config.json") for name in _SCHEDULERS}
        for name, schedule in self._schedules.items():
            if schedule.get("stochastic_sampling"):  # Its noise would come from neither the seed nor all ranks alike.
                raise ConfigError(f"the {name} of {checkpoint.source} has stochastic_sampling, which omnirt lacks")

    def for_task(self, task: str | None) -> Self:
        """Only those that it needs."""
        if task is None:
            return self
        if task not in SERVED:
            raise ConfigError(f"MiniMax-H3 has no task {task}; it has {', '.join(DITS)}")
        if (name := DITS[SERVED[task][0]]) not in self.dits:
            raise ConfigError(f"{task} needs {name}/config.json and its weights, which {self._checkpoint.source} lacks")
        parts = copy.copy(self)
        parts.task, parts.dits, parts.vision = task, {name: self.dits[name]}, None if task == "t2va" else self.vision
        return parts

    @property
    def replicated(self) -> list[Component]:
        """Those that every rank holds whole."""
        return [part for part in (self.vision, self.vae, self.audio_vae) if part]

    @cached_property
    def tokenizer(self) -> PromptTokenizer:
        tokenizer = self._checkpoint.tokenizer_in("tokenizer/", "Qwen2Tokenizer")
        return PromptTokenizer(tokenizer.backend_tokenizer, allowed=TAGS)

    def schedulers(self, *shifts: float | None) -> dict[str, Any]:
        """New ones, of the video and of the sound. A shift of None is the checkpoint's."""
        from diffusers import MiniMaxH3Scheduler

        return {
            name: MiniMaxH3Scheduler.from_config(schedule | ({} if shift is None else {"shift": shift}))
            for (name, schedule), shift in zip(self._schedules.items(), shifts, strict=True)
        }
