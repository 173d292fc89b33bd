"""Builds a process's stages, and runs each once so that the first caller finds it warm."""

import ctypes
import gc
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from omnirt.importing import uncollected
from omnirt.models.base import StageSetup, StageSpec
from omnirt.models.diffusion.base import PainterSpec, Studio
from omnirt.models.registry import open_pipeline
from omnirt.parallel.group import join
from omnirt.parallel.mesh import Mesh, make_mesh
from omnirt.platforms.base import Platform
from omnirt.platforms.discovery import load_platform
from omnirt.runtime.denoising import Denoising, Rank
from omnirt.runtime.edge import Link
from omnirt.runtime.messages import Payload, SamplingParams
from omnirt.runtime.split import Follower
from omnirt.runtime.stage import Stage, rehearse
from omnirt.worker.profiling import Measured, fit, measure
from omnirt.worker.protocol import Launch, Loaded, StageLaunch

_WARM_STEPS = 3


@dataclass(frozen=True, slots=True)
class Hosted:
    stages: dict[int, Stage]  # in the pipeline's order
    followers: list[Follower | Rank]  # its ranks of stages that another process leads
    link_to: Callable[[int, Payload], Link]


def load_stages(
    launch: Launch, announce: Callable[[Loaded], None], wake: Callable[[], None], give_up: Callable[[str], None]
) -> Hosted:
    with uncollected():
        platform, specs = load_platform(launch.platform), list(open_pipeline(launch.sources).stages)
    led: dict[int, StageLaunch] = {}
    stages: dict[int, Stage] = {}
    measured: dict[int, Measured] = {}
    followers: list[Follower | Rank] = []
    reserved = 0  # for the steps of stages that are not measured
    own = _own_stages(launch, platform)

    def setup_of(settings: StageLaunch) -> StageSetup:
        dtype = getattr(torch, settings.dtype)
        return StageSetup(platform, dtype, settings.capacity, wake, settings.stall_timeout_s)

    def build(settings: StageLaunch) -> tuple[Stage, float]:
        began = time.monotonic()
        return specs[settings.stage].build(setup_of(settings)), time.monotonic() - began

    # A runtime of its own loads on one core, mostly without the GIL, so it can do that beside the others.
    pool = ThreadPoolExecutor(1)
    aside = {settings.stage: pool.submit(build, settings) for settings, _ in own if specs[settings.stage].on_host}
    pool.shutdown(wait=False)
    for settings, mesh in own:
        began, setup = time.monotonic(), setup_of(settings)
        index, dtype, capacity, group = settings.stage, setup.dtype, settings.capacity, mesh.whole
        spec, rank = specs[index].split(group) if group.size > 1 else specs[index], None
        spec = spec.quantized() if settings.int8 else spec
        if isinstance(spec, PainterSpec) and settings.arrangement:
            spec = painter = spec.arranged(settings.arrangement)
            rank = Rank(painter.painter(Studio(platform, dtype, settings.arrangement, mesh)), mesh, platform, give_up)
        if rank or group.rank:
            reserved += spec.working_bytes(dtype, capacity.max_num_seqs, capacity.max_num_batched_tokens)
        if group.rank:  # The leader's cache is as planned, or smaller.
            followers.append(rank or Follower(spec.load_shard(platform, dtype), platform, dtype, capacity))
        else:
            led[index] = settings
            if rank:
                stages[index] = setup.runner(Denoising(rank))
            elif index in aside:
                stage, seconds = aside[index].result()
                began = time.monotonic() - seconds
                stages[index] = _warm(spec, stage)
            elif platform.dedicated_memory and (inputs := spec.heaviest(capacity)):
                measured[index] = measure(spec, setup, inputs)
            else:
                stages[index] = _warm(spec, spec.build(setup))
            announce(Loaded(index, time.monotonic() - began, spec.describe(setup)))
        return_free_memory()
    if measured:
        for index, stage in zip(measured, fit(platform, list(measured.values()), reserved), strict=True):
            stages[index] = _warm(specs[index], stage)
    # The collector need never walk the libraries and weights again, which would pause every stream.
    gc.freeze()
    return Hosted(
        dict(sorted(stages.items())),
        followers,
        lambda stage, options: Link(specs[stage].edge(options), led[stage].streams_input),
    )


def _own_stages(launch: Launch, platform: Platform) -> list[tuple[StageLaunch, Mesh]]:
    own = [(settings, Mesh()) for settings in launch.stages if settings.processes == [launch.process]]
    if split := [settings for settings in launch.stages if len(settings.processes) > 1]:
        group_of = join(f"{launch.host.folder}/ranks", launch.process, launch.processes, platform)
        for settings in split:
            if settings.arrangement:
                mesh = make_mesh(settings.arrangement.degrees, settings.processes, group_of)
            else:
                mesh = Mesh(group) if (group := group_of(settings.processes)) else None
            own += [(settings, mesh)] if mesh else []
    return sorted(own, key=lambda pair: pair[0].stage)


def _warm(spec: StageSpec, stage: Stage) -> Stage:
    if (update := spec.warm_up()) is not None:
        rehearse(stage, [update], SamplingParams(seed=0), _WARM_STEPS)
    return stage


def return_free_memory() -> None:
    """glibc keeps the many buffers that loading used, unless asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
