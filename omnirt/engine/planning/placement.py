"""Assigns each replica of each stage to devices, and groups the replicas into workers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

from omnirt.config.schema import Deployment, StageSettings
from omnirt.engine.planning.diffusion import ignored_settings, make_diffusion_config
from omnirt.errors import ConfigError
from omnirt.parallel.group import Group
from omnirt.pipelines.base import StageSpec
from omnirt.pipelines.diffusion import DiffusionSpec


@dataclass(frozen=True, slots=True)
class Replica:
    """One copy of a stage."""

    stage: int
    index: int
    devices: tuple[int, ...]  # by rank; the first one's process has the stage's runner
    external_ranks: bool = False  # An external engine starts the other ranks itself.

    @property
    def processes(self) -> tuple[int, ...]:
        """The processes that omnirt starts for it, each identified by its device."""
        return self.devices[:1] if self.external_ranks else self.devices


@dataclass(frozen=True, slots=True)
class Worker:
    """Replicas whose devices overlap, directly or through others. They share a host, and start and fail together."""

    replicas: list[Replica]

    @property
    def devices(self) -> list[int]:
        return sorted({device for replica in self.replicas for device in replica.devices})

    @property
    def processes(self) -> list[int]:
        return sorted({process for replica in self.replicas for process in replica.processes})

    def visible(self, process: int) -> list[int]:
        """Return the devices that a process sees: its own, and those of any external engine that it starts."""
        external = (
            replica.devices for replica in self.replicas if replica.external_ranks and replica.devices[0] == process
        )
        return sorted({process}.union(*external))


@dataclass(frozen=True, slots=True)
class Placement:
    """Where every stage of a pipeline runs."""

    specs: list[StageSpec]  # as one rank holds them
    workers: list[Worker]
    ignored_keys: list[str]

    @property
    def devices(self) -> list[int]:
        return sorted(device for worker in self.workers for device in worker.devices)

    def replicas(self, stage: int) -> list[Replica]:
        replicas = (replica for worker in self.workers for replica in worker.replicas if replica.stage == stage)
        return sorted(replicas, key=lambda replica: replica.index)


def make_placement(stages: Sequence[StageSpec], deployment: Deployment) -> Placement:
    """Shard each stage, assign its replicas to devices and group them into workers."""
    _check_stage_ids(deployment, len(stages))
    specs, replicas = [], []
    ignored: dict[tuple[int, str], str] = {}
    for stage, whole in enumerate(stages):
        settings = deployment.stage(stage)
        spec, groups = _configure(whole, settings), settings.device_groups
        specs.append(spec)
        ignored |= {(stage, key): reason for key, reason in _unusable_settings(spec, settings)}
        external = spec.engine != "omnirt"
        replicas += [Replica(stage, index, tuple(group[: spec.ranks]), external) for index, group in enumerate(groups)]
    _check_drivers([replica for replica in replicas if len(replica.processes) > 1])
    return Placement(specs, _group_into_workers(replicas), _report_ignored(ignored, deployment, len(stages)))


def _check_stage_ids(deployment: Deployment, stage_count: int) -> None:
    for stage in deployment.stages:
        if stage.stage_id >= stage_count:
            present = "only stage 0" if stage_count == 1 else f"stages 0 to {stage_count - 1}"
            raise ConfigError(
                f"stage_id {stage.stage_id} is set in the deploy file or --stage-overrides, "
                f"but this pipeline has {present}"
            )


def _configure(spec: StageSpec, settings: StageSettings) -> StageSpec:
    """Apply a stage's parallelism and quantization, and return the spec of one rank."""
    label, degrees = f"stage {settings.stage_id} ({spec.name})", "tensor_parallel_size"
    try:
        if isinstance(spec, DiffusionSpec):
            degrees += " x ulysses_degree x ring_degree"
            spec = spec.configured(make_diffusion_config(settings))
        elif settings.tensor_parallel_size > 1:
            spec = spec.shard(Group(0, settings.tensor_parallel_size))
    except ConfigError as error:
        hint = "" if isinstance(spec, DiffusionSpec) else "; change its tensor_parallel_size"
        raise ConfigError(f"{label}: {error}{hint}") from None
    if settings.quantization == "int8" and spec.engine == "omnirt":
        spec = spec.quantized()
    if len(settings.device_groups[0]) < spec.ranks:
        raise ConfigError(
            f'{label} has devices "{settings.devices}", and {degrees} {spec.ranks} with num_replicas '
            f"{settings.num_replicas} needs {spec.ranks * settings.num_replicas}; list that many, or leave devices out"
        )
    return spec


def _unusable_settings(spec: StageSpec, settings: StageSettings) -> Iterator[tuple[str, str]]:
    """Yield the settings that the configured spec did not take up, each with the reason."""
    if settings.quantization == "int8" and spec.engine == "omnirt" and not spec.int8:
        yield "quantization", "only chat models are quantized"
    yield from ignored_settings(spec, settings)
    devices = len(settings.device_groups[0])
    if spec.ranks < settings.tensor_parallel_size:
        yield "tensor_parallel_size", f"the {spec.name} model runs on one device"
    elif spec.ranks < devices:
        yield "devices", f"each replica uses only {spec.ranks} of its {devices}"


def _report_ignored(ignored: Mapping[tuple[int, str], str], deployment: Deployment, stage_count: int) -> list[str]:
    """Return a line for each unusable (stage, key). Refuse it unless it was set for every stage and one uses it."""
    lines, refused = [], []
    for (stage, key), reason in ignored.items():
        lines.append(f"stages[{stage}].{key}: {reason}")
        if not deployment.inherits(stage, key) or all((other, key) in ignored for other in range(stage_count)):
            refused.append(f"{lines[-1]}; leave it out")
    if refused:
        raise ConfigError("\n".join(refused))
    return lines


def _check_drivers(sharded: Sequence[Replica]) -> None:
    """Refuse overlapping replicas with different first ranks: each could hold a device that the other waits for."""
    for one, other in combinations(sharded, 2):
        if set(one.devices) & set(other.devices) and one.devices[0] != other.devices[0]:
            raise ConfigError(
                f"stages {one.stage} and {other.stage} are sharded over devices that overlap; "
                "give them the same lowest device, or none in common"
            )


def _group_into_workers(replicas: Sequence[Replica]) -> list[Worker]:
    workers: list[Worker] = []
    for replica in replicas:
        overlapping = [worker for worker in workers if set(worker.devices) & set(replica.devices)]
        merged = [*(other for worker in overlapping for other in worker.replicas), replica]
        workers = [worker for worker in workers if worker not in overlapping]
        workers.append(Worker(sorted(merged, key=lambda member: (member.stage, member.index))))
    return sorted(workers, key=lambda worker: worker.devices)
