"""A runner that replays decode steps from captured graphs, padding each batch to a captured size."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.device.graphs import CapturedGraph, GraphPlatform, bucket_for
from omnirt.device.platform import KvShape
from omnirt.kernels.operands import BatchLayout, PagedBatch
from omnirt.runner.interfaces import AutoregressiveModel, Backbone, ForwardBatch
from omnirt.runner.model_runner import ModelRunner


@dataclass(frozen=True, slots=True)
class _DecodeGraph:
    """The graph for one batch size, and its static inputs."""

    hidden: Tensor
    positions: Tensor
    attention: PagedBatch
    captured: CapturedGraph


class GraphRunner(ModelRunner):
    """Captures the model's backbone once per batch size. Steps with a prefill run eagerly."""

    platform: GraphPlatform

    def can_capture(self, backbone: Backbone, shape: KvShape) -> bool:
        return True

    def replay(self, graph: Any, context_lengths: list[int]) -> None:
        graph.replay()

    def spare_blocks(self) -> int:
        return -(-max(self._capture_sizes, default=0) // self.platform.block_size)

    def warm_up(self) -> None:
        with torch.inference_mode():
            for size in reversed(self._capture_sizes):  # Largest first, so that the others reuse its memory.
                self._get_graph(size)
            if self._capture_sizes and isinstance(self.model, AutoregressiveModel):
                self.model.capture(self._capture_sizes, self.can_capture)

    def attention_metadata(self, layout: BatchLayout) -> PagedBatch:
        size = self._graph_size(layout)
        return super().attention_metadata(self._pad(layout, size) if size else layout)

    def forward(self, batch: ForwardBatch) -> Tensor:
        attention, num_tokens = batch.attention, len(batch.token_ids)
        if (size := self._graph_size(attention.host)) is None:
            return super().forward(batch)
        assert isinstance(self.model, AutoregressiveModel) and self.model.backbone
        backbone, hidden, positions = self.model.backbone, self.model.embed(batch), self.model.get_positions(batch)
        if hidden.shape[1] != backbone.width or positions.ndim > 1:  # A single media token looks like a decode.
            hidden, positions = F.pad(hidden, (0, 0, 0, size - num_tokens)), F.pad(positions, (0, size - num_tokens))
            return backbone(hidden, positions, self.cache, attention)[:num_tokens]
        graph = self._get_graph(size)
        graph.hidden[:num_tokens].copy_(hidden)
        graph.positions[:num_tokens].copy_(positions)
        graph.attention.slots.copy_(attention.slots)
        graph.attention.context_lengths.copy_(attention.context_lengths)
        graph.attention.block_tables[:, : attention.block_tables.shape[1]].copy_(attention.block_tables)
        self.replay(graph.captured.graph, attention.host.context_lengths)
        return graph.captured.output[:num_tokens].clone()

    @cached_property
    def _capture_sizes(self) -> list[int]:
        """The platform's batch sizes, up to the largest that a step can have."""
        model, config, buckets = self.model, self.scheduler_config, self.platform.graph_buckets
        if not (config.graphs and isinstance(model, AutoregressiveModel) and model.backbone):
            return []
        if not self.can_capture(model.backbone, model.kv_shape):
            return []
        largest = min(config.max_num_seqs, config.max_num_batched_tokens, buckets[-1])
        return [*(size for size in buckets if size < largest), largest]

    @cached_property
    def _graphs(self) -> dict[int, _DecodeGraph]:
        return {}

    def _graph_size(self, layout: BatchLayout) -> int | None:
        """Return the captured batch size for a step of decodes, or None if the step runs eagerly."""
        num_tokens = len(layout.slots)
        return bucket_for(num_tokens, self._capture_sizes) if num_tokens == len(layout.context_lengths) else None

    def _pad(self, layout: BatchLayout, size: int) -> BatchLayout:
        """Add padding tokens. Each writes to its own spare slot, and attends to the first."""
        spare_block, count = self.scheduler_config.kv_blocks, size - len(layout.slots)
        first_slot = spare_block * self.platform.block_size
        return BatchLayout(
            list(range(size + 1)),
            layout.context_lengths + [1] * count,
            layout.block_tables + [[spare_block]] * count,
            [*layout.slots, *range(first_slot, first_slot + count)],
        )

    def _get_graph(self, size: int) -> _DecodeGraph:
        if size not in self._graphs:
            assert isinstance(self.model, AutoregressiveModel) and self.model.backbone
            backbone, device, max_len = self.model.backbone, self.platform.device, self.scheduler_config.max_model_len
            hidden = torch.zeros(size, backbone.width, dtype=self.dtype, device=device)
            positions = torch.zeros(size, dtype=torch.float32, device=device)
            # Capture on padding alone, which harms no request, but with the widest tables and longest host lengths.
            table = [self.scheduler_config.kv_blocks] * -(-max_len // self.platform.block_size)
            layout = replace(self._pad(BatchLayout([0], [], [], []), size), block_tables=[table] * size)
            host_layout = replace(layout, context_lengths=[max_len] * size)
            attention = replace(super().attention_metadata(layout), host=host_layout)
            captured = self.platform.capture(lambda: backbone(hidden, positions, self.cache, attention), paged=True)
            self._graphs[size] = _DecodeGraph(hidden, positions, attention, captured)
        return self._graphs[size]
