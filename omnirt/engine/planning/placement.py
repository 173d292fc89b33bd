"""Which process runs each replica of each stage, and which processes live and die together."""

from collections.abc import Sequence
from dataclasses import dataclass

from omnirt.config.schema import Deployment
from omnirt.engine.planning.diffusion import ignored_settings, make_diffusion_config
from omnirt.errors import ConfigError
from omnirt.parallel.group import Group
from omnirt.pipelines.base import StageSpec
from omnirt.pipelines.diffusion import DiffusionSpec


@dataclass(frozen=True, slots=True)
class Replica:
    stage: int
    index: int
    devices: tuple[int, ...]  # by rank; the first one's process has the stage's runner
    own_ranks: bool = False  # its engine starts the other ranks by itself

    @property
    def processes(self) -> tuple[int, ...]:
        """Each is named by its device."""
        return self.devices[:1] if self.own_ranks else self.devices


@dataclass(frozen=True, slots=True)
class Worker:
    """Replicas whose devices overlap, directly or through others. They are on one host."""

    replicas: list[Replica]

    @property
    def devices(self) -> list[int]:
        return sorted({device for replica in self.replicas for device in replica.devices})

    @property
    def processes(self) -> list[int]:
        return sorted({process for replica in self.replicas for process in replica.processes})

    def visible(self, process: int) -> list[int]:
        wide = (replica.devices for replica in self.replicas if replica.own_ranks and replica.devices[0] == process)
        return sorted({process}.union(*wide))


@dataclass(frozen=True, slots=True)
class Placement:
    specs: list[StageSpec]  # as one rank holds them
    workers: list[Worker]
    ignored_keys: list[str]

    def replicas(self, stage: int) -> list[Replica]:
        found = (replica for worker in self.workers for replica in worker.replicas if replica.stage == stage)
        return sorted(found, key=lambda replica: replica.index)


def make_placement(stages: Sequence[StageSpec], deployment: Deployment) -> Placement:
    deployment.check_stages(len(stages))
    specs, replicas, ignored = [], [], dict[tuple[int, str], str]()
    for stage, whole in enumerate(stages):
        settings, label = deployment.stage(stage), f"stage {stage} ({whole.name})"
        ranks, groups, parallel_config = settings.tensor_parallel_size, settings.device_groups, "tensor_parallel_size"
        try:
            if isinstance(whole, DiffusionSpec):
                spec: StageSpec = whole.configured(make_diffusion_config(settings))
                parallel_config += " x ulysses_degree x ring_degree"
            else:
                spec = whole.split(Group(0, ranks)) if ranks > 1 else whole
        except ConfigError as error:
            cure = "" if isinstance(whole, DiffusionSpec) else "; change its tensor_parallel_size"
            raise ConfigError(f"{label}: {error}{cure}") from None
        if settings.quantization == "int8" and spec.engine == "omnirt" and not (spec := spec.quantized()).int8:
            ignored[stage, "quantization"] = "only chat models are quantized"
        specs.append(spec)
        ignored |= {(stage, key): reason for key, reason in ignored_settings(spec, settings)}
        if len(groups[0]) < spec.ranks:
            raise ConfigError(
                f'{label} has devices "{settings.devices}", and {parallel_config} {spec.ranks} with num_replicas '
                f"{len(groups)} needs {spec.ranks * len(groups)}; list that many, or leave devices out"
            )
        if spec.ranks < ranks:
            ignored[stage, "tensor_parallel_size"] = f"the {spec.name} model runs on one device"
        elif spec.ranks < len(groups[0]):
            ignored[stage, "devices"] = f"each replica uses only {spec.ranks} of its {len(groups[0])}"
        own_ranks = spec.engine != "omnirt"
        replicas += [Replica(stage, n, tuple(group[: spec.ranks]), own_ranks) for n, group in enumerate(groups)]
    _check_leaders([replica for replica in replicas if len(replica.processes) > 1])
    return Placement(specs, _connected(replicas), deployment.check_ignored(ignored, len(stages)))


def _check_leaders(split: Sequence[Replica]) -> None:
    """Two leaders could each hold a device that the other's collective waits for."""
    for one in split:
        for other in split:
            if set(one.devices) & set(other.devices) and one.devices[0] != other.devices[0]:
                raise ConfigError(
                    f"stages {one.stage} and {other.stage} are split over devices that overlap; "
                    "give them the same lowest device, or none in common"
                )


def _connected(replicas: Sequence[Replica]) -> list[Worker]:
    workers: list[Worker] = []
    for replica in replicas:
        touched = [worker for worker in workers if set(worker.devices) & set(replica.devices)]
        joined = [*(other for worker in touched for other in worker.replicas), replica]
        workers = [worker for worker in workers if worker not in touched]
        workers.append(Worker(sorted(joined, key=lambda each: (each.stage, each.index))))
    return sorted(workers, key=lambda worker: worker.devices)
