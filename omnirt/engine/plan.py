"""The memory plan: what each stage needs, from weight sizes and concurrency, before anything is loaded."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from omnirt.config.schema import Deployment, StageSettings
from omnirt.errors import ConfigError
from omnirt.models.base import Pipeline, StageSpec
from omnirt.platforms.base import Platform
from omnirt.runtime.scheduler import Capacity
from omnirt.units import size

_TYPICAL_REQUEST = 1024  # tokens; a longer one borrows from the others, and at worst preempts them
_RUNTIME_BYTES = 512 * 2**20  # the worker's interpreter and libraries
_HEADROOM = 0.08  # of a card, for what the estimates miss; the worker measures that, but cannot shorten a context


@dataclass(frozen=True, slots=True)
class StagePlan:
    stage_id: int
    name: str
    model: str
    engine: str
    dtype: str
    weight_bytes: int
    working_bytes: int
    kv_bytes: int
    capacity: Capacity
    on_device: bool
    kv_tokens: int = 0

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.working_bytes + self.kv_bytes


@dataclass(frozen=True, slots=True)
class Plan:
    stages: list[StagePlan]
    free_bytes: int | None  # None when the device is not at hand

    @property
    def total_bytes(self) -> int:
        return _RUNTIME_BYTES + sum(stage.total_bytes for stage in self.stages if stage.on_device)


def make_plan(pipeline: Pipeline, deployment: Deployment, platform: Platform | None) -> Plan:
    deployment.check_stages(len(pipeline.stages))
    free, total = platform.memory_from_outside() if platform else (None, None)
    if platform and platform.dedicated_memory and free and total:
        free = max(0, free - int(_HEADROOM * total))
    drafts = [_Draft(spec, deployment.stage(n), platform, total) for n, spec in enumerate(pipeline.stages)]

    def planned(blocks: Iterable[int]) -> Plan:
        return Plan([draft.with_blocks(count) for draft, count in zip(drafts, blocks, strict=True)], free)

    least, wanted, ample = zip(*((d.least_blocks, d.wanted_blocks, d.ample_blocks) for d in drafts), strict=True)
    if free is None:
        return planned(wanted)
    if (smallest := planned(least)).total_bytes > free:
        stages = [stage for stage in smallest.stages if stage.on_device]
        needs = ", ".join(f"stage {stage.stage_id} ({stage.name}) {size(stage.total_bytes)}" for stage in stages)
        raise ConfigError(
            f"the pipeline needs at least {size(smallest.total_bytes)} ({needs}) and {size(free)} is free; use a "
            "smaller model or --dtype, or lower max_num_seqs, max_model_len or kv_cache_memory_bytes"
        )
    for lower, upper in ((least, wanted), (wanted, ample)):
        low, high = planned(lower).total_bytes, planned(upper).total_bytes
        if high > free:
            return planned(a + (b - a) * (free - low) // (high - low) for a, b in zip(lower, upper, strict=True))
    return planned(ample)


class _Draft:
    """A stage's plan, but for its KV cache, which may be anywhere between its least and its ample size."""

    def __init__(self, spec: StageSpec, settings: StageSettings, platform: Platform | None, memory: int | None) -> None:
        label = f"stage {settings.stage_id} ({spec.name})"
        dtype = spec.fixed_dtype or _dtype(settings.dtype, platform)
        requests, rows = settings.max_num_seqs, settings.max_num_batched_tokens
        self._block_size = (platform or Platform).block_size
        dedicated = platform is not None and platform.dedicated_memory
        # The plan is for one device. Where that is the host, all ranks draw on it.
        ranks = spec.ranks if platform and not dedicated else 1
        self._block_bytes = ranks * spec.kv_shape.bytes_per_token(dtype) * self._block_size if spec.kv_shape else 0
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
            ranks * spec.weight_bytes(dtype),
            ranks * spec.working_bytes(dtype, requests, rows),
            0,
            Capacity(requests, rows, prefix_caching=settings.enable_prefix_caching, graphs=not settings.enforce_eager),
            on_device=not (spec.on_host and dedicated),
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
                raise ConfigError(
                    f"{label} needs {size(needed)} and its gpu_memory_utilization allows {size(cap)}; leave that out"
                )
            most = (cap - self._plan.total_bytes) // (self._block_bytes or 1)
            self.wanted_blocks, self.ample_blocks = min(self.wanted_blocks, most), min(self.ample_blocks, most)

    def with_blocks(self, blocks: int) -> StagePlan:
        context = min(self._context, (blocks - self._spare) * self._block_size)
        capacity = replace(self._plan.capacity, kv_blocks=blocks, max_model_len=context)
        return replace(
            self._plan, kv_bytes=blocks * self._block_bytes, kv_tokens=blocks * self._block_size, capacity=capacity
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
