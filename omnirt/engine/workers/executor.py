"""Starts workers on the server's own host. `ray_executor.py` does the same on a cluster."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from omnirt.config.schema import Deployment
from omnirt.device.platform import Platform
from omnirt.engine.planning.devices import DeviceMemory, measure_memory
from omnirt.engine.planning.memory import MemoryPlan
from omnirt.engine.planning.placement import Placement, Replica, Worker
from omnirt.engine.workers.process import ProcessSpec, WorkerProcesses, run_worker
from omnirt.errors import ConfigError
from omnirt.pipelines.builder import ModelSources
from omnirt.pipelines.diffusion import DiffusionSpec
from omnirt.protocol.worker import Host
from omnirt.worker.config import WorkerConfig, WorkerStageConfig


class Executor:
    """Finds the devices for a placement, and runs each worker's processes on them."""

    ip: str | None = None  # the server's address, if a worker may be on another host

    def __init__(self, platform: Platform, prespawned: WorkerProcesses | None = None) -> None:
        self._platform, self._prespawned = platform, prespawned
        self._devices: list[int] = []

    def place(self, placement: Placement) -> dict[int, DeviceMemory]:
        """Reserve the placement's devices and measure their memory. Call it once, before `run`."""
        self._devices = placement.devices
        # The plan counts the worker's libraries, so the memory that a prespawned process holds is counted as free.
        held = self._prespawned.private_bytes() if self._prespawned and not self._platform.dedicated_memory else 0
        return {
            device: replace(memory, free_bytes=(memory.free_bytes or 0) + held)
            for device, memory in measure_memory(self._platform, self._devices).items()
        }

    async def run(self, worker: int, specs: Sequence[ProcessSpec]) -> str:
        """Run a worker until it exits, and return the cause. Cancelling this kills the worker."""
        confinements = [self._platform.confinement(spec.devices, self._devices) for spec in specs]
        prespawned, self._prespawned = self._prespawned, None
        return await run_worker(specs, confinements, Host(), prespawned)

    def close(self) -> None:
        """Release what `place` reserved."""


def make_process_specs(
    worker: Worker, plan: MemoryPlan, deployment: Deployment, sources: ModelSources, platform: str, secret: str | None
) -> list[ProcessSpec]:
    """Build the launch spec of each of a worker's processes."""
    stages = [_stage_config(replica, worker, plan, deployment) for replica in worker.replicas]
    return [
        ProcessSpec(
            process,
            WorkerConfig(sources, platform, stages, len(worker.processes), deployment.edge_timeout_s, secret, index),
            worker.visible(process),
            _process_environment(process, worker, plan, deployment),
            Path.cwd(),
        )
        for index, process in enumerate(worker.processes)
    ]


def _stage_config(replica: Replica, worker: Worker, plan: MemoryPlan, deployment: Deployment) -> WorkerStageConfig:
    stage = replica.stage
    settings, spec = deployment.stage(stage), plan.placement.specs[stage]
    upstream = deployment.stage(stage - 1) if stage else deployment
    return WorkerStageConfig(
        stage=stage,
        processes=[worker.processes.index(process) for process in replica.processes],
        dtype=plan.stages[stage].dtype,
        scheduler_config=plan.stages[stage].scheduler_config,
        streams_input=settings.async_chunk and upstream.async_chunk,
        stall_timeout_s=settings.stall_timeout_s,
        diffusion_config=spec.diffusion_config if isinstance(spec, DiffusionSpec) else None,
        int8=spec.int8,
    )


def _process_environment(process: int, worker: Worker, plan: MemoryPlan, deployment: Deployment) -> dict[str, str]:
    """Merge the variables of the stages in one process. The deployment's `env` wins over a model's own."""
    from_models: dict[str, str] = {}
    from_settings: dict[str, str] = {}
    for stage in (replica.stage for replica in worker.replicas if process in replica.processes):
        from_models |= plan.placement.specs[stage].environment()
        for name, value in deployment.stage(stage).env.items():
            if from_settings.setdefault(name, value) != value:
                raise ConfigError(
                    f"stages[{stage}].env.{name}: another stage on device {process} gives it another "
                    "value, and they share a process; give both the same, or other devices"
                )
    return from_models | from_settings
