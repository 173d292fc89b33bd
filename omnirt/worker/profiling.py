"""Fits the KV caches to a device's memory, by measuring what weights and steps really take. The plan only estimates."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from omnirt.device.platform import Platform
from omnirt.errors import ConfigError
from omnirt.pipelines.base import StageSetup, StageSpec
from omnirt.protocol.stage import SamplingParams, Update
from omnirt.runner.interfaces import AutoregressiveModel, StageModel
from omnirt.runner.stage import Stage, dummy_run
from omnirt.units import size

logger = logging.getLogger(__name__)

_MARGIN = 0.03  # of the device: graphs, kernels that are loaded later, and fragmentation
_COSTLIEST = SamplingParams(top_p=0.5, max_tokens=1, logprobs=1, seed=0)


@dataclass(frozen=True, slots=True)
class Measured:
    """A loaded model that has no cache yet."""

    name: str
    model: StageModel
    setup: StageSetup
    block_bytes: int
    peak_bytes: int

    @property
    def least_blocks(self) -> int:
        return -(-self.setup.scheduler_config.max_model_len // self.setup.platform.block_size)


def measure(spec: StageSpec, setup: StageSetup, inputs: Sequence[Update]) -> Measured:
    platform, planned = setup.platform, setup.scheduler_config
    model = spec.load(platform, setup.dtype)
    assert isinstance(model, AutoregressiveModel)
    rows = max(planned.max_model_len, planned.max_num_batched_tokens)
    blocks = min(planned.kv_blocks, rows // platform.block_size + 1 + len(inputs))
    stage = replace(setup, scheduler_config=replace(planned, kv_blocks=blocks, graphs=False, step_s=None)).runner(model)
    steps = 1 + -(-len(inputs) // model.encode_batch)
    peak = platform.peak_memory(lambda: dummy_run(stage, inputs, _COSTLIEST, steps))
    if peak is None:
        peak = spec.working_bytes(setup.dtype, planned.slots, planned.max_num_batched_tokens)
    return Measured(spec.name, model, setup, model.kv_shape.bytes_per_token(setup.dtype) * platform.block_size, peak)


def fit(platform: Platform, models: Sequence[Measured], reserved: int = 0) -> list[Stage]:
    """A stage for each, with its planned cache or as much of it as there is room for beside `reserved` bytes."""
    free, total = platform.memory()
    steps = reserved + sum(each.peak_bytes for each in models) + int(_MARGIN * total)
    least = sum(each.least_blocks * each.block_bytes for each in models)
    planned = sum(each.setup.scheduler_config.kv_blocks * each.block_bytes for each in models)
    if steps + least > free:
        raise ConfigError(
            f"with the weights loaded, {size(free)} of {platform.name} is free; steps need {size(steps)} and one "
            f"context {size(least)}; lower max_model_len, max_num_seqs or max_num_batched_tokens"
        )
    share = 1 if steps + planned <= free else (free - steps - least) / (planned - least)
    stages: list[Stage] = []
    for each in models:
        scheduler_config = each.setup.scheduler_config
        blocks = each.least_blocks + int(share * (scheduler_config.kv_blocks - each.least_blocks))
        cache = size(blocks * each.block_bytes) + (", less than planned" if blocks < scheduler_config.kv_blocks else "")
        logger.info("%s: its largest step took %s; KV %s", each.name, size(each.peak_bytes), cache)
        stages.append(
            replace(each.setup, scheduler_config=replace(scheduler_config, kv_blocks=blocks)).runner(each.model)
        )
    return stages
