"""Builds a process's stages, and runs each once so that the first caller finds it warm."""

import ctypes
import gc
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from omnirt.device.platform import Platform
from omnirt.importing import gc_paused
from omnirt.parallel.group import join
from omnirt.parallel.mesh import Mesh, make_mesh
from omnirt.pipelines.base import StageSetup, StageSpec
from omnirt.pipelines.diffusion import DiffusionSpec, LoadContext
from omnirt.pipelines.registry import open_pipeline
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.stage import Payload, SamplingParams
from omnirt.protocol.worker import StageLoaded
from omnirt.runner.denoising import DenoisingModel, DiffusionWorker
from omnirt.runner.input_processor import StageFeeder
from omnirt.runner.stage import Stage, dummy_run
from omnirt.runner.tensor_parallel import ShardWorker
from omnirt.worker.config import WorkerConfig, WorkerStageConfig
from omnirt.worker.profiling import Measured, fit, measure

_WARM_STEPS = 3

GiveUp = Callable[[str], None]


@dataclass(frozen=True, slots=True)
class Hosted:
    stages: dict[int, Stage]  # in the pipeline's order
    followers: list[ShardWorker | DiffusionWorker]  # its ranks of stages that another process leads
    link_to: Callable[[int, Payload], StageFeeder]


@dataclass(frozen=True, slots=True)
class _Part:
    """What this process holds of a stage."""

    settings: WorkerStageConfig
    spec: StageSpec  # split, quantized and arranged
    setup: StageSetup
    mesh: Mesh

    @property
    def leads(self) -> bool:
        return not self.mesh.whole.rank

    @property
    def unmeasured_bytes(self) -> int:
        """What must stay free for its steps, if the worker does not measure them."""
        if self.leads and not self.settings.diffusion_config:
            return 0
        scheduler_config = self.setup.scheduler_config
        return self.spec.working_bytes(
            self.setup.dtype, scheduler_config.slots, scheduler_config.max_num_batched_tokens
        )


def load_stages(
    launch: WorkerConfig, announce: Callable[[StageLoaded], None], wake: Callable[[], None], give_up: GiveUp
) -> Hosted:
    with gc_paused():
        platform, specs = load_platform(launch.platform), list(open_pipeline(launch.sources).stages)
    parts = {
        settings.stage: _part_of(specs[settings.stage], settings, mesh, platform, wake)
        for settings, mesh in _own_stages(launch, platform)
    }
    # A runtime of its own loads on one core, mostly without the GIL, so it can do that beside the others.
    pool = ThreadPoolExecutor(1)
    aside = {index: pool.submit(_lead, part, give_up) for index, part in parts.items() if part.spec.on_host}
    pool.shutdown(wait=False)
    led: dict[int, Stage | Measured] = {}
    followers = []
    for index, part in parts.items():
        if part.leads:
            led[index], seconds = aside[index].result() if index in aside else _lead(part, give_up)
            announce(StageLoaded(index, seconds, part.spec.describe(part.setup)))
        else:
            followers.append(_follow(part, give_up))
        return_free_memory()
    stages = _with_caches(led, parts, platform)
    # The collector need never walk the libraries and weights again, which would pause every stream.
    gc.freeze()
    return Hosted(
        stages,
        followers,
        lambda stage, options: StageFeeder(specs[stage].input_processor(options), parts[stage].settings.streams_input),
    )


def _own_stages(launch: WorkerConfig, platform: Platform) -> list[tuple[WorkerStageConfig, Mesh]]:
    own = [(settings, Mesh()) for settings in launch.stages if settings.processes == [launch.process]]
    if split := [settings for settings in launch.stages if len(settings.processes) > 1]:
        group_of = join(f"{launch.host.folder}/ranks", launch.process, launch.processes, platform)
        for settings in split:
            if settings.diffusion_config:
                mesh = make_mesh(settings.diffusion_config.parallel_config, settings.processes, group_of)
            else:
                mesh = Mesh(group) if (group := group_of(settings.processes)) else None
            own += [(settings, mesh)] if mesh else []
    return sorted(own, key=lambda pair: pair[0].stage)


def _part_of(
    spec: StageSpec, settings: WorkerStageConfig, mesh: Mesh, platform: Platform, wake: Callable[[], None]
) -> _Part:
    spec = spec.split(mesh.whole) if mesh.whole.size > 1 else spec
    spec = spec.quantized() if settings.int8 else spec
    if isinstance(spec, DiffusionSpec) and settings.diffusion_config:
        spec = spec.configured(settings.diffusion_config)
    setup = StageSetup(
        platform, getattr(torch, settings.dtype), settings.scheduler_config, wake, settings.stall_timeout_s
    )
    return _Part(settings, spec, setup, mesh)


def _lead(part: _Part, give_up: GiveUp) -> tuple[Stage | Measured, float]:
    """With the seconds that it took."""
    began, spec, setup = time.monotonic(), part.spec, part.setup
    loaded: Stage | Measured
    if rank := _painting_rank(part, give_up):
        loaded = setup.runner(DenoisingModel(rank))
    elif setup.platform.dedicated_memory and (inputs := spec.profile_inputs(setup.scheduler_config)):
        loaded = measure(spec, setup, inputs)
    else:
        loaded = _warm(spec, spec.build(setup))
    return loaded, time.monotonic() - began


def _follow(part: _Part, give_up: GiveUp) -> ShardWorker | DiffusionWorker:
    """The leader's cache is as planned, or smaller."""
    platform, dtype, scheduler_config = part.setup.platform, part.setup.dtype, part.setup.scheduler_config
    return _painting_rank(part, give_up) or ShardWorker(
        part.spec.load_shard(platform, dtype), platform, dtype, scheduler_config
    )


def _painting_rank(part: _Part, give_up: GiveUp) -> DiffusionWorker | None:
    if not isinstance(part.spec, DiffusionSpec):
        return None
    studio = LoadContext(part.setup.platform, part.setup.dtype, part.spec.diffusion_config, part.mesh)
    return DiffusionWorker(part.spec.load_pipeline(studio), part.mesh, part.setup.platform, give_up)


def _with_caches(
    led: Mapping[int, Stage | Measured], parts: Mapping[int, _Part], platform: Platform
) -> dict[int, Stage]:
    """The measured models share the memory that is left once all weights are loaded."""
    stages = {index: stage for index, stage in led.items() if not isinstance(stage, Measured)}
    if measured := {index: model for index, model in led.items() if isinstance(model, Measured)}:
        reserved = sum(part.unmeasured_bytes for part in parts.values())
        for index, stage in zip(measured, fit(platform, list(measured.values()), reserved), strict=True):
            stages[index] = _warm(parts[index].spec, stage)
    return dict(sorted(stages.items()))


def _warm(spec: StageSpec, stage: Stage) -> Stage:
    if (update := spec.warm_up_input()) is not None:
        dummy_run(stage, [update], SamplingParams(seed=0), _WARM_STEPS)
    return stage


def return_free_memory() -> None:
    """glibc keeps the many buffers that loading used, unless asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
