"""The memory plan: what each stage needs, from weight sizes and concurrency, before anything is loaded."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from omnirt.config.schema import Deployment, StageSettings
from omnirt.core.scheduler import SchedulerConfig
from omnirt.device.platform import Platform
from omnirt.engine.planning.diffusion import next_memory_fallback, oom_hint
from omnirt.engine.planning.placement import Placement, make_placement
from omnirt.engine.planning.sessions import (
    SessionPlan,
    SessionsDoNotFit,
    check_policies,
    plan_sessions,
    session_stages,
    wanted_sessions,
)
from omnirt.engine.workers.executor import DeviceMemory, Executor
from omnirt.errors import ConfigError
from omnirt.pipelines.base import Pipeline, StageSpec
from omnirt.pipelines.diffusion import DiffusionSpec
from omnirt.units import size

_TYPICAL_REQUEST = 1024  # tokens; a longer one borrows from the others, and at worst preempts them
_RUNTIME_BYTES = 512 * 2**20  # the worker's interpreter and libraries
_HEADROOM = 0.08  # of a card, for what the estimates miss; the worker measures that, but cannot shorten a context
_STEP_S = 0.05  # A request waits for the step under way at each stage, so two of these must be a small part of a turn.
_CURE = "use more devices, a smaller model or --dtype, or lower max_num_seqs, max_model_len or kv_cache_memory_bytes"


@dataclass(frozen=True, slots=True)
class StagePlan:
    """Its sizes are those of one rank of one replica."""

    stage_id: int
    name: str
    model: str
    engine: str
    dtype: str
    weight_bytes: int
    working_bytes: int
    kv_bytes: int
    scheduler_config: SchedulerConfig
    on_device: bool
    kv_tokens: int = 0
    int8: bool = False

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.working_bytes + self.kv_bytes


@dataclass(frozen=True, slots=True)
class Budget:
    name: str  # of a card or a host
    total_bytes: int
    free_bytes: int | None  # None when it is not at hand


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    stages: list[StagePlan]
    placement: Placement
    budgets: list[Budget]
    sessions: SessionPlan
    turned_on: Sequence[str] = ()  # settings of the diffusion stage, without which it would not fit

    @property
    def total_bytes(self) -> int:
        return sum(budget.total_bytes for budget in self.budgets)


def make_plan(
    pipeline: Pipeline,
    deployment: Deployment,
    platform: Platform | None,
    place: Callable[[Placement], Mapping[int, DeviceMemory]] | None = None,
) -> MemoryPlan:
    """`place` finds the devices. Without it they are this host's, unless there is no platform or a cluster has them."""
    check_policies(pipeline, deployment)
    layout = make_placement(pipeline.stages, deployment)
    if place is None and platform is not None and deployment.executor == "local":
        place = Executor(platform).place
    devices = [device for worker in layout.workers for device in worker.devices]
    rooms = place(layout) if place else {device: DeviceMemory(f"device {device}") for device in devices}
    turned_on: list[str] = []
    reserved = wanted_sessions(pipeline, deployment, platform)
    while True:
        try:
            stages, budgets = _fitted(
                layout, deployment, platform, rooms, dict.fromkeys(session_stages(pipeline), reserved)
            )
            scheduler_configs, block_size = (
                [stage.scheduler_config for stage in stages],
                (platform or Platform).block_size,
            )
            sessions = plan_sessions(pipeline, deployment, scheduler_configs, reserved, block_size)
            break
        except (_NoRoom, SessionsDoNotFit):
            last = len(layout.specs) - 1  # A diffusion stage comes last.
            if found := next_memory_fallback(layout.specs[last], deployment.stage(last)):
                layout.specs[last] = found[0]
                turned_on.append(found[1])
            elif reserved:  # Sessions without slots of their own take those of other requests.
                reserved //= 2
            else:
                raise
    return MemoryPlan(stages, layout, budgets, sessions, turned_on)


