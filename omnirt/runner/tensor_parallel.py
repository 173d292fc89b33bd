"""A trunk that is split over ranks. Rank 0 has the runner, and so all request state; the others only compute."""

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

_AXES = 3  # of M-RoPE
_ORDERS = msgspec.msgpack.Decoder(tuple[BatchLayout, int, list[int]])


class Shard(Backbone, Protocol):
    """One rank's part of a trunk."""

    group: Group
    kv_shape: KvShape
    widest: int  # of its input's rows
    reductions: int  # in one pass, each of [rows, width]


class DriverBackbone:
    """The whole trunk, as rank 0's model calls it."""

    def __init__(self, shard: Shard) -> None:
        self.width, self.heads, self._shard = shard.width, shard.heads, shard

    def __call__(self, hidden: Tensor, positions: Tensor, cache: Sequence[KvLayer], batch: PagedBatch) -> Tensor:
        hidden, positions = hidden.contiguous(), positions.float().contiguous()
        self._shard.group.announce(
            msgspec.msgpack.encode((batch.host, hidden.shape[1], list(positions.shape)), enc_hook=list)
        )
        return _together(self._shard, hidden, positions, lambda: self._shard(hidden, positions, cache, batch))


class ShardWorker:
    def __init__(self, shard: Shard, platform: Platform, dtype: torch.dtype, scheduler_config: SchedulerConfig) -> None:
        self._shard, self._platform, rows = shard, platform, scheduler_config.max_num_batched_tokens
        self._cache = platform.allocate_kv(shard.kv_shape, scheduler_config.kv_blocks, dtype)
        # Held for good: a rank with no room for a pass's input could not go through the pass.
        self._hidden = torch.empty(rows * shard.widest, dtype=dtype, device=platform.device)
        self._positions = torch.empty(_AXES * rows, dtype=torch.float32, device=platform.device)

    def serve(self, device: AbstractContextManager[object]) -> None:
        """Take part in each of the leader's passes, holding `device` meanwhile."""
        while True:
            layout, width, shape = _ORDERS.decode(self._shard.group.announce())
            with device, torch.inference_mode():
                try:
                    self._follow(layout, width, shape)
                except EngineError:
                    if fault := self._platform.fault():
                        raise RankLost(f"the {self._platform.name} device failed: {fault}") from None

    def _follow(self, layout: BatchLayout, width: int, positions_shape: list[int]) -> None:
        shard, platform = self._shard, self._platform
        hidden = self._hidden[: len(layout.slots) * width].view(-1, width)
        positions = self._positions[: math.prod(positions_shape)].view(positions_shape)
        _together(
            shard, hidden, positions, lambda: shard(hidden, positions, self._cache, layout.to_device(platform.upload))
        )


def _together(shard: Shard, hidden: Tensor, positions: Tensor, run: Callable[[], Tensor]) -> Tensor:
    """One pass on every rank. If it raises on any, it raises on all, and they are in step for the next."""
    group, failure, result = shard.group, "", hidden
    group.broadcast(hidden)
    group.broadcast(positions)
    end = group.reductions + shard.reductions
    try:
        result = run()
    except Exception as error:
        logger.exception("rank %d failed in a pass", group.rank)
        failure = f"{type(error).__name__}: {first_line(error)}"
    while group.reductions < end:  # The others are waiting for this rank's terms.
        group.all_reduce(hidden.flatten()[: len(hidden) * shard.width].view(-1, shard.width).zero_())
    for rank, cause in enumerate(group.gather(failure)):
        if cause:
            raise EngineError(f"rank {rank}: {cause}")
    return result
