"""Runs a backbone with tensor parallelism. Rank 0 has the runner and all request state; the others only compute."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import msgspec
import torch
from torch import Tensor

from omnirt.core.scheduler import SchedulerConfig
from omnirt.device.platform import KvShape, Platform
from omnirt.errors import EngineError, first_line
from omnirt.kernels.operands import BatchLayout, KvLayer, PagedBatch
from omnirt.parallel.group import Group, RankLost
from omnirt.runner.interfaces import Backbone

logger = logging.getLogger(__name__)

_MROPE_AXES = 3
_HEADER = msgspec.msgpack.Decoder(tuple[BatchLayout, int, list[int]])  # layout, input width, shape of the positions


class Shard(Backbone, Protocol):
    """One rank's shard of a backbone."""

    group: Group
    kv_shape: KvShape
    widest: int  # the largest width of its input
    reductions: int  # all-reduces per forward pass, each of [tokens, width]


class DriverBackbone:
    """The backbone as rank 0's model sees it: each call runs the forward pass on all ranks."""

    def __init__(self, shard: Shard) -> None:
        self.width, self.heads = shard.width, shard.heads
        self._shard = shard

    def __call__(self, hidden: Tensor, positions: Tensor, cache: Sequence[KvLayer], batch: PagedBatch) -> Tensor:
        hidden, positions = hidden.contiguous(), positions.float().contiguous()
        header = msgspec.msgpack.encode((batch.host, hidden.shape[1], list(positions.shape)), enc_hook=list)
        self._shard.group.broadcast_bytes(header)
        return _run_in_lockstep(self._shard, hidden, positions, lambda: self._shard(hidden, positions, cache, batch))


class ShardWorker:
    """A rank other than 0. It has its shard's KV cache, and runs whatever the driver broadcasts."""

    def __init__(self, shard: Shard, platform: Platform, dtype: torch.dtype, scheduler_config: SchedulerConfig) -> None:
        self._shard = shard
        self._platform = platform
        self._cache = platform.allocate_kv(shard.kv_shape, scheduler_config.kv_blocks, dtype)
        # Allocated once, because a rank that ran out of memory for its input could not join the collectives.
        max_tokens = scheduler_config.max_num_batched_tokens
        self._hidden = torch.empty(max_tokens * shard.widest, dtype=dtype, device=platform.device)
        self._positions = torch.empty(_MROPE_AXES * max_tokens, dtype=torch.float32, device=platform.device)

    def serve(self, device_lock: AbstractContextManager[object]) -> None:
        """Join each of the driver's forward passes, holding `device_lock` during the pass."""
        while True:
            layout, width, positions_shape = _HEADER.decode(self._shard.group.broadcast_bytes())
            with device_lock, torch.inference_mode():
                try:
                    self._forward(layout, width, positions_shape)
                except EngineError:
                    if fault := self._platform.fault():
                        raise RankLost(f"the {self._platform.name} device failed: {fault}") from None

    def _forward(self, layout: BatchLayout, width: int, positions_shape: list[int]) -> None:
        shard, upload = self._shard, self._platform.upload
        hidden = self._hidden[: len(layout.slots) * width].view(-1, width)
        positions = self._positions[: math.prod(positions_shape)].view(positions_shape)
        _run_in_lockstep(
            shard, hidden, positions, lambda: shard(hidden, positions, self._cache, layout.to_device(upload))
        )


def _run_in_lockstep(shard: Shard, hidden: Tensor, positions: Tensor, forward: Callable[[], Tensor]) -> Tensor:
    """Broadcast the inputs and run one forward pass. If any rank raises, all do, and they stay synchronized."""
    group, failure, result = shard.group, "", hidden
    group.broadcast(hidden)
    group.broadcast(positions)
    last_reduction = group.num_all_reduces + shard.reductions
    try:
        result = forward()
    except Exception as error:
        logger.exception("rank %d failed in a forward pass", group.rank)
        failure = f"{type(error).__name__}: {first_line(error)}"
    # A failed rank completes the remaining all-reduces with zeros, so that the others do not hang.
    while group.num_all_reduces < last_reduction:
        group.all_reduce(hidden.flatten()[: len(hidden) * shard.width].view(-1, shard.width).zero_())
    for rank, cause in enumerate(group.all_gather_text(failure)):
        if cause:
            raise EngineError(f"rank {rank}: {cause}")
    return result