def _fitted(
    layout: Placement,
    deployment: Deployment,
    platform: Platform | None,
    rooms: Mapping[int, DeviceMemory],
    sessions: Mapping[int, int],
) -> tuple[list[StagePlan], list[Budget]]:
    """`sessions` says, by stage, how many need slots."""
    drafts = []
    for stage, spec in enumerate(layout.specs):
        totals = (rooms[device].total_bytes for replica in layout.replicas(stage) for device in replica.devices)
        memory = min(filter(None, totals), default=None)
        drafts.append(_Draft(spec, deployment.stage(stage), platform, memory, sessions.get(stage, 0)))
    pools: dict[str, _Pool] = {}
    for worker in layout.workers:
        for device in worker.devices:
            pool = pools.setdefault(rooms[device].name, _Pool(rooms[device], drafts, platform))
            pool.processes += device in worker.processes
            pool.ranks.update(replica.stage for replica in worker.replicas if device in replica.devices)
    # Replicas are alike, so the tightest of a stage's devices sizes them all.
    blocks = [min(counts) for counts in zip(*(pool.blocks() for pool in pools.values()), strict=True)]
    stages = [draft.with_blocks(count) for draft, count in zip(drafts, blocks, strict=True)]
    return stages, [Budget(name, pool.needs(blocks), pool.free) for name, pool in sorted(pools.items())]


class _NoRoom(ConfigError):
    pass


class _Pool:
    """The stages that draw on one room."""

    def __init__(self, room: DeviceMemory, drafts: Sequence["_Draft"], platform: Platform | None) -> None:
        self.processes = 0
        self.ranks = Counter[int]()  # by stage
        self.free = room.free_bytes
        self._name, self._drafts = room.name, drafts
        if platform and platform.dedicated_memory and room.free_bytes and room.total_bytes:
            self.free = max(0, room.free_bytes - int(_HEADROOM * room.total_bytes))

    def needs(self, blocks: Iterable[int]) -> int:
        return self.processes * _RUNTIME_BYTES + sum(needed for _, needed in self._stages(blocks))

    def blocks(self) -> list[int]:
        """For each stage, as many as there is room for here."""
        sizes = ((d.least_blocks, d.wanted_blocks, d.ample_blocks) for d in self._drafts)
        least, wanted, ample = (list(counts) for counts in zip(*sizes, strict=True))
        if self.free is None:
            return wanted
        if (smallest := self.needs(least)) > self.free:
            needs = ", ".join(f"stage {s.stage_id} ({s.name}) {size(needed)}" for s, needed in self._stages(least))
            cures = dict.fromkeys(draft.cure for stage, draft in enumerate(self._drafts) if self.ranks[stage])
            raise _NoRoom(
                f"on {self._name} the pipeline needs at least {size(smallest)} ({needs}) and {size(self.free)} is "
                f"free; {'; '.join(cures)}"
            )
        for lower, upper in ((least, wanted), (wanted, ample)):
            low, high = self.needs(lower), self.needs(upper)
            if high > self.free:
                return [
                    a + (b - a) * (self.free - low) // (high - low) if self.ranks[stage] else ample[stage]
                    for stage, (a, b) in enumerate(zip(lower, upper, strict=True))
                ]
        return ample

    def _stages(self, blocks: Iterable[int]) -> list[tuple[StagePlan, int]]:
        stages = (draft.with_blocks(count) for draft, count in zip(self._drafts, blocks, strict=True))
        return [(s, self.ranks[s.stage_id] * s.total_bytes) for s in stages if s.on_device and self.ranks[s.stage_id]]


