"""Builds the launch specs of a worker's processes from the plan."""

from pathlib import Path

from omnirt.config.schema import Deployment
from omnirt.engine.planning.memory import MemoryPlan
from omnirt.engine.planning.placement import Replica, Worker
from omnirt.engine.workers.process import ProcessSpec
from omnirt.errors import ConfigError
from omnirt.pipelines.diffusion import DiffusionSpec
from omnirt.pipelines.registry import Sources
from omnirt.worker.config import WorkerConfig, WorkerStageConfig


def process_specs(
    worker: Worker, plan: MemoryPlan, deployment: Deployment, sources: Sources, platform: str, secret: str | None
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
