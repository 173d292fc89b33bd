"""A whole backend for omnirt. Its "device" is the host, and its two kernels are written in NumPy."""

from collections.abc import Sequence

import numpy as np
import psutil
import torch
from torch import Tensor

from omnirt.backend import KvLayer, ModelRunner, PagedBatch, Platform


class Abacus(Platform):
    name = "abacus"  # as in the entry point
    block_size = 8

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def device_count(self) -> int:
        return 1

    def memory(self) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return memory.available, memory.total

    def dtypes(self) -> Sequence[torch.dtype]:
        return (torch.float32,)

    def runner_class(self) -> type[ModelRunner]:
        return ModelRunner

    # That much serves every model, on the reference ops. Each method from here on replaces one of them.

    def describe(self, dtype: torch.dtype) -> str:
        return "abacus, NumPy kernels"

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        rows = x.numpy()
        return torch.from_numpy(weight.numpy() * rows / np.sqrt((rows**2).mean(-1, keepdims=True) + eps))

    def paged_attention(self, queries: Tensor, cache: KvLayer, batch: PagedBatch, scale: float) -> Tensor:
        layout, (kv_heads, head_dim) = batch.host, cache.keys.shape[2:]
        grouped = queries.unflatten(1, (kv_heads, -1)).numpy()  # [rows, kv_heads, heads that share one, head_dim]
        result = np.empty_like(grouped)
        for index, (blocks, length) in enumerate(zip(layout.block_tables, layout.context_lengths, strict=True)):
            start, end = layout.query_starts[index : index + 2]
            keys, values = (
                part.numpy()[blocks].reshape(-1, kv_heads, head_dim)[:length] for part in (cache.keys, cache.values)
            )
            scores = np.einsum("qhgd,khd->hgqk", grouped[start:end], keys) * scale
            # The new rows are the last of their context, and each sees the keys up to its own.
            visible = np.tri(end - start, length, length - (end - start), dtype=bool)
            scores = np.where(visible, scores, -np.inf)
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            result[start:end] = np.einsum("hgqk,khd->qhgd", weights / weights.sum(-1, keepdims=True), values)
        return torch.from_numpy(result).flatten(1, 2)
