"""What each process of each worker is started with."""

from pathlib import Path

from omnirt.config.schema import Deployment
from omnirt.engine.planning.memory import MemoryPlan
from omnirt.engine.planning.placement import Worker
from omnirt.engine.workers.process import ProcessSpec
from omnirt.errors import ConfigError
from omnirt.pipelines.diffusion import DiffusionSpec
from omnirt.pipelines.registry import Sources
from omnirt.worker.config import WorkerConfig, WorkerStageConfig


def process_specs(
    worker: Worker, plan: MemoryPlan, deployment: Deployment, sources: Sources, platform: str, secret: str | None
) -> list[ProcessSpec]:
    stages, environments, given = [], dict[int, dict[str, str]](), dict[int, dict[str, str]]()
    for replica in worker.replicas:
        planned, settings = plan.stages[replica.stage], deployment.stage(replica.stage)
        before = deployment.stage(replica.stage - 1) if replica.stage else deployment
        processes = [worker.processes.index(process) for process in replica.processes]
        streams = settings.async_chunk and before.async_chunk
        spec, timeout_s = plan.placement.specs[replica.stage], settings.stall_timeout_s
        arranged = spec.diffusion_config if isinstance(spec, DiffusionSpec) else None
        stages.append(
            WorkerStageConfig(
                replica.stage,
                processes,
                planned.dtype,
                planned.scheduler_config,
                streams,
                timeout_s,
                arranged,
                spec.int8,
            )
        )
        for process in replica.processes:
            environments.setdefault(process, {}).update(spec.environment())
            for name, value in settings.env.items():
                if given.setdefault(process, {}).setdefault(name, value) != value:
                    raise ConfigError(
                        f"stages[{replica.stage}].env.{name}: another stage on device {process} gives it another "
                        "value, and they share a process; give both the same, or other devices"
                    )
    count = len(worker.processes)
    return [
        ProcessSpec(
            process,
            WorkerConfig(sources, platform, stages, count, deployment.edge_timeout_s, secret, index),
            worker.visible(process),
            environments[process] | given.get(process, {}),
            Path.cwd(),
        )
        for index, process in enumerate(worker.processes)
    ]
