"""Ascend's runner."""

from typing import Any

from omnirt.kernels.ascend.attention import fused_paging
from omnirt.platforms.base import KvShape
from omnirt.platforms.graph_runner import GraphRunner
from omnirt.runtime.model import Trunk


class NpuRunner(GraphRunner):
    def can_capture(self, trunk: Trunk, shape: KvShape) -> bool:
        """The fallback's shapes follow the lengths, so only the vendor's attention can be replayed."""
        return fused_paging(self.dtype, trunk.heads, shape.kv_heads, shape.head_dim)

    def replay(self, graph: Any, context_lengths: list[int]) -> None:
        # Capture freezes the host lengths, so each replay sends them again.
        graph.update(cpu_update_input=[{"actual_seq_lengths_kv": context_lengths}])
        graph.replay()
