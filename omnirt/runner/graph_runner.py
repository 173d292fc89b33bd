"""A runner that replays decode steps from graphs. It pads a batch to its bucket, and knows nothing of requests."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.device.graphs import Captured, bucket_for
from omnirt.device.platform import KvShape
from omnirt.kernels.operands import BatchLayout, PagedBatch
from omnirt.platforms.accelerator import Accelerator
from omnirt.runner.interfaces import AutoregressiveModel, Backbone, ForwardBatch
from omnirt.runner.model_runner import ModelRunner


@dataclass(frozen=True, slots=True)
class _Bucket:
    hidden: Tensor
    positions: Tensor
    attention: PagedBatch
    captured: Captured


class GraphRunner(ModelRunner):
    platform: Accelerator

    def can_capture(self, backbone: Backbone, shape: KvShape) -> bool:
        return True

    def replay(self, graph: Any, context_lengths: list[int]) -> None:
        graph.replay()

    def spare_blocks(self) -> int:
        return -(-max(self._sizes, default=0) // self.platform.block_size)

    def warm_up(self) -> None:
        with torch.inference_mode():
            for size in reversed(self._sizes):  # The largest first: the others then fit in the memory that it leaves.
                self._bucket(size)
            if self._sizes and isinstance(self.model, AutoregressiveModel):
                self.model.capture(self._sizes, self.can_capture)

    def attention_metadata(self, layout: BatchLayout) -> PagedBatch:
        size = self._size_for(layout)
        return super().attention_metadata(self._padded(layout, size) if size else layout)

    def forward(self, batch: ForwardBatch) -> Tensor:
        sent, rows = batch.attention, len(batch.token_ids)
        if (size := self._size_for(sent.host)) is None:
            return super().forward(batch)
        assert isinstance(self.model, AutoregressiveModel) and self.model.backbone
        backbone, hidden, positions = self.model.backbone, self.model.embed(batch), self.model.get_positions(batch)
        if hidden.shape[1] != backbone.width or positions.ndim > 1:  # A lone row of a prompt's media.
            hidden, positions = F.pad(hidden, (0, 0, 0, size - rows)), F.pad(positions, (0, size - rows))
            return backbone(hidden, positions, self.cache, sent)[:rows]
        bucket = self._bucket(size)
        bucket.hidden[:rows].copy_(hidden)
        bucket.positions[:rows].copy_(positions)
        bucket.attention.slots.copy_(sent.slots)
        bucket.attention.context_lengths.copy_(sent.context_lengths)
        bucket.attention.block_tables[:, : sent.block_tables.shape[1]].copy_(sent.block_tables)
        self.replay(bucket.captured.graph, sent.host.context_lengths)
        return bucket.captured.output[:rows].clone()

    @cached_property
    def _sizes(self) -> list[int]:
        """The buckets that a step can reach."""
        model, buckets = self.model, self.platform.graph_buckets
        if not (self.scheduler_config.graphs and isinstance(model, AutoregressiveModel) and model.backbone):
            return []
        most = min(self.scheduler_config.max_num_seqs, self.scheduler_config.max_num_batched_tokens, buckets[-1])
        return (
            [*(size for size in buckets if size < most), most]
            if self.can_capture(model.backbone, model.kv_shape)
            else []
        )

    @cached_property
    def _buckets(self) -> dict[int, _Bucket]:
        return {}

    def _size_for(self, layout: BatchLayout) -> int | None:
        rows = len(layout.slots)
        return bucket_for(rows, self._sizes) if rows == len(layout.context_lengths) else None

    def _padded(self, layout: BatchLayout, size: int) -> BatchLayout:
        """Each padding row writes to a spare slot of its own, and attends to the first."""
        spare, count = self.scheduler_config.kv_blocks, size - len(layout.slots)
        first_slot = spare * self.platform.block_size
        return BatchLayout(
            list(range(size + 1)),
            layout.context_lengths + [1] * count,
            layout.block_tables + [[spare]] * count,
            [*layout.slots, *range(first_slot, first_slot + count)],
        )

    def _bucket(self, size: int) -> _Bucket:
        if size not in self._buckets:
            assert isinstance(self.model, AutoregressiveModel) and self.model.backbone
            backbone, device, longest = self.model.backbone, self.platform.device, self.scheduler_config.max_model_len
            hidden = torch.zeros(size, backbone.width, dtype=self.dtype, device=device)
            positions = torch.zeros(size, dtype=torch.float32, device=device)
            # All padding, so that a capture harms no request; but as wide, and on the host as long, as any batch.
            table = [self.scheduler_config.kv_blocks] * -(-longest // self.platform.block_size)
            layout = replace(self._padded(BatchLayout([0], [], [], []), size), block_tables=[table] * size)
            attention = replace(
                super().attention_metadata(layout), host=replace(layout, context_lengths=[longest] * size)
            )
            captured = self.platform.capture(lambda: backbone(hidden, positions, self.cache, attention), paged=True)
            self._buckets[size] = _Bucket(hidden, positions, attention, captured)
        return self._buckets[size]
