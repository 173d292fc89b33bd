"""Builds a worker's stages, and runs each once so that the first caller finds it warm."""

import ctypes
import gc
import sys
import time
from collections.abc import Callable

import torch

from omnirt.models.base import StageSetup, StageSpec
from omnirt.models.registry import open_pipeline
from omnirt.platforms.discovery import load_platform
from omnirt.runtime.edge import Link
from omnirt.runtime.messages import SamplingParams
from omnirt.runtime.stage import Stage, rehearse
from omnirt.worker.profiling import Measured, fit, measure
from omnirt.worker.protocol import Launch, Loaded
from omnirt.worker.reaper import start_reaper
from omnirt.worker.router import Router

_WARM_STEPS = 3


def load_stages(launch: Launch, announce: Callable[[Loaded], None], wake: Callable[[], None]) -> Router:
    platform, specs = load_platform(launch.platform), open_pipeline(launch.sources).stages
    if any(spec.starts_processes for spec in specs):
        start_reaper()
    stages: dict[int, Stage] = {}
    measured: dict[int, Measured] = {}
    for index, (spec, settings) in enumerate(zip(specs, launch.stages, strict=True)):
        began, setup = time.monotonic(), StageSetup(platform, getattr(torch, settings.dtype), settings.capacity, wake)
        if platform.dedicated_memory and (inputs := spec.heaviest(settings.capacity)):
            measured[index] = measure(spec, setup, inputs)
        else:
            stages[index] = _warm(spec, spec.build(setup))
        return_free_memory()
        announce(Loaded(index, time.monotonic() - began, spec.describe(setup)))
    if measured:
        for index, stage in zip(measured, fit(platform, list(measured.values())), strict=True):
            stages[index] = _warm(specs[index], stage)
    # The collector need never walk the libraries and weights again, which would pause every stream.
    gc.freeze()
    return Router(
        [stages[index] for index in range(len(specs))],
        lambda stage, options: Link(specs[stage].edge(options), launch.stages[stage].streams_input),
    )


def _warm(spec: StageSpec, stage: Stage) -> Stage:
    if (update := spec.warm_up()) is not None:
        rehearse(stage, [update], SamplingParams(seed=0), _WARM_STEPS)
    return stage


def return_free_memory() -> None:
    """glibc keeps the many buffers that loading used, unless asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
