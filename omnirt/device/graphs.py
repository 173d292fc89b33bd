"""Steps of a fixed shape, captured once for each bucket of batch sizes and replayed from static buffers."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_MOST_GRAPHS = 64  # of one step; shapes that come later run eagerly


@dataclass(frozen=True, eq=False)
class Captured:
    graph: Any
    output: Tensor


def bucket_for(rows: int, buckets: Sequence[int]) -> int | None:
    index = bisect_left(buckets, rows)
    return buckets[index] if index < len(buckets) else None


class FixedShapeGraphs:
    """`Platform.graphed`. A shape is captured when it first comes."""

    def __init__(
        self, step: Callable[..., Tensor], buckets: Sequence[int], capture: Callable[[Callable[[], Tensor]], Captured]
    ) -> None:
        self._step, self._buckets, self._capture = step, buckets, capture
        self._graphs: dict[object, tuple[list[Tensor], Captured]] = {}

    @torch.inference_mode()
    def __call__(self, *inputs: Tensor) -> Tensor:
        rows = len(inputs[0])
        bucket = bucket_for(rows, self._buckets)
        key = (bucket, *((tensor.shape[1:], tensor.dtype) for tensor in inputs))
        if bucket is None or (key not in self._graphs and len(self._graphs) == _MOST_GRAPHS):
            return self._step(*inputs)
        if key not in self._graphs:
            buffers = [tensor.new_zeros(bucket, *tensor.shape[1:]) for tensor in inputs]
            self._graphs[key] = buffers, self._capture(lambda: self._step(*buffers))
        buffers, captured = self._graphs[key]
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer[:rows].copy_(tensor)
        captured.graph.replay()
        return captured.output[:rows].clone()
