"""Ascend's runner."""

from collections.abc import Callable
from typing import Any

from omnirt.device.platform import KvShape
from omnirt.kernels.ascend.attention import fused_paging, most_blocks
from omnirt.runner.graph_runner import GraphRunner
from omnirt.runner.interfaces import Backbone


class NpuRunner(GraphRunner):
    _last_replay: Callable[[], None] | None = None

    def can_capture(self, backbone: Backbone, shape: KvShape) -> bool:
        """The fallback's shapes follow the lengths, so only the vendor's attention can be replayed."""
        addressable = self.scheduler_config.kv_blocks < most_blocks(shape.kv_heads, shape.head_dim)
        return addressable and fused_paging(self.dtype, backbone.heads, shape.kv_heads, shape.head_dim)

    def replay(self, graph: Any, context_lengths: list[int]) -> None:
        # Capture freezes the host lengths, so each replay sends them again. They go by a stream of their own, and
        # would overtake a replay that is still running.
        if self._last_replay:
            self._last_replay()
        graph.update(cpu_update_input=[{"actual_seq_lengths_kv": context_lengths}])
        graph.replay()
        self._last_replay = self.platform.mark()
