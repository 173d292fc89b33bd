"""Builds a worker's stages, and runs each once so that the first caller finds it warm."""

import ctypes
import gc
import sys
import time
from collections.abc import Callable

import torch

from omnirt.errors import EngineError
from omnirt.models.base import StageSetup
from omnirt.models.registry import open_pipeline
from omnirt.platforms.discovery import load_platform
from omnirt.runtime.edge import Link
from omnirt.runtime.messages import EndInput, SamplingParams, Update
from omnirt.runtime.stage import Stage
from omnirt.worker.protocol import Launch, Loaded
from omnirt.worker.reaper import start_reaper
from omnirt.worker.router import Router

_WARM_STEPS = 3


def load_stages(launch: Launch, announce: Callable[[Loaded], None], wake: Callable[[], None]) -> Router:
    platform, specs = load_platform(launch.platform), open_pipeline(launch.sources).stages
    if any(spec.starts_processes for spec in specs):
        start_reaper()
    stages: list[Stage] = []
    for index, (spec, settings) in enumerate(zip(specs, launch.stages, strict=True)):
        began, dtype = time.monotonic(), getattr(torch, settings.dtype)
        stages.append(spec.build(StageSetup(platform, dtype, settings.capacity, settings.enforce_eager, wake)))
        if (update := spec.warm_up()) is not None:
            _warm(stages[-1], update)
        return_free_memory()
        announce(Loaded(index, time.monotonic() - began))
    # The collector need never walk the libraries and weights again, which would pause every stream.
    gc.freeze()
    return Router(stages, lambda stage, options: Link(specs[stage].edge(options), launch.stages[stage].streams_input))


def _warm(stage: Stage, update: Update) -> None:
    stage.submit("warm-up", SamplingParams(seed=0))
    stage.update("warm-up", update)
    stage.update("warm-up", EndInput())
    for _ in range(_WARM_STEPS):
        if (step := stage.start_step()) is not None:
            stage.run_step(step)
            stage.finish_step(step)
    for output in stage.poll():
        if output.finish and output.finish.failed:
            raise EngineError(f"its first step failed: {output.finish.message}")
    stage.abort("warm-up")


def return_free_memory() -> None:
    """glibc keeps the many buffers that loading used, unless asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