class _Draft:
    """A stage's plan, but for its KV cache, which may be anywhere between its least and its ample size."""

    def __init__(
        self, spec: StageSpec, settings: StageSettings, platform: Platform | None, memory: int | None, sessions: int
    ) -> None:
        label = f"stage {settings.stage_id} ({spec.name})"
        self.cure = oom_hint(spec, settings) if isinstance(spec, DiffusionSpec) else _CURE
        dtype = spec.fixed_dtype or _dtype(settings.dtype, platform)
        session_slots = -(-sessions // settings.num_replicas)
        requests, rows = settings.max_num_seqs + session_slots, settings.max_num_batched_tokens
        self._block_size = (platform or Platform).block_size
        dedicated = platform is not None and platform.dedicated_memory
        # Each of a split stage's ranks would have to capture its collectives.
        graphs = not settings.enforce_eager and (spec.ranks == 1 or spec.engine != "omnirt")
        self._block_bytes = spec.kv_shape.bytes_per_token(dtype) * self._block_size if spec.kv_shape else 0
        self._spare = spare = self._blocks(spec.spare_kv_tokens)
        self._context = spec.max_context
        if spec.kv_shape and settings.max_model_len and not spec.needs_whole_context:
            if settings.max_model_len > spec.max_context:
                raise ConfigError(
                    f"{label}: max_model_len {settings.max_model_len} exceeds the model's {spec.max_context}"
                )
            self._context = settings.max_model_len
        self._plan = StagePlan(
            settings.stage_id,
            spec.name,
            spec.checkpoint.source,
            spec.engine,
            str(dtype).removeprefix("torch."),
            spec.weight_bytes(dtype),
            spec.working_bytes(dtype, requests, rows),
            0,
            SchedulerConfig(
                settings.max_num_seqs,
                rows,
                prefix_caching=settings.enable_prefix_caching,
                graphs=graphs,
                session_slots=session_slots,
                # An asynchronous device's steps cannot be timed from the host; `max_num_batched_tokens` bounds them.
                step_s=None if platform is None or platform.asynchronous else _STEP_S,
            ),
            on_device=not (spec.on_host and dedicated),
            int8=spec.int8,
        )
        typical = min(self._context, _TYPICAL_REQUEST)
        shortest = self._context if settings.max_model_len or spec.needs_whole_context else typical
        self.least_blocks = spare + self._blocks(shortest)
        self.wanted_blocks = spare + max(self._blocks(self._context), requests * self._blocks(typical))
        # A card's spare memory is of use to nobody else.
        self.ample_blocks = spare + requests * self._blocks(self._context) if dedicated else self.wanted_blocks
        if self._block_bytes and settings.kv_cache_memory_bytes:
            if settings.kv_cache_memory_bytes < (needed := self.least_blocks * self._block_bytes):
                raise ConfigError(
                    f"{label}: kv_cache_memory_bytes is {settings.kv_cache_memory_bytes}, and one request of "
                    f"{shortest} tokens needs {needed}; raise it or lower max_model_len"
                )
            given = settings.kv_cache_memory_bytes // self._block_bytes
            self.least_blocks = self.wanted_blocks = self.ample_blocks = given
        if memory and settings.gpu_memory_utilization and self._plan.on_device:
            cap, needed = int(memory * settings.gpu_memory_utilization), self.with_blocks(self.least_blocks).total_bytes
            if needed > cap:
                raise _NoRoom(
                    f"{label} needs {size(needed)} and its gpu_memory_utilization allows {size(cap)}; leave that out"
                )
            most = (cap - self._plan.total_bytes) // (self._block_bytes or 1)
            self.wanted_blocks, self.ample_blocks = min(self.wanted_blocks, most), min(self.ample_blocks, most)

    def with_blocks(self, blocks: int) -> StagePlan:
        context = min(self._context, (blocks - self._spare) * self._block_size)
        scheduler_config = replace(self._plan.scheduler_config, kv_blocks=blocks, max_model_len=context)
        return replace(
            self._plan,
            kv_bytes=blocks * self._block_bytes,
            kv_tokens=blocks * self._block_size,
            scheduler_config=scheduler_config,
        )

    def _blocks(self, tokens: int) -> int:
        return -(-tokens // self._block_size)


def _dtype(name: str, platform: Platform | None) -> torch.dtype:
    if name == "auto":
        return platform.dtypes()[0] if platform else torch.bfloat16
    dtype: torch.dtype = getattr(torch, name)
    if platform and dtype not in platform.dtypes():
        raise ConfigError(f"{platform.name} cannot compute in {name}; use --dtype auto")
    return dtype
